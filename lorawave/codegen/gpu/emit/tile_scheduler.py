"""The order in which a grid's workgroups take tiles.

If a loop's length depends on a workgroup axis, as under a causal mask, each line of tiles along it
starts with its longest. Otherwise tiles go in groups of a few columns, which keeps a product's
operands in the L2 cache.

A persistent workgroup *claims* each tile from a counter, so one that has long tiles takes fewer,
and one that must wait for another stream's kernel takes none. Every workgroup's last claim fails,
and the last of all wraps the counter to 0, which the next launch needs. In a launch without a
counter, workgroups take tiles in turn: if these are uneven, forwards and backwards.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from lorawave.codegen.abi import NO_COUNTER
from lorawave.codegen.gpu import ops as gpu
from lorawave.codegen.gpu.emit.workgroup import Workgroup
from lorawave.codegen.gpu.solve import Solution
from lorawave.codegen.gpu.vendors.nvidia import ptx
from lorawave.codegen.mlir.ir import Value
from lorawave.dsl import graph as g
from lorawave.dsl import ops

Numbers = dict[str, Value]  # A tile's number along each workgroup axis.

_GROUP = 8
_SMALL = 128 * 192  # Results in a tile.
_SORTED_ROUNDS = 3  # The last lines are sorted by length together: so many tiles for a workgroup.


class TileScheduler:
    def __init__(self, group: Workgroup, solution: Solution) -> None:
        self.group, self.ir, program = group, group.ir, solution.program
        self.claims = solution.claims
        self.tiles = {axis: program.tiles[axis] for axis in program.division.workgroup}
        self.uneven, self.grows = program.uneven, program.grows
        multiplies = any(node.target is ops.mma for node in g.walk(program.graph))
        planar = sum(tile > 1 for tile in list(self.tiles.values())[:2]) == 2
        self.grouped = multiplies and planar and not self.uneven
        self.runs_on = any(x.target is gpu.wait_behind for x in g.walk(program.graph))
        self.number, self.size = (
            self.ir.resize(group.arguments.workgroup(what), "i32") for what in ("id", "count")
        )
        if cluster := group.cluster:  # Its workgroups take their tiles as if those were one.
            self.number, self.size = cluster.share(self.number), cluster.share(self.size)

    def only_tile(self) -> Numbers:
        """For a grid with one workgroup per tile, which start in order as others end."""
        at_once = self.ir.constant(2 * self.group.target.processors, "i32")
        return self._in_order(self.number, self._counts(), at_once)

    def tile(self, number: Value) -> tuple[Numbers, Value]:
        """The tile with this place in a persistent grid's order, or else the last, and which."""
        ir, counts = self.ir, self._counts(number)
        total = self._product(counts.values())
        exists = ir.compare("ult", number, total)
        number = ir.select(exists, number, ir.add(total, -1))
        return self._in_order(number, counts, self.size), exists

    def _in_order(self, number: Value, counts: Numbers, at_once: Value) -> Numbers:
        if not (axis := self.uneven):
            return self._decode(number, counts)
        ir, count = self.ir, counts.pop(axis)
        lines = self._product(counts.values())
        sorted_ = ir.op("arith.minui", self._ceil(ir.mul(at_once, _SORTED_ROUNDS), count), lines)
        rank = ir.sub(number, ir.mul(ir.sub(lines, sorted_), count))
        late = ir.compare("sge", rank, 0)
        number, divisor = ir.select(late, rank, number), ir.select(late, sorted_, count)
        quotient, remainder = ir.div(number, divisor), ir.rem(number, divisor)
        line = ir.select(late, ir.add(ir.sub(lines, sorted_), remainder), quotient)
        numbers, place = self._decode(line, counts), ir.select(late, quotient, remainder)
        return numbers | {axis: self._mirrored(place, count) if self.grows else place}

    def claim(self, iteration: Value, wanted: Value) -> Value:
        """The place of the workgroup's tile for this iteration, in the first lane of a warp."""
        ir, scratch, seat = self.ir, self.group.arguments.scratch, self.number
        if self.uneven:
            odd = ir.compare("ne", ir.rem(iteration, 2), 0)
            seat = ir.select(odd, self._mirrored(seat, self.size), seat)
        in_turn = ir.add(ir.mul(iteration, self.size), seat)
        if not self.claims:
            return in_turn
        leads = ir.compare("eq", ir.op("arith.andi", self.group.thread, 31), self._zero(in_turn))
        counts = ir.compare("eq", ir.op("arith.andi", scratch, NO_COUNTER), 0)
        claims = ir.add(self._product(self._counts(in_turn).values()), self.size)
        text = "@%0 atom.relaxed.gpu.global.inc.u32 %out, [%1], %2;"
        asks = ir.op("arith.andi", ir.op("arith.andi", leads, counts), wanted)
        return ptx(ir, text, asks, scratch, ir.add(claims, -1), results=[in_turn])[0]

    def _product(self, counts: Iterable[Value]) -> Value:
        return functools.reduce(self.ir.mul, counts, self.ir.constant(1, "i32"))

    def _ceil(self, total: Value, part: Value) -> Value:
        return self.ir.div(self.ir.add(self.ir.add(total, part), -1), part)

    def _mirrored(self, number: Value, count: Value) -> Value:
        return self.ir.sub(self.ir.add(count, -1), number)

    def _counts(self, number: Value | None = None) -> Numbers:
        """With a `number` they seem to depend on it, so that no registers hold work done ahead."""
        ir, arguments = self.ir, self.group.arguments
        counts = {a: ir.resize(arguments.tile_count(a, n), "i32") for a, n in self.tiles.items()}
        if cluster := self.group.cluster:
            counts[cluster.axis] = cluster.share(counts[cluster.axis])
        if number is None:
            return counts
        zero = self._zero(number)
        return {axis: ir.add(count, zero) for axis, count in counts.items()}

    def _zero(self, number: Value) -> Value:
        return ptx(self.ir, "shr.u32 %out, %0, 31;", number, results=["i32"])[0]

    def _fastest_first(self, first: str, second: str) -> list[str]:
        """On Hopper, small tiles wait for their loads, and those are up to a third quicker if
        neighbouring workgroups have the larger operand in common. A pair has already."""
        if cluster := self.group.cluster:
            return sorted((first, second), key=cluster.axis.__eq__)
        small = self.runs_on and self.tiles[first] * self.tiles[second] <= _SMALL
        return sorted((first, second), key=self.tiles.__getitem__) if small else [first, second]

    def _decode(self, number: Value, counts: Numbers) -> Numbers:
        ir, numbers, cluster = self.ir, {}, self.group.cluster
        for n, (axis, count) in enumerate(counts.items()):
            numbers[axis] = number if n + 1 == len(counts) else ir.rem(number, count)
            number = ir.div(number, count)
        if self.grouped:
            first, second = list(counts)[:2]
            flat = ir.add(ir.mul(numbers[second], counts[first]), numbers[first])
            across, down = self._fastest_first(first, second)
            left = ir.mul(ir.div(flat, ir.mul(counts[down], _GROUP)), _GROUP)
            width = ir.op("arith.minui", ir.sub(counts[across], left), _GROUP)
            within = ir.sub(flat, ir.mul(left, counts[down]))
            numbers |= {across: ir.add(left, ir.rem(within, width)), down: ir.div(within, width)}
        if cluster:
            numbers[cluster.axis] = ir.add(
                ir.mul(numbers[cluster.axis], cluster.size), cluster.rank
            )
        return numbers
