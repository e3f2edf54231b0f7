"""NNCF's fake quantisers with LoRA: their checks, and their launches forward and backward."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorawave.dispatch import operator
from lorawave.kernels.quantize import quantize, quantize_backward
from lorawave.kernels.tuning import HELD_RANK_BYTES
from lorawave.ops.arguments import (
    FLOATS,
    check_shape,
    check_tensor,
    integer,
    invalid,
    number,
    with_unit_stride,
)
from lorawave.ops.groups import Groups, check_layout
from lorawave.ops.sums import across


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
    shape = _checked(input_, input_shape, A, B, "input_range_", input_range_)
    check_tensor("input_low_", input_low_, FLOATS, input_.device)
    if input_low_.shape != input_range_.shape:
        shapes = f"{list(input_low_.shape)}, but input_range_ has {list(input_range_.shape)}"
        raise invalid("input_low_", f"has shape {shapes}")
    given = Inputs(input_, A, B, input_low_, input_range_, shape, steps, number("eps", eps))
    return _quantize(given).out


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
    shape = _checked(input_, input_shape, A, B, "scale", scale)
    return _quantize(Inputs(input_, A, B, None, scale, shape, steps, number("eps", eps))).out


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
) -> tuple[int, ...]:
    check_tensor("input_", weight, FLOATS)
    check_shape("input_", weight, N=None, K=None)
    check_tensor("A", a, FLOATS, weight.device)
    check_shape("A", a, r=None, K=weight.shape[1])
    check_tensor("B", b, FLOATS, weight.device)
    check_shape("B", b, N=weight.shape[0], r=a.shape[0])
    check_tensor(name, parameter, FLOATS, weight.device)
    if not isinstance(input_shape, (tuple, list)):
        raise invalid("input_shape", f"must be a sequence of sizes, not {input_shape!r}")
    shape = [integer("input_shape", n) for n in input_shape]
    if (known := math.prod([n for n in shape if n != -1])) > 0 and sum(n == -1 for n in shape) == 1:
        shape = [weight.numel() // known if n == -1 else n for n in shape]
    check_layout(weight, shape, name, parameter)
    return tuple(shape)


class Inputs(NamedTuple):
    weight: Tensor
    a: Tensor
    b: Tensor
    start: Any
    size: Tensor
    shape: tuple[int, ...]
    steps: int
    eps: float


class Results(NamedTuple):
    out: Tensor


def _operands(groups: Groups, given: Inputs) -> tuple[Any, ...]:
    """The arguments that both kernels start with."""
    weight, a, b, start, size = given[:5]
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
        float(given.steps),
        given.eps,
    )


@operator(
    "quantize_lora",
    outputs=["out"],
    unsaved=["out"],
    autocast=["a", "b"],
    check=lambda given: check_tensor("B", given.b, [given.a.dtype]),
)
def _quantize(given: Inputs) -> Results:
    out = given.weight.new_empty(given.weight.shape)
    if out.numel():
        groups = Groups.of(given.weight, given.shape, given.size)
        quantize(*_operands(groups, given), groups.split(out))
    return Results(out)


@_quantize.backward
def _(given: Inputs, _: Results, grads: Results, wanted: frozenset[str]) -> dict[str, Any]:
    weight, a, b, start, size = given[:5]
    if not weight.numel():
        return {name: (x := getattr(given, name)).new_zeros(x.shape) for name in wanted}
    groups = Groups.of(weight, given.shape, size)
    dweight = weight.new_empty(weight.shape) if "weight" in wanted else None
    shared = dweight is not None and weight.dtype == a.dtype
    dupdate = a.new_empty(weight.shape) if wanted & {"a", "b"} and not shared else None
    dsize = size.new_empty((groups.rows, groups.shares, groups.walked), dtype=torch.float32)
    dstart = torch.empty_like(dsize) if "start" in wanted else None
    quantize_backward(
        *_operands(groups, given),
        groups.split(with_unit_stride(grads.out)),
        *(None if x is None else groups.split(x) for x in (dweight, dupdate)),
        dstart,
        dsize,
    )
    passed: Any = dweight if shared else dupdate
    return {
        "weight": dweight,
        "a": across(passed, [(b, None)], [a], True)[0] if "a" in wanted else None,
        "b": across(passed.T, [(a.T, None)], [b], False)[0] if "b" in wanted else None,
        "start": None if dstart is None else groups.gathered(dstart, start),
        "size": groups.gathered(dsize, size) if "size" in wanted else None,
    }
