"""How the emulator holds a value.

A scalar is an array with one element per thread, or a NumPy scalar if all threads agree. A vector
is always an array of shape [threads, elements]. Integers and pointers use signed dtypes. No array
is changed once made, so values share storage freely.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

Lanes: TypeAlias = Any
DType: TypeAlias = np.dtype[Any]

I1, I8, I16, I32, I64 = (np.dtype(name) for name in ("bool", "i1", "i2", "i4", "i8"))
U8, U16, U32, U64 = (np.dtype(name) for name in ("u1", "u2", "u4", "u8"))
F16, F32, F64 = (np.dtype(name) for name in ("f2", "f4", "f8"))
BF16 = np.dtype(ml_dtypes.bfloat16)
FLOAT8 = {"e4m3": np.dtype(ml_dtypes.float8_e4m3fn), "e5m2": np.dtype(ml_dtypes.float8_e5m2)}


class Fault(Exception):
    """A broken rule. Whoever knows the op at fault turns it into an `EmulationError`."""


def unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def from_bits(bits: int, dtype: DType) -> Lanes:
    """The scalar whose bit pattern is the low end of `bits`."""
    if dtype == I1:
        return np.bool_(bits & 1)
    return unsigned(dtype).type(bits % (1 << 8 * dtype.itemsize)).view(dtype)


def poison(dtype: DType) -> Lanes:
    """What an undefined value holds: a NaN in every float format, and a wild index."""
    return from_bits(0x7FFF_7FFF_7FFF_7FFF, dtype)


def select(condition: Lanes, a: Lanes, b: Lanes) -> Lanes:
    if condition.ndim == 0:
        return a if condition else b
    return np.where(condition[:, None] if a.ndim > condition.ndim else condition, a, b)


def stack(threads: int, elements: Sequence[Lanes]) -> Lanes:
    """The vector made of scalars of one dtype."""
    vector = np.empty((threads, len(elements)), elements[0].dtype)
    for index, element in enumerate(elements):
        vector[:, index] = element
    return vector


def reinterpret(vector: Lanes, dtype: DType) -> Lanes:
    """The bytes of each row, read as elements of `dtype`."""
    return np.ascontiguousarray(vector).view(dtype)


def flush(x: Lanes) -> Lanes:
    """Float32 `x`, with subnormals turned into zeros of their sign."""
    return x * ~(np.abs(x) < np.float32(2.0**-126))


def fma(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    return (a.astype(F64) * b + c).astype(a.dtype)


def rsqrt(x: Lanes) -> Lanes:
    return 1 / np.sqrt(x)


def to_integer(x: Lanes, dtype: DType) -> Lanes:
    """Truncates and saturates, and turns NaN into 0, as both vendors' conversions do."""
    limits = np.iinfo(dtype)
    wide = np.nan_to_num(x.astype(F64))
    inside = np.clip(wide, limits.min, limits.max).astype(dtype)
    return select(wide >= limits.max, dtype.type(limits.max), inside)
