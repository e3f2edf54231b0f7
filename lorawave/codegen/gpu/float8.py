"""Gives a product of float8 operands a form that the target's tensor cores can take.

    mma(a, b, acc)    ->    acc + mma(a, b, 0)                       where they multiply float8
    mma(a, b, acc)    ->    mma(cast(a, f16), cast(b, f16), acc)     elsewhere, which is exact

Hopper keeps only about 14 bits of a float8 sum. So, as in cuBLAS unless it is asked for fast
accumulation, each short sum starts from zero and is added in f32. It also cannot transpose float8:
an operand whose memory is not contiguous along a summed axis is widened.
"""

from __future__ import annotations

import math
from typing import Any

from torch import fx

from lorawave.codegen.abi import Specialization
from lorawave.codegen.gpu.analysis.products import contiguous, is_float8, sources
from lorawave.codegen.targets import GpuTarget
from lorawave.codegen.tiling import fixed_tiles
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import f16, f32
from lorawave.passes.rewrite import Rewriter

SHORT_SUM = 128  # The terms that a float8 sum has by default. Twice as many are allowed.


def float8_products(program: g.Program, spec: Specialization, target: GpuTarget) -> g.Program:
    """For a traced program."""
    if not any(x.target is ops.mma and is_float8(x) for x in g.walk(program.graph)):
        return program
    return _Float8(program, spec, target).copy()


class _Float8(Rewriter):
    def __init__(self, program: g.Program, spec: Specialization, target: GpuTarget) -> None:
        super().__init__(program)
        self.spec, self.unit = spec, target.matrix

    def visit(self, node: fx.Node) -> Any:
        if node.target is not ops.mma or not is_float8(node):
            return self.clone(node)
        b, (*factors, acc) = self.b, self.operands(node)
        if self.is_native(node):
            zero = b.spread(b.constant(0, f32), ops.axes(acc))
            return b.emit(ops.add, acc, b.emit(ops.mma, *factors, zero))
        wide = (b.emit(ops.cast, b.emit(ops.cast, x, f32), f16) for x in factors)
        return b.emit(ops.mma, *wide, acc)

    def is_native(self, node: fx.Node) -> bool:
        summed, tiles = ops.contracted(*g.args(node)), fixed_tiles(self.program)
        short = math.prod(tiles.get(axis, SHORT_SUM) for axis in summed) <= 2 * SHORT_SUM
        reads = (x for y in g.args(node)[:2] for x in sources(y) if x.target is ops.read)
        rows = all(not set(summed).isdisjoint(contiguous(x, self.spec)) for x in reads)
        return ops.dtype(g.args(node)[0]) in self.unit.dtypes and short and rows
