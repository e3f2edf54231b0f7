"""Chooses the reads and the stores that TMA does in place of the threads."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Mapping

from torch import fx

from lorawave.codegen.gpu.analysis.boxes import Box, Boxes
from lorawave.codegen.gpu.analysis.layout import Layout
from lorawave.dsl import graph as g
from lorawave.dsl import ops

_LARGEST_SIDE_LOAD = 32768  # Bytes. A larger tile that is no operand is loaded plainly.
_LARGEST_FIRST_LOAD = 16384  # The same for one that all products would wait for.


class TmaUse(enum.Enum):
    """How much goes through TMA. Each needs less shared memory than the one before."""

    ALL = enum.auto()
    READS = enum.auto()
    OPERANDS = enum.auto()


def tma_loads(boxes: Boxes, use: TmaUse) -> dict[fx.Node, Box]:
    """The products' operands, and with room the other tiles that a loop or the start reads."""
    found, graph = {}, boxes.program.graph
    first = set(itertools.takewhile(lambda x: x.target not in (ops.loop, ops.mma), graph.nodes))
    for node in g.walk(graph):
        if box := boxes.tma_load(node):
            beside = node.graph in boxes.loops and box.tile.nbytes <= _LARGEST_SIDE_LOAD
            beside |= node in first and box.tile.nbytes <= _LARGEST_FIRST_LOAD
            if node in boxes.operands or (beside and use is not TmaUse.OPERANDS):
                found[node] = box
    return found


def trimmed(boxes: Boxes, loads: Mapping[fx.Node, Box]) -> dict[fx.Node, int]:
    """The steps' operands whose copies leave out the padding along one side: 0 for their rows.

    TMA is slow to fill in zeros, and slows other workgroups' copies too. Products that keep the
    axis need none: whatever the slot holds there only reaches their results' padding.
    """
    found = dict[fx.Node, int]()
    for read, box in loads.items():
        if read.graph not in boxes.loops or box.tile.itemsize != 2:
            continue
        for side, (dim, axis, extent) in enumerate(zip(box.dims, box.tile.order, box.tile.shape)):
            origin = box.origin[dim]
            terms = [(x.target, x.args, n) for x, n in origin.terms.items()]
            own = terms == [(ops.workgroup, (axis,), extent)] and not origin.constant
            own &= ops.axes(g.args(read)[0])[dim] == axis and boxes.program.tiles[axis] == extent
            if own and all(x.target is ops.mma and axis in ops.axes(x) for x in read.users):
                found.setdefault(read, side)
    return found


def tma_stores(
    boxes: Boxes, layouts: Mapping[fx.Node, Layout], ordered: frozenset[str]
) -> dict[fx.Node, Box]:
    """TMA's stores land in any order, so the `ordered` memories take none."""
    return {
        node: box
        for node in g.walk(boxes.program.graph)
        if node.target in ops.STORES and g.name(node.args[0]) not in ordered
        if (box := boxes.tma_store(node)) and _is_by_warp(box, layouts[node])
    }


def _is_by_warp(box: Box, layout: Layout) -> bool:
    """Whether each warp has whole blocks of 16 rows of the box, as a product leaves them.

    They are transposed on their way, if the product's rows are the box's columns.
    """
    tile = box.tile
    turned = layout.bits[0] == (tile.order[0], 2) and tile.rows % 16 == 0
    row, column = tile.order[::-1] if turned else tile.order
    lanes = ((column, 2), (column, 4), (row, 1), (row, 2), (row, 4))
    least = {row: 16, column: 16 if tile.itemsize == 4 else 64}
    whole = all(bit and bit[1] >= least.get(bit[0], 64) for bit in layout.bits[5:])
    return layout.bits[:5] == lanes and whole and tile.itemsize in (2, 4) and tile.width >= 32
