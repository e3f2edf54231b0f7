"""The functions of `nki.language`. Those that compute do so by issuing instructions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lorawave.emulators.nki import arithmetic, dma, dtypes, movement, operands, operators
from lorawave.emulators.nki.core import Violation, current
from lorawave.emulators.nki.dtypes import DType
from lorawave.emulators.nki.enums import CHIP, HBM, PSUM, SBUF, MemoryRegion
from lorawave.emulators.nki.matmul import nc_matmul, nc_transpose
from lorawave.emulators.nki.operands import Scalar, located
from lorawave.emulators.nki.operators import Operator
from lorawave.emulators.nki.tensor import Span, Tensor, allocate, integer

Axis = int | Sequence[int]
sbuf, psum = MemoryRegion.sbuf, MemoryRegion.psum


def ndarray(
    shape: Sequence[int],
    dtype: DType,
    buffer: MemoryRegion = sbuf,
    name: str = "",
    address: object = None,
) -> Tensor:
    if address is not None:
        raise Violation("tiles placed by address are not simulated")
    return allocate(shape, dtype, buffer)


def full(
    shape: Sequence[int],
    fill_value: float,
    dtype: DType,
    buffer: MemoryRegion = sbuf,
    name: str = "",
) -> Tensor:
    tensor = allocate(shape, dtype, buffer)
    movement.memset(tensor, fill_value)
    return tensor


def zeros(
    shape: Sequence[int], dtype: DType, buffer: MemoryRegion = sbuf, name: str = ""
) -> Tensor:
    return full(shape, 0, dtype, buffer)


def ones(shape: Sequence[int], dtype: DType, buffer: MemoryRegion = sbuf, name: str = "") -> Tensor:
    return full(shape, 1, dtype, buffer)


def empty_like(
    x: Tensor, dtype: DType | None = None, buffer: MemoryRegion | None = None, name: str = ""
) -> Tensor:
    return allocate(x.shape, dtype or x.dtype, buffer or x.buffer)


def zeros_like(
    x: Tensor, dtype: DType | None = None, buffer: MemoryRegion | None = None, name: str = ""
) -> Tensor:
    return zeros(x.shape, dtype or x.dtype, buffer or x.buffer)


def shared_identity_matrix(
    n: int, dtype: DType = dtypes.uint8, dst: Tensor | None = None
) -> Tensor:
    constant = allocate((n, n), dtype, MemoryRegion.private_hbm)
    current().record(lambda: operands.store(constant, np.eye(n)))
    dst = allocate((n, n), dtype, sbuf) if dst is None else dst
    dma.dma_copy(dst, constant)
    return dst


def load(src: Tensor, dtype: DType | None = None) -> Tensor:
    shape = located("src", src, HBM).shape
    tile = allocate(shape if src.ndim > 1 else (*shape, 1), dtype or src.dtype, sbuf)
    dma.dma_copy(tile, src)
    return tile


def load_transpose2d(src: Tensor, dtype: DType | None = None) -> Tensor:
    tile = allocate(located("src", src, HBM).shape[::-1], src.dtype, sbuf)
    dma.dma_transpose(tile, src, (1, 0))
    return _cast(tile, dtype)


def store(dst: Tensor, value: Tensor) -> None:
    dma.dma_copy(located("dst", dst, HBM), located("value", value, SBUF))


def _cast(x: Tensor, dtype: DType | None) -> Tensor:
    if dtype in (None, x.dtype):
        return x
    result = empty_like(x, dtype, sbuf)
    movement.tensor_copy(result, x)
    return result


def broadcast_to(x: Tensor, shape: Sequence[int], dtype: DType | None = None) -> Tensor:
    if len(shape) != x.ndim:
        raise Violation(f"{x} cannot be broadcast to {tuple(shape)}")
    for dim in range(x.on_chip, x.ndim):
        if x.shape[dim] != shape[dim]:
            x = x.broadcast(dim, shape[dim])
    if x.shape[0] == shape[0]:
        return _cast(x, dtype)
    if x.shape[0] != 1:
        raise Violation(f"{x} cannot be broadcast to {tuple(shape)}")
    result = allocate(shape, x.dtype, sbuf)
    for start in range(0, shape[0], 32):
        movement.nc_stream_shuffle(result[start : min(start + 32, shape[0])], x, [0] * 32)
    return _cast(result, dtype)


def expand_dims(x: Tensor, axis: int) -> Tensor:
    return x.expand_dim(axis)


def transpose(x: Tensor, dtype: DType | None = None) -> Tensor:
    result = allocate(x.extent[::-1], x.dtype, psum)
    nc_transpose(result, x)
    return _cast(result, dtype)


def matmul(x: Tensor, y: Tensor, transpose_x: bool = False) -> Tensor:
    stationary = x if transpose_x else FUNCTIONS["copy"](transpose(x))
    result = allocate((stationary.extent[1], y.extent[1]), dtypes.float32, psum)
    nc_matmul(result, stationary, y, accumulate=False)
    return result


def ds(start: int, size: int) -> Span:
    return Span(integer("start", start), integer("size", size))


def affine_range(start: int, stop: int | None = None, step: int = 1) -> range:
    return range(0, start, step) if stop is None else range(start, stop, step)


def program_id(axis: int = 0) -> int:
    return current().number


def num_programs(axes: int = 0) -> int:
    return current().count


def _unary(operator: Operator) -> Callable[..., Tensor]:
    def function(x: Tensor, dtype: DType | None = None) -> Tensor:
        result = empty_like(located("x", x, CHIP), dtype, sbuf)
        if operator.name == "copy":
            movement.tensor_copy(result, x)
        elif operator.bitwise:
            arithmetic.tensor_scalar(result, x, operator, None)
        else:
            arithmetic.activation(result, operator, x)
        return result

    return function


def _binary(operator: Operator) -> Callable[..., Tensor]:
    def function(x: Scalar, y: Scalar, dtype: DType | None = None) -> Tensor:
        x_size, y_size = (v.size if isinstance(v, Tensor) else 0 for v in (x, y))
        reverse = y_size > x_size
        data, other = located("an operand", y if reverse else x, CHIP), x if reverse else y
        result = empty_like(data, dtype, sbuf)
        if isinstance(other, Tensor):
            other = broadcast_to(other, data.shape)
            left, right = (other, data) if reverse else (data, other)
            arithmetic.tensor_tensor(result, left, right, operator)
        else:
            arithmetic.tensor_scalar(result, data, operator, other, reverse)
        return result

    return function


def _elementwise(operator: Operator) -> Callable[..., Tensor]:
    """A function that can be called on tiles, or passed to an instruction as its operator."""
    function: Any = (_unary if operator.arity == 1 else _binary)(operator)
    function.operator = operator
    function.__name__ = function.__qualname__ = operator.name
    return function


def _reduction(name: str) -> Callable[..., Tensor]:
    def function(
        x: Tensor, axis: Axis, dtype: DType | None = None, keepdims: bool = False
    ) -> Tensor:
        kept = arithmetic.kept_shape(located("x", x, CHIP), axis)
        padding = (x.ndim if keepdims else max(len(kept), 2)) - len(kept)
        result = allocate(kept + (1,) * padding, dtype or x.dtype, sbuf)
        arithmetic.tensor_reduce(result, operators.BINARY[name], x, axis)
        return result

    return function


def mean(x: Tensor, axis: Axis, dtype: DType | None = None, keepdims: bool = False) -> Tensor:
    total = _reduction("add")(x, axis, dtypes.float32, keepdims)
    return _binary(operators.BINARY["multiply"])(total, total.size / x.size, dtype or x.dtype)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _elementwise(operator) for name, operator in operators.ALL.items()},
    **{f.__name__: f for f in (ndarray, full, zeros, ones, empty_like, zeros_like, ds)},
    **{f.__name__: f for f in (program_id, num_programs)},
    **{f.__name__: f for f in (load, load_transpose2d, store, shared_identity_matrix)},
    **{f.__name__: f for f in (broadcast_to, expand_dims, transpose, matmul, mean)},
    **dict.fromkeys(("affine_range", "sequential_range", "static_range"), affine_range),
    "sum": _reduction("add"),
    "prod": _reduction("multiply"),
    "max": _reduction("maximum"),
    "min": _reduction("minimum"),
    "is_hbm": lambda buffer: buffer in HBM,
    "is_on_chip": lambda buffer: buffer in CHIP,
    "is_psum": lambda buffer: buffer in PSUM,
    "is_sbuf": lambda buffer: buffer in SBUF,
    "program_ndim": lambda: int(current().count > 1),
}
