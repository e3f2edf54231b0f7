"""Which workgroup axes each value and each store depends on.

A value depends on an axis that it has, and also on one that was reduced away: `sum(x, M)` differs
from one tile of M to the next. A store that depends on none of an axis happens in one workgroup.
"""

from __future__ import annotations

from collections import defaultdict

from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.errors import AxisError, TraceError

Dependence = dict[fx.Node, frozenset[str]]


def dependence(program: g.Program) -> Dependence:
    """For a traced graph. A store also depends on what decides whether it runs."""
    spread = frozenset(program.division.workgroup)
    found: Dependence = defaultdict(frozenset)

    def of(nodes: list[fx.Node]) -> frozenset[str]:
        return frozenset().union(*(found[node] for node in nodes))

    def visit(region: fx.Graph, control: frozenset[str]) -> None:
        for node in g.statements(region):
            if node.target is ops.iterate:
                bounds = of(list(g.args(node)[1:3]))
                while True:
                    visit(g.args(node)[-1], control | bounds)
                    grown = {x: of([init, x, new]) | bounds for init, x, new in g.carried(node)}
                    if all(found[x] == axes for x, axes in grown.items()):
                        break
                    found.update(grown)
            elif node.target is ops.conditional:
                visit(g.args(node)[-1], control | of(node.all_input_nodes))
            elif node.target is ops.result:
                source, position = g.args(node)
                found[node] = found[g.carried(source)[position][1]]
            elif node.target is ops.tile_index:
                found[node] = spread.intersection(g.args(node))
            else:
                own = spread.intersection(ops.axes(node)) if g.is_tile(node) else control
                found[node] = of(node.all_input_nodes) | own

    visit(program.graph, frozenset())
    return found


def check_writes(program: g.Program) -> None:
    """Refuses a kernel without stores, and a write of different values to the same place."""
    if not program.written:
        raise TraceError(
            f"'{program.name}' stores nothing with these arguments. "
            "Store its results with lw.write or lw.atomic_add.",
            program.location,
        )
    found = dependence(program)
    for node in g.walk(program.graph):
        if node.target is ops.write:
            memory, indices, value, _ = g.args(node)
            for axis in sorted(found[value].difference(*(found[index.at] for index in indices))):
                if not _has_own_part(program, found, node, axis):
                    raise AxisError(
                        f"This writes a partial result to '{g.name(memory)}': each workgroup has "
                        f"only its own tile of {axis}, and they would overwrite each other. Use "
                        f"lw.atomic_add, or give {axis} a TilingConstraint and lw.iterate over it. "
                        f"If each has a part of its own, let lw.tile_index({axis}) decide the "
                        "write's mapping, its mask or its loop's start.",
                        g.location(node),
                    )


def _has_own_part(program: g.Program, found: Dependence, write: fx.Node, axis: str) -> bool:
    """Whether the workgroup's number decides where it writes, as with a group's range of rows.

    That the parts do not overlap is then the author's promise, as it is in a scatter.
    """
    _, indices, _, mask = g.args(write)
    sources = g.ancestors(*(index.at for index in indices))
    moves = {x.args[0] for x in sources if x.target in (ops.self_index, ops.tile_index)}
    around = (x for x in g.walk(program.graph) if (body := g.body(x)) and write in g.walk(body))
    deciding = [mask]
    for nest in around:
        if nest.target is ops.conditional or nest.args[0] in moves:
            deciding.append(g.args(nest)[nest.target is ops.iterate])
    if program.division.tile_sizes[axis] == 1:
        return any(axis in found[x] for x in deciding)
    return any(x.target is ops.tile_index and x.args == (axis,) for x in g.ancestors(*deciding))
