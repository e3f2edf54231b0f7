"""Carries a sum that every step of a loop adds to the same place, and adds it once.

    loop: atomic_add(table[last], reduce(x, [M, N]))
    ->  rows = loop: rows + reduce(x, [N]); atomic_add(table[last], reduce(rows, [M]))

A step then sums only along its own axis, which on a GPU takes no barrier. The end of a clamped
table is such a place, in all the steps far from the diagonal.
"""

from __future__ import annotations

from typing import Any

from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import Axes, union
from lorawave.passes.rewrite import Rewriter


def carry_sums(program: g.Program) -> g.Program:
    return _Carry(program).run()


def _walked(body: fx.Graph) -> Axes:
    """The axis whose positions follow the loop's counter."""
    counter = g.parameters(body)[0]
    origins = [counter, *(x for x in counter.users if x.target is ops.mul)]
    sums = (y for x in origins for y in x.users if y.target is ops.add)
    return union(*(ops.axes(y) for x in sums for y in g.args(x) if y.target is ops.iota))


class _Carry(Rewriter):
    def __init__(self, program: g.Program) -> None:
        super().__init__(program)
        uses = (x for x in g.walk(program.graph) if x.target in (ops.read, ops.write))
        self.seen = {x.args[0] for x in uses}  # The time of an addition to these may matter.
        self.moved: set[fx.Node] = set()

    def concerns(self, node: fx.Node) -> bool:
        return node.target is ops.loop and bool(self.sums(g.args(node)[-1]))

    def sums(self, body: fx.Graph) -> list[fx.Node]:
        def stays(memory: fx.Node, indices: Any, value: fx.Node, mask: fx.Node) -> bool:
            fixed = all(x.graph is not body for x in (mask, *(index.at for index in indices)))
            summed = value.target is ops.reduce and value.args[1] is ops.add and value.graph is body
            along = summed and len(walked := _walked(body)) == 1 and walked[0] in g.args(value)[2]
            return along and fixed and memory not in self.seen

        adds = (x for x in g.statements(body) if x.target is ops.atomic_add)
        return [x for x in adds if stays(*g.args(x))]

    def visit(self, node: fx.Node) -> Any:
        if node in self.moved:
            return None
        if node.target is not ops.loop or not (stores := self.sums(body := g.args(node)[-1])):
            return self.clone(node)
        b, (first, last, inits, _), walked = self.b, self.operands(node), _walked(body)
        terms = [_unmasked(g.args(g.args(x)[2])[0], body, walked) for x in stores]
        self.moved.update(stores)

        def step(counter: fx.Node, carried: list[fx.Node]) -> list[fx.Node]:
            updates = self.inline(body, [counter, *carried[: len(inits)]])
            for total, (term, _) in zip(carried[len(inits) :], terms):
                updates.append(
                    b.emit(ops.add, total, b.emit(ops.reduce, self.new[term], ops.add, walked))
                )
            return updates

        zeros = [
            b.spread(b.constant(0, ops.dtype(x)), union(set(ops.axes(x)) - set(walked)))
            for x, _ in terms
        ]
        results = b.loop(first, last, [*inits, *zeros], step)
        for store, total, (_, masks) in zip(stores, results[len(inits) :], terms):
            b.location, (memory, indices, value, mask) = g.location(store), g.args(store)
            for condition in masks:
                total = b.apply(ops.select, self.new[condition], total, 0)
            if rest := union(set(g.args(value)[2]) - set(walked)):
                total = b.emit(ops.reduce, total, ops.add, rest)
            b.emit(
                ops.atomic_add, *g.map_nodes((memory, indices), self.new.get), total, self.new[mask]
            )
        return results[: len(inits)]


def _unmasked(term: fx.Node, body: fx.Graph, walked: Axes) -> tuple[fx.Node, list[fx.Node]]:
    """Without the masks that no step changes, which can wait until the end."""
    masks: list[fx.Node] = []
    while term.target is ops.select and g.literal(g.args(term)[2]) == 0:
        condition, kept = g.bare(g.args(term)[0]), g.args(term)[1]
        if condition.graph is body or set(walked) & set(ops.axes(condition)):
            break
        if ops.axes(kept) != ops.axes(term):
            break
        term, masks = kept, [*masks, condition]
    return term, masks
