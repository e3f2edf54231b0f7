"""Finds the memories whose accesses must happen in the order in which they are written."""

from __future__ import annotations

from collections import defaultdict

from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops


def ordered_memories(program: g.Program) -> frozenset[str]:
    """For a traced program: once loops are split, one store would look like several."""
    accesses = defaultdict[str, list[object]](list)

    def visit(region: fx.Graph, looped: frozenset[str]) -> None:
        for node in g.statements(region):
            if (body := g.body(node)) is not None:
                visit(body, looped | {g.args(node)[0]} if node.target is ops.iterate else looped)
            elif node.target in (ops.read, *ops.STORES):
                memory, indices = g.args(node)[:2]
                sources = g.ancestors(*(index.at for index in indices))
                moves = {x.args[0] for x in sources if x.target is ops.self_index}
                # A write that stays in place while a loop runs overwrites itself.
                accesses[g.name(memory)] += [node.target] * (1 if looped <= moves else 2)

    visit(program.graph, frozenset())
    if any(ops.read in accesses[name] for name in program.written):
        return program.written  # A store to any of them may land where that one is read.
    return frozenset(
        name
        for name, kinds in accesses.items()
        if len(set(kinds)) > 1 or kinds.count(ops.write) > 1
    )
