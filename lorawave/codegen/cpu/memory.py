"""Reads and stores of a kernel's memories, at one point of a nest.

A run of neighbours is one plain vector access when all of it is in range, which scalar arithmetic
decides, and a masked one otherwise. A read of every second or fourth element loads the run that
they lie in, and one that repeats each element loads a shorter run. Any other vector is gathered or
scattered.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from torch import fx

from lorawave.codegen.cpu.indexing import TABLE
from lorawave.codegen.cpu.nests import Evaluate, Nests, Point, count, lane_numbers, shuffle, splat
from lorawave.codegen.cpu.scratch import (
    CACHE_LINE,
    element_pointer,
    from_memory,
    prefetch,
    to_memory,
)
from lorawave.codegen.mlir.arguments import Arguments
from lorawave.codegen.mlir.ir import Value, element_type, memory_type
from lorawave.dsl import graph as g
from lorawave.dsl import ops

_ROWS_AHEAD = 8

Access = Callable[[Value, Value | None], Sequence[Value] | None]
"""Takes a pointer or a vector of them, and the mask of the lanes to touch unless that is all."""


class Memory:
    """`word` is the size of what products take, in bytes."""

    def __init__(self, nests: Nests, arguments: Arguments, evaluate: Evaluate, word: int) -> None:
        self.word = word
        self.ir, self.nests, self.arguments, self.evaluate = nests.ir, nests, arguments, evaluate

    def read(self, node: fx.Node, point: Point) -> Value:
        ir, dtype = self.ir, ops.dtype(node)
        step, phase = self._stepping(node, point)
        width = point.width and int(point.width * (step or 1))
        zero = splat(ir, ir.constant(0, memory_type(dtype)), width)
        (found,) = self._access(node, point, functools.partial(self._load, zero), [zero])
        if width and width != point.width:
            picks = [phase + int(lane * step) for lane in range(point.width or 0)]
            found = self._picked(found, picks)
        return from_memory(ir, found, dtype)

    def _picked(self, run: Value, picks: Sequence[int]) -> Value:
        """Repeated bytes are shifted out of words, or LLVM would do all their work as bytes."""
        ir, size, kind = self.ir, self.word, f"i{8 * self.word}"
        if element_type(run.type) != "i8" or len(picks) < count(run) or count(run) % size:
            return shuffle(ir, run, run, picks)
        words = ir.bitcast(run, f"vector<{count(run) // size}x{kind}>")
        words = shuffle(ir, words, words, [pick // size for pick in picks])
        shifts = ir.vector([ir.constant(pick % size * 8, kind) for pick in picks])
        return ir.resize(ir.op("arith.shrui", words, shifts), "i8")

    def table(self, read: fx.Node, inside: bool) -> Value:
        """The first `TABLE` elements of its memory."""
        ir, memory = self.ir, g.args(read)[0]
        pointer = ir.pointer(self.arguments.address(g.name(memory)), 0)
        limits = ir.constant(0, "i64"), self.arguments.size(ops.axes(memory)[0])
        zero = splat(ir, ir.constant(0, memory_type(ops.dtype(read))), TABLE)
        load = functools.partial(self._load, zero)
        return self._run(Point(width=TABLE), pointer, None, None if inside else limits, load)[0]

    def _load(self, zero: Value, pointer: Value, mask: Value | None) -> list[Value]:
        if mask is None:
            return [self.ir.load(pointer, zero.type, 1)]
        name = "gather" if _is_vector(pointer) else "load"
        return [self.ir.effect(_masked(name, [pointer, mask, zero], zero.type), zero.type)]

    def _stepping(self, node: fx.Node, point: Point) -> tuple[float, int]:
        """The step between the lanes' elements, or 0 for no run, and their place in a step."""
        indexing = self.nests.plan.indexing
        if point.along is None or not (step := indexing.run_step(node, point.along)):
            return 0, 0
        (index,) = (x.at for x in g.args(node)[1] if point.along in ops.axes(x.at))
        return step, int(indexing.ranges.form(index).constant % step)

    def store(self, node: fx.Node, point: Point) -> None:
        """A `write`, or at a scalar point an `atomic_add`."""
        ir, value = self.ir, to_memory(self.ir, self.evaluate(g.args(node)[2], point))

        def store(pointer: Value, mask: Value | None) -> None:
            if node.target is ops.atomic_add:
                add = "fadd" if value.type == "f32" else "add"
                text = f"llvm.atomicrmw {add} {pointer}, {value} monotonic"
                ir.effect(f"{text} : {pointer.type}, {value.type}", value.type)
            elif mask is None:
                ir.store(value, pointer, 1)
            else:
                name = "scatter" if pointer.type.startswith("vector") else "store"
                ir.statement(_masked(name, [value, pointer, mask], "()"))

        self._access(node, point, store, [])

    def _access(
        self, node: fx.Node, point: Point, access: Access, skipped: list[Value]
    ) -> list[Value]:
        """`skipped` is the result where the access does not happen."""
        ir, arguments, (memory, indices, *stored) = self.ir, self.arguments, g.args(node)
        name, along = g.name(memory), point.along
        run, phase = self._stepping(node, point)
        first = point.first_lane()
        offset, limits = ir.constant(0, "i64"), None
        tests = [
            self.evaluate(mask, point if along in ops.axes(mask) else first)
            for mask in stored[1:]
            if not g.literal(mask)
        ]
        for dim, (index, axis) in enumerate(zip(indices, ops.axes(memory))):
            moves = along in ops.axes(index.at)
            width = point.width if moves and not run else None
            at = ir.resize(self.evaluate(index.at, point if width else first), "i64")
            size, stride = arguments.size(axis), arguments.stride(name, dim)
            at = ir.add(at, -phase) if moves else at
            checked = index.checked and not point.inside
            if (checked or run > 1 or (run < 1 and not point.inside)) and moves and run:
                limits = ir.sub(0, at), ir.sub(size, at)
            elif checked:
                tests.append(ir.compare("ult", at, splat(ir, size, width)))
            step = ir.mul(at, stride if isinstance(stride, int) else splat(ir, stride, width))
            lanes = point.width if _is_vector(offset) or width else None
            offset = ir.add(splat(ir, offset, lanes), splat(ir, step, lanes))
        base = ir.pointer(arguments.address(name), 0)
        offset = splat(ir, offset, None if run else point.width)
        pointer = element_pointer(ir, base, offset, ops.dtype(memory))
        if run and node.target is ops.read and point.looks_ahead:
            self._look_ahead(node, point, pointer, int(run * (point.width or 1)))
        mask = ir.every([test for test in tests if _is_vector(test)])

        def inside() -> list[Value]:
            if run not in (0, 1):  # Only the memory's ends limit it.
                whole = Point(width=int(run * (point.width or 1)))
                return self._run(whole, pointer, None, limits, access)
            if run:
                return self._run(point, pointer, mask, limits, access)
            if point.width is None:
                return list(access(pointer, None) or ())
            every = splat(ir, ir.constant(True, "i1"), point.width)
            return list(access(pointer, ir.every([mask, self.nests.alive(point)]) or every) or ())

        wanted = ir.every([test for test in tests if not _is_vector(test)])
        return inside() if wanted is None else self._usually(wanted, inside, lambda: skipped)

    def _look_ahead(self, node: fx.Node, point: Point, pointer: Value, width: int) -> None:
        """Asks for the same place a few rows on: rows are too short for the hardware to foresee."""
        ir, (memory, indices), dtype = self.ir, g.args(node), ops.dtype(node)
        row = [axis for axis in point.at if axis != point.along][-1:]
        for dim, index in enumerate(indices):
            if row and self.nests.plan.indexing.ranges.step(index.at, *row) == 1:
                stride = ir.value(self.arguments.stride(g.name(memory), dim), "i64")
                for line in range(0, width, CACHE_LINE // dtype.itemsize):
                    prefetch(ir, pointer, ir.add(ir.mul(stride, _ROWS_AHEAD), line), dtype)

    def address(self, read: fx.Node, point: Point) -> Value:
        """Where an element would lie, whether or not it is in range."""
        ir, (memory, indices) = self.ir, g.args(read)
        name, offset = g.name(memory), ir.constant(0, "i64")
        for dim, index in enumerate(indices):
            at = ir.resize(self.evaluate(index.at, point), "i64")
            offset = ir.add(offset, ir.mul(at, self.arguments.stride(name, dim)))
        base = ir.pointer(self.arguments.address(name), 0)
        return element_pointer(ir, base, offset, ops.dtype(memory))

    def holds(self, read: fx.Node, corners: Sequence[Point]) -> Value | None:
        """True only if all that it loads between these corners is in range."""
        ir, indexing, (memory, indices) = self.ir, self.nests.plan.indexing, g.args(read)
        ranges, tests = indexing.ranges, []
        for (at, _), size in zip(indices, map(self.arguments.size, ops.axes(memory))):
            if indexing.is_lookup(read):
                ends = [ir.constant(TABLE - 1, "i64")]
            elif all(ranges.is_monotone(at, axis) for axis in ops.axes(at)):
                ends = [ir.resize(self.evaluate(at, x), "i64") for x in corners]
            else:
                ends = [ir.constant(end, "i64") for end in ranges.interval(at)]
            tests += [ir.compare("ult", end, size) for end in ends]
        return ir.every(tests)

    def _run(
        self,
        point: Point,
        pointer: Value,
        mask: Value | None,
        limits: tuple[Value, Value] | None,
        access: Access,
    ) -> list[Value]:
        """Accesses neighbours. `limits` are the first lane in range, and the first past it."""
        ir, width = self.ir, point.width or 1
        tests = [] if point.left is None else [ir.compare("sge", point.left, width)]
        if limits is not None:
            tests += [ir.compare("sle", limits[0], 0), ir.compare("sge", limits[1], width)]
        if mask is not None:
            tests.append(ir.compare("eq", ir.bitcast(mask, f"i{width}"), -1))

        def part() -> Sequence[Value] | None:
            masks = [mask, self.nests.alive(point)]
            for predicate, limit in zip(("sge", "slt"), limits or ()):
                lane = ir.resize(ir.op("arith.minsi", ir.op("arith.maxsi", limit, 0), width), "i32")
                masks.append(
                    ir.compare(predicate, lane_numbers(ir, width, "i32"), splat(ir, lane, width))
                )
            return access(pointer, ir.every(masks))

        if (whole := ir.every(tests)) is None:
            return list(access(pointer, None) or ())
        return self._usually(whole, lambda: access(pointer, None), part)

    def _usually(self, test: Value, *ways: Callable[[], Sequence[Value] | None]) -> list[Value]:
        """A branch whose first way needs no jump."""
        return self.ir.branch(self.ir.intrinsic("expect", test, self.ir.constant(1, "i1")), *ways)


def _is_vector(value: Value) -> bool:
    return value.type.startswith("vector")


def _masked(name: str, operands: Sequence[Value], result: str) -> str:
    names, kinds = ", ".join(x.name for x in operands), ", ".join(x.type for x in operands)
    return f'"llvm.intr.masked.{name}"({names}) <{{alignment = 1 : i64}}> : ({kinds}) -> {result}'
