"""Walks a planned graph and prints the kernel's body."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from torch import fx

from lorawave.codegen.nki import compute, movement, products
from lorawave.codegen.nki import primitives as p
from lorawave.codegen.nki.function import Function
from lorawave.codegen.nki.layout import Tile
from lorawave.codegen.nki.plan import is_flat
from lorawave.codegen.nki.source import sequence
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.errors import Location
from lorawave.dsl.names import names
from lorawave.dsl.types import f32, i1

_MAKERS = {
    ops.constant: compute.fill,
    p.python: compute.fill,
    p.affine: compute.affine,
    p.keep_where: compute.keep_where,
    ops.reduce: compute.reduce,
    ops.read: movement.read,
    p.take: movement.take,
}
_PYTHON = (p.python, p.positions)
_LONGEST_INLINE = 48  # Characters of a Python expression that needs no variable.


class Cache(NamedTuple):
    """Tiles that one workgroup loads and the next ones need again, by the steps of inner loops."""

    across: fx.Node  # The loop before which the cache is emptied.
    keys: list[fx.Node]


class Emitter:
    """The caches share `room` bytes of each partition. `sizes` has what an entry of each takes.

    Printing finds those sizes, so a first emitter, which is given none, serves to measure them.
    """

    def __init__(self, function: Function, room: int, sizes: Mapping[fx.Node, int]) -> None:
        self.f, self.plan, self.source = function, function.plan, function.source
        self.room, self.sizes = room, dict(sizes)
        self.caches = dict(self._find_caches(self.plan.program.graph, [])) if room > 0 else {}
        self._dictionaries: dict[fx.Node, str] = {}
        self._resident: dict[fx.Node, products.Resident] = {}
        self._banks = 0
        self._results: dict[fx.Node, list[Tile]] = {}
        self._quoted: Location | None = None

    def _find_caches(
        self, region: fx.Graph, loops: list[fx.Node]
    ) -> Iterable[tuple[fx.Node, Cache]]:
        program = self.plan.program
        outer = [loop for loop in loops if _axis(loop) in program.division.workgroup]
        for node in g.statements(region):
            if node.target is ops.loop:
                yield from self._find_caches(g.args(node)[-1], [*loops, node])
            elif node.target is ops.read and len(loops) > len(outer) and not is_flat(node):
                used, stable = g.ancestors(node), g.name(node.args[0]) not in program.written
                depends = [n for n, loop in enumerate(outer) if _counter(loop) in used]
                reusing = outer[max(depends, default=-1) + 1 :]
                if stable and reusing and ops.axes(node):
                    keys = [_counter(loop) for loop in loops[len(outer) :]]
                    yield node, Cache(reusing[0], [key for key in keys if key in used] or keys)

    def region(self, graph: fx.Graph) -> None:
        """A shared variable is given back after the last statement that uses its value."""
        last = {x: node for node in graph.nodes for y in g.inputs(node) for x in (y, g.bare(y))}
        for node in g.statements(graph):
            self.statement(node)
            for used in {x: None for y in g.inputs(node) for x in (y, g.bare(y))}:
                if used.graph is graph and last[used] is node:
                    self.release(used)

    def release(self, node: fx.Node) -> None:
        for tile in self.f.tiles[node].values():
            self.f.release(tile)

    def statement(self, node: fx.Node) -> None:
        f = self.f
        if node.target is ops.size:
            f.texts[node] = f.sizes[g.args(node)[0]]
            return
        if node.target in _PYTHON:
            self.python(node)
        if node.target is ops.loop:
            self.loop(node)
        elif node.target is ops.write:
            self.quote(node)
            movement.write(f, node)
        elif node.target is ops.result:
            tile = self._results[g.args(node)[0]][g.args(node)[1]]
            f.tiles[node][tile.layout.partition] = tile
            self.move(node)
        elif node in self.caches:
            self.cached(node)
        elif self.plan.places[node]:
            self.quote(node)
            self.make(node)

    def quote(self, node: fx.Node) -> None:
        """Says which of the author's lines follows."""
        location = g.location(node)
        if location and location != self._quoted and not p.is_immediate(node):
            if text := linecache.getline(*location).partition("  #")[0].strip():
                self.source.comment(f"{Path(location.file).name}:{location.line}: {text}")
            self._quoted = location

    def python(self, node: fx.Node) -> None:
        f, text = self.f, self.f.expression(node)
        name = None if _is_offset(node) else f.author_name(node)
        shared = sum(len(user.users) if _is_alias(user) else 1 for user in node.users) > 1
        shared = shared or any(map(_repeats, node.users))
        simple = text.isidentifier() or text.lstrip("-").isdigit() or node.args[1] == ()
        if not simple and (name or shared or ops.axes(node) or len(text) > _LONGEST_INLINE):
            along = [f"{_word(axis)}_range" for axis in ops.axes(node)]
            variable = self.source.name(next(iter(along), name or _hint(node)))
            self.source.line(f"{variable} = {text}")
            text = variable
        f.texts[node] = text

    def make(self, node: fx.Node) -> None:
        if node.target is ops.mma:
            products.product(self.f, node, self._resident.get(node))
        else:
            for partition in self.plan.places[node]:
                _MAKERS.get(g.op(node), compute.elementwise)(self.f, node, partition)
        if node not in self._resident:
            self.move(node)

    def move(self, node: fx.Node) -> None:
        """Makes the layouts in which the node is wanted but was not made."""
        tiles = self.f.tiles[node]
        for partition in self.plan.wanted[node]:
            if partition not in tiles:
                movement.move(self.f, node, next(iter(tiles.values())), partition)

    def cached(self, node: fx.Node) -> None:
        f, source, cache = self.f, self.source, self._dictionaries[node]
        keys = [f.text(key) for key in self.caches[node].keys]
        key = ", ".join(keys)
        self.quote(node)
        with source.block(f"if {sequence(keys) if len(keys) > 1 else key} not in {cache}"):
            self.make(node)
            kept = [f.tiles[node][partition] for partition in self.plan.wanted[node]]
            variables = ", ".join(tile.name for tile in kept)
            self.sizes[node] = sum(tile.bytes for tile in kept)
            used = (f"{size} * len({self._dictionaries[x]})" for x, size in self.sizes.items())
            with source.block(f"if {' + '.join(used)} <= {self.room - self.sizes[node]}"):
                source.line(f"{cache}[{key}] = {variables}")
        with source.block("else"):
            source.line(f"{variables} = {cache}[{key}]")

    def loop(self, node: fx.Node) -> None:
        f, source, (first, last, _, body) = self.f, self.source, g.args(node)
        axis, *hints = names(node) or [""]
        one_by_one = self.plan.program.tiles.get(axis) == 1
        counter = source.name(f"{axis.lower()}_{'index' if one_by_one else 'step'}")
        f.texts[_counter(node)] = counter
        carried = g.carried(node)
        hints = hints if len(hints) == len(carried) else [""] * len(carried)
        self._results[node] = []
        for (init, value, _), hint in zip(carried, hints):
            tile = f.variable(value, self.plan.home(value), hint or "carried")
            source.line(f"{tile.name} = {f.tile(init, tile.layout.partition).name}")
            self._results[node].append(tile)
        banks, resident = self._banks, {}
        for value, update, needed in products.resident_sums(self.plan, node):
            if self._banks + needed <= products.RESIDENT_BANKS:
                self._banks += needed
                tile = f.tile(value, self.plan.home(value))
                sums = f.allocate(Tile(source.name(f"{tile.name}_psum"), tile.layout, f32), "psum")
                resident[value] = sums
                self._resident[update] = products.Resident(
                    sums, f"{counter} > {_operand(f, first)}"
                )
        for read in (read for read, cache in self.caches.items() if cache.across is node):
            self._dictionaries[read] = source.name(f"{g.name(read.args[0])}_cache")
            source.line(f"{self._dictionaries[read]} = {{}}", "tiles that stay in SBUF")
        start = "" if g.literal(first) == 0 else f"{f.text(first)}, "
        self._quoted = None
        with source.block(f"for {counter} in range({start}{f.text(last)})"):
            before = len(source.lines)
            for _, value, _ in carried:
                self.move(value)
            self.region(body)
            moved = {
                tile.name: f.tile(update, tile.layout.partition).name
                for tile, (_, value, update) in zip(self._results[node], carried)
                if value not in resident
            }
            if moved or len(source.lines) == before:
                source.line(
                    f"{', '.join(moved)} = {', '.join(moved.values())}" if moved else "pass"
                )
        for update in g.yields(body):
            if update.graph is body:
                self.release(update)
        for tile, (init, value, _) in zip(self._results[node], carried):
            if value in resident:
                with source.block(f"if {_operand(f, last)} > {_operand(f, first)}"):
                    start = f.tile(init, tile.layout.partition).name
                    products.leave_psum(f, f.allocate(tile).name, resident[value].name, init, start)
                source.line(f"del {resident[value].name}")
        self._banks, self._quoted = banks, None


