"""Makes tiling explicit: loops count tiles, and a position is its tile's origin plus an `iota`.

    iterate(K, 0, K): self_index(K)     ->     loop(0, ceil(K / 64)) with step: step * 64 + iota(K)

An axis whose tiles have one element disappears from all types, so back ends never see it. Nor do
they see an op that is made of others, such as `sin`, or a loop over an axis that fits one tile.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import Axes, f32, i64
from lorawave.passes.rewrite import Rewriter


def lower_tiles(program: g.Program) -> g.Program:
    return _Tiles(program).run()


class _Tiles(Rewriter):
    def __init__(self, program: g.Program) -> None:
        super().__init__(program)
        self.counters: dict[str, fx.Node] = {}

    def visit(self, node: fx.Node) -> Any:
        b, program, operands = self.b, self.program, self.operands(node)
        match node.target:
            case ops.size:
                return self.size(*operands)
            case ops.tile_size:
                return b.constant(program.tiles[operands[0]], i64)
            case ops.tile_index:
                return self.number(*operands)
            case ops.self_index:
                return self.position(*operands)
            case ops.broadcast:
                return b.spread(operands[0], self.remaining(operands[1]))
            case ops.reduce:
                value, combine, over = operands
                over = self.remaining(over)
                return b.emit(ops.reduce, value, combine, over) if over else value
            case ops.cumsum if not self.remaining(operands[1:2]):
                return operands[0]
            case ops.mma if not ops.contracted(*operands):
                left, right = (
                    x if ops.dtype(x) == f32 else b.emit(ops.cast, x, f32) for x in operands[:2]
                )
                return b.emit(ops.add, b.emit(ops.mul, left, right), operands[2])
            case ops.iterate:
                return self.iterate(*operands)
            case ops.conditional:
                steps = b.emit(ops.cast, operands[0], i64)
                return b.loop(
                    b.constant(0, i64), steps, [], lambda *_: self.inline(operands[1], [])
                )
        return b.expanded(node.target, *operands) if g.is_elementwise(node) else self.clone(node)

    def remaining(self, axes: Iterable[str]) -> Axes:
        return tuple(axis for axis in axes if self.program.extents[axis] > 1)

    def position(self, axis: str) -> fx.Node:
        b = self.b
        within = b.emit(ops.iota, axis, i64) if self.remaining([axis]) else b.constant(0, i64)
        if axis in self.program.held:
            return within
        origin = b.apply(ops.mul, self.number(axis), self.program.tiles[axis])
        return b.emit(ops.add, origin, within)

    def number(self, axis: str) -> fx.Node:
        return self.counters.get(axis) or self.b.emit(ops.workgroup, axis)

    def iterate(
        self, axis: str, start: fx.Node, stop: fx.Node, inits: list[fx.Node], body: fx.Graph
    ) -> list[fx.Node]:
        """Tiles lie at multiples of the tile size whatever the start is, so they stay aligned."""
        b, tile, size = self.b, self.program.tiles[axis], self.size(axis)

        def step(counter: fx.Node, carried: list[fx.Node]) -> list[fx.Node]:
            self.counters[axis] = counter
            return self.inline(body, carried)

        hinted = any(x.target in (ops.matters, ops.shortcut) for x in body.nodes)
        whole = g.literal(start) == 0 and stop is size and not hinted
        if whole and self.program.is_one_tile(axis):
            return step(b.constant(0, i64), inits)
        start, stop = (b.emit(ops.minimum, b.apply(ops.maximum, x, 0), size) for x in (start, stop))
        last = b.apply(ops.floordiv, b.apply(ops.add, stop, tile - 1), tile)
        last = b.apply(ops.select, b.emit(ops.lt, start, stop), last, 0)
        return b.loop(b.apply(ops.floordiv, start, tile), last, inits, step)
