"""LoRA in plain torch."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import linear

from lorawave.ops.packed import PackedWeight
from lorawave.reference.dropout import dropout
from lorawave.reference.packed import unpacked


def lora_linear(
    x: Tensor,
    weight: Tensor | PackedWeight,
    lora_a: Tensor,
    lora_b: Tensor,
    bias: Tensor | None = None,
    *,
    scaling: float = 1.0,
    dropout_p: float = 0.0,
    seed: int | Tensor | None = None,
    magnitude: Tensor | None = None,
) -> Tensor:
    """The twin of `ops.lora_linear`. Mixed dtypes are rounded to `x`'s, as under autocast."""
    weight = unpacked(*weight, x.dtype) if isinstance(weight, PackedWeight) else weight
    frozen = linear(x, weight, None if bias is None else bias.to(x.dtype))
    dropped = dropout(x, dropout_p, seed)
    thin = scaling * linear(linear(dropped, lora_a.to(x.dtype)), lora_b.to(x.dtype))
    if magnitude is None:
        return frozen + thin
    wide = torch.promote_types(x.dtype, torch.float32)
    merged = weight.to(wide) + scaling * lora_b.to(wide) @ lora_a.to(wide)
    gain = magnitude / merged.detach().norm(dim=1)
    return (frozen + (gain - 1) * linear(dropped, weight) + gain * thin).to(frozen.dtype)
