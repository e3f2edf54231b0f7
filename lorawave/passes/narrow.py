"""Does index arithmetic in 32 bits wherever range analysis shows that it fits.

    i: i64[M] = add(origin, iota(M))     ->     i: i32[M] = add(cast(origin, i32), iota(M))

Each element then takes one register of a GPU, and half the room in a CPU's vector.
"""

from __future__ import annotations

from typing import Any

from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import i32, i64
from lorawave.passes.ranges import Ranges
from lorawave.passes.rewrite import Rewriter
from lorawave.passes.simplify import simplify


def narrow_indices(program: g.Program) -> g.Program:
    return simplify(_Narrow(program).run())


class _Narrow(Rewriter):
    """A narrowed value is widened again at once; users that can do without strip that cast."""

    def __init__(self, program: g.Program) -> None:
        super().__init__(program)
        self.ranges = Ranges(program)

    def fits(self, *nodes: fx.Node) -> bool:
        return all(ops.dtype(x) != i64 or self.ranges.fits(x, i32) for x in nodes)

    def small(self, node: fx.Node) -> fx.Node:
        new = self.new[node]
        if ops.dtype(node) != i64 or not self.fits(node):
            return new
        if new.target is ops.constant:
            return self.b.constant(new.args[0], i32)
        widened = new.target is ops.cast and ops.dtype(new.args[0]) == i32
        return new.args[0] if widened else self.b.emit(ops.cast, new, i32)

    def visit(self, node: fx.Node) -> Any:
        b, old = self.b, g.args(node)
        if node.target is ops.iota:
            return b.emit(ops.cast, b.emit(ops.iota, old[0], i32), i64)
        if node.target in (ops.read, *ops.STORES):
            indices = tuple(ops.Index(self.small(index.at), index.checked) for index in old[1])
            return b.emit(g.op(node), self.new[old[0]], indices, *self.operands(node)[2:])
        if node.target is ops.loop and self.fits(*old[:2]):
            return b.loop(
                self.small(old[0]),
                self.small(old[1]),
                self.operands(node)[2],
                lambda step, xs: self.inline(old[3], [b.emit(ops.cast, step, i64), *xs]),
            )
        operands = node.all_input_nodes
        if (
            (g.is_elementwise(node) or node.target is ops.cumsum)
            and i64 in map(ops.dtype, operands)
            and self.fits(node, *operands)
        ):
            if node.target is ops.cast and old[1] == i32:
                return self.small(old[0])
            if node.target is not ops.shl:
                found = b.emit(g.op(node), *g.map_nodes(old, self.small))
                return b.emit(ops.cast, found, i64) if ops.dtype(node) == i64 else found
        return self.clone(node)