def _counter(loop: fx.Node) -> fx.Node:
    return g.parameters(g.args(loop)[-1])[0]


def _axis(loop: fx.Node) -> str:
    return next(iter(names(loop)), "")


def _word(axis: str) -> str:
    return "diagonal" if "-" in axis else axis.lower()


def _operand(f: Function, node: fx.Node) -> str:
    """Safe to put beside a comparison."""
    return f"({text})" if " if " in (text := f.text(node)) else text


def _is_alias(node: fx.Node) -> bool:
    return node.target is p.python and g.args(node)[0] == "{0}"


def _is_offset(node: fx.Node) -> bool:
    """Such a number has the location of the tile that it helps to make, but is not that value."""
    return any(user.target in (p.affine, p.keep_where, p.positions) for user in node.users)


def _repeats(user: fx.Node) -> bool:
    """Whether the user's source has an operand more than once."""
    if user.target is ops.loop:
        return bool(user.args[2])
    fields = re.findall(r"{\d+}", g.args(user)[0]) if user.target in _PYTHON else []
    return len(fields) > len(set(fields))


def _hint(node: fx.Node) -> str:
    """What an unnamed Python value is for."""
    for user in node.users:
        if user.target is ops.loop and _axis(user):
            return f"{_axis(user).lower()}_{'first' if user.args[0] is node else 'last'}"
        if user.target is p.positions:
            return f"{_word(ops.axes(user)[0])}_start"
        if user.target in (ops.read, ops.write):
            memory, indices = g.args(user)[:2]
            for axis, index in zip(ops.axes(memory), indices):
                if index.at is node:
                    return f"{axis.lower()}_index"
    return "flag" if ops.dtype(node) == i1 else "offset"
