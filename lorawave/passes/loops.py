"""Tile skipping and loop splitting, both driven by range analysis.

For a causal mask with a clamped bias, over key tiles 0 to n, in the workgroup of query tile m:

    loop(0, n): masked, biased        ->     loop(0, m + 1): masked, biased
    loop(0, m + 1): masked, biased    ->     loop(0, m - 1): no mask, one scalar bias
                                             loop(m - 1, m + 1): masked, biased

Skipping narrows a loop to the steps in which its `matters` hints can be true. Splitting gives the
early steps and the late ones their own copies of the body, in which comparisons and clamps have one
answer for the whole tile. The steps between run the original body, which is emitted only once.
All of these take a `shortcut`. If its condition fails, one more copy runs every step instead.
One whose condition changes from step to step is taken by the early and late copies alone.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import i1, i32, i64
from lorawave.passes.ranges import Linear, Ranges, contrary
from lorawave.passes.simplify import Simplifier

Span = tuple[fx.Node, fx.Node]

_FAR = 1 << 61


def skip_tiles(program: g.Program) -> g.Program:
    """Also notes how the work varies. After splitting, nearly every bound depends on the others."""
    program = _Skip(program).run()
    starts, stops = _bounds(program)
    uneven, by_stop = _deciding_axis(program, [*starts, *stops]), _deciding_axis(program, stops)
    reads = (x for x in g.ancestors(*starts, *stops) if x.target is ops.read)
    irregular = any(x.target is ops.workgroup for x in g.ancestors(*reads))
    grows = bool(uneven) and by_stop == uneven
    return dataclasses.replace(program, uneven=uneven, grows=grows, irregular=irregular)


def split_loops(program: g.Program) -> g.Program:
    return _Split(program).run()


def _bounds(program: g.Program) -> tuple[list[fx.Node], list[fx.Node]]:
    """The loops' starts and their stops. If some loops multiply, only they count."""
    loops = [node for node in g.walk(program.graph) if node.target is ops.loop]
    loops = [x for x in loops if any(y.target is ops.mma for y in g.walk(g.args(x)[-1]))] or loops
    return [g.args(x)[0] for x in loops], [g.args(x)[1] for x in loops]


def _deciding_axis(program: g.Program, bounds: list[fx.Node]) -> str | None:
    """A workgroup axis that the bounds depend on, other than through what is read."""

    def operands(node: fx.Node) -> list[fx.Node]:
        behind = g.ancestors(node) if node.target is ops.reduce else [node]
        return [] if any(x.target is ops.read for x in behind) else g.inputs(node)

    deciding = (x for bound in bounds for x in g.postorder(bound, operands))
    axes = {node.args[0] for node in deciding if node.target is ops.workgroup}
    return next((a for a in program.division.workgroup if a in axes and program.tiles[a] > 1), None)


def _counter(body: fx.Graph) -> fx.Node:
    return g.parameters(body)[0]


def is_foreseen(form: Linear, body: fx.Graph) -> bool:
    """Whether the form depends only on the step, on iotas, and on scalars known before the loop."""
    return all(
        x is _counter(body) or x.target is ops.iota or not (ops.axes(x) or x.graph is body)
        for x in form.terms
    )


def _reach(ranges: Ranges, form: Linear) -> int:
    return max(map(abs, ranges.bounds(form)))


def _dominant(ranges: Ranges, form: Linear) -> fx.Node | None:
    """An atom, such as an i64 from memory, that decides the form's sign alone beyond `_FAR`."""
    large = (x for x, n in form.terms.items() if abs(n) == 1 and not ranges.fits(x, i32))
    others = {x: form - Linear({x: form.terms[x]}) for x in large}
    fitting = (x for x, rest in others.items() if _reach(ranges, rest) < _FAR)
    return next(fitting, None) if _reach(ranges, form) >= 2 * _FAR else None


def may_overflow(ranges: Ranges, form: Linear) -> bool:
    """Whether solving it for the step could."""
    return _reach(ranges, form) >= 2 * _FAR and _dominant(ranges, form) is None


def _is_solvable(form: Linear, body: fx.Graph) -> bool:
    return _counter(body) in form.terms and is_foreseen(form, body)


def _hinted(ranges: Ranges, body: fx.Graph, *hints: ops.Op) -> Iterator[Linear]:
    for node in g.statements(body):
        if node.target in hints:
            yield from (f for f in ranges.requirements(g.args(node)[0]) if is_foreseen(f, body))


