"""Sums over tokens that have a small result. Slabs of tokens are summed apart, and then added."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lorawave.codegen.targets import GPUS
from lorawave.compiled import emulation
from lorawave.kernels import linear
from lorawave.kernels.dropout import Mask
from lorawave.kernels.lora import (
    add_slabs,
    column_sums,
    lora_down,
    lora_gradient,
    lora_thin_backward,
)
from lorawave.kernels.tuning import ATOMIC_RANK, slabs
from lorawave.ops.dropout import NO_DROP, Drop


def empty_slabs(like: Tensor, tokens: int, features: int) -> tuple[Tensor, int]:
    """Room for partial sums of `like`'s shape, and the number of tokens in a slab."""
    count, size = slabs(tokens, features, like.numel() // max(features, 1))
    dtype = torch.float32 if count > 1 else like.dtype  # A single slab is the result itself.
    return like.new_empty((count, *like.shape), dtype=dtype), size


def total(partial: Tensor, like: Tensor) -> Tensor:
    if partial.shape[0] == 1:
        return partial[0]
    result = like.new_empty(like.shape)
    add_slabs(partial.flatten(1), result.view(-1))
    return result


def add(partials: Sequence[Tensor], totals: Sequence[Tensor]) -> None:
    """Up to three of one size."""
    linear.add_slabs(*(linear.Sum(x.flatten(1), y.view(-1)) for x, y in zip(partials, totals)))


def across(
    x: Tensor, thin: Sequence[tuple[Tensor, Mask | None]], likes: Sequence[Tensor], transposed: bool
) -> list[Tensor]:
    """drop(x)ᵀ down for up to three thin activations and their masks, each typed as its like."""
    partials, sizes = zip(*(empty_slabs(like, *x.shape) for like in likes))
    views = [partial.mT if transposed else partial for partial in partials]
    linear.lora_gradient(x, sizes[0], *(linear.Across(u, y, m) for (u, m), y in zip(thin, views)))
    if partials[0].shape[0] == 1:
        return [partial[0] for partial in partials]
    add(partials, totals := [like.new_empty(like.shape) for like in likes])
    return totals


def through_b(
    b: Tensor, grad: Tensor, down: Tensor, scaling: float, for_down: bool, for_b: bool
) -> tuple[Any, Any]:
    """The gradients of the thin activation and of `b`, or None for one that is not asked for.

    A GPU saves a pass over `grad` by adding to b's gradient from every tile, in no fixed order.
    """
    ddown = torch.empty_like(down) if for_down else None
    if for_down and for_b and b.shape[1] <= ATOMIC_RANK and _may_use_atomics(grad):
        db = b.new_zeros(b.shape, dtype=torch.float32)
        lora_thin_backward(grad, b, down, ddown, db, scaling)
        return ddown, db.to(b.dtype)
    if for_down:
        lora_down(grad, b.T, ddown, scaling, None, None)
    return ddown, gradient_of_b(b, grad, down) if for_b else None


def _may_use_atomics(x: Tensor) -> bool:
    on_gpu = x.is_cuda or emulation.target in GPUS
    return on_gpu and not torch.are_deterministic_algorithms_enabled()


def gradient_of_a(a: Tensor, x: Tensor, ddown: Tensor, drop: Drop = NO_DROP) -> Tensor:
    """ddownᵀ drop(x), shaped and typed as `a`."""
    partial, size = empty_slabs(a, *x.shape)
    lora_gradient(x, ddown, partial.mT, size, *drop)
    return total(partial, a)


def gradient_of_b(b: Tensor, grad: Tensor, down: Tensor) -> Tensor:
    """gradᵀ down, shaped and typed as `b`."""
    partial, size = empty_slabs(b, *grad.shape)
    lora_gradient(grad, down, partial, size, None, None)
    return total(partial, b)


def gradient_of_bias(bias: Tensor, grad: Tensor) -> Tensor:
    partial, size = empty_slabs(bias, *grad.shape)
    column_sums(grad, partial, size)
    return total(partial, bias)
