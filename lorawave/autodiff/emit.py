"""Writes one launch of a schedule as a traced program, like any that an author could write."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from lorawave.autodiff import tensors as t
from lorawave.autodiff.schedule import Job, Launch, Schedule
from lorawave.autodiff.tensors import STEP, Nodes
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.constraints import Division
from lorawave.dsl.types import Axes, MemoryType, TileType, f32, i1, i64, union
from lorawave.passes.rewrite import Rewriter

Kinds = Mapping[str, MemoryType | TileType]

_PLACES = ops.self_index, ops.tile_index
SIZE = "size "  # Before an axis, it names a memory that is never read, but gives the axis's size.


def own_places(b: g.Builder, kind: MemoryType, axes: Axes) -> tuple[ops.Index, ...]:
    """Where a value lies in its memory. One for each tile lies at that tile's first place."""
    places = ((x, b.emit(ops.self_index, x)) for x in kind.axes)
    return tuple(
        ops.Index(at if x in axes else b.emit(ops.reduce, at, ops.minimum, (x,)))
        for x, at in places
    )


def _as(b: g.Builder, value: fx.Node, dtype: Any) -> fx.Node:
    return value if ops.dtype(value) == dtype else b.emit(ops.cast, value, dtype)


def _tile_axes(axes: Axes) -> Axes:
    return tuple(x for x in axes if not x.endswith(STEP))


def saving(program: g.Program, saved: Mapping[str, tuple[fx.Node, MemoryType]]) -> g.Program:
    """The forward kernel, which also writes these of its values to memories of these names."""
    copy = Rewriter(program)
    b, given = copy.b, g.parameters(program.graph)
    arguments = [b.parameter(g.name(x), x.meta["type"]) for x in given]
    memories = {name: b.parameter(name, kind) for name, (_, kind) in saved.items()}
    copy.new.update(zip(given, arguments))
    for node in g.statements(program.graph):
        copy.visit_all([node])
        for name, kind in ((k, kind) for k, (x, kind) in saved.items() if x is node):
            places = own_places(b, kind, ops.axes(node))
            value = _as(b, copy.new[node], f32)
            b.emit(ops.write, memories[name], places, value, b.constant(True, i1))
    return dataclasses.replace(program, name=f"{program.name}_saving", graph=b.finish())