class _LoopPass(Simplifier):
    def narrowed(self, span: Span, form: Linear, body: fx.Graph, throughout: bool) -> Span:
        """The part of `span` in which `form >= 0` holds throughout the tile, or somewhere in it."""
        b, (first, last), slope = self.b, span, form.terms.get(_counter(body), 0)
        within = form.within_tile()
        rest = form - within - Linear({_counter(body): slope})
        rest += self.ranges.bounds(within)[0 if throughout else 1]
        if may_overflow(self.ranges, form):
            return (first, first) if throughout else span
        total = b.constant(rest.constant, i64)
        for atom, factor in rest.terms.items():
            value = self.new[atom]
            value = value if ops.dtype(value) == i64 else b.emit(ops.cast, value, i64)
            if atom is _dominant(self.ranges, form):
                value = b.apply(ops.minimum, b.apply(ops.maximum, value, -_FAR), _FAR)
            total = b.emit(ops.add, total, b.apply(ops.mul, value, factor))
        if slope == 0:
            return first, b.emit(ops.select, b.apply(ops.le, 0, total), last, first)
        steps = b.apply(ops.floordiv, total, abs(slope))
        edge = b.emit(ops.neg, steps) if slope > 0 else b.apply(ops.add, steps, 1)
        edge = b.emit(ops.maximum, b.emit(ops.minimum, edge, last), first)
        return (edge, last) if slope > 0 else (first, edge)

    def run_span(self, span: Span, body: fx.Graph, state: Sequence[fx.Node]) -> list[fx.Node]:
        return self.b.loop(*span, state, lambda step, xs: self.inline(body, [step, *xs]))


class _Skip(_LoopPass):
    def concerns(self, node: fx.Node) -> bool:
        return node.target is ops.matters

    def visit(self, node: fx.Node) -> Any:
        if node.target is not ops.loop:
            return self.clone(node)
        first, last, inits, body = self.operands(node)
        span = first, last
        for form in _hinted(self.ranges, body, ops.matters):
            span = self.narrowed(span, form, body, throughout=False)
        return self.run_span(span, body, inits)


def _direction(form: Linear) -> dict[fx.Node, int]:
    return {x: abs(n) for x, n in form.within_tile().terms.items()}


def without_shortcuts(program: g.Program) -> g.Program:
    """For a back end that does not split loops."""
    return _Shortcuts(program).run() if _shortcuts(program.graph) else program


def _shortcuts(region: fx.Graph) -> list[fx.Node]:
    return [x for x in g.walk(region) if x.target is ops.shortcut]


class _Shortcuts(_LoopPass):
    taken: Sequence[fx.Node] = ()

    def visit(self, node: fx.Node) -> Any:
        if node.target is ops.shortcut:
            taken = node in self.taken or bool(g.literal(self.operands(node)[0]))
            return self.b.spread(self.b.constant(taken, i1), ops.axes(node))
        return super().visit(node)


def _foreseen_shortcuts(body: fx.Graph) -> list[fx.Node]:
    """Those whose condition is one scalar for the whole loop."""
    inside = set(g.walk(body))
    return [x for x in _shortcuts(body) if not ops.axes(x) and g.args(x)[0] not in inside]


def _saves_little(test: fx.Node) -> bool:
    """It only masks reads that a product converts anyway, which is not worth a copy of its loop."""
    masks = [x for x in test.users if x.target is not ops.matters]
    casts = [x for mask in masks for x in mask.users]
    return (
        all(x.target is ops.select and g.args(x)[1].target is ops.read for x in masks)
        and all(x.target is ops.cast and x.users for x in casts)
        and all(x.target is ops.mma for cast in casts for x in cast.users)
        and bool(casts)
    )


