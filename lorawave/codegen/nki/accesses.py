"""Brings every access to one of the two forms that a DMA has.

In a listed access Python knows each index, and each follows at most one axis of the tile. It is a
strided copy, or a few. Any other access computes a flat index on chip, and is an indirect copy.

    read(x[i, j])            ->   read(x[j, i]), if x is stored transposed
    read(table[i - j])       ->   a window with one entry per diagonal, and `take` from it on chip
    atomic_add(x[i], v)      ->   write(x[i], read(x[i]) + v), since workgroups run in turn
    atomic_add(x[ids], v)    ->   for each block r: atomic_add(x[r], sum(select(ids == r, v, 0)))
    read(x[a, b])            ->   read(x[flat(a * columns + b)]), if the access is not listed
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from lorawave.codegen.nki import primitives as p
from lorawave.codegen.nki.host import Host, steps
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import Axes, MemoryType, i1, i32, i64, union
from lorawave.passes.diagonals import Diagonals, follows_difference
from lorawave.passes.rewrite import Rewriter

Indices = tuple[ops.Index, ...]
_SEARCHED = 1 << 15  # Elements that one step of a search for colliding places compares.


def reorder_memories(program: g.Program, orders: Mapping[str, Sequence[int]]) -> g.Program:
    """Gives each memory its dimensions in the order in which they are stored."""
    return _Reorder(program, orders).run()


def read_windows(program: g.Program) -> g.Program:
    return _Windows(program).run()


def add_in_turn(program: g.Program) -> g.Program:
    return _Stores(program).run()


def flatten_indices(program: g.Program) -> g.Program:
    return _Flatten(program).run()


def _spanned(indices: Indices, *others: fx.Node) -> Axes:
    return union(*(ops.axes(x) for x in (*(index.at for index in indices), *others)))


class _Reorder(Rewriter):
    def __init__(self, program: g.Program, orders: Mapping[str, Sequence[int]]) -> None:
        super().__init__(program)
        self.orders = orders

    def inline(self, region: fx.Graph, arguments: Sequence[fx.Node]) -> list[fx.Node]:
        for node in filter(g.is_memory, arguments):
            axes = tuple(ops.axes(node)[dim] for dim in self.orders[g.name(node)])
            node.meta["type"] = MemoryType(axes, ops.dtype(node))
        return super().inline(region, arguments)

    def visit(self, node: fx.Node) -> Any:
        if node.target not in (ops.read, *ops.STORES):
            return self.clone(node)
        memory, indices, *rest = self.operands(node)
        indices = tuple(indices[dim] for dim in self.orders[g.name(memory)])
        return self.b.emit(g.op(node), memory, indices, *rest)


class _Windows(Diagonals):
    """Also spells `diagonal_sums` out, as a shift of each row and a sum over the rows."""

    def visit(self, node: fx.Node) -> Any:
        b, extents = self.b, self.program.extents
        if node.target is ops.diagonal_sums:
            value, rows, columns, axis = self.operands(node)
            column = self.iota(rows) - self.iota(axis) + (extents[columns] - 1)
            inside = column.apply(ops.maximum, column, 0)
            inside = inside.apply(ops.minimum, inside, extents[columns] - 1)
            shifted = b.emit(p.take, value, columns, inside.to(i32).node)
            kept = p.every(b, [(column >= 0).node, (column < extents[columns]).node])
            return b.emit(ops.reduce, b.apply(ops.select, kept, shifted, 0), ops.add, (rows,))
        if node.target is ops.read and (pair := self.toeplitz(g.args(node)[1])):
            (rows, columns), axis = pair, self.diagonal_axis(*pair)
            indices = tuple(
                ops.Index(self.moved(index.at, *pair) if columns in ops.axes(index.at) else new.at)
                for index, new in zip(g.args(node)[1], self.operands(node)[1])
            )
            window = b.spread(b.emit(ops.read, self.new[g.args(node)[0]], indices), [axis])
            diagonal = self.iota(rows) - self.iota(columns) + (extents[columns] - 1)
            return b.emit(p.take, window, axis, diagonal.to(i32).node)
        return self.clone(node)

    def iota(self, axis: str) -> p.Term:
        return p.Term(self.b, self.b.emit(ops.iota, axis, i64))

    def toeplitz(self, indices: Indices) -> tuple[str, str] | None:
        """Two axes that meet only through their difference. The index rises along the first."""
        places = [index.at for index in indices]
        for first, second in itertools.combinations(_spanned(indices), 2):
            both = [x for x in places if {first, second} <= set(ops.axes(x))]
            alone = {axis for x in places if x not in both for axis in ops.axes(x)}
            if both and all(follows_difference(self.ranges, x, (first, second)) for x in both):
                if first in alone and second in alone:
                    continue
                falls = dict(steps(self.ranges.form(self.unclamped(both[0])))).get(first, 0) < 0
                swap = second in alone or (falls and first not in alone)
                return (second, first) if swap else (first, second)
        return None

    def unclamped(self, node: fx.Node) -> fx.Node:
        while node.target in (ops.minimum, ops.maximum):
            node = max(g.args(node), key=lambda x: len(ops.axes(x)))
        return node


class _Stores(Rewriter):
    """Leaves no `atomic_add`, and no mask on a listed store but a scalar that Python knows."""

    def __init__(self, program: g.Program) -> None:
        super().__init__(program)
        self.host = Host(program)

    def visit(self, node: fx.Node) -> Any:
        if node.target not in ops.STORES:
            return self.clone(node)
        b, (_, old, _, old_mask) = self.b, g.args(node)
        memory, indices, value, mask = self.operands(node)
        distinct = [self.is_distinct(index.at) for index in old]
        covered = _spanned(tuple(itertools.compress(old, distinct)))
        collides = covered != _spanned(indices, value, mask)
        if node.target is ops.atomic_add:
            value = value if g.literal(mask) else b.apply(ops.select, mask, value, 0)
            known = [self.new[x] for x in p.conjuncts(old_mask) if self.is_known(x)]
            value = b.spread(value, _spanned(indices))
            searched = [dim for dim, plain in enumerate(distinct) if collides and not plain]
            return self.add(memory, indices, value, p.every(b, known), searched)
        places, known, others = [index.at for index in indices], [], []
        for part in p.conjuncts(old_mask):
            along = [n for n, x in enumerate(places) if ops.axes(x) == ops.axes(part)]
            if self.is_known(part):
                known.append(self.new[part])
            elif along and self.host.is_listed(part):
                places[along[0]] = b.apply(ops.select, self.new[part], places[along[0]], -1)
            else:
                others.append(self.new[part])
        indices = tuple(map(ops.Index, places))
        if others and not collides:
            before = b.emit(ops.read, memory, indices)
            value, others = b.emit(ops.select, p.every(b, others), value, before), []
        return b.emit(ops.write, memory, indices, value, p.every(b, known + others))

    def is_known(self, condition: fx.Node) -> bool:
        return condition in self.host and not ops.axes(condition)

    def is_distinct(self, index: fx.Node) -> bool:
        """Whether the index is a scalar, or differs at all positions of its one axis."""
        if len(ops.axes(index)) != 1:
            return not ops.axes(index)
        form = self.host.ranges.form(index)
        return bool(steps(form)) and all(
            x.target is ops.iota or not ops.axes(x) for x in form.terms
        )

    def add(
        self, memory: fx.Node, indices: Indices, value: fx.Node, mask: fx.Node, searched: list[int]
    ) -> Any:
        """Along each dimension in `searched`, finds the elements that fall on every place."""
        b = self.b
        if not searched:
            if extra := union(set(ops.axes(value)) - set(_spanned(indices))):
                value = b.emit(ops.reduce, value, ops.add, extra)
            total = b.emit(ops.add, b.emit(ops.read, memory, indices), value)
            return b.emit(ops.write, memory, indices, total, mask)
        dim, *rest = searched
        extents = self.program.extents | self.added
        elements = math.prod(extents[axis] for axis in ops.axes(value))
        block = min(128, 1 << max(0, (_SEARCHED // elements).bit_length() - 1))
        axis = f"{ops.axes(memory)[dim]}/{block}"

        def step(counter: fx.Node, _: list[fx.Node]) -> list[fx.Node]:
            place = counter
            if block > 1:
                self.added[axis] = block
                start = b.apply(ops.mul, counter, block)
                place = b.emit(ops.add, start, b.emit(ops.iota, axis, i64))
            hits = b.apply(ops.select, b.emit(ops.eq, indices[dim].at, place), value, 0)
            self.add(
                memory, (*indices[:dim], ops.Index(place), *indices[dim + 1 :]), hits, mask, rest
            )
            return []

        size = self.size(ops.axes(memory)[dim])
        count = b.apply(ops.floordiv, b.apply(ops.add, size, block - 1), block)
        return b.loop(b.constant(0, i64), count, [], step)


class _Flatten(Rewriter):
    """Out of range, or masked, a flat index is the number of rows. The DMA then skips it."""

    def __init__(self, program: g.Program) -> None:
        super().__init__(program)
        self.host = Host(program)

    def visit(self, node: fx.Node) -> Any:
        if node.target not in (ops.read, ops.write):
            return self.clone(node)
        b, (_, old, *old_rest) = self.b, g.args(node)
        memory, indices, *rest = self.operands(node)
        listed = all(self.host.is_listed(index.at) for index in old)
        masked = bool(rest) and (old_rest[1] not in self.host or bool(ops.axes(old_rest[1])))
        if listed and not masked and _spanned(old, *old_rest) == _spanned(old):
            return self.clone(node)
        others = _spanned(old[:-1], *old_rest[1:])
        whole_rows = bool(old) and self.is_whole(old[-1].at, ops.axes(memory)[-1], others)
        outer = indices[:-1] if whole_rows else indices
        flat, rows = (p.Term(b, b.constant(n, i32)) for n in (0, 1))
        valid = [] if not rest or g.literal(rest[1]) else [rest[1]]
        for number, (axis, index) in enumerate(zip(ops.axes(memory), outer)):
            at, size = p.Term(b, index.at), p.Term(b, self.size(axis))
            if index.checked:
                valid += [(at >= 0).node, (at < size.to(at.dtype)).node]
            flat = flat * size.to(i32) + at.to(i32) if number else at.to(i32)
            rows = rows * size.to(i32) if number else size.to(i32)
        flat = p.Term(b, p.every(b, valid)).select(flat, rows) if valid else flat
        spanned = set(_spanned(indices, *rest)) - set(_spanned(indices[len(outer) :]))
        first = ops.Index(b.emit(p.flat, b.spread(flat.node, union(spanned))))
        rest = [rest[0], b.constant(True, i1)] if rest else []
        return b.emit(g.op(node), memory, (first, *indices[len(outer) :]), *rest)

    def is_whole(self, index: fx.Node, axis: str, others: Axes) -> bool:
        """Whether the index runs through all of a held axis, on which nothing else depends."""
        held = axis in self.program.sizes and self.program.sizes[axis] > 0 and axis not in others
        return held and index.target is ops.iota and index.args[0] == axis
