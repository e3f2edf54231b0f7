"""The launches of LoRA's products. Which kernels run one depends on its tokens and its weight."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lorawave import jit
from lorawave.codegen.sizes import fitted
from lorawave.codegen.targets import GPUS, NEURON
from lorawave.compiled import emulation
from lorawave.kernels import few, formats, tuning
from lorawave.kernels import linear as kernels
from lorawave.kernels.linear import Down, Epilogue, Term, Up
from lorawave.kernels.slabs import lora_thin_backward
from lorawave.ops import packed, sums
from lorawave.ops.layer.records import Linear
from lorawave.runtime import private
from lorawave.runtime.launch import target_of

NO_EPILOGUE = Epilogue()
_LONGEST_STEP = 16384


def _processors(x: Any) -> int | None:
    """Those of x's GPU, or 0 on a CPU.

    None where the usual kernels must run: on another machine, for a symbolic number of tokens, and
    if `x` lies head by head.
    """
    if not isinstance(x, Tensor) or any(type(n) is not int for n in x.shape):
        return None
    target = emulation.target if emulation.applies(x.device) else None
    if target is None and x.is_cuda and private.holds_its_values(x):
        target = target_of(x.device)
    if target is None or target not in GPUS:
        return 0 if x.is_cpu and target not in NEURON else None
    return jit.processors(x.device, target) or GPUS[target].processors


def one_by_one(x: Any, outputs: int) -> bool:
    """Whether so few tokens each take a pass over the weight."""
    if (processors := _processors(x)) is None or x.stride(1) != 1:
        return False
    return tuning.one_by_one(x.shape[0], x.shape[1] * outputs, processors)


def _for_rows(kernel: jit.Kernel, x: Tensor, axis: Any = kernels.K) -> jit.Kernel:
    """A CPU reads a weight much faster from end to end, so there one step takes a whole row."""
    return (
        kernel
        if _processors(x)
        else _in_steps(kernel, axis, fitted(_LONGEST_STEP, x.shape[1] or 1))
    )


@functools.cache
def _in_steps(kernel: jit.Kernel, axis: Any, features: int) -> jit.Kernel:
    return kernel.tuned({axis: -(-features // (few.RUN if axis is few.G else 1))}, "cpu")


def _rounded(matrix: Tensor, rank: int, x: Any) -> Tensor:
    """An adapter's matrix. One that a tile has to round cannot go straight to the tensor cores."""
    large = _processors(x) and rank > tuning.ROUNDED_RANK and x.shape[0] >= tuning.ROUNDED_TOKENS
    return matrix.to(x.dtype) if large and x.dtype == torch.bfloat16 else matrix


def _slabs(x: Any, outputs: int, least: int) -> tuple[int, int]:
    if not (processors := _processors(x)):
        return 1, 0
    return tuning.contraction_slabs(x.shape[0], x.shape[1], outputs, least, processors)


def _partial(like: Tensor, count: int) -> Tensor:
    return like.new_empty((count, *like.shape), dtype=torch.float32)


def dense(linear: Linear, dtype: torch.dtype) -> Tensor:
    """The weight. A packed one is written to a temporary, which lives until its last use."""
    if linear.packing is None:
        return linear.weight
    weight = linear.weight.new_empty(linear.shape, dtype=dtype)
    formats.unpack(packed.for_kernels(linear.weight, linear.packing), weight)
    return weight


def down(x: Any, parts: Sequence[Down]) -> None:
    """`lora_down`."""
    if one_by_one(x, rank := parts[0].down.shape[1]):
        return _for_rows(few.token_down, x)(x, *parts)
    parts = [each._replace(a=_rounded(each.a, rank, x)) for each in parts]
    count, size = _slabs(x, rank, tuning.THIN_SLAB)
    if count == 1:
        return kernels.lora_down(x, *parts)
    slabs = [few.SlabDown(y.a, _partial(y.down, count), y.scaling, y.mask) for y in parts]
    few.slab_down(x, x.dtype, size, None, *slabs)
    sums.add([each.partial for each in slabs], [each.down for each in parts])


def thin_backward(grad: Any, b: Tensor, u: Tensor, du: Tensor, db: Tensor, scaling: float) -> None:
    """`lora_thin_backward`."""
    count, size = _slabs(grad, u.shape[1], tuning.THIN_SLAB)
    if count == 1:
        return lora_thin_backward(grad, b, u, du, db, scaling)
    few.slab_thin_backward(grad, b, u, partial := _partial(du, count), db, scaling, size)
    sums.add([partial], [du])


def up(
    x: Any,
    linear: Linear,
    y: Tensor,
    then: Epilogue = NO_EPILOGUE,
    adapters: Sequence[Up] = (),
    others: Sequence[Term] = (),
) -> None:
    """`lora_up` with this layer's weight."""
    weight, codes = linear.weight, None
    if linear.packing is not None:
        weight, codes = None, packed.for_kernels(linear.weight, linear.packing)
    along_rows = weight is None or (isinstance(weight, Tensor) and weight.stride(1) == 1)
    if along_rows and len(adapters) < 2 and not others and one_by_one(x, y.shape[1]):
        kernel = _for_rows(few.token_up, x, kernels.K if codes is None else few.G)
        return kernel(x, weight, codes, y, then, *adapters)
    adapters = [each._replace(b=_rounded(each.b, each.b.shape[1], x)) for each in adapters]
    (count, size), rest = _slabs(x, y.shape[1], tuning.WIDE_SLAB), [*adapters, None, None, None]
    in_place = count > 1 if codes is None else size > 0 and x.shape[0] <= tuning.FEW_TOKENS
    if not in_place:
        return kernels.lora_up(x, dense(linear, x.dtype), y, then, *rest[:3], *others)
    sizes = size, tuning.slab_size(others[0].x.shape[1] if others else 0, count)
    few.slab_up(x, weight, codes, partial := _partial(y, count), *sizes, *rest[:3], *others)
    few.finish_slabs(partial, y, then)
