"""The stand-ins that a kernel's code handles, and torch's type promotion between them."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import Any, NoReturn

import sympy
import torch
from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.errors import DTypeError, TraceError
from lorawave.dsl.expressions import translate
from lorawave.dsl.tracing import Traced, current, dtype_of
from lorawave.dsl.types import (
    DTYPE_NAMES,
    FLOAT8,
    MemoryType,
    f16,
    f32,
    i1,
    i32,
    i64,
    is_integer,
    parse_subscript,
    symbol,
)


class Memory:
    """A tensor argument. Write `Memory[M, K]`, or `Memory[M, K, bf16]` to fix the dtype."""

    def __class_getitem__(cls, items: Any) -> MemoryType:
        return MemoryType(*parse_subscript("Memory", items))

    def __init__(self, node: fx.Node) -> None:
        self._node = node

    @property
    def dtype(self) -> torch.dtype:
        return ops.dtype(self._node)

    @property
    def axes(self) -> tuple[sympy.Symbol, ...]:
        return tuple(symbol(axis) for axis in ops.axes(self._node))

    def __repr__(self) -> str:
        return f"Memory '{g.name(self._node)}'"

    def __getitem__(self, _: Any) -> NoReturn:
        raise DTypeError(
            f"{self} cannot be indexed. Use a mapping, as in lw.read(memory, {{axis: index}})."
        )

    def _as_operand(self, *_: Any) -> NoReturn:
        raise DTypeError(
            f"{self} is not a value, nor a pointer. Load it with lw.read first, at an offset as in "
            "lw.read(memory, {axis: index})."
        )

    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __neg__ = _as_operand
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _as_operand


class Register:
    """`Register[M, N, f32](0.0)` is a tile filled with one value. The dtype defaults to f32."""

    def __class_getitem__(cls, items: Any) -> Callable[[Any], Value]:
        names, dtype = parse_subscript("Register", items)

        def filled(fill: Any) -> Value:
            axes = [current().axis(symbol(name)) for name in names]
            return spread(convert(fill, dtype or f32), axes)

        return filled


def _operator(op: ops.Elementwise, swap: bool = False) -> Callable[[Value, Any], Any]:
    return lambda a, b: arithmetic(op, b, a) if swap else arithmetic(op, a, b)


class Value:
    """One tile. A weak value stands for a Python number: it adopts its partner's width."""

    __array_ufunc__ = None  # Makes a NumPy number on the left defer to the methods below.

    def __init__(self, traced: Traced, weak: bool = False) -> None:
        self._traced, self._weak = traced, weak

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(self._traced)

    __add__, __radd__ = _operator(ops.add), _operator(ops.add, swap=True)
    __sub__, __rsub__ = _operator(ops.sub), _operator(ops.sub, swap=True)
    __mul__, __rmul__ = _operator(ops.mul), _operator(ops.mul, swap=True)
    __truediv__, __rtruediv__ = _operator(ops.div), _operator(ops.div, swap=True)
    __floordiv__, __rfloordiv__ = _operator(ops.floordiv), _operator(ops.floordiv, swap=True)
    __mod__, __rmod__ = _operator(ops.mod), _operator(ops.mod, swap=True)
    __and__, __rand__ = _operator(ops.and_), _operator(ops.and_, swap=True)
    __or__, __ror__ = _operator(ops.or_), _operator(ops.or_, swap=True)
    __xor__, __rxor__ = _operator(ops.xor), _operator(ops.xor, swap=True)
    __lshift__, __rlshift__ = _operator(ops.shl), _operator(ops.shl, swap=True)
    __rshift__, __rrshift__ = _operator(ops.shr), _operator(ops.shr, swap=True)
    __lt__, __gt__ = _operator(ops.lt), _operator(ops.lt, swap=True)
    __le__, __ge__ = _operator(ops.le), _operator(ops.le, swap=True)
    __eq__, __ne__ = _operator(ops.eq), _operator(ops.ne)

    def __neg__(self) -> Value:
        return arithmetic(ops.neg, self)

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        return arithmetic(ops.abs_, self)

    def __invert__(self) -> Value:
        return arithmetic(ops.xor, self, True if self.dtype == i1 else -1)

    def __pow__(self, exponent: Any) -> Value:
        return _power(self, exponent)

    def __rpow__(self, base: Any) -> Value:
        return _power(as_value(base), self)

    def __matmul__(self, _: Any) -> NoReturn:
        raise DTypeError("A value has no axis order for @ to follow. Use lw.mma(a, b, acc).")

    def __getitem__(self, _: Any) -> NoReturn:
        raise DTypeError(
            "A value cannot be indexed. Read memory with a mapping, or pick elements by "
            "comparing lw.self_index in an lw.select. Axes broadcast by name, with no [:, None]."
        )

    def __index__(self) -> NoReturn:
        raise TraceError(
            "A traced value is not known while tracing, so Python cannot use it as a number. "
            "Use lw's functions instead of math's, and lw.iterate instead of range."
        )

    def __bool__(self) -> NoReturn:
        raise TraceError(
            "A traced value has no truth value: Python's if, and, or, not, min and max run while "
            "tracing. Use lw.select, lw.conditional, lw.minimum, lw.maximum, or & | ~."
        )

    def __repr__(self) -> str:
        return f"Value({self._traced.meta['type']})"


