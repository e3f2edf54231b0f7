"""Sums over tokens that have a small result. Slabs of tokens are summed apart, and then added."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from lorawave.kernels import slabs as kernels
from lorawave.kernels.dropout import Mask
from lorawave.kernels.tuning import slabs


def empty_slabs(like: Tensor, tokens: int, features: int) -> tuple[Tensor, int]:
    """Room for partial sums of `like`'s shape, and the number of tokens in a slab."""
    count, size = slabs(tokens, features, like.numel() // max(features, 1))
    dtype = torch.float32 if count > 1 else like.dtype  # A single slab is the result itself.
    return like.new_empty((count, *like.shape), dtype=dtype), size


def add(partials: Sequence[Tensor], totals: Sequence[Tensor]) -> None:
    """Up to three of one size."""
    kernels.add_slabs(*(kernels.Sum(x.flatten(1), y.view(-1)) for x, y in zip(partials, totals)))


def across(
    x: Tensor,
    thin: Sequence[tuple[Tensor, Mask | None]],
    likes: Sequence[Tensor],
    transposed: bool,
    mixed: bool = False,
) -> list[Tensor]:
    """drop(x)ᵀ down for up to three thin activations and their masks, each typed as its like."""
    partials, sizes = zip(*(empty_slabs(like, *x.shape) for like in likes))
    views = [partial.mT if transposed else partial for partial in partials]
    records = (kernels.Across(u, y, mask, mixed) for (u, mask), y in zip(thin, views))
    kernels.lora_gradient(x, sizes[0], *records)
    return _totals(partials, likes)


def gradient_of_bias(bias: Tensor, grad: Tensor) -> Tensor:
    partial, size = empty_slabs(bias, *grad.shape)
    kernels.column_sums(grad, partial, size)
    return _totals([partial], [bias])[0]


def _totals(partials: Sequence[Tensor], likes: Sequence[Tensor]) -> list[Tensor]:
    if partials[0].shape[0] == 1:
        return [partial[0] for partial in partials]
    add(partials, totals := [like.new_empty(like.shape) for like in likes])
    return totals
