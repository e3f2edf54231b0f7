"""Matrix instructions as records: their shapes, and which lane holds which element.

An instruction adds `a[row, k] * b[column, k]` into `c[row, column]`. Each operand has a list of
digits for the thread's number, lowest first, and one for the element's number within the thread. A
digit `(role, size, stride)` moves `stride` places along `role` for each of its `size` values; with
no role it repeats the data. For `mma.sync`'s result, thread 13 is digits (1, 3): it holds columns 2
and 3 of rows 3 and 11.

AMD's instructions are used transposed, with `b` as their first operand. A thread then holds
neighbouring columns of one row, as on NVIDIA, and a result can feed the next product as it is.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from lorawave.dsl.types import FLOAT8, bf16, f16, f32

RoleDigit = tuple[str | None, int, int]


class OperandLayout(NamedTuple):
    threads: tuple[RoleDigit, ...]
    elements: tuple[RoleDigit, ...]


@dataclass(frozen=True)
class MatrixInstruction:
    """With no layout for `b`, the instruction reads `b`, and `a` if it likes, from shared memory.

    It then spans any multiple of `columns` up to 256, and runs asynchronously.
    """

    name: str
    rows: int
    columns: int
    depth: int
    threads: int
    a: OperandLayout
    b: OperandLayout | None
    c: OperandLayout
    dtypes: tuple[torch.dtype, ...] = (f16, bf16)
    parts: int = 1  # It is issued as so many instructions, each for a part of a thread's elements.
    in_pieces: bool = False  # It takes float32 only as `gpu/float32.py` splits it.

    def depth_in(self, dtype: torch.dtype) -> int:
        """Float8 operands come from shared memory alone, and are twice as deep."""
        return self.depth * (2 if dtype in FLOAT8 else 1)


_NVIDIA_A = (("k", 4, 2), ("row", 8, 1)), (("k", 2, 1), ("row", 2, 8), ("k", 2, 8))
_NVIDIA_C = (("column", 4, 2), ("row", 8, 1)), (("column", 2, 1), ("row", 2, 8))
_WARPS = ("row", 4, 16)

MMA_SYNC = MatrixInstruction(
    "mma.sync", 16, 8, 16, 32,
    a=OperandLayout(*_NVIDIA_A),
    b=OperandLayout((("k", 4, 2), ("column", 8, 1)), (("k", 2, 1), ("k", 2, 8))),
    c=OperandLayout(*_NVIDIA_C),
)  # fmt: skip
MMA_SYNC_K8 = MatrixInstruction(
    "mma.sync", 16, 8, 8, 32,
    a=OperandLayout(_NVIDIA_A[0], _NVIDIA_A[1][:2]),
    b=OperandLayout((("k", 4, 2), ("column", 8, 1)), (("k", 2, 1),)),
    c=OperandLayout(*_NVIDIA_C),
    dtypes=(f16,),
)  # fmt: skip
# Any order of k gives the same product if both operands share it. This one matches the result's.
MMA_SYNC_TF32 = replace(
    MMA_SYNC_K8, a=OperandLayout(_NVIDIA_A[0], (("row", 2, 8), ("k", 2, 1))), dtypes=(f32,)
)
WGMMA = MatrixInstruction(
    "wgmma", 64, 8, 16, 128,
    a=OperandLayout((*_NVIDIA_A[0], _WARPS), _NVIDIA_A[1]),
    b=None,
    c=OperandLayout((*_NVIDIA_C[0], _WARPS), _NVIDIA_C[1]),
    dtypes=(f16, bf16, *FLOAT8),
)  # fmt: skip


def _amd(
    name: str, depth: int, threads: int, k: OperandLayout, column: OperandLayout
) -> MatrixInstruction:
    """The low four bits of the lane pick the row of `a` and `c`, and the column of `b`."""
    a = OperandLayout((("row", 16, 1), *k.threads), k.elements)
    b = OperandLayout((("column", 16, 1), *k.threads), k.elements)
    c = OperandLayout((("row", 16, 1), *column.threads), column.elements)
    return MatrixInstruction(name, 16, 16, depth, threads, a, b, c)


def _runs(role: str, groups: int, run: int, *further: RoleDigit) -> OperandLayout:
    return OperandLayout(((role, groups, run),), ((role, run, 1), *further))


# These orders of k match the results' too.
MFMA_16X16X16 = _amd("amdgpu.mfma", 16, 64, _runs("k", 4, 4), _runs("column", 4, 4))
MFMA_16X16X32 = _amd("amdgpu.mfma", 32, 64, _runs("k", 4, 4, ("k", 2, 16)), _runs("column", 4, 4))
# The lanes take `b`'s columns in an order that leaves each thread runs of 8 results. So a result
# feeds the next product as it is, and operands are loaded 16 bytes at a time.
_K8 = _runs("k", 2, 8)
_MIXED = ("column", 4, 1), ("column", 4, 8), ("column", 2, 4)
MFMA_32X32X16 = MatrixInstruction(
    "amdgpu.mfma", 32, 32, 16, 64,
    a=OperandLayout((("row", 32, 1), *_K8.threads), _K8.elements),
    b=OperandLayout((*_MIXED, *_K8.threads), _K8.elements),
    c=OperandLayout(
        (("row", 32, 1), ("column", 2, 8)), (("column", 4, 1), ("column", 2, 16), ("column", 2, 4))
    ),
)  # fmt: skip
MFMA_32X32X8 = replace(MFMA_32X32X16, parts=2)
WMMA_RDNA4 = _amd("amdgpu.wmma", 16, 32, _runs("k", 2, 8), _runs("column", 2, 8))
WMMA_RDNA3 = _amd(
    "amdgpu.wmma",
    16,
    32,
    OperandLayout(((None, 2, 0),), (("k", 16, 1),)),
    OperandLayout((("column", 2, 1),), (("column", 8, 2),)),
)
