"""Ring attention: queries stay, and keys and values pass from each rank to the next.

A step is up to four blocks, each a chunk of queries against a chunk of keys. A chunk's positions
are consecutive, so a block is plain attention on a `Shard`. The next step's tensors travel while
this step's blocks run.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lorawave.distributed import zigzag
from lorawave.distributed.agreement import Group, place
from lorawave.ops import attention_op
from lorawave.ops.attention_op import Inputs, Results, Shard

_KEYS, _GRADIENTS = 0, 2  # The first tag of each of the two pairs of tensors that travel.


def attention(x: Inputs, group: Group) -> tuple[Tensor, Tensor]:
    if x.bias is not None and not (x.bias_kind == "dense" and 1 not in x.bias.shape[2:]):
        x = x._replace(bias=x.bias.float())  # Several blocks add to its gradient.
    return _Ring.apply(group, *x)


class _Block(NamedTuple):
    """`rows` index the rank's queries, `keys` the visiting shard, and `bias` the rank's bias."""

    inputs: Inputs
    rows: slice
    keys: slice
    bias: tuple[slice, ...]


def _chunks(rank: int, ranks: int, length: int) -> Iterator[tuple[slice, slice]]:
    """Each of a rank's chunks as a slice of its shard, and of the whole sequence."""
    size = length // 2
    for own, n in enumerate(zigzag.chunks(rank, ranks) if size else ()):
        yield slice(own * size, (own + 1) * size), slice(n * size, (n + 1) * size)


def _hidden(x: Inputs, positions: slice, columns: slice) -> bool:
    """Whether the window hides a whole block. An offset in a tensor is left to the kernels."""
    if x.stored_offset is not None:
        return False
    least = positions.start + x.query_offset - (columns.stop - 1)
    most = positions.stop - 1 + x.query_offset - columns.start
    return (x.left is not None and least > x.left) or (x.right is not None and most < -x.right)


def _bias_index(x: Inputs, rows: slice, columns: slice) -> tuple[slice, ...]:
    if x.bias is None or x.bias.dim() != 4:
        return ()
    every = slice(None)
    by_query, by_key = x.bias.shape[2] != 1, x.bias_kind == "dense" and x.bias.shape[3] != 1
    return every, every, rows if by_query else every, columns if by_key else every


def _blocks(x: Inputs, rank: int, owner: int, ranks: int) -> Iterator[_Block]:
    """The visible blocks of `rank`'s queries against `owner`'s keys, which `x` holds."""
    heads, queries = x.q.shape[1:3]
    pairs = itertools.product(_chunks(rank, ranks, queries), _chunks(owner, ranks, x.k.shape[2]))
    for (rows, positions), (keys, columns) in pairs:
        if _hidden(x, positions, columns):
            continue
        index = _bias_index(x, rows, columns)
        inputs = x._replace(
            q=x.q[:, :, rows],
            k=x.k[:, :, keys],
            v=x.v[:, :, keys],
            bias=None if x.bias is None else x.bias[index],
            key_mask=_columns(x.key_mask, columns),
            query_segments=_columns(x.query_segments, positions),
            key_segments=_columns(x.key_segments, columns),
            shard=(*Shard(0, positions.start, columns.start, heads, queries * ranks),),
        )
        yield _Block(inputs, rows, keys, index)


def _columns(mask: Tensor | None, columns: slice) -> Tensor | None:
    return None if mask is None else mask[:, columns]


def _pass_on(tensors: Sequence[Tensor], tag: int, group: Group) -> Callable[[], list[Tensor]]:
    """Starts sending to the next rank. The result waits for what the previous rank sent."""
    rank, ranks = place(group)
    if ranks == 1 or not tensors:
        return lambda: list(tensors)
    sent = [tensor.contiguous() for tensor in tensors]
    received = [torch.empty_like(tensor) for tensor in sent]
    transfers = [
        dist.P2POp(action, tensor, group=group, tag=tag + n, group_peer=peer % ranks)
        for action, buffers, peer in (
            (dist.isend, sent, rank + 1),
            (dist.irecv, received, rank - 1),
        )
        for n, tensor in enumerate(buffers)
    ]
    requests = dist.batch_isend_irecv(transfers)

    def wait() -> list[Tensor]:
        for request in requests:
            request.wait()
        sent.clear()
        return received

    return wait


