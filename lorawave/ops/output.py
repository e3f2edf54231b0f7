"""`fused_output_projection_residual`: its checks, and its launches forward and backward."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from lorawave.dispatch import operator
from lorawave.ops import heads
from lorawave.ops.adapter import Lora, checked
from lorawave.ops.arguments import (
    FLOATS,
    check_shape,
    check_tensor,
    invalid,
    rows,
    with_unit_stride,
)
from lorawave.ops.layer import Kept, Output, ending, linears
from lorawave.ops.layer.gradients import Gradients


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
    linear = checked("lora", lora, weight, weight.shape[0])._replace(weight=weight, bias=bias)
    return _project(Inputs(x, Output(linear), residual)).y


class Inputs(NamedTuple):
    x: Tensor
    output: Output
    residual: Tensor


class Results(NamedTuple):
    y: Tensor
    kept: Kept


@operator(
    "output_projection",
    outputs=["y"],
    unsaved=["y"],
    adds={"residual": "y"},
    autocast=["x", f"{ending.NAME}.weight"],
    check=lambda given: check_tensor("weight", given.output.linear.weight, [given.x.dtype]),
)
def _project(given: Inputs) -> Results:
    with heads.in_place():
        (kept,) = linears.thin(x := heads.matrix(given.x), [given.output.linear])
        return Results(ending.forward(x, kept, given.output, given.residual)[0], kept)


@_project.backward
def _(given: Inputs, results: Results, grads: Results, wanted: frozenset[str]) -> dict[str, Any]:
    x, output, _ = given
    book = Gradients(wanted)
    layer = ending.backward(book, output, results.kept, None, with_unit_stride(rows(grads.y)))
    if "x" in wanted:  # Its heads lie side by side, so that a plain product can write it.
        dx = x.new_empty(x.transpose(1, 2).shape)
        layer.to_input(rows(dx.flatten(2)))
        book.found["x"] = dx.transpose(1, 2)
    with heads.in_place():
        layer.to_parameters(heads.matrix(x))
    return book.finished()
