"""Reads and stores of a kernel's memories, at one point of a nest.

A run of neighbours is one plain vector access when all of it is in range, which scalar arithmetic
decides, and a masked one otherwise. A read of every second or fourth element loads the run that
they lie in, and one that repeats each element loads a shorter run. A small table is loaded whole,
and permuted. Any other vector is gathered or scattered.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import fx

from lorawave.codegen.cpu.indexing import TABLE
from lorawave.codegen.cpu.nests import Evaluate, Nests, Point, lane_numbers, shuffle, splat
from lorawave.codegen.cpu.scratch import element_pointer, from_memory, to_memory
from lorawave.codegen.mlir.arguments import Arguments
from lorawave.codegen.mlir.ir import Value, element_type, memory_type
from lorawave.dsl import graph as g
from lorawave.dsl import ops

_ROWS_AHEAD = 8

Access = Callable[[Value, Value | None], Sequence[Value] | None]
"""Takes a pointer or a vector of them, and the mask of the lanes to touch unless that is all."""


class Memory:
    def __init__(self, nests: Nests, arguments: Arguments, evaluate: Evaluate) -> None:
        self.ir, self.nests, self.arguments, self.evaluate = nests.ir, nests, arguments, evaluate

    def read(self, node: fx.Node, point: Point) -> Value:
        ir, dtype = self.ir, ops.dtype(node)
        step, phase = self._stepping(node, point)
        width = point.width and int(point.width * (step or 1))
        looks_up = width and not step and self.nests.plan.indexing.is_lookup(node)
        zero = splat(ir, ir.constant(0, memory_type(dtype)), TABLE if looks_up else width)

        def load(pointer: Value, mask: Value | None) -> list[Value]:
            if mask is None:
                return [ir.load(pointer, zero.type, 1)]
            name = "gather" if pointer.type.startswith("vector") else "load"
            return [ir.effect(_masked(name, [pointer, mask, zero], zero.type), zero.type)]

        if looks_up:
            return from_memory(ir, self._looked_up(node, point, load), dtype)
        (found,) = self._access(node, point, load, [zero])
        if width and width != point.width:
            picks = [phase + int(lane * step) for lane in range(point.width or 0)]
            found = shuffle(ir, found, found, picks)
        return from_memory(ir, found, dtype)

    def _looked_up(self, node: fx.Node, point: Point, load: Access) -> Value:
        """LLVM makes one permutation of these lanes."""
        ir, (memory, (index,)) = self.ir, g.args(node)
        pointer = ir.pointer(self.arguments.address(g.name(memory)), 0)
        limits = ir.constant(0, "i64"), self.arguments.size(ops.axes(memory)[0])
        (table,) = self._run(Point(width=TABLE), pointer, None, limits, load)
        places, kind = ir.resize(self.evaluate(index.at, point), "i32"), element_type(table.type)
        picks = (ir.extract(places, lane) for lane in range(point.width or 0))
        texts = (f"llvm.extractelement {table}[{pick} : i32] : {table.type}" for pick in picks)
        return ir.vector([ir.pure(text, kind) for text in texts])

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
            if (index.checked or run != 1) and moves and run:
                limits = ir.sub(0, at), ir.sub(size, at)
            elif index.checked:
                tests.append(ir.compare("ult", at, splat(ir, size, width)))
            step = ir.mul(at, stride if isinstance(stride, int) else splat(ir, stride, width))
            lanes = point.width if _is_vector(offset) or width else None
            offset = ir.add(splat(ir, offset, lanes), splat(ir, step, lanes))
        base = ir.pointer(arguments.address(name), 0)
        offset = splat(ir, offset, None if run else point.width)
        pointer = element_pointer(ir, base, offset, ops.dtype(memory))
        if run and node.target is ops.read:
            self._prefetch(node, point, pointer)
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
        return inside() if wanted is None else ir.branch(wanted, inside, lambda: skipped)

    def _prefetch(self, node: fx.Node, point: Point, pointer: Value) -> None:
        """Asks for the same place a few rows on: rows are too short for the hardware to foresee."""
        ir, (memory, indices) = self.ir, g.args(node)
        row = [axis for axis in point.at if axis != point.along][-1:]
        for dim, index in enumerate(indices):
            if row and self.nests.plan.indexing.ranges.step(index.at, *row) == 1:
                ahead = ir.value(self.arguments.stride(g.name(memory), dim), "i64")
                later = element_pointer(ir, pointer, ir.mul(ahead, _ROWS_AHEAD), ops.dtype(memory))
                hints = "rw = 0 : i32, hint = 2 : i32, cache = 1 : i32"  # Data to read, into L2.
                ir.statement(f'"llvm.intr.prefetch"({later}) <{{{hints}}}> : (!llvm.ptr) -> ()')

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
        return ir.branch(whole, lambda: access(pointer, None), part)


def _is_vector(value: Value) -> bool:
    return value.type.startswith("vector")


def _masked(name: str, operands: Sequence[Value], result: str) -> str:
    names, kinds = ", ".join(x.name for x in operands), ", ".join(x.type for x in operands)
    return f'"llvm.intr.masked.{name}"({names}) <{{alignment = 1 : i64}}> : ({kinds}) -> {result}'
