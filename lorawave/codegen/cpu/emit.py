"""Walks a planned graph and writes one workgroup's function."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from torch import fx

from lorawave.codegen import abi
from lorawave.codegen.cpu.arithmetic import CpuArithmetic, keeping_denormals
from lorawave.codegen.cpu.lookups import Lookups
from lorawave.codegen.cpu.memory import Memory
from lorawave.codegen.cpu.nests import Nests, Point, lane_numbers, splat, transposed
from lorawave.codegen.cpu.plan import Plan, is_pointwise, spanned
from lorawave.codegen.cpu.products import Products
from lorawave.codegen.cpu.reach import reach
from lorawave.codegen.cpu.reductions import Reductions
from lorawave.codegen.cpu.scratch import Buffer, Scratch
from lorawave.codegen.cpu.strips import Strips
from lorawave.codegen.cpu.widen import is_only_paired, pairs
from lorawave.codegen.mlir.arguments import Arguments
from lorawave.codegen.mlir.ir import Integer, Ir, Value, register_type
from lorawave.codegen.targets import CpuTarget
from lorawave.codegen.tiling import round_up
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import i1


class Emitter:
    """A value without axes is an MLIR scalar. A stored tile has a buffer for each vector axis."""

    def __init__(self, plan: Plan, spec: abi.Specialization, target: CpuTarget) -> None:
        self.plan, self.program, self.machine, self.ir = plan, plan.program, target.machine, Ir()
        self.ir.locate(self.program.location)
        self.scratch = Scratch(self.ir)
        self.arguments = Arguments(self.ir, self.program, spec, on_cpu=True)
        self.arithmetic = CpuArithmetic(self.ir, self.program.exact)
        self.workgroup = self._workgroup()
        self.nests = Nests(self.ir, plan, self._lengths())
        word = 2 if any(x.target is pairs for x in plan.layouts) else 4
        self.memory = Memory(self.nests, self.arguments, self.evaluate, word)
        self.reductions = Reductions(self.nests, self.scratch, self.arithmetic, self.evaluate)
        self.products = Products(
            self.nests, self.scratch, self.arguments, self.evaluate, target.registers
        )
        self.scalars: dict[fx.Node, Value] = {}
        self.buffers: dict[fx.Node, dict[str, Buffer]] = {}
        self.lookups = Lookups(self.memory, self.buffers)
        self._in_place: dict[fx.Node, Buffer] = {}

    def function(self) -> str:
        for node in g.parameters(self.program.graph):
            if not g.is_memory(node):
                self.scalars[node] = self.arguments.scalar(g.name(node))
        with keeping_denormals(self.ir, self.machine, self.scratch.reserve(8)):
            self._shorten()
            self._region(self.program.graph)
        return self.scratch.declaration() + self.ir.text()

    def evaluate(self, node: fx.Node, point: Point) -> Value:
        if node not in point.values:
            if not ops.axes(node):
                value = self.scalars[node]
            elif point.along is not None and point.along not in ops.axes(node):
                value = self.evaluate(node, point.first_lane())
            elif node in self.buffers and not point.recompute:
                buffer = self.buffers[node][point.along or self.plan.layouts[node][0]]
                value = self.scratch.load(buffer, point.at, point.width)
            else:
                value = self._compute(node, point)
            point.values[node] = splat(self.ir, value, point.width)
        return point.values[node]

    def _compute(self, node: fx.Node, point: Point) -> Value:
        ir, operands = self.ir, g.args(node)
        if node.target is pairs:
            return self.products.pairs(node, point)
        if (found := self._regular(node, point) or self.lookups.value(node, point)) is not None:
            return found
        match node.target:
            case ops.constant:
                return self.arithmetic.constant(*operands)
            case ops.size:
                return self.arguments.size(*operands)
            case ops.workgroup:
                return self.workgroup[operands[0]]
            case ops.iota:
                kind = register_type(ops.dtype(node))
                first = splat(ir, ir.resize(point.at[operands[0]], kind), point.width)
                return ir.add(first, lane_numbers(ir, point.width, kind))
            case ops.broadcast:
                return self.evaluate(operands[0], point)
            case ops.read:
                return self.memory.read(node, point)
            case ops.reduce:
                return self.reductions.reduce(node, point)
        values = [self.evaluate(x, point) for x in operands if isinstance(x, fx.Node)]
        ir.locate(g.location(node))
        if node.target is ops.cast and is_only_paired(node) and point.width:
            return self.products.rounded(values[0])
        if node.target is ops.cast:
            return self.arithmetic.cast(values[0], ops.dtype(operands[0]), operands[1])
        return self.arithmetic.apply(g.op(node), *values)

    def _regular(self, node: fx.Node, point: Point) -> Value | None:
        """A vector for which one lane stands, or an index's low bits, which are its lanes'."""
        ir, indexing, along, width = self.ir, self.plan.indexing, point.along, point.width
        if along is None or width is None:
            return None
        if (run := indexing.repeats(node, along)) and run % width == 0:
            lane = Point(point.at, recompute=True, inside=point.inside)
            return splat(ir, self.evaluate(node, lane), width)
        if node.target is ops.and_ and ops.dtype(node) != i1:
            index, mask = g.args(node)
            if 0 < (g.literal(mask) or 0) < math.gcd(width, indexing.alignment(index, along)):
                lanes = lane_numbers(ir, width, register_type(ops.dtype(node)))
                return ir.op("arith.andi", lanes, g.literal(mask))
        return None

    def _workgroup(self) -> dict[str, Value]:
        ir, numbers, rest = self.ir, {}, self.arguments.workgroup("id")
        for axis in self.program.division.workgroup:
            count = self.arguments.tile_count(axis, self.program.tiles[axis])
            numbers[axis], rest = ir.rem(rest, count), ir.div(rest, count)
        return numbers

    def _lengths(self) -> dict[str, Integer]:
        ir, lengths = self.ir, dict[str, Integer](self.program.extents)
        for axis, number in self.workgroup.items():
            left = ir.sub(self.arguments.size(axis), ir.mul(number, self.program.tiles[axis]))
            lengths[axis] = ir.op("arith.minsi", left, lengths[axis])
        return lengths

    def _shorten(self) -> None:
        """Leaves out the positions that no store reaches."""
        ir, lengths = self.ir, self.nests.lengths
        for axis in self.workgroup:
            if (count := reach(self.program, self.plan.indexing.ranges, axis)) is None:
                continue
            needed, total = g.ancestors(*count.terms), ir.constant(count.constant, "i64")
            for node in (x for x in g.statements(self.program.graph) if x in needed):
                self.scalars[node] = self._compute(node, Point())
            for node, factor in count.terms.items():
                total = ir.add(total, ir.mul(ir.resize(self.scalars[node], "i64"), factor))
            lengths[axis] = ir.op("arith.minsi", ir.op("arith.maxsi", total, 0), lengths[axis])

    def _region(self, region: fx.Graph) -> None:
        for node in g.statements(region):
            self.ir.locate(g.location(node))
            self.scratch.now = self.plan.place[node]
            if node.target is ops.loop:
                self._loop(node)
            elif node.target in ops.STORES:
                store = functools.partial(self.memory.store, node)
                self.nests.each(Point(), spanned(node), self.plan.along[node], store)
            elif node in self.plan.windows:
                self.buffers[node] = {x: self._window(node, x) for x in self.plan.layouts[node]}
            elif node in self.plan.layouts and node not in self.plan.strips:
                self._tile(node)
            elif g.is_tile(node) and not ops.axes(node) and node.target is not ops.result:
                self.scalars[node] = self._compute(node, Point())

    # Stored tiles

    def _tile(self, node: fx.Node) -> None:
        own = self.plan.layouts[node][0]
        if node.target is ops.result:
            self._define(node, self._in_place[node])
            return
        needed = any(use.along in (None, own) for use in self.plan.uses[node])
        turned = not needed and len(self.plan.layouts[node]) == len(ops.axes(node)) == 2
        if turned and is_pointwise(node) and node not in self._in_place:
            return self._banded(node)
        until = self.plan.last_use(node) if needed else self.scratch.now
        buffer = self._in_place.get(node) or self._allocate(node, own, until)
        if node.target is ops.mma and node.args[1] in self.plan.strips:
            Strips(self.products, self.memory, self._compute, node, buffer).emit(self.buffers)
        elif node.target is ops.mma:
            self.products.emit(node, buffer)
        elif node.target is ops.cumsum:
            self.reductions.cumsum(node, buffer)
        elif node.target is ops.diagonal_sums:
            self.reductions.diagonal_sums(node, buffer)
        else:
            self._fill(node, buffer, Point())
        self._define(node, buffer)

    def _fill(self, node: fx.Node, buffer: Buffer, start: Point) -> None:
        self.nests.each(
            start,
            [axis for axis in ops.axes(node) if axis not in start.at],
            self.plan.along[node],
            lambda point: self.scratch.store(self._compute(node, point), buffer, point.at),
        )

    def _banded(self, node: fx.Node) -> None:
        """A tile that is only wanted transposed is computed a few rows at a time, in L1."""
        ir, lanes, (own, new) = self.ir, self.plan.lanes, self.plan.layouts[node]
        copy = self._allocate(node, new, self.plan.last_use(node))
        shape = {new: lanes, own: round_up(self.program.extents[own], self.plan.width(own))}
        band = self.scratch.tile(shape, own, ops.dtype(node), self.scratch.now)

        def source(first: Value) -> Buffer:
            rows = band.starting(ir, new, first)
            last = ir.op("arith.minsi", ir.add(first, lanes), self.nests.lengths[new])
            ir.loop(first, last, 1, [], lambda row, _: self._fill(node, rows, Point({new: row})))
            return rows

        self._transpose(source, own, copy, new, Point())
        self.buffers[node] = {new: copy}

    def _allocate(self, node: fx.Node, along: str, until: int) -> Buffer:
        """Leaves room for whole vectors along `along`."""
        shape = {axis: self.program.extents[axis] for axis in ops.axes(node)}
        shape[along] = round_up(shape[along], self.plan.width(along))
        return self.scratch.tile(shape, along, ops.dtype(node), until)

    def _define(self, node: fx.Node, buffer: Buffer) -> None:
        """Notes that `buffer` now holds `node`, and makes the transposed copies that it needs."""
        own, *others = self.plan.layouts[node]
        self.buffers[node] = {own: buffer}
        for axis in others:
            copy = self.buffers[node][axis] = self._allocate(node, axis, self.plan.last_use(node))
            rest = [x for x in ops.axes(node) if x not in (own, axis)]
            turn = functools.partial(self._transpose, lambda _: buffer, own, copy, axis)
            self.nests.each(Point(), rest, None, turn)

    def _transpose(
        self, source: Callable[[Value], Buffer], old: str, copy: Buffer, new: str, point: Point
    ) -> None:
        """One square at a time. Where a square overhangs the tile, its last row stands in."""
        ir, lanes, extents = self.ir, self.plan.lanes, self.program.extents

        def rows(at: dict[str, Value], axis: str) -> list[dict[str, Value]]:
            found = [ir.add(at[axis], row) for row in range(lanes)]
            if extents[axis] % lanes:
                found = [ir.op("arith.minsi", row, extents[axis] - 1) for row in found]
            return [at | {axis: row} for row in found]

        def square(band: Buffer, at: dict[str, Value]) -> None:
            turned = transposed(ir, [self.scratch.load(band, x, lanes) for x in rows(at, new)])
            for vector, place in reversed(list(zip(turned, rows(at, old)))):
                self.scratch.store(vector, copy, place)

        def strip(first: Value, _: object) -> None:
            band, last = source(first), ir.value(self.nests.lengths[old], "i64")
            ir.loop(
                0, last, lanes, [], lambda at, _: square(band, point.at | {new: first, old: at})
            )

        ir.loop(0, ir.value(self.nests.lengths[new], "i64"), lanes, [], strip)

    def _window(self, node: fx.Node, along: str) -> Buffer:
        """Rows of a Toeplitz tile overlap, so a few of them fill its whole window."""
        ir, extents = self.ir, self.program.extents
        (other,) = set(ops.axes(node)) - {along}
        length, until = round_up(extents[along], self.plan.width(along)), self.plan.last_use(node)
        window = self.scratch.window(along, length, other, extents[other], ops.dtype(node), until)
        whole = Nests(ir, self.plan, dict(extents))

        def store(point: Point) -> None:
            self.scratch.store(self._compute(node, point), window, point.at)

        def fill(done: Value, _: object) -> None:
            row = ir.op("arith.maxsi", ir.sub(extents[other] - 1, done), 0)
            whole.each(Point({other: row}, recompute=True), [along], along, store)

        last = ir.constant(extents[other] + extents[along] - 1, "i64")
        ir.loop(0, last, extents[along], [], fill)
        return window

    # Loops

    def _loop(self, node: fx.Node) -> None:
        (first, last, _, body), carried = g.args(node), g.carried(node)
        results = {g.args(x)[1]: x for x in node.users if x.target is ops.result}
        scalars = [n for n, (init, _, _) in enumerate(carried) if not ops.axes(init)]
        homes: dict[fx.Node, Buffer] = {}
        for n, (init, inner, update) in enumerate(carried):
            if n not in scalars:
                until = self.plan.last_use(results[n]) if n in results else self.plan.end(body)
                homes[inner] = self._home(init, inner, until, homes)
                if n in results:
                    self._in_place[results[n]] = homes[inner]
                if self.plan.updates_in_place(inner, update):
                    self._in_place.setdefault(update, homes[inner])

        def step(counter: Value, values: list[Value]) -> Sequence[Value]:
            self.scalars[g.parameters(body)[0]] = counter
            self.scalars.update(zip((carried[n][1] for n in scalars), values))
            for inner, home in homes.items():
                self._define(inner, home)
            self._region(body)
            self.scratch.now = self.plan.end(body)
            self._carry([(update, inner) for _, inner, update in carried if inner in homes], homes)
            return [self.scalars[carried[n][2]] for n in scalars]

        inits = [self.scalars[carried[n][0]] for n in scalars]
        finals = self.ir.loop(self.scalars[first], self.scalars[last], 1, inits, step)
        self.scalars.update((results[n], x) for n, x in zip(scalars, finals) if n in results)

    def _home(
        self, init: fx.Node, inner: fx.Node, until: int, taken: dict[fx.Node, Buffer]
    ) -> Buffer:
        """The buffer of a carried tile. It is that of its start, if nothing else needs that."""
        along = self.plan.layouts[inner][0]
        found = self.buffers.get(init, {}).get(along)
        spare = init.op != "placeholder" and init not in self.plan.windows
        dies = self.plan.last_use(init) == self.scratch.now
        if found and spare and dies and all(found is not other for other in taken.values()):
            found.block.until = until
            return found
        return self._copy(init, self._allocate(inner, along, until), along)

    def _carry(self, moves: list[tuple[fx.Node, fx.Node]], homes: dict[fx.Node, Buffer]) -> None:
        """Moves the updates that were not made in place. They may still read the old values."""
        staged = []
        for update, inner in moves:
            along = self.plan.layouts[inner][0]
            source = self.buffers.get(update, {}).get(along)
            if source is homes[inner]:
                continue
            if source is None or update.op == "placeholder":
                source = self._copy(update, self._allocate(inner, along, self.scratch.now), along)
            staged.append((source, inner, along))
        for source, inner, along in staged:
            move = functools.partial(self._move, source, homes[inner])
            self.nests.each(Point(), ops.axes(inner), along, move)

    def _copy(self, node: fx.Node, buffer: Buffer, along: str) -> Buffer:
        def store(point: Point) -> None:
            self.scratch.store(self.evaluate(node, point), buffer, point.at)

        self.nests.each(Point(), ops.axes(node), along, store)
        return buffer

    def _move(self, source: Buffer, destination: Buffer, point: Point) -> None:
        self.scratch.store(self.scratch.load(source, point.at, point.width), destination, point.at)
