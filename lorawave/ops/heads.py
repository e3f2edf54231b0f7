"""Launches the products that read an activation head by head, as [B, H, S, D].

Every other activation is a matrix with a row for each token. A weight has heads side by side.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lorawave.dsl.graph import MOST_NUMBERED
from lorawave.jit import Kernel
from lorawave.kernels import heads as kernels
from lorawave.kernels.lora import lora_down, lora_gradient
from lorawave.ops.arguments import invalid
from lorawave.ops.dropout import NO_DROP, Drop


def as_one_sequence(*parts: Tensor) -> Sequence[Tensor]:
    """Joins the batch's sequences if strides allow, so that only the last tile is ragged."""
    if all(x.shape[2] == 1 or x.stride(0) == x.shape[2] * x.stride(2) for x in parts):
        return [x.transpose(0, 1).flatten(1, 2)[None] for x in parts]
    return parts


def _by_sequence(matrix: Tensor, heads: Tensor) -> Tensor:
    return matrix.unflatten(0, (heads.shape[0], heads.shape[2]))


def merge(
    parts: Sequence[Tensor],
    weight: Tensor,
    down: Tensor,
    b: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    y: Tensor,
) -> None:
    """y = (one or three parts, side by side) weightᵀ + down bᵀ + bias + residual."""
    first = parts[0]
    kernels.merge_heads(
        *(*parts, None, None)[:3],
        weight.unflatten(1, (sum(x.shape[1] for x in parts), first.shape[3])),
        _by_sequence(down, first),
        b,
        bias,
        None if residual is None else _by_sequence(residual, first),
        _by_sequence(y, first),
    )


def _launch(kernel: Kernel, heads: Tensor, drop: Drop, *others: Any) -> None:
    """One of LoRA's kernels, with `heads` as its `x`."""
    batch, count, length, size = heads.shape
    drops = drop[0] is not None
    if drops and max(batch * length, count * size) > MOST_NUMBERED:
        raise invalid("attn_out", "has over 2**30 tokens or features, too many for dropout")
    # The head size makes a variant of the kernel, so it is given only where it matters.
    known = int(size) if drops and count > 1 and size > 0 else None
    kernels.over_heads(kernel, known)(heads.transpose(1, 2), *others, *drop)


def _by_head(tensor: Tensor, heads: Tensor) -> Tensor:
    return tensor.unflatten(1, (heads.shape[1], heads.shape[3]))


def project_down(
    heads: Tensor, a: Tensor, down: Tensor, scaling: float, drop: Drop = NO_DROP
) -> None:
    """down = scaling drop(heads) aᵀ."""
    _launch(lora_down, heads, drop, _by_head(a, heads), _by_sequence(down, heads), scaling)


def gradient(
    heads: Tensor, other: Tensor, partial: Tensor, slab_tokens: int | None, drop: Drop = NO_DROP
) -> None:
    """drop(heads)ᵀ other for each slab of tokens. With None, one slab has them all."""
    other, partial = _by_sequence(other, heads), _by_head(partial, heads)
    _launch(lora_gradient, heads, drop, other, partial, slab_tokens)
