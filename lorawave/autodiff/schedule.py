"""Divides the backward pass's stores among kernels.

A store's own axes go to workgroups, and the axes of its sums become loops. Whatever it needs is
computed again where it is used, with three exceptions that go through memory: what the forward pass
saved, a sum that cannot run there, and work that the steps of a product's loop would repeat in
every workgroup. Stores with the same workgroups share a kernel.

For attention that gives one kernel by queries, which also leaves each row's sum, and one by keys.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import fx

from lorawave.autodiff import tensors as t
from lorawave.autodiff.lift import Lifted, Store
from lorawave.autodiff.tensors import Nodes
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import Axes, MemoryType, union

Levels = tuple[frozenset[str], ...]  # The axes that exist in a kernel, then in each inner loop.

_MOVES = ops.read, ops.cast, ops.broadcast, ops.select


class Job(NamedTuple):
    """A store, in workgroups over `grid` and in loops over `loops`. It may keep a `node`."""

    store: Store
    node: fx.Node | None
    grid: frozenset[str]
    loops: Axes = ()
    held: frozenset[str] = frozenset()  # Large axes that its tiles hold whole.


@dataclasses.dataclass
class Launch:
    jobs: list[Job]

    def takes(self, job: Job, needs: set[str]) -> bool:
        """A job may use another's result only from registers."""
        first, own = self.jobs[0], [x for x in self.jobs if x.store.memory in needs]
        whole = (x.node for x in own if x.node and not (x.store.adds or x.loops))
        direct = sum(x.target is not t.pinned for x in whole) == len(own)
        return direct and (job.grid, job.held) == (first.grid, first.held)


