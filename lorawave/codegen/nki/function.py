"""The state of the function being printed: its variables, and the SBUF that they hold.

A tile stays allocated for as long as a variable names it. Values that the author named keep their
names. The others take turns in a few variables, which bounds what is allocated.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import fx

from lorawave.codegen.nki import primitives as p
from lorawave.codegen.nki.host import VARIABLES
from lorawave.codegen.nki.layout import DTYPES, Layout, Tile, on_chip
from lorawave.codegen.nki.plan import Partition, Plan
from lorawave.codegen.nki.source import Source, number, tidy
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.errors import ResourceError
from lorawave.dsl.names import names
from lorawave.dsl.types import i1, i32, show_axes

_FREE_DIMENSIONS = 4
_LONGEST_HINT = 16
_SCRATCH = {i1: "test", i32: "ints"}


class Function:
    def __init__(self, plan: Plan, reserved: Iterable[str]) -> None:
        self.plan, self.program = plan, plan.program
        self.source = Source([*reserved, *VARIABLES, "nki", "nisa", "nl", "lnc", "math", "psum"])
        self.tiles: dict[fx.Node, dict[Partition, Tile]] = defaultdict(dict)
        self.texts: dict[fx.Node, str] = {}  # Of memories, and of what Python computes.
        self.sizes: dict[str, str] = {}  # The variable for each axis's size.
        self.given: dict[tuple[object, ...], str] = {}  # Those for the cores' ops, with arguments.
        self.in_place: dict[fx.Node, Tile] = {}  # Updates that overwrite what their loop carries.
        self.held: dict[str, int] = {}  # The bytes of a partition that each variable holds.
        self._idle: dict[tuple[str, int], list[str]] = defaultdict(list)
        self._pools: dict[str, tuple[str, int]] = {}
        self._counters: dict[str, str] = {}
        self._peak = 0

    @property
    def sbuf_bytes(self) -> int:
        """A tile is allocated before the one that it replaces is let go."""
        return max(self._peak, sum(self.held.values()) + max(self.held.values(), default=0))

    @contextlib.contextmanager
    def nested(self, header: str, decorator: str = "") -> Iterator[None]:
        """An inner function. It has variables of its own, whose tiles go when it returns."""
        held, idle, self._idle = dict(self.held), self._idle, defaultdict(list)
        with self.source.function(header, decorator):
            yield
        self._peak, self.held, self._idle = self.sbuf_bytes, held, idle

    def tile(self, node: fx.Node, partition: Partition) -> Tile:
        return self.tiles[node][partition if partition in ops.axes(node) else None]

    def text(self, node: fx.Node) -> str:
        """The Python expression for a memory, a constant or a value that Python computes."""
        node = g.bare(node)
        return number(g.literal(node)) if node.target is ops.constant else self.texts[node]

    def steps(self, axis: str) -> str:
        """The source for the number of an axis's tiles, which is at least 1."""
        tile, size = self.program.tiles[axis], self.sizes.get(axis, self.program.sizes.get(axis))
        return f"max({size}, 1)" if tile == 1 else f"max(({size} + {tile - 1}) // {tile}, 1)"

    def immediate(self, node: fx.Node) -> str:
        """As `text`, but a bool is an integer."""
        if ops.dtype(node) != i1:
            return self.text(node)
        known = g.literal(node)
        return f"int({self.text(node)})" if known is None else str(int(known))

    def expression(self, node: fx.Node) -> str:
        template, operands = g.args(node)[:2]
        return tidy(template.format(*(f"({self.text(x)})" for x in operands)))

    def author_name(self, node: fx.Node) -> str | None:
        """Of the nodes that one value of the author's became, the last one takes its name."""
        found = names(node)
        if not found or any(names(user) == found for user in node.users):
            return None
        return found[0] if len(found) == 1 and found[0] not in self.program.extents else None

    def variable(self, node: fx.Node, partition: Partition, hint: str | None = None) -> Tile:
        """Names the node's tile in one layout, without allocating it."""
        layout, dtype = self.plan.layout(node, partition), ops.dtype(node)
        if len(layout.free) > _FREE_DIMENSIONS:
            raise ResourceError(
                f"This value has the axes {show_axes(ops.axes(node))}, but the limit for an NKI "
                f"tile is {_FREE_DIMENSIONS} free dimensions. Give some a tile size of 1.",
                g.location(node),
            )
        hint = hint or self.author_name(node)
        if not hint and node.target is ops.read:
            hint = f"{g.name(node.args[0])}_tile"
        elif not hint and p.is_immediate(node) and not ops.axes(node):
            text = self.text(node).replace("-", "minus_")
            hint = f"const_{text}" if len(text) <= _LONGEST_HINT else "const"
        if hint and self.tiles[node]:
            hint += f"_by_{partition.lower()}" if partition else "_everywhere"
        self.tiles[node][partition] = self.reserve(layout, dtype, hint)
        return self.tiles[node][partition]

    def reserve(self, layout: Layout, dtype: torch.dtype, hint: str | None = None) -> Tile:
        """Without a hint the variable is a shared one, to be given back with `release`."""
        size = layout.elements * on_chip(dtype).itemsize
        pool = _SCRATCH.get(dtype if dtype == i1 else on_chip(dtype), "tmp"), size
        reuses = not hint and self._idle[pool]
        name = self._idle[pool].pop() if reuses else self.source.name(hint or pool[0])
        self.held[name] = size
        if not hint:
            self._pools[name] = pool
        return Tile(name, layout, on_chip(dtype))

    def release(self, tile: Tile) -> None:
        if tile.name in self._pools:
            self._idle[self._pools.pop(tile.name)].append(tile.name)

    def allocate(self, tile: Tile, buffer: str = "sbuf") -> Tile:
        arguments = f"{tile.layout.shape}, dtype=nl.{DTYPES[tile.dtype]}, buffer=nl.{buffer}"
        self.source.line(f"{tile.name} = nl.ndarray({arguments})", str(tile.layout))
        return tile

    def new(self, node: fx.Node, partition: Partition) -> Tile:
        if (tile := self.in_place.get(node)) and tile.layout.partition == partition:
            self.tiles[node][partition] = tile
            return tile
        return self.allocate(self.variable(node, partition))

    def isa(self, instruction: str, **arguments: object) -> None:
        self.source.call(f"nisa.{instruction}", **arguments)

    @contextlib.contextmanager
    def each(self, dims: Mapping[str, int]) -> Iterator[dict[str, str]]:
        """Loops over dimensions of a tile. Gives the source of the position along each."""
        with contextlib.ExitStack() as loops:
            at = dict.fromkeys(dims, "0")
            for dim in (dim for dim, size in dims.items() if size > 1):
                if dim not in self._counters:
                    self._counters[dim] = self.source.name(dim.lower() + "_at" * (" " not in dim))
                at[dim] = self._counters[dim]
                loops.enter_context(self.source.block(f"for {at[dim]} in range({dims[dim]})"))
            yield at
