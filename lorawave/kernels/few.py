"""The kernels of `linear.py` for few tokens, where those would leave most of a machine idle.

For a token or two, a product is a pass over its weight, a few rows to a workgroup. For more, the
contraction is cut into slabs, whose sums a second kernel adds. A CPU takes long rows in strips,
for any number of tokens. All three take a packed weight as it is.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.dropout import Mask, masked
from lorawave.kernels.formats import Packed
from lorawave.kernels.linear import (
    Down,
    Epilogue,
    K,
    L,
    N,
    P,
    R,
    T,
    Term,
    Up,
    adapted,
    downs,
    present,
    ranks,
    sums,
)
from lorawave.kernels.slabs import S, slab, slab_sum
from lorawave.kernels.tuning import shipped

G, J = lw.symbols("G J")  # runs of features, and the pairs in one
RUN = 64


def _weight(weight: Any, packed: Packed | None) -> Value:
    return lw.read(weight) if packed is None else packed.tile(N, K)


def _dot(a: Value, b: Value, axis: Any) -> Value:
    return lw.sum(lw.cast(a, lw.f32) * lw.cast(b, lw.f32), axis)


def _pairs(x: lw.Memory, packed: Any) -> Value:
    """x times the weight. A byte that neighbours share is read once, as is a run's scale."""
    row, even = lw.self_index(N) + packed.first, RUN * lw.self_index(G) + 2 * lw.self_index(J)
    first, second = (
        lw.select(at < K, packed.format(packed, row, at), 0) * lw.read(x, {K: at})
        for at in (even, even + 1)
    )
    return first + second


_TOKEN = lw.WorkgroupConstraint(T, 1)  # Neighbours then find the same rows in the cache.


@shipped
@lw.kernel([_TOKEN, lw.WorkgroupConstraint(P), lw.TilingConstraint(K)])
def token_down(
    x: lw.Memory[T, K], first: Down, second: Down | None = None, third: Down | None = None
) -> None:
    """`lora_down`."""
    downs(x, present(first, second, third), lambda a, b, acc: acc + _dot(a, b, K))


@shipped
@lw.kernel(
    [_TOKEN, lw.WorkgroupConstraint(N), *map(lw.TilingConstraint, (K, G, P))],
    sizes={G: (K + RUN - 1) // RUN, J: RUN // 2},
)
def token_up(
    x: lw.Memory[T, K],
    weight: lw.Memory[N, K] | None,
    packed: Packed | None,
    y: lw.Memory[T, N],
    epilogue: Epilogue,
    adapter: Up | None = None,
) -> None:
    """`lora_up` of one layer."""
    zeros = lw.Register[T, N](0.0)
    if weight is not None:
        total = lw.iterate(K, [zeros])(lambda acc: acc + _dot(lw.read(x), lw.read(weight), K))
    else:
        total = lw.iterate(G, [zeros])(lambda acc: acc + lw.sum(_pairs(x, packed), G, J))
    if adapter is not None:
        down, b, mask, spans = adapter

        @lw.iterate(P, [zeros])
        def thin(acc: Value) -> Value:
            own, columns = lw.read(down), ranks(b, down.dtype)
            return acc + _dot(own, columns if spans is None else lw.select(own != 0, columns, 0), P)

        total += masked(thin, T, N, mask)
    lw.write(epilogue(total), y)


@lw.kernel([*map(lw.WorkgroupConstraint, (T, N)), *map(lw.TilingConstraint, (P, K))])
def strip_up(
    x: lw.Memory[T, K],
    weight: lw.Memory[N, K] | None,
    packed: Packed | None,
    y: lw.Memory[T, N],
    epilogue: Epilogue,
    first: Up | None = None,
    second: Up | None = None,
    third: Up | None = None,
) -> None:
    """`lora_up` of one layer for a CPU, which takes the weight in strips if a step is long."""
    adapters = present(first, second, third)

    @lw.iterate(K, [lw.Register[T, N](0.0)])
    def total(acc: Value) -> Value:
        return lw.mma(lw.read(x), lw.cast(_weight(weight, packed), x.dtype), acc)

    lw.write(epilogue(total + adapted(adapters, x.dtype) if adapters else total), y)


class SlabDown(NamedTuple):
    a: lw.Memory[R, K]
    partial: lw.Memory[S, T, P]
    scaling: float
    mask: Mask | None = None


_THIN = [lw.WorkgroupConstraint(P), lw.WorkgroupConstraint(S, 1), lw.WorkgroupConstraint(T)]


@shipped
@lw.kernel([*_THIN, lw.TilingConstraint(K)])
def slab_down(
    x: lw.Memory[T, K],
    dtype: lw.Const,
    slab_features: int,
    squares: lw.Memory[S, T] | None,
    first: SlabDown,
    second: SlabDown | None = None,
    third: SlabDown | None = None,
) -> None:
    """`lora_down` in `dtype` for each slab of features, and the sums of x's squares."""
    adapters = present(first, second, third)

    def step(accs: Sequence[Value]) -> list[Value]:
        tile = lw.cast(lw.read(x), dtype)
        factors = [(masked(tile, T, K, each.mask), ranks(each.a, dtype)) for each in adapters]
        found = [lw.mma(*pair, acc) for pair, acc in zip(factors, accs)]
        return found if squares is None else [*found, accs[-1] + _dot(tile, tile, K)]

    starts = [lw.Register[S, T, P](0.0)] * len(adapters)
    starts += [] if squares is None else [lw.Register[S, T](0.0)]
    totals = sums(K, starts, step, **slab(slab_features))
    for each, total in zip(adapters, totals):
        lw.write(total * each.scaling, each.partial)
    if squares is not None:
        lw.write(totals[-1], squares)


_RESULTS = [lw.WorkgroupConstraint(N), lw.WorkgroupConstraint(T)]


@shipped
@lw.kernel([*_RESULTS, lw.WorkgroupConstraint(S, 1), *map(lw.TilingConstraint, (P, K, L))])
def slab_up(
    x: lw.Memory[T, K],
    weight: lw.Memory[N, K] | None,
    packed: Packed | None,
    partial: lw.Memory[S, T, N],
    slab_features: int,
    slab_others: int,
    first: Up | None = None,
    second: Up | None = None,
    third: Up | None = None,
    other: Term | None = None,
    last: Term | None = None,
) -> None:
    """`lora_up` before its epilogue, for each slab of features. The first has the adapters."""
    thin = adapted(present(first, second, third), x.dtype)

    @lw.iterate(K, [lw.select(lw.self_index(S) == 0, thin, 0)], **slab(slab_features))
    def total(acc: Value) -> Value:
        return lw.mma(lw.read(x), lw.cast(_weight(weight, packed), x.dtype), acc)

    for term in present(other, last):
        step = lw.iterate(L, [total], **slab(slab_others))
        total = step(lambda acc, y=term: lw.mma(lw.read(y.x), lw.read(y.weight), acc))
    lw.write(total, partial)


@shipped
@lw.kernel([*_RESULTS, lw.TilingConstraint(S, 4)])
def finish_slabs(partial: lw.Memory[S, T, N], y: lw.Memory[T, N], epilogue: Epilogue) -> None:
    lw.write(epilogue(slab_sum(partial)), y)