class Schedule:
    """`kept` names the memory of each value that is read back. `forward` has those it could save.

    Before the first launch, the memories in `sums` must hold zeros.
    """

    def __init__(
        self,
        lifted: Lifted,
        stores: Sequence[Store],
        forward: Mapping[fx.Node, str],
        deterministic: bool,
    ) -> None:
        self.lifted, self.deterministic, self.kept = lifted, deterministic, dict(forward)
        self._temporaries: dict[fx.Node, Store] = {}
        count = -1
        while count < len(self.kept):
            count, stored = len(self.kept), list(self._temporaries.items())
            jobs = [self._job(x, None) for x in stores] + [self._job(x, node) for node, x in stored]
            needs = {job: self._needs(job) for job in jobs}

        def sources(job: Job | None) -> Iterable[Job]:
            if job is None:
                return sorted(jobs[: len(stores)], key=lambda x: x.store.adds)
            return [x for x in jobs if x.store.memory in needs[job]]

        self.launches: list[Launch] = []
        for job in filter(None, g.postorder(None, sources)):
            self._place(job, needs[job])
        self.jobs = [job for launch in self.launches for job in launch.jobs]
        self.reads = {name for job in self.jobs for name in needs[job]}
        self.sums = {job.store.memory for job in self.jobs if job.store.adds}

    def kind(self, node: fx.Node) -> MemoryType:
        """Of the memory for a value. Axes that the kernel's memories have last come last."""
        axes, memories = t.real(ops.axes(node)), self.lifted.program.memories.values()
        ends = {
            x: max((m.axes.index(x) - len(m.axes) for m in memories if x in m.axes), default=0)
            for x in axes
        }
        alike = next((m.axes for m in reversed(memories) if set(axes) <= set(m.axes)), None)
        order = sorted(axes, key=alike.index if alike else ends.__getitem__)
        return MemoryType(tuple(order), ops.dtype(node))

    def nest(self, axes: Iterable[str]) -> Axes:
        """The order of loops: those that take one element at a time go outside."""
        return tuple(
            sorted(axes, key=lambda x: (not self.lifted.is_unit(x), not x.endswith(t.STEP), x))
        )

    def _place(self, job: Job, needs: set[str]) -> None:
        after = [
            n for n, x in enumerate(self.launches) if any(y.store.memory in needs for y in x.jobs)
        ]
        open_ = (x for x in self.launches[max(after, default=0) :] if x.takes(job, needs))
        if (launch := next(open_, None)) is None:
            self.launches.append(launch := Launch([]))
        launch.jobs.append(job)

    # A job's nest

    def _job(self, store: Store, node: fx.Node | None) -> Job:
        lifted, division = self.lifted, self.lifted.program.division
        value = store.value
        if self._is_thin(value) and (node is not None or value not in self.kept):
            store = store._replace(adds=True)
        while store.adds and self._is_sum(value) and (value is node or value not in self.kept):
            if not set(t.over(value)).isdisjoint(union(*map(ops.axes, store.indices))):
                break
            hints = store.hints + g.args(value)[-1]
            store = store._replace(value=(value := g.args(value)[0]), hints=hints)
        axes = lifted.outer(value, *store.indices) | (lifted.outer(node) if node else set())
        own = self._inline(value, node)
        sums = [x for x in own if lifted.is_long(x)]
        if store.adds and not sums and (store.hints or any(x.target is t.product for x in own)):
            loops = {x for x in axes if x.removesuffix(t.STEP) in division.tiled}
            return Job(store, node, axes - loops, self.nest(loops))
        for total in () if store.adds else (x for x in sums if x is not node):
            across, rest = lifted.large.intersection(t.over(total)), lifted.outer(total)
            if rest and rest | across == axes and total.target is t.fold:
                held = across.intersection(lifted.rows)
                return Job(store, node, rest, self.nest(across - held), held)
        return Job(store, node, axes)

    def _is_sum(self, node: fx.Node) -> bool:
        return node.target is t.fold and g.args(node)[1] is ops.add and t.is_float(node)

    def _is_thin(self, node: fx.Node) -> bool:
        """A sum over the forward's workgroups with few results. It needs workgroups of its own."""
        spread = not set(t.real(t.over(node))).isdisjoint(self.lifted.program.division.workgroup)
        few = len(self.lifted.outer(node)) <= 1 and self.lifted.is_long(node)
        return self._is_sum(node) and spread and few and not self.deterministic

    def _inline(self, root: fx.Node, own: fx.Node | None = None) -> list[fx.Node]:
        """What computing `root` takes, down to its long sums."""
        kept = self.kept.keys() - {own}
        ends = kept | {x for x in t.cone(root, ends=kept) if self.lifted.is_long(x)}
        return [x for x in t.cone(root, ends=ends) if x not in kept]

    # What goes through memory

    def _needs(self, job: Job) -> set[str]:
        """The memories that the job reads. It decides on temporaries as it meets them."""
        lifted, store, found = self.lifted, job.store, set[str]()
        levels = self._deeper((job.grid,), job.loops)
        queue = [(x, levels, False) for x in (store.value, *store.indices)]
        seen = set(queue)
        found |= self._for_hints(store.hints) if job.loops else set()
        while queue:
            node, levels, multiplying = queue.pop()
            axes = lifted.outer(node) - job.held
            depth = next(n for n, level in enumerate(levels) if axes <= level)
            levels = levels[: depth + 1]
            new = node is not job.node and node not in self.kept
            if new and self._is_kept(node, job, levels[-1], multiplying and depth > 0):
                self._keep(node)
            if node is not job.node and node in self.kept:
                found.add(self.kept[node])
                continue
            if node.target is t.unknown:
                raise t.refusal(node)
            found |= {g.name(node.args[0])} if node.target is ops.read else set()
            if loops := lifted.large.intersection(t.over(node)) - job.held:
                levels = self._deeper(levels, self.nest(loops))
                multiplying = node.target is t.product
                found |= self._for_hints(g.args(node)[-1])
            fresh = {(x, levels, multiplying): None for x in t.operands(node)}
            queue += [x for x in fresh if x not in seen]
            seen.update(fresh)
        return found

    def _for_hints(self, hints: Nodes) -> set[str]:
        for node in t.cone(*hints):
            if node.target is t.pinned and node not in self.kept:
                self._keep(node)
        used = t.cone(*hints, ends=self.kept)
        reads = {g.name(x.args[0]) for x in used if x.target is ops.read}
        return reads | {self.kept[x] for x in used if x in self.kept}

    def _deeper(self, levels: Levels, loops: Axes) -> Levels:
        for axis in loops:
            levels = *levels, levels[-1] | {axis}
        return levels

    def _is_kept(self, node: fx.Node, job: Job, level: frozenset[str], multiplying: bool) -> bool:
        repeats = level - self.lifted.outer(node)  # Here it would be computed again along these.
        if node.target is t.pinned:
            return True
        loops = self.lifted.large.intersection(t.over(node)) - job.held
        if loops and (repeats or not loops.isdisjoint(level)):
            return True
        if self._is_thin(node) and node is not job.store.value:
            return True
        if all(map(self.lifted.is_unit, repeats)) or not t.is_float(node):
            return False
        work = [x for x in self._inline(node) if t.is_float(x) and ops.axes(x)]
        if any(map(self.lifted.is_long, work)):
            return True
        return multiplying and any(x.target not in _MOVES for x in work)

    def _keep(self, node: fx.Node) -> None:
        name = self.kept[node] = f"temporary {len(self._temporaries)}"
        self._temporaries[node] = Store(name, (), node, (), (), False, g.location(node))
