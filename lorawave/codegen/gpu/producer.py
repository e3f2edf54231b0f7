"""The producer: one thread that runs the graph's loops ahead of the others and starts TMA's copies."""

from __future__ import annotations

from torch import fx

from lorawave.codegen.gpu import tma
from lorawave.codegen.gpu.allocate import DESCRIPTOR_BYTES, Allocation
from lorawave.codegen.gpu.emit import Emitter
from lorawave.codegen.gpu.workgroup import Workgroup
from lorawave.codegen.mlir.ir import Value
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.passes.ranges import Linear

_FAR = 1 << 30  # An index beyond this is as much out of range as any.


class Producer(Emitter):
    def __init__(self, group: Workgroup, allocation: Allocation) -> None:
        super().__init__(group, allocation)
        streams = self.solution.streams
        self.needed = {
            x for node, box in streams.items() for x in self.solution.boxes.controls(node, box)
        }
        self.descriptors = list(dict.fromkeys(map(tma.Descriptor.of, streams.values())))
        self.scratch_bytes = len(self.descriptors) * DESCRIPTOR_BYTES

    def descriptor(self, descriptor: tma.Descriptor) -> Value:
        """Its address in the workgroup's own part of the scratch memory."""
        ir, arguments = self.ir, self.group.arguments
        own = ir.add(arguments.scratch, ir.mul(arguments.workgroup("id"), self.scratch_bytes))
        return ir.add(own, self.descriptors.index(descriptor) * DESCRIPTOR_BYTES)

    def build_descriptors(self) -> None:
        """For one whole warp."""
        draft = self.ir.add(self.group.shared, self.allocation.drafts)
        for descriptor in self.descriptors:
            tma.build_descriptor(self.group, descriptor, draft, self.descriptor(descriptor))
        for descriptor in self.descriptors:
            tma.acquire_descriptor(self.group, self.descriptor(descriptor))

    def region(self, region: fx.Graph) -> None:
        solution = self.solution
        for node in region.nodes:
            self.ir.locate(g.location(node))
            if node in solution.streams:
                box = solution.streams[node]
                descriptor = tma.Descriptor.of(box)
                origin = [self.coordinate(box.origin[dim]) for dim in descriptor.dims]
                self.next_slot(node).fill(self.descriptor(descriptor), box, origin)
            elif node.target is ops.loop:
                if any(x in solution.streams for x in g.walk(g.args(node)[-1])):
                    self.loop(node)
            elif (
                node in self.needed and g.is_tile(node) and (node, solution.scalar) not in self.held
            ):
                self.held[node, solution.scalar] = self.compute(node, solution.scalar)

    def loop(self, node: fx.Node) -> None:
        first, last, _, body = g.args(node)

        def step(number: Value, counts: list[Value]) -> list[Value]:
            self.define(g.parameters(body)[0], number)
            self.counts = dict(zip(self.rings, counts))
            self.region(body)
            return list(self.counts.values())

        counts = self.ir.loop(
            self.scalar(first), self.scalar(last), 1, list(self.counts.values()), step
        )
        self.counts = dict(zip(self.rings, counts))

    def coordinate(self, form: Linear) -> Value:
        ir, small = self.ir, max(map(abs, self.solution.boxes.ranges.bounds(form))) < _FAR
        total = ir.constant(form.constant, "i32" if small else "i64")
        for atom, factor in form.terms.items():
            value = self.scalar(atom)
            total = ir.add(
                total, ir.mul(ir.resize(value, total.type, ops.dtype(atom).is_signed), factor)
            )
        return (
            total
            if small
            else ir.resize(ir.op("arith.minsi", ir.op("arith.maxsi", total, -_FAR), _FAR), "i32")
        )
