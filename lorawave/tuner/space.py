"""Proposes candidates: every combination of given values, or the neighbours of the best so far."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from lorawave.codegen import targets
from lorawave.codegen.abi import Specialization
from lorawave.codegen.chooser import Chooser
from lorawave.codegen.gpu.configure import configurations
from lorawave.codegen.gpu.float32 import multipliers
from lorawave.codegen.tiling import specialized
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.constraints import is_count
from lorawave.dsl.errors import ArgumentError
from lorawave.dsl.sized import axis_name, is_axis
from lorawave.runtime.tuning import Tuning, applied

_PRODUCT_TILE = 16  # Matrix instructions would pad a smaller one.
_SPILL = 32  # Accumulators that exceed the registers by more are not worth a compile.


class Choice(NamedTuple):
    """What it leaves out stays as the kernel or the target has it."""

    tiles: tuple[tuple[str, int], ...] = ()
    stages: int | None = None
    waves: int | None = None

    def __str__(self) -> str:
        pairs = [*self.tiles, ("stages", self.stages), ("waves", self.waves)]
        return " ".join(f"{name}={value}" for name, value in pairs if value) or "untuned"

    def tuning(self, key: Tuning) -> Tuning:
        return replace(key, tiles=dict(self.tiles), stages=self.stages, waves=self.waves)


def combinations(asked: Mapping[str, Any], space: Mapping[Any, Sequence[int]]) -> Iterator[Choice]:
    """`asked` has each constrained axis's tile size, as the kernel's author gave it."""
    axes = {}
    for name, values in space.items():
        label = axis_name(name) if is_axis(name) else name
        axes[name] = [axis for axis, tile in asked.items() if label in (axis, str(tile))]
        known = axes[name] or name in ("stages", "waves")
        if not (known and isinstance(values, Sequence) and values and all(map(is_count, values))):
            raise ArgumentError(
                f"Cannot try {values!r} for {name}. Give a list of positive integers for stages, "
                f"waves, one of the constrained axes ({', '.join(asked)}) or their tile symbols."
            )
    for values in itertools.product(*space.values()):
        chosen = dict(zip(space, values))
        tiles = tuple((axis, size) for name, size in chosen.items() for axis in axes[name])
        yield Choice(tiles, chosen.get("stages"), chosen.get("waves"))


class Neighbourhood:
    """Varies what `program` leaves to the target. Axes with one tile symbol change together."""

    def __init__(
        self, program: g.Program, spec: Specialization, target: str, sizes: Mapping[str, int]
    ) -> None:
        self.program, self.spec = specialized(program, spec), spec
        self.chosen = Chooser(program, spec, target).choose(sizes).tiles
        self.target = targets.named(target)
        self.products = any(node.target is ops.mma for node in g.walk(program.graph))
        groups: dict[Any, list[str]] = {}
        for axis, tile in program.division.tile_sizes.items():
            if not isinstance(tile, int):
                groups.setdefault(axis if tile is None else tile, []).append(axis)
        self.groups = list(groups.values())
        self.lengths = {a: max(sizes.get(x, 1) for x in axes) for axes in self.groups for a in axes}

    def start(self) -> Choice:
        """The target's own choice, without tiles that are twice as long as their axes."""
        tiles = dict(self.chosen)
        for axis, length in self.lengths.items():
            while tiles[axis] >= 2 * max(length, _PRODUCT_TILE):
                tiles[axis] //= 2
        return Choice(tuple(tiles.items()))

    def around(self, centre: Choice) -> Iterator[Choice]:
        """One tile doubled or halved, other waves, other stages, and two tiles traded."""
        singles = [[(axes, up)] for axes in self.groups for up in (True, False)]
        trades = [[(a, True), (b, False)] for a, b in itertools.permutations(self.groups, 2)]
        found = [
            centre,
            *(self._resized(centre, move) for move in singles),
            *(centre._replace(waves=waves) for waves in self._waves()),
            *(centre._replace(stages=stages) for stages in self._stages()),
            *(self._resized(centre, move) for move in trades),
        ]
        return filter(self._plausible, dict.fromkeys(found))

    def _resized(self, centre: Choice, move: list[tuple[list[str], bool]]) -> Choice:
        tiles, least = dict(centre.tiles), _PRODUCT_TILE if self.products else 1
        for axes, up in move:
            tile = tiles[axes[0]]
            if tile >= self.lengths[axes[0]] if up else tile // 2 < least:
                return centre
            tiles |= dict.fromkeys(axes, tile * 2 if up else tile // 2)
        return centre._replace(tiles=tuple(tiles.items()))

    def _waves(self) -> tuple[int, ...]:
        if isinstance(self.target, targets.CpuTarget) or self.program.division.waves:
            return ()
        return (4, 8) if self.products else (2, 4, 8, 16)

    def _stages(self) -> tuple[int, ...]:
        if isinstance(self.target, targets.CpuTarget) or self.program.division.stages:
            return ()
        if not (self.products and self.program.division.tiled):
            return ()
        rings = self.target.async_copy and not self.target.buffer_flags
        return (2, 3, 4, 6) if self.target.tma else (1, 2, 3, 4) if rings else (1,)

    def _plausible(self, choice: Choice) -> bool:
        if isinstance(self.target, targets.CpuTarget):
            return True
        program = applied(self.program, [choice.tuning(Tuning(self.program.name))])
        target = multipliers(program, self.spec, self.target)[0]
        return next(configurations(program, self.spec, target)).spare >= -_SPILL
