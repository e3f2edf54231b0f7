"""Chooses each tile's partition axis.

The axes are ranked, and a tile lies on its best axis unless its op wants another: a product sums
over its operands' partitions, and a DMA wants rows that are contiguous in memory. Where maker and
user differ, the tile is transposed. The ranking that moves the fewest bytes wins. Values that
follow from indices and vectors alone are never transposed, but made again in each layout.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from torch import fx

from lorawave.codegen.nki import primitives as p
from lorawave.codegen.nki.layout import Layout, on_chip
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import union

Partition = str | None
Need = tuple[fx.Node, Partition]

BITWISE = (ops.and_, ops.or_, ops.xor)
SHIFTS = (ops.shl, p.logical_shr)
_STEPS = 8  # That a loop is assumed to take.


def best_plan(program: g.Program) -> Plan:
    """Fills the ranking from the top, each time with the axis that costs least there."""
    tiles = [node for node in g.walk(program.graph) if g.is_tile(node)]
    axes = union(*(ops.axes(node) for node in tiles))
    best = Plan(program, sorted(axes, key=lambda axis: -min(program.extents[axis], 128)))
    for rank in range(len(axes) - 1):
        fixed, rest = best.ranking[:rank], best.ranking[rank:]
        for axis in rest[1:]:
            plan = Plan(program, [*fixed, axis, *(other for other in rest if other != axis)])
            best = plan if plan.cost < best.cost else best
    return best


def immediate(node: fx.Node) -> int | None:
    """The position of the operand, if any, that an elementwise op takes as a Python number."""
    operands = [x for x in g.args(node) if isinstance(x, fx.Node)]
    choices: tuple[int, ...] = ()
    if node.target is ops.select:
        choices = (2, 1)
    elif node.target is ops.broadcast:
        choices = (0,)
    elif node.target in SHIFTS:
        choices = (1,)
    elif len(operands) == 2 and (
        node.target in BITWISE or ops.dtype(operands[0]).is_floating_point
    ):
        choices = (1, 0)  # Integer arithmetic is exact only between whole tiles.
    return next((n for n in choices if p.is_immediate(operands[n])), None)


def flat_index(access: fx.Node) -> fx.Node | None:
    return next((index.at for index in g.args(access)[1] if index.at.target is p.flat), None)


class Plan:
    """A node is made in the layouts `places[node]`, and used in those of `wanted[node]`."""

    def __init__(self, program: g.Program, ranking: Sequence[str]) -> None:
        self.program, self.ranking, self.cost = program, list(ranking), 0
        self.wanted: dict[fx.Node, dict[Partition, None]] = defaultdict(dict)
        self.places: dict[fx.Node, list[Partition]] = {}
        nodes = list(g.walk(program.graph))
        self._anchored: set[fx.Node] = set()
        self._rows: set[fx.Node] = set()  # Vectors that a sum across partitions leaves as a row.
        weights = {program.graph: 1}
        for node in nodes:
            if node.target is ops.loop:
                weights[g.args(node)[-1]] = weights[node.graph] * _STEPS
                for init, carried, update in g.carried(node):
                    self._anchored.add(carried)
                    ends = [update] if p.is_immediate(init) else [init, update]
                    self._want((x, self.best(ops.axes(carried))) for x in ends)
            elif node.op == "call_function" and self._is_anchored(node):
                self._anchored.add(node)
                if g.is_tile(node) and len(ops.axes(node)) == 1 and self._is_row(node):
                    self._rows.add(node)
        for node in reversed(nodes):
            if node.target is ops.write:
                self._want(self.needs(node, self.home(node)))
            elif node.target is p.to_scalar:
                self._want([(g.args(node)[0], None)])
            elif g.is_tile(node):
                self._place(node, weights[node.graph])

    def _is_anchored(self, node: fx.Node) -> bool:
        if node.target is ops.read:
            return len(ops.axes(node)) > 1 or bool(flat_index(node))
        if node.target is p.to_scalar:
            return False
        if node.target in (ops.mma, ops.reduce, ops.cumsum, ops.result, p.take):
            return True
        sources = map(g.bare, node.all_input_nodes)
        return node.target is not ops.broadcast and not self._anchored.isdisjoint(sources)

    def _is_row(self, vector: fx.Node) -> bool:
        if vector.target is ops.reduce:
            return self.home(vector) is None
        sources = {g.bare(x) for x in vector.all_input_nodes} & self._anchored
        pointwise = g.is_elementwise(vector) or vector.target is p.keep_where
        return pointwise and bool(sources) and sources <= self._rows

    def _place(self, node: fx.Node, weight: int) -> None:
        wanted = self.wanted[node]
        self.places[node] = [self.home(node)] if node in self._anchored else list(wanted)
        for partition in self.places[node]:
            self._want(self.needs(node, partition))
        for partition in {*wanted, *self.places[node]}:
            layout = self.layout(node, partition)
            size = layout.elements * on_chip(ops.dtype(node)).itemsize
            self.cost += weight * size * (1 if partition in self.places[node] else 8)

    def _want(self, needs: Iterable[Need]) -> None:
        for node, partition in needs:
            self.wanted[node][partition if partition in ops.axes(node) else None] = None

    def ordered(self, axes: Iterable[str]) -> list[str]:
        return sorted(axes, key=self.ranking.index)

    def best(self, axes: Iterable[str]) -> Partition:
        return next(iter(self.ordered(axes)), None)

    def layout(self, node: fx.Node, partition: Partition) -> Layout:
        return Layout.of(self.ordered(ops.axes(node)), partition, self.program.extents)

    def home(self, node: fx.Node) -> Partition:
        """The partition axis of a node that is made once, or of the tile that a store takes."""
        operands = g.args(node)
        if node in self._rows:
            return None
        if node.target in (ops.read, ops.write):
            if flat := flat_index(node):
                return self.best(ops.axes(flat))
            places = [index.at for index in operands[1][: len(ops.axes(operands[0]))]]
            axes = [axis for place in places for axis in ops.axes(place)]
            if len(axes) == 1 and not self._rows.isdisjoint(operands[2:3]):
                return None
            return self.best(set(axes) - set(axes[-1:])) or self.best(axes)
        if node.target is ops.reduce:
            source = self.best(ops.axes(operands[0]))
            return None if source in operands[2] else source
        if node.target is ops.cumsum:
            return self.best(set(ops.axes(node)) - {operands[1]})
        if node.target is ops.mma:
            return self.best(set(ops.axes(operands[0])) ^ set(ops.axes(operands[1])))
        if node.target is p.take:
            pair = ops.axes(operands[2])
            return self.best(set(pair) & set(ops.axes(operands[0]))) or self.best(pair)
        return self.best(ops.axes(node))

    def summed(self, product: fx.Node) -> str:
        """The axis that a product sums across the partitions."""
        over = self.ordered(ops.contracted(*g.args(product)))
        return max(over, key=self.program.extents.__getitem__)

    def needs(self, node: fx.Node, partition: Partition) -> list[Need]:
        """The tiles that making `node` with this partition axis takes."""
        operands = g.args(node)
        if node.target in (ops.read, ops.write):
            tiles = [flat] if (flat := flat_index(node)) else []
            return [(x, partition) for x in (*tiles, *operands[2:3])]
        if node.target is ops.reduce:
            return [(operands[0], self.best(ops.axes(operands[0])))]
        if node.target is ops.mma:
            start = [] if p.is_immediate(operands[2]) else [(g.bare(operands[2]), partition)]
            return [(x, self.summed(node)) for x in operands[:2]] + start
        if node.target is p.take:
            return [(operands[0], partition), (operands[2], partition)]
        if node.target in (ops.cumsum, p.keep_where, p.relabel, ops.bitcast, p.flat):
            return [(operands[0], partition)]
        if g.is_elementwise(node) or node.target is ops.broadcast:
            taken = [x for n, x in enumerate(operands) if n != immediate(node)]
            return [(g.bare(x), partition) for x in taken if isinstance(x, fx.Node)]
        return []

    def note(self, node: fx.Node) -> str:
        """For the graph's listing: each layout's partition axis, and then those it is moved to."""
        made = self.places.get(node, [])
        moved = [x for x in self.wanted[node] if x not in made]
        shown = [" and ".join(x or "all" for x in group) for group in (made, moved) if group]
        return f"  on {', then '.join(shown)}" if shown else ""

    def __str__(self) -> str:
        return g.show(self.program.name, self.program.graph, self.note)
