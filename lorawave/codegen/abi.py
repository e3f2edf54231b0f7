"""What a compiled kernel assumes about its arguments, and how they reach it.

A kernel takes a list of 64-bit slots: each memory's address, each scalar (an f32 in the low half),
each run-time size, and each stride that it does not know, in elements. The `contiguous` variants
that saved files hold take their memories as IREE bindings instead, and derive the strides.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lorawave.dsl.graph import Program

ALIGNMENT = 16
NEAR_BYTES = 1 << 31
WORKER_BYTES = 4 << 20  # The scratch memory that the runtime gives each CPU worker.
COUNTER_BYTES = 128  # What follows a counter in a GPU's scratch memory must be aligned to this.
# Added to that memory's address, it says not to use the counter. LLVM folds any bit below 16.
NO_COUNTER = 64


class Storage(NamedTuple):
    """What is known of how one memory is laid out.

    `minor` is a dimension of stride 1. If `aligned`, the memory is not empty, and its address, its
    other strides and its size along `minor` are all multiples of 16 bytes. Unless it is `far`, it
    spans at most `NEAR_BYTES`. Saved code, which takes every size, does not rely on that.
    """

    minor: int | None
    aligned: bool = False
    far: bool = False


@dataclass(frozen=True)
class Specialization:
    """`sizes` are those of the held axes. `wide` and `bounds` are the `Program`'s.

    `tiles` are those to try first. Unlike the rest, they make no call wrong, only slower. Without
    them a back end takes every axis to be long. With `tf32`, a float32 product may be TF32.
    """

    sizes: dict[str, int]
    storage: dict[str, Storage]
    wide: tuple[str, ...]
    contiguous: bool = False
    tiles: dict[str, int] = field(default_factory=dict)
    bounds: dict[str, tuple[int, int]] = field(default_factory=dict)
    tf32: bool = False


def saved_variants(program: Program, spec: Specialization) -> list[Specialization]:
    """For contiguous tensors: a variant for calls like `spec`'s, then one for every size."""
    last = {name: len(m.axes) - 1 if m.axes else None for name, m in program.memories.items()}
    plain = {name: Storage(dim) for name, dim in last.items()}
    usual = {
        name: known._replace(far=False) if known.minor == last[name] else plain[name]
        for name, known in spec.storage.items()
    }
    every = tuple(sorted({*_axes(program), *program.scalars}))
    return [
        Specialization(spec.sizes, usual, spec.wide, contiguous=True, tf32=spec.tf32),
        Specialization(spec.sizes, plain, every, contiguous=True, tf32=spec.tf32),
    ]


def _axes(program: Program) -> list[str]:
    named = (axis for memory in program.memories.values() for axis in memory.axes)
    return list(dict.fromkeys([*named, *program.division.rules]))


class Slot(NamedTuple):
    kind: str  # "address", "scalar", "size" or "stride"
    name: str
    dim: int = 0


def slots(program: Program, specialization: Specialization) -> tuple[Slot, ...]:
    """Those that change from call to call come first."""
    memories = program.memories
    return (
        *(Slot("address", name) for name in memories),
        *(Slot("scalar", name) for name in program.scalars),
        *(Slot("size", axis) for axis in _axes(program) if axis not in specialization.sizes),
        *(
            Slot("stride", name, dim)
            for name, memory in memories.items()
            for dim in range(len(memory.axes))
            if dim != specialization.storage[name].minor and not specialization.contiguous
        ),
    )


@dataclass(frozen=True)
class Entry:
    """All that a launcher needs to know about one variant of a kernel.

    The grid has one dimension, with a workgroup for each combination of tiles of the axes in
    `grid`. A `persistent` kernel loops over those, and takes any number of workgroups.
    """

    symbol: str
    specialization: Specialization
    slots: tuple[Slot, ...]
    grid: dict[str, int]
    threads: int = 1
    persistent: bool = False
    scratch_bytes: int = 0  # Of global memory, for each workgroup.
    counter_bytes: int = 0  # Before those. They are 0 at the launch, and again at its end.
    resources: dict[str, int] = field(default_factory=dict)
    resident: int = 1  # Workgroups that share a processor.
    paired: str | None = None  # Neighbours along this axis can share their loads.
    uneven: bool = False  # Whether its tiles differ in their work.

    def workgroups(self, sizes: Mapping[str, int]) -> int:
        return math.prod(self._tiles(axis, sizes) for axis in self.grid)

    def cluster(self, sizes: Mapping[str, int], workgroups: int) -> int:
        """2 if every workgroup and every tile has a partner, and none will claim tiles. Else 1."""
        if not self.paired or (self.counter_bytes and self.workgroups(sizes) > workgroups):
            return 1
        return math.gcd(2, workgroups, self._tiles(self.paired, sizes))

    def _tiles(self, axis: str, sizes: Mapping[str, int]) -> int:
        return max(1, -(-sizes[axis] // self.grid[axis]))

    def room(self, workgroups: int) -> int:
        """The bytes of scratch memory for a launch."""
        return self.counter_bytes + workgroups * self.scratch_bytes

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Entry:
        spec = data["specialization"]
        storage = {name: Storage(*known) for name, known in spec["storage"].items()}
        spec = Specialization(**spec | {"storage": storage, "wide": tuple(spec["wide"])})
        data = data | {"specialization": spec, "slots": tuple(Slot(*s) for s in data["slots"])}
        return cls(**data)


class Function(NamedTuple):
    """A back end's output: the MLIR statements of one variant's `func.func`."""

    entry: Entry
    body: str
