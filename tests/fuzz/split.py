"""Runs a kernel with one axis split into blocks, which must change nothing."""

import random

import lorawave as lw
from lorawave.dsl.graph import walk
from lorawave.dsl.ops import cumsum
from lorawave.dsl.types import symbol


def split(kernel, seed, wrap=lambda kernel: kernel):
    """A function that is called like `kernel`. The seed picks an axis without fixed tiles."""

    def call(*args):
        rng, (program, _, bound) = random.Random(seed), kernel._bind(args)
        scanned = [x.args[1] for x in walk(program.graph) if x.target is cumsum]
        tiles, whole = program.division.tile_sizes, {*program.division.rules, *scanned}
        if not (
            free := [axis for axis in sorted(bound.sizes.keys() - whole) if not tiles.get(axis)]
        ):
            return wrap(kernel)(*args)
        axis = rng.choice(free)
        length = bound.sizes[axis]
        count = rng.choice([n for n in range(1, 8) if length % n == 0][-2:])
        views = [
            x.unflatten(memory.axes.index(axis), (count, length // count))
            if axis in memory.axes
            else x
            for x, memory in zip(args, program.memories.values())
        ]
        size = rng.choice([None, length // count or None])
        return wrap(kernel.split(symbol(axis), lw.symbols("O"), size))(*views, *args[len(views) :])

    return call
