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

from lorawave.codegen.abi import Specialization
from lorawave.codegen.gpu.analysis.products import contiguous, is_plain
from lorawave.codegen.targets import GpuTarget
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import Axes, union

_START = 2000  # Clocks to launch a kernel and to fill its pipeline.
_LATENCY = 1500  # Of a step that waits for its reads, as those without products do.
_RESIDENT = 4  # So many workgroups of such a kernel wait on a processor at once.
_CACHE_BYTES = 56  # What a processor moves to or from the L2 cache in a clock.
_LINE, _ROW = 128, 1.8  # TMA takes so many clocks for each row of a copy, of at most a line.
_SCATTERED = 3  # Mapped stores take so much longer where a product's rows are its columns.
_ATOMICS = 1.4  # Additions that the L2 cache does in a clock, for each processor.
_FEW_ROWS, _EXPOSED = 64, 1.5  # With so few rows, no other waves' products hide a wave's waits.


def copy_clocks(nbytes: int, row_bytes: int, shared: bool) -> float:
    """Of a tile by TMA. A partner can ask for half of its rows, but every byte must arrive."""
    return _ROW * nbytes / min(_LINE, (row_bytes & -row_bytes) * (1 + shared))


class Work:
    """What a kernel does for each element of some axes, whatever its tiles.

    Its `plain` products run on from step to step, fed by TMA, so they hide their own waits.
    """

    def __init__(self, program: g.Program, spec: Specialization, target: GpuTarget) -> None:
        self.target, self.division = target, program.division
        self.plain, self.mapped = Counter[Axes](), False
        self.copied: list[tuple[Axes, Axes]] = []  # Their operands' axes, and the contiguous ones.
        self.multiplies, self.loaded, self.stored, self.atomics = (
            Counter[Axes]() for _ in range(4)
        )
        self.loops = Counter(_nests(program.graph))
        for node in g.walk(program.graph):
            if node.target is ops.mma and target.matrix.b is None and is_plain(node):
                self.plain[union(*map(ops.axes, g.args(node)))] += 1
                self.copied += [(ops.axes(x), contiguous(x, spec)) for x in g.args(node)[:2]]
            if node.target is ops.mma:
                self.multiplies[union(*map(ops.axes, g.args(node)))] += 1
            elif node.target is ops.read:
                self.loaded[ops.axes(node)] += ops.dtype(node).itemsize
            elif node.target is ops.write:
                _, indices, value, _ = g.args(node)
                self.mapped |= any(x.at.target is not ops.self_index for x in indices)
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
        exposed = multiplying - _total(self.plain, covered) / self.target.multiplies
        multiplying += exposed * (_EXPOSED - 1) * (rows <= _FEW_ROWS)
        loading, storing = (_total(x, covered) / _CACHE_BYTES for x in (self.loaded, self.stored))
        turned = self.plain and rows > _FEW_ROWS and rows % _FEW_ROWS
        storing *= _SCATTERED if turned and self.mapped else 1
        for axes, along in self.copied:
            nbytes, row = _total({axes: 2}, covered), _total({along: 2}, tiles) if along else _LINE
            even = (counts[axis] % 2 == 0 for axis in self.division.workgroup if axis not in axes)
            loading += copy_clocks(nbytes, row, any(even)) - nbytes / _CACHE_BYTES
        together = _overlapped if self.plain else max
        busy = waves * (together(multiplying, loading) + storing)
        busy += workgroups * _total(self.atomics, covered) / (_ATOMICS * processors)
        if not self.multiplies:
            busy += -(-waves // _RESIDENT) * max(_total(self.loops, counts), 1) * _LATENCY
        moved = _total(self.loaded, sizes) + _total(self.stored, sizes)
        return _START + together(busy, moved / (self.target.memory_bytes * processors))


def _overlapped(one: float, other: float) -> float:
    """The longer of two times, and a little more where they are close: neither is quite hidden."""
    return math.sqrt(math.hypot(one**2, other**2))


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
