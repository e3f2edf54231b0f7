"""How far along a workgroup's axis anything is stored, so that its nests can stop there.

write(f(x), y, mask=self_index(M) < n)    ->    min(n - the tile's first position, tile) rows
"""

from __future__ import annotations

from collections.abc import Iterator

from torch import fx

from lorawave.codegen.cpu.indexing import tile_operands
from lorawave.codegen.cpu.widen import pairs
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.passes.ranges import Linear, Ranges

_BY_POSITION = ops.read, ops.broadcast, ops.mma, ops.reduce, pairs  # Along the axes that they keep.


def reach(program: g.Program, ranges: Ranges, axis: str) -> Linear | None:
    """The number of positions that the masks of all stores leave, as a form over scalars."""
    nodes = list(g.walk(program.graph))
    limits = [list(_limits(program, ranges, x, axis)) for x in nodes if x.target in ops.STORES]
    shared = [form for form in limits[0] if all(form in each for each in limits)] if limits else []
    if not shared or any(_mixes(node, axis) for node in nodes if g.is_tile(node)):
        return None
    return shared[0]


def _limits(program: g.Program, ranges: Ranges, store: fx.Node, axis: str) -> Iterator[Linear]:
    for form in ranges.requirements(g.args(store)[3]):
        within = form.within_tile()
        if [(ops.axes(x), n) for x, n in within.terms.items()] == [((axis,), -1)]:
            count = form - within + 1
            fits = max(map(abs, ranges.bounds(count))) < 1 << 62
            if fits and all(_is_known_at_once(program, x) for x in g.ancestors(*count.terms)):
                yield count


def _is_known_at_once(program: g.Program, node: fx.Node) -> bool:
    if g.is_memory(node):
        return g.name(node) not in program.written
    return node.graph is program.graph and g.is_tile(node) and not ops.axes(node)


def _mixes(node: fx.Node, axis: str) -> bool:
    """Whether one position's value may depend on another's."""
    if not any(axis in ops.axes(x) for x in tile_operands(node)):
        return False
    return axis not in ops.axes(node) or not (g.is_elementwise(node) or node.target in _BY_POSITION)
