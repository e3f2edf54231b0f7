"""`reduce`, `cumsum` and `diagonal_sums`."""

from __future__ import annotations

import functools
import math

from torch import fx

from lorawave.codegen.cpu.nests import Evaluate, Nests, Point, shuffle, splat
from lorawave.codegen.cpu.scratch import Buffer, Scratch
from lorawave.codegen.mlir.arithmetic import Arithmetic
from lorawave.codegen.mlir.ir import Value
from lorawave.codegen.tiling import round_up
from lorawave.dsl import graph as g
from lorawave.dsl import ops

_CHAINS = 4  # A long row has so many running totals, since each addition waits for the last.


class Reductions:
    def __init__(
        self, nests: Nests, scratch: Scratch, arithmetic: Arithmetic, evaluate: Evaluate
    ) -> None:
        self.ir, self.plan, self.nests = nests.ir, nests.plan, nests
        self.scratch, self.arithmetic, self.evaluate = scratch, arithmetic, evaluate

    def reduce(self, node: fx.Node, point: Point) -> Value:
        """The result at `point`. Lanes are combined only if the nest runs along a reduced axis."""
        ir, (value, combine, over), along = self.ir, g.args(node), self.plan.along[node]
        assert along is not None
        width = self.plan.width(along)
        nothing = self.arithmetic.constant(ops.identity(combine, ops.dtype(node)), ops.dtype(node))
        nothing = splat(ir, nothing, width)

        def step(inner: Point, total: Value) -> Value:
            term = self.evaluate(value, inner)
            if along in over and (alive := self.nests.alive(inner)):
                term = ir.select(alive, term, nothing)
            return self.arithmetic.apply(combine, term, total)

        def steps(inner: Point, totals: list[Value]) -> list[Value]:
            later = (ir.add(inner.at[along], n * width) for n in range(1, chains))
            return [*map(step, [inner, *(inner.moved(along, x) for x in later)], totals)]

        length, chains = self.nests.lengths[along] if along in over else None, 1
        if isinstance(length, int) and length >= 2 * _CHAINS * width:
            chains = math.gcd(length, _CHAINS * width) // width or 1
        ordered = sorted(over, key=lambda axis: axis == along)
        totals = self.nests.fold(point, ordered, along, [nothing] * chains, steps, stride=chains)
        total = functools.reduce(functools.partial(self.arithmetic.apply, combine), totals)
        if along not in over:
            return total
        for span in (width >> n for n in range(1, width.bit_length())):
            partners = shuffle(ir, total, total, [lane ^ span for lane in range(width)])
            total = self.arithmetic.apply(combine, total, partners)
        return ir.extract(total, 0)

    def cumsum(self, node: fx.Node, result: Buffer) -> None:
        """Vectors that lie along the axis are scanned within themselves, by doubling steps."""
        ir, (value, axis, reverse), along = self.ir, g.args(node), self.plan.along[node]
        assert along is not None
        width, add = self.plan.width(along), functools.partial(self.arithmetic.apply, ops.add)
        zero = splat(ir, self.arithmetic.constant(0, ops.dtype(node)), width)

        def step(point: Point, totals: list[Value]) -> list[Value]:
            sums = self.evaluate(value, point)
            if along == axis:
                sums = ir.select(alive, sums, zero) if (alive := self.nests.alive(point)) else sums
                for span in (1 << n for n in range(width.bit_length() - 1)):
                    lanes = (n + span if reverse else n - span for n in range(width))
                    picks = [n if 0 <= n < width else width for n in lanes]
                    sums = add(shuffle(ir, sums, zero, picks), sums)
            self.scratch.store(sums := add(totals[0], sums), result, point.at)
            last = [0 if reverse else width - 1] * width
            return [shuffle(ir, sums, sums, last) if along == axis else sums]

        def row(point: Point) -> None:
            self.nests.fold(point, [axis], along, [zero], step, backwards=reverse)

        self.nests.each(Point(), [x for x in ops.axes(node) if x != axis], along, row)

    def diagonal_sums(self, node: fx.Node, result: Buffer) -> None:
        """Adds the tile into a window, where the elements of a diagonal all fall on one place."""
        ir, scratch, extents = self.ir, self.scratch, self.plan.program.extents
        (value, rows, columns, axis), along = g.args(node), self.plan.along[node]
        assert along is not None
        other, dtype = columns if along == rows else rows, ops.dtype(node)
        length = round_up(extents[along], self.plan.width(along))
        window = scratch.window(along, length, other, extents[other], dtype, scratch.now)
        zero, diagonals = self.arithmetic.constant(0, dtype), extents[rows] + extents[columns] - 1

        def place(number: Value) -> dict[str, Value]:
            return {along: number, other: ir.constant(extents[other] - 1, "i64")}

        def add(point: Point) -> None:
            term = self.evaluate(value, point)
            if alive := self.nests.alive(point):
                term = ir.select(alive, term, 0)
            total = self.arithmetic.apply(
                ops.add, scratch.load(window, point.at, point.width), term
            )
            scratch.store(total, window, point.at)

        def finish(point: Point) -> None:
            number = point.at[axis] if along == rows else ir.sub(diagonals - 1, point.at[axis])
            (total,) = ir.branch(
                ir.compare("ult", number, diagonals),
                lambda: [scratch.load(window, place(number), None)],
                lambda: [zero],
            )
            scratch.store(total, result, point.at)

        def one_matrix(point: Point) -> None:
            last = ir.constant(diagonals, "i64")
            ir.loop(0, last, 1, [], lambda number, _: scratch.store(zero, window, place(number)))
            self.nests.each(point, [other, along], along, add)
            self.nests.each(point, [axis], None, finish)

        self.nests.each(Point(), [x for x in ops.axes(node) if x != axis], None, one_matrix)
