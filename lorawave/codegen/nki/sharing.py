"""Decides how two cores can share a kernel's workgroups. They have no atomic instructions.

A workgroup axis owns a memory if every access to it has that axis's plain position in one
dimension. Cores that divide such an axis never meet there. Where they may meet in `atomic_add`, the
second core adds to zeros of its own, and the two sums are joined at the end.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from torch import fx

from lorawave.codegen.nki import primitives as p
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import i64


class Sharing(NamedTuple):
    """Without `axes`, the second core repeats the first one's work, on spare memories."""

    axes: tuple[str, ...]  # The workgroup axes of which any one may be divided.
    summed: frozenset[str]  # The memories of which each core has its own sum.
    common: frozenset[str]  # The written memories in which one core may reach the other's places.


def share(program: g.Program) -> Sharing:
    """For a traced graph whose tiles are chosen."""
    accesses: dict[str, list[fx.Node]] = defaultdict(list)
    axes = list(program.division.workgroup)
    for node in g.walk(program.graph):
        if node.target in (ops.read, *ops.STORES) and g.name(node.args[0]) in program.written:
            accesses[g.name(node.args[0])].append(node)
        elif node.target in ops.NESTS:
            bounds = (x for x in node.args if isinstance(x, fx.Node))
            axes = axes if all(is_repeatable(program, x) for x in bounds) else []
    owners, added = {}, set()
    for name, nodes in accesses.items():
        owners[name] = {axis for axis in axes if _owns(program, axis, nodes)}
        kinds = {node.target for node in nodes}
        if kinds == {ops.atomic_add} and program.memories[name].dtype != i64:
            added.add(name)
        elif ops.atomic_add in kinds:
            axes = [axis for axis in axes if axis in owners[name]]
    met = frozenset(name for name in accesses if not owners[name].issuperset(axes))
    return Sharing(tuple(axes), met & added, met - added)


def is_repeatable(program: g.Program, node: fx.Node) -> bool:
    """Whether it follows from positions and unwritten memories, so that any core can compute it."""
    for x in g.ancestors(node):
        carried = x.op == "placeholder" and g.name(x) == "carried" and x.graph is not program.graph
        stale = x.target is ops.read and g.name(x.args[0]) in program.written
        if carried or stale or x.target in (ops.result, p.masked_read):
            return False
    return True


def is_plain(program: g.Program, index: ops.Index, axis: str) -> bool:
    """For a traced graph: whether the index is the position along this axis."""
    at, single = index.at, program.tiles.get(axis) == 1
    if at.target is ops.reduce and single:
        at = g.args(at)[0]
    counts = at.target is ops.self_index or (at.target is ops.tile_index and single)
    return counts and at.args == (axis,)


def _owns(program: g.Program, axis: str, accesses: list[fx.Node]) -> bool:
    """A padded tile reaches into the next one, so its axis owns nothing."""
    dimensions = zip(*(g.args(node)[1] for node in accesses))
    plain = any(all(is_plain(program, index, axis) for index in each) for each in dimensions)
    return plain and program.extents[axis] == program.tiles[axis]
