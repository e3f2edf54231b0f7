"""Reads whose index depends on `i - j` alone, such as a table of relative positions.

A warp's block of 16 x 128 scores has only 143 diagonals. Its lanes read them side by side, in a few
windows of 32, and each element is then shuffled from the lane that has its diagonal.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from torch import fx

from lorawave.codegen.gpu.analysis.layout import Layout, Offsets
from lorawave.codegen.gpu.emit.access import Access
from lorawave.codegen.gpu.emit.elements import Element, Shifted, Shuffled
from lorawave.codegen.gpu.emit.workgroup import Fragment, Workgroup
from lorawave.codegen.mlir.ir import register_type
from lorawave.dsl import graph as g
from lorawave.dsl import ops


def read_by_diagonal(
    group: Workgroup, node: fx.Node, layout: Layout, scalar: Callable[[fx.Node], Element]
) -> Fragment:
    group = dataclasses.replace(group, thread=group.vendor.opaque(group.thread))
    ir, elements, axes = group.ir, group.elements, ops.axes(node)
    lanes, warps = Layout(layout.bits[:5]), Layout((*[None] * 5, *layout.bits[5:]))
    below, spread = lanes.mask(axes[1]), sum(map(lanes.mask, axes))
    keys = layout.registers(axes, group.extents)
    window: dict[int, Offsets] = {}  # For each diagonal, the first element of its window.
    first = None
    for key in sorted(keys, key=_diagonal):
        first = first if first and _diagonal(key) - _diagonal(first) + spread < 32 else key
        window[_diagonal(key)] = first
    start = ir.add(
        ir.sub(*(group.start(warps, axis) for axis in axes)), ir.op("arith.andi", group.thread, 31)
    )

    def evaluate(index: fx.Node, diagonal: int) -> Element:
        """The index in column 0 of the row whose number is this lane's diagonal."""
        known: dict[fx.Node, Element] = {}
        for x in g.postorder(index, lambda x: x.all_input_nodes if ops.axes(x) else ()):
            known[x] = compute(x, diagonal, known)
        return known[index]

    def compute(x: fx.Node, diagonal: int, known: dict[fx.Node, Element]) -> Element:
        if not ops.axes(x):
            return scalar(x)
        if x.target is ops.iota:
            row = Shifted(
                ir.resize(start, register_type(ops.dtype(x))), diagonal - below, ops.dtype(x), -1
            )
            return row if ops.axes(x) == axes[:1] else Shifted(None, 0, ops.dtype(x))
        operands = [known[y] for y in x.args if isinstance(y, fx.Node)]
        if x.target is ops.cast:
            return elements.cast(operands[0], ops.dtype(g.args(x)[0]), ops.dtype(x), False)
        return elements.apply(g.op(x), operands, False)

    firsts = list(dict.fromkeys(window.values()))
    indices = [
        Fragment(
            axes,
            ops.dtype(index.at),
            layout,
            {key: evaluate(index.at, _diagonal(key)) for key in firsts},
        )
        for index in g.args(node)[1]
    ]
    windows = Access(group, node, layout, indices, firsts).read().elements
    own = ir.add(ir.sub(*(group.start(lanes, axis) for axis in axes)), below)
    found: dict[Offsets, Element] = {}
    for key in keys:
        first = window[_diagonal(key)]
        found[key] = Shuffled(
            elements.value(windows[first]), ir.add(own, _diagonal(key) - _diagonal(first))
        )
    return Fragment(axes, ops.dtype(node), layout, found)


def _diagonal(key: Offsets) -> int:
    return key[0] - key[1]
