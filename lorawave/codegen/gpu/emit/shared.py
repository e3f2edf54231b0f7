"""Moves fragments to and from tiles in shared memory, in the widest accesses that fit."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from lorawave.codegen.gpu.analysis.layout import Bit, Layout, Offsets, Tile
from lorawave.codegen.gpu.emit.elements import Element, Elements, split
from lorawave.codegen.gpu.emit.workgroup import Fragment, Workgroup
from lorawave.codegen.gpu.vendors.base import SHARED
from lorawave.codegen.gpu.vendors.nvidia import ptx
from lorawave.codegen.mlir.ir import Value, memory_type
from lorawave.dsl.types import i1

Window = Mapping[str, tuple[Value | int, int]]
"""For some axes, a start and a length. Offsets count from a start given at run time."""


_Matrices = tuple[str, tuple[Value, int], list[Offsets]]  # An opcode's end, an address, elements.


def access_type(dtype: torch.dtype, count: int) -> tuple[str, int]:
    """The type and the number of the registers that move `count` neighbours."""
    if dtype.itemsize > 2 or count == 1:
        return memory_type(dtype), count
    return ("i32", count * dtype.itemsize // 4) if count * dtype.itemsize > 2 else ("i16", 1)


def unpacked(
    elements: Elements, values: Sequence[Value], dtype: torch.dtype, count: int
) -> list[Element]:
    if len(values) < count:
        return split(values, dtype.itemsize)
    return [elements.ir.compare("ne", x, 0) if dtype == i1 else x for x in values]


def packed(elements: Elements, run: Sequence[Element], dtype: torch.dtype) -> list[Value]:
    if dtype.itemsize <= 2 and len(run) > 1:
        return elements.words(run, dtype.itemsize)
    values = map(elements.value, run)
    return [elements.ir.resize(x, "i8", signed=False) if dtype == i1 else x for x in values]


def widest(dtype: torch.dtype) -> int:
    return 16 // dtype.itemsize if dtype.itemsize <= 4 and dtype != i1 else 1


@dataclass
class SharedTile:
    """It lies `offset` past `address`, which rings with equal slots can then share.

    `loaded` has one result of each instruction of the latest `load`.
    """

    group: Workgroup
    tile: Tile
    dtype: torch.dtype
    address: Value
    offset: int = 0
    loaded: list[Value] = field(default_factory=list)

    def swizzled(self, position: Mapping[str, Value]) -> Value:
        """The byte offset of an element whose position is only known at run time."""
        ir, tile = self.group.ir, self.tile
        offset = ir.mul(position[tile.order[-1]], tile.itemsize)
        if tile.nbytes > tile.rows * tile.width:
            offset = ir.add(
                ir.mul(ir.div(offset, tile.width), tile.rows * tile.width),
                ir.rem(offset, tile.width),
            )
        for axis in tile.order[:-1]:
            offset = ir.add(offset, ir.mul(position[axis], tile.row_bytes(axis)))
        flips = ir.op("arith.andi", ir.op("arith.shrui", offset, 3), tile.swizzle)
        return ir.op("arith.xori", offset, flips) if tile.swizzle else offset

    def places(
        self, layout: Layout, window: Window
    ) -> Callable[[Mapping[str, int]], tuple[Value, int]]:
        """A function from a thread's offsets to an address and a constant to add to it.

        The thread's part of a position and the offset have no bits in common, so the swizzle of
        their sum is the xor of their swizzles.
        """
        ir, tile = self.group.ir, self.tile
        starts = {axis: self.group.start(layout, axis) for axis in tile.order}
        starts |= {
            axis: ir.add(starts[axis], at)
            for axis, (at, _) in window.items()
            if isinstance(at, Value)
        }
        own = self.swizzled(starts)

        def place(position: Mapping[str, int]) -> tuple[Value, int]:
            offset = tile.linear(position)
            flips = (offset ^ offset >> 3) & tile.swizzle
            return ir.add(
                self.address, ir.op("arith.xori", own, flips) if flips else own
            ), self.offset + (offset & ~tile.swizzle)

        return place

    def _ranges(self, layout: Layout, window: Window) -> dict[str, list[int]]:
        """A thread's offsets along each axis, with the axes sorted."""
        found = {}
        for axis, extent in sorted(zip(self.tile.order, self.tile.shape)):
            at, length = window.get(axis, (0, extent))
            found[axis] = [
                offset + (at if isinstance(at, int) else 0)
                for offset in layout.offsets(axis, length)
            ]
        return found

    def _runs(
        self, layout: Layout, window: Window
    ) -> Iterator[tuple[dict[str, int], list[Offsets]]]:
        """Each access of a thread: its first position, and the keys of its elements."""
        minor, ranges = self.tile.order[-1], self._ranges(layout, window)
        count = min(
            widest(self.dtype), layout.run(minor, window.get(minor, (0, self.tile.shape[-1]))[1])
        )
        ranges[minor] = ranges[minor][::count]
        for offsets in itertools.product(*ranges.values()):
            first = dict(zip(ranges, offsets))
            yield first, [tuple((first | {minor: first[minor] + n}).values()) for n in range(count)]

    def store(self, fragment: Fragment) -> None:
        """Threads that hold copies all store them, which costs less than a branch."""
        group, layout = self.group, fragment.layout
        if group.target.tma and (matrices := self._matrices(layout, {})):
            for suffix, at, keys in matrices:
                words = group.elements.words([fragment.elements[key] for key in keys])
                ptx(group.ir, f"stmatrix{suffix} [%0+%1], %2;", *at, words)
        else:
            place = self.places(layout, {})
            for first, keys in self._runs(layout, {}):
                values = packed(group.elements, [fragment.elements[k] for k in keys], self.dtype)
                address, offset = place(first)
                group.vendor.write(values, address, SHARED, offset)

    def load(self, layout: Layout, window: Window, second: bool = False) -> Fragment:
        """`second` says that it is for `mma`'s second operand."""
        group, ranges = self.group, self._ranges(layout, window)
        found, self.loaded = dict[Offsets, Element](), []
        for suffix, at, keys in self._matrices(layout, window, second):
            words = ptx(
                group.ir,
                f"ldmatrix{suffix} %out, [%0+%1];",
                *at,
                results=["i32"] * (len(keys) // 2),
            )
            found |= zip(keys, unpacked(group.elements, words, self.dtype, len(keys)))
            self.loaded.append(words[0])
        if not found:
            place = self.places(layout, window)
            for first, keys in self._runs(layout, window):
                address, offset = place(first)
                values = group.vendor.read(
                    address, SHARED, offset, *access_type(self.dtype, len(keys))
                )
                found |= zip(keys, unpacked(group.elements, values, self.dtype, len(keys)))
                self.loaded.append(values[0])
        ordered = {key: found[key] for key in itertools.product(*ranges.values())}
        return Fragment(tuple(ranges), self.dtype, layout, ordered)

    def _matrices(self, layout: Layout, window: Window, second: bool = False) -> list[_Matrices]:
        """The `ldmatrix` or `stmatrix` steps, of 2 or 4 blocks of 8 x 8, for `mma`'s layout."""
        across, down = ((bit or ("", 0))[0] for bit in (layout.bits[0], layout.bits[2]))
        minor, ranges = self.tile.order[-1], self._ranges(layout, window)
        suits = layout.bits[:5] == ((across, 2), (across, 4), (down, 1), (down, 2), (down, 4))
        if not (
            self.group.target.matrix_loads and self.tile.itemsize == 2 and suits
        ) or minor not in {across} ^ {down}:
            return []
        extents = dict(zip(self.tile.order, self.tile.shape)) | {
            a: n for a, (_, n) in window.items()
        }
        # `mma` takes neighbouring registers in this order. Any other costs a move for each use.
        order = (across, down) if second else (down, across)
        blocks = [
            (axis, stride)
            for stride in (8, 16, 32, 64)
            for axis in order
            if not layout.mask(axis) & stride and extents[axis] % (2 * stride) == 0
        ][:2]
        if not blocks:
            return []
        row = down if minor == across else across
        lanes: list[Bit] = [(row, 1), (row, 2), (row, 4), *blocks, None]
        place, moves = (
            self.places(Layout((*lanes[:5], *layout.bits[5:])), window),
            [(across, 1), *blocks],
        )
        for axis, stride in moves:
            ranges[axis] = [offset for offset in ranges[axis] if not offset & stride]
        transposed = "" if minor == across else ".trans"
        suffix = f".sync.aligned.m8n8.x{1 << len(blocks)}{transposed}.shared.b16"

        def key(first: dict[str, int], n: int) -> Offsets:
            steps = [(axis, stride) for bit, (axis, stride) in enumerate(moves) if n >> bit & 1]
            return tuple(at + sum(s for a, s in steps if a == axis) for axis, at in first.items())

        firsts = (dict(zip(ranges, offsets)) for offsets in itertools.product(*ranges.values()))
        return [(suffix, place(x), [key(x, n) for n in range(1 << len(moves))]) for x in firsts]
