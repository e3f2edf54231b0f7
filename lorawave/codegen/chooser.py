"""Chooses the tiles that a kernel leaves to its target, for a call's classes of sizes.

The choice goes into the `Specialization`, and the class does not. So classes that choose alike
share their code, and that code is right for every size, or for every row that fits its tile.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping

from lorawave.codegen import targets
from lorawave.codegen.abi import Specialization
from lorawave.codegen.cpu import tiles as cpu_tiles
from lorawave.codegen.gpu.configure import Proposal, proposals, row_tiles
from lorawave.codegen.gpu.cost import Work
from lorawave.codegen.nki import tiles as nki_tiles
from lorawave.codegen.sizes import NARROW, SHORT, length_class, reread, width_class, widths
from lorawave.codegen.tiling import fixed_tiles, power_of_two, round_up, specialized
from lorawave.dsl.graph import Program

_WORTH_A_COMPILE = 0.9  # Of the first proposal's time, at both ends of the lengths' classes.
_AS_GOOD = 1.04  # Of the best time, for plain products.
_LONG, _MANY = 4096, 32  # What a loop over a length is assumed to cover: in tiles, and one by one.

_Narrow = tuple[tuple[str, int], ...]  # The class of each width up to `NARROW`.


class Chooser:
    """For one traced kernel with its tunings. It sees every new shape, so it remembers."""

    def __init__(self, program: Program, spec: Specialization, target: str) -> None:
        self._program, self._spec, self._target = specialized(program, spec), spec, target
        fixed = fixed_tiles(self._program)
        self._free = [axis for axis in program.division.tile_sizes if axis not in fixed]
        self._widths, self._fixed = widths(self._program), fixed
        self._row = reread(self._program, spec) if target in targets.GPUS else None
        self._assumed = {axis: fixed[axis] for axis in program.held}
        if gpu := targets.GPUS.get(target):
            self._work = Work(program, spec, gpu)
            # A cache of keys grows with every token, and that must not change the choice.
            for axis in program.division.tiled if self._work.multiplies else ():
                if axis not in self._widths:
                    self._assumed[axis] = _MANY if fixed.get(axis) == 1 else _LONG
        self._lengths = [a for a in program.tile_axes if a not in {*self._widths, *self._assumed}]
        self._proposals = functools.lru_cache(64)(self._propose)
        self._cheapest = functools.lru_cache(1024)(self._compare)

    def choose(self, sizes: Mapping[str, int], processors: int | None = None) -> Specialization:
        """`sizes` lacks those that are not known. `processors` defaults to the target's."""
        tiles, bounds = self._tiles(sizes, processors), {}
        if (row := self._row) and 0 < sizes.get(row, 0) <= (tile := (self._fixed | tiles)[row]):
            bounds[row] = tile if sizes[row] == tile else 1, tile
        return dataclasses.replace(self._spec, tiles=tiles, bounds=bounds)

    def _tiles(self, sizes: Mapping[str, int], processors: int | None) -> dict[str, int]:
        if not self._free or self._target not in targets.NAMES:
            return {}
        classes = tuple((axis, width_class(sizes[axis])) for axis in self._widths if axis in sizes)
        gpu = targets.GPUS.get(self._target)
        if gpu and (row := self._row or "") in self._free and row in sizes:
            size = length_class(max(sizes[row], SHORT // 4))[1]
            tiles = row_tiles(self._program, self._spec, gpu, row, size)
        elif gpu and all(axis in sizes for axis in (*self._widths, *self._lengths)):
            processors = processors or gpu.processors
            usual, spread = self._proposals(_narrow(classes))[0], self._program.division.workgroup
            idle = (
                2 * math.prod(-(-sizes.get(x, 1) // usual.tiles[x]) for x in spread) <= processors
            )
            ends = tuple(self._ends(axis, sizes[axis], idle) for axis in self._lengths)
            tiles = self._cheapest(classes, ends, processors)
        else:
            tiles = self._proposals(_narrow(classes))[0].tiles
        return {axis: tiles[axis] for axis in self._free}

    def _ends(self, axis: str, size: int, idle: bool) -> tuple[int, int]:
        """Of a length's class. With `idle`, the usual tiles fill at most half of the GPU."""
        if size <= SHORT and axis in self._free:
            return 1, SHORT
        if self._work.plain:  # One more row of their tiles can cost a whole wave.
            return (round_up(size, SHORT // 4) if axis in self._free else size,) * 2
        if idle and self._work.multiplies:  # Smaller ones pay for as long as they fit one wave.
            return (round_up(size, SHORT) if axis in self._free else size,) * 2
        return length_class(size)

    def _propose(self, narrow: _Narrow) -> list[Proposal]:
        if gpu := targets.GPUS.get(self._target):
            return proposals(self._program, self._spec, gpu, dict(narrow))
        limits = {axis: power_of_two(width) for axis, width in narrow if axis in self._free}
        limited = dataclasses.replace(self._program, tiles=limits)
        if self._target in targets.NEURON:
            first = next(nki_tiles.candidates(limited, nki_tiles.orders(limited, self._spec)))
        else:
            first = next(cpu_tiles.candidates(limited, self._spec, targets.host()))
        return [Proposal(first.tiles)]

    def _compare(
        self, classes: _Narrow, ends: tuple[tuple[int, int], ...], processors: int
    ) -> dict[str, int]:
        """The first proposal that suits the short lengths, unless another is clearly quicker."""
        found, known = self._proposals(_narrow(classes)), self._assumed | dict(classes)
        low, high = (known | {a: x[n] for a, x in zip(self._lengths, ends)} for n in (0, 1))
        if self._work.multiplies:
            short = [axis for axis in self._lengths if axis in self._free and high[axis] <= SHORT]
            found = [x for x in found if all(x.tiles[axis] <= SHORT for axis in short)] or found
        both = [low] if low == high else [low, high]
        times = [[self._work.clocks(*x, sizes, processors) for sizes in both] for x in found]
        ratios = [max(time / first for time, first in zip(pair, times[0])) for pair in times]
        if self._work.plain:  # The earlier ones are more likely to have been compiled.
            return next(x for x, y in zip(found, ratios) if y <= _AS_GOOD * min(ratios)).tiles
        return found[ratios.index(min(ratios)) if min(ratios) < _WORTH_A_COMPILE else 0].tiles


def _narrow(classes: _Narrow) -> _Narrow:
    return tuple((axis, width) for axis, width in classes if width <= NARROW)
