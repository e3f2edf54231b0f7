"""Walks a planned graph and prints the kernel's body."""

from __future__ import annotations

import itertools
import linecache
import re
from pathlib import Path

from torch import fx

from lorawave.codegen.nki import compute, movement, products, scans
from lorawave.codegen.nki import primitives as p
from lorawave.codegen.nki.caches import Caches
from lorawave.codegen.nki.function import Function
from lorawave.codegen.nki.host import GIVEN
from lorawave.codegen.nki.layout import Tile
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.errors import Location
from lorawave.dsl.names import names
from lorawave.dsl.types import i1

_MAKERS = {
    ops.constant: compute.fill,
    p.python: compute.fill,
    p.affine: compute.affine,
    p.keep_where: compute.keep_where,
    ops.reduce: compute.reduce,
    ops.cumsum: scans.cumsum,
    ops.read: movement.read,
    p.take: movement.take,
    p.to_tile: movement.to_tile,
}
_PYTHON = (p.python, p.positions, p.scalar)
_VIEWS = (p.relabel, ops.bitcast, p.flat, p.keep_where)  # Such a tile may be its operand's.
_LONGEST_INLINE = 48  # Characters of a Python expression that needs no variable.


class Emitter:
    """The caches share `room` bytes of each partition."""

    def __init__(self, function: Function, room: int) -> None:
        self.f, self.plan, self.source = function, function.plan, function.source
        self.caches = Caches(function, room)
        self._results: dict[fx.Node, list[Tile]] = {}
        self._quoted: Location | None = None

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
        if node.target in GIVEN:
            sized = node.target is ops.size
            f.texts[node] = f.sizes[g.args(node)[0]] if sized else f.given[node.target, *node.args]
            return
        if node.target is p.to_scalar:
            tile, low, high = g.args(node)
            f.texts[node] = self.source.name("loaded")
            cell = f"nisa.scalar_load(src={f.tile(tile, None).name}[:1])"
            self.source.line(f"{f.texts[node]} = Number({cell}, {low}, {high})")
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
        elif node in self.caches.reads:
            self.quote(node)
            with self.caches.filling(node):
                self.make(node)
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
        if node.target is not p.python:  # Its text issues instructions, wherever it stands.
            shared = shared or any(x.graph is not node.graph or _is_alias(x) for x in node.users)
        simple = text.isidentifier() or text.lstrip("-").isdigit() or node.args[1] == ()
        if not simple and (name or shared or ops.axes(node) or len(text) > _LONGEST_INLINE):
            along = [f"{_word(axis)}_range" for axis in ops.axes(node)]
            variable = self.source.name(next(iter(along), name or _hint(node)))
            self.source.line(f"{variable} = {text}")
            text = variable
        f.texts[node] = text

    def make(self, node: fx.Node) -> None:
        if node.target is ops.mma:
            products.product(self.f, node)
        else:
            for partition in self.plan.places[node]:
                _MAKERS.get(g.op(node), compute.elementwise)(self.f, node, partition)
        self.move(node)

    def move(self, node: fx.Node) -> None:
        """Makes the layouts in which the node is wanted but was not made."""
        tiles = self.f.tiles[node]
        for partition in self.plan.wanted[node]:
            if partition not in tiles:
                movement.move(self.f, node, next(iter(tiles.values())), partition)

    def loop(self, node: fx.Node) -> None:
        """What it carries lies in tiles outside the body, which each step overwrites."""
        f, source, (first, last, _, body) = self.f, self.source, g.args(node)
        (axis, *hints), carried = names(node) or [""], g.carried(node)
        own = "turn" if axis in self.plan.program.division.workgroup else "step"
        f.texts[g.parameters(body)[0]] = counter = source.name(f"{axis.lower()}_{own}")
        hints = hints if len(hints) == len(carried) else [""] * len(carried)
        self._results[node] = tiles = []
        for (init, value, update), hint in zip(carried, hints):
            tiles.append(f.allocate(f.variable(value, self.plan.home(value), hint or "carried")))
            if p.is_immediate(init):
                f.isa("memset", dst=tiles[-1].name, value=f.immediate(init))
            else:
                self.copy(tiles[-1], f.tile(init, tiles[-1].layout.partition))
            if _overwrites(update, value):
                f.in_place[update] = tiles[-1]
        self.caches.empty_before(node)
        self._quoted = None
        with f.nested(f"_({counter})", f"loop({f.text(first)}, {f.text(last)})"):
            for _, value, _ in carried:
                self.move(value)
            self.region(body)
            updates = []
            for tile, (_, value, update) in zip(tiles, carried):
                new = f.tile(update, tile.layout.partition)
                if _viewed(update) in g.parameters(body) and _viewed(update) is not value:
                    new = self.copy(f.allocate(f.reserve(new.layout, new.dtype)), new)
                updates.append(new)
            for tile, new in zip(tiles, updates):
                self.copy(tile, new)
        self._quoted = None

    def copy(self, dst: Tile, src: Tile) -> Tile:
        if dst.name != src.name:
            self.f.isa("tensor_copy", dst=dst.name, src=src.name)
        return dst


def _viewed(node: fx.Node) -> fx.Node:
    while (node := g.bare(node)).target in _VIEWS:
        node = g.args(node)[0]
    return node


def _overwrites(update: fx.Node, carried: fx.Node) -> bool:
    """Whether one instruction makes the update, and nothing needs the old value after that."""
    binary = isinstance(update.target, ops.Elementwise) and len(update.args) == 2
    adds = update.target is ops.mma and carried not in update.args[:2]
    if update.graph is not carried.graph or not (binary or adds):
        return False
    later = itertools.dropwhile(lambda x: x is not update, update.graph.nodes)
    return all(_viewed(x) is not carried for node in list(later)[1:] for x in g.inputs(node))


def _word(axis: str) -> str:
    return "diagonal" if "-" in axis else axis.lower()


def _is_alias(node: fx.Node) -> bool:
    return node.target in (p.python, p.scalar) and g.args(node)[0] == "{0}"


def _is_offset(node: fx.Node) -> bool:
    """Such a number has the location of the tile that it helps to make, but is not that value."""
    return any(user.target in (p.affine, p.keep_where, p.positions) for user in node.users)


def _repeats(user: fx.Node) -> bool:
    """Whether the user's source has an operand more than once."""
    fields = re.findall(r"{\d+}", g.args(user)[0]) if user.target in _PYTHON else []
    return len(fields) > len(set(fields))


def _hint(node: fx.Node) -> str:
    """What an unnamed Python value is for."""
    for user in node.users:
        if user.target is ops.loop and names(user):
            return f"{names(user)[0].lower()}_{'first' if user.args[0] is node else 'last'}"
        if user.target is p.positions:
            return f"{_word(ops.axes(user)[0])}_start"
        if user.target in (ops.read, ops.write):
            memory, indices = g.args(user)[:2]
            for axis, index in zip(ops.axes(memory), indices):
                if index.at is node:
                    return f"{axis.lower()}_index"
    return "flag" if ops.dtype(node) == i1 else "offset"
