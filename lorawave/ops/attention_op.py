"""Attention's operator: its inputs and its forward launches. `attend.py` checks the arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorawave.compiled import emulation
from lorawave.dispatch import operator
from lorawave.kernels.attention import Outputs, Parts, attention, attention_part, merge_parts
from lorawave.kernels.buckets import expand_buckets
from lorawave.kernels.dropout import MOST_DROPPED
from lorawave.kernels.scores import LABEL, Captured, Options
from lorawave.kernels.spans import find_ranges, find_spans
from lorawave.kernels.tuning import (
    SPAN_KEYS,
    key_parts,
)
from lorawave.kernels.unseen import tame_unseen, zero_padding
from lorawave.ops import dropout
from lorawave.ops.arguments import check_tensor, invalid, machine
from lorawave.ops.bias import Buckets, t5_buckets
from lorawave.runtime.launch import target_of


class Shard(NamedTuple):
    """Where q, k and v lie in a larger problem, as under context parallelism.

    Distances, `score_mod` and dropout then see the larger problem's positions and heads. Biases
    and masks that have a head, query or key axis are the shard's own slices.
    """

    first_head: int
    first_query: int
    first_key: int
    all_heads: int
    all_queries: int


class Tensors(NamedTuple):
    """Those that `score_mod` captured."""

    first: Any = None
    second: Any = None
    third: Any = None
    fourth: Any = None


class Inputs(NamedTuple):
    """A larger operator takes this without q, k and v, and fills them in within its body."""

    q: Any
    k: Any
    v: Any
    bias: Any
    stored_offset: Tensor | None
    key_mask: Tensor | None
    query_segments: Tensor | None
    key_segments: Tensor | None
    seed: Tensor | None
    bias_kind: str
    bias_distance: int
    query_offset: int
    left: int | None
    right: int | None
    scale: float | None
    score_mod: str | None
    dropout_p: float
    passes_over: bool  # Whether the window or the segments may hide a key from all queries.
    return_lse: bool
    sinks: Any = None
    captured: Tensors | None = None
    shard: tuple[int, ...] | None = None

    @property
    def mod_hides(self) -> bool:
        loads = any([x is not None and x.is_floating_point() for x in self.captured or ()])
        return loads or (self.score_mod is not None and "inf" in self.score_mod)

    @property
    def hides_keys(self) -> bool:
        """Whether there may be a key that no query sees."""
        masked = self.key_mask is not None or self.bias_kind == "dense"
        return masked or self.mod_hides or self.passes_over

    @property
    def shares_segments(self) -> bool:
        """Whether the queries' and the keys' are surely one tensor."""
        return self.key_segments is not None and not self.passes_over and self.shard is None

    @property
    def bias_shifts_rows(self) -> bool:
        """Whether the bias is the same for all keys, and so moves nothing but the lse."""
        dense = self.bias_kind == "dense" and self.score_mod is None and self.sinks is None
        return dense and (self.bias.dim() == 0 or self.bias.shape[-1] == 1)

    @property
    def buckets(self) -> Buckets | None:
        if not self.bias_kind.startswith("t5"):
            return None
        return t5_buckets(int(self.bias.shape[0]), int(self.bias_distance), self.bias_kind != "t5")

    def options(self) -> Any:
        fields = self._bias_options()
        fields.update(
            score_mod=self.score_mod,
            captured=in_four_dimensions(self.captured),
            stored_offset=self.stored_offset,
            key_mask=self.key_mask,
            query_segments=self.query_segments,
            key_segments=self.key_segments,
            seed=self.seed,
        )
        if self.seed is not None:
            batch, heads, queries, _ = self.q.shape
            whole = heads * queries if self.shard is None else self.shard[3] * self.shard[4]
            if batch * whole > MOST_DROPPED:
                raise invalid("q", "has over 2**30 rows in all, too many for dropout")
            p = self.dropout_p
            fields.update(threshold=dropout.threshold(p), keep_scale=dropout.keep_scale(p))
        if self.shard is not None:
            fields.update(zip(Shard._fields, self.shard))
        scale = self.q.shape[3] ** -0.5 if self.scale is None else self.scale
        return Options(scale, self.query_offset, self.left, self.right, **fields)

    def _bias_options(self) -> dict[str, Any]:
        bias, rows = self.bias, self.q.shape[:3]
        if bias is None:
            return {}
        if self.bias_kind == "dense":
            return {"dense": bias.expand(*rows, self.k.shape[2])}
        if self.bias_kind == "alibi":
            return {"slopes": bias}
        if (buckets := self.buckets) is not None:
            table = bias.new_empty((rows[1], buckets.entries), dtype=torch.float32)
            expand_buckets(bias, table, buckets.runs)
            return {"table": table, "min_distance": buckets.min_distance, "clamp": True}
        fields = {"min_distance": self.bias_distance, "clamp": self.bias_kind == "clamp"}
        if bias.dim() == 4:
            return fields | {"query_table": bias.expand(*rows, -1)}
        return fields | {"table": bias.expand(rows[1], -1)}


class Results(NamedTuple):
    out: Any
    lse: Any = None
    shift: Any = None  # With `rest`, as in `Rows`.
    rest: Any = None
    k: Any = None  # With `v`, the copies that the kernels read if keys are hidden.
    v: Any = None
    spans: Any = None  # The queries'.


def in_four_dimensions(tensors: Iterable[Tensor | None] | None) -> Any:
    if tensors is None:
        return None
    return Captured(*(x if x is None else x[(None,) * (4 - x.dim())] for x in tensors))


def empty_heads(like: Tensor, features: int) -> Tensor:
    """If `like` is a view of [B, S, H, D], so is this, and merging the heads needs no copy."""
    order = (0, 2, 1, 3) if 0 < like.stride(1) < like.stride(2) else (0, 1, 2, 3)
    shape = (*like.shape[:3], features)
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def _check(x: Inputs) -> None:
    check_tensor("k", x.k, [x.q.dtype])
    check_tensor("v", x.v, [x.q.dtype])


def _refusal(x: Inputs, fits: Callable[[Inputs], bool]) -> str:
    size, target = max(x.q.shape[3], x.v.shape[3]), emulation.target or target_of(x.q.device)
    problem = f"Attention with head size {size} in {x.q.dtype} does not fit {target}"
    for n in reversed(range(4, (size - 1).bit_length())):
        if fits(x._replace(q=x.q[..., : 1 << n], k=x.k[..., : 1 << n], v=x.v[..., : 1 << n])):
            return f"{problem}. The largest power of two that fits is {1 << n}."
    return f"{problem}, nor does a smaller one with these options."


def tamed_keys(x: Inputs, options: Any) -> tuple[Tensor, Tensor]:
    k, v = (empty_heads(t, t.shape[3]) for t in (x.k, x.v))
    if not x._replace(key_mask=None).hides_keys:
        zero_padding(x.k, x.v, k, v, x.key_mask)
        return k, v
    unused = dict.fromkeys(("table", "query_table", "min_distance", "slopes", "seed", "threshold"))
    tame_unseen(x.q, x.k, x.v, k, v, options._replace(**unused))
    return k, v


def spans_of(x: Inputs, by_key: bool = False) -> Tensor | None:
    """The queries' or the keys'. A key's span takes no account of the key mask."""
    rows, *masks = x.q, x.query_segments, x.key_segments, x.key_mask
    if by_key:
        rows, *masks = x.k, x.key_segments, x.query_segments, None
    if all(mask is None for mask in masks):
        return None
    batch, ids, ranges = rows.shape[0], masks[1], None
    length = 1 if ids is None else rows.shape[2]  # A key mask alone gives all rows one span.
    spans = rows.new_empty((batch, LABEL + 1, length), dtype=torch.int32)
    chunks = 2 if machine(rows.device)[0] else 1  # A GPU reads a second in the time of a launch.
    if ids is not None and isinstance(keys := ids.shape[1], int) and keys > chunks * SPAN_KEYS:
        find_ranges(ids, ranges := ids.new_empty((batch, 2, -(-keys // SPAN_KEYS))))
    find_spans(*masks, spans, x.key_segments if x.shares_segments else None, ranges)
    return spans


def skipping(x: Inputs, options: Any, spans: Tensor | None) -> Any:
    if spans is not None and x.shares_segments:
        options = options._replace(query_segments=None, key_segments=None, labelled=True)
    if spans is not None and x.key_segments is None:
        spans = spans.expand(-1, -1, x.q.shape[2])
    return options._replace(spans=spans)


@operator(
    "attention",
    outputs=["out", "lse"],
    autocast=["q", "k", "v"],
    check=_check,
    refusal=_refusal,
)
def attend(x: Inputs) -> Results:
    out, options = empty_heads(x.q, x.v.shape[3]), x.options()
    shift, rest = (x.q.new_empty(x.q.shape[:3], dtype=torch.float32) for _ in range(2))
    lse = torch.empty_like(shift) if x.return_lse else None
    # For one query, a copy of the keys would cost more than all the rest.
    decoding = bool(x.q.shape[2] == 1) and x.shard is None  # A size may be symbolic.
    alone = decoding and not x.mod_hides
    tamed = tamed_keys(x, options) if x.hides_keys and not alone else ()
    sinks = None if x.sinks is None else x.sinks[:, None].expand(shift.shape)
    rows: list[Any] = [x.q, out, lse, shift, rest, sinks]
    by_head = options.dense is not None and options.dense.stride(1) != 0
    if decoding and x.score_mod is None and options.slopes is None and not by_head:
        rows, options = _heads_as_rows(rows, options, x.k.shape[1])
    k, v = tamed or (x.k, x.v)
    spans = None if decoding else spans_of(x)
    options = skipping(x, options, spans)
    _forward(rows[0], k, v, Outputs(*rows[1:]), x.hides_keys and alone, options)
    return Results(out, lse, shift, rest, *tamed)._replace(spans=spans)


def if_known(choose: Callable[..., int], *sizes: Any) -> int:
    """A size that stays symbolic is not worth fixing."""
    return choose(*sizes) if all(isinstance(n, int) for n in sizes) else 1


def _forward(q: Tensor, k: Tensor, v: Tensor, outputs: Any, hide_unseen: bool, o: Any) -> None:
    batch, heads, queries, _ = q.shape
    if (count := if_known(key_parts, batch * heads, queries, k.shape[2])) == 1:
        return attention(q, k, v, outputs, hide_unseen, o)
    like = outputs.shift, outputs.shift, outputs.out
    parts = Parts(*(outputs.shift.new_empty((count, *x.shape)) for x in like))
    attention_part(q, k, v, parts, hide_unseen, o)
    merge_parts(parts, outputs, o.keep_scale)


def _heads_as_rows(rows: list[Any], options: Any, groups: int) -> tuple[list[Any], Any]:
    """With one query, the heads that share keys become a tile's rows, and read those keys once."""
    batch, heads = rows[0].shape[:2]

    def folded(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.squeeze(2).unflatten(1, (groups, heads // groups))

    table = (
        options.query_table
        if options.table is None
        else options.table[:, None].expand(batch, -1, -1, -1)
    )
    segments = options.query_segments
    return list(map(folded, rows)), options._replace(
        one_position=True,
        table=None,
        query_table=folded(table),
        dense=folded(options.dense),
        query_segments=None if segments is None else segments.expand(-1, heads // groups),
    )
