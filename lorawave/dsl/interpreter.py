"""Runs a graph, traced or lowered, one tile at a time with each op's eager meaning."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.dependence import dependence


class Workgroup:
    """An `ops.Frame`. In a traced graph an edge tile is shorter: nothing is padded."""

    def __init__(
        self, program: g.Program, sizes: Mapping[str, int], workgroup: Mapping[str, int]
    ) -> None:
        self.sizes, self.tiles, self.workgroup = sizes, program.tiles, workgroup
        self.dims = {axis: dim for dim, axis in enumerate(program.tile_axes)}
        self.positions = {axis: range(size) for axis, size in program.sizes.items()}
        self.positions |= {axis: range(self.tiles[axis]) for axis in program.division.tiled}
        for axis, number in workgroup.items():
            tile = self.tiles[axis]
            self.positions[axis] = range(number * tile, min((number + 1) * tile, sizes[axis]))
        self.positions |= {axis: range(extent) for axis, extent in program.extents.items()}
        self.values: dict[fx.Node, Any] = {}
        self.skipped: set[fx.Node] = set()
        self.operands: tuple[Any, ...] = ()

    def along(self, axis: str, positions: range) -> Tensor:
        shape = [len(positions) if other == axis else 1 for other in self.dims]
        return torch.arange(len(positions)).reshape(shape) + positions.start

    def ranked(self, value: Tensor) -> Tensor:
        return value if value.dim() else value.reshape([1] * len(self.dims))

    def run(self, region: fx.Graph, arguments: Sequence[Any]) -> tuple[Tensor, ...]:
        self.values.update(zip(g.parameters(region), arguments))
        for node in g.statements(region):
            if node not in self.skipped and isinstance(node.target, ops.Op):
                self.values[node] = self.compute(node)
        return tuple(self.values[node] for node in g.yields(region))

    def steps(
        self, axis: str, tiles: Iterable[range], body: fx.Graph, carried: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...]:
        dim, whole = self.dims[axis], self.positions[axis]
        along = [axis in ops.axes(x) for x in g.parameters(body)]
        used = (x for node in body.nodes for x in g.inputs(node) if x.graph is not body)
        outer = {x: self.values[x] for x in used if g.is_tile(x) and axis in ops.axes(x)}
        for tile in tiles:
            self.positions[axis], first = tile, tile.start % len(whole)
            self.values |= {node: x.narrow(dim, first, len(tile)) for node, x in outer.items()}
            parts = [x.narrow(dim, first, len(tile)) if a else x for x, a in zip(carried, along)]
            carried = tuple(
                old.slice_scatter(new, dim, first, first + len(tile)) if a else new
                for old, new, a in zip(carried, self.run(body, parts), along)
            )
        self.values |= outer
        self.positions[axis] = whole
        return carried

    def compute(self, node: fx.Node) -> Any:
        self.operands = node.args
        return g.op(node)(self, *g.map_nodes(node.args, self.values.get))


def interpret(
    program: g.Program,
    arguments: Mapping[str, Any],
    sizes: Mapping[str, int],
    kind: type[Workgroup] = Workgroup,
) -> None:
    """Runs every workgroup in turn on CPU tensors. `program.tiles` must be filled in."""
    values = [
        arguments[g.name(node)].detach()
        if g.is_memory(node)
        else torch.tensor(arguments[g.name(node)], dtype=ops.dtype(node))
        for node in g.parameters(program.graph)
    ]
    spread = program.division.workgroup
    traced = not program.extents  # A lowered graph masks its stores itself.
    needs = dependence(program) if traced else {}
    stores = {node: axes for node, axes in needs.items() if node.target in ops.STORES}
    counts = [max(1, -(-sizes[axis] // program.tiles[axis])) for axis in spread]
    with torch.autocast("cpu", enabled=False):
        for numbers in itertools.product(*map(range, counts)):
            frame = kind(program, sizes, dict(zip(spread, numbers)))
            frame.skipped = {
                store
                for store, axes in stores.items()
                for axis, number in zip(spread, numbers)
                if (sizes[axis] == 0 if axis in axes else number > 0)
            }
            frame.run(program.graph, values)
