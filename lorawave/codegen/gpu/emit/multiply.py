"""Products that finish at once: by a wave's matrix instruction, or by each thread on its own."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from lorawave.codegen.gpu.analysis.layout import Layout
from lorawave.codegen.gpu.analysis.products import Product
from lorawave.codegen.gpu.emit.shared import SharedTile, Window, packed
from lorawave.codegen.gpu.emit.workgroup import Fragment, Workgroup
from lorawave.codegen.gpu.vendors.nvidia import ptx
from lorawave.codegen.mlir.ir import Value
from lorawave.dsl import ops
from lorawave.dsl.types import Axes, f32

Operand = Fragment | SharedTile
_UNROLL = 4


def corners(
    layout: Layout, axes: Axes, extents: Mapping[str, int], steps: Mapping[str | None, int]
) -> Iterator[dict[str, int]]:
    """The first offsets of a thread's blocks, which are `steps` large, and 1 along other axes."""
    ranges = [[n for n in layout.offsets(a, extents[a]) if n % steps.get(a, 1) == 0] for a in axes]
    return (dict(zip(axes, offsets)) for offsets in itertools.product(*ranges))


def moved(corner: Mapping[str, int], by: Mapping[str, int]) -> dict[str, int]:
    return {axis: offset + by.get(axis, 0) for axis, offset in corner.items()}


def summed(product: Product, acc: Fragment) -> Axes:
    return tuple(axis for axis in ops.axes(product.roles.a) if axis not in acc.axes)


def _part(operand: Operand, layout: Layout, window: Window, second: bool) -> Fragment:
    return operand.load(layout, window, second) if isinstance(operand, SharedTile) else operand


def by_waves(group: Workgroup, product: Product, a: Operand, b: Operand, acc: Fragment) -> Fragment:
    """Operands in shared memory are loaded one instruction's depth at a time."""
    unit, roles, elements = product.instruction, product.roles, group.elements
    assert unit is not None and unit.b is not None
    in_a, in_b, in_c = map(product.offsets, (unit.a, unit.b, unit.c))
    blocks = list(
        corners(
            product.c, acc.axes, group.extents, {roles.row: unit.rows, roles.column: unit.columns}
        )
    )
    totals = [[elements.value(acc.at(moved(block, by))) for by in in_c] for block in blocks]
    for depth in corners(Layout(()), summed(product, acc), group.extents, {roles.k: unit.depth}):
        window = {axis: (at, unit.depth if axis == roles.k else 1) for axis, at in depth.items()}
        left, right = _part(a, product.a, window, False), _part(b, product.b, window, True)
        for n, block in enumerate(blocks):
            words = [
                packed(elements, [x.at(moved(block | depth, by)) for by in each], x.dtype)
                for x, each in ((left, in_a), (right, in_b))
            ]
            totals[n] = group.vendor.multiply(unit, left.dtype, words[0], words[1], totals[n])
    if unit.in_pieces:  # Or ptxas keeps a piece in registers for the next product, and spills.
        ptx(group.ir, "bar.warp.sync -1;")
    found = {
        tuple(moved(block, by).values()): x
        for block, values in zip(blocks, totals)
        for by, x in zip(in_c, values)
    }
    return Fragment(acc.axes, f32, product.c, {key: found[key] for key in acc.elements})


def by_threads(
    group: Workgroup, product: Product, a: SharedTile, b: SharedTile, acc: Fragment
) -> Fragment:
    """f32 multiply-adds, in a loop over each summed axis."""
    ir, elements = group.ir, group.elements
    positions = [dict(zip(acc.axes, key)) for key in acc.elements]

    def widened(operand: Fragment, position: Mapping[str, int]) -> Value:
        x, dtype = operand.at(position), operand.dtype
        return elements.value(x if dtype == f32 else elements.cast(x, dtype, f32, False))

    def walk(axes: Axes, window: Window, totals: list[Value]) -> list[Value]:
        if axes:
            extent = group.extents[axes[0]]
            length = 1 if axes[1:] else min(_UNROLL, extent)
            return ir.loop(
                0,
                extent,
                length,
                totals,
                lambda at, xs: walk(axes[1:], {**window, axes[0]: (at, length)}, xs),
            )
        left, right = a.load(product.a, window), b.load(product.b, window)
        for depth in corners(
            Layout(()), tuple(window), {axis: n for axis, (_, n) in window.items()}, {}
        ):
            factors = [
                [widened(x, position | depth) for x in (left, right)] for position in positions
            ]
            totals = [
                group.vendor.apply(ops.fma, *pair, total) for pair, total in zip(factors, totals)
            ]
        return totals

    axes = tuple(sorted(summed(product, acc), key=lambda axis: axis == product.roles.k))
    # From zero: one running sum over all tiles would gather several times the error.
    sums = walk(axes, {}, [ir.constant(0, "f32")] * len(positions))
    totals = [
        ir.op("arith.addf", elements.value(x), y) for x, y in zip(acc.elements.values(), sums)
    ]
    return Fragment(acc.axes, f32, product.c, dict(zip(acc.elements, totals)))
