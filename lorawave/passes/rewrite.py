"""What all passes share: a pass copies a graph, changing nodes as it goes, and drops dead ones."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import i64, union


class Rewriter:
    """Override `visit`. `self.new[node]` is what an old node became: for a loop, its results.

    A pass that makes up an axis puts its size in `self.added`. Tiles hold it whole.
    """

    def __init__(self, program: g.Program) -> None:
        self.program = program
        self.b = g.Builder(frozenset(program.memories) - program.written)
        self.new: dict[fx.Node, Any] = {}
        self.added: dict[str, int] = {}

    def run(self) -> g.Program:
        if not any(map(self.concerns, g.walk(self.program.graph))):
            return self.program
        return _Sweep(self.copy()).swept()

    def concerns(self, node: fx.Node) -> bool:
        """False if the node is sure to stay as it is. A graph of such nodes is not copied."""
        return True

    def visit(self, node: fx.Node) -> Any:
        return self.clone(node)

    def operands(self, node: fx.Node) -> tuple[Any, ...]:
        new, get = self.new, self.new.__getitem__
        return tuple([new[x] if type(x) is fx.Node else g.map_nodes(x, get) for x in node.args])

    def size(self, axis: str) -> fx.Node:
        known = self.program.sizes.get(axis)
        return self.b.emit(ops.size, axis) if known is None else self.b.constant(known, i64)

    def clone(self, node: fx.Node) -> Any:
        operands = self.operands(node)
        if node.target is ops.result:
            return operands[0][operands[1]]
        if node.target not in ops.NESTS:
            return self.b.emit(node.target, *operands)
        if node.target is ops.loop:
            first, last, inits, body = operands
            return self.b.loop(first, last, inits, lambda step, xs: self.inline(body, [step, *xs]))
        body = operands[-1]
        with self.b.region() as inner:
            names = [self.b.parameter("carried", x.meta["type"]) for x in g.parameters(body)]
            self.b.finish(self.inline(body, names))
        self.b.location = g.location(node)
        source = self.b.emit(g.op(node), *operands[:-1], inner)
        return [self.b.emit(ops.result, source, n) for n in range(len(names))]

    def inline(self, region: fx.Graph, arguments: Sequence[fx.Node]) -> list[fx.Node]:
        """Copies a body to the current place, and gives what it yields."""
        self.new.update(zip(g.parameters(region), arguments))
        self.visit_all(g.statements(region))
        return [self.new[node] for node in g.yields(region)]

    def visit_all(self, nodes: Iterable[fx.Node]) -> None:
        for node in nodes:
            self.b.location = g.location(node)
            self.new[node] = self.visit(node)

    def at_step(self, node: fx.Node, step: fx.Node, body: fx.Graph) -> fx.Node:
        """What a node, which depends on no carried value of a loop's body, is in another step."""
        saved, needed = dict(self.new), g.ancestors(node)
        self.new[g.parameters(body)[0]] = step
        self.visit_all(x for x in g.statements(body) if x in needed)
        found = self.new[node]
        self.new.update(saved)
        return found

    def copy(self) -> g.Program:
        """As `run`, but dead nodes stay. This also serves graphs that are not lowered yet."""
        old = self.program
        arguments = [self.b.parameter(g.name(x), x.meta["type"]) for x in g.parameters(old.graph)]
        self.inline(old.graph, arguments)
        return dataclasses.replace(
            old,
            graph=self.b.finish(),
            held=union(old.held, self.added),
            sizes=old.sizes | self.added,
            tiles=old.tiles | self.added,
            extents=old.extents | self.added,
        )


def _is_hint(node: fx.Node) -> bool:
    """An op with no result that stores nothing. It lives as long as its loop."""
    return node.meta["type"] is None and node.target not in ops.STORES


class _Sweep(Rewriter):
    """Keeps what a store needs. A loop stops carrying values that nothing reads."""

    def __init__(self, program: g.Program) -> None:
        super().__init__(program)
        self.live: set[fx.Node] = set()
        self.nodes = list(g.walk(program.graph))
        loops = [node for node in self.nodes if node.target in ops.NESTS]
        owner = {g.body(node): node for node in loops}
        feeds = {x: [init, update] for node in loops for init, x, update in g.carried(node)}
        hints = {body: [n for n in g.statements(body) if _is_hint(n)] for body in owner if body}
        queue = [node for node in self.nodes if node.target in ops.STORES]
        while queue:
            if (node := queue.pop()) in self.live:
                continue
            self.live.add(node)
            if node.graph in owner:
                queue.append(owner.pop(node.graph))
            if node.target in ops.NESTS:
                queue += [x for x in node.args if isinstance(x, fx.Node)] + hints[g.args(node)[-1]]
            elif node.target is ops.result:
                queue.append(g.carried(g.args(node)[0])[g.args(node)[1]][1])
            else:
                queue += feeds.get(node, node.all_input_nodes)

    def swept(self) -> g.Program:
        """Erases in place, which is much quicker than a copy, unless a loop must carry less."""
        loops = {node for node in self.live if node.target is ops.loop}
        if not all(x in self.live for loop in loops for _, x, _ in g.carried(loop)):
            return self.copy()
        regions = {self.program.graph, *map(g.body, loops)}
        for node in reversed([x for x in self.nodes if x not in self.live]):
            frame = node.op != "call_function" and node.graph in regions
            result = node.target is ops.result and node.args[0] in loops
            if not (frame or result):
                node.graph.erase_node(node)
        return self.program

    def visit(self, node: fx.Node) -> Any:
        if node not in self.live:
            return None
        if node.target is not ops.loop:
            return self.clone(node)
        first, last, inits, body = self.operands(node)
        kept = [n for n, (_, x, _) in enumerate(g.carried(node)) if x in self.live]

        def step(counter: fx.Node, carried: list[fx.Node]) -> list[fx.Node]:
            named: list[Any] = [dict(zip(kept, carried)).get(n) for n in range(len(inits))]
            updates = self.inline(body, [counter, *named])
            return [updates[n] for n in kept]

        return dict(zip(kept, self.b.loop(first, last, [inits[n] for n in kept], step)))
