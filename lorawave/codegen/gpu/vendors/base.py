"""The few instructions in which GPU vendors differ. This class gives their portable forms."""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence

import torch

from lorawave.codegen.instructions import MatrixInstruction
from lorawave.codegen.mlir.arithmetic import Arithmetic
from lorawave.codegen.mlir.ir import Ir, Value
from lorawave.codegen.targets import GpuTarget

GLOBAL, SHARED = 1, 3  # LLVM's address spaces


def size_of(kind: str) -> int:
    return int(kind[1:]) // 8


class Vendor(Arithmetic, abc.ABC):
    """Global accesses take a byte `offset` from an i64 address, and a `guard` that may be None."""

    scope = ""  # What LLVM calls the whole device.
    forgets = False  # Whether registers are so short that indices are derived again after a loop.

    def __init__(self, ir: Ir, exact: bool, target: GpuTarget) -> None:
        super().__init__(ir, exact)
        self.target = target

    def exp(self, x: Value) -> Value:
        return self.exp2(self.ir.op("arith.mulf", x, math.log2(math.e)))

    def exp2(self, x: Value) -> Value:
        return self.ir.intrinsic("exp2.f32", x)

    def roundeven(self, x: Value) -> Value:
        return self.ir.intrinsic("roundeven.f32", x)

    def opaque(self, value: Value) -> Value:
        """`value`, with its origin hidden from the optimiser if it `forgets`."""
        return value

    def join(self, low: Value, high: Value) -> Value:
        return self.ir.bitcast(self.ir.vector([low, high]), "i64")

    def pack(self, low: Value, high: Value) -> Value:
        return self.ir.bitcast(self.ir.vector([low, high]), f"i{16 * size_of(low.type)}")

    def widen_pair(self, pair: Value, source: torch.dtype) -> Value:
        """The two f16s, in an i32, that equal the two float8s in an i16."""
        ir, bits = self.ir, self.ir.resize(pair, "i32", signed=False)
        spread = ir.op("arith.ori", *(ir.op("arith.shli", bits, n) for n in (8, 16)))
        word, scale = self.as_f16(ir.op("arith.andi", spread, 0xFF00FF00), source)
        if scale == 1:
            return word
        factor = ir.pure(f"arith.constant dense<{scale}> : vector<2xf16>", "vector<2xf16>")
        return ir.bitcast(ir.op("arith.mulf", ir.bitcast(word, factor.type), factor), "i32")

    def round_pair(self, low: Value, high: Value, to: torch.dtype) -> Value:
        return self.pack(self.round(low, to), self.round(high, to))

    def read(self, address: Value, space: int, offset: int, kind: str, count: int) -> list[Value]:
        """`count` neighbours of type `kind`, in one aligned access."""
        ir, whole = self.ir, f"vector<{count}x{kind}>" if count > 1 else kind
        found = ir.load(ir.pointer(address, space, offset), whole, size_of(kind) * count)
        return [ir.extract(found, n) for n in range(count)] if count > 1 else [found]

    def write(self, values: Sequence[Value], address: Value, space: int, offset: int) -> None:
        whole = self.ir.vector(values) if len(values) > 1 else values[0]
        self.ir.store(
            whole, self.ir.pointer(address, space, offset), size_of(values[0].type) * len(values)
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
        """Gives zeros where the guard is false."""
        if guard is None:
            return self.read(address, space, offset, kind, count)
        zeros = [self.ir.constant(0, kind)] * count
        return self.ir.branch(
            guard, lambda: self.read(address, space, offset, kind, count), lambda: zeros
        )

    def store(
        self, values: Sequence[Value], address: Value, offset: int, guard: Value | None
    ) -> None:
        with self.ir.when(guard):
            self.write(values, address, GLOBAL, offset)

    def atomic_add(self, value: Value, address: Value, offset: int, guard: Value | None) -> None:
        ir, name = self.ir, "fadd" if value.type == "f32" else "add"
        with ir.when(guard):
            at = ir.pointer(address, GLOBAL, offset)
            text = f'llvm.atomicrmw {name} {at}, {value} syncscope("{self.scope}") monotonic'
            ir.effect(f"{text} : {at.type}, {value.type}", value.type)

    def exchange(self, value: Value, lanes: int, wave: int) -> Value:
        """The 32-bit `value` of the lane whose number differs in the bits `lanes`."""
        return self._shuffle("xor", value, self.ir.constant(lanes, "i32"), wave)

    def fetch(self, value: Value, lane: Value, wave: int) -> Value:
        """The 32-bit `value` of that lane."""
        return self._shuffle("idx", value, lane, wave)

    def _shuffle(self, mode: str, value: Value, lane: Value, wave: int) -> Value:
        ir, result = self.ir, self.ir.fresh(value.type)
        operands = f"{value}, {lane}, {ir.constant(wave, 'i32')}"
        ir.statement(f"{result}, {ir.fresh('i1')} = gpu.shuffle {mode} {operands} : {value.type}")
        return result

    def barrier(self, memory_too: bool) -> None:
        """Joins the threads that compute. It orders shared memory, and global memory if asked."""
        self.ir.statement(
            "gpu.barrier" + ("" if memory_too else " memfence [#gpu.address_space<workgroup>]")
        )

    @abc.abstractmethod
    def wait_copies(self, pending: int) -> None:
        """Until this thread's copies to shared memory have landed, but for the last few."""

    @abc.abstractmethod
    def multiply(
        self,
        unit: MatrixInstruction,
        dtype: torch.dtype,
        a: list[Value],
        b: list[Value],
        acc: list[Value],
    ) -> list[Value]:
        """One matrix instruction of a wave. The operands are packed in 32-bit words."""
