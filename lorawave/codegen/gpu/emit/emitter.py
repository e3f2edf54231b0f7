"""What the producer and the consumers share: computing a value in a layout of one's choice."""

from __future__ import annotations

import abc
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import fx

from lorawave.codegen.gpu import ops as gpu
from lorawave.codegen.gpu.allocate import Allocation
from lorawave.codegen.gpu.analysis.layout import Layout
from lorawave.codegen.gpu.analysis.products import follows_product
from lorawave.codegen.gpu.emit.access import Access
from lorawave.codegen.gpu.emit.elements import Element, Shifted, Shuffled, Zeroed
from lorawave.codegen.gpu.emit.hopper.tma import Descriptors, Slot
from lorawave.codegen.gpu.emit.lookups import is_lookup, look_up
from lorawave.codegen.gpu.emit.scans import Scan
from lorawave.codegen.gpu.emit.workgroup import Fragment, Workgroup
from lorawave.codegen.gpu.solve import Form
from lorawave.codegen.gpu.vendors.nvidia import ptx
from lorawave.codegen.mlir.ir import Value, register_type
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import f32, i32, i64
from lorawave.passes.ranges import Linear

_FAR = 1 << 30  # An index beyond this is as much out of range as any.

Facts = Callable[[Any], Value]  # A tile's number along an axis, or the value of a posted node.


def _shuffled(values: Sequence[Element], operands: Sequence[Fragment]) -> Shuffled | None:
    """Work on scalars and on what one other lane holds is better done once, by that lane."""
    first, *others = (x for x, operand in zip(values, operands) if operand.axes)
    if isinstance(first, Shuffled) and all(
        isinstance(x, Shuffled) and (x.lane, x.own) == (first.lane, first.own) for x in others
    ):
        return first
    return None


def _stretch(node: fx.Node) -> tuple[fx.Graph, int]:
    """The node's region, and how many loops come before it there."""
    before = itertools.takewhile(lambda x: x is not node, node.graph.nodes)
    return node.graph, sum(x.target is ops.loop for x in before)


