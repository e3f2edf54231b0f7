"""What the form of a lowered graph's indices says about its values and accesses."""

from __future__ import annotations

from torch import fx

from lorawave.codegen import abi
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.passes.diagonals import follows_difference
from lorawave.passes.ranges import INTERLEAVED, Linear, Ranges

_CHEAP_OPS = 8
TABLE = 16  # So many elements are looked up in registers.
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

    def run_step(self, access: fx.Node, axis: str) -> float | None:
        """The step in memory along `axis`, if whole vectors can reach its elements."""
        memory, indices = g.args(access)[:2]
        moving = [dim for dim, index in enumerate(indices) if axis in ops.axes(index.at)]
        minor = self.spec.storage[g.name(memory)].minor
        if moving != [minor]:
            return None
        step = self.ranges.step(indices[minor].at, axis)
        if step == 1 or access.target is not ops.read:
            return 1 if step == 1 else None
        return step if step in INTERLEAVED else self._fraction(indices[minor].at, axis)

    def _fraction(self, index: fx.Node, axis: str) -> float | None:
        """1 / n for `i // n`, if every vector starts at a multiple of n."""
        terms = [(x, n) for x, n in self.ranges.form(index).terms.items() if axis in ops.axes(x)]
        if [(x.target, n) for x, n in terms] != [(ops.shr, 1)]:
            return None
        position, shift = g.args(terms[0][0])
        n, form = 2 ** (g.literal(shift) or 0), self.ranges.form(position)
        along = Linear({x: k for x, k in form.terms.items() if axis in ops.axes(x)})
        runs = self.ranges.step(position, axis) == 1 and (form - along).is_multiple(n)
        return 1 / n if runs and n in INTERLEAVED else None

    def is_lookup(self, read: fx.Node) -> bool:
        """Whether it can reach only the first `TABLE` elements of a vector of 32-bit ones."""
        memory, (index, *others) = g.args(read)[:2]
        dense = not others and self.spec.storage[g.name(memory)].minor == 0
        low, high = self.ranges.interval(index.at)
        return dense and ops.dtype(read).itemsize == 4 and 0 <= low <= high < TABLE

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
        if len(axes := ops.axes(node)) == 2 and follows_difference(self.ranges, node, axes):
            self.toeplitz.add(node)


def tile_operands(node: fx.Node) -> list[fx.Node]:
    """The operands that have axes."""
    return [x for x in node.all_input_nodes if g.is_tile(x) and ops.axes(x)]


def _is_slow(node: fx.Node) -> bool:
    floats = ops.dtype(node).is_floating_point and node.target is not ops.broadcast
    return floats or node.target in (ops.read, ops.floordiv, ops.mod)
