"""Finds the tiles that neighbouring workgroups both load, and whether to load them only once."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from torch import fx

from lorawave.codegen.gpu.analysis.boxes import Box, Boxes
from lorawave.codegen.gpu.analysis.products import is_plain
from lorawave.codegen.gpu.cost import copy_clocks
from lorawave.codegen.targets import GpuTarget
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import union

_ROWS = 16  # Each half of a tile must have whole groups of 8.


class Sharing(NamedTuple):
    """These `loads` are the same in all tiles along `axis`."""

    axis: str | None = None
    loads: frozenset[fx.Node] = frozenset()


def sharing(boxes: Boxes, loads: Mapping[fx.Node, Box], target: GpuTarget) -> Sharing:
    """Partners wait for each other in every step, so that pays only if it lets the loads of the
    busiest step keep up with its plain products. Their loops must have the same bounds."""
    loops = {x: loop for x, loop in boxes.loops.items() if x and loads.keys() & g.walk(x)}
    if not (loops and target.multicast):
        return Sharing()

    def follows(nodes: Iterable[fx.Node], axis: str) -> bool:
        return any(x.target is ops.workgroup and x.args == (axis,) for x in nodes)

    def multiplying(body: fx.Graph) -> float:
        products = [x for x in body.nodes if x.target is ops.mma]
        spans = (union(*map(ops.axes, g.args(x))) for x in products if is_plain(x))
        return (
            sum(math.prod(boxes.program.extents[a] for a in x) for x in spans) / target.multiplies
        )

    def loading(body: fx.Graph, shared: Collection[fx.Node] = ()) -> float:
        tiles = {x: box.tile for x, box in loads.items() if x.graph is body}
        return sum(copy_clocks(tile.nbytes, tile.width, x in shared) for x, tile in tiles.items())

    bounds = g.ancestors(*(x for loop in loops.values() for x in g.args(loop)[:2]))
    steps = {x: box for x, box in loads.items() if x.graph in loops and box.tile.rows % _ROWS == 0}
    found = [
        Sharing(axis, frozenset(x for x in steps if not follows(boxes.controls(x, steps[x]), axis)))
        for axis in boxes.program.division.workgroup
        if not follows(bounds, axis)
    ]
    busiest = max(loops, key=lambda body: (multiplying(body), loading(body)))
    best = min(found, key=lambda x: loading(busiest, x.loads), default=Sharing())
    pays = loading(busiest, best.loads) <= multiplying(busiest) < loading(busiest)
    return best if pays else Sharing()
