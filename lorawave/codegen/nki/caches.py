"""Keeps in SBUF the tiles that one workgroup loads and the next ones need again.

Such a read lies in inner loops, and does not depend on the innermost loops over workgroups. A
`Cache` of the routines holds its tile for each step of the inner loops, as far as there is room.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from torch import fx

from lorawave.codegen.nki.function import Function
from lorawave.codegen.nki.layout import DTYPES, Tile, on_chip
from lorawave.codegen.nki.plan import flat_index
from lorawave.codegen.nki.sharing import is_repeatable
from lorawave.codegen.nki.source import sequence
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.names import names


class _Reuse(NamedTuple):
    across: fx.Node  # The loop before which the cache is emptied.
    keys: list[fx.Node]  # The inner loops on whose steps the read depends.


class Caches:
    """They share `room` bytes of each partition, and all have as many slots."""

    def __init__(self, f: Function, room: int) -> None:
        self.f, self.reads = f, dict(_find(f.program, f.program.graph, []))
        slot = sum(tile.bytes + 4 for read in self.reads for tile in self._kept(read))
        self.slots = room // max(slot, 1) - 1  # The steps that find no room share one more.
        self.reads = self.reads if self.slots > 0 else {}
        self._variables: dict[fx.Node, str] = {}

    def _kept(self, read: fx.Node) -> list[Tile]:
        plan = self.f.plan
        return [Tile("", plan.layout(read, x), on_chip(ops.dtype(read))) for x in plan.wanted[read]]

    def empty_before(self, loop: fx.Node) -> None:
        f = self.f
        for read, reuse in self.reads.items():
            if reuse.across is loop:
                name = self._variables[read] = f.source.name(f"{g.name(read.args[0])}_cache")
                tiles = (f"({x.layout.shape}, nl.{DTYPES[x.dtype]})" for x in self._kept(read))
                counts = sequence(f.steps(names(key)[0]) for key in reuse.keys)
                f.source.call(
                    f"{name} = Cache", tiles=sequence(tiles), counts=counts, room=self.slots
                )

    @contextlib.contextmanager
    def filling(self, read: fx.Node) -> Iterator[None]:
        """Around the source that makes the read's tiles."""
        f, maker = self.f, self.f.source.name(f"read_{g.name(read.args[0])}")
        with f.nested(f"{maker}()"):
            yield
            tiles = [f.tiles[read][partition] for partition in f.plan.wanted[read]]
            f.source.line(f"return {(variables := sequence(tile.name for tile in tiles))}")
        steps = sequence(f.text(_counter(key)) for key in self.reads[read].keys)
        f.source.line(f"{variables} = {self._variables[read]}.fetch({steps}, {maker})")


def _find(
    program: g.Program, region: fx.Graph, loops: list[fx.Node]
) -> Iterator[tuple[fx.Node, _Reuse]]:
    outer = [x for x in loops if names(x)[:1] and names(x)[0] in program.division.workgroup]
    for node in g.statements(region):
        if node.target is ops.loop:
            yield from _find(program, g.args(node)[-1], [*loops, node])
        elif node.target is ops.read and ops.axes(node) and not flat_index(node):
            used = g.ancestors(node)
            depends = [n for n, loop in enumerate(outer) if _counter(loop) in used]
            reusing = outer[max(depends, default=-1) + 1 :]
            keys = [loop for loop in loops[len(outer) :] if _counter(loop) in used]
            counted = all(names(x) and names(x)[0] in program.division.tiled for x in keys)
            if reusing and keys and counted and is_repeatable(program, node):
                yield node, _Reuse(reusing[0], keys)


def _counter(loop: fx.Node) -> fx.Node:
    return g.parameters(g.args(loop)[-1])[0]
