"""Instructions that fill, copy, select and gather on chip."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lorawave.emulators.nki import dtypes, operators
from lorawave.emulators.nki.core import QUADRANT, Violation, instruction
from lorawave.emulators.nki.enums import SBUF, Engine, ReduceCmd
from lorawave.emulators.nki.operands import (
    Scalar,
    check_extent,
    check_one_in_psum,
    check_same_dtype,
    check_start,
    column,
    constant,
    floats,
    fuse_reduction,
    put,
    raw,
    reachable,
    scalar,
    store,
    tile,
)
from lorawave.emulators.nki.operators import resolve
from lorawave.emulators.nki.tensor import Tensor, integer, pairs, reach

Pattern = Sequence[Sequence[int]]

_KEEP = 255  # in a shuffle mask, leaves the partition as it is


def _literal(role: str, value: object, dst: Tensor) -> np.ndarray:
    if not dst.dtype.is_integer:
        return dtypes.narrow(constant(role, value), dst.dtype)
    number, limits = integer(f"{role}, for a tile of {dst.dtype},", value), np.iinfo(raw(dst).dtype)
    if not limits.min <= number <= limits.max:
        raise Violation(f"{role} is {number}, which {dst.dtype} cannot hold")
    return np.array(number, dst.dtype.storage)


def _affine(dst: Tensor, pattern: Pattern, offset: int, channel_multiplier: int) -> np.ndarray:
    """`offset + partition * channel_multiplier + sum(step * index)`, in int32."""
    steps, counts = pairs(pattern)
    if len(steps) > 4:
        raise Violation(f"pattern has at most 4 pairs, not {len(steps)}")
    offset = integer("offset", offset)
    multiplier = integer("channel_multiplier", channel_multiplier)
    low, high = reach((dst.shape[0], *counts), (multiplier, *steps))
    if offset + low < -(2**31) or offset + high >= 2**31:
        raise Violation(f"the values run from {offset + low} to {offset + high}, beyond int32")
    row = np.array([offset])
    for step, count in zip(steps, counts):
        row = np.add.outer(row, step * np.arange(count)).ravel()
    check_extent("dst", dst, (dst.shape[0], row.size))
    partitions = multiplier * np.arange(dst.shape[0])
    return np.add.outer(partitions.astype(np.int32), row.astype(np.int32))


@instruction
def memset(
    dst: Tensor, value: float, engine: Engine = Engine.unknown, name: str | None = None
) -> None:
    dst = tile("dst", dst, reachable(engine, Engine.vector, Engine.gpsimd))
    put(dst, _literal("value", value, dst))


@instruction
def iota(
    dst: Tensor,
    pattern: Pattern,
    offset: int = 0,
    channel_multiplier: int = 0,
    name: str | None = None,
) -> None:
    dst = tile("dst", dst, SBUF)
    values = _affine(dst, pattern, offset, channel_multiplier)
    if dst.dtype is dtypes.uint32:
        put(dst, np.maximum(values, 0))
    else:
        put(dst, dtypes.convert(values, dtypes.int32, dst.dtype))


@instruction
def tensor_copy(
    dst: Tensor, src: Tensor, engine: Engine = Engine.unknown, name: str | None = None
) -> None:
    regions = reachable(engine, Engine.vector, Engine.scalar, Engine.gpsimd)
    dst = tile("dst", dst, regions)
    src = tile("src", src, regions, dst)
    if engine is Engine.scalar:
        store(dst, floats(src))
    else:
        put(dst, dtypes.convert(raw(src), src.dtype, dst.dtype))


@instruction
def tensor_copy_predicated(
    dst: Tensor,
    src: Scalar,
    predicate: Tensor,
    reverse_pred: bool = False,
    name: str | None = None,
) -> None:
    dst = tile("dst", dst)
    predicate = tile("predicate", predicate, like=dst)
    if predicate.dtype.storage.kind != "u":
        raise Violation(f"predicate must be uint8, uint16 or uint32, not {predicate.dtype}")
    if isinstance(src, Tensor):
        src = tile("src", src, like=dst)
        check_same_dtype(dst, src)
        check_one_in_psum(src=src, predicate=predicate)
        values = raw(src)
    else:
        values = _literal("src", src, dst)
    chosen = raw(predicate) == 0 if reverse_pred else raw(predicate) != 0
    put(dst, np.where(chosen, values, raw(dst)))


@instruction
def affine_select(
    dst: Tensor,
    pattern: Pattern,
    channel_multiplier: int,
    on_true_tile: Tensor,
    on_false_value: float,
    cmp_op: object = operators.BINARY["equal"],
    offset: int = 0,
    name: str | None = None,
) -> None:
    compare = resolve("cmp_op", cmp_op, operators.COMPARISONS)
    dst = tile("dst", dst, SBUF)
    data = tile("on_true_tile", on_true_tile, SBUF, dst)
    fill = dtypes.narrow(constant("on_false_value", on_false_value), dst.dtype)
    chosen = compare.apply(_affine(dst, pattern, offset, channel_multiplier), 0)
    put(dst, np.where(chosen, dtypes.convert(raw(data), data.dtype, dst.dtype), fill))


@instruction
def range_select(
    dst: Tensor,
    on_true_tile: Tensor,
    comp_op0: object,
    comp_op1: object,
    bound0: Tensor,
    bound1: Tensor,
    reduce_cmd: ReduceCmd = ReduceCmd.reset_reduce,
    reduce_res: Tensor | None = None,
    reduce_op: object = operators.BINARY["maximum"],
    range_start: int = 0,
    on_false_value: float = dtypes.FP32_MIN,
    name: str | None = None,
) -> None:
    dst = tile("dst", dst)
    data = tile("on_true_tile", on_true_tile, like=dst)
    if dst.dtype.is_integer or data.dtype.is_integer:
        raise Violation(f"the tiles must hold floats, not {data.dtype} and {dst.dtype}")
    fill = constant("on_false_value", on_false_value)
    if fill != dtypes.FP32_MIN:
        raise Violation(f"on_false_value must be the lowest finite float32, not {on_false_value}")
    positions = integer("range_start", range_start) + np.arange(data.extent[1])
    if np.abs(positions).max() >= 2**24:
        raise Violation("range_start plus the column must stay below 2^24")
    chosen = np.True_
    for n, (op, bound) in enumerate(((comp_op0, bound0), (comp_op1, bound1))):
        compare = resolve(f"comp_op{n}", op, operators.RANGE_COMPARISONS)
        limit = scalar(f"bound{n}", column(f"bound{n}", bound, data), data)
        chosen = chosen & compare.apply(dtypes.widen(positions), limit)
    values = np.where(chosen, floats(data), fill)
    store(dst, values)
    allowed = operators.MAXIMUM
    fuse_reduction(Engine.vector, data, values, reduce_op, allowed, reduce_cmd, reduce_res)


@instruction
def nc_n_gather(dst: Tensor, data: Tensor, indices: Tensor, name: str | None = None) -> None:
    dst, data = tile("dst", dst, SBUF), tile("data", data, SBUF)
    indices = tile("indices", indices, SBUF, dst)
    size = data.extent[1]
    check_extent("data", data, (dst.shape[0], size))
    check_same_dtype(dst, data)
    if indices.dtype is not dtypes.uint32:
        raise Violation(f"indices must be uint32, not {indices.dtype}")
    if (largest := raw(indices).max()) >= size:
        raise Violation(f"index {largest} is outside data, which has {size} elements per partition")
    put(dst, np.take_along_axis(raw(data), raw(indices), axis=1))


@instruction
def nc_stream_shuffle(
    dst: Tensor, src: Tensor, shuffle_mask: Sequence[int], name: str | None = None
) -> None:
    """Within each group of 32 partitions, partition i takes partition `shuffle_mask[i]`."""
    dst, src = tile("dst", dst), tile("src", src)
    check_same_dtype(dst, src)
    check_extent("src", src, (src.shape[0], dst.extent[1]))
    for role, tensor in (("dst", dst), ("src", src)):
        check_start(role, tensor, max(dst.shape[0], src.shape[0]))
    if len(shuffle_mask) != QUADRANT or not set(shuffle_mask) <= {*range(QUADRANT), _KEEP}:
        raise Violation(f"shuffle_mask must hold 32 numbers, each below 32 or {_KEEP}")
    group, lane = np.divmod(np.arange(dst.shape[0]), QUADRANT)
    picks = np.array(shuffle_mask)[lane]
    sources = (group * QUADRANT + picks)[picks != _KEEP]
    if (sources >= src.shape[0]).any():
        raise Violation(f"shuffle_mask reads partition {sources.max()}, which src does not have")
    values = raw(dst).copy()
    values[picks != _KEEP] = raw(src)[sources]
    put(dst, values)
