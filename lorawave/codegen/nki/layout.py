"""How a tile lies in SBUF, and the views of it that instructions take.

One axis runs across the partitions, and the others are free. For the axes M = 256 and N = 64:

    partition M      shape (128, 2, 64)       M is longer than the partitions, so it has 2 blocks
    partition N      shape (64, 256)
    no partition     shape (128, 256, 64)     every partition holds the whole tile

The last is how a value meets a tile whose partition axis it lacks: no view can broadcast across
partitions.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lorawave.dsl.types import bf16, f8e5m2, f16, f32, i1, i8, i16, i32, u8

PARTITIONS = 128
FILLER = "no axis"  # A dimension of size 1, for a tile that has no free axis.

DTYPES = {
    f32: "float32",
    f16: "float16",
    bf16: "bfloat16",
    f8e5m2: "float8_e5m2",
    i32: "int32",
    i16: "int16",
    i8: "int8",
    u8: "uint8",
    i1: "uint8",
}


def on_chip(dtype: torch.dtype) -> torch.dtype:
    """Only 32-bit integers are computed exactly, so bools and smaller ones are widened."""
    return dtype if dtype.is_floating_point else i32


def blocks_of(axis: str | None) -> str:
    return f"{axis} block"


class Layout(NamedTuple):
    """`free` has the size of each dimension after the first."""

    partition: str | None
    lanes: int
    free: dict[str, int]

    @classmethod
    def of(cls, axes: Iterable[str], partition: str | None, extents: Mapping[str, int]) -> Layout:
        """The free axes keep the order that they have in `axes`."""
        free = {axis: extents[axis] for axis in axes if axis != partition} or {FILLER: 1}
        length = PARTITIONS if partition is None else extents[partition]
        if length > PARTITIONS:
            free = {blocks_of(partition): length // PARTITIONS} | free
        return cls(partition, min(length, PARTITIONS), free)

    @property
    def elements(self) -> int:
        """In each partition."""
        return math.prod(self.free.values())

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.lanes, *self.free.values())

    def pattern(self, steps: Iterable[tuple[str, int]]) -> tuple[list[list[int]], int]:
        """A linear function of the positions, as `iota` takes it: along and across partitions."""
        factors: dict[str | None, int] = dict(steps)
        across = factors.get(self.partition, 0)
        factors[blocks_of(self.partition)] = across * PARTITIONS
        return [[factors.get(dim, 0), size] for dim, size in self.free.items()], across

    def __str__(self) -> str:
        return ", ".join([self.partition or "all", *("1" if x == FILLER else x for x in self.free)])


@dataclass(frozen=True)
class Tile:
    """A variable of the emitted source. Its methods give the source of views."""

    name: str
    layout: Layout
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        """In each partition."""
        return self.layout.elements * self.dtype.itemsize

    def like(self, other: Layout) -> str:
        """Broadcast to another layout with the same partition axis, or with one that this lacks."""
        if self.layout.free != other.free:
            return self.arranged(list(other.free.items()), other.lanes)
        return self.name if other.lanes == self.layout.lanes else f"{self.name}[:{other.lanes}]"

    def arranged(self, dims: Sequence[tuple[str, int]], lanes: int) -> str:
        """With these free dimensions. Along one that the tile lacks, elements repeat."""
        free = self.layout.free
        if list(dims) == list(free.items()) and lanes == self.layout.lanes:
            return self.name
        steps = {dim: math.prod(list(free.values())[n + 1 :]) for n, dim in enumerate(free)}
        pattern = [[self.layout.elements, lanes], *([steps.get(d, 0), size] for d, size in dims)]
        return f"{self.name}.ap(pattern={pattern})"

    def matrix(
        self, at: Mapping[str, str], along: str | None, span: str = ":", lanes: str = ":"
    ) -> str:
        """Two dimensions: the partitions, and `span` of the axis `along`, or else one column.

        `at` gives the position along every other dimension.
        """
        free = self.layout.free
        parts = {dim: at.get(dim, "0") for dim in free}
        if along in free:
            parts[along] = span
        else:
            last = list(free)[-1]
            parts[last] = ":" if free[last] == 1 else f"nl.ds({parts[last]}, 1)"
        index = [lanes, *parts.values()]
        return self.name if set(index) == {":"} else f"{self.name}[{', '.join(index)}]"


def span(block: str, width: int, size: int) -> str:
    """The slice for one block of a dimension."""
    return ":" if width == size else f"nl.ds({width} * {block}, {width})"
