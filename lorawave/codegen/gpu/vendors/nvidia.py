"""NVIDIA's instructions, as inline PTX. IREE's own lowering of these ops is slow or inexact."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Sequence

import torch

from lorawave.codegen.gpu.vendors.base import GLOBAL, Vendor, size_of
from lorawave.codegen.instructions import MatrixInstruction
from lorawave.codegen.mlir.ir import Ir, Value
from lorawave.dsl.types import DTYPE_NAMES, FLOAT8, f8e5m2, f16, f32

_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "f32": "f"}

TYPE_NAMES = {dtype: name.removeprefix("f8") for dtype, name in DTYPE_NAMES.items()}

Operand = Value | Sequence[Value] | int


def ptx(
    ir: Ir,
    text: str,
    *operands: Operand,
    results: Sequence[str | Value] = (),
    pure: bool = False,
) -> list[Value]:
    """Inline PTX. In `text`, `%n` is the nth operand and `%out` the results; lists get braces.

    A result is a type, or a value that the instruction updates in place.
    """
    inputs = [x for x in results if isinstance(x, Value)]
    tied, shapes = len(inputs), list[int | str]()
    for operand in operands:
        values = [operand] if isinstance(operand, Value) else operand
        shapes.append(str(values) if isinstance(values, int) else len(values))
        inputs += () if isinstance(values, int) else values
    kinds = tuple([x.type if isinstance(x, Value) else x for x in results])
    names, types = zip(*inputs) if inputs else ((), ())
    head, tail, kind = _call(text, tuple(shapes), types, kinds, tied, pure)
    call = f"{head} {', '.join(names)} : {tail}"
    if not kinds:
        ir.statement(call)
        return []
    whole = ir.pure(call, kind) if pure else ir.effect(call, kind)
    if len(kinds) == 1:
        return [whole]
    return [
        ir.effect(f"llvm.extractvalue {whole.name}[{n}] : {kind}", x) for n, x in enumerate(kinds)
    ]


@functools.lru_cache(maxsize=1024)
def _call(
    text: str,
    shapes: tuple[int | str, ...],
    types: tuple[str, ...],
    kinds: tuple[str, ...],
    tied: int,
    pure: bool,
) -> tuple[str, str, str]:
    """The text before and after the inputs, and the result's type.

    An operand's shape is the number of its registers, or an immediate's text.
    """
    registers = (f"${n}" for n in itertools.count())

    def listed(count: int) -> str:
        names = ",".join(itertools.islice(registers, count))
        return names if count == 1 else f"{{{names}}}"

    names, _ = {"out": listed(len(kinds))}, listed(tied)
    names |= {str(n): x if isinstance(x, str) else listed(x) for n, x in enumerate(shapes)}
    text = re.sub(r"%(out|\d+)", lambda match: names[match[1]], text)
    rules = [f"={_CONSTRAINTS[kind]}" for kind in kinds] + [str(n) for n in range(tied)]
    rules += [_CONSTRAINTS[kind] for kind in types[tied:]] + ["~{memory}"] * (not pure)
    kind = kinds[0] if len(kinds) == 1 else f"!llvm.struct<({', '.join(kinds)})>" if kinds else "()"
    fixed = not pure or ".sync" in text  # What a whole warp does together must not be moved.
    head = f'llvm.inline_asm {"has_side_effects " * fixed}"{text}", "{",".join(rules)}"'
    return head, f"({', '.join(types)}) -> {kind}", kind


def uniform(ir: Ir, value: Value) -> Value:
    """Shows ptxas that a warp agrees on `value`, so that it may use the warp's scalar registers."""
    return ptx(ir, "shfl.sync.idx.b32 %out, %0, 0, 31, -1;", value, results=["i32"])[0]


def _shape(kind: str, count: int) -> str:
    return f"{f'.v{count}' if count > 1 else ''}.b{8 * size_of(kind)}"


