"""The order in which a grid's workgroups take tiles.

If a loop's length depends on a workgroup axis, as under a causal mask, the long tiles go first; a
persistent workgroup takes the first and the last tile together, so that all have equal work.
Otherwise tiles go in bands of a few columns, which keeps a product's operands in the L2 cache.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from lorawave.codegen.gpu.nvidia import ptx
from lorawave.codegen.gpu.workgroup import Workgroup
from lorawave.codegen.mlir.ir import Value
from lorawave.dsl import graph as g
from lorawave.dsl import ops

Work = Callable[[dict[str, Value], list[Value]], list[Value]]
"""Emits one tile's work, given its number along each axis and the state that it carries on."""

_BAND = 8


def _uneven_axis(program: g.Program, bound: slice) -> str | None:
    """Beside loops that multiply, the length of the others does not matter."""
    loops = [node for node in g.walk(program.graph) if node.target is ops.loop]
    loops = [x for x in loops if any(y.target is ops.mma for y in g.walk(g.args(x)[-1]))] or loops
    deciding = g.ancestors(*(x for node in loops for x in g.args(node)[bound]))
    axes = {node.args[0] for node in deciding if node.target is ops.workgroup}
    return next((a for a in program.division.workgroup if a in axes and program.tiles[a] > 1), None)


class Grid:
    def __init__(self, group: Workgroup, program: g.Program) -> None:
        self.group, self.ir = group, group.ir
        self.tiles = {axis: program.tiles[axis] for axis in program.division.workgroup}
        self.uneven = _uneven_axis(program, slice(2))
        self.grows = _uneven_axis(program, slice(1, 2))
        multiplies = any(node.target is ops.mma for node in g.walk(program.graph))
        planar = sum(tile > 1 for tile in list(self.tiles.values())[:2]) == 2
        self.banded = multiplies and planar and not self.uneven
        self.number, self.size = (
            self.ir.resize(group.arguments.workgroup(what), "i32") for what in ("id", "count")
        )

    def once(self, work: Work) -> None:
        """For a grid with one workgroup per tile."""
        counts = self._counts()
        numbers = self._decode(self.number, counts)
        if axis := self.grows:
            numbers[axis] = self.ir.sub(self.ir.add(counts[axis], -1), numbers[axis])
        work(numbers, [])

    def persistently(self, work: Work, state: Sequence[Value]) -> None:
        """Each tile's numbers are derived afresh, which keeps no registers busy between tiles."""
        ir, axis = self.ir, self.uneven
        total = functools.reduce(
            ir.mul, self._paired(self._counts()).values(), ir.constant(1, "i32")
        )

        def item(number: Value, state: list[Value]) -> list[Value]:
            if not axis:
                return work(self._decode(number, self._counts(number)), state)

            def pair(step: Value) -> tuple[dict[str, Value], Value]:
                counts = self._counts(step)
                numbers = self._decode(number, self._paired(counts))
                return numbers, ir.sub(ir.add(counts[axis], -1), numbers[axis])

            def half(second: Value, state: list[Value]) -> list[Value]:
                numbers, mirror = pair(ir.add(number, second))
                chosen = ir.select(ir.compare("eq", second, 0), mirror, numbers[axis])
                return work(numbers | {axis: chosen}, state)

            numbers, mirror = pair(number)
            alone = ir.resize(ir.compare("eq", numbers[axis], mirror), "i32", signed=False)
            return self.group.loop(alone, ir.constant(2, "i32"), 1, state, half)

        self.group.loop(self.number, total, self.size, state, item)

    def _counts(self, step: Value | None = None) -> dict[str, Value]:
        """With `step` they seem to depend on it, so that no division is prepared ahead."""
        ir, arguments = self.ir, self.group.arguments
        counts = {a: ir.resize(arguments.tile_count(a, n), "i32") for a, n in self.tiles.items()}
        if step is None:
            return counts
        (zero,) = ptx(ir, "shr.u32 %out, %0, 31;", step, results=["i32"])
        return {axis: ir.add(count, zero) for axis, count in counts.items()}

    def _paired(self, counts: dict[str, Value]) -> dict[str, Value]:
        ir = self.ir
        return {a: ir.div(ir.add(n, 1), 2) if a == self.uneven else n for a, n in counts.items()}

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
