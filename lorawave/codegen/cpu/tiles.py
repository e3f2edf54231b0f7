"""Chooses tile sizes. Tiles are never padded: the loops over them mask their own last vector."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from torch import fx

from lorawave.codegen import abi, tiling
from lorawave.codegen.targets import KIB, CpuTarget
from lorawave.dsl import graph as g
from lorawave.dsl import ops

_BUDGET = 1280 * KIB  # Of scratch. Only part of it is in use at any one time.
_SAVED_BUDGET = 256 * KIB  # IREE's own tools give a worker as much as its L2 cache holds.

_STREAMED = 8192  # The most elements of one value in a kernel without products.
_FEW_PROCESSORS = 4
_THIN = 64  # An axis with no larger a tile adds little to an accumulator.


def budget(spec: abi.Specialization) -> int:
    return _SAVED_BUDGET if spec.contiguous else _BUDGET


def candidates(
    program: g.Program, spec: abi.Specialization, target: CpuTarget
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
    if products:
        long = [axis for axis in free if program.tiles.get(axis, math.inf) > _THIN]
        chosen = {axis: _for_products(axis, program, products, long, target) for axis in free}
        chosen = spec.tiles.copy() or tiling.limited(program, chosen)
        limit = budget(spec) // 16  # Four f32 tiles of this many elements would fill the budget.
    else:
        chosen = {axis: _for_streaming(axis, program, minor) for axis in free}
        limit = _STREAMED

    def halve(axes: Iterable[str]) -> bool:
        """The longest of `axes`. A streamed axis of neighbours is measured in vectors."""
        unit = dict.fromkeys(() if products else minor, 2 * target.lanes)
        lengths = {x: chosen[x] / unit.get(x, 1) for x in axes if chosen.get(x, 1) > 1}
        if lengths:
            chosen[max(lengths, key=lengths.__getitem__)] //= 2
        return bool(lengths)

    for shape in sorted({ops.axes(node) for node in nodes if g.is_tile(node)}):
        while math.prod((fixed | chosen)[axis] for axis in shape) > limit and halve(shape):
            pass
    while True:
        yield tiling.with_tiles(program, chosen, lambda axis, tile: tile)
        if not halve(free):
            return


def _for_products(
    axis: str, program: g.Program, products: list[fx.Node], long: list[str], target: CpuTarget
) -> int:
    roles = {sum(axis in ops.axes(x) for x in g.args(product)) for product in products}
    if 2 not in roles:  # An axis that products only batch over gains nothing from a tile.
        return 1 if 3 in roles else 64
    results = [set(ops.axes(product)).intersection(long) for product in products]
    if any(axes.intersection(program.division.tiled) for axes in results):
        return 64  # Each step has a result of its own to work on, which should stay in L1.
    # A larger accumulator copies each operand less often, but leaves fewer workgroups to share.
    wide = any(axis in axes and len(axes) > 1 for axes in results)
    return 256 if wide and target.processors <= _FEW_PROCESSORS else 128


def _for_streaming(axis: str, program: g.Program, minor: set[str]) -> int:
    """A loop's last tile costs as much as a whole one. A workgroup's costs only what it holds."""
    if axis not in minor:
        return 32
    return 256 if axis in program.division.tiled else 4096