class _Split(_Shortcuts):
    careful = False  # Whether this is the copy that takes no shortcut, and is not worth splitting.

    def visit(self, node: fx.Node) -> Any:
        if node.target is ops.matters:
            return None
        if node.target is not ops.loop or self.careful:
            return super().visit(node)
        b, (first, last, state, body) = self.b, self.operands(node)
        if not (shortcuts := [x for x in _foreseen_shortcuts(body) if x not in self.taken]):
            regimes = self.regimes(body)
            return (
                self.split(regimes, (first, last), body, state) if regimes else super().visit(node)
            )
        conditions = (self.operands(x)[0] for x in shortcuts)
        quick = functools.reduce(functools.partial(b.emit, ops.and_), conditions)
        # The careful copy comes first, so that what it alone reads holds no register afterwards.
        self.careful, start = True, b.emit(ops.select, quick, first, last)
        state = self.run_span((first, start), body, state)
        self.careful, outer, self.taken = False, self.taken, [*self.taken, *shortcuts]
        state = self.split(self.regimes(body), (start, last), body, state)
        self.taken = outer
        return state

    def split(
        self, regimes: list[Ranges], steps: Span, body: fx.Graph, state: Sequence[fx.Node]
    ) -> list[fx.Node]:
        if not regimes:
            return self.run_span(steps, body, state)
        b, (first, last) = self.b, steps
        last = b.emit(ops.maximum, first, last)
        spans, cursor = [], first
        for regime in regimes:
            span = cursor, last
            for fact in regime.facts:
                span = self.narrowed(span, fact, body, throughout=True)
            spans.append(span)
            cursor = span[1]
        gaps = list(
            zip([first, *(end for _, end in spans)], [*(start for start, _ in spans), last])
        )
        if gaps[0][0] is gaps[0][1]:
            state = self.run_regime(regimes.pop(0), spans.pop(0), body, state)
            del gaps[0]
        if len(gaps) == 1:
            return self.run_span(gaps[0], body, state)

        def phase(number: fx.Node, state: list[fx.Node]) -> list[fx.Node]:
            """Runs one gap, then the span that follows it. The other spans are empty."""
            gap = gaps[-1]
            for n, other in enumerate(gaps[:-1]):
                start, end = (
                    b.emit(ops.select, b.apply(ops.eq, number, n), x, y) for x, y in zip(other, gap)
                )
                gap = start, end
            state = self.run_span(gap, body, state)
            for n, (regime, (start, end)) in enumerate(zip(regimes, spans)):
                end = b.emit(ops.select, b.apply(ops.eq, number, n), end, start)
                state = self.run_regime(regime, (start, end), body, state)
            return state

        return b.loop(b.constant(0, i64), b.constant(len(gaps), i64), state, phase)

    def run_regime(
        self, regime: Ranges, span: Span, body: fx.Graph, state: Sequence[fx.Node]
    ) -> list[fx.Node]:
        general, self.ranges = self.ranges, regime
        state = self.run_span(span, body, state)
        self.ranges = general
        return state

    def regimes(self, body: fx.Graph) -> list[Ranges]:
        """The early regime and the late one, as far as each exists and saves work."""
        if any(node.target is ops.loop for node in body.nodes):
            return []  # Copies of a nest would multiply. Its innermost loop is the one to split.
        hinted = _hinted(self.ranges, body, ops.matters, ops.shortcut)
        hints = [form for form in hinted if _is_solvable(form, body)]
        found: list[Ranges] = []
        for side in (-1, 1):
            regime = self.regime(body, hints, side)
            own = regime.facts[len(hints) :]
            opposed = [h for h in hints if h.terms[_counter(body)] * side < 0]
            # A regime that starts where a hint ends, such as "far in the future" under a causal
            # mask, has been skipped. With a window both are opposed, and the first is kept.
            if not any(_direction(f) == _direction(h) for f in own for h in opposed) and (
                own or side < 0
            ):
                found.append(regime)
        found = found or [self.regime(body, hints, -1)]
        tiles = [n for n in g.statements(body) if g.is_tile(n) and ops.axes(n)]
        tiles = [n for n in tiles if not _saves_little(n)]
        used = g.ancestors(*g.yields(body), *(n for n in body.nodes if n.target in ops.STORES))
        return [
            r for r in found if r.facts and any(r.answer(n) is not None for n in tiles if n in used)
        ]

    def regime(self, body: fx.Graph, hints: list[Linear], side: int) -> Ranges:
        """Takes the hints as true, and answers other questions as the steps towards `side` do."""
        regime = Ranges(self.program, _counter(body))
        regime.facts += hints
        for node in g.statements(body):
            question = regime.question(node)
            if question and _is_solvable(question, body) and regime.answer(node) is None:
                rises = question.terms[_counter(body)] * side > 0
                regime.facts.append(question if rises else contrary(node, question))
        return regime
