"""`context_parallel_attention`: checks a rank's arguments, and hands them to a mode."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Tensor

from lorawave.distributed import all_to_all, ring, zigzag
from lorawave.distributed.agreement import Group, agreement, place
from lorawave.ops.arguments import FLOATS, check_shape, check_tensor, invalid
from lorawave.ops.attend import checked, passes_over, position_offset, segment_pair, window_sides
from lorawave.ops.attention_op import Inputs, attend
from lorawave.ops.bias import Bias

_MODES = {"ring": ring.attention, "all_to_all": all_to_all.attention}


def context_parallel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Bias | None = None,
    *,
    group: Group = None,
    mode: str = "ring",
    **attention_options: Any,
) -> Any:
    """This rank's shard of `ops.attention` over the whole sequence. Every rank must call it.

    `q`, `k` and `v` are shards along dimension 2, as `shard` cuts them. A bias with a query axis
    holds the rank's rows, and a dense one all key columns in natural order. Any other bias is the
    same on all ranks, as `sinks` are, and its gradient is the rank's share of the sum. `key_mask`
    and `segment_ids` may be whole or shards. Dropout takes the seed of the group's first rank.
    """
    ranks = place(group)[1]
    return_lse = bool(attention_options.pop("return_lse", False))
    with agreement(group) as claims:
        if mode not in _MODES:
            raise invalid("mode", f"must be 'ring' or 'all_to_all', not {mode!r}")
        x = _checked(q, k, v, bias, attention_options, ranks)
        if mode == "all_to_all":
            all_to_all.check_heads(x.q.shape[1], ranks)
        claims.update(mode=mode, causal=bool(attention_options.get("causal")), **x._asdict())
    out, lse = _MODES[mode](_completed(x._replace(sinks=None), group), group)
    if x.sinks is not None:
        out, lse = _with_sinks(out, lse, x.sinks.float()[:, None])
    return (out, lse) if return_lse else out


def _with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """They join each row once, after all ranks' keys."""
    lse = lse.masked_fill(empty := lse.isneginf(), 0)
    out = (out * (lse - sinks).sigmoid()[..., None]).to(out.dtype)
    return out, sinks.where(empty, lse.logaddexp(sinks))


def _checked(
    q: Tensor, k: Tensor, v: Tensor, bias: Bias | None, options: dict[str, Any], ranks: int
) -> Inputs:
    """Applies `ops.attention`'s own checks to the rank's queries and a stand-in for all keys."""
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, tensor, FLOATS)
        check_shape(name, tensor, B=None, H=None, S=None, D=None)
        zigzag.check_chunks(name, tensor, 2)
    check_shape("v", v, B=None, Hkv=None, Sk=k.shape[2], Dv=None)
    queries, keys = q.shape[2] * ranks, k.shape[2] * ranks
    sides = window_sides(options.get("window"), options.get("causal", False))
    offset = position_offset(options.get("query_offset"), queries, keys, bias, sides)
    key_mask, segments = options.get("key_mask"), segment_pair(options.get("segment_ids"))

    def sized(tensor: Any, dim: int, length: int, whole: int) -> Any:
        """A stand-in of `length` for a tensor that is whole or a shard. Any other is kept."""
        if not isinstance(tensor, Tensor) or tensor.dim() <= dim:
            return tensor
        if tensor.shape[dim] not in (whole, whole // ranks):
            return tensor
        return tensor.new_empty(()).expand(*tensor.shape[:dim], length, *tensor.shape[dim + 1 :])

    changed = {"query_offset": offset, "key_mask": sized(key_mask, 1, keys, keys)}
    if options.get("segment_ids") is not None:
        pair = sized(segments[0], 1, q.shape[2], queries), sized(segments[1], 1, keys, keys)
        changed["segment_ids"] = pair
    x = checked(
        q,
        sized(k, 2, keys, keys),
        sized(v, 2, keys, keys),
        bias,
        return_lse=True,
        **options | changed,
    )
    if x.captured is not None:
        raise invalid("score_mod", "cannot capture tensors under context parallelism")
    x = x._replace(
        k=k,
        v=v,
        bias=x.bias[(None,) * (4 - x.bias.dim())] if x.bias_kind == "dense" else x.bias,
        key_mask=key_mask,
        query_segments=segments[0],
        key_segments=segments[1],
        passes_over=passes_over(offset, queries, keys, sides, segments),
    )
    return attend.checked(x)


def _completed(x: Inputs, group: Group) -> Inputs:
    """With whole masks in natural order, and one seed for all ranks."""
    ranks, changed = place(group)[1], {}
    for name, along in (("key_mask", x.k), ("query_segments", x.q), ("key_segments", x.k)):
        mask = getattr(x, name)
        if mask is not None and mask.shape[1] != along.shape[2] * ranks:
            changed[name] = zigzag.gathered(mask, 1, group)
    if x.seed is not None:
        changed["seed"] = x.seed.clone()
        dist.broadcast(changed["seed"], group=group, group_src=0)
    return x._replace(**changed)  # type: ignore[arg-type]
