"""The producer: one thread that runs the loops ahead of the others and starts TMA's copies."""

from __future__ import annotations

import functools

from torch import fx

from lorawave.codegen.gpu.emit.emitter import Emitter
from lorawave.codegen.mlir.ir import Value
from lorawave.dsl import graph as g
from lorawave.dsl import ops


class Producer(Emitter):
    @functools.cached_property
    def needed(self) -> set[fx.Node]:
        tma_loads, boxes = self.solution.tma_loads, self.solution.boxes
        return {x for node, box in tma_loads.items() for x in boxes.controls(node, box)}

    def region(self, region: fx.Graph) -> None:
        solution = self.solution
        for node in region.nodes:
            self.ir.locate(g.location(node))
            if node in solution.tma_loads:
                box, descriptor = solution.tma_loads[node], self.descriptors.of[node]
                origin = [self.coordinate(box.origin[dim]) for dim in descriptor.dims]
                self.next_slot(node).fill(self.descriptors.address(descriptor), box, origin)
            elif node.target is ops.loop:
                if any(x in solution.tma_loads for x in g.walk(g.args(node)[-1])):
                    self.loop(node)
            elif (
                node in self.needed and g.is_tile(node) and (node, solution.scalar) not in self.held
            ):
                self.held[node, solution.scalar] = self.compute(node, solution.scalar)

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
