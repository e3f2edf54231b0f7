"""LoRA in plain torch."""

from __future__ import annotations

from torch import Tensor
from torch.nn.functional import linear

from lorawave.reference.dropout import dropout


def lora_linear(
    x: Tensor,
    weight: Tensor,
    lora_a: Tensor,
    lora_b: Tensor,
    bias: Tensor | None = None,
    *,
    scaling: float = 1.0,
    dropout_p: float = 0.0,
    seed: int | Tensor | None = None,
) -> Tensor:
    """The twin of `ops.lora_linear`. Mixed dtypes are rounded to `x`'s, as under autocast."""
    frozen = linear(x, weight, None if bias is None else bias.to(x.dtype))
    down = linear(dropout(x, dropout_p, seed), lora_a.to(x.dtype))
    return frozen + scaling * linear(down, lora_b.to(x.dtype))
