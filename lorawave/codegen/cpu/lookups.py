"""Reads of a small table, which is loaded whole and permuted.

    cast(read(table, code) * scale, bf16)    ->    permute(cast(table * scale, bf16), code)

Where `scale` is the same in all of a vector's lanes, the work is done on the table's few entries.
"""

from __future__ import annotations

from collections.abc import Container

from torch import fx

from lorawave.codegen.cpu.indexing import TABLE, tile_operands
from lorawave.codegen.cpu.memory import Memory
from lorawave.codegen.cpu.nests import Point, count, joined, parts, splat
from lorawave.codegen.mlir.ir import Value, element_type
from lorawave.dsl import graph as g
from lorawave.dsl import ops


class Lookups:
    def __init__(self, memory: Memory, stored: Container[fx.Node]) -> None:
        self.ir, self.plan, self.memory, self.stored = memory.ir, memory.nests.plan, memory, stored

    def value(self, node: fx.Node, point: Point) -> Value | None:
        """None, unless the lanes of `node` differ only by their entry of one table."""
        chain = self._chain(node, point) if ops.dtype(node).itemsize in (2, 4) else []
        if not chain or (read := chain[0]) in point.values:
            return None
        entries = Point(point.at, point.along, TABLE, recompute=True)
        entries.values[read] = self.memory.table(read, point.inside)
        for x in (x for link in chain[1:] for x in tile_operands(link) if x not in chain):
            same = self.ir.extract(self.memory.evaluate(x, point), 0)
            entries.values[x] = splat(self.ir, same, TABLE)
        table, index = self.memory.evaluate(node, entries), g.args(read)[1][0].at
        bits = 8 * ops.dtype(node).itemsize
        places = self.ir.resize(self.memory.evaluate(index, point), f"i{bits}")
        lanes = 32 * self.plan.lanes // bits
        halves = parts(self.ir, table, max(lanes, TABLE // 2))
        return joined(self.ir, [self._permuted(halves, x) for x in parts(self.ir, places, lanes)])

    def _chain(self, node: fx.Node, point: Point) -> list[fx.Node]:
        """The tiles whose lanes differ, from the table's read to `node`."""
        indexing, along, width = self.plan.indexing, point.along, point.width
        if along is None or width is None:
            return []
        if node.target is ops.read:
            return [node] if indexing.is_lookup(node) and not indexing.run_step(node, along) else []
        varying = [x for x in tile_operands(node) if indexing.repeats(x, along) % width]
        if not g.is_elementwise(node) or len(varying) != 1 or varying[0] in self.stored:
            return []
        before = self._chain(varying[0], point)
        return before and [*before, node]

    def _permuted(self, tables: list[Value], places: Value) -> Value:
        """LLVM makes one permutation of these lanes, if a register holds the table."""
        ir, kind, size = self.ir, element_type(places.type), TABLE // len(tables)
        picks = [ir.extract(ir.op("arith.andi", places, size - 1), n) for n in range(count(places))]
        found = []
        for table in tables:
            texts = (f"llvm.extractelement {table}[{x} : {kind}] : {table.type}" for x in picks)
            found.append(ir.vector([ir.pure(x, element_type(table.type)) for x in texts]))
        return ir.select(ir.compare("ult", places, size), found[0], found[-1])
