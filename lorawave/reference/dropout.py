"""The kernels' dropout mask, computed with torch. A 32-bit word is held unsigned in an int64."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lorawave.ops.dropout import keep_scale, probability, seed_tensor

_WORD = 0xFFFFFFFF

Key = tuple[Tensor | int, Tensor | int]


def _hash(key: Key, counter: Tensor) -> Tensor:
    word = (counter * 0x9E3779B1 + key[0]) & _WORD
    word = ((word ^ word >> 16) * 0x7FEB352D) & _WORD
    word = ((word ^ word >> 15 ^ key[1]) * 0x846CA68B) & _WORD
    return word ^ word >> 16


def _absorb(key: Key, counter: Tensor) -> Key:
    first = _hash(key, counter)
    return first, _hash((key[1] + 0x3C6EF372, first), counter)


def _random_bits(seed: Tensor, *indices: Tensor) -> Tensor:
    key, counter = _absorb((0x243F6A88, 0x13198A2E), seed >> 32), seed
    for index in indices:
        first, second = _absorb(key, counter)
        key, counter = (first, second + (index >> 32) * 0x2C1B3C6D), index
    return _hash(key, counter)


def dropout_mask(shape: Sequence[int], p: float, seed: int | Tensor | None) -> Tensor:
    """The twin of `ops.dropout_mask`."""
    seed = seed_tensor(seed, seed.device if isinstance(seed, Tensor) else torch.empty(0).device)
    row = torch.arange(math.prod(shape[:-1]), device=seed.device)[:, None]
    column = torch.arange(math.prod(shape[-1:]), device=seed.device)
    half = _random_bits(seed, row, column // 2) >> 16 * (column % 2) & 0xFFFF
    return (half ^ 0x8000 >= round(probability("p", p) * 2**16)).reshape(tuple(shape))


def dropout(x: Tensor, p: float, seed: int | Tensor | None) -> Tensor:
    if probability("dropout_p", p) == 0:
        return x
    return torch.where(dropout_mask(x.shape, p, seed_tensor(seed, x.device)), x * keep_scale(p), 0)
