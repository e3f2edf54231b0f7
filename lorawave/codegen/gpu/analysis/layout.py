"""Where a tile's elements are: spread over threads (`Layout`), or in shared memory (`Tile`).

A layout says, for each bit of the thread's number, how far it moves along which axis. Every place
that these bits do not reach is a register. Four threads that share a row N of 16 might have

    Layout(((N, 2), (N, 4)))

so thread 1 starts at 2, and like every thread holds the offsets 0, 1, 8 and 9 from its start. A bit
of None moves nowhere: those threads hold copies. A value that lacks an axis has its bits set to
None, so broadcasting moves no data, and neither does a transpose, as axes go by name.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from lorawave.dsl.types import Axes

Bit = tuple[str, int] | None
Offsets = tuple[int, ...]  # One for each of a value's axes, in their sorted order.


@dataclass(frozen=True)
class Layout:
    """A thread's bits in `twist` are first flipped by those three places above, as in a `Tile`."""

    bits: tuple[Bit, ...]
    twist: int = 0

    def only(self, axes: Iterable[str]) -> Layout:
        return _only(self.bits, tuple(axes), self.twist)

    def mask(self, axis: str) -> int:
        """The bits of a position along `axis` that the thread decides."""
        return sum(bit[1] for bit in self.bits if bit and bit[0] == axis)

    def run(self, axis: str, extent: int) -> int:
        """How many neighbours along `axis` a thread holds, as a power of two."""
        ends = self.mask(axis) | extent
        return ends & -ends

    def within_wave(self, axis: str, extent: int, wave: int) -> int:
        """The length, a power of two, of the blocks along `axis` that lie in one wave."""
        lanes = Layout(self.bits[: wave.bit_length() - 1]).mask(axis)
        ends = self.mask(axis) - lanes | extent
        return ends & -ends

    def offsets(self, axis: str, extent: int) -> list[int]:
        return list(_offsets(self.mask(axis), extent))

    def registers(self, axes: Axes, extents: Mapping[str, int]) -> list[Offsets]:
        return list(itertools.product(*(self.offsets(axis, extents[axis]) for axis in axes)))

    def count(self, axes: Axes, extents: Mapping[str, int]) -> int:
        """How many elements each thread holds."""
        return math.prod(extents[axis] >> self.mask(axis).bit_count() for axis in axes)

    def without_copies(self, axis: str, extent: int, count: int) -> Layout:
        """The first `count` bits, where they move nowhere, take over registers along `axis`."""
        free = (bit for bit in deal(axis, extent, 1) if bit not in self.bits)
        return Layout((*(bit or next(free, None) for bit in self.bits[:count]), *self.bits[count:]))

    def along(self, axis: str, extent: int, run: int) -> Layout:
        """Threads that held copies share one more axis instead, in runs of `run`."""
        runs = iter(deal(axis, extent, run))
        return Layout(tuple(bit or next(runs, None) for bit in self.bits))

    def packed_axis(self, axes: Axes, extents: Mapping[str, int]) -> str | None:
        """The axis along which two 16-bit neighbours would share a register."""
        ordered = [bit[0] for bit in self.bits if bit] + list(axes)
        return next((axis for axis in ordered if self.run(axis, extents[axis]) > 1), None)

    def __str__(self) -> str:
        return " ".join(f"{bit[0]}{bit[1]}" if bit else "-" for bit in self.bits)


@functools.lru_cache(maxsize=1024)
def _only(bits: tuple[Bit, ...], axes: Axes, twist: int) -> Layout:
    kept = tuple(bit if bit and bit[0] in axes else None for bit in bits)
    return Layout(kept, twist if twist and kept[0] else 0)


@functools.lru_cache(maxsize=1024)
def _offsets(mask: int, extent: int) -> Offsets:
    return tuple(offset for offset in range(extent) if not offset & mask)


def deal(axis: str, extent: int, stride: int) -> list[Bit]:
    """The bits that divide `extent` evenly, from `stride` upwards."""
    return [
        (axis, 1 << n) for n in range(stride.bit_length() - 1, (extent & -extent).bit_length() - 1)
    ]


def filled(bits: Sequence[Bit], threads: int) -> Layout:
    """The first of `bits` that `threads` threads need. If there are too few, they hold copies."""
    count = threads.bit_length() - 1
    return Layout((*bits, *[None] * count)[:count])