class Emitter(abc.ABC):
    def __init__(self, group: Workgroup, allocation: Allocation) -> None:
        self.group, self.ir, self.allocation, self.solution = (
            group,
            group.ir,
            allocation,
            allocation.solution,
        )
        # Rings keep time together if they have as many slots, and no loop parts any of their uses.
        rings = {node: allocation.rings[node] for node in self.solution.slotted}
        self.counters: dict[fx.Node, Hashable] = {
            node: (
                ring.slots,
                ring.by_consumers,
                frozenset(_stretch(x) for x in rings if rings[x] == ring),
            )
            for node, ring in rings.items()
        }
        self.distinct_counters = list(dict.fromkeys(self.counters.values()))
        self.descriptors = Descriptors(group, allocation)
        self.counts: dict[Hashable, Value] = {}
        self.held: dict[tuple[fx.Node, Form], Any] = {}

    def work(self, facts: Facts, counts: list[Value]) -> list[Value]:
        """One tile of the grid, given each counter's count."""
        self.facts, self.counts = facts, dict(zip(self.distinct_counters, counts))
        self.region(self.solution.program.graph)
        return list(self.counts.values())

    @abc.abstractmethod
    def region(self, region: fx.Graph) -> None: ...

    def next_slot(self, node: fx.Node) -> Slot:
        ring, counter = self.allocation.rings[node], self.counters[node]
        slot = Slot(self.group, ring, self.counts[counter])
        alike = [x for x in self.counters if self.counters[x] == counter and x.graph is node.graph]
        if node is alike[-1] or node.target is gpu.hand_over:
            self.counts[counter] = slot.following
        return slot

    def fragment(self, node: fx.Node, layout: Layout) -> Fragment:
        return self.held[node, layout.only(ops.axes(node))]

    def scalar(self, node: fx.Node) -> Value:
        return self.group.elements.value(self.fragment(node, self.solution.scalar).at({}))

    def coordinate(self, form: Linear) -> Value:
        """A form over scalars, as i32. Far from 0 it is clamped."""
        ir, small = self.ir, max(map(abs, self.solution.boxes.ranges.bounds(form))) < _FAR
        total = ir.constant(form.constant, "i32" if small else "i64")
        for atom, factor in form.terms.items():
            value = ir.resize(self.scalar(atom), total.type, ops.dtype(atom).is_signed)
            total = ir.add(total, ir.mul(value, factor))
        if small:
            return total
        return ir.resize(ir.op("arith.minsi", ir.op("arith.maxsi", total, -_FAR), _FAR), "i32")

    def define(self, node: fx.Node, value: Value) -> None:
        self.held[node, self.solution.scalar] = Fragment(
            (), ops.dtype(node), self.solution.scalar, {(): value}
        )

    def access(self, node: fx.Node, layout: Layout) -> Access:
        return Access(
            self.group, node, layout, [self.fragment(index.at, layout) for index in g.args(node)[1]]
        )

    def compute(self, node: fx.Node, layout: Layout) -> Fragment:
        """A node whose elements come from the operands' in the same place, or in the same wave."""
        if node.target is ops.read:
            if is_lookup(self.solution, node):
                index = self.fragment(g.args(node)[1][0].at, layout)
                return look_up(self.group, node, layout, index)
            if runs := self.solution.boxes.unaligned(node, layout, self.group.target.wave):
                return self.access(node, layout).read_unaligned(runs)
            return self.access(node, layout).read(self.solution.boxes.step(node))
        if node.target is ops.cumsum:
            return Scan(self.group, node, self.fragment(g.args(node)[0], layout)).finish()
        elements, axes = self.group.elements, ops.axes(node)
        keys = layout.registers(axes, self.group.extents)
        if not node.all_input_nodes:
            return Fragment(
                axes, ops.dtype(node), layout, {key: self._leaf(node, layout, *key) for key in keys}
            )
        inputs = [x for x in node.args if isinstance(x, fx.Node)]
        operands, ranges = [self.fragment(x, layout) for x in inputs], self.solution.boxes.ranges
        small = all(
            ops.dtype(x) in (i32, i64) and max(map(abs, ranges.interval(x))) < 7 << 27
            for x in inputs
        )
        op = ops.select if node.target is gpu.usually else g.op(node)
        dtype, columns = ops.dtype(node), [x.over(axes, keys) for x in operands]
        remote = axes and dtype == f32 and any(Shuffled in map(type, x) for x in columns)

        def either(values: Sequence[Element]) -> Element:
            if (lane := _shuffled(values, operands)) is None:
                return elements.apply(op, values, small)
            ours = [x.value if isinstance(x, Shuffled) else x for x in values]
            return dataclasses.replace(lane, value=elements.value(elements.apply(op, ours, small)))

        if op is ops.broadcast:
            found = columns[0]
        elif op is ops.cast:
            found = [elements.cast(x, operands[0].dtype, dtype, small) for x in columns[0]]
        elif op is ops.select and self.joins_tests(node):  # LLVM would select once for each test.
            text, rows = "selp.f32 %out, %1, %2, %0;", (map(elements.value, x) for x in columns)
            found = [ptx(self.ir, text, *x, results=["f32"], pure=True)[0] for x in zip(*rows)]
        elif remote:
            found = list(map(either, zip(*columns)))
        else:
            found = [elements.apply(op, values, small) for values in zip(*columns)]
        result = Fragment(axes, dtype, layout, dict(zip(keys, found)))
        if Zeroed in map(type, found):  # Or the tests would stay alive.
            return self.group.from_registers(result, self.group.registers(result))
        return result

    def joins_tests(self, select: fx.Node) -> bool:
        """Whether it masks a product by several tests, with registers for their results."""
        roomy, test = self.solution.tma_loads and not self.solution.crowded, g.args(select)[0]
        joined = test.target is ops.and_ and len(ops.axes(test)) > 1
        return bool(roomy and joined and ops.dtype(select) == f32 and follows_product(select))

    def _leaf(self, node: fx.Node, layout: Layout, offset: int = 0) -> Element:
        group, operands = self.group, g.args(node)
        match node.target:
            case ops.constant:
                return group.elements.constant(*operands)
            case ops.size:
                return group.arguments.size(operands[0])
            case ops.workgroup:
                return self.ir.resize(self.facts(operands[0]), "i64", signed=False)
            case ops.iota if mask := layout.mask(operands[0]):
                start = self.ir.resize(group.start(layout, operands[0]), register_type(operands[1]))
                return Shifted(start, offset, operands[1], mask)
            case ops.iota:
                return Shifted(None, offset, operands[1])
        return group.arguments.scalar(g.name(node))
