"""Decides which tiles are stored in scratch, and along which axis each is vectorised.

    s = mma(q, k, 0)            stored, along M
    p = exp(s * scale - top)    stored, along M: one loop nest, which computes all three ops
    acc = mma(p, v, acc * d)    in place; `acc * d` is computed as each block is loaded

A tile that is not stored is computed inside the loop nest of each stored tile or store that uses
it. A nest loads vectors from the tiles that have its axis, and broadcasts scalars from the others.
Where a tile is wanted along a second axis, it gets a transposed copy. An order of preference
among the axes settles every free choice, and `best_plan` takes the cheapest order.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import fx

from lorawave.codegen import abi
from lorawave.codegen.cpu.indexing import LONGEST_FUSION, Indexing, tile_operands
from lorawave.codegen.cpu.widen import pairs
from lorawave.codegen.targets import CpuTarget
from lorawave.codegen.tiling import round_up
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import Axes, union

# Rough costs, in vector loads and stores.
_STEPS_OF_A_LOOP, _TRANSPOSE, _HORIZONTAL = 8, 3, 8

STRIP_STEP = 64  # So many elements of a strip are computed at once.
_LONG_SUM = 320  # Strips of a shorter one are not worth their own loops.
_FEW_ROWS = 64  # With fewer, summing lanes costs less than transposing the rows.


class Use(NamedTuple):
    """A tile's part in the nest of `owner`, which has `rank` axes. Scalars have no `along`."""

    owner: fx.Node
    along: str | None
    rank: int


def best_plan(program: g.Program, spec: abi.Specialization, target: CpuTarget) -> Plan:
    indexing = Indexing(program, spec)
    axes = [axis for axis, extent in program.extents.items() if extent > 1]
    axes.sort(key=lambda axis: (-program.extents[axis], axis))
    halved = sorted({g.args(x)[2] for x in g.walk(program.graph) if x.target is pairs})
    axes = [axis for axis in axes if axis not in halved]
    firsts = itertools.permutations(axes, min(2, len(axes)))
    orders = ([*first, *axes, *halved] for first in firsts)
    return min((Plan(program, indexing, target, x) for x in orders), key=lambda plan: plan.cost)


def spanned(node: fx.Node) -> Axes:
    """The axes of the nest that computes `node`."""
    if node.target in (*ops.STORES, ops.reduce, ops.diagonal_sums):
        return union(*map(ops.axes, tile_operands(node)))
    return ops.axes(node)


def is_pointwise(node: fx.Node) -> bool:
    """Whether any part of it can be computed without the rest."""
    return node.target in (ops.read, pairs) or g.is_elementwise(node)


