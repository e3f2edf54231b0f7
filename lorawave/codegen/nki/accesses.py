"""Rewrites the accesses that no DMA does, or does well.

read(x[i, j])               ->   read(x[j, i]), if x is stored transposed
read(table[i - j])          ->   a window with one entry per diagonal, and `take` from it
atomic_add(x[i], v)         ->   write(x[i], read(x[i]) + v), since no other core adds there
atomic_add(x[ids], v)       ->   for each block r: atomic_add(x[r], sum(select(ids == r, v, 0)))
(128 * step + iota) // 2    ->   64 * step + iota // 2, of which Python can list the last term
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from lorawave.codegen.nki import primitives as p
from lorawave.codegen.nki.host import Host, steps
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import Axes, MemoryType, i32, i64, union
from lorawave.passes.diagonals import Diagonals, follows_difference
from lorawave.passes.ranges import Linear, Ranges
from lorawave.passes.rewrite import Rewriter

Indices = tuple[ops.Index, ...]
_SEARCHED = 1 << 15  # Elements that one step of a search for colliding places compares.


def reorder_memories(program: g.Program, orders: Mapping[str, Sequence[int]]) -> g.Program:
    """Gives each memory its dimensions in the order in which they are stored."""
    return _Reorder(program, orders).run()


def read_windows(program: g.Program) -> g.Program:
    return _Windows(program).run()


def add_in_turn(program: g.Program) -> g.Program:
    return _Additions(program).run()


def split_quotients(program: g.Program) -> g.Program:
    return _Quotients(program).run()


def is_distinct(ranges: Ranges, index: fx.Node) -> bool:
    """Whether the index is a scalar, or differs at all positions of its one axis."""
    if len(ops.axes(index)) != 1:
        return not ops.axes(index)
    form = ranges.form(index)
    return bool(steps(form)) and all(x.target is ops.iota or not ops.axes(x) for x in form.terms)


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
        if node.target not in (ops.read, p.masked_read, *ops.STORES):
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


class _Additions(Rewriter):
    def __init__(self, program: g.Program) -> None:
        super().__init__(program)
        self.ranges = Ranges(program)

    def concerns(self, node: fx.Node) -> bool:
        return node.target is ops.atomic_add

    def visit(self, node: fx.Node) -> Any:
        if node.target is not ops.atomic_add:
            return self.clone(node)
        b, (_, old, _, old_mask) = self.b, g.args(node)
        memory, indices, value, mask = self.operands(node)
        distinct = [is_distinct(self.ranges, index.at) for index in old]
        covered = _spanned(tuple(itertools.compress(old, distinct)))
        collides = covered != _spanned(indices, value, mask)
        value = value if g.literal(mask) else b.apply(ops.select, mask, value, 0)
        scalars = [self.new[x] for x in p.conjuncts(old_mask) if not ops.axes(x)]
        value = b.spread(value, _spanned(indices))
        searched = [dim for dim, plain in enumerate(distinct) if collides and not plain]
        return self.add(memory, indices, value, p.every(b, scalars), searched)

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


class _Quotients(Rewriter):
    def __init__(self, program: g.Program) -> None:
        super().__init__(program)
        self.host = Host(program)

    def concerns(self, node: fx.Node) -> bool:
        return bool(p.divisor(node)) and len(ops.axes(node)) == 1 and node not in self.host

    def visit(self, node: fx.Node) -> Any:
        if not self.concerns(node):
            return self.clone(node)
        ranges, divisor, dtype = self.host.ranges, p.divisor(node), ops.dtype(node)
        form = ranges.form(g.args(node)[0])
        moving = Linear({x: n for x, n in form.terms.items() if x not in self.host})
        fits = max(map(abs, ranges.bounds(form - moving))) < torch.iinfo(dtype).max
        if not fits or not moving.is_multiple(divisor) or any(map(ops.axes, moving.terms)):
            return self.clone(node)
        fixed = p.total(self.b, form - moving, self.new, dtype)
        found = fixed.emit(g.op(node), self.new[g.args(node)[1]])
        if node.target in (ops.floordiv, ops.shr):
            whole = Linear({x: n // divisor for x, n in moving.terms.items()})
            found += p.total(self.b, whole, self.new, dtype)
        return self.b.spread(found.node, ops.axes(node))
