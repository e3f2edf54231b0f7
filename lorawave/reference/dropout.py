"""The kernels' dropout mask, computed with torch. A 32-bit word is held unsigned in an int64."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lorawave.ops.dropout import keep_scale, probability, seed_tensor

_WORD = 0xFFFFFFFF

Key = tuple[Tensor | int, Tensor | int]


def _mix(first: Tensor, second: Tensor | int) -> Tensor:
    word = first & _WORD
    word = ((word ^ word >> 16) * 0x7FEB352D) & _WORD
    word = ((word ^ word >> 15 ^ second) * 0x846CA68B) & _WORD
    return word ^ word >> 16


def _absorb(key: Key, word: Tensor) -> Key:
    first = _mix(key[0] + word * 0x9E3779B1, key[1])
    return first, _mix(key[1] + 0x3C6EF372 + word * 0x9E3779B1, first)


def _random_bits(seed: Tensor, row: Tensor, column: Tensor) -> Tensor:
    key = _absorb(_absorb((0x243F6A88, 0x13198A2E), seed), seed >> 32)
    first = key[0] + (row >> 32) * 0x2C1B3C6D + row * 0x85EBCA77
    second = key[1] + (row >> 32) * 0x297A2D39 + row * 0xC2B2AE3D + (column >> 32) * 0x165667B1
    return _mix(first + (column >> 32) * 0x27D4EB2F + column * 0x9E3779B1, second)


def dropout_mask(shape: Sequence[int], p: float, seed: int | Tensor | None) -> Tensor:
    """The twin of `ops.dropout_mask`."""
    seed = seed_tensor(seed, seed.device if isinstance(seed, Tensor) else torch.empty(0).device)
    row = torch.arange(math.prod(shape[:-1]), device=seed.device)[:, None]
    column = torch.arange(math.prod(shape[-1:]), device=seed.device)
    half = _random_bits(seed, row, column & ~8) >> 2 * (column & 8) & 0xFFFF
    return (half ^ 0x8000 >= round(probability("p", p) * 2**16)).reshape(tuple(shape))


def dropout(x: Tensor, p: float, seed: int | Tensor | None) -> Tensor:
    if probability("dropout_p", p) == 0:
        return x
    return torch.where(dropout_mask(x.shape, p, seed_tensor(seed, x.device)), x * keep_scale(p), 0)
