"""Loops as two cores can run them. AWS requires that both take the same number of steps.

Workgroups become loops. Along the one axis that is divided, the cores take a tile each in every
turn. A core also computes the other's bounds, written f', and takes as many steps as either needs:

    g(workgroup(M))          ->    loop(0, turns): g(2 * turn + core)
    loop(a, b): x = g(x)     ->    loop(0, max(b - a, b' - a')): x = select(step < b - a, g(x), x)
    loop(a, b), by hints     ->    loop(min(a, a'), max(b, b'))

In a step that is not its own, a `guard` keeps a core from the memories that are written.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from lorawave.codegen.nki import primitives as p
from lorawave.codegen.nki.sharing import Sharing, is_repeatable
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.names import named
from lorawave.dsl.types import i64
from lorawave.passes.masks import Masks
from lorawave.passes.rewrite import Rewriter


def mask_edges(program: g.Program, sharing: Sharing) -> g.Program:
    """As for any target. But padding is not read where the other core may be writing."""
    return _Masks(program, sharing).copy()


def loop_over_workgroups(program: g.Program, order: Sequence[str], sharing: Sharing) -> g.Program:
    """`order` has the axes of the loops, the outermost first."""
    return _Workgroups(program, order, sharing).run()


def pad_loops(program: g.Program) -> g.Program:
    """Also keeps only those parts of each `where` that the other core can compute."""
    return _Pad(program).run()


def join_bounds(program: g.Program) -> g.Program:
    """After `skip_tiles`. A step that a hint would skip may run all the same."""
    return _Join(program).run()


class _Masks(Masks):
    def __init__(self, program: g.Program, sharing: Sharing) -> None:
        super().__init__(program)
        self.common = sharing.common

    def visit(self, node: fx.Node) -> Any:
        if node.target is not ops.read or g.name(node.args[0]) not in self.common:
            return super().visit(node)
        mask = self.valid(axis for axis in ops.axes(node) if not self.is_clipped(node, axis))
        return self.b.emit(p.masked_read, *self.operands(node), mask)


class _Workgroups(Rewriter):
    def __init__(self, program: g.Program, order: Sequence[str], sharing: Sharing) -> None:
        super().__init__(program)
        self.order, self.divisible = order, sharing.axes
        self.numbers: dict[str, fx.Node] = {}

    def visit(self, node: fx.Node) -> Any:
        return self.numbers[g.args(node)[0]] if node.target is ops.workgroup else self.clone(node)

    def inline(self, region: fx.Graph, arguments: Sequence[fx.Node]) -> list[fx.Node]:
        if len(self.numbers) == len(self.order):
            return super().inline(region, arguments)
        b, axis = self.b, self.order[len(self.numbers)]
        where, tile = self.program.location, self.program.tiles[axis]
        b.location = named(where, f"{axis.lower()}_tiles")
        count = b.apply(ops.floordiv, b.apply(ops.add, b.emit(ops.size, axis), tile - 1), tile)
        turns = count = b.apply(ops.maximum, count, 1)
        b.location = named(where, axis)
        if axis in self.divisible:
            divided = b.emit(ops.cast, b.emit(p.is_divided, axis), i64)
            core = b.emit(ops.mul, b.emit(ops.cast, b.emit(p.is_second_core), i64), divided)
            ways = b.apply(ops.add, divided, 1)
            turns = b.emit(ops.floordiv, b.emit(ops.add, count, divided), ways)

        def step(number: fx.Node, _: list[fx.Node]) -> list[fx.Node]:
            if axis in self.divisible:  # Past the end, the second core repeats the first one's.
                number = b.emit(ops.add, b.emit(ops.mul, number, ways), core)
                b.emit(p.guard, b.emit(ops.lt, number, count))
                last = b.apply(ops.sub, count, 1)
                b.location = named(where, f"{axis.lower()}_{'index' if tile == 1 else 'tile'}")
                number = b.emit(ops.minimum, number, last)
            self.numbers[axis] = number
            return self.inline(region, arguments)

        return b.loop(b.constant(0, i64), turns, [], step)


class _Cores(Rewriter):
    """`twins` has the other core's value for the counters that differ."""

    def __init__(self, program: g.Program) -> None:
        super().__init__(program)
        self.twins: dict[fx.Node, fx.Node] = {}

    def twin(self, root: fx.Node) -> fx.Node:
        found: dict[fx.Node, fx.Node] = {}
        for x in g.postorder(root, lambda x: x.all_input_nodes):
            if x.target is p.is_second_core:
                found[x] = self.b.apply(ops.xor, self.new[x], True)
            elif all(found[y] is self.new[y] for y in x.all_input_nodes):
                found[x] = self.twins.get(x, self.new[x])
            else:
                found[x] = self.b.emit(g.op(x), *g.map_nodes(x.args, found.get))
        return found[root]

    def other_bounds(self, node: fx.Node) -> tuple[fx.Node, ...] | None:
        """For a loop whose bounds differ between the cores."""
        if node.target is not ops.loop:
            return None
        bounds = tuple(map(self.twin, g.args(node)[:2]))
        return None if bounds == self.operands(node)[:2] else bounds


class _Pad(_Cores):
    def __init__(self, program: g.Program) -> None:
        super().__init__(program)
        self.hinted: set[fx.Graph] = set()

    def visit(self, node: fx.Node) -> Any:
        b = self.b
        if node.target is ops.matters:
            if node.graph not in self.hinted:  # A body's first hint only restates its bounds.
                return self.hinted.add(node.graph)
            parts = (x for x in p.conjuncts(g.args(node)[0]) if is_repeatable(self.program, x))
            return b.emit(ops.matters, p.every(b, [self.new[x] for x in parts]))
        if not (other := self.other_bounds(node)):
            return self.clone(node)
        first, last, inits, body = self.operands(node)
        own = b.emit(ops.sub, last, first)

        def step(counter: fx.Node, carried: list[fx.Node]) -> list[fx.Node]:
            b.emit(p.guard, active := b.emit(ops.lt, counter, own))
            self.twins[g.parameters(body)[0]] = b.emit(ops.add, other[0], counter)
            updates = self.inline(body, [b.emit(ops.add, first, counter), *carried])
            return [b.emit(ops.select, active, new, old) for new, old in zip(updates, carried)]

        steps = b.emit(ops.maximum, own, b.emit(ops.sub, other[1], other[0]))
        return b.loop(b.constant(0, i64), steps, inits, step)


class _Join(_Cores):
    def visit(self, node: fx.Node) -> Any:
        if node.target is ops.matters:
            return None
        if not (other := self.other_bounds(node)):
            return self.clone(node)
        b, (*own, inits, body) = self.b, self.operands(node)
        first, last = (
            x if x is y else b.emit(op, x, y)
            for op, x, y in zip((ops.minimum, ops.maximum), own, other)
        )
        return b.loop(first, last, inits, lambda step, xs: self.inline(body, [step, *xs]))
