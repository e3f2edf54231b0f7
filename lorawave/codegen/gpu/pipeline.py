"""Passes that move work between a loop's steps, so that copies and products overlap with it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor, fx

from lorawave.codegen.abi import Specialization
from lorawave.codegen.gpu.analysis.boxes import Boxes
from lorawave.codegen.gpu.analysis.products import follows_product
from lorawave.codegen.gpu.configure import Configuration
from lorawave.codegen.targets import GpuTarget
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import f32
from lorawave.passes import Pass
from lorawave.passes.rewrite import Rewriter


@ops.define(lambda read, buffer, step: read.meta["type"], effect=True)
def copy_async(frame: Any, read: Tensor, buffer: int, step: Tensor) -> Tensor:
    """A read that lands in half `step % 2` of a shared buffer, by the time the step begins."""
    return read


def passes(
    configuration: Configuration, spec: Specialization, target: GpuTarget
) -> tuple[list[Pass], list[Pass]]:
    """Those that run before loops are split, and those that run last."""

    def prefetch(program: g.Program) -> g.Program:
        return program if program.division.stages == 1 else _Prefetch(program, spec, target).run()

    def overlap_products(program: g.Program) -> g.Program:
        return _Overlap(program, spec).run()

    def issue_products(program: g.Program) -> g.Program:
        return _Issue(program, configuration.crowded).run()

    if not configuration.pipelined:
        return [], []
    return ([prefetch, overlap_products], [issue_products]) if target.tma else ([prefetch], [])


def _after(body: fx.Graph, roots: Iterable[fx.Node]) -> set[fx.Node]:
    """`roots`, and the nodes of `body` that are computed from them."""
    found = set(roots)
    for node in g.statements(body):
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _needed_first(
    nodes: list[fx.Node], later: set[fx.Node], products: list[fx.Node]
) -> list[fx.Node]:
    """The operands of `products`, and every read that can be under way while they run."""
    reads = [x for x in nodes if x.target is ops.read and x not in later]
    needed = g.ancestors(*products, *reads) - later
    return [x for x in nodes if x in needed]


class _StepShift(Rewriter):
    def __init__(self, program: g.Program, spec: Specialization) -> None:
        super().__init__(program)
        self.boxes = Boxes(program, spec)

    def at_step(self, node: fx.Node, step: fx.Node) -> fx.Node:
        """What a node of a body, which depends on no carried value, is in another step."""
        saved, needed = dict(self.new), g.ancestors(node)
        self.new[g.parameters(node.graph)[0]] = step
        self.visit_all(x for x in g.statements(node.graph) if x in needed)
        found = self.new[node]
        self.new.update(saved)
        return found


class _Prefetch(_StepShift):
    """Reads a product's operands one step early, into shared memory or into registers.

    loop: mma(read(a, step), ...)    ->    x = read(a, first)
                                           loop(x): y = read(a, step + 1); mma(x, ...); yield y
    """

    def __init__(self, program: g.Program, spec: Specialization, target: GpuTarget) -> None:
        super().__init__(program, spec)
        self.target, self.buffers = target, dict[fx.Node, int]()

    def visit(self, node: fx.Node) -> Any:
        body = g.body(node)
        if body is None:
            return self.clone(node)
        counter, *carried = g.parameters(body)
        moving = _after(body, [counter]) - _after(
            body, [*carried, *(x for x in body.nodes if self.is_late(x))]
        )
        reads = [x for x in body.nodes if x in moving and x.target is ops.read and self.pays(x)]
        first, last, inits, _ = self.operands(node)

        def step(number: fx.Node, state: list[fx.Node]) -> list[fx.Node]:
            ahead = [self.early(x, self.b.apply(ops.add, number, 1)) for x in reads]
            self.new.update(zip([counter, *carried, *reads], [number, *state]))
            self.visit_all(x for x in g.statements(body) if x not in reads)
            return [*(self.new[x] for x in g.yields(body)), *ahead]

        return self.b.loop(first, last, [*inits, *(self.early(x, first) for x in reads)], step)

    def pays(self, read: fx.Node) -> bool:
        """An innermost loop's operands, unless TMA fetches them; an outer loop's single rows."""
        if any(g.body(x) is not None for x in read.graph.nodes):
            return len(ops.axes(read)) == 1 and ops.axes(read)[0] in self.program.division.workgroup
        return not self.target.tma and read in self.boxes.feeding and bool(self.boxes.box(read))

    def is_late(self, node: fx.Node) -> bool:
        return node.target in (ops.mma, ops.loop) or (
            node.target is ops.read and g.name(node.args[0]) in self.boxes.written
        )

    def early(self, read: fx.Node, step: fx.Node) -> fx.Node:
        value = self.at_step(read, step)
        if not (
            self.target.async_copy and ops.dtype(read).itemsize in (2, 4) and self.boxes.box(read)
        ):
            return value
        return self.b.emit(
            copy_async, value, self.buffers.setdefault(read, len(self.buffers)), step
        )


class _Overlap(_StepShift):
    """Delays a step's last product to the next step, where the elementwise work hides it.

    loop: s = mma(q, k); p = f(s); o = mma(p, v, o)
        ->    p = f(mma(q, k[first]))
              loop from first + 1: s = mma(q, k); o = mma(p, v[step - 1], o); p = f(s)
              o = mma(p, v[last - 1], o)

    The first and the last line are loops of at most one step. The two products of a step are then
    issued together, and the warp groups take turns at that.
    """

    def visit(self, node: fx.Node) -> Any:
        if node.target is not ops.loop or (late := self.late_product(node)) is None:
            return self.clone(node)
        b, (first, last, inits, body) = self.b, self.operands(node)
        counter, *carried = g.parameters(body)
        position, (*factors, addend) = g.yields(body).index(late), g.args(late)
        computed, read = sorted(factors, key=lambda x: x.target is ops.read)
        rest = [x for x in g.statements(body) if x not in (late, read)]
        early = [x for x in rest if x.target is ops.mma]
        waits, waits_longer = _after(body, early), _after(body, [carried[position], computed])

        ready = _needed_first(rest, waits | waits_longer, early)

        def pending() -> list[fx.Node]:
            return [self.new[addend if x is late else x] for x in (*g.yields(body), computed)]

        def finish(state: list[fx.Node], step: fx.Node) -> list[fx.Node]:
            """Adds the product that the step before `step` left pending."""
            operands = {computed: state[-1], read: self.at_step(read, b.apply(ops.sub, step, 1))}
            b.location = g.location(late)
            total = b.emit(ops.mma, *(operands[x] for x in factors), state[position])
            return [total if n == position else x for n, x in enumerate(state[:-1])]

        def steady(step: fx.Node, state: list[fx.Node]) -> list[fx.Node]:
            self.new.update(zip([counter, *carried], [step, *state]))
            self.visit_all(ready)
            b.emit(ops.turn, True)
            self.visit_all(early)
            self.new.update(zip(carried, finish(state, step)))
            b.emit(ops.turn, False)
            self.visit_all(x for x in rest if x not in waits_longer and x not in ready + early)
            self.visit_all(
                x for x in rest if x in waits_longer and x not in _after(body, [computed])
            )
            self.visit_all(x for x in rest if x in _after(body, [computed]))
            return pending()

        def opening(step: fx.Node, state: list[fx.Node]) -> list[fx.Node]:
            self.new.update(zip([counter, *carried], [step, *state]))
            self.visit_all(rest)
            return pending()

        def closing(step: fx.Node, state: list[fx.Node]) -> list[fx.Node]:
            return [*finish(state, b.apply(ops.add, step, 1)), state[-1]]

        second = b.emit(ops.minimum, b.apply(ops.add, first, 1), last)
        nothing = b.spread(b.constant(0, ops.dtype(computed)), ops.axes(computed))
        state = b.loop(second, last, b.loop(first, second, [*inits, nothing], opening), steady)
        final = b.emit(ops.maximum, b.apply(ops.sub, last, 1), first)
        return b.loop(final, last, state, closing)[:-1]

    def late_product(self, loop: fx.Node) -> fx.Node | None:
        """A last product that only accumulates, of an earlier one's result and its own read."""
        body = g.args(loop)[-1]
        products = [x for x in body.nodes if x.target is ops.mma]
        if len(products) < 2 or any(
            g.body(x) is not None or x.target in ops.STORES for x in body.nodes
        ):
            return None
        *early, late = products
        computed, read = sorted(g.args(late)[:2], key=lambda x: x.target is ops.read)
        if len(late.users) > 1 or g.yields(body).count(late) != 1 or ops.dtype(read) == f32:
            return None
        total = g.carried(loop)[g.yields(body).index(late)][1]
        dependent = _after(body, [*early, total])
        independent = all(dependent.isdisjoint(x.all_input_nodes) for x in early)
        private = read.graph is body and len(read.users) == 1 and self.boxes.tma_load(read)
        return (
            late
            if independent and private and computed.graph is body and follows_product(computed)
            else None
        )


