"""The order in which a grid's workgroups take tiles.

If a loop's length depends on a workgroup axis, as under a causal mask, the long tiles go first; a
persistent workgroup takes the first and the last tile together, so that all have equal work.
Otherwise tiles go in bands of a few columns, which keeps a product's operands in the L2 cache.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lorawave.codegen.gpu.workgroup import Workgroup
from lorawave.codegen.mlir.ir import Value
from lorawave.dsl import graph as g
from lorawave.dsl import ops

Work = Callable[[dict[str, Value], list[Value]], list[Value]]
"""Emits one tile's work, given its number along each axis and the state that it carries on."""

_BAND = 8


def _uneven_axis(program: g.Program, bound: slice) -> str | None:
    loops = [node for node in g.walk(program.graph) if node.target is ops.loop]
    deciding = g.ancestors(*(x for node in loops for x in g.args(node)[bound]))
    axes = {node.args[0] for node in deciding if node.target is ops.workgroup}
    return next((a for a in program.division.workgroup if a in axes and program.tiles[a] > 1), None)


class Grid:
    def __init__(self, group: Workgroup, program: g.Program) -> None:
        self.group, self.ir, arguments = group, group.ir, group.arguments
        axes = program.division.workgroup
        self.counts = {
            a: self.ir.resize(arguments.tile_count(a, program.tiles[a]), "i32") for a in axes
        }
        self.uneven, self.grows = (
            _uneven_axis(program, slice(2)),
            _uneven_axis(program, slice(1, 2)),
        )
        multiplies = any(node.target is ops.mma for node in g.walk(program.graph))
        self.banded = (
            multiplies and not self.uneven and sum(program.tiles[a] > 1 for a in axes[:2]) == 2
        )
        self.number, self.size = (
            self.ir.resize(arguments.workgroup(what), "i32") for what in ("id", "count")
        )

    def once(self, work: Work) -> None:
        """For a grid with one workgroup per tile."""
        numbers = self._decode(self.number, self.counts)
        if self.grows:
            numbers[self.grows] = self._mirrored(numbers, self.grows)
        work(numbers, [])

    def persistently(self, work: Work, state: Sequence[Value]) -> None:
        ir, counts, axis = self.ir, dict(self.counts), self.uneven
        if axis:
            counts[axis] = ir.div(ir.add(counts[axis], 1), 2)
        total = ir.constant(1, "i32")
        for count in counts.values():
            total = ir.mul(total, count)

        def item(number: Value, state: list[Value]) -> list[Value]:
            numbers = self._decode(number, counts)
            if not axis:
                return work(numbers, state)
            low, high = numbers[axis], self._mirrored(numbers, axis)
            halves = ir.select(ir.compare("eq", low, high), 1, ir.constant(2, "i32"))

            def half(second: Value, state: list[Value]) -> list[Value]:
                return work(
                    numbers | {axis: ir.select(ir.compare("eq", second, 0), high, low)}, state
                )

            return self.group.loop(ir.constant(0, "i32"), halves, 1, state, half)

        self.group.loop(self.number, total, self.size, state, item)

    def _mirrored(self, numbers: dict[str, Value], axis: str) -> Value:
        return self.ir.sub(self.ir.add(self.counts[axis], -1), numbers[axis])

    def _decode(self, number: Value, counts: dict[str, Value]) -> dict[str, Value]:
        ir, numbers = self.ir, {}
        for n, (axis, count) in enumerate(counts.items()):
            numbers[axis] = number if n + 1 == len(counts) else ir.rem(number, count)
            number = ir.div(number, count)
        if self.banded:
            across, down = list(counts)[:2]
            flat = ir.add(ir.mul(numbers[down], counts[across]), numbers[across])
            left = ir.mul(ir.div(ir.div(flat, counts[down]), _BAND), _BAND)
            width = ir.op("arith.minui", ir.sub(counts[across], left), _BAND)
            within = ir.sub(flat, ir.mul(left, counts[down]))
            numbers |= {across: ir.add(left, ir.rem(within, width)), down: ir.div(within, width)}
        return numbers
