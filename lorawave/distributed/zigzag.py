"""The zigzag order, which gives every rank the same work under a causal mask.

With c ranks the sequence is cut into 2c chunks. Rank r holds chunk r, then chunk 2c - 1 - r:

    chunk   0  1  2  3  4  5
    rank    0  1  2  2  1  0
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lorawave.distributed.agreement import Group, agreement, place
from lorawave.ops.arguments import integer, invalid


def shard(tensor: Tensor, dim: int, group: Group = None) -> Tensor:
    """This rank's two chunks of `tensor` along `dim`. It does not communicate."""
    rank, ranks = place(group)
    dim = _dimension("tensor", tensor, dim)
    if tensor.shape[dim] % (2 * ranks):
        raise invalid(
            "tensor",
            f"has length {tensor.shape[dim]} along dimension {dim}, which must be a multiple of "
            f"{2 * ranks}: two chunks for each of {ranks} ranks. Pad it",
        )
    return part(tensor, dim, rank, ranks)


def unshard(local: Tensor, dim: int, group: Group = None) -> Tensor:
    """The whole tensor in natural order, on every rank.

    The gradient goes to the rank's own chunks alone, which is right if all ranks compute the same
    loss from the result.
    """
    with agreement(group) as claims:
        dim = _dimension("local", local, dim)
        check_chunks("local", local, dim)
        claims.update(local=local.detach(), dim=dim)
    return gathered(local, dim, group)


def check_chunks(name: str, local: Tensor, dim: int) -> None:
    if local.shape[dim] % 2:
        raise invalid(
            name,
            f"has the odd length {local.shape[dim]} along dimension {dim}, but a shard is two "
            "equal chunks. The whole length must be a multiple of twice the number of ranks",
        )


def chunks(rank: int, ranks: int) -> tuple[int, int]:
    return rank, 2 * ranks - 1 - rank


def part(whole: Tensor, dim: int, rank: int, ranks: int) -> Tensor:
    size = whole.shape[dim] // (2 * ranks)
    return torch.cat([whole.narrow(dim, n * size, size) for n in chunks(rank, ranks)], dim)


def joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    """The inverse of `part`, from every rank's."""
    early, late = zip(*(x.tensor_split(2, dim) for x in parts))
    return torch.cat([*early, *reversed(late)], dim)


def gathered(local: Tensor, dim: int, group: Group) -> Tensor:
    rank, ranks = place(group)
    sent = local.detach().contiguous()
    parts = [torch.empty_like(sent) for _ in range(ranks)]
    dist.all_gather([as_bytes(x) for x in parts], as_bytes(sent), group)
    parts[rank] = local
    return joined(parts, dim)


def as_bytes(contiguous: Tensor) -> Tensor:
    """Back ends move bytes of any dtype, but each refuses some dtypes by name."""
    return contiguous.as_strided([contiguous.numel()], [1]).view(torch.uint8)


def _dimension(name: str, tensor: Any, dim: int) -> int:
    if not isinstance(tensor, Tensor):
        raise invalid(name, f"must be a torch.Tensor, not {type(tensor).__name__}")
    if not -tensor.dim() <= integer("dim", dim) < tensor.dim():
        raise invalid("dim", f"is {dim}, but '{name}' has {tensor.dim()} dimensions")
    return dim % tensor.dim()
