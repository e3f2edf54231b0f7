"""`mma(a[M, K], b[N, K])` where both lie along a long K. The matrix `b` is never stored whole.

It is computed one strip of rows at a time, which stays in L1 while all of `a` passes over it and
the next strip is fetched. If `a` has many rows, it is transposed, and blocks are those of any
product. With few, vectors run along K and their lanes are summed at the end.

One test finds whether all of a strip's reads are in range. Then they have no checks of their own,
and if `a` is a single block, the strip is not stored either.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

from torch import fx

from lorawave.codegen.cpu.indexing import tile_operands
from lorawave.codegen.cpu.memory import Memory
from lorawave.codegen.cpu.nests import Evaluate, Point, count, parts, shuffle
from lorawave.codegen.cpu.plan import STRIP_STEP
from lorawave.codegen.cpu.products import Products
from lorawave.codegen.cpu.scratch import Buffer, prefetch
from lorawave.codegen.cpu.widen import pairs
from lorawave.codegen.mlir.ir import Ir, Value
from lorawave.dsl import graph as g
from lorawave.dsl import ops

_ROWS = 3  # Of `a` in a lengthwise block. Their sums fill three quarters of the registers.
_DECODING_ROWS = 4  # Of a block that also computes the matrix. Its sums fill half of them.
_L1_BYTES, _NEAR_BYTES = 32 << 10, 512


class Strips:
    """One product. `down` is the axis of the rows of `a`, `across` that of `b`, and `axis` K."""

    def __init__(
        self, products: Products, memory: Memory, compute: Evaluate, node: fx.Node, result: Buffer
    ) -> None:
        self.ir, self.plan, self.scratch = products.ir, products.plan, products.scratch
        self.products, self.memory, self.compute = products, memory, compute
        self.node, self.result, (few, self.matrix, _) = node, result, g.args(node)
        (self.axis,), self.lengths = self.plan.layouts[self.matrix], products.nests.lengths
        (self.down,), (self.across,) = ({*ops.axes(x)} - {self.axis} for x in (few, self.matrix))
        self.depth = self.ir.value(products.depth(node, self.axis), "i64")
        self.length = self.ir.value(self.lengths[self.across], "i64")
        self.packing = 2 if self.matrix.target is pairs else 1
        self.recipe = list(g.postorder(self.matrix, tile_operands))
        self.read = self._plain_read()

    def _plain_read(self) -> fx.Node | None:
        """The read of whole rows, if the matrix is no more than that in another type."""
        node, indexing = self.matrix, self.plan.indexing
        while node.target in (pairs, ops.cast):
            if (node := g.args(node)[0]) in self.plan.layouts:
                return None
        if node.target is not ops.read:
            return None
        steps = (
            (x.at in indexing.cheap, indexing.ranges.step(x.at, axis))
            for x in g.args(node)[1]
            for axis in ops.axes(x.at)
        )
        plain = list(steps) == [(True, 1)] * 2
        return node if plain else None

    def emit(self, buffers: dict[fx.Node, dict[str, Buffer]]) -> None:
        """The emitter's `buffers` get each strip in turn."""
        ir, extents, lanes = self.ir, self.plan.program.extents, self.plan.lanes
        lengthwise = self.plan.along[self.node] == self.across
        fused = not any(x in self.plan.layouts for x in self.recipe[:-1])
        in_place = fused and extents[self.down] <= (_ROWS if self.read else _DECODING_ROWS)
        decodes = in_place and not self.read
        height = min(self.products.registers // (8 if decodes else 4), lanes)
        height = height if lengthwise else self.products.shape(self.down)[0]
        shape = {self.across: height, self.axis: extents[self.axis]}
        room = self.scratch.tile(shape, self.axis, ops.dtype(self.matrix), self.scratch.now)

        def copied(first: Value, rows: int) -> None:
            filled = room.starting(ir, self.across, first)
            fill = functools.partial(self._fill, filled, first, rows)
            if fused and not in_place:
                ir.branch(self._is_in_range(first, rows), lambda: fill(True), lambda: fill(False))
            else:
                fill(False)
            buffers[self.matrix] = {self.axis: filled}
            (self._lengthwise if lengthwise else self._crosswise)(first, rows)

        def strip(first: Value, _: object) -> None:
            if not in_place:
                return copied(first, height)
            direct = functools.partial(self._lengthwise, first, height, decodes)
            ir.branch(self._is_in_range(first, height), direct, lambda: copied(first, height))

        if lengthwise:
            ir.loop(0, self.length, height, [], strip)
        else:
            self.products.each_band(self.across, height, copied)

    def _is_in_range(self, first: Value, rows: int) -> Value:
        """Whether the strip is whole, and its reads need no checks."""
        ir, along = self.ir, g.args(self.matrix)[1] if self.packing > 1 else self.axis
        last = ir.op("arith.ori", ir.add(ir.mul(self.depth, self.packing), -1), STRIP_STEP - 1)
        ends = itertools.product((first, ir.add(first, rows - 1)), (ir.constant(0, "i64"), last))
        corners = [Point({self.across: n, along: k}) for n, k in ends]
        reads = (self.memory.holds(x, corners) for x in self.recipe if x.target is ops.read)
        whole = ir.compare("sle", ir.add(first, rows), self.length)
        return ir.every([whole, *reads]) or whole

    def _fill(self, strip: Buffer, first: Value, rows: int, inside: bool) -> None:
        ir, width = self.ir, STRIP_STEP // self.packing

        def step(row: Value, at: Value, _: object) -> None:
            place = {self.across: row, self.axis: at}
            point = Point(place, self.axis, width, looks_ahead=self.read is None, inside=inside)
            self.scratch.store(self.compute(self.matrix, point), strip, place)

        def line(row: Value, _: object) -> None:
            ir.loop(0, self.depth, width, [], functools.partial(step, row))

        ir.loop(first, ir.op("arith.minsi", ir.add(first, rows), self.length), 1, [], line)

    def _fetcher(
        self, first: Value, height: int, block: Value, blocks: int
    ) -> Callable[[Value], None]:
        """Prefetches one block's share of the next strip's rows, at a position along K."""
        ir, read = self.ir, self.read
        if read is None:
            return lambda _: None
        share = min(max(-(-height // blocks), 2), height)  # A short tile has fewer blocks.
        top = ir.add(first, ir.op("arith.minsi", ir.mul(block, share), height - share))
        # Of long rows, the next strip would not fit in L1. They are fetched a little way on.
        size, depth = ops.dtype(read).itemsize, self.plan.program.extents[self.axis] * self.packing
        near = blocks == 1 and height * depth * size > _L1_BYTES
        down, on = (0, _NEAR_BYTES // size) if near else (height, 0)
        start = Point(dict.fromkeys(ops.axes(read), ir.constant(on, "i64")), recompute=True)
        rows = (start.moved(self.across, ir.add(top, down + n)) for n in range(share))
        pointers, level = [self.memory.address(read, x) for x in rows], min(blocks, 2)

        def fetch(at: Value) -> None:
            for pointer in pointers:
                prefetch(ir, pointer, ir.mul(at, self.packing), ops.dtype(read), level)

        return fetch

    def _crosswise(self, first: Value, rows: int) -> None:
        ir, products = self.ir, self.products
        span = self.plan.width(self.down) * products.shape(self.down)[1]
        blocks = -(-self.plan.program.extents[self.down] // span)

        def column(tops: list[Point]) -> None:
            fetch = self._fetcher(first, rows, ir.div(tops[0].at[self.down], span), blocks)
            points = [x.moved(self.across, ir.add(first, n)) for n in range(rows) for x in tops]
            for point in points:
                self.scratch.prefetch(self.result, point.at, point.width or 1)
            products.block(self.node, self.result, {self.axis: self.depth}, points, fetch)

        products.each_column(Point(), self.down, column)

    def _lengthwise(self, first: Value, height: int, decodes: bool = False) -> None:
        """Where it `decodes`, a step is long enough to share a run's scale."""
        ir, products, lanes = self.ir, self.products, self.plan.lanes
        (few, matrix, acc), extent = g.args(self.node), self.plan.program.extents[self.down]
        columns = [ir.add(first, n) for n in range(height)]
        most, width = (extent, STRIP_STEP // self.packing) if decodes else (_ROWS, lanes)

        def vectors(x: fx.Node, axis: str, row: Value, at: Value) -> list[Value]:
            place = {axis: row, self.axis: at}
            point = Point(place, self.axis, width, looks_ahead=decodes, inside=True)
            return parts(ir, products.evaluate(x, point), lanes)

        def block(size: int, top: Value, _: object = None) -> None:
            rows = [ir.add(top, n) for n in range(size)]
            fetch = self._fetcher(first, height, ir.div(top, most), -(-extent // most))

            def step(at: Value, sums: list[Value]) -> list[Value]:
                fetch(at)
                xs = [vectors(few, self.down, row, at) for row in rows]
                for n, column in enumerate(columns):
                    for y, *part in zip(vectors(matrix, self.across, column, at), *xs):
                        old = zip(part, sums[n::height])
                        sums[n::height] = [products.fma(self.node, x, y, z) for x, z in old]
                return sums

            zeros = [ir.constant(0, f"vector<{lanes}xf32>")] * (size * height)
            sums = ir.loop(0, self.depth, width, zeros, step)
            for n, row in enumerate(rows):
                point = Point({self.down: row, self.across: first}, self.across, height)
                total = _totals(ir, sums[n * height :][:height])
                total = ir.op("arith.addf", products.evaluate(acc, point), total)
                self.scratch.store(total, self.result, point.at)

        rest = ir.rem(length := ir.value(self.lengths[self.down], "i64"), most)
        ir.loop(0, full := ir.sub(length, rest), most, [], functools.partial(block, most))
        for size in range(1, most):
            with ir.when(ir.compare("eq", rest, size)):
                block(size, full)


def _totals(ir: Ir, sums: list[Value]) -> Value:
    """The sum of each vector's lanes, side by side. Every round adds neighbours."""
    wanted = len(sums)
    while (left := len(sums) * count(sums[0])) > wanted:
        ends, both = min(left, 2 * count(sums[0])), [*zip(sums[::2], sums[1::2] or sums)]
        halves = ([shuffle(ir, *x, range(n, ends, 2)) for n in (0, 1)] for x in both)
        sums = [ir.op("arith.addf", *x) for x in halves]
    return sums[0]
