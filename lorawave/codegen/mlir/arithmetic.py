"""Elementwise ops in MLIR, on scalars or vectors, with the meaning that `dsl.ops` gives them.

A back end subclasses `Arithmetic` and overrides the ops for which its target has an instruction.
"""

from __future__ import annotations

import torch

from lorawave.codegen.mlir.ir import Ir, Value, element_type, register_type, retyped
from lorawave.dsl import ops
from lorawave.dsl.types import FLOAT8, f8e4m3, f16, f32, i1, u8


def _is_float(value: Value) -> bool:
    return element_type(value.type) == "f32"


def _is_narrow(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype != f32


class Arithmetic:
    """A method named after an op replaces its spelling. `exact` forbids approximate division."""

    def __init__(self, ir: Ir, exact: bool) -> None:
        self.ir, self.exact = ir, exact

    def constant(self, number: float, dtype: torch.dtype, like: str = "") -> Value:
        """A scalar, or a vector with the shape of the type `like`."""
        if _is_narrow(dtype):
            bits = torch.int8 if dtype in FLOAT8 else torch.int16
            number = torch.tensor(number, dtype=dtype).view(bits).item()
        return self.ir.constant(number, retyped(like, register_type(dtype)))

    def apply(self, op: ops.Op, *operands: Value) -> Value:
        """Any elementwise op but `cast`. The operands are all scalars, or vectors of one length."""
        column = int(not _is_float(operands[0]))
        if (method := getattr(self, op.name, None)) is not None:
            return method(*operands)
        assert isinstance(op, ops.Elementwise)
        return (self.ir.compare if op.gives == i1 else self.ir.op)(op.mlir[column], *operands)

    def bitcast(self, value: Value) -> Value:
        """A narrow float is carried as its bits already."""
        other = {"f32": "i32", "i32": "f32"}.get(element_type(value.type))
        return self.ir.convert("arith.bitcast", value, other) if other else value

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.ir.select(condition, a, b)

    def neg(self, a: Value) -> Value:
        return self.ir.op("arith.negf", a) if _is_float(a) else self.ir.sub(0, a)

    def maximum(self, a: Value, b: Value) -> Value:
        return self.extreme("max", a, b) if _is_float(a) else self.ir.op("arith.maxsi", a, b)

    def minimum(self, a: Value, b: Value) -> Value:
        return self.extreme("min", a, b) if _is_float(a) else self.ir.op("arith.minsi", a, b)

    def extreme(self, which: str, a: Value, b: Value) -> Value:
        """The float maximum or minimum. IREE lowers `arith.maximumf` without its rule for NaN."""
        ir = self.ir
        best = ir.select(ir.compare("ogt" if which == "max" else "olt", a, b), a, b)
        return ir.select(ir.compare("uno", a, a), a, best)

    def floordiv(self, a: Value, b: Value) -> Value:
        return self._divmod(a, b)[0]

    def mod(self, a: Value, b: Value) -> Value:
        return self._divmod(a, b)[1]

    def _divmod(self, a: Value, b: Value) -> tuple[Value, Value]:
        """Finds a truncated quotient and its remainder, then rounds towards minus infinity."""
        ir, floats = self.ir, _is_float(a)
        if floats:
            ratio = ir.op("arith.divf", a, b)
            quotient = ir.op(
                "math.copysign", self.apply(ops.floor, ir.op("math.absf", ratio)), ratio
            )
            rest = ir.select(
                ir.compare("oeq", quotient, 0), a, ir.op("math.fma", self.neg(quotient), b, a)
            )
        else:
            traps = ir.compare("ule", ir.add(b, 1), 1)  # 0, and -1 under the lowest integer
            safe = ir.select(traps, 1, b)
            quotient = ir.select(traps, ir.mul(a, b), ir.op("arith.divsi", a, safe))
            rest = ir.op("arith.remsi", a, safe)
        zero, one = ir.constant(0, a.type), ir.constant(1, a.type)
        differ = ir.op("arith.xori", self.apply(ops.lt, rest, zero), self.apply(ops.lt, b, zero))
        over = ir.op("arith.andi", differ, self.apply(ops.ne, rest, zero))
        lower = ir.select(over, self.apply(ops.sub, quotient, one), quotient)
        return lower, ir.select(over, self.apply(ops.add, rest, b), rest)

    def shl(self, a: Value, count: Value) -> Value:
        bits = int(element_type(a.type)[1:])
        return self.ir.select(
            self.ir.compare("ult", count, bits), self.ir.op("arith.shli", a, count), 0
        )

    def shr(self, a: Value, count: Value) -> Value:
        bits = int(element_type(a.type)[1:])
        return self.ir.op("arith.shrsi", a, self.ir.op("arith.minui", count, bits - 1))

    def cast(self, value: Value, source: torch.dtype, to: torch.dtype) -> Value:
        ir, kind = self.ir, register_type(to)
        if _is_narrow(source):
            return self.widen(value, source)
        if _is_narrow(to):
            return self.round(value, to)
        if to == i1:
            return self.apply(ops.ne, value, ir.constant(0, value.type))
        if to == f32:
            return ir.convert("arith.uitofp" if source == i1 else "arith.sitofp", value, kind)
        if source != f32:
            return ir.resize(value, kind, signed=source not in (i1, u8))
        limits = torch.iinfo(to)
        inside = ir.compare("olt", ir.op("math.absf", value), -float(limits.min))
        whole = ir.convert("arith.fptosi", ir.select(inside, value, 0.0), kind)
        edge = ir.select(
            ir.compare("ogt", value, 0.0), limits.max, ir.constant(limits.min, whole.type)
        )
        return ir.select(ir.op("arith.ori", inside, ir.compare("uno", value, value)), whole, edge)

    def widen(self, bits: Value, source: torch.dtype) -> Value:
        """The f32 that the bits of a narrow float stand for."""
        ir = self.ir
        if source in FLOAT8:
            half, scale = self.as_f16(ir.op("arith.shli", ir.resize(bits, "i16"), 8), source)
            value = self.widen(half, f16)
            return value if scale == 1 else ir.op("arith.mulf", value, scale)
        if source == f16:
            return ir.convert("arith.extf", ir.convert("arith.bitcast", bits, "f16"), "f32")
        return ir.convert(
            "arith.bitcast", ir.op("arith.shli", ir.resize(bits, "i32", signed=False), 16), "f32"
        )

    def as_f16(self, bits: Value, source: torch.dtype) -> tuple[Value, float]:
        """For a float8 in the high byte of every 16 bits: f16s, and the factor that they lack."""
        if source != f8e4m3:
            return bits, 1.0
        ir, each = self.ir, 0x10001 if element_type(bits.type) == "i32" else 1
        size = ir.op("arith.andi", ir.op("arith.shrui", bits, 1), 0x3F80 * each)
        nan = ir.op("arith.andi", ir.add(size, 0x80 * each), 0x4000 * each)  # All ones carry.
        sign = ir.op("arith.andi", bits, 0x8000 * each)
        return ir.op("arith.ori", ir.op("arith.ori", size, nan), sign), 256.0

    def round_to_float8(self, value: Value, to: torch.dtype) -> Value:
        """What is too large gives the largest f8e4m3, or the infinite f8e5m2."""
        ir, (dropped, bias, top) = self.ir, (20, 7, 448.0) if to == f8e4m3 else (21, 15, 65536.0)
        size = ir.op("math.absf", value)
        size = ir.select(ir.compare("olt", size, top), size, top)
        bits = self.bitcast(size)
        odd = ir.op("arith.andi", ir.op("arith.shrui", bits, dropped), 1)
        nudged = ir.add(ir.add(bits, (bias - 127 << 23) + (1 << dropped - 1) - 1), odd)
        # The last bit of this sum is worth the smallest denormal number.
        denormal = self.bitcast(ir.op("arith.addf", size, 2.0 ** (dropped + 1 - bias)))
        small = ir.compare("olt", size, 2.0 ** (1 - bias))
        found = ir.select(small, denormal, ir.op("arith.shrui", nudged, dropped))
        found = ir.select(ir.compare("uno", value, value), 0x7F, found)
        sign = ir.op("arith.andi", ir.op("arith.shrui", self.bitcast(value), 24), 0x80)
        return ir.resize(ir.op("arith.ori", found, sign), "i8")

    def round(self, value: Value, to: torch.dtype) -> Value:
        """The bits of the nearest narrow float, ties to even."""
        ir = self.ir
        if to in FLOAT8:
            return self.round_to_float8(value, to)
        if to == f16:
            return ir.convert("arith.bitcast", ir.convert("arith.truncf", value, "f16"), "i16")
        bits = ir.convert("arith.bitcast", value, "i32")
        odd = ir.op("arith.andi", ir.op("arith.shrui", bits, 16), 1)
        rounded = ir.op("arith.shrui", ir.add(ir.add(bits, 0x7FFF), odd), 16)
        return ir.resize(ir.select(ir.compare("uno", value, value), 0x7FC0, rounded), "i16")
