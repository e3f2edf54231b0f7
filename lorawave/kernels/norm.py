"""RMSNorm and LayerNorm of rows that a tile holds whole. The backward pass measures them again."""

from typing import NamedTuple

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.tuning import shipped

T, K = lw.symbols("T K")  # rows, and their features


class Rule(NamedTuple):
    weight: lw.Memory[K]
    bias: lw.Memory[K] | None
    eps: float
    offset: float
    centred: bool

    def centre(self, rows: Value) -> Value:
        return rows - lw.sum(rows, K) / K if self.centred else rows

    def standard(self, x: lw.Memory) -> tuple[Value, Value]:
        """The rows at unit size, and the factor that took them there."""
        rows = self.centre(lw.cast(lw.read(x), lw.f32))
        factor = lw.rsqrt(lw.sum(rows * rows, K) / K + self.eps)
        return rows * factor, factor

    def gain(self) -> Value:
        return lw.cast(lw.read(self.weight), lw.f32) + self.offset

    def affine(self, unit: Value) -> Value:
        return _plus(unit * self.gain(), self.bias)


def _plus(value: Value, term: lw.Memory | None) -> Value:
    return value if term is None else value + lw.read(term)


@shipped
@lw.kernel([lw.WorkgroupConstraint(T)])
def normalize(
    x: lw.Memory[T, K], rule: Rule, z: lw.Memory[T, K], residual: lw.Memory[T, K] | None
) -> None:
    """z = norm(x) + residual."""
    lw.write(_plus(rule.affine(rule.standard(x)[0]), residual), z)


@shipped
@lw.kernel([lw.WorkgroupConstraint(T)])
def normalize_backward(
    x: lw.Memory[T, K],
    rule: Rule,
    dz: lw.Memory[T, K],
    passed: lw.Memory[T, K] | None,
    dx: lw.Memory[T, K],
    z: lw.Memory[T, K] | None,
    terms: lw.Memory[T, K] | None,
) -> None:
    """dx = the gradient through the norm + passed. The weight's is the sum of `terms` over rows."""
    added = None if passed is None else lw.read(passed)  # Later, it would wait for two barriers.
    grad, gain = lw.cast(lw.read(dz), lw.f32), rule.gain()
    (unit, factor), scaled = rule.standard(x), grad * gain
    along = lw.sum(scaled * unit, K) / K
    found = (rule.centre(scaled) - unit * along) * factor
    lw.write(found if added is None else found + added, dx)
    if z is not None:
        lw.write(rule.affine(unit), z)
    if terms is not None:
        lw.write(grad * unit, terms)
