"""NNCF's fake quantisers with LoRA: their checks, their torch operators, and the launches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lorawave.kernels.quantize import quantize, quantize_backward
from lorawave.kernels.tuning import HELD_RANK_BYTES
from lorawave.ops.arguments import (
    FLOATS,
    autocast,
    check_shape,
    check_tensor,
    integer,
    invalid,
    number,
    scattered,
    with_unit_stride,
)
from lorawave.ops.groups import Groups, check_layout
from lorawave.ops.sums import gradient_of_a, gradient_of_b


def asymmetric_quantize_lora(
    input_: Tensor,
    input_shape: Sequence[int],
    A: Tensor,
    B: Tensor,
    input_low_: Tensor,
    input_range_: Tensor,
    level_low: int,
    level_high: int,
    levels: int,
    eps: float,
    skip: bool = False,
) -> Tensor:
    """Rounds `input_ + B @ A` to `levels` values over about [low, low + |range|], as NNCF does.

    `input_` is a weight [N, K], `A` [r, K] and `B` [N, r]. The two parameters broadcast against
    the weight reshaped to `input_shape`. `skip` returns `input_` itself, without the adapter.
    """
    if skip:
        return input_
    steps = _steps(level_low, level_high, levels, signed=False)
    shape, A, B = _checked(input_, input_shape, A, B, "input_range_", input_range_)
    check_tensor("input_low_", input_low_, FLOATS, input_.device)
    if input_low_.shape != input_range_.shape:
        shapes = f"{list(input_low_.shape)}, but input_range_ has {list(input_range_.shape)}"
        raise invalid("input_low_", f"has shape {shapes}")
    return _forward(input_, A, B, input_low_, input_range_, shape, steps, number("eps", eps))


def symmetric_quantize_lora(
    input_: Tensor,
    input_shape: Sequence[int],
    A: Tensor,
    B: Tensor,
    scale: Tensor,
    level_low: int,
    level_high: int,
    levels: int,
    eps: float,
    skip: bool = False,
) -> Tensor:
    """Rounds `input_ + B @ A` to `levels` values that start at `-scale`, as NNCF does.

    A negative scale mirrors the grid. The other arguments are `asymmetric_quantize_lora`'s.
    """
    if skip:
        return input_
    steps = _steps(level_low, level_high, levels, signed=True)
    shape, A, B = _checked(input_, input_shape, A, B, "scale", scale)
    return _forward(input_, A, B, None, scale, shape, steps, number("eps", eps))


def _steps(level_low: Any, level_high: Any, levels: Any, signed: bool) -> int:
    """NNCF divides by zero on an unsigned symmetric range, and distorts a narrow one."""
    levels = integer("levels", levels)
    if not any(levels == 1 << bits for bits in range(2, 9)):
        raise invalid(
            "levels",
            f"is {levels}, but must be 2**bits for 2 to 8 bits. Narrow ranges are not supported",
        )
    found = integer("level_low", level_low), integer("level_high", level_high)
    low = -(levels // 2) if signed else 0
    if found[0] != low or found[1] != low + levels - 1:
        raise invalid(
            "level_low",
            f"and level_high are {found}, but {'a ' if signed else 'an a'}symmetric grid of "
            f"{levels} levels needs {(low, low + levels - 1)}",
        )
    return levels - 1


def _checked(
    weight: Tensor, input_shape: Any, a: Tensor, b: Tensor, name: str, parameter: Tensor
) -> tuple[list[int], Tensor, Tensor]:
    a, b = autocast(a), autocast(b)
    check_tensor("input_", weight, FLOATS)
    check_shape("input_", weight, N=None, K=None)
    check_tensor("A", a, FLOATS, weight.device)
    check_shape("A", a, r=None, K=weight.shape[1])
    check_tensor("B", b, [a.dtype], weight.device)
    check_shape("B", b, N=weight.shape[0], r=a.shape[0])
    check_tensor(name, parameter, FLOATS, weight.device)
    if not isinstance(input_shape, (tuple, list)):
        raise invalid("input_shape", f"must be a sequence of sizes, not {input_shape!r}")
    shape = [integer("input_shape", n) for n in input_shape]
    if (known := math.prod([n for n in shape if n != -1])) > 0 and sum(n == -1 for n in shape) == 1:
        shape = [weight.numel() // known if n == -1 else n for n in shape]
    check_layout(weight, shape, name, parameter)
    return shape, a, b


def _operands(
    groups: Groups, weight: Tensor, a: Tensor, b: Tensor, start: Tensor | None, size: Tensor
) -> tuple[Tensor | None, ...]:
    """The tensors that both kernels start with."""
    a, b = (groups.split(b), a.T) if groups.transposed else (groups.split(a), b)
    held = HELD_RANK_BYTES // a.itemsize
    return (
        groups.split(weight),
        a[:held],
        b[:, :held],
        a[held:] if a.shape[0] > held else None,
        b[:, held:],
        None if start is None else groups.spread(start),
        groups.spread(size),
    )


@torch.library.custom_op("lorawave::quantize_lora", mutates_args=())
def _forward(
    weight: Tensor,
    a: Tensor,
    b: Tensor,
    start: Tensor | None,
    size: Tensor,
    shape: Sequence[int],
    steps: int,
    eps: float,
) -> Tensor:
    out = _empty_result(weight)
    if out.numel():
        groups = Groups.of(weight, shape, size)
        operands = _operands(groups, weight, a, b, start, size)
        quantize(*operands, float(steps), eps, groups.split(out))
    return out


@_forward.register_fake
def _empty_result(weight: Tensor, *_: Any) -> Tensor:
    return weight.new_empty(weight.shape)


@torch.library.custom_op("lorawave::quantize_lora_backward", mutates_args=())
def _backward(
    grad: Tensor,
    weight: Tensor,
    a: Tensor,
    b: Tensor,
    start: Tensor | None,
    size: Tensor,
    shape: Sequence[int],
    steps: int,
    eps: float,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The gradients that `wanted` selects among those of weight, a, b, start and size."""
    if not weight.numel():
        return [x.zero_() for x in _empty_gradients(grad, weight, a, b, start, size, wanted)]
    for_weight, for_a, for_b, for_start, for_size = wanted
    groups = Groups.of(weight, shape, size)
    dweight = _empty_result(weight) if for_weight else None
    shared = for_weight and weight.dtype == a.dtype
    dupdate = a.new_empty(weight.shape) if (for_a or for_b) and not shared else None
    dsize = size.new_empty((groups.rows, groups.shares, groups.walked), dtype=torch.float32)
    dstart = torch.empty_like(dsize) if for_start else None
    quantize_backward(
        *_operands(groups, weight, a, b, start, size),
        float(steps),
        eps,
        groups.split(with_unit_stride(grad)),
        *(None if x is None else groups.split(x) for x in (dweight, dupdate)),
        dstart,
        dsize,
    )
    found = [] if dweight is None else [dweight]
    if (passed := dweight if shared else dupdate) is not None:
        found += [gradient_of_a(a, passed, b)] if for_a else []
        found += [gradient_of_b(b, passed.T, a.T)] if for_b else []
    if start is not None and dstart is not None:
        found.append(groups.gathered(dstart, start))
    return [*found, groups.gathered(dsize, size)] if for_size else found


@_backward.register_fake
def _empty_gradients(grad: Tensor, *inputs: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, needed in zip(inputs, inputs[-1]) if needed]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.numbers = inputs[5:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad[:5]
    found = _backward(grad, *ctx.saved_tensors, *ctx.numbers, wanted)
    return *scattered(found, wanted), None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
