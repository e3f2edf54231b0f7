"""Finds the span of keys that each block of queries may see, by its segments and the key mask.

Attention's loops then visit that span alone, and need no mask where a whole tile is visible. Ids in
any order are right. Those that stand together, as in a packed batch, give short spans.
"""

from typing import Any

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.scores import B, F, M, N, Span, W
from lorawave.kernels.tuning import shipped

_OWN_LABEL = 1 << 30  # An id of smaller magnitude is its own label.


@shipped
@lw.kernel(
    [
        lw.WorkgroupConstraint(M, 64),
        lw.WorkgroupConstraint(B, 1),
        lw.TilingConstraint(N, 4096),
        lw.TilingConstraint(W, 32),
    ]
)
def find_spans(
    query_segments: lw.Memory[B, M] | None,
    key_segments: lw.Memory[B, N] | None,
    key_mask: lw.Memory[B, N, lw.i1] | None,
    spans: lw.Memory[B, F, M, lw.i32],
    shared: lw.Memory[B, W] | None,
) -> None:
    """With queries and keys exchanged, it finds the queries that may see a block of keys.

    If both have the same segments, `shared` holds those once more, and each id gets a label.
    """
    ids = query_segments and _Ids(lw.read(query_segments))
    zero = lw.Register[B, lw.i32](0)

    @lw.iterate(N, init_args=[zero + N, zero, zero])
    def found(first: Value, last: Value, count: Value) -> tuple[Value, Value, Value]:
        key, seen = lw.cast(lw.self_index(N), lw.i32), lw.read(key_mask) if key_mask else True
        seen &= ids.may_hold(lw.read(key_segments)) if ids and key_segments else True
        return (
            lw.minimum(first, lw.min(lw.select(seen, key, N), N)),
            lw.maximum(last, lw.max(lw.select(seen, key + 1, 0), N)),
            count + lw.cast(lw.sum(seen, N), lw.i32),
        )

    first, last, count = found
    solid = (count == last - first) & (ids.low == ids.high if ids else True)
    label = _labels(lw.read(query_segments), shared) if shared and query_segments else 0
    for field, value in enumerate([*Span(first, last, lw.select(solid, last, 0)), label]):
        lw.write(value, spans, {F: field})


def _labels(ids: Value, every: Any) -> Value:
    """32 bits that are equal where the ids are. A large id is named after its first place."""
    if ids.dtype != lw.i64:
        return ids
    large = (ids >= _OWN_LABEL) | (ids <= -_OWN_LABEL)

    @lw.iterate(W, [lw.Register[B, M, lw.i64](0) + W], stop=lw.max(large, B, M) * W)
    def place(first: Value) -> Value:
        return lw.minimum(first, lw.min(lw.select(ids == lw.read(every), lw.self_index(W), W), W))

    return lw.select(large, _OWN_LABEL + place, ids)


class _Ids:
    """A block's ids, as their two ends and the range of the rest. That is exact for up to three."""

    def __init__(self, ids: Value) -> None:
        self.low, self.high = lw.min(ids, M), lw.max(ids, M)
        self.inner_low = lw.min(lw.select(ids > self.low, ids, self.high), M)
        self.inner_high = lw.max(lw.select(ids < self.high, ids, self.low), M)

    def may_hold(self, other: Any) -> Value:
        inner = (other >= self.inner_low) & (other <= self.inner_high)
        return (other == self.low) | (other == self.high) | inner
