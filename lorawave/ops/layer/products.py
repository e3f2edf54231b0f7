"""The launches of LoRA's products. Which kernels run one depends on its tokens and its weight."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lorawave import jit
from lorawave.codegen.targets import GPUS, NEURON, host
from lorawave.codegen.tiling import round_up
from lorawave.compiled import emulation
from lorawave.kernels import few, formats, together, tuning
from lorawave.kernels import linear as kernels
from lorawave.kernels.linear import Down, Epilogue, Term, Up
from lorawave.ops import packed, sums
from lorawave.ops.arguments import empty_thin
from lorawave.ops.layer.records import Linear
from lorawave.runtime import private
from lorawave.runtime.launch import target_of

NO_EPILOGUE = Epilogue()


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


def one_by_one(x: Any, outputs: int, is_packed: bool = False) -> bool:
    """Whether so few tokens each take a pass over the weight."""
    if (processors := _processors(x)) is None or x.stride(1) != 1:
        return False
    return tuning.one_by_one(x.shape[0], x.shape[1], outputs, is_packed, processors)


def _in_strips(x: Any, matrix: Any) -> bool:
    """Whether this machine's CPU multiplies long rows. An exported module may run elsewhere."""
    rows = all(isinstance(y, Tensor) and y.stride(1) == 1 for y in (x, matrix))
    here = rows and _processors(x) == 0 and private.holds_its_values(x)
    return here and x.shape[1] > tuning.NARROW_ROW


def _strip_tiles(x: Tensor, outputs: int, is_packed: bool) -> tuple[int, int, int]:
    size = 2 if x.dtype == torch.bfloat16 and host().multiplies_pairs else 4  # As it is multiplied.
    return tuning.strip_tiles(len(x), x.shape[1], outputs, size, is_packed, torch.get_num_threads())


@functools.cache
def _strip_up(tiles: tuple[int, int, int]) -> jit.Kernel:
    return few.strip_up.tuned(dict(zip((kernels.T, kernels.N, kernels.K), tiles)))


def _rounded(matrix: Tensor, x: Any) -> Tensor:
    """An adapter's matrix, [features, rank], as tensor cores take it straight from memory."""
    features, rank = matrix.shape
    large = _processors(x) and rank > tuning.ROUNDED_RANK and x.shape[0] >= tuning.ROUNDED_TOKENS
    if not large or x.dtype != torch.bfloat16 or (matrix.dtype == x.dtype and rank % 8 == 0):
        return matrix
    found = empty_thin(x, features, rank=rank)
    found = found if matrix.stride(1) == 1 else found.view(found.shape[::-1]).T
    kernels.lora_round(matrix, found)
    return found


def _thin_slabs(x: Any, rank: int) -> tuple[int, int]:
    processors = _processors(x)
    return tuning.thin_slabs(x.shape[0], x.shape[1], rank, processors) if processors else (1, 0)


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
    rank = parts[0].down.shape[1]  # A workgroup has one row of A, so each counts double.
    if one_by_one(x, 2 * rank) and not _in_strips(x, parts[0].a):
        return few.token_down(x, *parts)
    parts = [each._replace(a=_rounded(each.a.T, x).T) for each in parts]
    count, size = _thin_slabs(x, rank)
    if count == 1 or not all(each.down.is_contiguous() for each in parts):
        return kernels.lora_down(x, *parts)
    slabs = [few.SlabDown(y.a, _partial(y.down, count), y.scaling, y.mask) for y in parts]
    few.slab_down(x, x.dtype, size, None, *slabs)
    sums.add([each.partial for each in slabs], [each.down for each in parts])


def share_launches(grads: Sequence[Any]) -> bool:
    """Whether the kernels of `together.py` take the layers with these gradients."""
    return all(map(_processors, grads)) and len({x.shape for x in grads[1:]}) <= 1


def ddowns(grads: Sequence[Tensor], parts: Sequence[Down]) -> None:
    """`down` of two or three layers' gradients, each with its own part."""
    count, size = _thin_slabs(grads[0], parts[0].down.shape[1])
    partials = [_partial(y.down, count) if count > 1 else y.down[None] for y in parts]
    kinds = together.First, together.Later, together.Later
    records = (
        kind(grad, _rounded(y.a.T, grad), partial, y.scaling)
        for kind, grad, y, partial in zip(kinds, grads, parts, partials)
    )
    together.lora_ddowns(size, tuning.slab_size(grads[1].shape[1], count), *records)
    if count > 1:
        sums.add(partials, [each.down for each in parts])


def gradients(x: Any, inputs: Sequence[together.Input], outputs: Sequence[together.Output]) -> bool:
    """Fills in every dA and dB by one launch, unless slabs are quicker. It says which."""
    wide = [x, *(each.grad for each in outputs)]
    if not share_launches(wide[1:]) or not (processors := _processors(x)) or not x.numel():
        return False
    features = sum(round_up(y.shape[1], together.GAP) for y in wide)
    drops = any(each.mask is not None for each in inputs)
    if not tuning.in_one_launch(len(x), features, len(inputs[0].da), drops, processors):
        return False
    later = (together.LaterOutput(*each) for each in outputs[1:])
    adapters = [*inputs, None, None][:3]
    together.lora_gradients(x[0, 0].expand(features), x, *adapters, outputs[0], *later)
    return True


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
    is_packed, processors = codes is not None, _processors(x)
    if not others and _in_strips(x, weight if codes is None else codes.codes):
        tiles = _strip_tiles(x, y.shape[1], is_packed)
        return _strip_up(tiles)(x, weight, codes, y, then, *adapters)
    if along_rows and len(adapters) < 2 and not others and one_by_one(x, y.shape[1], is_packed):
        return few.token_up(x, weight, codes, y, then, *adapters)
    rest = [*(each._replace(b=_rounded(each.b, x)) for each in adapters), None, None, None]
    in_place = bool(processors and is_packed and x.shape[0] <= tuning.FEW_TOKENS)
    count, size = 1, 0
    if processors:
        count, size = tuning.wide_slabs(x.shape[0], x.shape[1], y.shape[1], in_place, processors)
    if not in_place and (count == 1 or is_packed):
        return kernels.lora_up(x, dense(linear, x.dtype), y, then, *rest[:3], *others)
    sizes = size, tuning.slab_size(others[0].x.shape[1] if others else 0, count)
    few.slab_up(x, weight, codes, partial := _partial(y, count), *sizes, *rest[:3], *others)
    few.finish_slabs(partial, y, then)
