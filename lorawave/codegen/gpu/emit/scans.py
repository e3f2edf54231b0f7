"""`cumsum`: within blocks of the axis that one wave holds, and then from block to block.

Within a block, each bit of the position joins two halves, from the lowest bit up: the later half
adds the earlier one's total. Every thread then learns the totals of all blocks, if need be through
shared memory, and adds those that come before its own.
"""

from __future__ import annotations

import itertools

from torch import fx

from lorawave.codegen.gpu.allocate import WAVES
from lorawave.codegen.gpu.analysis.layout import Layout, Offsets
from lorawave.codegen.gpu.emit.elements import Element
from lorawave.codegen.gpu.emit.reductions import exchange
from lorawave.codegen.gpu.emit.workgroup import Fragment, Workgroup
from lorawave.codegen.mlir.ir import Value, register_type
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import union


class Scan:
    """Making one scans each block. `finish` takes the `totals` of all."""

    def __init__(self, group: Workgroup, node: fx.Node, value: Fragment) -> None:
        _, self.axis, self.reverse = g.args(node)
        self.group, self.value, layout = group, value, value.layout
        self.block = layout.within_wave(self.axis, group.extents[self.axis], group.target.wave)
        self.sums = {key: group.elements.value(x) for key, x in value.elements.items()}
        self._totals, self._dim = dict(self.sums), value.axes.index(self.axis)
        for stride in (1 << n for n in range(self.block.bit_length() - 1)):
            if (self.axis, stride) in layout.bits:
                self._join_lanes(1 << layout.bits.index((self.axis, stride)), stride)
            else:
                self._join_registers(stride)

    def _add(self, a: Value, b: Value) -> Value:
        return self.group.vendor.apply(ops.add, a, b)

    def _moved(self, key: Offsets, offset: int) -> Offsets:
        return (*key[: self._dim], offset, *key[self._dim + 1 :])

    def _first(self, key: Offsets, length: int) -> Offsets:
        """Of the part of that length which holds the element."""
        return self._moved(key, key[self._dim] & -length)

    def _join_lanes(self, lane: int, stride: int) -> None:
        ir, group = self.group.ir, self.group
        bit = ir.op("arith.andi", group.thread, lane)
        later = ir.compare("eq" if self.reverse else "ne", bit, 0)
        others = {key: exchange(group, x, lane) for key, x in self._totals.items()}
        for key, x in self.sums.items():
            self.sums[key] = self._add(ir.select(later, others[self._first(key, stride)], 0), x)
        self._totals = {key: self._add(x, others[key]) for key, x in self._totals.items()}

    def _join_registers(self, stride: int) -> None:
        def other(key: Offsets) -> Value:
            return self._totals[self._moved(key, key[self._dim] & -stride ^ stride)]

        for key, x in self.sums.items():
            if bool(key[self._dim] & stride) != self.reverse:
                self.sums[key] = self._add(other(key), x)
        firsts = [key for key in self._totals if not key[self._dim] & stride]
        self._totals = {key: self._add(self._totals[key], other(key)) for key in firsts}

    def totals(self, layout: Layout) -> Fragment:
        """This thread's, with the blocks numbered along the axis `WAVES`."""
        axes = union({*self.value.axes, WAVES} - {self.axis})
        found = {self._numbered(key, axes): x for key, x in self._totals.items()}
        return Fragment(axes, self.value.dtype, layout, dict(found))

    def _numbered(self, key: Offsets, axes: tuple[str, ...]) -> Offsets:
        at = dict(zip(self.value.axes, key))
        return tuple(at[self.axis] // self.block if axis == WAVES else at[axis] for axis in axes)

    def finish(self, totals: Fragment | None = None) -> Fragment:
        """Without `totals`, the axis lies within a wave."""
        group, value, layout = self.group, self.value, self.value.layout
        ir, totals = group.ir, totals or self.totals(layout)
        starts = range(0, group.extents[self.axis], self.block)[:: -1 if self.reverse else 1]
        waves, before = layout.mask(self.axis) & -self.block, dict[Offsets, Value]()
        wave = ir.op("arith.andi", group.start(layout, self.axis), waves)
        zero = ir.constant(0, register_type(value.dtype))
        for row in dict.fromkeys(self._moved(key, 0) for key in self._totals):
            keys = (self._numbered(self._moved(row, start), totals.axes) for start in starts[:-1])
            terms = (group.elements.value(totals.elements[key]) for key in keys)
            for start, total in zip(starts, [zero, *itertools.accumulate(terms, self._add)]):
                if (own := self._moved(row, start & ~waves)) in before:
                    total = ir.select(ir.compare("eq", wave, start & waves), total, before[own])
                before[own] = total
        found = dict[Offsets, Element]()
        for key, x in self.sums.items():
            earlier = before[self._first(key, self.block)]
            found[key] = x if earlier == zero else self._add(earlier, x)
        return Fragment(value.axes, value.dtype, layout, found)
