"""Converts a product's 16-bit operands to f32 once, as they are stored, and not at each use.

    mma(a: bf16, b: bf16, acc)    ->    mma(cast(a, f32), cast(b, f32), acc)
    mma(a[M, K], b[M, K], acc)    ->    acc + reduce(a * b, add, [K])

In the second, no element is used twice, so there is nothing to block in registers.
"""

from __future__ import annotations

from typing import Any

from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import f32
from lorawave.passes.hoist import hoist
from lorawave.passes.rewrite import Rewriter


def widen_operands(program: g.Program) -> g.Program:
    return hoist(_Widen(program).run())


class _Widen(Rewriter):
    def concerns(self, node: fx.Node) -> bool:
        return node.target is ops.mma

    def visit(self, node: fx.Node) -> Any:
        if node.target is not ops.mma:
            return self.clone(node)
        b, (*operands, acc) = self.b, self.operands(node)
        left, right = (x if ops.dtype(x) == f32 else b.emit(ops.cast, x, f32) for x in operands)
        over = ops.contracted(left, right, acc)
        if ops.axes(left) == ops.axes(right):
            total = b.emit(ops.reduce, b.emit(ops.mul, left, right), ops.add, over)
            return b.emit(ops.add, acc, total)
        return b.emit(ops.mma, left, right, acc)
