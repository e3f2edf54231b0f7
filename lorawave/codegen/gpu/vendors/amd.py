"""AMD's instructions, as ops of MLIR's `amdgpu` dialect and LLVM's intrinsics."""

from __future__ import annotations

import torch

from lorawave.codegen.abi import NEAR_BYTES
from lorawave.codegen.gpu.vendors.base import GLOBAL, SHARED, Vendor
from lorawave.codegen.instructions import MatrixInstruction
from lorawave.codegen.mlir.ir import Value
from lorawave.dsl.types import DTYPE_NAMES

_DESCRIPTOR = "!llvm.ptr<8>"
_VMCNT_0 = 0x0F70  # On CDNA: waits for all global accesses, and for nothing else.


class Amd(Vendor):
    scope = "agent"

    def exp2(self, x: Value) -> Value:
        return self.ir.intrinsic("amdgcn.exp2.f32", x)

    def sqrt(self, x: Value) -> Value:
        return self.ir.intrinsic("sqrt.f32", x)

    def log2(self, x: Value) -> Value:
        return self.ir.intrinsic("log2.f32", x)

    def log(self, x: Value) -> Value:
        return self.ir.intrinsic("log.f32", x)

    def rsqrt(self, x: Value) -> Value:
        return self.ir.op("arith.divf", 1.0, self.sqrt(x))

    def extreme(self, which: str, a: Value, b: Value) -> Value:
        return self.ir.intrinsic(f"{which}imum.f32", a, b)

    def _call(self, name: str, *operands: Value | int, kind: str = "") -> Value:
        ir, values = self.ir, [self.ir.value(x, "i32") for x in operands]
        names, kinds = ", ".join(x.name for x in values), ", ".join(x.type for x in values)
        text = f'llvm.call_intrinsic "llvm.amdgcn.{name}"({names}) : ({kinds}) -> {kind or "()"}'
        if not kind:
            ir.statement(text)
            return Value("", "")
        return ir.pure(text, kind) if kind == _DESCRIPTOR else ir.effect(text, kind)

    def _place(self, start: Value, at: Value, offset: int, guard: Value | None) -> list[Value]:
        """A descriptor and an offset. Where the guard is false, that lies beyond the buffer."""
        ir, at = self.ir, self.ir.add(at, offset)
        sizes = ir.constant(0, "i16"), ir.constant(NEAR_BYTES, "i64"), self.target.buffer_flags
        buffer = self._call("make.buffer.rsrc", ir.pointer(start, GLOBAL), *sizes, kind=_DESCRIPTOR)
        return [buffer, ir.select(guard, at, NEAR_BYTES) if guard else at]

    def load_buffer(
        self, start: Value, at: Value, offset: int, kind: str, count: int, guard: Value | None
    ) -> list[Value]:
        """As `load`, at an i32 from a `start` that all threads share. It needs no branch."""
        whole, place = f"vector<{count}x{kind}>", self._place(start, at, offset, guard)
        found = self._call("raw.ptr.buffer.load", *place, 0, 0, kind=whole if count > 1 else kind)
        return [self.ir.extract(found, n) for n in range(count)] if count > 1 else [found]

    def copy_buffer(
        self, to: Value, start: Value, at: Value, offset: int, guard: Value | None
    ) -> None:
        """Starts to copy 16 bytes for each lane. A wave's land side by side, from `to` on."""
        buffer, at = self._place(start, at, offset, guard)
        target = self.ir.pointer(to, SHARED)
        self._call("raw.ptr.buffer.load.async.lds", buffer, target, 16, at, 0, 0, 0)

    def wait_copies(self, pending: int) -> None:
        self._call("s.waitcnt", _VMCNT_0)

    def multiply(
        self,
        unit: MatrixInstruction,
        dtype: torch.dtype,
        a: list[Value],
        b: list[Value],
        acc: list[Value],
    ) -> list[Value]:
        """Used transposed: see `codegen.instructions`."""
        ir, words, total = self.ir, len(a) // unit.parts, self.ir.vector(acc)
        kind = f"vector<{2 * words}x{DTYPE_NAMES[dtype]}>"
        name = f"{unit.name} {unit.columns}x{unit.rows}x{unit.depth // unit.parts}"
        for n in range(0, len(a), words):
            first, second = (ir.bitcast(ir.vector(x[n : n + words]), kind) for x in (b, a))
            text = f"{name} {first} * {second} + {total} : {kind}, {kind}, {total.type}"
            total = ir.effect(text, total.type)
        return [ir.extract(total, n) for n in range(len(acc))]
