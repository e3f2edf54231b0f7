"""Hoisting: computes before a loop what no step changes.

    loop: x = read(q); use(x, step)     ->     x = read(q); loop: use(x, step)

Index arithmetic over several axes stays: it is cheaper to redo than to keep in registers. Nothing
leaves a loop of at most one step, which gains nothing and may be a guard.
"""

from __future__ import annotations

from typing import Any

from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.passes.ranges import Ranges
from lorawave.passes.rewrite import Rewriter


def hoist(program: g.Program) -> g.Program:
    return _Hoist(program).run()


class _Hoist(Rewriter):
    """Copies invariant nodes before the loop. The builder then finds them again from inside it."""

    def __init__(self, program: g.Program) -> None:
        super().__init__(program)
        self.written, ranges = program.written, Ranges(program)
        bodies = (g.args(node)[-1] for node in g.walk(program.graph) if node.target is ops.loop)
        self.once = {x for x in bodies if len(set(ranges.interval(g.parameters(x)[0]))) == 1}

    def concerns(self, node: fx.Node) -> bool:
        return node.target is ops.loop and bool(self.invariant(g.args(node)[-1]))

    def visit(self, node: fx.Node) -> Any:
        if node.target is ops.loop:
            self.visit_all(self.invariant(g.args(node)[-1]))
            self.b.location = g.location(node)
        return self.clone(node)

    def invariant(self, body: fx.Graph) -> list[fx.Node]:
        inside = list(g.walk(body))
        varying: set[fx.Node] = set()
        for node in inside:
            pure = node.op == "call_function" and g.is_tile(node) and not g.op(node).effect
            if node.target is ops.read:
                pure = g.name(node.args[0]) not in self.written
            if not pure or node.graph in self.once or not varying.isdisjoint(node.all_input_nodes):
                varying.add(node)
        costly: set[fx.Node] = set()
        for node in inside:
            own = node.target in (ops.read, ops.mma, ops.reduce, ops.cumsum)
            if own or not costly.isdisjoint(node.all_input_nodes):
                costly.add(node)
        worth = [x for x in inside if x not in varying and (len(ops.axes(x)) < 2 or x in costly)]
        needed = g.ancestors(*worth)
        return [node for node in inside if node in needed]
