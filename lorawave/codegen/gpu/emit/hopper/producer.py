"""The producer: one thread that runs the loops ahead of the others and starts TMA's copies."""

from __future__ import annotations

from torch import fx

from lorawave.codegen.gpu.analysis.layout import deal, filled
from lorawave.codegen.gpu.emit.emitter import Emitter, Facts
from lorawave.codegen.gpu.emit.reductions import within_waves
from lorawave.codegen.mlir.ir import Value
from lorawave.dsl import graph as g
from lorawave.dsl import ops


class Producer(Emitter):
    def foresee(self, facts: Facts) -> list[Value]:
        """The posted values of a tile. The producer's whole warp shares their rows."""
        solution, self.facts = self.solution, facts
        needed, lanes = g.ancestors(*solution.posted), solution.target.wave.bit_length() - 1
        for node in (x for x in solution.nodes if x in needed and g.is_tile(x)):
            self.ir.locate(g.location(node))
            row = g.args(node)[0] if node.target is ops.reduce else node
            bits = [bit for axis in ops.axes(row) for bit in deal(axis, solution.extents[axis], 1)]
            layout = filled(bits[:lanes], solution.threads)
            if row is node:
                found = self.compute(node, layout)
            else:
                found = within_waves(self.group, self.fragment(row, layout), *g.args(node)[1:])
            self.held[node, layout.only(ops.axes(node))] = found
        return list(map(self.scalar, solution.posted))

    def region(self, region: fx.Graph) -> None:
        solution = self.solution
        for node in region.nodes:
            self.ir.locate(g.location(node))
            if node in solution.tma_loads:
                box, descriptor = solution.tma_loads[node], self.descriptors.of[node]
                origin = [self.coordinate(box.origin[dim]) for dim in descriptor.dims]
                self.next_slot(node).fill(self.descriptors, node, box, origin)
            elif node.target is ops.loop:
                if any(x in solution.tma_loads for x in g.walk(g.args(node)[-1])):
                    self.loop(node)
            elif self.lacks(node):
                self.held[node, solution.scalar] = self.compute(node, solution.scalar)

    def lacks(self, node: fx.Node) -> bool:
        needed = node in self.solution.foreseen and g.is_tile(node) and not ops.axes(node)
        return needed and (node, self.solution.scalar) not in self.held

    def loop(self, node: fx.Node) -> None:
        first, last, _, body = g.args(node)

        def step(number: Value, counts: list[Value]) -> list[Value]:
            self.define(g.parameters(body)[0], number)
            self.counts = dict(zip(self.distinct_counters, counts))
            self.region(body)
            return list(self.counts.values())

        counts = self.ir.loop(
            self.scalar(first), self.scalar(last), 1, list(self.counts.values()), step
        )
        self.counts = dict(zip(self.distinct_counters, counts))