def blocked(
    order: Sequence[str], extents: Mapping[str, int], threads: int, run: int, lanes: int = 0
) -> Layout:
    """Coalesced along the last of `order`, in runs of at most `run` for each thread.

    With `lanes`, only so many threads share a row while there are other rows to take.
    """
    share = math.prod(extents[axis] for axis in order) // threads
    run = min(run, max(share & -share, 1))
    along = [bit for axis in order[-1:] for bit in deal(axis, extents[axis], run)]
    rows = [bit for axis in order[-2::-1] for bit in deal(axis, extents[axis], 1)]
    near = (lanes or threads).bit_length() - 1
    return filled([*along[:near], *rows, *along[near:]], threads)


def in_blocks(
    order: Sequence[str], across: str, extents: Mapping[str, int], threads: int, run: int
) -> Layout:
    """As `blocked`, but each thread holds neighbours along `across` too, to transpose them."""
    share = math.prod(extents[axis] for axis in order) // threads
    share, minor = max(share & -share, 1), order[-1]
    run = min(run, max(share // 2, 1))
    along = deal(minor, extents[minor], run)
    others = (bit for a in order[:-1] if a != across for bit in deal(a, extents[a], 1))
    rows = deal(across, extents[across], min(share // run, 8))
    # Four lanes share a row. More would meet in one bank of shared memory as they store.
    return filled([*along[:2], *rows, *along[2:], *others], threads)


@dataclass(frozen=True)
class Tile:
    """A tile in shared memory. `order` ends with the contiguous axis; the others number its rows.

    Rows are cut into chunks of `width` bytes, and a chunk of every row is stored before the next
    chunk. Within 8 rows the 16-byte pieces are permuted by an xor with the row, so that rows and
    columns are both free of bank conflicts. This is the form that TMA writes and `wgmma` reads.
    With `padding`, rows are whole and in plain order instead, with that many bytes between them.
    """

    order: Axes
    shape: tuple[int, ...]
    itemsize: int
    padding: int = 0

    @classmethod
    def of(cls, order: Sequence[str], extents: Mapping[str, int], itemsize: int) -> Tile:
        return cls(tuple(order), tuple(extents[axis] for axis in order), itemsize)

    @property
    def nbytes(self) -> int:
        return self.rows * (self.shape[-1] * self.itemsize + self.padding)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def width(self) -> int:
        row = self.nbytes // self.rows
        return row if self.padding else min(128, row & -row)

    @property
    def swizzle(self) -> int:
        """The address bits that are flipped by the bits three places above them."""
        return self.width - 16 if self.rows >= 8 and self.width > 16 and not self.padding else 0

    def in_storage_order(self, threads: int) -> Layout:
        """Of a tile with two axes: the layout in which neighbouring threads' 16 bytes adjoin."""
        (row, column), pieces = self.order, (self.width // 16).bit_length() - 1
        across = deal(column, self.shape[1], 16 // self.itemsize)
        bits = [*across[:pieces], *deal(row, self.rows, 1), *across[pieces:]]
        return Layout(filled(bits, threads).bits, self.swizzle >> 4)

    def warp_block(self, layout: Layout) -> Tile:
        """Of a tile with two axes, the part that a warp hands to TMA at once."""
        own = layout.within_wave(self.order[1], self.shape[1], 32)
        return Tile(self.order, (16, min(self.width // self.itemsize, own)), self.itemsize)

    def warp_corners(self, layout: Layout) -> list[dict[str, int]]:
        """Where a warp's blocks begin, from its own first element."""
        sides = zip(self.order, self.shape, self.warp_block(layout).shape)
        starts = ([n for n in layout.offsets(a, size) if n % side == 0] for a, size, side in sides)
        return [dict(zip(self.order, corner)) for corner in itertools.product(*starts)]

    def row_bytes(self, axis: str) -> int:
        return math.prod(self.shape[self.order.index(axis) + 1 : -1]) * self.width

    def linear(self, position: Mapping[str, int]) -> int:
        """An element's byte offset before the swizzle."""
        chunk, within = divmod(position[self.order[-1]] * self.itemsize, self.width)
        rows = sum(position[axis] * self.row_bytes(axis) for axis in self.order[:-1])
        return chunk * self.rows * self.width + rows + within

    def __str__(self) -> str:
        return f"shared[{', '.join(self.order)}]"
