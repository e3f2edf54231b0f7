"""`mma`, blocked in registers.

A block is a few rows of the accumulator, each one vector. Every step along the contracted axes
loads one vector, and multiplies it by one broadcast scalar for each row.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import fx

from lorawave.codegen.cpu.nests import Evaluate, Nests, Point, shuffle
from lorawave.codegen.cpu.scratch import Buffer, Scratch
from lorawave.codegen.cpu.widen import pairs
from lorawave.codegen.mlir.arguments import Arguments
from lorawave.codegen.mlir.ir import Integer, Value
from lorawave.dsl import graph as g
from lorawave.dsl import ops

_MOST_ROWS = 12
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
        ir, extents, along = self.ir, self.plan.program.extents, self.plan.layouts[node][0]
        loaded = {axis for x in g.args(node)[:2] if along in ops.axes(x) for axis in ops.axes(x)}
        others = [axis for axis in ops.axes(node) if axis != along]
        others.sort(key=lambda axis: (axis not in loaded, extents[axis]))
        depths = {axis: self._depth(node, axis) for axis in ops.contracted(*g.args(node))}
        block = functools.partial(self._block, node, result, depths)
        if not others:
            self.nests.each(Point(), [along], along, lambda point: block([point]))
            return
        *batch, down = others
        vectors = self.plan.width(along) // self.plan.lanes
        height = min((self.registers - 2) // vectors - 1, _MOST_ROWS, extents[down])
        full, rest = extents[down] - extents[down] % height, extents[down] % height
        length = ir.value(self.nests.lengths[down], "i64")

        def column(point: Point) -> None:
            def rows(first: Value, count: int) -> None:
                block([point.moved(down, ir.add(first, row)) for row in range(count)])

            stop = ir.op("arith.minsi", length, full)
            ir.loop(0, stop, height, [], lambda first, _: rows(first, height))
            if rest:
                with ir.when(ir.compare("sgt", length, full)):
                    rows(ir.constant(full, "i64"), rest)

        self.nests.each(Point(), [*batch, along], along, column)

    def pairs(self, node: fx.Node, point: Point) -> Value:
        """A vector twice as long, or else two that are interleaved."""
        ir, (value, axis, halved), width = self.ir, g.args(node), point.width or 1
        at = {axis if name == halved else name: place for name, place in point.at.items()}
        at[axis] = ir.mul(at[axis], 2)
        if point.along == halved:
            left = None if point.left is None else ir.mul(point.left, 2)
            both = self.evaluate(value, Point(at, axis, 2 * width, left))
        else:
            first = Point(at, point.along, width, point.left)
            a, b = (self.evaluate(value, first.moved(axis, ir.add(at[axis], n))) for n in (0, 1))
            both = shuffle(ir, a, b, [n // 2 + n % 2 * width for n in range(2 * width)])
        return ir.bitcast(both, f"vector<{width}xf32>")

    def _block(
        self, node: fx.Node, result: Buffer, depths: dict[str, Integer], rows: list[Point]
    ) -> None:
        """A tile's sum starts from zero. One running sum over all tiles would gather more error."""
        acc = g.args(node)[2]
        first = self.evaluate(acc, rows[0])
        sums = [self.ir.constant(0, first.type)] * len(rows)
        for row, total in zip(rows, self._accumulate(node, list(depths.items()), rows, sums)):
            if g.literal(acc) != 0:
                total = self.ir.op("arith.addf", self.evaluate(acc, row), total)
            self.scratch.store(total, result, row.at)

    def _accumulate(
        self, node: fx.Node, depths: list[tuple[str, Integer]], rows: list[Point], sums: list[Value]
    ) -> list[Value]:
        ir = self.ir
        if not depths:
            return self._multiply(node, rows, sums)
        (axis, depth), *inner = depths
        unroll = 1 if inner or self.plan.program.extents[axis] < 2 * _UNROLL else _UNROLL

        def steps(count: int, first: Value, sums: list[Value]) -> list[Value]:
            for step in range(count):
                moved = [row.moved(axis, ir.add(first, step)) for row in rows]
                sums = self._accumulate(node, inner, moved, sums)
            return sums

        last = ir.value(depth, "i64")
        even = ir.op("arith.andi", last, -unroll)
        sums = ir.loop(0, even, unroll, sums, functools.partial(steps, unroll))
        return ir.loop(even, last, 1, sums, functools.partial(steps, 1))

    def _multiply(self, node: fx.Node, rows: list[Point], sums: list[Value]) -> list[Value]:
        loaded: dict[tuple[Any, ...], Value] = {}

        def operand(x: fx.Node, row: Point) -> Value:
            key = (x, *(row.at[axis] for axis in ops.axes(x)))
            if key not in loaded:
                loaded[key] = self.evaluate(x, row)
            return loaded[key]

        a, b, _ = g.args(node)
        fma = self._dot if a.target is pairs else functools.partial(self.ir.intrinsic, "fma")
        return [fma(operand(a, row), operand(b, row), total) for row, total in zip(rows, sums)]

    def _dot(self, a: Value, b: Value, total: Value) -> Value:
        """`fma` for pairs. The instruction takes one register, where a vector may be two."""
        ir, lanes = self.ir, self.plan.lanes
        width = int(total.type.removeprefix("vector<").partition("x")[0])
        parts = []
        for first in range(0, width, lanes):
            acc, *both = (shuffle(ir, x, x, range(first, first + lanes)) for x in (total, a, b))
            both = [ir.bitcast(x, f"vector<{2 * lanes}xbf16>") for x in both]
            parts.append(ir.intrinsic("x86.avx512bf16.dpbf16ps.512", acc, *both))
        return shuffle(ir, parts[0], parts[-1], range(width))

    def _depth(self, node: fx.Node, axis: str) -> Integer:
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
