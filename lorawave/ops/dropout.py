"""Dropout's seed and probability as the kernels take them, and the mask that they lead to."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lorawave.dispatch import operator
from lorawave.kernels import dropout as kernels
from lorawave.ops.arguments import check_tensor, integer, invalid, number
from lorawave.runtime.private import recomputes_everything

_SEEDS = 1 << 62


def probability(name: str, value: Any) -> float:
    p = number(name, value)
    if not 0 <= p <= 1:
        raise invalid(name, f"must be between 0 and 1, not {p}")
    return p


def threshold(p: float) -> int:
    return round(p * kernels.LEVELS)


def keep_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


@torch.library.custom_op(
    "lorawave::draw_seed", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded]
)
def _draw(like: Tensor) -> Tensor:
    """`randint`, hidden from Inductor, whose replacement for it no checkpoint restores."""
    return torch.randint(_SEEDS, (), dtype=torch.int64, device=like.device)


_draw.register_fake(lambda like: like.new_empty((), dtype=torch.int64))


def seed_tensor(seed: Any, device: torch.device) -> Tensor:
    """The kernels read the seed from the device, so that a CUDA graph can draw a new one."""
    if seed is None:
        if torch.compiler.is_compiling() and recomputes_everything():
            # Torch then repeats even random ops in the backward pass, and only inside a checkpoint
            # does it restore the generator first.
            return checkpoint(_draw, torch.empty(0, device=device), use_reentrant=False)
        return torch.randint(_SEEDS, (), dtype=torch.int64, device=device)
    if isinstance(seed, Tensor):
        check_tensor("seed", seed, [torch.int64])
        if seed.numel() != 1:
            raise invalid("seed", f"must have one element, but its shape is {list(seed.shape)}")
        return seed if not seed.dim() and seed.device == device else seed.reshape(()).to(device)
    seed = integer("seed", seed)
    if not -(1 << 63) <= seed < 1 << 64:
        raise invalid("seed", f"is {seed}, which does not fit 64 bits")
    signed = seed - (1 << 64) if seed >= 1 << 63 else seed
    return torch.full((), signed, dtype=torch.int64, device=device)


def seed_tensors(count: int, device: torch.device) -> Sequence[Tensor]:
    """From one draw. They lie 16 bytes apart, since a kernel is compiled for its alignment."""
    return torch.randint(_SEEDS, (count, 2), dtype=torch.int64, device=device)[:, 0].unbind()


def dropout_mask(shape: Sequence[int], p: float, seed: int | Tensor | None) -> Tensor:
    """The boolean keep mask that the operators use for a tensor of this shape.

    `shape` is that of LoRA's `x`, or attention's [B, H, Sq, Sk]. The mask lies on the seed's
    device if the seed is a tensor. `p` takes effect as the nearest multiple of 2**-16.
    """
    if not isinstance(shape, (tuple, list)) or any(integer("shape", n) < 0 for n in shape):
        raise invalid("shape", f"must be a sequence of sizes, not {shape!r}")
    device = seed.device if isinstance(seed, Tensor) else torch.empty(0).device
    return _mask(Inputs(seed_tensor(seed, device), tuple(shape), probability("p", p))).mask


class Inputs(NamedTuple):
    seed: Tensor
    shape: tuple[int, ...]
    p: float


class Results(NamedTuple):
    mask: Tensor


@operator("dropout_mask")
def _mask(given: Inputs) -> Results:
    seed, shape, p = given
    mask = seed.new_empty(shape, dtype=torch.bool)
    if threshold(p) == kernels.LEVELS:  # The kernels would keep one element in 2**33.
        return Results(mask.zero_())
    rows = mask.view(math.prod(shape[:-1]), math.prod(shape[-1:]))
    kernels.dropout_mask(seed, rows, threshold(p))
    return Results(mask)
