"""The order in which a grid's workgroups take tiles.

If a loop's length depends on a workgroup axis, as under a causal mask, the long tiles go first. A
persistent workgroup then takes a long tile and a short one in turn, so that all have equal work:
six tiles pair as 6 + 1, 5 + 2 and 4 + 3, and five as 5 alone, 4 + 1 and 3 + 2. That would leave
some idle for a whole pair at the end, so the last pairs are broken up, sorted by length, and dealt
out forwards and backwards in turn.

Otherwise tiles go in groups of a few columns, which keeps a product's operands in the L2 cache.

If data decide the work, no share can be fixed. The schedule is then *dynamic*: after its first tile
a workgroup claims each next one from a counter, at the start of the scratch memory. There is one
claim for every tile, and the last one wraps the counter to 0, which the next launch needs.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

from lorawave.codegen.gpu.emit.workgroup import Workgroup
from lorawave.codegen.gpu.solve import Solution
from lorawave.codegen.gpu.vendors.nvidia import ptx, uniform
from lorawave.codegen.mlir.ir import Value
from lorawave.dsl import graph as g
from lorawave.dsl import ops

Numbers = dict[str, Value]  # A tile's number along each workgroup axis.

_GROUP = 8
_SORTED_ROUNDS = 3  # A dynamic schedule ends with so many tiles for each workgroup, longest first.


class _Pairs(NamedTuple):
    per_line: Value  # A line is the tiles along the uneven axis.
    rounds: Value  # In which every workgroup takes a pair.
    broken: Value  # The pairs that those rounds leave.


class TileScheduler:
    def __init__(self, group: Workgroup, solution: Solution) -> None:
        self.group, self.ir, program = group, group.ir, solution.program
        self.dynamic, self.claims = solution.dynamic, solution.claims
        self.tiles = {axis: program.tiles[axis] for axis in program.division.workgroup}
        self.uneven, self.grows = program.uneven, program.grows
        multiplies = any(node.target is ops.mma for node in g.walk(program.graph))
        planar = sum(tile > 1 for tile in list(self.tiles.values())[:2]) == 2
        self.grouped = multiplies and planar and not self.uneven
        self.number, self.size = (
            self.ir.resize(group.arguments.workgroup(what), "i32") for what in ("id", "count")
        )
        if cluster := group.cluster:  # Its workgroups take their tiles as if those were one.
            self.number, self.size = cluster.share(self.number), cluster.share(self.size)

    def only_tile(self) -> Numbers:
        """For a grid with one workgroup per tile, which start in order as others end."""
        at_once = self.ir.constant(2 * self.group.target.processors, "i32")
        return self._in_order(self.number, self._counts(), at_once)

    def iterations(self) -> Value:
        """How many times this workgroup of a persistent grid asks for a tile."""
        ir, counts = self.ir, self._counts()
        if not self.uneven:
            return self._ceil(ir.sub(self._product(counts.values()), self.number), self.size)
        pairs = self._pairs(counts)
        return ir.add(ir.mul(pairs.rounds, 2), self._ceil(ir.mul(pairs.broken, 2), self.size))

    def tile(self, iteration: Value) -> tuple[Numbers, Value | None]:
        """The tile for one of the `iterations`, and whether there is one, if that is in doubt."""
        ir, counts = self.ir, self._counts(iteration)
        if not (axis := self.uneven):
            return self._decode(ir.add(ir.mul(iteration, self.size), self.number), counts), None
        pairs, count = self._pairs(counts), counts.pop(axis)
        pair, second, exists = self._pair(iteration, pairs)
        # The lines with broken pairs are interleaved, so that pairs come in order of length.
        lines = self._ceil(pairs.broken, pairs.per_line)
        interleaved = ir.compare("ult", pair, ir.mul(lines, pairs.per_line))
        divisor = ir.select(interleaved, lines, pairs.per_line)
        quotient, remainder = ir.div(pair, divisor), ir.rem(pair, divisor)
        near = ir.select(interleaved, quotient, remainder)
        place = ir.select(second, ir.sub(near, ir.rem(count, 2)), self._mirrored(near, count))
        numbers = self._decode(ir.select(interleaved, remainder, quotient), counts)
        numbers[axis] = place if self.grows else self._mirrored(place, count)
        return numbers, ir.select(ir.compare("slt", place, 0), 0, exists)

    def claimed_tile(self, number: Value) -> tuple[Numbers, Value]:
        """The tile with this place in a dynamic schedule, or else the last, and which it is."""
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

    def claim(self, number: Value, wanted: Value) -> Value:
        """For a whole warp: the place of the tile to take after this one."""
        ir = self.ir
        if not self.claims:
            return ir.add(number, self.size)
        first = ir.compare("eq", ir.op("arith.andi", self.group.thread, 31), 0)
        (earlier,) = ptx(
            ir,
            "@%0 atom.relaxed.gpu.global.inc.u32 %out, [%1], %2;",
            ir.op("arith.andi", first, wanted),
            self.group.arguments.scratch,
            ir.add(self._product(self._counts(number).values()), -1),
            results=[ir.constant(0, "i32")],
        )
        return ir.add(uniform(ir, earlier), self.size)

    def _pair(self, iteration: Value, pairs: _Pairs) -> tuple[Value, Value, Value]:
        """A pair's number, whether to take its short tile, and whether it exists."""
        ir, broken = self.ir, pairs.broken
        late, odd = (
            ir.sub(iteration, ir.mul(pairs.rounds, 2)),
            ir.compare("ne", ir.rem(iteration, 2), 0),
        )
        seat = ir.select(odd, self._mirrored(self.number, self.size), self.number)
        rank, early = ir.add(ir.mul(late, self.size), seat), ir.compare("slt", late, 0)
        short = ir.compare("sge", rank, broken)
        whole = ir.add(broken, ir.add(ir.mul(ir.div(iteration, 2), self.size), self.number))
        part = ir.select(short, self._mirrored(rank, ir.mul(broken, 2)), rank)
        exists = ir.compare("slt", rank, ir.mul(broken, 2))
        return ir.select(early, whole, part), ir.select(early, odd, short), exists

    def _pairs(self, counts: Numbers) -> _Pairs:
        ir, per_line = self.ir, self.ir.div(self.ir.add(counts[self.uneven or ""], 1), 2)
        total = self._product(per_line if a == self.uneven else n for a, n in counts.items())
        rounds = ir.op("arith.maxsi", ir.add(ir.div(total, self.size), -1), 0)
        return _Pairs(per_line, rounds, ir.sub(total, ir.mul(rounds, self.size)))

    def _product(self, counts: Iterable[Value]) -> Value:
        return functools.reduce(self.ir.mul, counts, self.ir.constant(1, "i32"))

    def _ceil(self, total: Value, part: Value) -> Value:
        return self.ir.div(self.ir.add(self.ir.add(total, part), -1), part)

    def _mirrored(self, number: Value, count: Value) -> Value:
        return self.ir.sub(self.ir.add(count, -1), number)

    def _counts(self, iteration: Value | None = None) -> Numbers:
        """With `iteration` they seem to depend on it, so that no registers hold work done ahead."""
        ir, arguments = self.ir, self.group.arguments
        counts = {a: ir.resize(arguments.tile_count(a, n), "i32") for a, n in self.tiles.items()}
        if cluster := self.group.cluster:
            counts[cluster.axis] = cluster.share(counts[cluster.axis])
        if iteration is None:
            return counts
        (zero,) = ptx(ir, "shr.u32 %out, %0, 31;", iteration, results=["i32"])
        return {axis: ir.add(count, zero) for axis, count in counts.items()}

    def _decode(self, number: Value, counts: Numbers) -> Numbers:
        ir, numbers, cluster = self.ir, {}, self.group.cluster
        for n, (axis, count) in enumerate(counts.items()):
            numbers[axis] = number if n + 1 == len(counts) else ir.rem(number, count)
            number = ir.div(number, count)
        if self.grouped:
            across, down = list(counts)[:2]
            flat = ir.add(ir.mul(numbers[down], counts[across]), numbers[across])
            group = cluster.share(_GROUP) if cluster and cluster.axis == across else _GROUP
            left = ir.mul(ir.div(flat, ir.mul(counts[down], group)), group)
            width = ir.op("arith.minui", ir.sub(counts[across], left), group)
            within = ir.sub(flat, ir.mul(left, counts[down]))
            numbers |= {across: ir.add(left, ir.rem(within, width)), down: ir.div(within, width)}
        if cluster:
            numbers[cluster.axis] = ir.add(
                ir.mul(numbers[cluster.axis], cluster.size), cluster.rank
            )
        return numbers
