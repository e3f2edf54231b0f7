"""The thin products of the backward pass, for up to three layers on one input, in one launch each.

The layers after the first have as many features out, `L`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.dropout import Mask, masked
from lorawave.kernels.linear import K, L, N, P, R, T, present, ranks, sums, thin_product
from lorawave.kernels.slabs import S, slab
from lorawave.kernels.tuning import shipped

F = lw.symbols("F")  # The features in, and then each layer's features out.
GAP = 64  # Each of those starts at a multiple of this.


class First(NamedTuple):
    grad: lw.Memory[T, N]
    b: lw.Memory[N, R]
    partial: lw.Memory[S, T, P]
    scaling: float


class Later(NamedTuple):
    grad: lw.Memory[T, L]
    b: lw.Memory[L, R]
    partial: lw.Memory[S, T, P]
    scaling: float


@shipped
@lw.kernel(
    [
        lw.WorkgroupConstraint(P),
        lw.WorkgroupConstraint(S, 1),
        lw.WorkgroupConstraint(T),
        *map(lw.TilingConstraint, (N, L)),
    ]
)
def lora_ddowns(
    slab_features: int, slab_others: int, first: First, second: Later, third: Later | None = None
) -> None:
    """scaling grad b of each layer, for each slab of its features."""
    for each, size in zip(present(first, second, third), (slab_features, slab_others, slab_others)):

        @lw.iterate(each.grad.axes[1], [lw.Register[S, T, P](0.0)], **slab(size))
        def total(acc: Value, each: Any = each) -> Value:
            return lw.mma(lw.read(each.grad), ranks(each.b, each.grad.dtype), acc)

        lw.write(total * each.scaling, each.partial)


class Input(NamedTuple):
    ddown: lw.Memory[T, P]
    da: lw.Memory[R, K]
    mask: Mask | None = None


class Output(NamedTuple):
    grad: lw.Memory[T, N]
    down: lw.Memory[T, P]
    db: lw.Memory[N, R]


class LaterOutput(NamedTuple):
    grad: lw.Memory[T, L]
    down: lw.Memory[T, P]
    db: lw.Memory[L, R]


@shipped
@lw.kernel([lw.WorkgroupConstraint(P), lw.WorkgroupConstraint(F), lw.TilingConstraint(T)])
def lora_gradients(
    reach: lw.Memory[F],
    x: lw.Memory[T, K],
    first: Input,
    second: Input | None,
    third: Input | None,
    own: Output,
    other: LaterOutput | None = None,
    last: LaterOutput | None = None,
) -> None:
    """da = ddownᵀ drop(x) and db = gradᵀ down. `reach` only gives its axis a size."""

    def fill(wide: lw.Memory, start: Any, thin: Sequence[Any]) -> Any:
        axis, place = wide.axes[1], lw.self_index(F) - start

        def step(accs: Sequence[Value]) -> list[Value]:
            tile = lw.read(wide, {axis: place})
            return [
                thin_product(masked(tile, T, F, mask), lw.read(down), acc, x.dtype)
                for (down, _, mask), acc in zip(thin, accs)
            ]

        inside = (place >= 0) & (place < axis)
        totals = sums(T, [lw.Register[F, P](0.0)] * len(thin), step, where=inside)
        for (_, memory, _), total in zip(thin, totals):
            lw.write(total, memory, {axis: place, R: lw.self_index(P)})
        return start + (axis + (GAP - 1)) // GAP * GAP

    start = fill(x, 0, present(first, second, third))
    for grad, down, db in present(own, other, last):
        start = fill(grad, start, [(down, db, None)])
