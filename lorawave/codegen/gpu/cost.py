"""Estimates a kernel's time on a GPU, in clocks, to compare one choice of tiles with another.

Workgroups go over the processors in waves, and a wave takes as long when it is partly filled. A
ragged tile costs as much as a whole one. So 8192 x 768 results take two waves on 132 processors,
in tiles of 128 x 256 and of 128 x 192 alike, and the second are a quarter quicker. But smaller
tiles load more for each product, and no choice beats the time that memory needs for the tensors.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping

from torch import fx

from lorawave.codegen.targets import GpuTarget
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import Axes, union

_START = 2000  # Clocks to launch a kernel and to fill its pipeline.
_LATENCY = 1500  # Of a step that waits for its reads, as those without products do.
_RESIDENT = 4  # So many workgroups of such a kernel wait on a processor at once.
_CACHE_BYTES = 56  # What a processor moves to or from the L2 cache in a clock.
_ATOMICS = 1.4  # Additions that the L2 cache does in a clock, for each processor.
_FEW_ROWS, _EXPOSED = 64, 1.5  # With so few rows, no other waves' products hide a wave's waits.


class Work:
    """What a kernel does for each element of some axes, whatever its tiles."""

    def __init__(self, program: g.Program, target: GpuTarget) -> None:
        self.target, self.division = target, program.division
        self.multiplies, self.loaded, self.stored, self.atomics = (
            Counter[Axes]() for _ in range(4)
        )
        self.loops = Counter(_nests(program.graph))
        for node in g.walk(program.graph):
            if node.target is ops.mma:
                self.multiplies[union(*map(ops.axes, g.args(node)))] += 1
            elif node.target is ops.read:
                self.loaded[ops.axes(node)] += ops.dtype(node).itemsize
            elif node.target is ops.write:
                value = g.args(node)[2]
                self.stored[ops.axes(value)] += ops.dtype(value).itemsize
            elif node.target is ops.atomic_add and _is_dense(node):
                self.atomics[ops.axes(g.args(node)[2])] += 1

    def clocks(
        self, tiles: Mapping[str, int], rows: int, sizes: Mapping[str, int], processors: int
    ) -> float:
        """`rows` are those of the products' tiles."""
        counts = {axis: -(-sizes[axis] // tile) for axis, tile in tiles.items()}
        workgroups = math.prod(counts[axis] for axis in self.division.workgroup)
        waves = -(-workgroups // processors)
        covered = {**tiles} | {axis: tiles[axis] * counts[axis] for axis in self.division.tiled}

        multiplying = _total(self.multiplies, covered) / self.target.multiplies
        multiplying *= _EXPOSED if rows <= _FEW_ROWS else 1
        loading, storing = (_total(x, covered) / _CACHE_BYTES for x in (self.loaded, self.stored))
        busy = waves * (max(multiplying, loading) + storing)
        busy += workgroups * _total(self.atomics, covered) / (_ATOMICS * processors)
        if not self.multiplies:
            busy += -(-waves // _RESIDENT) * max(_total(self.loops, counts), 1) * _LATENCY
        moved = _total(self.loaded, sizes) + _total(self.stored, sizes)
        return _START + max(busy, moved / (self.target.memory_bytes * processors))


def _nests(graph: fx.Graph, outer: Axes = ()) -> Iterator[Axes]:
    """The axis of each loop, after those of the loops around it."""
    for node in graph.nodes:
        if node.target is ops.iterate:
            axis, *_, body = g.args(node)
            yield from ((*outer, axis), *_nests(body, (*outer, axis)))


def _total(amounts: Mapping[Axes, int], extents: Mapping[str, int]) -> int:
    return sum(n * math.prod(map(extents.__getitem__, axes)) for axes, n in amounts.items())


def _is_dense(store: fx.Node) -> bool:
    """Whether each index follows one axis. Additions at `i - j` are first summed in the tile."""
    return all(len(ops.axes(index.at)) <= 1 for index in g.args(store)[1])
