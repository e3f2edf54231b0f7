"""NNCF's fake quantisers with LoRA in plain torch, with its surrogate gradients.

Which level an element takes is part of the definition, so it is decided in float32, or in the
inputs' own dtypes where NNCF rounds to those. Float64 inputs are worked on in float64 throughout.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _standing_for(value: Tensor, surrogate: Tensor) -> Tensor:
    """`value`, with the gradient of `surrogate`."""
    return value.detach() + (surrogate - surrogate.detach())


def _quantized(
    weight: Tensor,
    shape: Sequence[int],
    update: Tensor,
    low: Tensor,
    span: Tensor,
    steps: int,
    below: float,
) -> Tensor:
    x = _wide((weight + update).to(weight.dtype)).reshape(tuple(shape))
    with torch.no_grad():
        density = span.reciprocal() * steps
        level = (x.clamp(low, low + span) - low) * density - (-low * density).round()
        y = level.round() / density
        under, over = x < low, x > low + span
        slope = torch.where(over, 1, torch.where(under, below, (y - x) / span))
    surrogate = torch.where(under | over, low, x) + slope * span
    return _standing_for(y, surrogate).reshape(weight.shape).to(weight.dtype)


def asymmetric_quantize_lora(
    input_: Tensor,
    input_shape: Sequence[int],
    A: Tensor,
    B: Tensor,
    input_low_: Tensor,
    input_range_: Tensor,
    level_low: int,
    level_high: int,
    levels: int,
    eps: float,
    skip: bool = False,
) -> Tensor:
    """The twin of `ops.asymmetric_quantize_lora`."""
    if skip:
        return input_
    start, length, steps = _wide(input_low_), _wide(input_range_).abs() + eps, levels - 1
    with torch.no_grad():
        low, high = start.clamp(max=0), (start + length).clamp(min=0)
        zero = (-low * ((high - low).reciprocal() * steps)).round()
        lower = torch.where(zero < steps, zero / (zero - steps) * high, low)
        higher = torch.where(zero > 0, (zero - steps) / zero * low, high)
        downwards = high - lower > higher - low
        low, high = torch.where(downwards, lower, low), torch.where(downwards, high, higher)
    grid = _standing_for(low, start), _standing_for(high - low, length)
    return _quantized(input_, input_shape, B @ A, *grid, steps, level_low / level_high)


def symmetric_quantize_lora(
    input_: Tensor,
    input_shape: Sequence[int],
    A: Tensor,
    B: Tensor,
    scale: Tensor,
    level_low: int,
    level_high: int,
    levels: int,
    eps: float,
    skip: bool = False,
) -> Tensor:
    """The twin of `ops.symmetric_quantize_lora`."""
    if skip:
        return input_
    scale = torch.where(_wide(scale).abs() < eps, eps, _wide(scale))
    low = torch.where(scale > 0, -scale, -scale / level_low * level_high).detach()
    span = _standing_for(((2 + 1 / level_low) * scale).abs(), scale)
    return _quantized(input_, input_shape, B @ A, low, span, levels - 1, level_low / level_high)
