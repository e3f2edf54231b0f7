"""RMSNorm and LayerNorm of rows that a tile holds whole. The backward pass measures them again.

Every read comes before the first sum, whose barrier it could not be moved above.
"""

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

    def standard(self, x: Value) -> tuple[Value, Value]:
        """The rows at unit size, and the factor that took them there."""
        rows = self.centre(lw.cast(x, lw.f32))
        factor = lw.rsqrt(lw.sum(rows * rows, K) / K + self.eps)
        return rows * factor, factor

    def gain(self) -> Value:
        return lw.cast(lw.read(self.weight), lw.f32) + self.offset


def _reads(*memories: lw.Memory | None) -> list[Value]:
    return [lw.read(x) for x in memories if x is not None]


@shipped
@lw.kernel([lw.WorkgroupConstraint(T)])
def normalize(
    x: lw.Memory[T, K], rule: Rule, z: lw.Memory[T, K], residual: lw.Memory[T, K] | None
) -> None:
    """z = norm(x) + residual."""
    rows, gain, added = lw.read(x), rule.gain(), _reads(rule.bias, residual)
    lw.write(sum(added, rule.standard(rows)[0] * gain), z)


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
    rows, grad, added, gain = lw.read(x), lw.read(dz), _reads(passed), rule.gain()
    (unit, factor), scaled = rule.standard(rows), grad * gain
    along = lw.sum(scaled * unit, K) / K
    lw.write(sum(added, (rule.centre(scaled) - unit * along) * factor), dx)
    if z is not None:
        lw.write(sum(_reads(rule.bias), unit * gain), z)
    if terms is not None:
        lw.write(grad * unit, terms)
