"""Proposes tile sizes and thread counts for a GPU, best first. The first that fits is used."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import fx

from lorawave.codegen.abi import Specialization
from lorawave.codegen.gpu.analysis.products import Roles, follows_product, roles
from lorawave.codegen.targets import GpuTarget
from lorawave.codegen.tiling import fixed_tiles, round_up, with_tiles
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.constraints import WaveConstraint

MARGIN = 24  # Registers that resident operands leave for masks and biases.
_CROWDED = 16
_MAX_ATTEMPTS = 16
_MAX_THREADS = 512
_UNDECIDED = 128  # What a tile counts as while it is being chosen.
_ELEMENTS = 4096  # In the tile of a kernel without products.


class Configuration(NamedTuple):
    program: g.Program
    threads: int  # Those that compute. A producer's come on top.
    spare: int  # Registers that the accumulators leave for operands.
    pipelined: bool = True

    @property
    def crowded(self) -> bool:
        return self.spare < _CROWDED


def _power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def _even(axis: str, tile: int) -> int:
    """Extents are powers of two or multiples of 32, so that threads divide them evenly."""
    return _power_of_two(tile) if tile <= 32 else round_up(tile, max(32, _power_of_two(tile) // 8))


def configurations(
    program: g.Program, spec: Specialization, target: GpuTarget
) -> Iterator[Configuration]:
    fixed, unit = fixed_tiles(program), target.matrix
    guess = dict.fromkeys(program.division.tile_sizes, _UNDECIDED) | fixed
    products = {
        n: roles(n, program, guess, unit.rows) for n in g.walk(program.graph) if n.target is ops.mma
    }
    matrices = [found for found in products.values() if found.suits_instruction]

    def pad(axis: str, tile: int) -> int:
        units = [unit.rows for r in matrices if r.row == axis]
        units += [unit.depth for r in matrices if r.k == axis]
        units += [16 for r in matrices if r.column == axis]
        return round_up(_even(axis, tile), max(units, default=1)) if tile > 1 else 1

    options = (
        _product_options(program, products, target) if products else _plain_options(program, spec)
    )
    free = [axis for axis in program.division.tile_sizes if axis not in fixed]
    ranked = []
    for sizes in itertools.product(*(options.get(axis, (1,)) for axis in free)):
        tiled = with_tiles(program, dict(zip(free, sizes)), pad)
        for order, threads in enumerate(_thread_counts(tiled, matrices, target)):
            budget = target.accumulators * 256 // max(threads, 256)
            spare = budget - _accumulators(tiled, products, threads)
            spans = [
                math.prod(tiled.tiles[getattr(r, role)] for r in matrices)
                for role in ("row", "column")
            ]
            ranked.append(
                (
                    (max(0, -spare), -spans[0], -spans[1], -math.prod(sizes), order),
                    Configuration(tiled, threads, spare),
                )
            )
    best = [configuration for _, configuration in sorted(ranked, key=lambda pair: pair[0])]
    yield from best[:_MAX_ATTEMPTS]
    # Last, the smallest tiles with no prefetching, and then with no padding for the instruction.
    least = min(best, key=lambda x: (sum(x.program.tiles.values()), -x.threads))._replace(
        pipelined=False
    )
    yield least
    yield least._replace(program=with_tiles(program, least.program.tiles, _even))


def _product_options(
    program: g.Program, products: Mapping[fx.Node, Roles], target: GpuTarget
) -> dict[str, tuple[int, ...]]:
    """An axis with no role in any product gets tiles of 1. Later entries win."""
    options: dict[str | None, tuple[int, ...]] = {}
    asynchronous, fixed = target.matrix.b is None, fixed_tiles(program)
    # Thin products wait for memory alone. They want many workgroups, and long steps.
    thin = all(fixed.get(found.column or "", _UNDECIDED) <= 32 for found in products.values())
    for role in ("k", "column", "row"):
        for found in products.values():
            axis = getattr(found, role)
            if not found.suits_instruction:
                options.setdefault(axis, (32, 16) if role == "k" else (64, 32, 16))
            elif role == "k":
                options[axis] = (256, 128, 64, 32) if thin and asynchronous else (64, 32)
            elif role == "row":
                options[axis] = (64,) if thin else (128, 64) if asynchronous else (128, 64, 32)
            elif axis in program.division.tiled:
                options[axis] = (128, 64, 32, 16) if asynchronous else (64, 32, 16)
            else:
                options[axis] = (256, 128, 64, 32) if asynchronous else (128, 64, 32)
    return {axis: sizes for axis, sizes in options.items() if axis}


def _plain_options(program: g.Program, spec: Specialization) -> dict[str, tuple[int, ...]]:
    """Gives the room that fixed tiles leave to the axes that are contiguous in some memory."""
    fixed = fixed_tiles(program)
    values = [ops.axes(node) for node in g.walk(program.graph) if g.is_tile(node)]
    room = max(
        1,
        _ELEMENTS
        // _power_of_two(max(math.prod(fixed.get(a, 1) for a in axes) for axes in [(), *values])),
    )
    free = [axis for axis in program.division.tile_sizes if axis not in fixed]
    orders = [
        [*m.axes, m.axes[dim]]
        for k, m in program.memories.items()
        if (dim := spec.storage[k].minor) is not None
    ]
    orders.sort(key=len, reverse=True)
    nearest = [order[-n] for n in range(1, 7) for order in orders if n <= len(order)]
    wide = [axis for axis in dict.fromkeys([*nearest, *free]) if axis in free][:2]
    if len(wide) < 2:
        return dict.fromkeys(wide, (min(room, 2048),))
    first = min(room, 64 if sum(order[-1] == wide[1] for order in orders) else 256)
    return {wide[0]: (first,), wide[1]: (room // first,)}


def _thread_counts(program: g.Program, matrices: list[Roles], target: GpuTarget) -> list[int]:
    extents, unit = program.extents, target.matrix
    largest = max(
        [
            1,
            *(
                math.prod(extents[a] for a in ops.axes(n))
                for n in g.walk(program.graph)
                if g.is_tile(n)
            ),
        ]
    )
    if not matrices:
        counts = [
            min(max(_power_of_two(largest // 8), target.wave), 256 if largest <= 16384 else 1024)
        ]
    elif unit.b is None:
        tall = all(extents[r.row or ""] % (2 * unit.rows) == 0 for r in matrices)
        counts = [2 * unit.threads] if tall else [unit.threads, 2 * unit.threads]
        if waves := program.division.waves:
            counts = [min(max(_power_of_two(waves) * target.wave, unit.threads), _MAX_THREADS)]
    else:
        counts = [n for n in (4 * target.wave, 8 * target.wave) if n <= 256]
    if (hinted := _hinted_waves(program)) and not (matrices and unit.b is None):
        counts.insert(0, min(_power_of_two(hinted) * target.wave, _MAX_THREADS))
    return counts


def _hinted_waves(program: g.Program) -> int | None:
    counts = [
        -(-program.tiles[hint.axis.name] // hint.tile_size)
        for hint in program.division.hints
        if isinstance(hint, WaveConstraint)
        and isinstance(hint.tile_size, int)
        and hint.axis.name in program.tiles
    ]
    return program.division.waves or (math.prod(counts) if counts else None)


def _accumulators(program: g.Program, products: Mapping[fx.Node, Roles], threads: int) -> int:
    """Estimates the registers that one thread needs for the products of the busiest body."""

    def share(node: fx.Node) -> int:
        return math.prod(program.extents[axis] for axis in ops.axes(node)) // threads

    def need(body: fx.Graph) -> int:
        here = [node for node in products if node.graph is body]
        separate = [node for node in here if g.args(node)[2] not in here]
        packed = [share(products[n].a) // 2 for n in here if follows_product(products[n].a)]
        return sum(map(share, separate)) + max(packed, default=0)

    return max((need(node.graph) for node in products), default=0)
