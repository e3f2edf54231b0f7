"""Constraints: how a kernel's axes are divided between workgroups and loop steps."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import sympy

from lorawave.dsl.errors import DefinitionError
from lorawave.dsl.sized import Rule, axis_name, is_axis

TileSize: TypeAlias = int | sympy.Symbol | None

MAX_TILE = 1 << 20


def is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def is_tile_size(value: Any) -> bool:
    return is_count(value) and value <= MAX_TILE


@dataclass(frozen=True)
class AxisConstraint:
    axis: sympy.Expr | int
    tile_size: TileSize = None

    @property
    def name(self) -> str:
        return axis_name(self.axis)

    def __post_init__(self) -> None:
        name, size = type(self).__name__, self.tile_size
        if not (is_axis(self.axis) and self.name):
            raise DefinitionError(f"{name} takes an axis made by lw.symbols, not {self.axis!r}.")
        if not (size is None or isinstance(size, sympy.Symbol) or is_tile_size(size)):
            raise DefinitionError(
                f"{name}({self.axis}) has tile size {size!r}. Give a positive integer up to "
                f"{MAX_TILE}, a symbol, or None to leave it to the target."
            )


@dataclass(frozen=True)
class WorkgroupConstraint(AxisConstraint):
    """Gives each tile of `axis` to its own workgroup.

    Workgroups next to each other differ in the axis with the lowest `workgroup_dim`. Axes without
    one follow in the order of the constraints.
    """

    workgroup_dim: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        dim = self.workgroup_dim
        if not (dim is None or dim == 0 or is_count(dim)):
            raise DefinitionError(f"workgroup_dim is {dim!r}. Give an integer from 0, or None.")


@dataclass(frozen=True)
class TilingConstraint(AxisConstraint):
    """Lets `iterate(axis)` walk `axis` one tile at a time."""


@dataclass(frozen=True)
class WaveConstraint(AxisConstraint):
    """A hint: each wave of a GPU workgroup should cover `tile_size` of the axis's tile."""

    def __post_init__(self) -> None:
        if not isinstance(self.tile_size, sympy.Expr):  # Wave's authors write `BLOCK_M / 2`.
            super().__post_init__()


@dataclass(frozen=True)
class HardwareConstraint:
    """A hint: a GPU workgroup's waves, and how many steps' operands it holds at once.

    The target fixes a wave's width.
    """

    threads_per_wave: int | None = None
    waves_per_block: int | tuple[int, ...] | None = None
    stages: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            counts = value if isinstance(value, tuple) and name != "stages" else (value,)
            if value is not None and not all(map(is_count, counts)):
                raise DefinitionError(f"{name} is {value!r}. Give a positive integer, or None.")


Constraint = AxisConstraint | HardwareConstraint


@dataclass(frozen=True)
class Division:
    """A kernel's constraints by axis name. `workgroup` starts with the fastest-changing axis.

    `rules` give the sizes of some axes, each from those of the memories and the earlier ones.
    """

    workgroup: tuple[str, ...]
    tiled: tuple[str, ...]
    tile_sizes: dict[str, TileSize]
    hints: tuple[WaveConstraint | HardwareConstraint, ...]
    rules: dict[str, Rule] = field(default_factory=dict)

    @property
    def stages(self) -> int | None:
        """Of several hints the first counts, here and for `waves`."""
        return next((hint.stages for hint in self._hardware() if hint.stages), None)

    @property
    def waves(self) -> int | None:
        waves = next((x.waves_per_block for x in self._hardware() if x.waves_per_block), None)
        return math.prod(waves) if isinstance(waves, tuple) else waves

    def without_loops(self, axes: Collection[str]) -> Division:
        sizes = {a: n for a, n in self.tile_sizes.items() if a in self.workgroup or a not in axes}
        return replace(self, tiled=tuple(a for a in self.tiled if a in sizes), tile_sizes=sizes)

    def _hardware(self) -> list[HardwareConstraint]:
        return [hint for hint in self.hints if isinstance(hint, HardwareConstraint)]

    @classmethod
    def of(cls, constraints: Sequence[Constraint]) -> Division:
        sizes: dict[str, TileSize] = {}
        for constraint in constraints:
            if not isinstance(constraint, Constraint):
                raise DefinitionError(f"lw.kernel takes a list of constraints, not {constraint!r}.")
            if isinstance(constraint, WorkgroupConstraint | TilingConstraint):
                if constraint.name in sizes:
                    raise DefinitionError(
                        f"The axis {constraint.axis} is divided twice. "
                        "Keep one WorkgroupConstraint or one TilingConstraint for it."
                    )
                sizes[constraint.name] = constraint.tile_size
        spread = [c for c in constraints if isinstance(c, WorkgroupConstraint)]
        spread.sort(key=lambda c: (c.workgroup_dim is None, c.workgroup_dim))
        return cls(
            workgroup=tuple(c.name for c in spread),
            tiled=tuple(c.name for c in constraints if isinstance(c, TilingConstraint)),
            tile_sizes=sizes,
            hints=tuple(
                c for c in constraints if isinstance(c, WaveConstraint | HardwareConstraint)
            ),
        )