class Plan:
    """`layouts` gives a stored tile's vector axes: that of its own buffer, then its copies'.

    `along` is the axis of the nest that computes a node. `windows` are stored Toeplitz tiles.
    `strips` are the operands that a product computes itself, a few rows at a time.
    `place` numbers the nodes, and `last_use` is the place after which a buffer is free.
    """

    def __init__(
        self, program: g.Program, indexing: Indexing, target: CpuTarget, order: Sequence[str]
    ) -> None:
        self.program, self.indexing, self.lanes, self.order = program, indexing, target.lanes, order
        self.layouts: dict[fx.Node, list[str]] = {}
        self.along: dict[fx.Node, str | None] = {}
        self.windows: set[fx.Node] = set()
        self.strips: set[fx.Node] = set()
        self.uses: dict[fx.Node, set[Use]] = defaultdict(set)
        self.cost = 0.0
        self._depth: dict[fx.Node, int] = defaultdict(int)  # Of fused tiles, up to a nest's owner.
        nodes = list(g.walk(program.graph))
        self.place = {node: n for n, node in enumerate(nodes)}
        self._loops = {body: node for node in nodes if (body := g.body(node))}
        ends = (x.target in (*ops.STORES, ops.loop) or x.op == "output" for x in nodes)
        self._stretch = dict(zip(nodes, itertools.accumulate(ends, initial=0)))
        self._natural: dict[fx.Node, str | None] = {}
        for node in nodes:
            if g.is_tile(node) or node.target in ops.STORES:
                self._natural[node] = self._natural_axis(node)
        for node in reversed(nodes):
            self._visit(node)

    def __str__(self) -> str:
        how = dict.fromkeys(self.windows, "as a window") | dict.fromkeys(self.strips, "in strips")
        return "".join(
            f"{node.target}: {node.meta['type']} "
            f"{how.get(node, 'stored')} along {', '.join(axes)}\n"
            for node, axes in reversed(self.layouts.items())
        )

    def width(self, axis: str) -> int:
        """The elements of a vector along `axis`: two registers, which hides their latency."""
        return self.lanes * (1 if self.program.extents[axis] <= self.lanes else 2)

    def preferred(self, axes: Iterable[str | None]) -> str | None:
        return min(filter(None, axes), key=self.order.index, default=None)

    def end(self, body: fx.Graph) -> int:
        return self.place[next(iter(reversed(body.nodes)))]

    def last_use(self, node: fx.Node) -> int:
        """A use inside a loop lasts until the loop's end."""

        def place(owner: fx.Node) -> int:
            found, region = self.place[owner], owner.graph
            while region is not node.graph:
                found, region = self.end(region), self._loops[region].graph
            return found

        return max((place(use.owner) for use in self.uses[node]), default=self.place[node])

    def updates_in_place(self, carried: fx.Node, update: fx.Node) -> bool:
        """Whether `update` may be computed straight into the buffer of `carried`."""
        if update.graph is not carried.graph or update not in self.along or update in self.windows:
            return False
        if self.layouts[update][0] != self.layouts[carried][0]:
            return False
        if update.target in (ops.reduce, ops.diagonal_sums):
            return self.last_use(carried) < self.place[update]
        multiplied = update.target is ops.mma and carried in g.args(update)[:2]
        return not multiplied and self.last_use(carried) <= self.place[update]

    def _natural_axis(self, node: fx.Node) -> str | None:
        """The axis along which `node` is cheapest to compute, or None if any will do."""
        axes = spanned(node)
        if node.target is ops.mma and self._takes_strips(node):
            self.strips.add(matrix := g.args(node)[1])
            self.place[matrix] = self.place[node]
            rows, columns = sorted(axes, key=lambda axis: axis in ops.axes(matrix))
            return columns if self.program.extents[rows] < _FEW_ROWS else rows
        if node.op == "placeholder" or node.target in (ops.result, ops.mma):
            return self.preferred(axes)
        if node in self.indexing.toeplitz:
            return None
        if node.target is pairs:
            value, axis, halved = g.args(node)
            return halved if self._natural[value] == axis else self._natural[value]
        if node.target in (ops.read, *ops.STORES):
            runs = [axis for axis in axes if self.indexing.run_step(node, axis)]
            if runs:
                return self.preferred(runs)
        found = self.preferred(
            self._natural[x] for x in tile_operands(node) if len(ops.axes(x)) > 1
        )
        if node.target is ops.diagonal_sums:
            return self.preferred(ops.axes(node))
        if node.target is ops.reduce and found not in ops.axes(node):
            return self.preferred(ops.axes(node))
        return found

    def _takes_strips(self, node: fx.Node) -> bool:
        """Whether it is `mma(a[M, K], b[N, K])` of a long K, along which both lie."""
        (a, b, _), extents = g.args(node), self.program.extents
        axis, over = self._natural[b], ops.contracted(*g.args(node))
        if axis is None or over != (axis,) or self._natural[a] != axis:
            return False
        if {len(ops.axes(x)) for x in (a, b, node)} != {2} or ops.axes(a) == ops.axes(b):
            return False
        depth = extents[axis] * (2 if b.target is pairs else 1)
        whole = depth % STRIP_STEP == 0 and axis not in self.program.division.workgroup
        movable = len(b.users) == 1 and self._stretch[b] == self._stretch[node]
        return depth >= _LONG_SUM and whole and movable and is_pointwise(b)

    def _visit(self, node: fx.Node) -> None:
        if node.target is ops.loop or node.op == "output":
            for value in g.args(node)[2 if node.target is ops.loop else 0]:
                self._use(value, Use(node, self.preferred(ops.axes(value)), len(ops.axes(value))))
        elif node.target is ops.atomic_add:
            self._nest(node, None)
        elif node.target is ops.write:
            self._nest(node, self._natural[node] or self.preferred(spanned(node)))
        elif node.target is ops.reduce or (g.is_tile(node) and ops.axes(node)):
            self._visit_tile(node)

    def _visit_tile(self, node: fx.Node) -> None:
        wanted = sorted({use.along for use in self.uses[node] if use.along})
        if not self.uses[node] and ops.axes(node) and node.op != "placeholder":
            return  # Windows compute their operands themselves.
        if not self._is_stored(node):
            for operand, use in itertools.product(tile_operands(node), self.uses[node]):
                self._use(operand, use)
                self._depth[operand] = max(self._depth[operand], self._depth[node] + 1)
            return
        own = self._natural[node] or self.preferred(wanted or ops.axes(node))
        if own is not None:
            self.layouts[node] = [own, *(axis for axis in wanted if axis != own)]
            self.cost += sum(_TRANSPOSE * self._work(node, x) for x in self.layouts[node][1:])
        if node in self.indexing.toeplitz:
            self.windows.add(node)
        elif node.target in (ops.reduce, ops.diagonal_sums):
            value, *pair = g.args(node)[:3]
            choices = pair if node.target is ops.diagonal_sums else ops.axes(value)
            natural = self._natural[value]
            along = natural if natural in choices else self.preferred(choices)
            self._nest(node, along)
            if along not in ops.axes(node):
                self.cost += _HORIZONTAL * self._work(node, None, ops.axes(node))
        elif node.op != "placeholder" and node.target is not ops.result:
            self._nest(node, own)

    def _is_stored(self, node: fx.Node) -> bool:
        uses = self.uses[node]
        if node.op == "placeholder" or node.target in _ALWAYS_STORED:
            return True
        if node.target is ops.read and g.name(node.args[0]) in self.indexing.written:
            return True
        for owner in (use.owner for use in uses):
            if owner.target is ops.mma and (node in owner.args[:2] or node.target is ops.read):
                return True
        if node.target is ops.broadcast or node in self.indexing.cheap:
            return False
        if len(uses) != 1 or node in self.indexing.toeplitz or self._depth[node] >= LONGEST_FUSION:
            return True
        ((owner, along, rank),) = uses
        return (
            self._stretch[owner] != self._stretch[node]  # Memory or a carried value may change.
            or rank > len(ops.axes(node))
            or self._natural[node] not in (None, along)
            or owner.target is ops.atomic_add  # Its nest is not vectorised.
            or (owner.op == "output" and node in g.args(owner)[0])
        )

    def _nest(self, node: fx.Node, along: str | None) -> None:
        self.along[node] = along
        summed = ops.contracted(*g.args(node)) if node.target is ops.mma else ()
        self.cost += self._work(node, along, spanned(node) + summed)
        if node.target is pairs and along == node.args[2]:
            along = g.args(node)[1]
        matrix = g.args(node)[1] if summed else None
        lengthwise = matrix in self.strips and along in ops.axes(matrix)
        for operand in tile_operands(node):
            axis = summed[0] if lengthwise and operand in node.args[:2] else along
            self._use(operand, Use(node, axis, len(spanned(node))))

    def _use(self, node: fx.Node, use: Use) -> None:
        if ops.axes(node):
            self.uses[node].add(use if use.along in ops.axes(node) else use._replace(along=None))

    def _work(self, node: fx.Node, along: str | None, axes: Axes | None = None) -> float:
        """The vector steps of a nest over `axes`, for each time that `node` runs."""
        extents, region = self.program.extents, node.graph
        steps = math.prod(
            round_up(extents[axis], self.width(axis)) / self.lanes
            if axis == along
            else extents[axis]
            for axis in (ops.axes(node) if axes is None else axes)
        )
        while region in self._loops:
            steps, region = steps * _STEPS_OF_A_LOOP, self._loops[region].graph
        return steps


_ALWAYS_STORED = (ops.result, ops.mma, ops.reduce, ops.cumsum, ops.diagonal_sums)
