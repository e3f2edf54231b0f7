"""Chooses tile sizes. Tiles are never padded: the loops over them mask their own last vector."""

from __future__ import annotations

import math
from collections.abc import Iterator

from lorawave.codegen import abi, tiling
from lorawave.codegen.targets import KIB, CpuTarget
from lorawave.dsl import graph as g
from lorawave.dsl import ops

BUDGET = 768 * KIB  # Of scratch. Only part of it is in use at any time, and that part fits L2.
SAVED_BUDGET = 256 * KIB  # IREE's own tools give a worker as much as its L2 cache holds.

_LARGEST_STREAMED = 8192  # Elements of one value, in a kernel without products.


def candidates(
    program: g.Program, spec: abi.Specialization, target: CpuTarget, budget: int
) -> Iterator[g.Program]:
    """The program with ever smaller tiles, the preferred ones first."""
    nodes = list(g.walk(program.graph))
    products = [node for node in nodes if node.target is ops.mma]
    minor = {
        memory.axes[dim]
        for name, memory in program.memories.items()
        if (dim := spec.storage[name].minor) is not None
    }
    fixed = tiling.fixed_tiles(program)
    free = [axis for axis in program.division.tile_sizes if axis not in fixed]
    chosen = {axis: _preferred(axis, program, products, minor) for axis in free}
    shapes = {ops.axes(node) for node in nodes if g.is_tile(node)} | {()}
    limit = budget // 12 if products else _LARGEST_STREAMED  # A product has three f32 tiles.

    def elements(axes: tuple[str, ...]) -> int:
        return math.prod((fixed | chosen)[axis] for axis in axes)

    def halve(axes: tuple[str, ...] | list[str]) -> bool:
        """Keeps whole vectors for as long as it can, and long runs of memory before others."""
        axes = [axis for axis in axes if chosen.get(axis, 1) > 1]
        if axes:
            vector = 2 * target.lanes
            axis = max(axes, key=lambda a: chosen[a] / (vector if a in minor else 1) ** streamed)
            chosen[axis] //= 2
        return bool(axes)

    streamed = not products
    for shape in sorted(shapes):
        while elements(shape) > limit and halve(shape):
            pass
    while True:
        yield tiling.with_tiles(program, chosen, lambda axis, tile: tile)
        if not halve(free):
            return


def _preferred(axis: str, program: g.Program, products: list[g.fx.Node], minor: set[str]) -> int:
    """An axis that every product merely batches over gains nothing from a tile."""
    roles = [sum(axis in ops.axes(x) for x in g.args(product)) for product in products]
    if 2 in roles:
        return 128
    if products:
        return 1 if any(roles) else 64
    return 4096 if axis in minor else 32