class _Issue(Rewriter):
    """Starts at once, in one turn, the products of a step that wait for no other.

    s = mma(q, k); p = f(s); t = mma(g, v)    ->    s = mma(q, k); t = mma(g, v); p = f(s)

    In a `crowded` kernel, steps that mask their tiles have no registers for that.
    """

    def __init__(self, program: g.Program, crowded: bool) -> None:
        super().__init__(program)
        self.crowded, self.written = crowded, program.written

    def visit(self, node: fx.Node) -> Any:
        if node.target is not ops.loop:
            return self.clone(node)
        first, last, inits, body = self.operands(node)
        nodes = g.statements(body)
        waits = _after(body, [x for x in nodes if x.target is ops.mma])
        early = [x for x in nodes if x.target is ops.mma and waits.isdisjoint(x.all_input_nodes)]
        if len(early) < 2 or any(map(self.forbids, nodes)):
            return self.clone(node)
        ready = _needed_first(nodes, waits, early)

        def step(number: fx.Node, state: list[fx.Node]) -> list[fx.Node]:
            self.new.update(zip(g.parameters(body), [number, *state]))
            self.visit_all(ready)
            self.b.emit(ops.turn, True)
            self.visit_all(early)
            self.b.emit(ops.turn, False)
            self.visit_all(x for x in nodes if x not in ready + early)
            return [self.new[x] for x in g.yields(body)]

        return self.b.loop(first, last, inits, step)

    def forbids(self, node: fx.Node) -> bool:
        if node.target is ops.read:
            return g.name(node.args[0]) in self.written
        masks = node.target is ops.select and len(ops.axes(node)) > 1
        return node.target in (ops.loop, ops.turn) or (masks and self.crowded)