class Recorder(Value):
    """A stand-in outside any kernel, to which the elementwise ops report instead of tracing."""

    def record(self, name: str, *operands: Any) -> Value:
        raise NotImplementedError


def _recorder(*operands: Any) -> Recorder | None:
    for operand in operands:
        if isinstance(operand, Recorder):
            return operand
    return None


def as_value(operand: Any) -> Value:
    """Python numbers and sympy expressions become weak scalars."""
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, sympy.Basic):
        return as_value(translate(operand, _size, _apply))
    if isinstance(operand, numbers.Real):
        dtype = (
            i1
            if isinstance(operand, bool)
            else i64
            if isinstance(operand, numbers.Integral)
            else f32
        )
        if isinstance(operand, numbers.Integral) and not -(1 << 63) <= int(operand) < 1 << 64:
            raise DTypeError(f"The integer {operand} does not fit 64 bits. Write it as a float.")
        return Value(current().builder.constant(operand, dtype), weak=True)  # type: ignore[arg-type]
    if isinstance(operand, Memory):
        operand._as_operand()
    raise DTypeError(
        f"A {type(operand).__name__} is not an operand. Use a traced value, a number or a symbol; "
        "tensors come in as Memory arguments."
    )


def substitute(expression: Any, bound: dict[sympy.Symbol, Value]) -> Value:
    """The value of a sympy expression in which `bound` symbols stand for values."""
    return as_value(
        translate(sympy.sympify(expression), lambda s: bound[s] if s in bound else _size(s), _apply)
    )


def _size(name: sympy.Symbol) -> Value:
    """An axis stands for its size, and a constraint's symbolic tile size for that size."""
    tracer = current()
    for axis, tile in tracer.division.tile_sizes.items():
        if isinstance(tile, sympy.Symbol) and tile.name == name.name not in tracer.axes:
            return Value(tracer.emit(ops.tile_size, axis), weak=True)
    return Value(tracer.emit(ops.size, tracer.axis(name)), weak=True)


def _apply(op: Any, *operands: Any) -> Value:
    if op is ops.cast and isinstance(operands[0], Recorder):
        return convert(*operands)
    if op is ops.cast:
        return Value(convert(*operands)._traced, as_value(operands[0])._weak)
    return choose(*operands) if op is ops.select else arithmetic(op, *operands)


def promoted(*values: Value) -> torch.dtype:
    """torch's result type. A weak value counts only if its kind (bool, int, float) is higher."""

    def kind(dtype: torch.dtype) -> int:
        return 2 if dtype.is_floating_point else int(dtype != i1)

    strong = [value.dtype for value in values if not value._weak]
    weak = [v.dtype for v in values if all(kind(v.dtype) > kind(dtype) for dtype in strong)]
    return functools.reduce(_promote, strong + weak)


