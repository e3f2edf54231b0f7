"""AMD's instructions, as ops of MLIR's `amdgpu` dialect."""

from __future__ import annotations

import torch

from lorawave.codegen.gpu.vendors.base import Vendor
from lorawave.codegen.instructions import MatrixInstruction
from lorawave.codegen.mlir.ir import Value
from lorawave.dsl.types import DTYPE_NAMES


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

    def multiply(
        self,
        unit: MatrixInstruction,
        dtype: torch.dtype,
        a: list[Value],
        b: list[Value],
        acc: list[Value],
    ) -> list[Value]:
        """Used transposed: see `codegen.instructions`."""
        ir, kind = self.ir, f"vector<{2 * len(a)}x{DTYPE_NAMES[dtype]}>"
        first, second, total = (
            ir.bitcast(ir.vector(b), kind),
            ir.bitcast(ir.vector(a), kind),
            ir.vector(acc),
        )
        shape = f"{unit.columns}x{unit.rows}x{unit.depth}"
        total = ir.effect(
            f"{unit.name} {shape} {first} * {second} + {total} : {kind}, {kind}, {total.type}",
            total.type,
        )
        return [ir.extract(total, n) for n in range(len(acc))]
