"""Chooses tile sizes, and the order of the loops over workgroups."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from torch import fx

from lorawave.codegen import tiling
from lorawave.codegen.nki.layout import PARTITIONS
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import Axes

_STREAMED = 512  # Along contiguous memory, in a kernel without products.
_WIDE = 1024  # The columns of a product. The other operand is read once for each such tile.
_LARGEST = PARTITIONS * _WIDE  # Elements of one value.


def candidates(program: g.Program, stored: Mapping[str, Axes]) -> Iterator[g.Program]:
    """The program with ever smaller tiles. `stored` has each memory's axes as they lie in HBM."""
    nodes, fixed = list(g.walk(program.graph)), tiling.fixed_tiles(program)
    free = [axis for axis in program.division.tile_sizes if axis not in fixed]
    products = [node for node in nodes if node.target is ops.mma]
    rows = [axes[-1] for name, axes in stored.items() if axes and name in program.written]
    chosen = {axis: _preferred(axis, products) for axis in free}
    for axis in rows:
        if chosen.get(axis) == PARTITIONS and axis in program.division.workgroup:
            summed = any(axis in ops.contracted(*g.args(product)) for product in products)
            chosen[axis] = PARTITIONS if summed else _WIDE if products else _STREAMED
            break

    def halve(axes: list[str]) -> bool:
        """Long axes first. Then all but one, which goes on filling the partitions."""
        axes = sorted((a for a in axes if chosen.get(a, 1) > 1), key=chosen.__getitem__)
        if axes:
            chosen[axes[-1] if chosen[axes[-1]] > PARTITIONS else axes[0]] //= 2
        return bool(axes)

    for shape in sorted({ops.axes(node) for node in nodes if g.is_tile(node)}):
        while math.prod((fixed | chosen)[axis] for axis in shape) > _LARGEST and halve([*shape]):
            if sum(chosen.get(axis, 1) > 1 for axis in shape) == 1 and max(chosen.values()) <= 128:
                break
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


def _padded(axis: str, tile: int) -> int:
    """An axis that is longer than the partitions is cut into whole blocks of them."""
    return tile if tile <= PARTITIONS else tiling.round_up(tile, PARTITIONS)


def workgroup_order(program: g.Program) -> list[str]:
    """Innermost is the axis likely to have most tiles. What is the same along it stays in SBUF."""

    def inwards(axis: str) -> tuple[bool, float]:
        return program.tiles[axis] > 1, -abs(math.log2(program.tiles[axis] / PARTITIONS))

    return sorted(reversed(program.division.workgroup), key=inwards)
