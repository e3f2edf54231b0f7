"""Products that finish at once: by a wave's matrix instruction, or by each thread on its own."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping

from lorawave.codegen.gpu.analysis.layout import Layout
from lorawave.codegen.gpu.analysis.products import Product
from lorawave.codegen.gpu.emit.shared import SharedTile, Window, packed
from lorawave.codegen.gpu.emit.workgroup import Fragment, Workgroup
from lorawave.codegen.gpu.vendors.nvidia import ptx
from lorawave.codegen.mlir.ir import Value
from lorawave.dsl import ops
from lorawave.dsl.types import Axes, f32

Operand = Fragment | SharedTile
Slice = Iterator[list[Value]]  # For each block of the result, the words of `a` and then of `b`.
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


def _blocks(group: Workgroup, product: Product, acc: Fragment) -> list[dict[str, int]]:
    roles = product.roles
    steps = {roles.row: roles.unit.rows, roles.column: roles.unit.columns}
    return list(corners(product.c, acc.axes, group.extents, steps))


def _operands(product: Product) -> list[list[dict[str, int]]]:
    return [product.offsets(x) for x in (product.roles.unit.a, product.roles.unit.b) if x]


def slices(
    group: Workgroup, product: Product, a: Operand, b: Operand, acc: Fragment
) -> Iterator[Slice]:
    """Operands in shared memory are loaded one instruction's depth at a time."""
    k, unit, blocks = product.roles.k, product.roles.unit, _blocks(group, product, acc)
    offsets = _operands(product)
    for depth in corners(Layout(()), summed(product, acc), group.extents, {k: unit.depth}):
        window = {axis: (at, unit.depth if axis == k else 1) for axis, at in depth.items()}
        parts = _part(a, product.a, window, False), _part(b, product.b, window, True)
        yield (
            packed(group.elements, [x.at(moved(block | depth, by)) for by in each], x.dtype)
            for block in blocks
            for x, each in zip(parts, offsets)
        )


def by_waves(group: Workgroup, product: Product, every: Iterable[Slice], acc: Fragment) -> Fragment:
    unit, dtype, blocks = (
        product.roles.unit,
        ops.dtype(product.roles.a),
        _blocks(group, product, acc),
    )
    in_c = product.offsets(unit.c)
    totals = [[group.elements.value(acc.at(moved(block, by))) for by in in_c] for block in blocks]
    for words in every:
        totals = [group.vendor.multiply(unit, dtype, next(words), next(words), x) for x in totals]
    if unit.in_pieces:  # Or ptxas keeps a piece in registers for the next product, and spills.
        ptx(group.ir, "bar.warp.sync -1;")
    found = {
        tuple(moved(block, by).values()): x
        for block, values in zip(blocks, totals)
        for by, x in zip(in_c, values)
    }
    return Fragment(acc.axes, f32, product.c, {key: found[key] for key in acc.elements})


class Lag:
    """A loop carries the `words` of its product's last slice, and multiplies them a step later.

    That work hides the next step's barrier, copies and first loads. The first step gets zeros.
    """

    def __init__(self, group: Workgroup, product: Product, acc: Fragment) -> None:
        self.counts = [len(x) // 2 for x in _operands(product)] * len(_blocks(group, product, acc))
        self.words = [group.ir.constant(0, "i32")] * sum(self.counts)

    def last(self) -> Slice:
        words = iter(self.words)
        return (list(itertools.islice(words, count)) for count in self.counts)

    def delayed(self, every: Iterable[Slice]) -> Iterator[Slice]:
        for operands in every:
            earlier, self.words = self.last(), [word for x in operands for word in x]
            yield earlier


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
