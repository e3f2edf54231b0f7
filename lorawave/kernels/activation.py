"""An MLP's hidden layer, h = scale drop(f(gate) up) or scale drop(f(up)), and its gradients.

These tensors are a layer's largest. So one pass over them also takes every thin product that needs
them, and the backward pass makes h again. Features are cut into slabs, to have enough workgroups.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.dropout import Mask, masked
from lorawave.kernels.linear import K, P, R, T, present, ranks, sums, thin_product
from lorawave.kernels.slabs import S, slab
from lorawave.kernels.tuning import shipped


def _gated(x: Value, inner: Value, inner_slope: Any) -> tuple[Value, Value]:
    """x sigmoid(inner). Where the sigmoid is flat, a slope that overflowed must not matter."""
    share = 1 / (1 + lw.exp(-inner))
    return x * share, share + x * (share * (1 - share)) * inner_slope


def _gelu(x: Value) -> tuple[Value, Value]:
    share = 0.5 + 0.5 * lw.erf(x * math.sqrt(0.5))
    return x * share, share + x * lw.exp(x * x * -0.5) * (2 * math.pi) ** -0.5


def _gelu_tanh(x: Value) -> tuple[Value, Value]:
    factor, square = math.sqrt(8 / math.pi), lw.minimum(x * x, 1e4)
    inner = x * (factor + square * (0.044715 * factor))
    return _gated(x, inner, factor + square * (3 * 0.044715 * factor))


# Each gives its value and its slope.
ACTIVATIONS = {
    "identity": lambda x: (x, 1.0),
    "silu": lambda x: _gated(x, x, 1.0),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "relu": lambda x: (lw.maximum(x, 0), lw.cast(x > 0, lw.f32)),
}


def _wide(memory: lw.Memory, gain: lw.Memory | None = None) -> Value:
    tile = lw.cast(lw.read(memory), lw.f32)
    return tile if gain is None else tile * lw.read(gain)


class Hidden(NamedTuple):
    """Under DoRA, up and gate may still lack their gains."""

    up: lw.Memory[T, K]
    gate: lw.Memory[T, K] | None = None
    activation: lw.Const = "identity"
    mask: Mask | None = None
    scale: float | None = None
    up_gain: lw.Memory[K] | None = None
    gate_gain: lw.Memory[K] | None = None

    def dropped(self, tile: Value) -> Value:
        return masked(tile if self.scale is None else tile * self.scale, T, K, self.mask)

    def tile(self) -> tuple[Value, list[Any]]:
        """h, and its slopes before dropout: by up, and by any gate."""
        function, up = ACTIVATIONS[self.activation], _wide(self.up, self.up_gain)
        value, slope = function(up if self.gate is None else _wide(self.gate, self.gate_gain))
        if self.gate is None:
            return self.dropped(value), [slope]
        return self.dropped(value * up), [value, slope * up]

    def backward(self, dh: lw.Memory) -> list[Value]:
        """h, and then the gradients of up and any gate, each with its gain."""
        (h, slopes), grad = self.tile(), self.dropped(_wide(dh))
        return [h, *(grad * slope for slope in slopes)]


class Before(NamedTuple):
    """The adapter of the gate's or of up's layer."""

    b: lw.Memory[K, R]
    down: lw.Memory[T, P]
    ddown: lw.Memory[S, T, P]
    db: lw.Memory[K, R, lw.f32]
    scaling: float


class After(NamedTuple):
    """The adapter of the layer that takes h."""

    ddown: lw.Memory[T, P]
    da: lw.Memory[R, K, lw.f32]
    mask: Mask | None


_PLAIN = [lw.WorkgroupConstraint(K), lw.WorkgroupConstraint(T)]
_THIN = [
    lw.WorkgroupConstraint(P),
    lw.WorkgroupConstraint(S, 1),
    lw.WorkgroupConstraint(T),
    lw.TilingConstraint(K),
]


@shipped
@lw.kernel(_PLAIN)
def activate(hidden: Hidden, h: lw.Memory[T, K]) -> None:
    lw.write(hidden.tile()[0], h)


@shipped
@lw.kernel(_PLAIN)
def activate_backward(
    hidden: Hidden,
    dh: lw.Memory[T, K],
    dup: lw.Memory[T, K],
    dgate: lw.Memory[T, K] | None,
    h: lw.Memory[T, K] | None,
) -> None:
    for value, memory in zip(hidden.backward(dh), (h, dup, dgate)):
        if memory is not None:
            lw.write(value, memory)


@shipped
@lw.kernel(_THIN)
def activate_down(
    hidden: Hidden,
    h: lw.Memory[T, K],
    a: lw.Memory[R, K],
    down: lw.Memory[S, T, P],
    scaling: float,
    mask: Mask | None,
    slab_features: int,
) -> None:
    """`activate`, and for each slab `lora_down` of its result."""

    @lw.iterate(K, [lw.Register[S, T, P](0.0)], **slab(slab_features))
    def total(acc: Value) -> Value:
        tile = lw.cast(hidden.tile()[0], h.dtype)
        acc = lw.mma(masked(tile, T, K, mask), ranks(a, h.dtype), acc)
        lw.write(tile, h)
        return acc

    lw.write(total * scaling, down)


@shipped
@lw.kernel(_THIN)
def activate_thin_backward(
    hidden: Hidden,
    dh: lw.Memory[T, K],
    dup: lw.Memory[T, K],
    dgate: lw.Memory[T, K] | None,
    up: Before,
    gate: Before | None,
    after: After | None,
    slab_features: int,
) -> None:
    """`activate_backward`, dU and dB of its results, and da += ddownᵀ drop(h)."""
    adapters, dtype, rank = present(up, gate), dh.dtype, {R: lw.self_index(P)}
    thin = [lw.read(each.down) for each in adapters]
    thin += [] if after is None else [lw.read(after.ddown)]

    def step(accs: Sequence[Value]) -> list[Value]:
        h, *grads = (lw.cast(tile, dtype) for tile in hidden.backward(dh))
        for grad, memory in zip(grads, present(dup, dgate)):
            lw.write(grad, memory)
        columns = [ranks(each.b, dtype) for each in adapters]
        accs = [lw.mma(*operands) for operands in zip(grads, columns, accs)]
        wide, totals = grads, [each.db for each in adapters]
        if after is not None:
            wide, totals = [*wide, masked(h, T, K, after.mask)], [*totals, after.da]
        parts = [thin_product(*pair, lw.Register[K, P](0.0), dtype) for pair in zip(wide, thin)]
        for part, total in zip(parts, totals):
            lw.atomic_add(part, total, rank)
        return accs

    starts = [lw.Register[S, T, P](0.0)] * len(adapters)
    for each, total in zip(adapters, sums(K, starts, step, **slab(slab_features))):
        lw.write(total * each.scaling, each.ddown)
