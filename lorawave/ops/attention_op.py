"""Attention's two torch operators, and the launches behind them. `attend` checks the arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorawave.kernels.attention import attention
from lorawave.kernels.attention_backward import attention_dbias, attention_dkv, attention_dq
from lorawave.kernels.buckets import expand_buckets, fold_buckets
from lorawave.kernels.dropout import MOST_DROPPED
from lorawave.kernels.scores import Options
from lorawave.kernels.tuning import SLAB_QUERIES, for_decoding
from lorawave.ops import dropout, eager
from lorawave.ops.arguments import invalid, scattered, with_unit_stride
from lorawave.ops.bias import Buckets, t5_buckets

_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? stored_offset, Tensor? key_mask, "
    "Tensor? query_segments, Tensor? key_segments, Tensor? seed, str bias_kind, "
    "SymInt bias_distance, SymInt query_offset, SymInt? left, SymInt? right, float? scale, "
    "str? score_mod, float dropout_p, SymInt[]? shard"
)
_TENSORS = _INPUTS.count("Tensor")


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


class Inputs(NamedTuple):
    """The arguments that both operators take."""

    q: Tensor
    k: Tensor
    v: Tensor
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
    shard: Sequence[int] | None

    @property
    def keeps_lse_error(self) -> bool:
        """Whether scores can hold a sentinel such as finfo.min, beside which log n is lost."""
        return self.bias_kind == "dense" or self.score_mod is not None

    @property
    def bias_shifts_rows(self) -> bool:
        """Whether the bias is the same for all keys, and so moves nothing but the lse."""
        dense = self.bias_kind == "dense" and self.score_mod is None
        return dense and (self.bias.dim() == 0 or self.bias.shape[-1] == 1)

    @property
    def buckets(self) -> Buckets | None:
        if not self.bias_kind.startswith("t5"):
            return None
        return t5_buckets(self.bias.shape[0], self.bias_distance, self.bias_kind != "t5")

    def options(self) -> Options:
        fields = self._bias_options()
        fields.update(
            score_mod=self.score_mod,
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


def _empty_heads(like: Tensor, features: int) -> Tensor:
    """If `like` is a view of [B, S, H, D], so is this, and merging the heads needs no copy."""
    order = (0, 2, 1, 3) if 0 < like.stride(1) < like.stride(2) else (0, 1, 2, 3)
    shape = (*like.shape[:3], features)
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


@torch.library.custom_op(
    "lorawave::attention", mutates_args=(), schema=f"({_INPUTS}) -> (Tensor, Tensor, Tensor)"
)
def forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the lse, and the lse's rounding error, which is empty unless it is kept."""
    x = Inputs(*arguments)
    out, lse, error = _empty_results(*arguments)
    rows, options = [x.q, out, lse, error if x.keeps_lse_error else None], x.options()
    kernel = attention
    if x.q.shape[2] == 1 and x.shard is None and x.score_mod is None and options.slopes is None:
        kernel = for_decoding(attention)
        rows, options = _heads_as_rows(rows, options, x.k.shape[1])
    kernel(rows[0], x.k, x.v, *rows[1:], *options)
    return out, lse, error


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


