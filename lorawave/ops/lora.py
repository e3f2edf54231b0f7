"""`lora_linear`: its checks, and its launches forward and backward."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorawave.dispatch import operator
from lorawave.kernels.lora import lora_down, lora_up
from lorawave.ops import dropout, sums
from lorawave.ops.arguments import (
    FLOATS,
    check_shape,
    check_tensor,
    empty_thin,
    invalid,
    number,
    rows,
    with_unit_stride,
)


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
    """`x @ weight.T + bias + scaling * dropout(x) @ lora_a.T @ lora_b.T`, with PEFT's shapes.

    `x` is [..., K], `weight` [N, K], `lora_a` [r, K], `lora_b` [N, r] and `bias` [N]. The adapters
    are rounded to `x`'s dtype for the products. `seed=None` draws from torch's generator.
    """
    check_tensor("x", x, FLOATS)
    scaling, p = number("scaling", scaling), dropout.probability("dropout_p", dropout_p)
    drawn = dropout.seed_tensor(seed, x.device) if p > 0 else None
    return _lora(Inputs(x, weight, lora_a, lora_b, bias, drawn, scaling, p)).y


class Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    a: Tensor
    b: Tensor
    bias: Any
    seed: Tensor | None
    scaling: float
    p: float


class Results(NamedTuple):
    y: Tensor
    down: Tensor  # The scaled thin activation.


def _check(given: Inputs) -> None:
    x, weight, lora_a, lora_b, bias = given[:5]
    if x.dim() == 0:
        raise invalid("x", "has shape [], but must be [..., K]")
    check_tensor("weight", weight, [x.dtype], x.device)
    check_shape("weight", weight, N=None, K=x.shape[-1])
    check_tensor("lora_a", lora_a, FLOATS, x.device)
    check_shape("lora_a", lora_a, r=None, K=x.shape[-1])
    check_tensor("lora_b", lora_b, FLOATS, x.device)
    check_shape("lora_b", lora_b, N=weight.shape[0], r=lora_a.shape[0])
    if bias is not None:
        check_tensor("bias", bias, FLOATS, x.device)
        check_shape("bias", bias, N=weight.shape[0])


@operator("lora_linear", outputs=["y"], unsaved=["y"], autocast=["x", "weight"], check=_check)
def _lora(given: Inputs) -> Results:
    x, weight, a, b, bias, seed, scaling, p = given
    y = x.new_empty((*x.shape[:-1], weight.shape[0]))
    down = empty_thin(x, math.prod(x.shape[:-1]), rank=a.shape[0])
    x = rows(x)
    lora_down(x, a, down, scaling * dropout.keep_scale(p), *dropout.drop(seed, p))
    lora_up(x, weight, down, b, bias, rows(y))
    return Results(y, down)


@_lora.backward
def _(given: Inputs, results: Results, grads: Results, wanted: frozenset[str]) -> dict[str, Tensor]:
    x, weight, a, b, bias, seed, scaling, p = given
    grad, drop, found = with_unit_stride(rows(grads.y)), dropout.drop(seed, p), {}
    scaling *= dropout.keep_scale(p)
    for_down = bool(wanted & {"x", "a"})
    ddown, found["b"] = sums.through_b(b, grad, results.down, scaling, for_down, "b" in wanted)
    if "x" in wanted:
        found["x"] = x.new_empty(x.shape)
        lora_up(grad, weight.T, ddown, a.T, None, rows(found["x"]), *drop)
    if wanted & {"weight", "a"}:
        x = rows(x)
    if "weight" in wanted:
        found["weight"] = torch.empty_like(weight)
        lora_down(grad.T, x.T, found["weight"], 1.0)  # With its own tiles, a plain product.
    if "a" in wanted:
        found["a"] = sums.gradient_of_a(a, x, ddown, drop)
    if "bias" in wanted:
        found["bias"] = sums.gradient_of_bias(bias, grad)
    return found
