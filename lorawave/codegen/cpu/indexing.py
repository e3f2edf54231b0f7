"""What the form of a lowered graph's indices says about its values and accesses."""

from __future__ import annotations

import math

from torch import fx

from lorawave.codegen import abi
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.passes.diagonals import follows_difference
from lorawave.passes.ranges import INTERLEAVED, Ranges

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
        self._repeats: dict[tuple[fx.Node, str], int] = {}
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
        n = 2 ** (g.literal(g.args(terms[0][0])[1]) or 0)
        return 1 / n if n in INTERLEAVED and self._quotient_run(terms[0][0], axis) == n else None

    def _quotient_run(self, shift: fx.Node, axis: str) -> int:
        position, bits = g.args(shift)
        count = g.literal(bits) or 0
        return math.gcd(2**count, self.alignment(position, axis)) if 0 < count < 32 else 1

    def alignment(self, index: fx.Node, axis: str) -> int:
        """n, if `index` is the iota of `axis` plus a multiple of n. Otherwise it is 1."""
        if self.ranges.step(index, axis) != 1:
            return 1
        form = self.ranges.form(index)
        others = (n for x, n in form.terms.items() if axis not in ops.axes(x))
        return math.gcd(form.constant, *others)

    def repeats(self, node: fx.Node, axis: str) -> int:
        """The length of the runs along `axis` that hold one value each. It is 0 without `axis`."""
        return self._repeats.get((node, axis), int(axis in ops.axes(node)))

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
        for axis in ops.axes(node) if node.target is not ops.iota else ():
            run = self._quotient_run(node, axis) if node.target is ops.shr else 1
            runs = (self.repeats(x, axis) for x in tiles)
            self._repeats[node, axis] = run if run > 1 else math.gcd(*runs)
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
