"""The launches of an `Output`, which ends either half of a layer, forward and backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lorawave.kernels.activation import Hidden, activate
from lorawave.kernels.linear import Epilogue
from lorawave.ops.arguments import rows
from lorawave.ops.layer import adapters, linears, norms
from lorawave.ops.layer.gradients import Gradients
from lorawave.ops.layer.records import Kept, Output

NAME = "output.linear"


def _scale(output: Output) -> float | None:
    plain = output.scale == 1 and output.dropout.seed is None
    return None if plain else adapters.scaled(output.scale, output.dropout)


def forward(h: Tensor, kept: Kept, output: Output, residual: Tensor) -> tuple[Tensor, Any]:
    """The result, shaped as `residual`, and the input of any norm."""
    y = residual.new_empty(residual.shape, dtype=torch.promote_types(residual.dtype, h.dtype))
    then = Epilogue(mask=adapters.mask(output.dropout), scale=_scale(output))
    if output.norm.weight is None:
        linears.product(h, output.linear, kept, rows(y), then._replace(residual=rows(residual)))
        return y, None
    unnormed = h.new_empty(rows(y).shape)
    linears.product(h, output.linear, kept, unnormed, then)
    return norms.into(y, unnormed, output.norm, residual), unnormed


def backward(
    book: Gradients, output: Output, kept: Kept, unnormed: Any, grad: Tensor
) -> linears.Backward:
    """As far as the linear layer's result."""
    grad = norms.backward(book, "output.norm", output.norm, unnormed, grad)
    dtype, scale = output.linear.dtype, _scale(output)
    if scale is not None or grad.dtype != dtype:
        before = Hidden(grad, mask=adapters.mask(output.dropout), scale=scale)
        activate(before, grad := grad.new_empty(grad.shape, dtype=dtype))
    return linears.Backward(book, {NAME: output.linear}, [kept], [grad])
