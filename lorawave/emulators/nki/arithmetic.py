"""Element-wise instructions, reductions and scans."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from lorawave.emulators.nki import dtypes, operators
from lorawave.emulators.nki.core import Violation, instruction
from lorawave.emulators.nki.enums import SBUF, Engine, ReduceCmd, choose
from lorawave.emulators.nki.operands import (
    Scalar,
    bits,
    check_bit_patterns,
    check_extent,
    check_one_in_psum,
    column,
    floats,
    fuse_reduction,
    put,
    raw,
    reachable,
    scalar,
    store,
    tile,
)
from lorawave.emulators.nki.operators import Operator, resolve
from lorawave.emulators.nki.tensor import Tensor, integer

_WORDS = (dtypes.int32, dtypes.uint32)
_ON_SCALAR_ENGINE = (["multiply", "add"], ["multiply"], ["add"])


def _apply(operator: Operator, left: np.ndarray, right: np.ndarray, reverse: bool) -> np.ndarray:
    result = operator.apply(right, left) if reverse else operator.apply(left, right)
    return result if operator.bitwise else dtypes.widen(result)


def _read(operator: Operator, dst: Tensor, data: Tensor) -> np.ndarray:
    if not operator.bitwise:
        return floats(data)
    check_bit_patterns(operator, dst, data)
    return bits(data)


def _write(operator: Operator, dst: Tensor, values: np.ndarray) -> None:
    if operator.bitwise:
        put(dst, values.view(dst.dtype.storage))
    else:
        store(dst, values)


def _bit_operand(role: str, operator: Operator, value: object, data: Tensor) -> np.ndarray:
    if isinstance(value, Tensor):
        check_bit_patterns(operator, data, value)
        return bits(column(role, value, data))
    number, width = integer(role, value), 8 * data.dtype.itemsize
    low, high = (0, width) if operator.name.endswith("shift") else (-(2 ** (width - 1)), 2**width)
    if not low <= number < high:
        raise Violation(f"{role} is {number}, out of range for {operator} of {data.dtype}")
    return np.array(number % 2**width, f"u{data.dtype.itemsize}")


@instruction
def tensor_tensor(
    dst: Tensor,
    data1: Tensor,
    data2: Tensor,
    op: object,
    engine: Engine = Engine.unknown,
    name: str | None = None,
) -> None:
    operator = resolve("op", op, operators.BINARY)
    regions = reachable(engine, Engine.vector, Engine.gpsimd)
    if operator.name == "power":
        regions = reachable(Engine.gpsimd if engine is Engine.unknown else engine, Engine.gpsimd)
    dst = tile("dst", dst, regions)
    data1, data2 = tile("data1", data1, regions, dst), tile("data2", data2, regions, dst)
    check_one_in_psum(data1=data1, data2=data2)
    words = all(t.dtype in _WORDS and t.buffer in SBUF for t in (dst, data1, data2))
    if words and not operator.bitwise and engine is not Engine.vector:
        put(dst, operator.apply(raw(data1), raw(data2)).astype(dst.dtype.storage, copy=False))
    else:
        left, right = _read(operator, dst, data1), _read(operator, dst, data2)
        _write(operator, dst, operator.apply(left, right))


@instruction
def tensor_scalar(
    dst: Tensor,
    data: Tensor,
    op0: object,
    operand0: Scalar | None,
    reverse0: bool = False,
    op1: object = None,
    operand1: Scalar | None = None,
    reverse1: bool = False,
    engine: Engine = Engine.unknown,
    name: str | None = None,
) -> None:
    chain = [resolve("op0", op0, operators.TENSOR_SCALAR)]
    if op1 is not None:
        chain.append(resolve("op1", op1, operators.TENSOR_SCALAR))
    elif operand1 is not None:
        raise Violation("operand1 needs op1")
    if chain[0].bitwise != chain[-1].bitwise:
        raise Violation("op0 and op1 must both be arithmetic or both be bitwise")
    names = [operator.name for operator in chain]
    if engine is Engine.unknown and "rsqrt" in names:
        engine = Engine.gpsimd
    regions = reachable(engine, Engine.vector, Engine.scalar, Engine.gpsimd)
    if (engine is Engine.scalar and names not in _ON_SCALAR_ENGINE) or (
        names != ["rsqrt"] if engine is Engine.gpsimd else "rsqrt" in names
    ):
        raise Violation(f"{engine} cannot compute {' then '.join(names)}")
    dst = tile("dst", dst, regions)
    data = tile("data", data, regions, dst)
    values = _read(chain[0], dst, data)
    stages = zip(chain, ("operand0", "operand1"), (operand0, operand1), (reverse0, reverse1))
    for operator, role, operand, reverse in stages:
        if operator.arity == 1:
            if operand not in (None, 0):
                raise Violation(f"{operator} is unary, so {role} must be None or 0")
            values = operator.apply(values)
        elif operator.bitwise:
            values = _apply(operator, values, _bit_operand(role, operator, operand, data), reverse)
        else:
            values = _apply(operator, values, scalar(role, operand, data), reverse)
    _write(chain[0], dst, values)


@instruction
def scalar_tensor_tensor(
    dst: Tensor,
    data: Tensor,
    op0: object,
    operand0: Scalar,
    op1: object,
    operand1: Tensor,
    reverse0: bool = False,
    reverse1: bool = False,
    reduce_cmd: ReduceCmd = ReduceCmd.reset_reduce,
    reduce_op: object = None,
    reduce_res: Tensor | None = None,
    name: str | None = None,
) -> None:
    first = resolve("op0", op0, operators.ARITHMETIC)
    second = resolve("op1", op1, operators.ARITHMETIC)
    dst = tile("dst", dst)
    data, operand1 = tile("data", data, like=dst), tile("operand1", operand1, like=dst)
    check_one_in_psum(data=data, operand1=operand1)
    values = _apply(first, floats(data), scalar("operand0", operand0, data), reverse0)
    values = _apply(second, values, floats(operand1), reverse1)
    store(dst, values)
    if reduce_op is not None or reduce_res is not None:
        allowed = operators.FUSED_REDUCTIONS
        fuse_reduction(Engine.vector, data, values, reduce_op, allowed, reduce_cmd, reduce_res)


@instruction
def tensor_scalar_reduce(
    dst: Tensor,
    data: Tensor,
    op0: object,
    operand0: Scalar,
    reduce_op: object,
    reduce_res: Tensor | None = None,
    reverse0: bool = False,
    reduce_cmd: ReduceCmd = ReduceCmd.reset_reduce,
    reduce_init: Scalar | None = None,
    reduce_res_negate: bool = False,
    name: str | None = None,
) -> None:
    if reduce_init is not None or reduce_res_negate:
        raise Violation("reduce_init and reduce_res_negate are not simulated")
    operator = resolve("op0", op0, operators.ARITHMETIC)
    dst = tile("dst", dst)
    data = tile("data", data, like=dst)
    values = _apply(operator, floats(data), scalar("operand0", operand0, data), reverse0)
    store(dst, values)
    allowed = operators.FUSED_REDUCTIONS
    fuse_reduction(Engine.vector, data, values, reduce_op, allowed, reduce_cmd, reduce_res)


@instruction
def activation(
    dst: Tensor,
    op: object,
    data: Tensor,
    bias: Scalar | None = None,
    scale: Scalar = 1.0,
    reduce_op: object = None,
    reduce_res: Tensor | None = None,
    reduce_cmd: ReduceCmd = ReduceCmd.idle,
    engine: Engine = Engine.scalar,
    name: str | None = None,
) -> None:
    function = resolve("op", op, operators.ACTIVATIONS)
    choose("engine", engine, Engine.scalar, Engine.unknown)
    dst = tile("dst", dst)
    data = tile("data", data, like=dst)
    values = floats(data)
    if scale != 1.0:
        values = values * scalar("scale", scale, data)
    if bias is not None:
        tf32 = isinstance(bias, Tensor) and bias.dtype is dtypes.tfloat32
        values = values + scalar("bias", bias, data, any_dtype=not tf32)
    values = function.apply(values)
    store(dst, values)
    fuse_reduction(Engine.scalar, data, values, reduce_op, operators.SUM, reduce_cmd, reduce_res)


def activation_reduce(
    dst: Tensor,
    op: object,
    data: Tensor,
    reduce_op: object,
    reduce_res: Tensor,
    bias: Scalar | None = None,
    scale: Scalar = 1.0,
    name: str | None = None,
) -> None:
    activation(dst, op, data, bias, scale, reduce_op, reduce_res, ReduceCmd.reset_reduce)


@instruction
def reciprocal(dst: Tensor, data: Tensor, name: str | None = None) -> None:
    dst = tile("dst", dst)
    store(dst, 1 / floats(tile("data", data, like=dst)))


@instruction
def tensor_reduce(
    dst: Tensor,
    op: object,
    data: Tensor,
    axis: int | Sequence[int],
    negate: bool = False,
    keepdims: bool = False,
    name: str | None = None,
    *,
    engine: Engine = Engine.unknown,
) -> None:
    operator = resolve("op", op, operators.REDUCTIONS)
    regions = reachable(engine, Engine.vector)
    dst, data = tile("dst", dst, regions), tile("data", data, regions)
    kept = kept_shape(data, axis)
    check_extent("dst", dst, (kept[0], math.prod(kept[1:])))
    if negate and operator.bitwise:
        raise Violation(f"the result of {operator} cannot be negated")
    values = operator.apply.reduce(_read(operator, dst, data).reshape(*kept, -1), axis=-1)
    _write(operator, dst, -dtypes.widen(values) if negate else values)


def kept_shape(data: Tensor, axis: int | Sequence[int]) -> tuple[int, ...]:
    """The dimensions that a reduction along `axis` leaves."""
    listed = axis if isinstance(axis, Sequence) else [axis]
    axes = sorted(a + data.ndim if a < 0 else a for a in listed)
    if not axes or axes[0] < 1 or axes != list(range(axes[0], data.ndim)):
        raise Violation(f"axis must name the last free axes of {data.shape}, not {axis}")
    return data.shape[: axes[0]]


@instruction
def tensor_partition_reduce(dst: Tensor, op: object, data: Tensor, name: str | None = None) -> None:
    operator = resolve("op", op, operators.PARTITION_REDUCTIONS)
    dst, data = tile("dst", dst, SBUF), tile("data", data, SBUF)
    check_extent("dst", dst, (1, data.extent[1]))
    _write(operator, dst, operator.apply.reduce(_read(operator, dst, data), axis=0))


@instruction
def tensor_tensor_scan(
    dst: Tensor,
    data0: Tensor,
    data1: Tensor,
    initial: Scalar,
    op0: object,
    op1: object,
    reverse0: bool = False,
    reverse1: bool = False,
    name: str | None = None,
) -> None:
    first = resolve("op0", op0, operators.ARITHMETIC)
    second = resolve("op1", op1, operators.ARITHMETIC)
    dst = tile("dst", dst)
    data0, data1 = tile("data0", data0, like=dst), tile("data1", data1, like=dst)
    check_one_in_psum(data0=data0, data1=data1)
    state = scalar("initial", initial, dst, any_dtype=True).ravel()
    states = []
    for left, right in zip(floats(data0).T, floats(data1).T):
        state = _apply(second, _apply(first, left, state, reverse0), right, reverse1)
        states.append(state)
    store(dst, np.stack(states, axis=1))
