"""Interprets a kernel's lowered graph, padding included: a test of the passes alone."""

import dataclasses
import random

from lorawave import passes
from lorawave.codegen.tiling import round_up, specialized, with_tiles
from lorawave.dsl.interpreter import interpret
from lorawave.runtime.binding import specialize

PADDINGS = (
    lambda axis, tile: 1 << (tile - 1).bit_length(),
    lambda axis, tile: round_up(tile, 16) if tile > 1 else 1,
    lambda axis, tile: round_up(tile, 4),
)


def lowered(kernel, seed=0):
    """A function that is called like `kernel`, and gives the program after each pass.

    The seed picks the tile sizes that are left to the target, and how tiles are padded.
    """

    def call(*args):
        rng = random.Random(seed)
        program, _, bound = kernel._bind(args)
        program = specialized(program, specialize(bound, program.held, False))
        if seed % 8 == 7:  # As in a saved kernel, which assumes nothing about magnitudes.
            program = dataclasses.replace(program, wide=frozenset(bound.sizes | bound.scalars))
        tiles = {axis: rng.choice([16, 32, 64]) for axis in program.division.tile_sizes}
        stages = {}
        program = passes.lower(with_tiles(program, tiles, PADDINGS[seed % 3]), stages)
        interpret(program, bound.tensors | bound.scalars, bound.sizes)
        return stages

    return call
