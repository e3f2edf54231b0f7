"""Frozen weights that are stored in fewer bits: their description, and its checks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorawave.dispatch import Constant
from lorawave.kernels import formats
from lorawave.ops.arguments import FLOATS, check_shape, check_tensor, integer, invalid

_FLOAT8 = torch.float8_e4m3fn, torch.float8_e5m2
NAMES: dict[Any, str] = {dtype: str(dtype).removeprefix("torch.") for dtype in FLOATS}


class Packing(NamedTuple):
    """How codes stand for rows `first` to `first + shape[0]` of a weight.

    `format` names a function of `kernels.formats`, and `dtype` that of the products in a whole
    layer or in experts.
    """

    format: str
    shape: tuple[int, ...]
    block: tuple[int, ...]
    scales: Constant
    table: Constant = None
    nested_table: Constant = None
    nested_scales: Constant = None
    nested_offset: Constant = None
    first: int = 0
    dtype: str = "float32"

    def flat(self) -> Packing:
        """Experts' weights as one matrix."""
        return self._replace(shape=(math.prod(self.shape[:-1]), self.shape[-1]))


class PackedWeight(NamedTuple):
    """Takes the place of a weight [N, K] in `lora_linear`. It shares its tensors' memory."""

    codes: Tensor
    packing: Packing

    @staticmethod
    def four_bit(codes: Tensor, state: Any) -> PackedWeight:
        """From bitsandbytes' `quantize_4bit`, or a `Params4bit` and its `quant_state`."""
        if getattr(state, "packing_format_for_cpu", False):
            raise invalid("state", "says that bitsandbytes repacked the weight for CPU inference")
        nested: tuple[Any, ...] = ()
        if state.nested:
            if (inner := state.state2).blocksize != formats.GROUP:
                raise invalid("state", f"has nested blocks of {inner.blocksize} scales, not 256")
            nested = inner.code, inner.absmax, state.offset
        shape, block, codes = tuple(state.shape), (state.blocksize,), codes.data
        packing = Packing("four_bit", shape, block, state.absmax, state.code, *nested)
        return PackedWeight(
            _bytes(codes), packing._replace(dtype=NAMES.get(state.dtype, "float32"))
        )

    @staticmethod
    def float8(codes: Tensor, scales: Tensor, block: Sequence[int] | None = None) -> PackedWeight:
        """`codes` times one scale for each rectangle of `block`, or with None one for all."""
        check_tensor("codes", codes, _FLOAT8)
        check_tensor("scales", scales, [*FLOATS, torch.float8_e8m0fnu, torch.uint8])
        sides = (1 << 30,) * 2 if block is None else tuple(integer("block", n) for n in block)
        scales = scales.detach() if scales.dtype in FLOATS else _bytes(scales.detach())
        return PackedWeight(codes.detach(), Packing("float8", tuple(codes.shape), sides, scales))


def shape(weight: Tensor, packing: Packing | None) -> tuple[int, ...]:
    """That of a weight, or of the one that these codes stand for."""
    return weight.shape if packing is None else packing.shape


def dtype(weight: Tensor, packing: Packing | None) -> torch.dtype:
    """That of the products with it."""
    return weight.dtype if packing is None else getattr(torch, packing.dtype)


def _bytes(x: Tensor) -> Tensor:
    return x if x.dtype == torch.uint8 else x.view(torch.uint8)


def check(name: str, codes: Tensor, packing: Packing, device: torch.device) -> None:
    """A kernel would read zeros where a tensor is too short."""
    shape, block = packing.shape, packing.block
    if len(shape) != 2 or len(block) != 1 + (packing.format == "float8") or min(block) < 1:
        raise invalid(name, f"has shape {list(shape)} and blocks of {list(block)}")
    rows, columns = packing.first + shape[0], shape[1]

    def holds(part: str, x: Any, dtypes: Sequence[torch.dtype], count: int) -> None:
        check_tensor(f"{name}.{part}", x, dtypes, device)
        if x.numel() < count:
            raise invalid(f"{name}.{part}", f"has {x.numel()} elements, but needs {count}")

    if packing.format == "float8":
        tall, wide = -(-rows // block[0]), -(-columns // block[1])
        holds("codes", codes, _FLOAT8, rows * columns)
        holds("scales", packing.scales, [*FLOATS, torch.uint8], tall * wide)
        if packing.scales.numel() > 1:
            high = -(-codes.shape[0] // block[0])
            check_shape(f"{name}.scales", packing.scales, rows=high, columns=wide)
        return
    if columns % 2:
        raise invalid(name, f"has {columns} columns of 4 bits, so its rows are not whole bytes")
    blocks, nested = -(-rows * columns // block[0]), packing.nested_table is not None
    holds("codes", codes, [torch.uint8], rows * columns // 2)
    holds("code", packing.table, FLOATS, 16)
    holds("absmax", packing.scales, [torch.uint8] if nested else FLOATS, blocks)
    if nested:
        holds("state2.code", packing.nested_table, FLOATS, 256)
        holds("state2.absmax", packing.nested_scales, FLOATS, -(-blocks // formats.GROUP))
        holds("offset", packing.nested_offset, FLOATS, 1)


def for_kernels(codes: Tensor, packing: Packing) -> formats.Packed:
    (rows, columns), first, block, scales = (
        packing.shape,
        packing.first,
        packing.block,
        packing.scales,
    )
    if scales.dim() != 2:
        scales = scales.reshape(1, scales.numel())
    if packing.format == "float8":
        return formats.Packed(formats.float8, block, first, codes, scales)
    codes = codes.flatten()[: (first + rows) * columns // 2].view(first + rows, columns // 2)
    block, nested = (int(block[0]), math.gcd(int(block[0]), int(columns))), None
    if packing.nested_table is not None:
        offset = packing.nested_offset.reshape(())
        nested = formats.Nested(packing.nested_table, packing.nested_scales, offset)
    return formats.Packed(formats.four_bit, block, first, codes, scales, packing.table, nested)
