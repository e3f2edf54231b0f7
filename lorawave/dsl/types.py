"""Symbols, dtypes, the annotations of a kernel's signature, and the type of a tile."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar, dataclass_transform

import sympy
import torch

from lorawave.dsl.errors import DefinitionError
from lorawave.dsl.sized import axis_name, is_axis

f32, f16, bf16 = torch.float32, torch.float16, torch.bfloat16
i8, i16, i32, i64, u8 = torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8
i1 = torch.bool
f8e4m3, f8e5m2 = FLOAT8 = torch.float8_e4m3fn, torch.float8_e5m2

DTYPE_NAMES = {
    f32: "f32",
    f16: "f16",
    bf16: "bf16",
    f8e4m3: "f8e4m3",
    f8e5m2: "f8e5m2",
    i8: "i8",
    i16: "i16",
    i32: "i32",
    i64: "i64",
    u8: "u8",
    i1: "bool",
}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}

# Rounding a smaller exponent as an f32 moves its power by less than 2^-14, which 16 bits hide.
LARGE_EXPONENT = 256.0

Axes = tuple[str, ...]
T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def record(cls: type[T]) -> type[T]:
    """A dataclass that only mypy holds to be frozen. It is three times as quick to make."""
    return dataclass(slots=True, unsafe_hash=True)(cls)


def symbols(names: str) -> Any:
    """Symbols for axes and tile sizes: `M, N = symbols("M N")`. One name gives one symbol."""
    return sympy.symbols(names, integer=True, nonnegative=True)


def symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, nonnegative=True)


def is_integer(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and dtype != i1


def wrap(number: int, dtype: torch.dtype) -> int:
    """`number` as an integer dtype holds it."""
    count = 1 << 8 * dtype.itemsize
    half = count >> 1 if dtype.is_signed else 0
    return (number + half) % count - half


def narrowed(value: torch.Tensor, to: torch.dtype) -> torch.Tensor:
    """`value.to(to)`. In f8e4m3, which has no infinity, older versions of torch overflow to NaN."""
    limit = torch.finfo(f8e4m3).max
    return (value.clamp(-limit, limit) if to == f8e4m3 else value).to(to)


def union(*groups: Iterable[str]) -> Axes:
    return tuple(sorted(set().union(*groups)))


def show_axes(axes: Iterable[str]) -> str:
    return f"({', '.join(axes)})"


@record
class TileType:
    """A value's axes and dtype. A tile has no axis order, so the axes are kept sorted."""

    axes: Axes
    dtype: torch.dtype

    def __str__(self) -> str:
        return DTYPE_NAMES[self.dtype] + (f"[{', '.join(self.axes)}]" if self.axes else "")


@dataclass(frozen=True)
class MemoryType:
    """A tensor argument's axes, in the tensor's order. No dtype means the argument's own."""

    axes: Axes
    dtype: torch.dtype | None

    @property
    def dtypes(self) -> Collection[torch.dtype]:
        """That an argument may have."""
        return [self.dtype] if self.dtype else DTYPE_NAMES

    def __or__(self, other: None) -> MemoryType:
        return self  # `Memory[M] | None` only informs the reader: any argument may be None.

    __ror__ = __or__

    def __str__(self) -> str:
        return f"{DTYPE_NAMES[self.dtype] if self.dtype else 'Memory'}[{', '.join(self.axes)}]"


def parse_subscript(owner: str, items: Any) -> tuple[Axes, torch.dtype | None]:
    """Splits the subscript of `Memory[M, K, bf16]` or `Register[M, f32]` into axes and dtype."""
    items = list(items) if isinstance(items, tuple) else [items]
    dtype = items.pop() if items and isinstance(items[-1], torch.dtype) else None
    if dtype is not None and dtype not in DTYPE_NAMES:
        raise DefinitionError(f"{owner} cannot hold {dtype}. Use one of {', '.join(DTYPES)}.")
    for item in items:
        if not is_axis(item):
            raise DefinitionError(
                f"{owner}[...] takes axes and then a dtype, but got {item!r}. "
                "Make each axis with lw.symbols."
            )
        if items.count(item) > 1:
            raise DefinitionError(
                f"{owner}[...] names the axis {axis_name(item)} twice. Give each dimension its own "
                "symbol. lw.kernel(..., sizes={axis: size}) ties their sizes."
            )
    return tuple(map(axis_name, items)), dtype


class Const:
    """Annotates an argument that is fixed at compile time: any hashable value, or a function."""

    def __class_getitem__(cls, _: Any) -> type[Const]:
        return cls
