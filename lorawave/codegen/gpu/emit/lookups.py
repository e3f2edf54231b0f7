"""Reads of a table so small that a warp holds it, such as the 16 levels of a 4-bit weight.

Each lane loads one entry. An element is then one shuffle, with no address and no range check.
"""

from __future__ import annotations

from torch import fx

from lorawave.codegen.gpu.analysis.layout import Layout
from lorawave.codegen.gpu.emit.access import Access
from lorawave.codegen.gpu.emit.elements import Element, Shuffled
from lorawave.codegen.gpu.emit.workgroup import Fragment, Workgroup
from lorawave.codegen.gpu.solve import Solution
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import i32


def is_lookup(solution: Solution, read: fx.Node) -> bool:
    (_, indices), target = g.args(read)[:2], solution.target
    if len(indices) != 1 or len(ops.axes(read)) < 2 or ops.dtype(read).itemsize != 4:
        return False
    low, high = solution.boxes.ranges.interval(indices[0].at)
    return target.matrix_loads and 0 <= low <= high < target.wave


def look_up(group: Workgroup, read: fx.Node, layout: Layout, index: Fragment) -> Fragment:
    ir, value, first = group.ir, group.elements.value, next(iter(index.elements))
    lane = Fragment((), i32, layout.only(()), {(): ir.op("arith.andi", group.thread, 31)})
    entry = value(Access(group, read, layout, [lane], [first]).read().elements[first])
    found: dict[tuple[int, ...], Element] = {
        key: Shuffled(entry, ir.resize(value(at), "i32")) for key, at in index.elements.items()
    }
    return Fragment(index.axes, ops.dtype(read), layout, found)
