"""Finds the running sums whose lanes need not meet until their loops have ended.

    loop: total = total * decay + sum(weight, N)

This is linear in `total`, so each of a row's lanes can carry the sum of its own weights.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import fx

from lorawave.codegen.gpu.analysis.layout import Layout
from lorawave.dsl import graph as g
from lorawave.dsl import ops


class LaneSums(NamedTuple):
    """The `unfinished` reductions stay in their lanes. Each of `results` ends such a one."""

    unfinished: set[fx.Node]
    results: dict[fx.Node, fx.Node]


def lane_sums(
    loops: Sequence[fx.Node], at: Mapping[fx.Node, Layout], staying: set[fx.Node], wave: int
) -> LaneSums:
    """`at` has each reduction's layout. The `staying` values are only used where they are made."""
    found = LaneSums(set(), {})
    for loop in loops:
        results = {g.args(x)[1]: x for x in loop.users}
        for n, (init, total, update) in enumerate(g.carried(loop)):
            begun = init in found.results and len(init.users) == g.args(loop)[2].count(init) == 1
            work = (
                _linear(update, total) if n in results and (begun or g.literal(init) == 0) else []
            )
            sums = [x for x in work if x.target is ops.reduce]
            every = [found.results[init], *sums] if begun else sums
            if total not in work or g.yields(total.graph).count(update) > 1:
                continue
            kinds = {(at[x], g.args(x)[2]) for x in every}
            waves = (Layout(x.bits[wave.bit_length() - 1 :]).mask(a) for x, y in kinds for a in y)
            if len(kinds) == 1 and not any(waves) and staying >= {*work, *[init] * begun}:
                found.unfinished.update(sums)
                found.results.pop(init, None)
                found.results[results[n]] = every[0]
    return found


def _linear(node: fx.Node, total: fx.Node) -> list[fx.Node]:
    """The work by which `node` is linear in `total` and in sums, if nothing else sees any of it."""
    operands = list(g.args(node))
    if node.graph is not total.graph or len(node.users) > 1:
        return []
    if node is total or (node.target is ops.reduce and operands[1] is ops.add):
        return [node]
    if node.target not in (ops.add, ops.sub, ops.mul, ops.fma) or operands.count(total) > 1:
        return []
    if node.target in (ops.mul, ops.fma):
        if total not in operands[:2]:
            return []
        operands[:2] = [total]
    parts = [_linear(x, total) if ops.axes(x) == ops.axes(node) else [] for x in operands]
    return [node, *(x for part in parts for x in part)] if all(parts) else []