# tanh(x) / x as a polynomial in x^2, highest power first, for |x| below the range.
_TANH = -0.00588313723, 0.020785071, -0.0537803769, 0.133318797, -0.333332956, 1.0
_TANH_RANGE = 0.6
_AMPERE = 80  # The first generation that rounds pairs and bfloat16, and whose `max` keeps NaN.
_BLACKWELL = 100
_E5M2_OVERFLOW = 61440.0  # Halfway from the largest f8e5m2 to the next power of two.


class Nvidia(Vendor):
    """If `consumers` is set, only that many threads compute, and barriers leave the others out."""

    consumers = 0

    def _function(self, instruction: str, *operands: Value, kind: str = "f32") -> Value:
        text = f"{instruction} %out, {'%0, %1' if operands[1:] else '%0'};"
        return ptx(self.ir, text, *operands, results=[kind], pure=True)[0]

    def exp2(self, x: Value) -> Value:
        return self._function("ex2.approx.ftz.f32", x)

    def sqrt(self, x: Value) -> Value:
        return self._function("sqrt.rn.f32", x)

    def rsqrt(self, x: Value) -> Value:
        return self._function("rsqrt.approx.f32", x)

    def reciprocal(self, x: Value) -> Value:
        return self._function("rcp.approx.ftz.f32", x)

    def roundeven(self, x: Value) -> Value:
        return self._function("cvt.rni.f32.f32", x)

    def div(self, a: Value, b: Value) -> Value:
        return (
            self.ir.op("arith.divf", a, b) if self.exact else self._function("div.full.f32", a, b)
        )

    def tanh(self, x: Value) -> Value:
        """MLIR's form divides exactly, which costs each element a branch."""
        ir = self.ir
        size, square = ir.op("math.absf", x), ir.op("arith.mulf", x, x)
        series = ir.constant(_TANH[0], "f32")
        for coefficient in _TANH[1:]:
            series = ir.op("math.fma", series, square, coefficient)
        grown = ir.op("arith.addf", self.exp2(ir.op("arith.mulf", size, 2 / math.log(2))), 1.0)
        far = ir.op("math.fma", self._function("rcp.approx.ftz.f32", grown), -2.0, 1.0)
        near = ir.compare("olt", size, _TANH_RANGE)
        return ir.select(near, ir.op("arith.mulf", x, series), ir.op("math.copysign", far, x))

    def extreme(self, which: str, a: Value, b: Value) -> Value:
        if self.target.generation < _AMPERE:
            return super().extreme(which, a, b)
        return self._function(f"{which}.NaN.f32", a, b)

    def _converts(self, dtype: torch.dtype) -> bool:
        return self.target.converts_float8 if dtype in FLOAT8 else self.target.generation >= _AMPERE

    def round(self, value: Value, to: torch.dtype) -> Value:
        if not self._converts(to):
            return super().round(value, to)
        if to not in FLOAT8:
            return self._function(f"cvt.rn.{TYPE_NAMES[to]}.f32", value, kind="i16")
        return self.ir.resize(self.round_pair(value, self.ir.constant(0, "f32"), to), "i8")

    def round_pair(self, low: Value, high: Value, to: torch.dtype) -> Value:
        if not self._converts(to):
            return super().round_pair(low, high, to)
        if to not in FLOAT8:
            return self._function(f"cvt.rn.{TYPE_NAMES[to]}x2.f32", high, low, kind="i32")
        ir, opcode = self.ir, f"cvt.rn.satfinite.{TYPE_NAMES[to]}x2.f32"
        pair = ir.resize(self._function(opcode, high, low, kind="i16"), "i32", signed=False)
        for x, shift in ((low, 0), (high, 8)):  # It drops a NaN's sign, and gives no infinity.
            top = ir.op("arith.shrui", self.bitcast(x), 24 - shift)
            pair = ir.op("arith.ori", pair, ir.op("arith.andi", top, 0x80 << shift))
            if to == f8e5m2:
                over = ir.compare("oge", ir.op("math.absf", x), _E5M2_OVERFLOW)
                pair = ir.select(over, ir.add(pair, 1 << shift), pair)
        return ir.resize(pair, "i16")

    def widen(self, bits: Value, source: torch.dtype) -> Value:
        """LLVM would fuse it into instructions that Hopper lacks, where this code is checked."""
        if source == f16 and self.target.generation >= _BLACKWELL:
            return self._function("cvt.f32.f16", bits)
        return super().widen(bits, source)

    def widen_pair(self, pair: Value, source: torch.dtype) -> Value:
        if not self._converts(source):
            return super().widen_pair(pair, source)
        return self._function(f"cvt.rn.f16x2.{TYPE_NAMES[source]}x2", pair, kind="i32")

    def join(self, low: Value, high: Value) -> Value:
        """ptxas then reads a parameter where it is needed, and keeps it in no register."""
        return ptx(self.ir, "mov.b64 %out, %0;", [low, high], results=["i64"], pure=True)[0]

    def opaque(self, value: Value) -> Value:
        return (
            ptx(self.ir, "shfl.sync.bfly.b32 %out, %0, 0, 31, -1;", value, results=["i32"])[0]
            if self.forgets
            else value
        )

    def load(
        self,
        address: Value,
        offset: int,
        kind: str,
        count: int,
        guard: Value | None,
        space: int = GLOBAL,
    ) -> list[Value]:
        if guard is None:
            return super().load(address, offset, kind, count, guard, space)
        zeros = [self.ir.constant(0, "i16" if kind == "i8" else kind)] * count
        opcode = f"ld.{'global' if space == GLOBAL else 'shared'}{_shape(kind, count)}"
        found = ptx(self.ir, f"@%0 {opcode} %out, [%1+%2];", guard, address, offset, results=zeros)
        return [self.ir.resize(found[0], kind)] if kind == "i8" else found

    def store(
        self, values: Sequence[Value], address: Value, offset: int, guard: Value | None
    ) -> None:
        if guard is None:
            return super().store(values, address, offset, guard)
        wide = [self.ir.resize(x, "i16") if x.type == "i8" else x for x in values]
        ptx(
            self.ir,
            f"@%0 st.global{_shape(values[0].type, len(values))} [%1+%2], %3;",
            guard,
            address,
            offset,
            wide,
        )

    def atomic_add(self, value: Value, address: Value, offset: int, guard: Value | None) -> None:
        text = f"red.global.add.{value.type.replace('i', 'u')} [%0+%1], %2;"
        ptx(
            self.ir,
            f"@%3 {text}" if guard else text,
            address,
            offset,
            value,
            *filter(None, [guard]),
        )

    def exchange(self, value: Value, lanes: int, wave: int) -> Value:
        return ptx(
            self.ir, "shfl.sync.bfly.b32 %out, %0, %1, 31, -1;", value, lanes, results=[value.type]
        )[0]

    def fetch(self, value: Value, lane: Value, wave: int) -> Value:
        text = "shfl.sync.idx.b32 %out, %0, %1, 31, -1;"
        return ptx(self.ir, text, value, lane, results=[value.type])[0]

    def barrier(self, memory_too: bool) -> None:
        if self.consumers:
            ptx(self.ir, "bar.sync 1, %0;", self.consumers)
        else:
            super().barrier(memory_too)

    def wait_copies(self, pending: int) -> None:
        ptx(self.ir, "cp.async.wait_group %0;", pending)

    def multiply(
        self,
        unit: MatrixInstruction,
        dtype: torch.dtype,
        a: list[Value],
        b: list[Value],
        acc: list[Value],
    ) -> list[Value]:
        name, shape = TYPE_NAMES[dtype], f"m{unit.rows}n{unit.columns}k{unit.depth}"
        if dtype == f32:  # The instruction itself would truncate them.
            name, rounded = (
                "tf32",
                functools.partial(self._function, "cvt.rna.tf32.f32", kind="i32"),
            )
            a, b = list(map(rounded, a)), list(map(rounded, b))
        text = f"{unit.name}.aligned.{shape}.row.col.f32.{name}.{name}.f32 %out, %0, %1, %out;"
        text = text if b[1:] else text.replace("%1", "{%1}")  # Even one register is a list.
        return ptx(self.ir, text, a, b, results=acc)
