"""`fused_output_projection_residual`: its checks, its torch operators, and the launches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lorawave.kernels.lora import lora_up
from lorawave.ops import dropout, heads, sums
from lorawave.ops.adapter import Lora, checked
from lorawave.ops.arguments import (
    FLOATS,
    autocast,
    check_shape,
    check_tensor,
    invalid,
    padded_rank,
    rows,
    scattered,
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
    x, weight = autocast(attn_out), autocast(weight)
    check_tensor("attn_out", x, FLOATS)
    if x.dim() not in (3, 4):
        shapes = f"{list(x.shape)}, but must be [B, S, H * D] or [B, H, S, D]"
        raise invalid("attn_out", f"has shape {shapes}")
    x = x if x.dim() == 4 else x[:, None]
    check_tensor("weight", weight, [x.dtype], x.device)
    check_shape("weight", weight, E=None, **{"H * D": x.shape[1] * x.shape[3]})
    if bias is not None:
        check_tensor("bias", bias, FLOATS, x.device)
        check_shape("bias", bias, E=weight.shape[0])
    check_tensor("residual", residual, FLOATS, x.device)
    check_shape("residual", residual, B=x.shape[0], S=x.shape[2], E=weight.shape[0])
    return _forward(residual, x, weight, bias, *checked("lora", lora, weight, weight.shape[0]))[0]


def _joined(x: Tensor) -> Tensor:
    """Heads that lie side by side count as one, which makes the product a plain one."""
    if x.stride(1) == x.shape[3] * x.stride(3):
        x = x.transpose(1, 2).flatten(2)[:, None]
    return heads.as_one_sequence(x)[0]


@torch.library.custom_op("lorawave::output_projection", mutates_args=())
def _forward(
    residual: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    a: Tensor | None,
    b: Tensor | None,
    seed: Tensor | None,
    scaling: float,
    p: float,
) -> tuple[Tensor, Tensor]:
    """Also gives the adapter's scaled thin activation."""
    y, down = _empty_results(residual, x, weight, bias, a)
    x = _joined(x)
    if a is not None:
        heads.project_down(x, a, down, scaling * dropout.keep_scale(p), dropout.drop(seed, p))
    heads.merge([x], weight, down, b, bias, rows(residual), rows(y))
    return y, down


@_forward.register_fake
def _empty_results(
    residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor]:
    y = x.new_empty(residual.shape, dtype=torch.promote_types(x.dtype, residual.dtype))
    return y, x.new_empty((math.prod(y.shape[:2]), 0 if a is None else padded_rank(a.shape[0])))


def _empty_heads(x: Tensor) -> Tensor:
    """Its heads lie side by side, so that a plain product can write it."""
    return x.new_empty(x.transpose(1, 2).shape).transpose(1, 2)


@torch.library.custom_op("lorawave::output_projection_backward", mutates_args=())
def _backward(
    grad: Tensor,
    down: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    a: Tensor | None,
    b: Tensor | None,
    seed: Tensor | None,
    scaling: float,
    p: float,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The gradients that `wanted` selects among those of x, weight, bias, a and b."""
    for_x, for_weight, for_bias, for_a, for_b = wanted
    grad, drop, found = with_unit_stride(rows(grad)).to(x.dtype), dropout.drop(seed, p), []
    ddown, db, scaling = down, None, scaling * dropout.keep_scale(p)
    if b is not None:
        ddown, db = sums.through_b(b, grad, down, scaling, for_x or for_a, for_b)
    if for_x:
        found.append(_empty_heads(x))
        dx = rows(found[-1].transpose(1, 2).flatten(2))
        lora_up(grad, weight.T, ddown, a if a is None else a.T, None, dx, *drop)
    if for_weight:
        found.append(weight.new_empty(weight.shape))
        heads.wide_gradient(_joined(x), grad, found[-1].T)
    if for_bias and bias is not None:
        found.append(sums.gradient_of_bias(bias, grad))
    if for_a and a is not None:
        partial, size = sums.empty_slabs(a, grad.shape[0], a.shape[1])
        heads.thin_gradient(_joined(x), ddown, partial.mT, size, drop)
        found.append(sums.total(partial, a))
    return found if db is None else [*found, db]


@_backward.register_fake
def _empty_gradients(grad: Tensor, down: Tensor, *inputs: Any) -> list[Tensor]:
    return [
        _empty_heads(tensor) if n == 0 else tensor.new_empty(tensor.shape)
        for n, (tensor, needed) in enumerate(zip(inputs, inputs[-1]))
        if needed
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[1:7])
    ctx.numbers = inputs[7:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    for_residual, *wanted = ctx.needs_input_grad
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    found = _backward(grad, *ctx.saved_tensors, *ctx.numbers, wanted[:5]) if any(wanted) else []
    return grad if for_residual else None, *scattered(found, wanted)


_forward.register_autograd(_differentiate, setup_context=_save)
