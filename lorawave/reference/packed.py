"""Packed weights in plain torch."""

from __future__ import annotations

import torch
from torch import Tensor

from lorawave.kernels.formats import GROUP
from lorawave.ops.packed import Packing


def unpacked(codes: Tensor, packing: Packing | None, dtype: torch.dtype) -> Tensor:
    """The weight. It is computed in float32, and then takes `dtype`."""
    if packing is None:
        return codes
    (rows, columns), block, scales = packing.shape, packing.block, packing.scales
    row = torch.arange(rows, device=codes.device)[:, None] + packing.first
    column = torch.arange(columns, device=codes.device)
    if packing.format == "float8":
        scales = torch.exp2(scales - 127.0) if scales.dtype == torch.uint8 else scales.float()
        scales = torch.atleast_2d(scales)[row // block[0], column // block[1]]
        return (codes.float()[row, column] * scales).to(dtype)
    if packing.nested_table is not None:
        groups = packing.nested_scales.repeat_interleave(GROUP)[: len(scales)]
        scales = packing.nested_table[scales.long()] * groups + packing.nested_offset
    places = row * columns + column
    halves = torch.stack([codes.flatten() >> 4, codes.flatten() & 15], 1).flatten().long()
    return (packing.table[halves[places]].float() * scales[places // block[0]].float()).to(dtype)