def _steps(x: Inputs, group: Group) -> Iterator[Iterator[_Block]]:
    rank, ranks = place(group)
    for step in range(ranks):
        arriving = _pass_on([x.k, x.v], _KEYS, group) if step + 1 < ranks else None
        yield _blocks(x, rank, (rank - step) % ranks, ranks)
        if arriving is not None:
            k, v = arriving()
            x = x._replace(k=k, v=v)


class _Softmax:
    """The online softmax once more, with whole blocks for tiles."""

    def __init__(self, x: Inputs) -> None:
        self.top = x.q.new_full(x.q.shape[:3], -math.inf, dtype=torch.float32)
        self.total = torch.zeros_like(self.top)
        self.sum = self.top.new_zeros((*self.top.shape, x.v.shape[3]))

    def add(self, rows: slice, block: Results) -> None:
        top, new_top = self.top[:, :, rows], torch.maximum(self.top[:, :, rows], block.lse)
        shift = new_top.masked_fill(new_top == -math.inf, 0)
        decay, weight = (top - shift).exp(), (block.lse - shift + block.rest).exp()
        self.total[:, :, rows].mul_(decay).add_(weight)
        self.sum[:, :, rows].mul_(decay[..., None]).addcmul_(block.out, weight[..., None])
        top.copy_(new_top)

    def results(self, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """The first four of `Results`."""
        empty, lse = self.total == 0, self.top + self.total.log()
        out = self.sum / self.total.masked_fill(empty, 1)[..., None]
        parts = lse, self.top - lse + self.total.log()
        return out.to(dtype), lse, *(x.masked_fill(empty, 0) for x in parts)


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group, *arguments: Any) -> tuple[Tensor, Tensor]:
        x = Inputs(*arguments)
        softmax = _Softmax(x)
        for blocks in _steps(x, group):
            for block in blocks:
                softmax.add(block.rows, attention_op.attend(block.inputs))
        out, lse, shift, rest = softmax.results(x.q.dtype)
        tensors = {name: t for name, t in x._asdict().items() if isinstance(t, Tensor)}
        ctx.save_for_backward(out, lse, shift, rest, *tensors.values())
        ctx.group, ctx.names = group, list(tensors)
        ctx.settings = {name: value for name, value in x._asdict().items() if name not in tensors}
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
        """Every block sees the whole row's results. A shard's dk and dv follow it one step
        behind, gathering each rank's part, and the last step brings them home."""
        out, lse, shift, rest, *tensors = ctx.saved_tensors
        x = Inputs(**ctx.settings, **dict(zip(ctx.names, tensors)))
        wanted = ctx.needs_input_grad[1:5]
        names = [name for name, needed in zip(Inputs._fields, wanted) if needed]
        results, grads = (out, lse, shift, rest), (dout, dlse)
        dq = _zeros(x.q) if wanted[0] else None
        dbias = torch.zeros_like(x.bias) if wanted[3] else None
        arriving: Callable[[], list[Tensor]] = list
        for blocks in _steps(x, ctx.group):
            dk, dv = (_zeros(t) if needed else None for t, needed in zip(x[1:3], wanted[1:3]))
            for block in blocks:
                own = _rows(results, block.rows), _rows(grads, block.rows)
                found = attention_op.attend.gradients(block.inputs, *own, names).values()
                rows, keys = ((slice(None), slice(None), n) for n in (block.rows, block.keys))
                places = rows, keys, keys, block.bias
                for total, index, gradient in zip((dq, dk, dv, dbias), places, found):
                    if total is not None and gradient is not None:
                        total[index].add_(gradient)
            sums = [total for total in (dk, dv) if total is not None]
            for total, earlier in zip(sums, arriving()):
                total += earlier
            arriving = _pass_on(sums, _GRADIENTS, ctx.group)
        home = iter(arriving())
        gradients = dq, *(next(home) if needed else None for needed in wanted[1:3]), dbias
        return None, *gradients, *[None] * (len(x) - 4)


def _rows(tensors: Sequence[Tensor | None], rows: slice) -> Results:
    return Results(*(None if t is None else t[:, :, rows] for t in tensors))


def _zeros(like: Tensor) -> Tensor:
    """Sums are float32. Autograd rounds each to its input's dtype."""
    return like.new_zeros(like.shape, dtype=torch.float32)
