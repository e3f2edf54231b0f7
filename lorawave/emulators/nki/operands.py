"""Checking, reading and writing the operands of an instruction.

Compute engines see every tile as a matrix: partitions by elements per partition.
"""

from __future__ import annotations

import numpy as np

from lorawave.emulators.nki import dtypes
from lorawave.emulators.nki.core import PARTITIONS, QUADRANT, Violation, current
from lorawave.emulators.nki.enums import CHIP, PSUM, SBUF, Engine, MemoryRegion, ReduceCmd, choose
from lorawave.emulators.nki.operators import IDENTITIES, Operator, resolve
from lorawave.emulators.nki.tensor import Tensor

Scalar = Tensor | float
Regions = tuple[MemoryRegion, ...]


def located(role: str, value: object, regions: Regions) -> Tensor:
    if not isinstance(value, Tensor):
        raise Violation(f"{role} must be a tensor, not {value!r}")
    if value.buffer not in regions:
        names = " or ".join(region.name for region in regions)
        raise Violation(f"{role} must be in {names}, but it is in {value.buffer.name}")
    return value


def tile(role: str, value: object, regions: Regions = CHIP, like: Tensor | None = None) -> Tensor:
    """Checks an operand of a compute engine, which has the extent of `like` if that is given."""
    tensor = located(role, value, regions)
    if tensor.indirection is not None:
        index, (_, _, step, size) = int(tensor.indirection.indices()[0]), tensor.indirection
        tensor = tensor.displaced(index * step)
        if not (0 <= index < size and tensor.fits()):
            raise Violation(f"the run-time offset of {role}, {index}, is out of bounds")
    check_start(role, tensor, tensor.shape[0])
    if like is not None:
        check_extent(role, tensor, like.extent)
    return tensor


def check_start(role: str, tensor: Tensor, span: int) -> None:
    start = tensor.origin[0]
    alignment = QUADRANT if span <= QUADRANT else 64 if span <= 64 else PARTITIONS
    if start % alignment:
        allowed = " or ".join(map(str, range(0, PARTITIONS, alignment)))
        raise Violation(
            f"{role} spans {span} partitions, so it must start at partition {allowed}, not {start}"
        )


def check_extent(role: str, tensor: Tensor, extent: tuple[int, int]) -> None:
    if tensor.extent != extent:
        raise Violation(
            f"{role} must have {extent[0]} partitions of {extent[1]} elements, "
            f"but its shape is {tensor.shape}"
        )


def check_same_dtype(dst: Tensor, src: Tensor) -> None:
    if dst.dtype is not src.dtype:
        raise Violation(f"dst is {dst.dtype} and its source is {src.dtype}; they must agree")


def check_one_in_psum(**tiles: Tensor) -> None:
    if all(tensor.buffer in PSUM for tensor in tiles.values()):
        raise Violation(f"{' and '.join(tiles)} cannot both be in psum")


def check_bit_patterns(operator: Operator, *tiles: Tensor) -> None:
    if not all(t.dtype.is_integer and t.dtype.itemsize == tiles[0].dtype.itemsize for t in tiles):
        found = ", ".join(t.dtype.name for t in tiles)
        raise Violation(f"{operator} needs integer tiles of one width, not {found}")


def reachable(engine: Engine, *engines: Engine) -> Regions:
    """The memories that the chosen engine reaches, given the engines that may be chosen."""
    choose("engine", engine, *engines, Engine.unknown)
    return SBUF if engine is Engine.gpsimd else CHIP


def raw(tensor: Tensor) -> np.ndarray:
    return tensor.data.reshape(tensor.shape[0], -1)


def floats(tensor: Tensor) -> np.ndarray:
    return dtypes.widen(raw(tensor))


def bits(tensor: Tensor) -> np.ndarray:
    return raw(tensor).view(f"u{tensor.dtype.itemsize}")


def constant(role: str, value: object) -> np.ndarray:
    if not isinstance(value, int | float | np.integer | np.floating):
        raise Violation(f"{role} must be a number, not {value!r}")
    return np.array(value, np.float32)


def column(role: str, value: object, data: Tensor) -> Tensor:
    """Checks an operand that has one element for each partition of `data`."""
    tensor = tile(role, value)
    check_extent(role, tensor, (data.shape[0], 1))
    return tensor


def scalar(role: str, value: object, data: Tensor, any_dtype: bool = False) -> np.ndarray:
    """A constant or a column, as fp32."""
    if not isinstance(value, Tensor):
        return constant(role, value)
    if value.dtype is not dtypes.float32 and not any_dtype:
        raise Violation(f"{role} must be float32, not {value.dtype}")
    return floats(column(role, value, data))


def check_distinct(dst: Tensor) -> None:
    if 0 in dst.steps and any(n > 1 and not step for n, step in zip(dst.shape, dst.steps)):
        raise Violation("dst is a broadcast view, so it would be written more than once")


def put(dst: Tensor, values: np.ndarray) -> None:
    """Writes one value, or one for each element, that needs no rounding."""
    check_distinct(dst)
    dst.data[...] = values.reshape(dst.shape) if values.ndim else values
    if dst.buffer in PSUM:
        dst.writers[...] = 1


def store(dst: Tensor, values: np.ndarray) -> None:
    """Writes the result of fp32 arithmetic."""
    put(dst, dtypes.narrow(values, dst.dtype))


def fuse_reduction(
    engine: Engine,
    data: Tensor,
    values: np.ndarray,
    op: object,
    allowed: dict[str, Operator],
    command: ReduceCmd,
    result: Tensor | None,
) -> None:
    """Folds each row of `values` into the engine's accumulators, which outlive the instruction."""
    choose("reduce_cmd", command, *(c for c in ReduceCmd if c is not ReduceCmd.load_reduce))
    accumulators, rows = current().accumulators, len(values)
    if command is not ReduceCmd.idle:
        if op is None and command is ReduceCmd.reset:
            op = next(iter(allowed.values()))
        operator = resolve("reduce_op", op, allowed)
        if command is not ReduceCmd.reduce:
            accumulators[engine.name] = np.full(PARTITIONS, IDENTITIES[operator.name], np.float32)
    elif result is None:
        return
    if engine.name not in accumulators:
        raise Violation("the accumulators were never reset; pass reduce_cmd.reset_reduce first")
    held = accumulators[engine.name][:rows]
    if command in (ReduceCmd.reduce, ReduceCmd.reset_reduce):
        along_rows = np.add if operator.name == "subtract" else operator.apply
        held[...] = operator.apply(held, along_rows.reduce(values, axis=1))
    if result is not None:
        store(column("reduce_res", result, data), held)
