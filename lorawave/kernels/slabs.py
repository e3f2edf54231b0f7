"""Sums over tokens that have a small result: the gradients of adapters and of biases.

Slabs of tokens are summed apart, since so few tiles would leave a GPU idle, and then added.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.dropout import Mask, masked
from lorawave.kernels.linear import K, N, P, R, T, present, spared, sums, thin_product
from lorawave.kernels.tuning import SLAB_TOKENS, shipped

S = lw.symbols("S")  # slabs


class Across(NamedTuple):
    down: lw.Memory[T, P]
    partial: lw.Memory[S, K, R]
    mask: Mask | None = None
    mixed: bool = False  # Whether sequences have their own adapters.

    def added(self, x: Value, acc: Value) -> Value:
        tile, down = masked(x, T, K, self.mask), lw.read(self.down)
        if not self.mixed:
            return thin_product(tile, down, acc, x.dtype)
        zeros = lw.Register[S, K, P](0.0)
        return spared(lambda multiply, start: multiply(down, tile, start, x.dtype), acc, zeros)


class Sum(NamedTuple):
    partial: lw.Memory[S, K, lw.f32]
    total: lw.Memory[K]


def slab(size: Any) -> dict[str, Value]:
    """A loop's bounds. `size` is a multiple of `SLAB_TOKENS`, so the compiler masks neither."""
    if size is None:
        return {}
    number, units = lw.sum(lw.self_index(S), S), size // SLAB_TOKENS  # The sum makes a scalar.
    return {"start": number * units * SLAB_TOKENS, "stop": (number + 1) * units * SLAB_TOKENS}


def slab_sum(partial: lw.Memory) -> Value:
    zeros = lw.Register[partial.axes[1:]](0.0)
    return lw.iterate(S, [zeros])(lambda acc: acc + lw.sum(lw.read(partial), S))


@shipped
@lw.kernel(
    [
        lw.WorkgroupConstraint(P),
        lw.WorkgroupConstraint(K),
        lw.WorkgroupConstraint(S, 1),
        lw.TilingConstraint(T),
    ]
)
def lora_gradient(
    x: lw.Memory[T, K],
    slab_tokens: int | None,
    first: Across,
    second: Across | None = None,
    third: Across | None = None,
) -> None:
    """drop(x)ᵀ down for each slab."""
    adapters = present(first, second, third)

    def step(accs: Sequence[Value]) -> list[Value]:
        tile = lw.read(x)
        return [each.added(tile, acc) for each, acc in zip(adapters, accs)]

    starts = [lw.Register[S, K, P](0.0)] * len(adapters)
    for each, total in zip(adapters, sums(T, starts, step, **slab(slab_tokens))):
        lw.write(total, each.partial, {R: lw.self_index(P)})


@shipped
@lw.kernel([lw.WorkgroupConstraint(K, 1024), lw.TilingConstraint(S, 4)])
def add_slabs(first: Sum, second: Sum | None = None, third: Sum | None = None) -> None:
    given = present(first, second, third)

    def step(accs: Sequence[Value]) -> list[Value]:
        return [acc + lw.sum(lw.read(each.partial), S) for each, acc in zip(given, accs)]

    for each, total in zip(given, sums(S, [lw.Register[K](0.0)] * len(given), step)):
        lw.write(total, each.total)


@shipped
@lw.kernel([lw.WorkgroupConstraint(N), lw.WorkgroupConstraint(S, 1), lw.TilingConstraint(T)])
def column_sums(grad: lw.Memory[T, N], partial: lw.Memory[S, N], slab_tokens: int) -> None:
    """The sum over each slab's tokens: a bias's gradient."""

    @lw.iterate(T, init_args=[lw.Register[S, N, lw.f32](0.0)], **slab(slab_tokens))
    def total(acc: Value) -> Value:
        return acc + lw.sum(lw.cast(lw.read(grad), lw.f32), T)

    lw.write(total, partial)
