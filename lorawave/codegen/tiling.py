"""What every back end needs in order to choose tile sizes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

from lorawave.codegen.abi import Specialization
from lorawave.dsl.graph import Program


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def power_of_two(n: int) -> int:
    """The least that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def fixed_tiles(program: Program) -> dict[str, int]:
    """The tiles that are not the target's to choose: held axes, and integers in constraints."""
    asked = {axis: n for axis, n in program.division.tile_sizes.items() if isinstance(n, int)}
    return asked | {axis: max(size, 1) for axis, size in program.sizes.items()}


def specialized(program: Program, spec: Specialization) -> Program:
    """Until `with_tiles`, its `tiles` are the largest that a back end should try."""
    return dataclasses.replace(
        program, sizes=spec.sizes, wide=frozenset(spec.wide), tiles=spec.tiles, bounds=spec.bounds
    )


def limited(program: Program, preferred: Mapping[str, int]) -> dict[str, int]:
    return {axis: min(tile, program.tiles.get(axis, tile)) for axis, tile in preferred.items()}


def with_tiles(
    program: Program, chosen: Mapping[str, int], pad: Callable[[str, int], int] | None
) -> Program:
    """Fills in `tiles` and, through `pad(axis, tile)`, `extents`.

    Axes whose constraints name the same symbol get the smallest of their `chosen` sizes.
    """
    asked, tiles = program.division.tile_sizes, fixed_tiles(program)
    for axis, symbol in asked.items():
        if axis not in tiles:
            alike = [other for other in asked if symbol is not None and asked[other] == symbol]
            tiles[axis] = min(chosen[other] for other in alike or [axis])
    extents = {axis: pad(axis, tile) for axis, tile in tiles.items()} if pad else {}
    return dataclasses.replace(program, tiles=tiles, extents=extents)
