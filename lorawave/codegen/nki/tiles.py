"""Chooses tile sizes, and the order of the loops over workgroups."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from torch import fx

from lorawave.codegen import abi, tiling
from lorawave.codegen.nki.layout import PARTITIONS
from lorawave.dsl import graph as g
from lorawave.dsl import ops

_STREAMED = 512  # Along contiguous memory, in a kernel without products.
_WIDE = 1024  # The columns of a product. The other operand is read once for each such tile.
_DEEP = 512  # What a step of a loop sums in PSUM, before it adds that to a tile in SBUF.
_LARGEST = PARTITIONS * _WIDE  # Elements of one value, with a deep axis counted as 128 long.


def orders(program: g.Program, spec: abi.Specialization) -> dict[str, list[int]]:
    """Each memory's dimensions as stored."""
    return {
        name: sorted(range(len(memory.axes)), key=lambda dim: dim == spec.storage[name].minor)
        for name, memory in program.memories.items()
    }


def candidates(program: g.Program, orders: Mapping[str, Sequence[int]]) -> Iterator[g.Program]:
    """The program with ever smaller tiles."""
    nodes, fixed = list(g.walk(program.graph)), tiling.fixed_tiles(program)
    products = [node for node in nodes if node.target is ops.mma]
    chosen = {a: _preferred(a, products) for a in program.division.tile_sizes if a not in fixed}

    def elements(axes: Iterable[str]) -> int:
        return math.prod((fixed | chosen)[axis] for axis in axes)

    stores = [g.args(node) for node in nodes if node.target is ops.write and node.args[1]]
    if stores and not any(node.target is ops.matters for node in nodes):
        # The largest result gets long rows, unless that would coarsen the skipping of tiles.
        memory, indices, value, _ = max(stores, key=lambda store: elements(ops.axes(store[2])))
        summed = {axis for product in products for axis in ops.contracted(*g.args(product))}
        for axis in ops.axes(indices[orders[g.name(memory)][-1]].at)[:1]:
            vector = products and elements(ops.axes(value)) == PARTITIONS  # It has no rows.
            if chosen.get(axis) == PARTITIONS and axis not in summed and not vector:
                chosen[axis] = _WIDE if products else _STREAMED
    chosen = tiling.limited(program, chosen) if products else chosen
    for shape in sorted({ops.axes(node) for node in nodes if g.is_tile(node)}):
        while elements(shape) > _LARGEST:
            axes = sorted((a for a in shape if chosen.get(a, 1) > 1), key=chosen.__getitem__)
            if axes and chosen[axes[-1]] > PARTITIONS:
                chosen[axes[-1]] //= 2
            elif len(axes) > 1:  # The longest goes on filling the partitions.
                chosen[axes[0]] //= 2
            else:
                break
    if not any(node.target is ops.matters for node in nodes):
        deep = {axis: _DEEP for axis in _depths(products) if chosen.get(axis) == PARTITIONS}
        chosen |= tiling.limited(program, deep)
    while True:
        yield tiling.with_tiles(program, chosen, _padded)
        longest = max(chosen.values(), default=1)
        if longest == 1:
            return
        chosen = {axis: min(tile, longest // 2) for axis, tile in chosen.items()}


def _preferred(axis: str, products: list[fx.Node]) -> int:
    """An axis that every product merely batches over gains nothing from a tile."""
    roles = [sum(axis in ops.axes(x) for x in g.args(product)) for product in products]
    return 1 if any(roles) and 2 not in roles else PARTITIONS


def _depths(products: list[fx.Node]) -> set[str]:
    """The axes that products sum over, and that none of their results has."""
    summed = {axis for product in products for axis in ops.contracted(*g.args(product))}
    return summed.difference(*map(ops.axes, products))


def _padded(axis: str, tile: int) -> int:
    """An axis that is longer than the partitions is cut into whole blocks of them."""
    return tile if tile <= PARTITIONS else tiling.round_up(tile, PARTITIONS)


def workgroup_order(program: g.Program) -> list[str]:
    """Innermost is the axis likely to have most tiles. What is the same along it stays in SBUF."""

    def inwards(axis: str) -> tuple[bool, float]:
        return program.tiles[axis] > 1, -abs(math.log2(program.tiles[axis] / PARTITIONS))

    return sorted(reversed(program.division.workgroup), key=inwards)
