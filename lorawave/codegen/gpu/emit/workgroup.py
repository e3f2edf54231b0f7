"""What the parts of the GPU emitter share: the thread's place, and fragments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from lorawave.codegen.gpu.analysis.layout import Layout, Offsets
from lorawave.codegen.gpu.emit.elements import Element, Elements, Flag, Shuffled, split
from lorawave.codegen.gpu.emit.hopper.cluster import Cluster
from lorawave.codegen.gpu.vendors.base import Vendor
from lorawave.codegen.gpu.vendors.nvidia import ptx
from lorawave.codegen.mlir.arguments import Arguments
from lorawave.codegen.mlir.ir import Value, register_type
from lorawave.codegen.targets import GpuTarget
from lorawave.dsl.types import Axes, i1


@dataclass
class Fragment:
    """One thread's share of a tile."""

    axes: Axes
    dtype: torch.dtype
    layout: Layout
    elements: dict[Offsets, Element]

    def at(self, position: Mapping[str, int]) -> Element:
        """Offsets along axes that the tile lacks are ignored, which is broadcasting."""
        return self.elements[tuple([position[axis] for axis in self.axes])]

    def over(self, axes: Axes, keys: Sequence[Offsets]) -> list[Element]:
        """As `at`, for each of these offsets along `axes`."""
        if not self.axes:
            return [self.elements[()]] * len(keys)
        columns = dict(zip(axes, zip(*keys)))
        return [self.elements[key] for key in zip(*[columns[axis] for axis in self.axes])]


@dataclass
class Workgroup:
    vendor: Vendor
    arguments: Arguments
    target: GpuTarget
    extents: Mapping[str, int]
    thread: Value
    shared: Value
    buffers: frozenset[str]  # The memories that are read through a buffer's descriptor.
    cluster: Cluster | None = None

    def __post_init__(self) -> None:
        self.ir, self.elements, self._thread = self.vendor.ir, Elements(self.vendor), self.thread

    def forget_thread(self, step: Value | None = None) -> None:
        """Makes what follows derive its addresses afresh, instead of keeping them in registers.

        In a loop, seeming to depend on the `step`, which is not negative, needs no shuffle.
        """
        if step is None:
            self.thread = self.vendor.opaque(self._thread)
        else:
            (zero,) = ptx(self.ir, "shr.u32 %out, %0, 31;", step, results=["i32"])
            self.thread = self.ir.add(self._thread, zero)

    def start(self, layout: Layout, axis: str) -> Value:
        """The thread's first position along `axis`, as i32."""
        ir, moves = self.ir, dict[int, int]()
        for n, bit in enumerate(layout.bits):
            if bit and bit[0] == axis:
                shift = bit[1].bit_length() - 1 - n
                moves[shift] = moves.get(shift, 0) | 1 << n
        total, thread = None, self.thread
        if layout.twist:
            flips = ir.op("arith.andi", ir.op("arith.shrui", thread, 3), layout.twist)
            thread = ir.op("arith.xori", thread, flips)
        for shift, mask in moves.items():
            part = ir.op("arith.andi", thread, mask)
            part = (
                ir.op("arith.shli" if shift > 0 else "arith.shrui", part, abs(shift))
                if shift
                else part
            )
            total = part if total is None else ir.op("arith.ori", total, part)
        return total or ir.constant(0, "i32")

    def owns(self, layout: Layout) -> Value | None:
        """True in one of each set of threads that hold the same elements."""
        copies = sum(1 << n for n, bit in enumerate(layout.bits) if bit is None)
        return (
            self.ir.compare("eq", self.ir.op("arith.andi", self.thread, copies), 0)
            if copies
            else None
        )

    def shuffle(self, source: Fragment, layout: Layout) -> Fragment:
        """A row in `layout`, from the lanes that hold it in the layout without copies."""
        if source.dtype == i1:
            return self._voted(source, layout)
        found = dict[Offsets, Element]()
        moved = {
            1 << n: bit[1] for n, bit in enumerate(source.layout.bits) if bit and not layout.bits[n]
        }
        own = self.target.wave - 1 - sum(moved)
        for (offset,) in layout.registers(source.axes, self.extents):
            lane = sum(bit for bit, stride in moved.items() if offset & stride)
            held = source.at({source.axes[0]: offset & ~sum(moved.values())})
            found[(offset,)] = Shuffled(self.elements.value(held), lane, own)
        return Fragment(source.axes, source.dtype, layout, found)

    def _voted(self, source: Fragment, layout: Layout) -> Fragment:
        """Lane n holds every 32nd test from the nth on, so a vote gathers 32 neighbours."""
        ir, start = self.ir, self.start(layout, source.axes[0])
        words = {}
        for (first,), test in source.elements.items():
            text = "vote.sync.ballot.b32 %out, %0, -1;"
            (votes,) = ptx(ir, text, self.elements.value(test), results=["i32"])
            words[first] = ir.op("arith.shrui", votes, start)
        offsets = layout.offsets(source.axes[0], self.extents[source.axes[0]])
        flags: dict[Offsets, Element] = {(n,): Flag(words[n & -32], n % 32) for n in offsets}
        return Fragment(source.axes, i1, layout, flags)

    def registers(self, fragment: Fragment) -> list[Value]:
        """The fragment as a loop carries it, with narrow neighbours packed."""
        order = self._carry_order(fragment)
        elements = [fragment.elements[offsets] for offsets in order or fragment.elements]
        if order:
            return self.elements.words(elements, fragment.dtype.itemsize)
        return list(map(self.elements.value, elements))

    def from_registers(self, like: Fragment, values: Sequence[Value]) -> Fragment:
        order = self._carry_order(like)
        found: Sequence[Element] = split(values, like.dtype.itemsize) if order else values
        elements = dict(zip(order or like.elements, found))
        return Fragment(
            like.axes, like.dtype, like.layout, {key: elements[key] for key in like.elements}
        )

    def _carry_order(self, fragment: Fragment) -> list[Offsets]:
        packed = fragment.layout.packed_axis(fragment.axes, self.extents)
        if packed is None or register_type(fragment.dtype) not in ("i8", "i16"):
            return []
        if fragment.layout.run(packed, self.extents[packed]) * fragment.dtype.itemsize < 4:
            return []
        n = fragment.axes.index(packed)
        return sorted(
            fragment.elements, key=lambda offsets: (offsets[:n], offsets[n + 1 :], offsets[n])
        )
