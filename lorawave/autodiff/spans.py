"""Turns a loop's bounds from memory round, for a gradient that loops over the other axis.

    forward, over N:     N >= min(start[M], M)
    backward, over M:    min(first[N], N) <= M <= max(last[N], N)

`first` and `last` are the ends of the rows that see each column. A kernel of their own finds them.
"""

from __future__ import annotations

from torch import fx

from lorawave.autodiff import tensors as t
from lorawave.autodiff.lift import Lifted
from lorawave.autodiff.tensors import Nodes
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import Axes, union

_BEYOND = 1 << 60  # No position is so large.


def for_loops(lifted: Lifted, hints: Nodes, over: Axes) -> Nodes:
    """The hints, in a form that loops over these axes can follow."""
    b = lifted.b
    for axis in (x for x in over if x in lifted.program.division.tile_sizes and x in lifted.large):
        stuck = [x for x in hints if any(axis in _reduced(y) for y in t.cone(x))]
        if not stuck or not lifted.stepped.isdisjoint(
            y for x in t.cone(*stuck) for y in _reduced(x)
        ):
            continue
        place, exact = lifted.place(axis), [_by_element(b, x) for x in stuck]
        ends = []
        for combine, none in ((ops.minimum, _BEYOND), (ops.maximum, -1)):
            places = b.masked(place, exact, none)
            small = t.without(ops.axes(places), lifted.large)
            end = b.emit(t.pinned, b.folded(places, combine, union([axis], small)))
            own = tuple(x for x in ops.axes(end) if not x.endswith(t.STEP))
            ends.append(b.emit(t.in_tile, end, combine, own) if own else end)
        rest = (x for x in hints if x not in stuck)
        hints = (*rest, b.emit(ops.le, ends[0], place), b.emit(ops.le, place, ends[1]))
    return hints


def _reduced(node: fx.Node) -> Axes:
    return g.args(node)[2] if node.target is t.in_tile else ()


def _by_element(b: t.Tensors, hint: fx.Node) -> fx.Node:
    """The hint for tiles of one element."""
    found: dict[fx.Node, fx.Node] = {}
    for node in t.cone(hint):
        given = g.map_nodes(node.args, lambda x: found.get(x, x))
        if node.target is t.in_tile:
            found[node] = given[0]
        elif given != node.args:
            found[node] = b.emit(node.target, *given)
    return found.get(hint, hint)
