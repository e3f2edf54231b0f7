"""Finds the span of keys that each block of queries may see, by its segments and the key mask.

Attention's loops then visit that span alone, and need no mask where a whole tile is visible. Ids in
any order are right. Those that stand together, as in a packed batch, give short spans.
"""

from typing import Any

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.scores import B, F, M, N, Span, W
from lorawave.kernels.tuning import SPAN_KEYS, shipped

_OWN_LABEL = 1 << 30  # An id of smaller magnitude is its own label.

C, Z = lw.symbols("C Z")  # chunks of keys, and the two ends of a range


@lw.kernel([lw.WorkgroupConstraint(N, SPAN_KEYS), lw.WorkgroupConstraint(B, 1)])
def find_ranges(segments: lw.Memory[B, N], ranges: lw.Memory[B, Z, C]) -> None:
    """The least and the greatest id of each chunk."""
    for place, end in enumerate((lw.min, lw.max)):
        lw.write(end(lw.read(segments), N), ranges, {Z: place, C: lw.tile_index(N)})


@shipped
@lw.kernel(
    [
        lw.WorkgroupConstraint(M, 64),
        lw.WorkgroupConstraint(B, 1),
        lw.TilingConstraint(N, SPAN_KEYS),
        lw.TilingConstraint(C, 64),
        lw.TilingConstraint(W, 32),
    ]
)
def find_spans(
    query_segments: lw.Memory[B, M] | None,
    key_segments: lw.Memory[B, N] | None,
    key_mask: lw.Memory[B, N, lw.i1] | None,
    spans: lw.Memory[B, F, M, lw.i32],
    shared: lw.Memory[B, W] | None,
    ranges: lw.Memory[B, Z, C] | None = None,
) -> None:
    """With queries and keys exchanged, it finds the queries that may see a block of keys.

    If both have the same segments, `shared` holds those once more, and each id gets a label.
    With the keys' `ranges`, it reads only the chunks that may matter.
    """
    ids = query_segments and _Ids(lw.read(query_segments))
    zero = lw.Register[B, N, lw.i32](0)
    near = ids.near(ranges) if ids and ranges else {}

    @lw.iterate(N, init_args=[zero + N, zero, zero], **near)
    def found(first: Value, last: Value, count: Value) -> tuple[Value, Value, Value]:
        key, seen = lw.cast(lw.self_index(N), lw.i32), lw.read(key_mask) if key_mask else True
        seen &= ids.may_hold(lw.read(key_segments)) if ids and key_segments else True
        first = lw.select(seen, lw.minimum(first, key), first)
        return first, lw.select(seen, key + 1, last), count + lw.cast(seen, lw.i32)

    first, last, count = (lw.cast(f(x, N), lw.i32) for f, x in zip((lw.min, lw.max, lw.sum), found))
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

    def near(self, ranges: Any) -> dict[str, Value]:
        """The bounds of a loop over the keys, from the first chunk that overlaps to the last."""
        zero = lw.Register[B, lw.i64](0)

        @lw.iterate(C, init_args=[zero + C, zero])
        def ends(first: Value, last: Value) -> tuple[Value, Value]:
            chunk, (low, high) = lw.self_index(C), (lw.read(ranges, {Z: n}) for n in range(2))
            overlaps = (low <= self.high) & (high >= self.low)
            first = lw.minimum(first, lw.min(lw.select(overlaps, chunk, C), C))
            return first, lw.maximum(last, lw.max(lw.select(overlaps, chunk + 1, 0), C))

        return {name: lw.max(x, B) * SPAN_KEYS for name, x in zip(("start", "stop"), ends)}

    def may_hold(self, other: Any) -> Value:
        inner = (other >= self.inner_low) & (other <= self.inner_high)
        return (other == self.low) | (other == self.high) | inner
