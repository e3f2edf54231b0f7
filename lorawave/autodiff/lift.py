"""Turns a traced kernel into a graph of whole tensors.

No result may depend on a tile size that the author left open. So the kernel means what it computes
with a single tile, in which each loop takes one step. That turns any right recurrence into its
closed form, with no pattern to match:

    new_top = maximum(top, max(score, N))                   top = max(score, N)
    total = total * exp(top - new_top) + sum(...)     ->    total = sum(exp(score - top), N)

A loop whose tiles do matter must only add to what it carries, or only take maxima or minima.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import fx

from lorawave.autodiff import tensors as t
from lorawave.autodiff.tensors import STEP, Nodes
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.errors import Location
from lorawave.dsl.invariance import dependent_store, unproven
from lorawave.dsl.types import Axes, TileType, i1, i32, i64, union


class Store(NamedTuple):
    memory: str
    indices: Nodes
    value: fx.Node
    guards: Nodes
    hints: Nodes
    adds: bool
    location: Location | None


class _Loop(NamedTuple):
    axis: str
    valid: Nodes  # Which positions lie between its bounds.
    runs: Nodes  # Whether it takes a step, or on a stepped axis this step.


def lift(program: g.Program) -> Lifted:
    """A tile size that the author fixed is kept, unless it is sure not to matter."""
    divided = program.division.tile_sizes
    doubts = {axis: unproven(program, axis) for axis in divided}
    fixed = (axis for axis, size in divided.items() if isinstance(size, int))
    stepped = frozenset(x for x in fixed if any(y.target in ops.STORES for y in doubts[x]))
    lifted = Lifted(program, stepped, doubts)
    free = {axis for axis in lifted.recurrent if not dependent_store(program, axis)}
    return Lifted(program, stepped - free, doubts) if free else lifted


class Lifted:
    """`large` are the axes that a derived kernel may divide. Tiles hold the others whole.

    `savable` maps the values that the forward pass could save to their traced nodes. Those that are
    `doubted` might depend on the tiles of a loop.
    """

    def __init__(
        self, program: g.Program, stepped: frozenset[str], doubts: Mapping[str, set[fx.Node]]
    ) -> None:
        self.program, self.stepped, self.b = program, stepped, t.Tensors()
        self.recurrent: set[str] = set()  # Stepped axes whose loops are no plain sums.
        divided = program.division.tile_sizes
        self.stores: list[Store] = []
        self._new: dict[fx.Node, Any] = {}
        self._loops: list[_Loop] = []
        # For a tile that a stepped loop carried along its own axis: that axis, and its reduction.
        self._gathered: dict[tuple[fx.Node, ops.Op], tuple[str, fx.Node]] = {}
        self._guards: Nodes = ()
        self._hints: Nodes = ()
        parameters = [
            self.b.parameter(g.name(x), x.meta["type"]) for x in g.parameters(program.graph)
        ]
        self._region(program.graph, parameters)

        tiles = (x for x in g.walk(program.graph) if g.is_tile(x))
        fixed = [
            x for x in tiles if x.graph is not program.graph or x.target in (ops.mma, ops.cumsum)
        ]
        self.rows = t.without(program.held, union(*(ops.axes(y) for x in fixed for y in _own(x))))
        self.large = frozenset(self._whole(divided)).difference(self.stepped).union(self.rows)
        partial = {x for a in t.without(program.division.workgroup, stepped) for x in doubts[a]}
        self.doubted = {axis: doubts[axis] for axis in t.without(program.division.tiled, stepped)}
        self.savable = {
            new: x
            for x in g.statements(program.graph)
            if self._ends_sum(x) and x not in partial and t.is_float(new := self._new[x])
        }

    def outer(self, *nodes: fx.Node) -> frozenset[str]:
        return self.large.intersection(axis for x in nodes for axis in ops.axes(x))

    def is_long(self, node: fx.Node) -> bool:
        """Whether it is a sum that takes a loop."""
        return not self.large.isdisjoint(t.over(node))

    def place(self, axis: str) -> fx.Node:
        return self.b.emit(t.position, axis, self._whole([axis]))

    def number(self, axis: str) -> fx.Node:
        return self.b.emit(t.position, axis + STEP, (axis + STEP,))

    def is_unit(self, axis: str) -> bool:
        return self.program.division.tile_sizes.get(axis.removesuffix(STEP)) == 1

    def is_plain(self, memory: str, indices: Nodes) -> bool:
        return indices == tuple(map(self.place, self.program.memories[memory].axes))

    def covers(self, memory: str) -> bool:
        """Whether the kernel is sure to write every element, and reads none."""
        whole = (
            x for x in self.stores if not (x.adds or x.guards or x.hints) and x.memory == memory
        )
        reads = (x for x in g.walk(self.program.graph) if x.target is ops.read)
        unread = all(g.name(x.args[0]) != memory for x in reads)
        first = next(x for x in self.stores if x.memory == memory)
        return unread and not first.adds and any(self.is_plain(memory, x.indices) for x in whole)

    def _ends_sum(self, node: fx.Node) -> bool:
        if node.target is ops.result:
            whole = set(ops.axes(node)).isdisjoint(self.program.division.tiled)
            return whole and g.literal(self._new[node]) is None
        return node.target is ops.reduce and self.is_long(self._new[node])

    def _is_single(self, value: fx.Node, over: Axes) -> bool:
        """Whether this reduces the one position of a tile of one element."""
        axis, *others = over
        return (
            not others and axis in self.stepped and self.is_unit(axis) and value is self.place(axis)
        )

    def _whole(self, axes: Any) -> Axes:
        return union(axes, (x + STEP for x in self.stepped.intersection(axes)))

    def _region(self, region: fx.Graph, arguments: Any) -> list[fx.Node]:
        self._new.update(zip(g.parameters(region), arguments))
        for node in g.statements(region):
            self.b.location = g.location(node)
            self._new[node] = self._visit(node)
        return [self._new[node] for node in g.yields(region)]

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        outer = list(self._loops), self._guards, self._hints
        yield
        self._loops, self._guards, self._hints = outer

    def _visit(self, node: fx.Node) -> Any:
        b, new = self.b, g.map_nodes(node.args, self._new.get)
        match node.target:
            case ops.self_index:
                return self.place(new[0])
            case ops.tile_index:
                return self.number(new[0])
            case ops.reduce if self._is_single(new[0], new[2]):
                return self.number(new[2][0])
            case ops.tile_size if new[0] in self.stepped:
                return b.constant(self.program.division.tile_sizes[new[0]], i64)  # type: ignore[arg-type]
            case ops.tile_size:
                return b.apply(ops.maximum, b.emit(ops.size, new[0]), 1)
            case ops.broadcast:
                return b.spread(new[0], self._whole(new[1]))
            case ops.reduce:
                value, combine, over = new
                if (found := self._gathered.get((value, combine))) and found[0] in over:
                    value, over = found[1], t.without(over, found[:1])
                value = self._inside(value, over, ops.identity(combine, ops.dtype(value)))
                return b.folded(value, combine, over, self._hints)
            case ops.cumsum if new[1] in self.stepped or new[1] in self.program.held:
                return b.emit(ops.cumsum, self._inside(new[0], new[1:2], 0), *new[1:])
            case ops.cumsum:
                why = f"this cumsum runs across tiles of {new[1]}. Hold {new[1]} whole."
                return self._unknown(node.meta["type"], why, new[0])
            case ops.mma:
                over = ops.contracted(*g.args(node))
                left, right = (self._inside(x, over, 0) for x in new[:2])
                return b.emit(ops.add, new[2], b.emit(t.product, left, right, over, self._hints))
            case ops.read if (name := g.name(new[0])) in self.program.written:
                why = f"this reads '{name}', which the kernel also writes. Compute the value again."
                return self._unknown(node.meta["type"], why, *(x.at for x in new[1]))
            case ops.write | ops.atomic_add:
                return self._store(node, *new)
            case ops.iterate:
                return self._loop(node, *new)
            case ops.result:
                return new[0][new[1]]
            case ops.conditional:
                with self._scope():
                    self._guards += t.conjuncts(new[0])
                    self._hint(g.args(node)[0])
                    return self._region(new[1], ())
            case ops.matters:
                return self._hint(g.args(node)[0])
            case ops.shortcut:
                return b.spread(b.constant(False, i1), ops.axes(new[0]))
        if g.is_elementwise(node) or node.target in (ops.constant, ops.size, ops.read):
            return b.emit(g.op(node), *new)
        given = map(self._new.__getitem__, node.all_input_nodes)
        return self._unknown(node.meta["type"], f"{node.target} has no derivative.", *given)

    def _unknown(self, kind: TileType, why: str, *sources: fx.Node) -> fx.Node:
        axes = union(self._whole(kind.axes), *map(ops.axes, sources))
        return self.b.emit(t.unknown, TileType(axes, kind.dtype), why, True, *sources)

    def _inside(self, value: fx.Node, axes: Axes, fill: float) -> fx.Node:
        bounds = [x for loop in self._loops if loop.axis in axes for x in loop.valid]
        return self.b.masked(value, bounds, fill)

    def _store(self, node: fx.Node, memory: Any, indices: Any, value: Any, mask: Any) -> None:
        places, adds = tuple(x.at for x in indices), node.target is ops.atomic_add
        guards, own = (
            self._guards + t.conjuncts(mask),
            union(*map(ops.axes, (*places, value, mask))),
        )
        for loop in self._loops:
            guards += loop.valid if loop.axis in own else loop.runs
            if adds and loop.axis in self.stepped:
                value = self.b.spread(value, [loop.axis + STEP])
        if not adds and (
            lost := t.without(ops.axes(value), union(*map(ops.axes, places + guards)))
        ):
            why = f"each tile of {t.real(lost)[0]} writes over the last. Write after the loop."
            value = self._unknown(value.meta["type"], why, value)
        store = Store(g.name(memory), places, value, guards, self._hints, adds, g.location(node))
        self.stores.append(store)

    # Loops

    def _loop(self, node: fx.Node, axis: str, start: Any, stop: Any, inits: Any, body: Any) -> Any:
        b, place, end = self.b, self.place(axis), self.b.emit(ops.size, axis)
        bounds = [(ops.le, 1)] * (g.literal(start) != 0) + [(ops.lt, 2)] * (stop is not end)

        def test(op: ops.Op, bound: fx.Node) -> fx.Node:
            return b.emit(op, *((bound, place) if op is ops.le else (place, bound)))

        valid = tuple(test(op, self._new[g.args(node)[n]]) for op, n in bounds)
        if axis in self.stepped:
            count = b.folded(b.masked(b.constant(1, i32), valid), ops.maximum, (axis,))
            runs = (b.apply(ops.lt, 0, count),) * bool(valid)
        else:
            runs = (b.emit(ops.lt, b.apply(ops.maximum, start, 0), b.emit(ops.minimum, stop, end)),)
        with self._scope():
            self._loops.append(loop := _Loop(axis, valid, runs))
            local = ((op, self._in_tile(g.args(node)[n])) for op, n in bounds)
            self._hints += tuple(test(op, bound) for op, bound in local if bound)
            if axis in self.stepped:
                return self._summed(loop, inits, body)
            results = self._region(body, inits)
        for n in (n for n, init in enumerate(inits) if axis in ops.axes(init)):
            for inside in valid:
                results[n] = b.emit(ops.select, inside, results[n], inits[n])
        return results

    def _summed(self, loop: _Loop, inits: Nodes, body: fx.Graph) -> list[fx.Node]:
        b, line, steps = self.b, self.b.location, (loop.axis + STEP,)
        why = (
            f"each step of the loop over {loop.axis} needs the steps before it. Only sums, maxima, "
            "minima, and recurrences whose result is the same for every tile size can be derived."
        )
        # The numbers keep apart two values with the same start.
        before = [
            self._unknown(x.meta["type"], why, x, b.constant(len(b.graph.nodes), i64))
            for x in inits
        ]
        updates, results = self._region(body, before), []
        b.location = line
        used = (x for x in t.cone(*inits, *updates) if x.target in (ops.read, t.unknown))
        sources = [x for x in used if x not in before]
        for init, old, new in zip(inits, before, updates):
            combine, terms = self._terms(old, new)
            plain = combine is not None and set(before).isdisjoint(t.cone(*terms))
            if combine and plain and loop.axis not in ops.axes(init):
                results.append(self._total(combine, init, terms, loop.runs, steps))
                continue
            kind = TileType(t.without(ops.axes(new), steps), ops.dtype(new))
            results.append(
                b.emit(t.unknown, kind, why, False, *sources, b.constant(len(b.graph.nodes), i64))
            )
            start = g.literal(init)
            if combine and plain and start is not None and (start == 0 or combine is not ops.add):
                own = self._whole([loop.axis])
                total = self._total(combine, g.bare(init), terms, loop.valid, own)
                self._gathered[results[-1], combine] = (
                    loop.axis,
                    b.spread(total, t.without(kind.axes, own)),
                )
            else:
                self.recurrent.add(loop.axis)
        return results

    def _total(
        self, combine: ops.Op, init: fx.Node, terms: list[fx.Node], valid: Nodes, over: Axes
    ) -> fx.Node:
        b = self.b
        total = b.converted(init, ops.dtype(terms[0])) if terms else init
        for term in terms:
            term = b.masked(term, valid, ops.identity(combine, ops.dtype(term)))
            total = b.emit(combine, total, b.folded(term, combine, over, self._hints))
        return b.converted(total, ops.dtype(init))

    def _terms(self, old: fx.Node, new: fx.Node) -> tuple[ops.Op | None, list[fx.Node]]:
        """How a step changes a carried value, if it only combines it with other terms."""
        combines, terms = set[ops.Op](), []
        while new is not old:
            uses = [x for x in t.operands(new) if old in t.cone(x)]
            others = [x for x in t.operands(new) if x not in uses]
            rounds = new.target is ops.cast and t.is_float(new) and all(map(t.is_float, uses))
            if len(uses) != 1:
                return None, []
            if new.target is ops.sub and new.args[0] is uses[0]:
                combines.add(ops.add)
                terms.append(self.b.emit(ops.neg, *others))
            elif new.target in (ops.add, ops.maximum, ops.minimum):
                combines.add(g.op(new))
                terms += others
            elif not (rounds or new.target is ops.broadcast):
                return None, []
            new = uses[0]
        return (None, []) if len(combines) > 1 else (next(iter(combines), ops.add), terms)

    # Hints

    def _hint(self, condition: fx.Node) -> None:
        parts = map(self._in_tile, t.conjuncts(condition))
        self._hints += tuple(x for x in parts if x and t.is_cheap(x))

    def _in_tile(self, root: fx.Node) -> fx.Node | None:
        """A traced integer as the tiles of any kernel can compute it, if they can."""
        found: dict[fx.Node, Any] = {}
        for x in g.postorder(root, lambda x: x.all_input_nodes if g.is_tile(x) else ()):
            new = self._new[x]
            if not g.is_tile(x) or not any(y.target in (*t.SUMS, t.unknown) for y in t.cone(new)):
                found[x] = new
            elif x.target is ops.reduce:
                value, combine, over = g.map_nodes(x.args, found.get)
                # In tiles of one it is the value itself, which a loop over either axis can solve.
                read = any(y.target is ops.read for y in t.cone(value))
                local = read or not self.stepped.isdisjoint(over)
                found[x] = self.b.emit(t.in_tile, value, combine, over) if local else value
            elif g.is_elementwise(x):
                found[x] = self.b.emit(g.op(x), *g.map_nodes(x.args, found.get))
            else:
                return None
        return found[root]


def _own(node: fx.Node) -> list[fx.Node]:
    return [node, *(x for x in node.all_input_nodes if g.is_tile(x))]
