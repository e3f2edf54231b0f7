"""Converts a product's narrow operands to f32 once, as they are stored, and not at each use.

    mma(a: bf16, b: bf16, acc)    ->    mma(cast(a, f32), cast(b, f32), acc)
    mma(a[M, K], b[M, K], acc)    ->    acc + reduce(a * b, add, [K])

In the second, no element is used twice, so there is nothing to block in registers. A processor that
multiplies pairs of bf16 takes half as many steps, along an axis that is half as long:

    mma(a[M, K], b[N, K], acc)    ->    mma(pairs(a)[M, K/2], pairs(b)[N, K/2], acc)
"""

from __future__ import annotations

from typing import Any

from torch import fx

from lorawave.codegen.targets import CpuTarget
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import TileType, bf16, f32, union
from lorawave.passes.hoist import hoist
from lorawave.passes.rewrite import Rewriter


def _pairs_type(x: fx.Node, axis: str, halved: str) -> TileType:
    return TileType(union(set(ops.axes(x)) - {axis}, [halved]), f32)


# Two neighbours along an axis, in the bits of one f32. Only the emitter gives it a meaning.
pairs = ops.Op("pairs", _pairs_type, lambda *_: NotImplemented)


def is_only_paired(cast: fx.Node) -> bool:
    """Whether it rounds an f32 for products of pairs alone."""
    return ops.dtype(g.args(cast)[0]) == f32 and all(x.target is pairs for x in cast.users)


def widen_operands(program: g.Program, target: CpuTarget) -> g.Program:
    return hoist(_Widen(program, target).run())


class _Widen(Rewriter):
    def __init__(self, program: g.Program, target: CpuTarget) -> None:
        super().__init__(program)
        # Along a workgroup's own axis, the last tile may end in the middle of a pair.
        even = {axis for axis, extent in program.extents.items() if extent % 2 == 0}
        self.pairable = even - set(program.division.workgroup) if target.multiplies_pairs else set()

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
        axis = max(self.pairable.intersection(over), key=self._length, default=None)
        if axis is not None and ops.dtype(operands[0]) == bf16:
            self.added[halved := f"{axis}/2"] = self.program.extents[axis] // 2
            left, right = (b.emit(pairs, x, axis, halved) for x in operands)
        return b.emit(ops.mma, left, right, acc)

    def _length(self, axis: str) -> tuple[int, str]:
        return self.program.extents[axis], axis
