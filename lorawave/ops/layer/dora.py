"""The launches that DoRA adds to a linear layer.

With x̃ = dropout(x) and total = x̃ Wᵀ + U Bᵀ, the layer gives gain total + (x - x̃) Wᵀ + bias. So
dropout costs a second product with W in each direction, as it does in PEFT.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorawave.kernels import dora as kernels
from lorawave.kernels import tuning
from lorawave.kernels.activation import Hidden
from lorawave.kernels.dropout import Mask
from lorawave.kernels.few import SlabDown, slab_down
from lorawave.kernels.linear import Epilogue, Gain, Up
from lorawave.ops import sums
from lorawave.ops.layer import products
from lorawave.ops.layer.gradients import may_use_atomics
from lorawave.ops.layer.records import Kept, Linear

Dropping = tuple[Mask, float] | None
"""The adapter's mask, and the factor of what it keeps."""


def parted(x: Tensor, dropping: tuple[Mask, float], rest: Tensor | None = None) -> Tensor:
    """Gives x̃, and fills `rest` with x - x̃."""
    kernels.dora_dropout(x, *dropping, dropped := x.new_empty(x.shape), rest)
    return dropped


def forward(
    x: Tensor, linear: Linear, kept: Kept, y: Tensor, then: Epilogue, dropping: Dropping
) -> None:
    """`then` has the bias."""
    plain, adapters = Linear(products.dense(linear, x.dtype)), [Up(kept.down, linear.b)]
    _gains(plain.weight, linear, kept.gain, kept.inverse)
    if dropping is not None:
        dropped = parted(x, dropping, x := x.new_empty(x.shape))
        products.up(dropped, plain, kept.total, adapters=adapters)
        adapters = []
    gain = Gain(kept.gain, kept.total, dropping is not None)
    products.up(x, plain, y, then._replace(gain=gain), adapters)


def can_wait(linear: Linear) -> bool:
    """Whether the layer's result is just its gain times a LoRA layer's."""
    return linear.magnitude is not None and linear.bias is None and linear.dropout.seed is None


def before_gain(linear: Linear) -> tuple[Linear, Tensor, Tensor]:
    """That LoRA layer, the gain, and the norm's inverse."""
    weight = products.dense(linear, linear.dtype)
    gain, inverse = (weight.new_empty(len(weight), dtype=torch.float32) for _ in range(2))
    _gains(weight, linear, gain, inverse)
    return linear._replace(weight=weight, packing=None, magnitude=None), gain, inverse


def _gains(weight: Tensor, linear: Linear, gain: Tensor, inverse: Tensor) -> None:
    (a, scaling), (outputs, features) = (linear.a, linear.scaling), weight.shape
    (count, size), padded = tuning.norm_slabs(outputs, features), (len(a) + 7) // 8 * 8
    squares, cross, gram = (
        a.new_empty((count, *shape), dtype=torch.float32)
        for shape in ((outputs,), (outputs, padded), (len(a), padded))
    )
    slab_down(weight, weight.dtype, size, squares, SlabDown(a, cross, 2 * scaling))
    slab_down(a, weight.dtype, size, None, SlabDown(a, gram, scaling * scaling))
    kernels.dora_gain(linear.magnitude, linear.b, squares, cross, gram, gain, inverse)


class Gained(NamedTuple):
    """The gradients of `total` and of the magnitude. `added` is what the gain adds to the first."""

    total: Tensor
    added: Any
    magnitude: Any


def backward(grad: Tensor, linear: Linear, kept: Kept) -> Gained:
    return through(Hidden(kept.total, up_gain=kept.gain), grad, None, [linear], [kept])[0]


def through(
    hidden: Hidden, dh: Tensor, h: Tensor | None, layers: Sequence[Linear], kept: Sequence[Kept]
) -> list[Gained]:
    """From h's gradient to those of the `layers` before it. It fills any `h` again."""
    count = 1 if (at_once := may_use_atomics(dh)) else max(1, -(-dh.shape[0] // kernels.TOKENS))
    partials, behind = [x.gain.new_zeros((count, dh.shape[1])) for x in kept[: len(layers)]], []
    for linear, own, partial in zip(layers, kept, partials):
        added = None if linear.dropout.seed is None else torch.empty_like(hidden.up)
        behind.append(kernels.Behind(own.inverse, torch.empty_like(hidden.up), added, partial))
    kernels.dora_backward(hidden, dh, h, *behind)
    if at_once:
        totals = [x[0].to(linear.magnitude.dtype) for x, linear in zip(partials, layers)]
    else:
        sums.add(partials, totals := [x.magnitude.new_empty(dh.shape[1]) for x in layers])
    return [Gained(x.gained, x.added, total) for x, total in zip(behind, totals)]
