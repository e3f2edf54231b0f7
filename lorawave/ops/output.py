"""`fused_output_projection_residual`: its checks, and its launches forward and backward."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorawave.dispatch import operator
from lorawave.kernels.lora import lora_up
from lorawave.ops import heads, sums
from lorawave.ops.adapter import Adapter, Lora, checked
from lorawave.ops.arguments import (
    FLOATS,
    check_shape,
    check_tensor,
    empty_thin,
    invalid,
    rows,
    with_unit_stride,
)


def fused_output_projection_residual(
    attn_out: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor,
    *,
    lora: Lora | None = None,
) -> Tensor:
    """`attn_out @ weight.T + bias + residual`, in the dtype that torch gives the last sum.

    `attn_out` is [B, S, H * D], or attention's own [B, H, S, D], which is read where it lies.
    `weight` is [E, H * D] and `residual` [B, S, E]. Dropout's mask has the merged shape.
    """
    x = attn_out
    check_tensor("attn_out", x, FLOATS)
    if x.dim() not in (3, 4):
        shapes = f"{list(x.shape)}, but must be [B, S, H * D] or [B, H, S, D]"
        raise invalid("attn_out", f"has shape {shapes}")
    x = x if x.dim() == 4 else x[:, None]
    check_tensor("weight", weight, FLOATS, x.device)
    check_shape("weight", weight, E=None, **{"H * D": x.shape[1] * x.shape[3]})
    if bias is not None:
        check_tensor("bias", bias, FLOATS, x.device)
        check_shape("bias", bias, E=weight.shape[0])
    check_tensor("residual", residual, FLOATS, x.device)
    check_shape("residual", residual, B=x.shape[0], S=x.shape[2], E=weight.shape[0])
    adapter = checked("lora", lora, weight, weight.shape[0])
    return _project(Inputs(x, weight, bias, residual, adapter)).y


class Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Any
    residual: Tensor
    lora: Adapter


class Results(NamedTuple):
    y: Tensor
    down: Tensor  # The adapter's scaled thin activation.


def _joined(x: Tensor) -> Tensor:
    """Heads that lie side by side count as one, which makes the product a plain one."""
    if x.stride(1) == x.shape[3] * x.stride(3):
        x = x.transpose(1, 2).flatten(2)[:, None]
    return heads.as_one_sequence(x)[0]


@operator(
    "output_projection",
    outputs=["y"],
    unsaved=["y"],
    adds={"residual": "y"},
    autocast=["x", "weight"],
    check=lambda given: check_tensor("weight", given.weight, [given.x.dtype]),
)
def _project(given: Inputs) -> Results:
    x, weight, bias, residual, lora = given
    y = x.new_empty(residual.shape, dtype=torch.promote_types(x.dtype, residual.dtype))
    down = empty_thin(x, math.prod(y.shape[:2]), rank=0 if lora.a is None else lora.a.shape[0])
    x = _joined(x)
    if lora.a is not None:
        heads.project_down(x, lora.a, down, lora.factor, lora.drop)
    heads.merge([x], weight, down, lora.b, bias, rows(residual), rows(y))
    return Results(y, down)


@_project.backward
def _(given: Inputs, results: Results, grads: Results, wanted: frozenset[str]) -> dict[str, Tensor]:
    x, weight, bias, _, lora = given
    grad, ddown, found = with_unit_stride(rows(grads.y)).to(x.dtype), results.down, {}
    if lora.b is not None:
        asked = bool(wanted & {"x", "lora.a"}), "lora.b" in wanted
        ddown, found["lora.b"] = sums.through_b(lora.b, grad, results.down, lora.factor, *asked)
    if "x" in wanted:  # Its heads lie side by side, so that a plain product can write it.
        dx = x.new_empty(x.transpose(1, 2).shape)
        a = None if lora.a is None else lora.a.T
        lora_up(grad, weight.T, ddown, a, None, rows(dx.flatten(2)), *lora.drop)
        found["x"] = dx.transpose(1, 2)
    if "weight" in wanted:
        found["weight"] = weight.new_empty(weight.shape)
        heads.gradient(_joined(x), grad, found["weight"].T[None], None)
    if "bias" in wanted:
        found["bias"] = sums.gradient_of_bias(bias, grad)
    if "lora.a" in wanted:
        partial, size = sums.empty_slabs(lora.a, grad.shape[0], lora.a.shape[1])
        heads.gradient(_joined(x), ddown, partial.mT, size, lora.drop)
        found["lora.a"] = sums.total(partial, lora.a)
    return found
