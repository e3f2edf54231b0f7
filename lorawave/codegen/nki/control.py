"""Loops as NKI has them: Python runs them while tracing, so Python must know their bounds.

Workgroups become loops too. A loop whose bounds come from memory runs every step that it might, and
discards the others:

    f(workgroup(M))                       ->    loop(0, tiles of M): f(step)
    matters(i >= j and read(mask))        ->    matters(i >= j)
    loop(0, min(read(n), 8)): x = f(x)    ->    loop(0, 8): x = select(step < read(n), f(x), x)
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from lorawave.codegen.nki import primitives as p
from lorawave.codegen.nki.host import Host
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.errors import TargetError
from lorawave.dsl.names import named
from lorawave.dsl.types import i64
from lorawave.passes.rewrite import Rewriter

_MOST_STEPS = 1 << 12  # That a loop may take on the strength of range analysis alone.


def loop_over_workgroups(program: g.Program, order: Sequence[str]) -> g.Program:
    """One core runs every workgroup, in loops over the axes in `order`, the outermost first."""
    return _Workgroups(program, order).run()


def known_hints(program: g.Program) -> g.Program:
    """Keeps the parts of each `where` that Python can decide: only those can skip a tile."""
    return _KnownHints(program).run()


def predicate_loops(program: g.Program) -> g.Program:
    return _Predicate(program).run()


class _Workgroups(Rewriter):
    def __init__(self, program: g.Program, order: Sequence[str]) -> None:
        super().__init__(program)
        self.order = order
        self.counters: dict[str, fx.Node] = {}

    def visit(self, node: fx.Node) -> Any:
        return self.counters[g.args(node)[0]] if node.target is ops.workgroup else self.clone(node)

    def inline(self, region: fx.Graph, arguments: Sequence[fx.Node]) -> list[fx.Node]:
        if len(self.counters) == len(self.order):
            return super().inline(region, arguments)
        b, axis = self.b, self.order[len(self.counters)]
        b.location, tile = named(self.program.location, axis), self.program.tiles[axis]
        count = b.apply(ops.floordiv, b.apply(ops.add, b.emit(ops.size, axis), tile - 1), tile)

        def step(counter: fx.Node, _: list[fx.Node]) -> list[fx.Node]:
            self.counters[axis] = counter
            return self.inline(region, arguments)

        return b.loop(b.constant(0, i64), b.apply(ops.maximum, count, 1), [], step)


class _KnownHints(Rewriter):
    def __init__(self, program: g.Program) -> None:
        super().__init__(program)
        self.host = Host(program)
        self.hinted: set[fx.Graph] = set()

    def visit(self, node: fx.Node) -> Any:
        if node.target is not ops.matters:
            return self.clone(node)
        if node.graph not in self.hinted:  # A body's first hint only restates the loop's bounds.
            return self.hinted.add(node.graph)
        known = [self.new[part] for part in p.conjuncts(g.args(node)[0]) if part in self.host]
        return self.b.emit(ops.matters, p.every(self.b, known))


class _Predicate(Rewriter):
    def __init__(self, program: g.Program) -> None:
        super().__init__(program)
        self.host = Host(program)
        self.active: list[fx.Node] = []

    def visit(self, node: fx.Node) -> Any:
        b = self.b
        if node.target is ops.matters:
            return None
        if node.target in ops.STORES and self.active:
            *rest, mask = self.operands(node)
            return b.emit(g.op(node), *rest, p.every(b, [mask, *self.active]))
        if node.target is not ops.loop or all(x in self.host for x in g.args(node)[:2]):
            return self.clone(node)
        first, last, inits, body = self.operands(node)
        low, high = self.bound(g.args(node)[0], upper=False), self.bound(g.args(node)[1], True)
        if low is None or high is None:
            raise TargetError(
                "NKI unrolls loops while it traces, so it needs a limit for this loop's bounds, "
                "which come from memory. Clamp them with lw.clamp.",
                g.location(node),
            )

        def step(counter: fx.Node, carried: list[fx.Node]) -> list[fx.Node]:
            active = p.every(b, [b.emit(ops.le, first, counter), b.emit(ops.lt, counter, last)])
            self.active.append(active)
            updates = self.inline(body, [counter, *carried])
            self.active.pop()
            return [b.emit(ops.select, active, new, old) for new, old in zip(updates, carried)]

        return b.loop(low, high, inits, step)

    def bound(self, node: fx.Node, upper: bool) -> fx.Node | None:
        """A scalar that Python knows and that `node` never passes, from above or from below."""
        known: dict[fx.Node, fx.Node | None] = {}
        for x in g.postorder(node, self.bounding):
            known[x] = self.new[x] if x in self.host else self.derived(x, upper, known)
        return known[node]

    def bounding(self, node: fx.Node) -> Sequence[fx.Node]:
        """The operands with which `node` never falls."""
        operands = g.args(node)
        if node in self.host:
            return ()
        if node.target in (ops.minimum, ops.maximum, ops.select):
            return operands[-2:]
        rises = node.target in (ops.add, ops.shr, ops.floordiv)
        return operands[:1] if rises and (g.literal(operands[1]) or 0) > 0 else ()

    def derived(
        self, node: fx.Node, upper: bool, known: dict[fx.Node, fx.Node | None]
    ) -> fx.Node | None:
        sides = [found for x in self.bounding(node) if (found := known[x]) is not None]
        b, operands = self.b, g.args(node)
        tighter, looser = (ops.minimum, ops.maximum) if upper else (ops.maximum, ops.minimum)
        if node.target in (ops.minimum, ops.maximum, ops.select):
            if len(sides) == 2:
                return b.emit(tighter if node.target is tighter else looser, *sides)
            if sides and node.target is tighter:
                return sides[0]
        elif sides:
            return b.emit(g.op(node), sides[0], self.new[operands[1]])
        end = self.host.ranges.interval(node)[upper]
        return b.constant(end, ops.dtype(node)) if abs(end) <= _MOST_STEPS else None