def _promote(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    """torch has no rule for float8. Every wider float holds both kinds exactly."""
    if a == b or not (a in FLOAT8 or b in FLOAT8):
        return torch.promote_types(a, b)
    floats = [x for x in (a, b) if x.is_floating_point]
    return f16 if a in FLOAT8 and b in FLOAT8 else max(floats, key=lambda x: x.itemsize)


def computed(dtype: torch.dtype) -> torch.dtype:
    """The dtype of arithmetic's result. Only a cast rounds to float8."""
    return f32 if dtype in FLOAT8 else dtype


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which arithmetic on `dtype` is done before it is rounded or wrapped back."""
    return f32 if dtype.is_floating_point else i64 if dtype == i64 else i32


def _check_dtype(to: Any) -> None:
    if not isinstance(to, torch.dtype) or to not in DTYPE_NAMES:
        raise DTypeError(f"Cannot cast to {to!r}. Use a dtype such as lw.f32, lw.bf16 or lw.i32.")


def reinterpret(operand: Any, to: torch.dtype) -> Value:
    """The graph has a `bitcast` only where one side is a float: between integers a cast wraps."""
    _check_dtype(to)
    if isinstance(operand, Recorder):
        return operand.record("bitcast", operand, to)
    value = as_value(operand)
    if value.dtype != to:
        ops.bitcast.infer(value._traced, to)
        if value.dtype.is_floating_point or to.is_floating_point:
            return Value(current().emit(ops.bitcast, value._traced, to))
    return convert(value, to)


def convert(operand: Any, to: torch.dtype) -> Value:
    """`operand` as `to`, through the single casts that the graph has."""
    _check_dtype(to)
    if isinstance(operand, Recorder):
        return operand.record("cast", operand, to)
    traced = as_value(operand)._traced
    source = dtype_of(traced)
    if source != to:
        for step in (
            source if source == i1 else widened(source),
            to if to == i1 else widened(to),
            to,
        ):
            if step != dtype_of(traced):
                traced = current().emit(ops.cast, traced, step)
    return Value(traced)


def spread(value: Value, axes: list[str]) -> Value:
    missing = tuple(sorted(set(axes) - set(value._traced.meta["type"].axes)))
    return Value(current().emit(ops.broadcast, value._traced, missing)) if missing else value


def arithmetic(op: ops.Elementwise, *operands: Any) -> Value:
    """An elementwise op as torch does it: promote, compute widely, round once."""
    if (recorder := _recorder(*operands)) is not None:
        return recorder.record(op.name, *operands)
    values = [as_value(operand) for operand in operands]
    dtype = computed(promoted(*values))
    if op.rounds and not dtype.is_floating_point:
        return values[0]
    if op.makes_floats and not dtype.is_floating_point:
        dtype = f32
    if dtype == i1 and not op.bools:
        raise DTypeError(f"{op} does not take bool. Use & | ^ ~, or lw.cast to an integer.")
    wide = i1 if dtype == i1 and i1 in op.takes else widened(dtype)
    compares = op.gives == i1
    exact = dtype.is_floating_point and not compares  # A Python float is not rounded to 16 bits.
    inputs = [convert(v if v._weak and exact else convert(v, dtype), wide) for v in values]
    result = Value(current().emit(op, *(value._traced for value in inputs)))
    result = result if compares else convert(result, dtype)
    return Value(result._traced, weak=all(value._weak for value in values))


def choose(condition: Any, a: Any, b: Any) -> Value:
    if (recorder := _recorder(condition, a, b)) is not None:
        return recorder.record("select", condition, a, b)
    condition, a, b = as_value(condition), as_value(a), as_value(b)
    if condition.dtype != i1:
        raise DTypeError(
            f"The condition is {DTYPE_NAMES[condition.dtype]}, not bool. Compare it, as in x != 0."
        )
    sides = (convert(side, promoted(a, b))._traced for side in (a, b))
    weak = condition._weak and a._weak and b._weak
    return Value(current().emit(ops.select, condition._traced, *sides), weak)


def _power(base: Value, exponent: Any) -> Value:
    if isinstance(exponent, numbers.Real) and float(exponent) in (0.5, -0.5):
        return arithmetic(ops.sqrt if float(exponent) > 0 else ops.rsqrt, base)
    dtype = computed(promoted(base, as_value(exponent)))
    wide = convert(base, widened(dtype))
    if isinstance(exponent, numbers.Real) and float(exponent).is_integer():
        count = abs(int(float(exponent)))
        result = spread(convert(1, wide.dtype), list(base._traced.meta["type"].axes))
        while count:
            result, wide, count = result * wide if count & 1 else result, wide * wide, count >> 1
        if exponent < 0:
            result, dtype = 1 / result, dtype if dtype.is_floating_point else f32
    elif is_integer(dtype):
        raise DTypeError("An integer power needs a constant exponent. Use <<, or cast to lw.f32.")
    else:
        exponent = convert(exponent, f32)
        size = arithmetic(ops.exp2, arithmetic(ops.log2, abs(wide)) * exponent)
        signed = choose(exponent % 2 == 1, -size, choose(exponent % 2 == 0, size, float("nan")))
        result = choose(exponent == 0, 1.0, choose(wide < 0, signed, size))
    return Value(convert(result, dtype)._traced, base._weak and as_value(exponent)._weak)
