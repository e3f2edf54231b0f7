"""The software pipeliner: moves work between a loop's steps, and orders the work of each step.

Reads and products have a latency, which other work can hide. So they start as early as their
dependences allow, and what needs their results comes last.

A read that depends on the step's number alone can run one step *ahead*:

    loop: mma(read(a, step), ...)    ->    x = read(a, first)
                                           loop(x): y = read(a, step + 1); mma(x, ...); yield y

A copy into shared memory holds no registers, and so runs as many steps ahead as its ring has room.
Its barrier opens the step, unless products feed each other. Then it is better put between them,
where waves turn to elementwise work anyway. That takes a third slot, so that the next step's has
landed by then, or just one, which is refilled after the product that reads it.

The products that wait for no other form a *cluster*, and are issued together. One that does wait,
but only adds to a carried value, can run one step *behind*, in the next step's cluster:

    loop: s = mma(q, k); p = f(s); o = mma(p, v, o)
        ->    p = f(mma(q, k[first]))
              loop from first + 1: s = mma(q, k); o = mma(p, v[step - 1], o); p = f(s)
              o = mma(p, v[last - 1], o)

The prologue and the epilogue there are loops of at most one step. `synchronize` adds the waits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import fx

from lorawave.codegen.abi import ALIGNMENT, Specialization
from lorawave.codegen.gpu import ops as gpu
from lorawave.codegen.gpu.allocate import MAX_STAGES
from lorawave.codegen.gpu.analysis import registers
from lorawave.codegen.gpu.analysis.boxes import Boxes
from lorawave.codegen.gpu.analysis.products import follows_product, products
from lorawave.codegen.gpu.analysis.room import LIGHT, half_of_shared
from lorawave.codegen.gpu.configure import MARGIN, Configuration
from lorawave.codegen.gpu.hand_over import HandOver
from lorawave.codegen.targets import GpuTarget
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import f32, union
from lorawave.passes import Pass
from lorawave.passes.rewrite import Rewriter

_SMALL_SUMS = 64 * 256  # Elements: 64 registers in each thread of two warp groups.
_SHORT_ROW = 32  # Longer rows take the registers that a third slot's addresses need.
_LATENCY, _MOST_SLOTS = 700, 4  # A copy's clocks, and a ring's slots without a hint.


def passes(
    configuration: Configuration, spec: Specialization, target: GpuTarget
) -> tuple[list[Pass], list[Pass]]:
    """Work changes steps before loops are split. Other loops are ordered once masks are known."""

    def planner(program: g.Program) -> _Planner:
        return _Planner(program, spec, target, configuration)

    def hand_over(program: g.Program) -> g.Program:
        return HandOver(program, spec, target, configuration.threads).run()

    def pipeline(program: g.Program) -> g.Program:
        return _Expander(program, planner(program).across_steps).run()

    def cluster_products(program: g.Program) -> g.Program:
        return _Expander(program, planner(program).within_step).run()

    if not configuration.pipelined:
        return [], []
    if target.matrix.b is None:
        return [hand_over, pipeline], [cluster_products]
    return [pipeline], []


class _Schedule(NamedTuple):
    """Of a loop's body. A step runs `ahead`, `before`, `cluster`, `behind` and `after`.

    `ahead` is the next step's work, and `behind` the last step's, which takes `passed` from it.
    The reads of `ahead` that are `copied` go straight to shared memory, the others to registers.
    The former each have so many `slots`, and start the step unless each `follows` a product.
    """

    before: Sequence[fx.Node]
    cluster: Sequence[fx.Node] = ()
    after: Sequence[fx.Node] = ()
    behind: Sequence[fx.Node] = ()
    passed: Sequence[fx.Node] = ()
    ahead: Sequence[fx.Node] = ()
    copied: Sequence[fx.Node] = ()
    slots: int = 2
    follows: Sequence[fx.Node] = ()


def _dependents(body: fx.Graph, roots: Iterable[fx.Node]) -> set[fx.Node]:
    """`roots`, and the nodes of `body` that are computed from them."""
    found = set(roots)
    for node in g.statements(body):
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _products(body: fx.Graph) -> tuple[list[fx.Node], list[fx.Node]]:
    """Those that wait for no other product of the step, and those that do.

    One that only goes on with another's sum need not wait. One of an operand that was handed over
    does, for the others' registers.
    """
    mmas = [x for x in body.nodes if x.target is ops.mma]
    taken = [x for x in body.nodes if x.target is gpu.take_over]
    waiting, first = _dependents(body, mmas + taken), list[fx.Node]()
    for x in mmas:
        *factors, acc = g.args(x)
        if waiting.isdisjoint(factors) and (acc in first or acc not in waiting):
            first.append(x)
    return first, [x for x in mmas if x not in first]


def _totals(body: fx.Graph, updates: Iterable[fx.Node]) -> list[fx.Node]:
    """The carried values that `updates` replace."""
    return [g.parameters(body)[1 + g.yields(body).index(x)] for x in updates]


def _is_row(read: fx.Node) -> bool:
    return len(ops.axes(read)) == 1 and ops.dtype(read) == f32


def _is_innermost(body: fx.Graph) -> bool:
    return not any(x.target is ops.loop for x in body.nodes)


class _Planner:
    def __init__(
        self, program: g.Program, spec: Specialization, target: GpuTarget, chosen: Configuration
    ) -> None:
        self.program, self.target, self.chosen = program, target, chosen
        self.crowded = chosen.crowded
        self.ping_pong = chosen.threads == 2 * target.matrix.threads
        self.lone = (
            chosen.threads <= 4 * target.wave
        )  # One wave for each of a processor's quarters.
        self.boxes = Boxes(program, spec)

    def across_steps(self, body: fx.Graph) -> _Schedule:
        ahead, (behind, passed) = self.ahead(body), self.behind(body)
        moved = {*ahead, *behind, *(x for y in behind for x in g.args(y)[:2] if x not in passed)}
        nodes = [x for x in g.statements(body) if x not in moved]
        schedule = self.ordered(body, nodes, behind, passed) if behind else _Schedule(nodes)
        copied = list(filter(self.is_copied, ahead))
        slots, follows = self.rings(body, copied)
        return schedule._replace(ahead=ahead, copied=copied, slots=slots, follows=follows)

    def rings(self, body: fx.Graph, copied: list[fx.Node]) -> tuple[int, list[fx.Node]]:
        """Enough slots to hide memory's latency, and any product that each copy follows."""

        def count(*nodes: fx.Node) -> int:
            return math.prod(self.program.extents[a] for a in union(*map(ops.axes, nodes)))

        def nbytes(tiles: Iterable[fx.Node]) -> int:
            return sum(count(x) * ops.dtype(x).itemsize for x in tiles)

        if not copied or self.target.buffer_flags:  # AMD can only wait for all copies.
            return 2, []
        mmas, room = [x for x in body.nodes if x.target is ops.mma], self.target.shared_bytes
        fixed = {x for y in mmas for x in g.args(y)[:2] if not follows_product(x)} - set(copied)
        step, others, half = nbytes(copied), nbytes(fixed), half_of_shared(self.target)
        if hinted := self.program.division.stages:
            return max(2, min((room - others) // step, hinted, MAX_STAGES)), []
        first, waiting = _products(body)
        left = (half if self.lone else room) - 3 * step
        rows = (x for x in body.nodes if x.target is ops.read and _is_row(x))
        fits = self.chosen.light and all(count(x) <= _SHORT_ROW for x in rows)
        if waiting and fits and nbytes(fixed - self.resident()) <= left:
            return 3, first[-1:] * len(copied)
        # Two small workgroups hide each other's waits. For room, their products' copies take turns.
        apart = [list(x.users) for x in copied] == [[x] for x in mmas] and len(mmas) > 1
        narrow = self.lone and all(ops.dtype(x).itemsize == 2 for x in copied)
        if apart and narrow and step <= half - others < 2 * step:
            return 1, mmas
        clocks = sum(count(*g.args(x)) for x in mmas) / self.target.multiplies
        wanted = 1 + math.ceil(_LATENCY / max(clocks, 1))
        return max(2, min((2 * room // 3 - others) // step, wanted, _MOST_SLOTS)), []

    def resident(self) -> set[fx.Node]:
        found = products(self.program, self.target, self.chosen.threads)
        return registers.resident(self.boxes, found, self.chosen.free, MARGIN)[0]

    def is_copied(self, read: fx.Node) -> bool:
        """A wave's copy from a buffer takes whole kilobytes, and no load transposes them later."""
        box = self.boxes.box(read) if self.target.async_copy else None
        if box is None or box.tile.itemsize not in (2, 4):
            return False
        if not self.target.buffer_flags:
            return True
        tile, sums = (
            box.tile,
            (x.target is ops.mma and ops.contracted(*g.args(x)) for x in read.users),
        )
        whole = tile.rows * tile.width % (self.target.wave * ALIGNMENT) == 0
        return whole and box.memory in self.boxes.near() and set(sums) == {tile.order[1:]}

    def within_step(self, body: fx.Graph) -> _Schedule:
        """In a crowded kernel, a step that masks its products has no registers for a cluster."""
        nodes = g.statements(body)
        tiles = (x for x in nodes if x.target is ops.select and len(ops.axes(x)) > 1)
        masks = any(follows_product(x) and g.bare(g.args(x)[0]).graph is body for x in tiles)
        free = self.may_reorder(body) and not (masks and self.crowded)
        return self.ordered(body, nodes) if free and _products(body)[0][1:] else _Schedule(nodes)

    def may_reorder(self, body: fx.Graph) -> bool:
        """Whether it is yet to be ordered, and its operands show all of its dependences."""
        return not any(self.is_opaque(x) or x.target is gpu.mma_cluster for x in body.nodes)

    def is_opaque(self, node: fx.Node) -> bool:
        """A loop, or a read that a store may change."""
        reads = node.target is ops.read and g.name(node.args[0]) in self.boxes.written
        return reads or node.target is ops.loop

    def is_roomy(self, body: fx.Graph) -> bool:
        """Whether registers are left: its sums are small, and its other work is light."""
        tiles = [x for x in g.statements(body) if g.is_tile(x) and ops.axes(x)]
        reads = (x for x in tiles if x.target is ops.read and x not in self.boxes.operands)
        work = {x.target for x in tiles if len(ops.axes(x)) > 1 and g.is_elementwise(x)}
        extents, carried = self.program.extents, g.parameters(body)
        sums = sum(math.prod(extents[axis] for axis in ops.axes(x)) for x in carried[1:])
        small = self.ping_pong and not self.crowded and sums <= _SMALL_SUMS
        return small and work <= LIGHT and all(map(_is_row, reads))

    def ahead(self, body: fx.Graph) -> list[fx.Node]:
        """An innermost loop's operands, or under TMA its rows; an outer loop's single rows."""

        def pays(read: fx.Node) -> bool:
            if not _is_innermost(body):
                return len(axes := ops.axes(read)) == 1 and axes[0] in division.workgroup
            if self.target.tma:
                return _is_row(read) and bool(_products(body)[1]) and self.is_roomy(body)
            return read in self.boxes.feeding and bool(self.boxes.box(read))

        (counter, *carried), division = g.parameters(body), self.program.division
        slow = [x for x in body.nodes if x.target is ops.mma or self.is_opaque(x)]
        known = _dependents(body, [counter]) - _dependents(body, [*carried, *slow])
        reads = [x for x in body.nodes if x in known and x.target is ops.read and pays(x)]
        return [] if division.stages == 1 else reads

    def behind(self, body: fx.Graph) -> tuple[list[fx.Node], list[fx.Node]]:
        """All the products that wait for others, or none, and the operand that they are passed.

        Registers are set aside for one such operand. Each other must be a TMA load that nothing
        else uses, or it would hold its slot for two steps.
        """
        cluster, waiting = _products(body)
        stores = any(x.target in ops.STORES for x in body.nodes)
        if self.target.matrix.b is not None or stores or not self.may_reorder(body):
            return [], []
        if not all(len(x.users) == g.yields(body).count(x) == 1 for x in waiting):
            return [], []
        factors = [x for product in waiting for x in g.args(product)[:2]]
        loads = {x for x in factors if len(x.users) == 1 and self.boxes.tma_load(x)}
        passed = list(set(factors) - loads)
        fits = len(passed) == 1 and follows_product(passed[0]) and ops.dtype(passed[0]) != f32
        recurs = not _dependents(body, [*_totals(body, waiting), *passed]).isdisjoint(cluster)
        if fits and not recurs and all(x.graph is body for x in factors):
            return waiting, passed
        return [], []

    def ordered(
        self,
        body: fx.Graph,
        nodes: list[fx.Node],
        behind: Sequence[fx.Node] = (),
        passed: Sequence[fx.Node] = (),
    ) -> _Schedule:
        """Before the cluster come its operands, and the reads that can be under way meanwhile.

        After it, work that needs no product from `behind` hides those. Last comes the work that
        overwrites the operand which they are reading.
        """
        cluster = _products(body)[0]
        needs, overwrites = _dependents(body, _totals(body, behind)), _dependents(body, passed)
        late = _dependents(body, cluster) | needs | overwrites
        reads = [x for x in nodes if x.target is ops.read and x not in late]
        early = g.ancestors(*cluster, *reads) - late
        after = [x for x in nodes if x not in early and x not in cluster]
        after.sort(key=lambda x: 2 if x in overwrites else x in needs)
        return _Schedule([x for x in nodes if x in early], cluster, after, behind, passed)


class _Expander(Rewriter):
    """Writes each loop out as its schedule says.

    A loop carries its own values, then those from `ahead`, then those `passed`, and last the
    copies for the steps after the next. In the place of a product that is `behind`, it carries what
    that product adds to.
    """

    def __init__(self, program: g.Program, plan: Callable[[fx.Graph], _Schedule]) -> None:
        super().__init__(program)
        self.plan, self.buffers = functools.cache(plan), dict[fx.Node, int]()

    def concerns(self, node: fx.Node) -> bool:
        schedule = self.plan(g.args(node)[-1]) if node.target is ops.loop else _Schedule([])
        return bool(schedule.cluster or schedule.ahead)

    def visit(self, node: fx.Node) -> Any:
        if node.target is not ops.loop:
            return self.clone(node)
        b, (first, last, inits, body) = self.b, self.operands(node)
        before, cluster, after, behind, passed, ahead, copied, slots, follows = self.plan(body)
        depth = max(slots - 1, 1)
        counter, *carried = g.parameters(body)
        names = [*carried, *ahead, *passed]
        updates = [g.args(x)[2] if x in behind else x for x in g.yields(body)]

        def prefetch(read: fx.Node, step: fx.Node) -> fx.Node:
            value = self.at_step(read, step, body)
            if read not in copied:
                return value
            buffer = self.buffers.setdefault(read, len(self.buffers))
            return b.emit(gpu.copy_async, value, buffer, step, slots, bool(follows))

        def catch_up(step: fx.Node) -> None:
            """Runs what the step before `step` left behind."""
            for product, total in zip(behind, _totals(body, behind)):
                previous = b.apply(ops.sub, step, 1)
                factors = [
                    self.new[x] if x in passed else self.at_step(x, previous, body)
                    for x in g.args(product)[:2]
                ]
                b.location = g.location(product)
                self.new[total] = b.emit(ops.mma, *factors, self.new[total])

        def step(number: fx.Node, state: list[fx.Node], steady: bool = True) -> list[fx.Node]:
            upcoming = {
                x: prefetch(x, b.apply(ops.add, number, 1)) for x in ahead if x not in copied
            }
            queue = [*state[len(names) :]]
            self.new.update(zip([counter, *names], [number, *state]))
            if cluster and steady:
                self.visit_all(before)
                b.emit(gpu.mma_cluster, True)
                self.visit_all(cluster)
                catch_up(number)
                b.emit(gpu.mma_cluster, False)
                self.visit_all(after)
            else:
                own, early = {*before, *cluster, *after}, () if follows else copied
                queue += [prefetch(x, b.apply(ops.add, number, depth)) for x in early]
                for each in (x for x in g.statements(body) if x in own):
                    self.visit_all([each])
                    freed = (x for x, product in zip(copied, follows) if product is each)
                    queue += [prefetch(x, b.apply(ops.add, number, depth)) for x in freed]
            upcoming |= zip(copied, queue)
            state = [*(self.new[x] for x in updates), *(upcoming[x] for x in ahead)]
            return [*state, *(self.new[x] for x in passed), *queue[len(copied) :]]

        def epilogue(number: fx.Node, state: list[fx.Node]) -> list[fx.Node]:
            self.new.update(zip(names, state))
            catch_up(b.apply(ops.add, number, 1))
            return [self.new[x] for x in names]

        state = [*inits, *(prefetch(x, first) for x in ahead)]
        state += [prefetch(x, b.apply(ops.add, first, n)) for n in range(1, depth) for x in copied]
        if not behind:
            return b.loop(first, last, state, step)
        second = b.emit(ops.minimum, b.apply(ops.add, first, 1), last)
        state += [b.spread(b.constant(0, ops.dtype(x)), ops.axes(x)) for x in passed]
        state = b.loop(first, second, state, lambda number, xs: step(number, xs, steady=False))
        state = b.loop(second, last, state, step)
        final = b.emit(ops.maximum, b.apply(ops.sub, last, 1), first)
        return b.loop(final, last, state, epilogue)
