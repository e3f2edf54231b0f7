"""Attention between two exchanges: each rank takes some of the heads over the whole sequence."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lorawave.distributed import zigzag
from lorawave.distributed.agreement import Group, place
from lorawave.ops import attention_op
from lorawave.ops.arguments import invalid
from lorawave.ops.attention_op import Inputs, Shard


def check_heads(heads: int, ranks: int) -> None:
    if heads % ranks:
        problem = f"has {heads} heads, which {ranks} ranks cannot share equally. Use mode='ring'"
        raise invalid("q", problem)


def attention(x: Inputs, group: Group) -> tuple[Tensor, Tensor]:
    rank, ranks = place(group)
    heads, queries = x.q.shape[1:3]
    first = rank * heads // ranks
    travelling = {"q": x.q, "k": x.k, "v": x.v}
    if x.bias is not None and x.bias.dim() == 4 and x.bias.shape[2] != 1:
        travelling["bias"] = x.bias
    elif x.bias is not None:
        x = x._replace(bias=_own_heads(x, first, heads // ranks))
    found = _Exchange.apply(group, True, *(_divisible(t, ranks) for t in travelling.values()))
    x = x._replace(
        **dict(zip(travelling, found)), shard=(*Shard(first, 0, 0, heads, queries * ranks),)
    )
    return _Exchange.apply(group, False, *attention_op.attend(x)[:2])


def _own_heads(x: Inputs, first: int, count: int) -> Tensor:
    """The part of a bias with no query axis that serves the rank's heads."""
    if x.bias.dim() == 1 and x.bias_kind != "alibi":
        return x.bias
    dim = 1 if x.bias.dim() == 4 or x.bias_kind.startswith("t5") else 0
    return x.bias if x.bias.shape[dim] == 1 else x.bias.narrow(dim, first, count)


def _divisible(tensor: Tensor, ranks: int) -> Tensor:
    """A head that the queries of several ranks share is sent to each of them."""
    copies = ranks // math.gcd(tensor.shape[1], ranks)
    return tensor if copies == 1 else tensor.repeat_interleave(copies, dim=1)


def _exchanged(tensors: Sequence[Tensor], to_heads: bool, group: Group) -> list[Tensor]:
    """From [B, H, S / c, ...] in zigzag order to [B, H / c, S, ...] in natural order, or back."""
    ranks, pending = place(group)[1], []
    for tensor in tensors:
        if to_heads:
            parts = tensor.tensor_split(ranks, 1)
        else:
            parts = tuple(zigzag.part(tensor, 2, n, ranks) for n in range(ranks))
        sent = torch.stack(parts).contiguous()
        received = torch.empty_like(sent)
        request = dist.all_to_all_single(received, sent, group=group, async_op=True)
        pending.append((request, received))
    found = []
    for request, received in pending:
        request.wait()
        parts = received.unbind()
        found.append(zigzag.joined(parts, 2) if to_heads else torch.cat(parts, 1))
    return found


class _Exchange(torch.autograd.Function):
    """One node for all tensors, so that ranks send the same whichever results their losses use."""

    @staticmethod
    def forward(ctx: Any, group: Group, to_heads: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group, ctx.to_heads = group, to_heads
        found = _exchanged(tensors, to_heads, group)
        ctx.mark_non_differentiable(*(y for y, x in zip(found, tensors) if not x.requires_grad))
        return tuple(found)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[2:]
        sent = [gradient for gradient, needed in zip(gradients, wanted) if needed]
        received = iter(_exchanged(sent, not ctx.to_heads, ctx.group))
        return None, None, *(next(received) if needed else None for needed in wanted)
