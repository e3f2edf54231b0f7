"""NKI's element types, and the conversions between them."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from lorawave.emulators.nki.core import Violation


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    storage: np.dtype

    @property
    def itemsize(self) -> int:
        return self.storage.itemsize

    @property
    def is_integer(self) -> bool:
        return self.storage.kind in "iu"

    def __repr__(self) -> str:
        return self.name


uint8, int8, uint16, int16, uint32, int32, float16, float32 = _NUMPY = tuple(
    DType(name, np.dtype(name))
    for name in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float16", "float32")
)
bfloat16, float8_e4m3, float8_e5m2 = _NARROW = tuple(
    DType(name, np.dtype(getattr(ml_dtypes, name)))
    for name in ("bfloat16", "float8_e4m3", "float8_e5m2")
)
tfloat32 = DType("tfloat32", np.dtype(np.float32))
bool_ = DType("bool_", np.dtype(np.uint8))

ALL = (*_NUMPY, *_NARROW, tfloat32, bool_)
OF_NUMPY = {dtype.storage: dtype for dtype in _NUMPY + _NARROW} | {np.dtype(bool): bool_}
FP32_MIN = float(np.finfo(np.float32).min)


def checked(dtype: object) -> DType:
    if not isinstance(dtype, DType):
        raise Violation(f"a dtype must come from nki.language, as nl.float32 does; got {dtype!r}")
    return dtype


def widen(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32, copy=False)


def narrow(values: np.ndarray, dtype: DType) -> np.ndarray:
    """Rounds to `dtype` by way of fp32: to nearest even, and for integers with saturation."""
    values = widen(values)
    if dtype is bool_:
        return (values != 0).astype(np.uint8)
    if dtype.is_integer:
        limits = np.iinfo(dtype.storage)
        whole = np.rint(values).astype(np.float64).clip(limits.min, limits.max)
        return np.where(np.isnan(whole), 0, whole).astype(dtype.storage)
    if dtype is tfloat32:
        bits = values.view(np.uint32)
        rounded = (bits + 0xFFF + (bits >> 13 & 1)) & 0xFFFFE000
        return np.where(np.isnan(values), values, rounded.view(np.float32))
    return values.astype(dtype.storage, copy=False)


def convert(values: np.ndarray, source: DType, target: DType) -> np.ndarray:
    """A copy keeps every bit if the dtypes agree, and otherwise passes through fp32."""
    return values if source is target else narrow(values, target)
