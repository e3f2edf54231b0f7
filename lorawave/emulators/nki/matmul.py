"""The Tensor engine: products accumulated in PSUM, and transposes."""

from __future__ import annotations

import numpy as np

from lorawave.emulators.nki import dtypes
from lorawave.emulators.nki.core import (
    BANK_BYTES,
    MOVING_MAX,
    PARTITIONS,
    QUADRANT,
    STATIONARY_MAX,
    Violation,
    current,
    instruction,
)
from lorawave.emulators.nki.enums import PSUM, SBUF, Engine, PerfMode, choose
from lorawave.emulators.nki.operands import check_extent, check_same_dtype, floats, put, raw, tile
from lorawave.emulators.nki.tensor import Tensor, reach

_WIDE = (dtypes.float32, dtypes.tfloat32)


@instruction
def nc_matmul(
    dst: Tensor,
    stationary: Tensor,
    moving: Tensor,
    is_stationary_onezero: bool = False,
    is_moving_onezero: bool = False,
    is_transpose: bool = False,
    accumulate: bool | None = None,
    tile_position: tuple[int, ...] = (),
    tile_size: tuple[int, ...] = (),
    perf_mode: PerfMode = PerfMode.none,
    name: str | None = None,
) -> None:
    choose("perf_mode (double_row is not simulated)", perf_mode, PerfMode.none)
    dst = tile("dst", dst, PSUM)
    stationary, moving = tile("stationary", stationary, SBUF), tile("moving", moving, SBUF)
    (k, m), (moving_k, n) = stationary.extent, moving.extent
    if k != moving_k:
        raise Violation(f"stationary contracts {k} partitions, but moving has {moving_k}")
    if n > MOVING_MAX:
        raise Violation(f"moving has at most {MOVING_MAX} elements per partition, not {n}")
    _check_array(k, m, tile_position, tile_size)
    check_extent("dst", dst, (m, n))
    _check_floats(stationary, moving)
    if (stationary.dtype in _WIDE) != (moving.dtype in _WIDE):
        raise Violation(f"{stationary.dtype} cannot be multiplied with {moving.dtype}")
    if is_transpose:
        if accumulate or not np.array_equal(floats(moving), np.eye(k)):
            raise Violation("is_transpose needs an identity as moving, and does not accumulate")
        _transpose(dst, stationary)
        return
    if dst.dtype is not dtypes.float32:
        raise Violation(f"dst must be float32 on trn2, not {dst.dtype}")
    _check_one_bank(dst)
    _accumulate(dst, (floats(stationary).T @ floats(moving)).reshape(dst.shape), accumulate)
    counts = current().counts
    counts.matmul_flops += 2 * k * m * n
    counts.tensor_cycles += _cycles(m, n) * (4 if moving.dtype is dtypes.float32 else 1)


@instruction
def nc_transpose(
    dst: Tensor, data: Tensor, engine: Engine = Engine.unknown, name: str | None = None
) -> None:
    choose("engine", engine, Engine.tensor, Engine.vector, Engine.unknown)
    dst, data = tile("dst", dst), tile("data", data)
    rows, columns = data.extent
    small = max(rows, columns) <= QUADRANT
    if engine is Engine.unknown:
        suits_tensor = data.buffer in SBUF and dst.buffer in PSUM and not data.dtype.is_integer
        engine = Engine.vector if small and not suits_tensor else Engine.tensor
    if engine is Engine.tensor:
        _check_array(rows, columns, (), ())
        _check_floats(data)
        _transpose(tile("dst", dst, PSUM), tile("data", data, SBUF))
        return
    if not small:
        raise Violation(f"the Vector engine transposes at most 32 x 32, not {rows} x {columns}")
    check_same_dtype(dst, data)
    check_extent("dst", dst, (columns, rows))
    put(dst, raw(data).T)


def _transpose(dst: Tensor, data: Tensor) -> None:
    rows, columns = data.extent
    check_same_dtype(dst, data)
    check_extent("dst", dst, (columns, rows))
    _check_one_bank(dst)
    put(dst, raw(data).T)
    counts = current().counts
    counts.transpose_flops += 2 * rows * rows * columns
    counts.tensor_cycles += _cycles(columns, rows) * (2 if data.dtype is dtypes.float32 else 1)


def _cycles(m: int, n: int) -> int:
    """A column of moving takes a cycle, but a short product waits for stationary to load."""
    return max(min(m, 64), n)


def _accumulate(dst: Tensor, product: np.ndarray, accumulate: bool | None) -> None:
    writers, data = dst.writers, dst.data
    if accumulate is not None and not accumulate:
        put(dst, product)
    elif (summing := writers == -1).all():
        data += product
        return
    elif accumulate and (writers == 0).any():
        raise Violation("accumulate=True adds to PSUM that nothing has written")
    # AWS's tutorials clear PSUM before a first product that leaves `accumulate` unset.
    elif accumulate or data[~summing & (writers != 0)].any():
        raise Violation("on trn2 a product can only be added to PSUM that a product wrote")
    else:
        put(dst, np.where(summing, data + product, product))
    writers[...] = -1


def _check_floats(*tiles: Tensor) -> None:
    for tensor in tiles:
        if tensor.dtype.is_integer:
            raise Violation(f"the Tensor engine takes floats, not {tensor.dtype}")


def _check_array(k: int, m: int, position: tuple[int, ...], size: tuple[int, ...]) -> None:
    """Checks that a k x m stationary tile fits the part of the systolic array that was chosen."""
    if bool(position) != bool(size):
        raise Violation("tile_position and tile_size go together")
    for start, span in zip(position, size):
        if span not in (32, 64, 128) or start not in range(0, PARTITIONS, span):
            raise Violation(f"the array has no tile of size {size} at {position}")
    rows, columns = size or (PARTITIONS, STATIONARY_MAX)
    if k > rows or m > columns:
        raise Violation(f"the stationary tile is at most {rows} x {columns}, not {k} x {m}")


def _check_one_bank(dst: Tensor) -> None:
    first, last = (
        (dst.origin[1] + element * dst.dtype.itemsize) // BANK_BYTES
        for element in reach(dst.shape[1:], dst.steps[1:])
    )
    if first != last:
        raise Violation(f"dst must lie in one PSUM bank, but it spans banks {first} to {last}")
