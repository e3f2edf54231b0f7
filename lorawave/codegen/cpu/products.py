"""`mma`, blocked in registers.

A block is a few rows of the accumulator, in three quarters of the registers. Every step along the
contracted axes loads one row, and multiplies it by one broadcast scalar for each of the block's.
The squarer a block, the fewer loads it needs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import fx

from lorawave.codegen.cpu.nests import Evaluate, Nests, Point, joined, parts, shuffle
from lorawave.codegen.cpu.scratch import Buffer, Scratch
from lorawave.codegen.cpu.widen import pairs
from lorawave.codegen.mlir.arguments import Arguments
from lorawave.codegen.mlir.ir import Integer, Value
from lorawave.dsl import graph as g
from lorawave.dsl import ops

_LEAST_ROWS, _MOST_ROWS = 6, 12
_UNROLL = 4


class Products:
    def __init__(
        self,
        nests: Nests,
        scratch: Scratch,
        arguments: Arguments,
        evaluate: Evaluate,
        registers: int,
    ) -> None:
        self.ir, self.plan, self.nests, self.scratch = nests.ir, nests.plan, nests, scratch
        self.arguments, self.evaluate, self.registers = arguments, evaluate, registers

    def emit(self, node: fx.Node, result: Buffer) -> None:
        extents, along = self.plan.program.extents, self.plan.layouts[node][0]
        loaded = {axis for x in g.args(node)[:2] if along in ops.axes(x) for axis in ops.axes(x)}
        others = [axis for axis in ops.axes(node) if axis != along]
        others.sort(key=lambda axis: (axis not in loaded, extents[axis]))
        depths = {axis: self.depth(node, axis) for axis in ops.contracted(*g.args(node))}
        block = functools.partial(self.block, node, result, depths)
        if not others:
            self.nests.each(Point(), [along], along, lambda point: block([point]))
            return
        *batch, down = others

        def column(tops: list[Point]) -> None:
            def rows(first: Value, count: int) -> None:
                block([x.moved(down, self.ir.add(first, n)) for n in range(count) for x in tops])

            self.each_band(down, self.shape(along)[0], rows)

        self.nests.each(Point(), batch, None, lambda point: self.each_column(point, along, column))

    def shape(self, along: str) -> tuple[int, int]:
        """A block's rows, and the vectors in each."""
        width, room = self.plan.width(along), self.registers * 3 // 4 * self.plan.lanes
        vectors = 1 + (min(self.plan.program.extents[along], room // _LEAST_ROWS) >= 2 * width)
        return min(room // (vectors * width), _MOST_ROWS), vectors

    def each_band(self, down: str, height: int, body: Callable[[Value, int], None]) -> None:
        """`body` gets the first row and the number of rows, which stay within the extent."""
        ir, extent = self.ir, self.plan.program.extents[down]
        full, length = extent - extent % height, ir.value(self.nests.lengths[down], "i64")
        if full:
            stop = ir.op("arith.minsi", length, full)
            ir.loop(0, stop, height, [], lambda first, _: body(first, height))
        if full < extent:
            with ir.when(ir.compare("sgt", length, full)):
                body(ir.constant(full, "i64"), extent - full)

    def each_column(self, point: Point, along: str, body: Callable[[list[Point]], None]) -> None:
        """`body` gets a block's vectors. The last column may have fewer."""
        ir, width, vectors = self.ir, self.plan.width(along), self.shape(along)[1]
        length = ir.value(self.nests.lengths[along], "i64")

        def column(count: int, left: Value, _: object = None) -> None:
            body([self.nests.vector(point, along, ir.add(left, n * width)) for n in range(count)])

        stop = ir.op("arith.andi", ir.add(length, width - 1), -vectors * width)
        ir.loop(0, stop, vectors * width, [], functools.partial(column, vectors))
        if vectors > 1:
            with ir.when(ir.compare("slt", stop, length)):
                column(1, stop)

    def pairs(self, node: fx.Node, point: Point) -> Value:
        """A vector twice as long, or else two that are interleaved."""
        ir, (value, axis, halved), width = self.ir, g.args(node), point.width or 1
        at = {axis if name == halved else name: place for name, place in point.at.items()}
        at[axis] = ir.mul(at[axis], 2)
        if point.along == halved:
            left = None if point.left is None else ir.mul(point.left, 2)
            both = self.evaluate(
                value, replace(point, at=at, along=axis, width=2 * width, left=left)
            )
        else:
            first = Point(at, point.along, width, point.left)
            a, b = (self.evaluate(value, first.moved(axis, ir.add(at[axis], n))) for n in (0, 1))
            both = shuffle(ir, a, b, [n // 2 + n % 2 * width for n in range(2 * width)])
        return ir.bitcast(both, f"vector<{width}xf32>")

    def rounded(self, value: Value) -> Value:
        """To bf16 by one instruction. It takes denormal numbers for 0, as that for pairs does."""
        ir, lanes = self.ir, self.plan.lanes
        name, kind = "x86.avx512bf16.cvtneps2bf16.512", f"vector<{lanes}xbf16>"
        found = [ir.intrinsic(name, x, gives=kind) for x in parts(ir, value, lanes)]
        return ir.convert("arith.bitcast", joined(ir, found), "i16")

    def block(
        self,
        node: fx.Node,
        result: Buffer,
        depths: dict[str, Integer],
        rows: list[Point],
        meanwhile: Callable[[Value], None] = lambda _: None,
    ) -> None:
        """A tile's sum starts from zero. One running sum over all tiles would gather more error.

        `meanwhile` gets the position along the last contracted axis, every few steps.
        """
        ir, acc = self.ir, g.args(node)[2]

        def accumulate(axes: list[str], rows: list[Point], sums: list[Value]) -> list[Value]:
            if not axes:
                return self._multiply(node, rows, sums)
            axis, *inner = axes
            unroll = 1 if inner or self.plan.program.extents[axis] < 2 * _UNROLL else _UNROLL

            def steps(count: int, first: Value, sums: list[Value]) -> list[Value]:
                if count > 1:
                    meanwhile(first)
                for step in range(count):
                    sums = accumulate(
                        inner, [x.moved(axis, ir.add(first, step)) for x in rows], sums
                    )
                return sums

            last = ir.value(depths[axis], "i64")
            even = ir.op("arith.andi", last, -unroll)
            sums = ir.loop(0, even, unroll, sums, functools.partial(steps, unroll))
            return ir.loop(even, last, 1, sums, functools.partial(steps, 1))

        zeros = [ir.constant(0, f"vector<{rows[0].width}xf32>")] * len(rows)
        for row, total in zip(rows, accumulate(list(depths), rows, zeros)):
            if g.literal(acc) != 0:
                total = ir.op("arith.addf", self.evaluate(acc, row), total)
            self.scratch.store(total, result, row.at)

    def _multiply(self, node: fx.Node, rows: list[Point], sums: list[Value]) -> list[Value]:
        loaded: dict[tuple[Any, ...], Value] = {}

        def operand(x: fx.Node, row: Point) -> Value:
            key = (x, *(row.at[axis] for axis in ops.axes(x)))
            if key not in loaded:
                loaded[key] = self.evaluate(x, row)
            return loaded[key]

        a, b, _ = g.args(node)
        return [self.fma(node, operand(a, x), operand(b, x), total) for x, total in zip(rows, sums)]

    def fma(self, node: fx.Node, a: Value, b: Value, total: Value) -> Value:
        """The instruction for pairs takes one register, where a vector may be two."""
        ir, lanes = self.ir, self.plan.lanes
        if g.args(node)[0].target is not pairs:
            return ir.intrinsic("fma", a, b, total)
        found = []
        for acc, *both in zip(*(parts(ir, x, lanes) for x in (total, a, b))):
            both = [ir.bitcast(x, f"vector<{2 * lanes}xbf16>") for x in both]
            found.append(ir.intrinsic("x86.avx512bf16.dpbf16ps.512", acc, *both))
        return joined(ir, found)

    def depth(self, node: fx.Node, axis: str) -> Integer:
        """The steps to take along a contracted axis: none where both operands are known zeros."""
        ir, length = self.ir, self.nests.lengths[axis]
        a, b = (self._zero_from(x, axis) for x in g.args(node)[:2])
        if a is None or b is None:
            return length
        return ir.op("arith.minsi", ir.op("arith.maxsi", ir.op("arith.maxsi", a, b), 0), length)

    def _zero_from(self, node: fx.Node, axis: str) -> Value | None:
        """The position from which `node` holds only what was read past a memory's end."""
        ir, indexing, operands = self.ir, self.plan.indexing, g.args(node)
        if node.target is pairs and axis == operands[2]:
            first = self._zero_from(*operands[:2])
            return None if first is None else ir.op("arith.shrsi", ir.add(first, 1), 1)
        if node.target in (ops.cast, pairs):
            return self._zero_from(operands[0], axis)
        if node.target is ops.select and g.literal(operands[2]) == 0:
            return self._zero_from(operands[1], axis)
        if node.target is ops.read:
            for (at, checked), dimension in zip(operands[1], ops.axes(operands[0])):
                plain = checked and at in indexing.cheap and ops.axes(at) == (axis,)
                if plain and indexing.ranges.step(at, axis) == 1:
                    first = self.evaluate(at, Point({axis: ir.constant(0, "i64")}, recompute=True))
                    return ir.sub(self.arguments.size(dimension), ir.resize(first, "i64"))
        return None
