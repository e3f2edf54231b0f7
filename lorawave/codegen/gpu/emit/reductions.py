"""Reductions: within each thread, then across a wave's lanes, then through shared memory."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence

from lorawave.codegen.gpu.allocate import WAVES
from lorawave.codegen.gpu.analysis.layout import Layout, Offsets
from lorawave.codegen.gpu.emit.elements import Element
from lorawave.codegen.gpu.emit.shared import SharedTile
from lorawave.codegen.gpu.emit.workgroup import Fragment, Workgroup
from lorawave.codegen.gpu.vendors.base import SHARED
from lorawave.codegen.mlir.ir import Value, register_type
from lorawave.dsl import ops
from lorawave.dsl.types import Axes, union

_UNROLL = 32


def _tree(group: Workgroup, combine: ops.Op, values: Sequence[Value]) -> Value:
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return group.vendor.apply(
        combine, _tree(group, combine, values[:half]), _tree(group, combine, values[half:])
    )


def exchange(group: Workgroup, value: Value, lanes: int) -> Value:
    ir = group.ir
    if value.type != "i64":
        return group.vendor.exchange(value, lanes, group.target.wave)
    halves = ir.bitcast(value, "vector<2xi32>")
    return ir.bitcast(
        ir.vector([exchange(group, ir.extract(halves, n), lanes) for n in (0, 1)]), "i64"
    )


def within_waves(group: Workgroup, value: Fragment, combine: ops.Op, over: Axes) -> Fragment:
    return across_lanes(
        group, within_threads(group, value, combine, over), value.layout, combine, over
    )


def within_threads(group: Workgroup, value: Fragment, combine: ops.Op, over: Axes) -> Fragment:
    kept = tuple(axis for axis in value.axes if axis not in over)
    rows: dict[Offsets, list[Value]] = defaultdict(list)
    for key, element in value.elements.items():
        rows[tuple(n for axis, n in zip(value.axes, key) if axis in kept)].append(
            group.elements.value(element)
        )
    totals = {key: _tree(group, combine, row) for key, row in rows.items()}
    return Fragment(kept, value.dtype, value.layout.only(kept), dict(totals))


def across_lanes(
    group: Workgroup, parts: Fragment, layout: Layout, combine: ops.Op, over: Axes
) -> Fragment:
    """`parts` are what threads found for a value in `layout`."""
    totals = {key: group.elements.value(x) for key, x in parts.elements.items()}
    for n, bit in enumerate(layout.bits):
        if bit and bit[0] in over and 1 << n < group.target.wave:
            totals = {
                key: group.vendor.apply(combine, x, exchange(group, x, 1 << n))
                for key, x in totals.items()
            }
    return dataclasses.replace(parts, elements=dict(totals))


def by_wave(partial: Fragment, layout: Layout) -> Fragment:
    """`layout` puts each wave's `partial` at its own place along the axis `WAVES`."""
    axes = union(partial.axes, [WAVES])
    n = axes.index(WAVES)
    elements = {(*key[:n], 0, *key[n:]): x for key, x in partial.elements.items()}
    return Fragment(axes, partial.dtype, layout, elements)


def diagonal_sums(
    group: Workgroup, value: SharedTile, rows: str, columns: str, axis: str, layout: Layout
) -> Fragment:
    """Each thread walks its diagonals through shared memory, one padded row at a time."""
    ir, extents, kind = group.ir, group.extents, register_type(value.dtype)
    axes = union([axis], set(value.tile.order) - {rows, columns})
    keys = layout.registers(axes, extents)
    starts = [{a: ir.add(group.start(layout, a), n) for a, n in zip(axes, key)} for key in keys]
    walked, other = value.tile.order[-2:]
    unroll, pitch = math.gcd(_UNROLL, extents[walked]), value.tile.width + value.tile.itemsize

    def walk_one(total: Value, start: dict[str, Value], step: Value) -> Value:
        difference = ir.add(start[axis], 1 - extents[columns])
        at = ir.add(step, difference) if walked == columns else ir.sub(step, difference)
        address = ir.add(value.address, value.swizzled(start | {walked: step, other: at}))
        inside = [ir.compare("ult", ir.add(at, n), extents[other]) for n in range(unroll)]
        found = [
            group.vendor.load(address, n * pitch, kind, 1, x, SHARED)[0]
            for n, x in enumerate(inside)
        ]
        return _tree(group, ops.add, [total, *found])

    def walk(step: Value, totals: list[Value]) -> list[Value]:
        return [walk_one(x, start, step) for x, start in zip(totals, starts)]

    totals: Sequence[Element] = ir.loop(
        0, extents[walked], unroll, [ir.constant(0, kind)] * len(keys), walk
    )
    return Fragment(axes, value.dtype, layout, dict(zip(keys, totals)))
