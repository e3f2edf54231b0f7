"""Reads and stores of global memory: addresses, range checks, and merging neighbours."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import fx

from lorawave.codegen.gpu.analysis.boxes import Runs
from lorawave.codegen.gpu.analysis.layout import Layout, Offsets
from lorawave.codegen.gpu.emit.elements import Element, Shifted, literal, shifted
from lorawave.codegen.gpu.emit.shared import SharedTile, access_type, packed, unpacked, widest
from lorawave.codegen.gpu.emit.unaligned import UnalignedRun
from lorawave.codegen.gpu.emit.workgroup import Fragment, Workgroup
from lorawave.codegen.gpu.solve import spanned
from lorawave.codegen.gpu.vendors.nvidia import ptx
from lorawave.codegen.mlir.ir import Value
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import i1, i32

_TRUE = Shifted(None, 1, i1)
_LARGEST_OFFSET = 1 << 27  # It cannot wrap an index that is in range, and is an immediate.


class _Run(NamedTuple):
    """Neighbours in memory. Each has a list of the thread's elements that fall there."""

    address: Value
    offset: int
    guard: Value | None
    keys: list[list[Offsets]]


class Access:
    """One read or store, in one layout. `indices` has a fragment for each dimension.

    With `only`, just those elements are accessed, and their indices may lie outside the tile.
    """

    def __init__(
        self,
        group: Workgroup,
        node: fx.Node,
        layout: Layout,
        indices: Sequence[Fragment],
        only: Sequence[Offsets] = (),
    ) -> None:
        memory = g.args(node)[0]
        self.group, self.layout, self.indices, self.axes = group, layout, indices, spanned(node)
        self.name, self.dims, self.dtype = g.name(memory), ops.axes(memory), ops.dtype(memory)
        self.checked = [index.checked or bool(only) for index in g.args(node)[1]]
        self.storage = group.arguments.spec.storage[self.name]
        self.start = group.arguments.address(self.name)
        # A buffer's addresses are i32, and count from its start.
        self.buffer: Any = group.vendor if self.name in group.buffers else None
        self.positions = {
            key: dict(zip(self.axes, key))
            for key in only or layout.registers(self.axes, group.extents)
        }

    def read(self, step: int = 1) -> Fragment:
        """If the elements lie `step` apart, it loads those between too, which other reads share."""
        group, found = self.group, dict[Offsets, Element]()
        load: Any = self.buffer.load_buffer if self.buffer else group.vendor.load
        load = functools.partial(group.ir.once, load) if step > 1 else load
        load = functools.partial(load, self.start) if self.buffer else load
        for address, offset, guard, keys in self._runs(None, widest(self.dtype), step):
            values = load(address, offset, *access_type(self.dtype, len(keys)), guard)
            for same, element in zip(keys, unpacked(group.elements, values, self.dtype, len(keys))):
                found |= dict.fromkeys(same, element)
        return Fragment(
            self.axes, self.dtype, self.layout, {key: found[key] for key in self.positions}
        )

    def write(self, value: Fragment, mask: Fragment) -> None:
        group, owns = self.group, self.group.owns(self.layout)
        for address, offset, guard, keys in self._runs(mask, widest(self.dtype)):
            run = [value.at(self.positions[same[-1]]) for same in keys]
            group.vendor.store(
                packed(group.elements, run, self.dtype),
                address,
                offset,
                group.ir.every([owns, guard]),
            )

    def read_unaligned(self, runs: Runs) -> Fragment:
        ir, arguments, found = self.group.ir, self.group.arguments, dict[Offsets, Element]()
        end = ir.add(self.start, self.dtype.itemsize)
        for dim, axis in enumerate(self.dims):
            last = ir.mul(ir.add(arguments.size(axis), -1), arguments.stride(self.name, dim))
            end = ir.add(end, ir.mul(last, self.dtype.itemsize))
        each = self._unaligned(runs)
        for keys, finish in [(keys, run.read(bits, (self.start, end))) for run, keys, bits in each]:
            found |= zip(keys, finish())
        return Fragment(
            self.axes, self.dtype, self.layout, {key: found[key] for key in self.positions}
        )

    def write_unaligned(self, runs: Runs, value: Fragment, mask: Fragment) -> None:
        ir, group = self.group.ir, self.group
        for run, keys, wanted in self._unaligned(runs):
            tests = defaultdict[Value | None, int](int, {group.owns(self.layout): -1})
            for n, key in enumerate(keys):
                if not literal(kept := mask.at(self.positions[key])):
                    tests[group.elements.value(kept)] |= 1 << n
            for test, bits in tests.items():
                if test is not None:
                    wanted = ir.select(test, wanted, ir.op("arith.andi", wanted, ~bits))
            run.write([value.at(self.positions[key]) for key in keys], wanted, runs.lanes)

    def atomic_add(self, value: Fragment, mask: Fragment) -> None:
        """A guard costs a branch, even on NVIDIA. So additions that share one stand together."""
        group, owns = self.group, self.group.owns(self.layout)
        guarded = defaultdict[Value | None, list[tuple[Value, Value, int]]](list)
        for address, offset, guard, (same,) in self._runs(mask, 1):
            total, *others = (group.elements.value(value.at(self.positions[key])) for key in same)
            for other in others:
                total = group.vendor.apply(ops.add, total, other)
            guarded[group.ir.every([owns, guard])].append((total, address, offset))
        for guard, additions in guarded.items():
            with group.ir.when(guard if additions[1:] else None):
                for addition in additions:
                    group.vendor.atomic_add(*addition, None if additions[1:] else guard)

    def copy_async(self, to: SharedTile, rows: int | None) -> None:
        """Starts to copy a box, 16 bytes at a time. It writes zeros for what is out of range.

        No index along the dimension `rows` is negative. So each row takes one comparison with the
        number of rows that are left, and no test of it stays in a register from step to step.
        """
        if self.buffer:
            return self._copy_by_waves(to)
        ir, place, owns = self.group.ir, to.places(self.layout, {}), self.group.owns(self.layout)
        if rows is not None and self.checked[rows]:
            self.checked[rows], first = False, self._index(rows, next(iter(self.positions)))
            at = self.group.elements.value(first)
            left = ir.sub(ir.resize(self.group.arguments.size(self.dims[rows]), at.type), at)
        else:
            rows = None
        text = f"{'@%5 ' if owns else ''}cp.async.cg.shared.global [%0+%1], [%2+%3], 16, %4;"
        for address, offset, guard, keys in self._runs(None, widest(self.dtype)):
            assert len(keys) == widest(self.dtype)
            if rows is None:
                outside = ir.op("arith.xori", guard or ir.constant(1, "i1"), 1)
            else:
                row = self._index(rows, keys[0][0]).offset - first.offset
                outside = ir.compare("sle", ir.select(guard, left, 0) if guard else left, row)
            to_here = place(self.positions[keys[0][0]])
            ptx(ir, text, *to_here, address, offset, outside, *filter(None, [owns]))
        ptx(ir, "cp.async.commit_group;")

    def _copy_by_waves(self, to: SharedTile) -> None:
        ir, lanes = self.group.ir, self.group.target.wave.bit_length() - 1
        place = to.places(Layout((*[None] * lanes, *self.layout.bits[lanes:])), {})
        with ir.when(self.group.owns(self.layout)):
            for address, offset, guard, keys in self._runs(None, widest(self.dtype)):
                first = ir.add(*place(self.positions[keys[0][0]]))
                self.buffer.copy_buffer(first, self.start, address, offset, guard)

    def _index(self, dim: int, key: Offsets) -> Shifted:
        elements = self.group.elements
        index = shifted(elements.settled(self.indices[dim].at(self.positions[key])))
        wide = self.dims[dim] in self.group.arguments.spec.wide
        if abs(index.offset) >= _LARGEST_OFFSET or (wide and index.dtype == i32):
            return shifted(self.group.ir.resize(elements.value(index), "i64"))
        return index

    def _runs(self, mask: Fragment | None, most: int, step: int = 1) -> Iterator[_Run]:
        """Elements that differ only in their offset along the minor dimension may be merged."""
        minor = self.storage.minor
        rows: dict[tuple[Element, ...], dict[int, list[Offsets]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for key, position in self.positions.items():
            row, along = [self._index(dim, key) for dim in range(len(self.dims))], 0
            if minor is not None:
                first = row[minor]
                row[minor], along = (
                    Shifted(first.base, 0, first.dtype, first.bits),
                    first.offset,
                )
            rows[(mask.at(position) if mask else _TRUE, *row)][along].append(key)
        for (wanted, *indices), columns in rows.items():
            row = list(map(shifted, indices))
            limit = (
                min(most, row[minor].alignment) if minor is not None and self.storage.aligned else 1
            )
            while columns and literal(wanted) != 0:
                first_wanted, count = min(columns), limit
                while count > 1 and (
                    first_wanted % count >= step
                    or any(first_wanted + n not in columns for n in range(0, count, step))
                ):
                    count //= 2
                along = first_wanted - first_wanted % count
                tests = [None if literal(wanted) else self.group.elements.value(wanted)]
                tests += [
                    self._in_range(d, x, along * (d == minor))
                    for d, x in enumerate(row)
                    if self.checked[d]
                ]
                keys = [columns.pop(along + n, []) for n in range(count)]
                yield _Run(
                    self._address(row),
                    along * self.dtype.itemsize,
                    self.group.ir.every(tests),
                    keys,
                )

    def _unaligned(self, runs: Runs) -> Iterator[tuple[UnalignedRun, list[Offsets], Value]]:
        """Each run, its elements, and a bit for each of them that is in range."""
        ir, minor, n = self.group.ir, self.storage.minor or 0, self.axes.index(runs.axis)
        self.buffer = None  # A vector may begin before the memory, and so outside its buffer.
        for key in (key for key in self.positions if key[n] % runs.length == 0):
            row = [self._index(dim, key) for dim in range(len(self.dims))]
            first, wanted = row[minor], ir.constant((1 << runs.length) - 1, "i32")
            if self.checked[minor]:
                at = self.group.elements.value(first)
                size = ir.resize(self.group.arguments.size(self.dims[minor]), at.type)
                ends = (ir.op("arith.maxsi", ir.sub(end, at), 0) for end in (0, size))
                low, high = (ir.resize(ir.op("arith.minsi", x, runs.length), "i32") for x in ends)
                below = ir.add(ir.op("arith.shli", 1, high), -1)
                wanted = ir.op("arith.andi", below, ir.op("arith.shli", -1, low))
            tests = [
                self._in_range(d, x, 0) for d, x in enumerate(row) if self.checked[d] and d != minor
            ]
            wanted = ir.select(inside, wanted, 0) if (inside := ir.every(tests)) else wanted
            row[minor] = Shifted(first.base, first.offset % runs.length, first.dtype)
            offset = (first.offset - row[minor].offset) * self.dtype.itemsize
            run = UnalignedRun(self.group, self.dtype, runs.length, self._address(row), offset)
            keys = [(*key[:n], key[n] + step, *key[n + 1 :]) for step in range(runs.length)]
            yield run, keys, wanted

    def _in_range(self, dim: int, index: Shifted, along: int) -> Value:
        ir = self.group.ir
        at = self.group.elements.value(Shifted(index.base, index.offset + along, index.dtype))
        return ir.compare("ult", at, ir.resize(self.group.arguments.size(self.dims[dim]), at.type))

    def _address(self, row: list[Shifted]) -> Value:
        """Adds the bases first and the offsets last, so that rows share most of the work."""
        ir, arguments = self.group.ir, self.group.arguments
        strides = [arguments.stride(self.name, dim) for dim in range(len(row))]
        address = ir.constant(0, "i32") if self.buffer else self.start
        strides = [n if isinstance(n, int) else ir.resize(n, address.type) for n in strides]
        parts = [ir.mul(ir.resize(x.base, address.type), n) for x, n in zip(row, strides) if x.base]
        if parts:
            address = ir.add(address, ir.mul(functools.reduce(ir.add, parts), self.dtype.itemsize))
        for index, stride in zip(row, strides):
            if index.offset:
                step = ir.mul(ir.value(stride, address.type), index.offset * self.dtype.itemsize)
                address = ir.add(address, step)
        return address