class Emitter:
    """`kinds` has every argument that the program might take."""

    def __init__(self, schedule: Schedule, launch: Launch, kinds: Kinds) -> None:
        self.schedule, self.lifted, self.jobs = schedule, schedule.lifted, launch.jobs
        self.held = self.jobs[0].held
        self.kept = {
            x: name for x, name in schedule.kept.items() if all(x is not y.node for y in self.jobs)
        }
        self.b = g.Builder(frozenset(kinds) - {job.store.memory for job in self.jobs})
        self.arguments = {name: self.b.parameter(name, kind) for name, kind in kinds.items()}
        self.done: dict[fx.Node, fx.Node] = {}
        self.tiled: dict[str, None] = {}
        self.starts = self._starts()

    def program(self, name: str) -> g.Program:
        forward, grid = self.lifted.program, self.jobs[0].grid
        looped = [job for job in self.jobs if job.loops]
        self._scope(grid, [], [job for job in self.jobs if not job.loops], looped)
        graph = self.b.finish()
        order = [*forward.division.workgroup, *forward.division.tiled, *forward.held]
        if not any(x.target is ops.mma for x in g.walk(graph)):
            # Neighbouring workgroups then read on along a row, and add to different places.
            order = [x.axes[-1] for x in forward.memories.values() if x.axes[1:]] + order
        spread = sorted(t.real(grid), key=lambda x: (self.lifted.is_unit(x), order.index(x)))
        tiled, asked = t.real(self.tiled), forward.division.tile_sizes
        kept = (x for x in (*spread, *tiled) if x in self.lifted.stepped or asked.get(x) == 1)
        sizes = dict.fromkeys((*spread, *tiled)) | {x: asked[x] for x in kept}
        used = union(*(ops.axes(x) for x in g.walk(graph) if g.is_tile(x)))
        self._drop_unused(
            graph, {*used, *sizes, *(g.args(x)[0] for x in g.walk(graph) if x.target is ops.size)}
        )
        division = Division(tuple(spread), tiled, sizes, ())
        return g.Program(
            name, graph, division, t.without(used, sizes), forward.exact, forward.location
        )

    def _drop_unused(self, graph: fx.Graph, axes: set[str]) -> None:
        """An argument stays if it is used, or if it is the last to give an axis's size."""
        given = list(self.arguments.values())
        axes = axes.difference(*(ops.axes(x) for x in given if x.users))
        for node in given:
            if not node.users and g.name(node) not in [SIZE + axis for axis in axes]:
                graph.erase_node(node)

    # Loops

    def _loops(self, node: fx.Node) -> Axes:
        loops = () if node in self.kept else self.lifted.large.intersection(t.over(node))
        return self.schedule.nest(set(loops) - self.held)

    def _starts(self) -> dict[fx.Node, fx.Node]:
        """A product that is only added to another's result starts from that, to save registers."""
        roots = [x for job in self.jobs for x in _uses(job)]
        nodes, found = self._cone(roots), {}
        users = Counter([*roots, *(y for x in nodes if x not in self.kept for y in t.operands(x))])
        for node in (x for x in nodes if x.target is ops.add and x not in self.kept):
            for total, other in (g.args(node), g.args(node)[::-1]):
                alone = users[total] == 1 and ops.axes(total) == ops.axes(node)
                beside = any(
                    x.target is t.product and x not in self.kept for x in self._cone([other])
                )
                if total.target is t.product and self._loops(total) and alone and beside:
                    found[total] = other
                    break
        return found

    def _cone(self, nodes: Sequence[fx.Node]) -> list[fx.Node]:
        found = t.cone(*nodes, ends=self.kept.keys() | self.done.keys())
        return [x for x in found if x not in self.done]

    def _ready(self, level: frozenset[str], nodes: Sequence[fx.Node]) -> list[fx.Node]:
        """What these nodes need that exists at this level already."""
        return [x for x in self._cone(nodes) if self.lifted.outer(x) - self.held <= level]

    def _scope(
        self,
        level: frozenset[str],
        nodes: Sequence[fx.Node],
        here: Sequence[Job],
        deeper: Sequence[Job] = (),
    ) -> None:
        """Computes what it can of `nodes`, and does the jobs. Sums that can, share a loop."""
        wanted = [*nodes, *(x for job in (*here, *deeper) for x in _uses(job))]
        deeper = list(deeper)
        while (sums := [x for x in self._ready(level, wanted) if self._loops(x)]) or deeper:
            groups = defaultdict[Axes, list[Any]](list)
            waiting: list[Job | fx.Node] = [*sums, *deeper]
            for each in waiting:
                uses = _uses(each) if isinstance(each, Job) else self._before(each)
                if set(sums).isdisjoint(self._cone(uses)):
                    groups[each.loops if isinstance(each, Job) else self._loops(each)].append(each)
            axes, members = next(iter(groups.items()))
            jobs = [x for x in members if isinstance(x, Job)]
            self._sum(level, axes, [x for x in members if not isinstance(x, Job)], jobs)
            deeper = [x for x in deeper if x not in jobs]
        # An addition's sum may take a barrier, which no later read could be moved above.
        added = self._cone([job.store.value for job in here if job.store.adds])
        reads = [x for x in added if x.target is ops.read or x in self.kept]
        self._compute(self._ready(level, reads))
        for job in here:
            self._compute(self._ready(level, _uses(job)))
            self._store(job)
        self._compute(self._ready(level, nodes))

    def _before(self, total: fx.Node) -> list[fx.Node]:
        return t.operands(total) + ([self.starts[total]] if total in self.starts else [])

    def _sum(self, level: frozenset[str], axes: Axes, sums: list[fx.Node], jobs: list[Job]) -> None:
        b = self.b
        uses = [*(y for x in sums for y in t.operands(x)), *(x for job in jobs for x in _uses(job))]
        every = [g.args(x)[-1] for x in sums] + [job.store.hints * job.store.adds for job in jobs]
        hints = [x for x in dict.fromkeys(every[0]) if all(x in group for group in every)]

        def nest(
            level: frozenset[str], axes: Axes, carried: Sequence[fx.Node]
        ) -> Sequence[fx.Node]:
            self._scope(level, uses, () if axes else jobs)
            if not axes:
                return [self._step(x, total) for x, total in zip(sums, carried)]
            (axis,), inner, outer = t.real(axes[:1]), level | {axes[0]}, dict(self.done)
            self.tiled[axis], b.location = None, g.location(uses[0])
            bounds = b.constant(0, i64), b.emit(ops.size, axis)
            with b.region() as body:
                values = [b.parameter("carried", x.meta["type"]) for x in carried]
                for hint in (x for x in hints if self._foresees(x, inner, axes[0])):
                    self._compute(self._cone([hint]))
                    b.emit(ops.matters, self.done[hint])
                b.finish(nest(inner, axes[1:], values))
            self.done = outer
            loop = b.emit(ops.iterate, axis, *bounds, tuple(carried), body)
            return [b.emit(ops.result, loop, n) for n in range(len(carried))]

        # Hints first meet what they read outside the loops, where bounds can use it.
        self._compute(self._ready(level, [*hints, *filter(None, map(self.starts.get, sums))]))
        totals = nest(level, axes, [self._start(x) for x in sums])
        self.done.update(zip(sums, totals))

    def _foresees(self, hint: fx.Node, level: frozenset[str], axis: str) -> bool:
        """Bounds cannot follow what only the loop's own steps read."""
        used, outer = t.cone(hint, ends=self.kept), self.lifted.outer
        reads = (x for x in used if x.target is ops.read or x in self.kept)
        return outer(hint) - self.held <= level and axis not in outer(*reads)

    # Values

    def _start(self, node: fx.Node) -> fx.Node:
        combine = g.args(node)[1] if node.target is t.fold else ops.add
        start = self.b.constant(ops.identity(combine, ops.dtype(node)), ops.dtype(node))
        start = self.done[self.starts[node]] if node in self.starts else start
        return self.b.spread(start, _tile_axes(ops.axes(node)))

    def _step(self, node: fx.Node, total: fx.Node | None) -> fx.Node:
        """One tile's share of a sum."""
        b, given = self.b, [self.done[x] for x in t.operands(node)]
        b.location = g.location(node)
        if node.target is t.product:
            return b.emit(ops.mma, *given, total or self._start(node))
        combine, axes = g.args(node)[1], _tile_axes(t.over(node))
        value = b.emit(ops.reduce, given[0], combine, axes) if axes else given[0]
        return b.emit(combine, total, value) if total else value

    def _compute(self, nodes: Sequence[fx.Node]) -> None:
        for node in nodes:
            self.b.location = g.location(node)
            self.done[node] = self._value(node)

    def _value(self, node: fx.Node) -> fx.Node:
        b = self.b
        if node in self.kept:
            memory = self.arguments[self.kept[node]]
            found = b.emit(ops.read, memory, own_places(b, memory.meta["type"], ops.axes(node)))
            return _as(b, found, ops.dtype(node))
        if node.op == "placeholder":
            return self.arguments[g.name(node)]
        if node.target in t.SUMS:
            return self._step(node, None)
        given = g.map_nodes(node.args, lambda x: self.done.get(x) or self.arguments[g.name(x)])
        match node.target:
            case t.position:
                op = ops.tile_index if given[0].endswith(STEP) else ops.self_index
                return b.emit(op, given[0].removesuffix(STEP))
            case ops.add if total := next((x for x in g.args(node) if x in self.starts), None):
                return self.done[total]
            case t.pinned:
                return given[0]
            case t.in_tile:
                return b.emit(ops.reduce, b.spread(given[0], given[2]), *given[1:])
            case ops.broadcast:
                return b.spread(given[0], _tile_axes(given[1]))
        return b.emit(g.op(node), *given)

    def _store(self, job: Job) -> None:
        b, store = self.b, job.store
        b.location = store.location
        memory, value = self.arguments[store.memory], self.done[store.value]
        places = tuple(ops.Index(self.done[x]) for x in store.indices)
        if job.node is not None:
            places = own_places(b, memory.meta["type"], ops.axes(job.node))
        if store.adds:
            moves = (x for x in g.ancestors(*(x.at for x in places)) if x.target in _PLACES)
            steps = t.real(x for x in job.grid if x.endswith(STEP))
            for axis in t.without(steps, (g.args(x)[0] for x in moves)):
                if axis not in ops.axes(value):  # Else one workgroup would add for all.
                    value = b.emit(ops.reduce, b.spread(value, [axis]), ops.maximum, (axis,))
            if extra := t.without(ops.axes(value), union(*(ops.axes(x.at) for x in places))):
                value = b.emit(ops.reduce, value, ops.add, extra)
        op, value = ops.atomic_add if store.adds else ops.write, _as(b, value, ops.dtype(memory))
        b.emit(op, memory, places, value, b.constant(True, i1))


def _uses(job: Job) -> Nodes:
    return job.store.value, *job.store.indices
