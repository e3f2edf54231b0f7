"""Sums over tokens that have a small result. Slabs of tokens are summed apart, and then added."""

from __future__ import annotations

import torch
from torch import Tensor

from lorawave.kernels.lora import column_sums, lora_gradient
from lorawave.kernels.tuning import slabs
from lorawave.ops.dropout import NO_DROP, Drop


def empty_slabs(like: Tensor, tokens: int, features: int) -> tuple[Tensor, int]:
    """Room for partial sums of `like`'s shape, and the number of tokens in a slab."""
    count, size = slabs(tokens, features)
    return like.new_empty((count, *like.shape), dtype=torch.float32), size


def total(partial: Tensor, like: Tensor) -> Tensor:
    return (partial[0] if partial.shape[0] == 1 else partial.sum(0)).to(like.dtype)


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
