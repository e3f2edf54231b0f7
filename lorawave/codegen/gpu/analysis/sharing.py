"""Finds the tiles that neighbouring workgroups all load, so that a cluster can load them once."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import fx

from lorawave.codegen.gpu.analysis.boxes import Box, Boxes
from lorawave.dsl import graph as g
from lorawave.dsl import ops

_SIDES = (1, 2, 4)  # Of a cluster. A partner's part of a tile must have whole groups of 8 rows.


class Sharing(NamedTuple):
    """`loads` has the axis along which each is the same. `shapes` are a cluster's, best first."""

    loads: dict[fx.Node, str]
    shapes: tuple[dict[str, int], ...] = ()

    @property
    def axes(self) -> list[str]:
        return list(self.shapes[0]) if self.shapes else []


def sharing(boxes: Boxes, loads: Mapping[fx.Node, Box], largest: int) -> Sharing:
    """Partners wait for each other in every step, so the loops that load must be alike for them."""

    def follows(nodes: Iterable[fx.Node], axis: str) -> bool:
        return any(x.target is ops.workgroup and x.args == (axis,) for x in nodes)

    loops = [x for body, x in boxes.loops.items() if not loads.keys().isdisjoint(g.walk(body))]
    bounds = g.ancestors(*(x for loop in loops for x in g.args(loop)[:2]))
    steps = [
        x for x in loads if x.graph in boxes.loops and loads[x].tile.rows % (8 * _SIDES[-1]) == 0
    ]
    same = {
        axis: [x for x in steps if not follows(boxes.controls(x, loads[x]), axis)]
        for axis in boxes.program.division.workgroup
        if not follows(bounds, axis)
    }
    nbytes = Counter({a: sum(loads[x].tile.nbytes for x in found) for a, found in same.items()})
    along = {x: axis for axis, _ in nbytes.most_common(2)[::-1] for x in same[axis]}
    axes = [axis for axis in same if axis in along.values()]

    def moved(shape: Mapping[str, int]) -> int:
        return sum(box.tile.nbytes // shape.get(along.get(x, ""), 1) for x, box in loads.items())

    shapes = [dict(zip(axes, x)) for x in itertools.product(_SIDES, repeat=len(axes))]
    shapes = [x for x in shapes if 1 < math.prod(x.values()) <= largest]
    return Sharing(along, tuple(sorted(shapes, key=moved))) if shapes else Sharing({})
