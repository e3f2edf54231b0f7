"""The loss in plain torch."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    softcap: float | None = None,
) -> Tensor:
    """The twin of `ops.linear_cross_entropy`. It holds all the logits."""
    logits = linear(x, weight, None if bias is None else bias.to(x.dtype))
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    loss = cross_entropy(
        logits.reshape(target.numel(), weight.shape[0]),
        target.reshape(-1).long(),
        ignore_index=ignore_index,
        reduction=reduction,
    )
    return loss.view(target.shape) if reduction == "none" else loss