@forward.register_fake
def _empty_results(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    x = Inputs(*arguments)
    lse = x.q.new_empty(x.q.shape[:3], dtype=torch.float32)
    error = lse.new_empty(lse.shape if x.keeps_lse_error else 0)
    return _empty_heads(x.q, x.v.shape[3]), lse, error


@torch.library.custom_op(
    "lorawave::attention_backward",
    mutates_args=(),
    schema=(
        "(Tensor dout, Tensor? dlse, Tensor out, Tensor lse, Tensor lse_error, bool[] wanted, "
        f"{_INPUTS}) -> Tensor[]"
    ),
)
def backward(
    dout: Tensor,
    dlse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    lse_error: Tensor,
    wanted: Sequence[bool],
    *arguments: Any,
) -> list[Tensor]:
    """The gradients that `wanted` selects among those of q, k, v and the bias."""
    x = Inputs(*arguments)
    options, dout = x.options(), with_unit_stride(dout)
    error = lse_error if x.keeps_lse_error else None
    dq, dk, dv = (_empty_heads(t, t.shape[3]) if w else None for t, w in zip(x[:3], wanted))
    shift, delta = torch.empty_like(lse), torch.empty_like(lse)
    sums = _zeroed_sums(x.q, options) if wanted[3] else (None, None, None)
    # Beside 16-bit products the test for a lone key would cost too much.
    rows = shift, delta, dlse is None and x.q.dtype == torch.float32
    attention_dq(x.q, x.k, x.v, out, lse, error, dout, dlse, *rows, dq, *sums, *options)
    shared = x.q, x.k, x.v, error, dout, *rows
    if dk is not None or dv is not None:
        attention_dkv(*shared, dk, dv, *options)
    found = [gradient for gradient in (dq, dk, dv) if gradient is not None]
    if wanted[3] and x.bias_shifts_rows:
        by_row = torch.zeros_like(lse) if dlse is None else dlse.masked_fill(lse.isneginf(), 0)
        found.append(_reduced(by_row[..., None].contiguous(), x.bias))
    elif wanted[3] and options.dense is not None:
        found.append(_dense_gradient(x.bias, shared, options))
    elif wanted[3]:
        found.append(_folded(x, next(partial for partial in sums if partial is not None)))
    return found


@backward.register_fake
def _empty_gradients(*arguments: Any) -> list[Tensor]:
    wanted, x = arguments[5], Inputs(*arguments[6:])
    found = [_empty_heads(t, t.shape[3]) for t, needed in zip(x[:3], wanted) if needed]
    return [*found, x.bias.new_empty(x.bias.shape)] if wanted[3] else found


def _zeroed_sums(q: Tensor, options: Any) -> tuple[Tensor | None, ...]:
    """Where `attention_dq` adds the gradient of a table, a table per query, or slopes."""
    slabs = 1
    if torch.are_deterministic_algorithms_enabled():
        slabs = max(1, q.shape[0] * -(-q.shape[2] // SLAB_QUERIES))
    return tuple(
        None if bias is None else q.new_zeros((*leading, *bias.shape), dtype=torch.float32)
        for bias, leading in (
            (options.table, [slabs]),
            (options.query_table, []),
            (options.slopes, [slabs]),
        )
    )


def _reduced(partial: Tensor, bias: Tensor) -> Tensor:
    same = partial.numel() == bias.numel()
    return (partial.view(bias.shape) if same else partial.sum_to_size(bias.shape)).to(bias.dtype)


def _folded(x: Inputs, partial: Tensor) -> Tensor:
    if (buckets := x.buckets) is None:
        return _reduced(partial, x.bias)
    dbias = x.bias.new_empty(x.bias.shape)
    fold_buckets(partial[0] if partial.shape[0] == 1 else partial.sum(0), dbias, buckets.runs)
    return dbias


def _dense_gradient(bias: Tensor, shared: tuple[Any, ...], options: Any) -> Tensor:
    """A vector or a scalar has too few tiles to fill a device, so it gets a sum for each head."""
    shape, dtype = (1,) * (4 - bias.dim()) + bias.shape, bias.dtype
    by_query, by_key = (own == size for own, size in zip(shape[2:], options.dense.shape[2:]))
    if not (by_query and by_key):
        shape, dtype = options.dense.shape[:2] + shape[2:], torch.float32
    partial = bias.new_empty(shape, dtype=dtype)
    attention_dbias(by_query, by_key)(*shared, partial, *options)
    return _reduced(partial, bias)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.settings = inputs[_TENSORS:]
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: None) -> tuple[Any, ...]:
    out, lse, error, *tensors = ctx.saved_tensors
    dout = torch.zeros_like(out) if dout is None else dout
    wanted = ctx.needs_input_grad[:4]
    found = call_backward(dout, dlse, out, lse, error, wanted, *tensors, *ctx.settings)
    return (*scattered(found, wanted), *[None] * (len(ctx.needs_input_grad) - 4))


forward.register_autograd(_differentiate, setup_context=_save)
call_forward = eager.shortcut(forward, _save, _differentiate)
call_backward = eager.shortcut(backward)
