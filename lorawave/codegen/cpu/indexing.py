"""What the form of a lowered graph's indices says about its values and accesses."""

from __future__ import annotations

from torch import fx

from lorawave.codegen import abi
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import is_integer
from lorawave.passes.ranges import INTERLEAVED, Ranges

_CHEAP_OPS = 8
LONGEST_FUSION = 80  # Tiles that one nest computes from each other. The emitter recurses on them.


class Indexing:
    """`cheap` tiles are a few integer ops on iotas, and quicker to redo than to load.

    `toeplitz` tiles have two axes, and can be computed from the difference of their iotas.
    """

    def __init__(self, program: g.Program, spec: abi.Specialization) -> None:
        self.spec, self.ranges, self.written = spec, Ranges(program), program.written
        self.cheap: set[fx.Node] = set()
        self.toeplitz: set[fx.Node] = set()
        self._recipes: dict[fx.Node, set[fx.Node]] = {}  # The tiles between a tile and its iotas.
        for node in g.walk(program.graph):
            if g.is_tile(node) and ops.axes(node):
                self._classify(node)

    def run_step(self, access: fx.Node, axis: str) -> int | None:
        """The step in memory along `axis`, if whole vectors can reach its elements."""
        memory, indices = g.args(access)[:2]
        moving = [dim for dim, index in enumerate(indices) if axis in ops.axes(index.at)]
        minor = self.spec.storage[g.name(memory)].minor
        step = self.ranges.step(indices[minor].at, axis) if moving == [minor] else None
        return step if step == 1 or (step in INTERLEAVED and access.target is ops.read) else None

    def _classify(self, node: fx.Node) -> None:
        tiles = tile_operands(node)
        stable = node.target is ops.read and g.name(node.args[0]) not in self.written
        simple = stable or g.is_elementwise(node) or node.target in (ops.iota, ops.broadcast)
        if not simple or any(x not in self._recipes for x in tiles):
            return
        recipe = {node}.union(*(self._recipes[x] for x in tiles))
        if len(recipe) > LONGEST_FUSION:
            return
        self._recipes[node] = recipe
        if len(recipe) <= _CHEAP_OPS and not any(map(_is_slow, recipe)):
            self.cheap.add(node)
        if len(ops.axes(node)) == 2 and self._follows_difference(node):
            self.toeplitz.add(node)

    def _follows_difference(self, node: fx.Node) -> bool:
        if is_integer(ops.dtype(node)) and node not in (terms := self.ranges.form(node).terms):
            slopes = [n for x, n in terms.items() if x.target is ops.iota]
            others = [x for x in terms if ops.axes(x) and x.target is not ops.iota]
            return sum(slopes) == 0 and self.toeplitz.issuperset(others)
        return node.target is not ops.broadcast and self.toeplitz.issuperset(tile_operands(node))


def tile_operands(node: fx.Node) -> list[fx.Node]:
    """The operands that have axes."""
    return [x for x in node.all_input_nodes if g.is_tile(x) and ops.axes(x)]


def _is_slow(node: fx.Node) -> bool:
    floats = ops.dtype(node).is_floating_point and node.target is not ops.broadcast
    return floats or node.target in (ops.read, ops.floordiv, ops.mod)
