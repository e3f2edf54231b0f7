"""Instructions that work within one thread's registers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from lorawave.emulators.lanes.ptx.syntax import Statement
from lorawave.emulators.lanes.ptx.table import FLOAT, TYPE, TYPES, WORD, Form, Slot, instruction
from lorawave.emulators.lanes.values import (
    F16,
    F32,
    F64,
    FLOAT8,
    I1,
    I16,
    I32,
    U8,
    U16,
    U32,
    Lanes,
    flush,
    fma,
    rsqrt,
    unsigned,
)

_UNARY: dict[str, Callable[[Lanes], Lanes]] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "rsqrt": rsqrt,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
}
_BINARY: dict[str, Callable[[Lanes, Lanes], Lanes]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": np.fmax,
    "min": np.fmin,
}
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _float_form(function: Callable[..., Lanes], inputs: int, ftz: str | None) -> Form:
    def flushing(*operands: Lanes) -> Lanes:
        return flush(function(*map(flush, operands)))

    return Form(flushing if ftz else function, [FLOAT] * inputs, FLOAT, pure=True)


@instruction(rf"({'|'.join(_UNARY)})\.(?:approx|rn)(\.ftz)?\.f32")
def _unary(statement: Statement, name: str, ftz: str | None) -> Form:
    """An approximation gives the correctly rounded result here."""
    function = _UNARY[name]
    return _float_form(lambda x: function(x.astype(F64)).astype(F32), 1, ftz)


@instruction(rf"({'|'.join(_BINARY)})(?:\.full|\.approx|\.rn)?(\.ftz)?\.f32")
def _binary(statement: Statement, name: str, ftz: str | None) -> Form:
    return _float_form(_BINARY[name], 2, ftz)


@instruction(r"(max|min)(\.ftz)?\.NaN\.f32", since=80)
def _extreme_or_nan(statement: Statement, name: str, ftz: str | None) -> Form:
    return _float_form(np.maximum if name == "max" else np.minimum, 2, ftz)


@instruction(r"selp\.f32")
def _select(statement: Statement) -> Form:
    return Form(lambda a, b, test: np.where(test, a, b), [FLOAT, FLOAT, Slot(I1)], FLOAT, pure=True)


@instruction(r"fma\.rn(\.ftz)?\.f32")
def _fma(statement: Statement, ftz: str | None) -> Form:
    return _float_form(fma, 3, ftz)


@instruction(rf"cvt\.({'|'.join(_ROUNDINGS)})(\.ftz)?\.f32\.f32")
def _round(statement: Statement, mode: str, ftz: str | None) -> Form:
    return _float_form(_ROUNDINGS[mode], 1, ftz)


@instruction(r"cvt\.rn\.(bf16)\.(f32)", since=80)
@instruction(r"cvt\.rn\.(f16)\.(f32)")
@instruction(r"cvt\.(f32)\.(bf16|f16)")
def _convert(statement: Statement, to: str, source: str) -> Form:
    dtype = TYPES[to]
    return Form(lambda x: x.astype(dtype), [Slot(TYPES[source])], Slot(dtype), pure=True)


@instruction(r"cvt\.rn\.(bf16|f16)x2\.f32", since=80)
def _convert_pair(statement: Statement, to: str) -> Form:
    dtype = TYPES[to]

    def run(high: Lanes, low: Lanes) -> Lanes:
        upper, lower = high.astype(dtype).view(U16), low.astype(dtype).view(U16)
        return (upper.astype(U32) << 16 | lower).view(I32)

    return Form(run, [FLOAT, FLOAT], WORD, pure=True)


@instruction(r"cvt\.rna\.tf32\.f32", since=80)
def _to_tf32(statement: Statement) -> Form:
    """Ties go away from zero."""

    def run(x: Lanes) -> Lanes:
        return np.where(np.isnan(x), 0x7FFFE000, x.view(I32) + 0x1000 & -1 << 13).astype(I32)[()]

    return Form(run, [FLOAT], WORD, pure=True)


@instruction(r"cvt\.rn\.satfinite\.(e4m3|e5m2)x2\.f32", since=90)
def _to_float8(statement: Statement, to: str) -> Form:
    """An infinity saturates too, and every NaN gives the canonical one."""
    dtype, limit = FLOAT8[to], np.float32(ml_dtypes.finfo(FLOAT8[to]).max)

    def byte(x: Lanes) -> Lanes:
        bits = np.asarray(np.clip(x, -limit, limit)).astype(dtype).view(U8)
        return np.where(np.isnan(x), 0x7F, bits).astype(U16)[()]

    return Form(
        lambda high, low: (byte(high) << 8 | byte(low)).view(I16), [FLOAT] * 2, Slot(I16), pure=True
    )


@instruction(r"cvt\.rn\.f16x2\.(e4m3|e5m2)x2", since=90)
def _from_float8(statement: Statement, source: str) -> Form:
    halves = np.arange(256, dtype=U8).view(FLOAT8[source]).astype(F16).view(U16).astype(U32)
    return Form(
        lambda x: (halves[x >> 8] << 16 | halves[x & 255]).view(I32), [Slot(U16)], WORD, pure=True
    )


@instruction(rf"mov\.{TYPE}")
def _move(statement: Statement, kind: str) -> Form:
    """Copies a register, or packs or unpacks one with the low part first."""
    targets, sources = len(statement.operands[0]), len(statement.operands[-1])
    if targets == sources == 1:
        return Form(lambda x: x, [Slot(TYPES[kind])], Slot(TYPES[kind]), pure=True)
    whole, count = unsigned(TYPES[kind]), max(targets, sources)
    part = np.dtype(f"u{whole.itemsize // count}")
    shifts = range(0, 8 * whole.itemsize, 8 * part.itemsize)

    def pack(parts: Sequence[Lanes]) -> Lanes:
        return sum(x.astype(whole) << shift for x, shift in zip(parts, shifts))

    def unpack(x: Lanes) -> list[Lanes]:
        return [(x >> shift).astype(part) for shift in shifts]

    if targets == 1:
        return Form(pack, [Slot(part, count)], Slot(whole), pure=True)
    return Form(unpack, [Slot(whole)], Slot(part, count), pure=True)


@instruction(r"setp\.(eq|ne|lt|le|gt|ge)\.([bsu](?:16|32|64))")
def _compare(statement: Statement, relation: str, kind: str) -> Form:
    return Form(getattr(operator, relation), [Slot(TYPES[kind])] * 2, Slot(I1), pure=True)


@instruction(r"add\.s32")
def _add(statement: Statement) -> Form:
    return Form(np.add, [WORD, WORD], WORD, pure=True)


@instruction(r"shr\.u32")
def _shift_right(statement: Statement) -> Form:
    def run(value: Lanes, count: Lanes) -> Lanes:
        return (value.astype(U32) >> count.astype(U32)).astype(I32)

    return Form(run, [WORD, WORD], WORD, pure=True)
