"""Turns an `atomic_add` whose place depends on `i - j` alone into one addition per diagonal.

    atomic_add(table[iota(M) - iota(N)], x)
    ->  atomic_add(table[iota(M-N) - 63], diagonal_sums(x))

A tile of 128 x 64 then makes 191 atomic additions instead of 8192.
"""

from __future__ import annotations

import itertools
from typing import Any

from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import i1, i64, is_integer, union
from lorawave.passes.ranges import Ranges
from lorawave.passes.rewrite import Rewriter


def sum_diagonals(program: g.Program) -> g.Program:
    return Diagonals(program).run()


def follows_difference(ranges: Ranges, node: fx.Node, pair: tuple[str, str]) -> bool:
    """Whether `node` sees the two axes through the difference of their iotas alone."""
    if set(pair).isdisjoint(ops.axes(node)):
        return True
    if is_integer(ops.dtype(node)) and node not in (terms := ranges.form(node).terms):
        iotas = [x for x in terms if x.target is ops.iota and x.args[0] in pair]
        others = (follows_difference(ranges, x, pair) for x in terms if x not in iotas)
        return sum(terms[x] for x in iotas) == 0 and all(others)
    if node.target is ops.read:
        stable = g.name(node.args[0]) not in ranges.program.written
        return stable and all(follows_difference(ranges, i.at, pair) for i in g.args(node)[1])
    operands = node.all_input_nodes
    return g.is_elementwise(node) and all(follows_difference(ranges, x, pair) for x in operands)


class Diagonals(Rewriter):
    def __init__(self, program: g.Program) -> None:
        super().__init__(program)
        self.ranges = Ranges(program)

    def visit(self, node: fx.Node) -> Any:
        if node.target is ops.atomic_add:
            places = [index.at for index in g.args(node)[1]]
            for pair in itertools.combinations(union(*map(ops.axes, places)), 2):
                if all(follows_difference(self.ranges, place, pair) for place in places):
                    return self.by_diagonal(node, *pair)
        return self.clone(node)

    def diagonal_axis(self, rows: str, columns: str) -> str:
        axis, extents = f"{rows}-{columns}", self.program.extents
        self.added[axis] = 1 << (extents[rows] + extents[columns] - 2).bit_length()
        return axis

    def moved(self, old: fx.Node, rows: str, columns: str) -> fx.Node:
        """The same expression in column 0 of the row that starts each diagonal."""
        b = self.b
        if not g.is_tile(old) or {rows, columns}.isdisjoint(ops.axes(old)):
            return self.new[old]
        if old.target is ops.iota:
            diagonal = b.emit(ops.iota, self.diagonal_axis(rows, columns), i64)
            row = b.apply(ops.sub, diagonal, self.program.extents[columns] - 1)
            return row if old.args[0] == rows else b.constant(0, i64)
        if old.target is ops.read:
            indices = self.moved_indices(old, rows, columns)
            return b.emit(ops.read, self.new[g.args(old)[0]], indices)
        if old.target is ops.broadcast:
            return self.moved(g.args(old)[0], rows, columns)
        return b.emit(g.op(old), *g.map_nodes(old.args, lambda x: self.moved(x, rows, columns)))

    def moved_indices(self, access: fx.Node, rows: str, columns: str) -> tuple[ops.Index, ...]:
        return tuple(ops.Index(self.moved(x.at, rows, columns)) for x in g.args(access)[1])

    def by_diagonal(self, node: fx.Node, rows: str, columns: str) -> fx.Node:
        b, axis = self.b, self.diagonal_axis(rows, columns)
        memory, indices, *_ = self.operands(node)
        source, wanted = g.args(node)[2], b.constant(True, i1)
        if (
            source.target is ops.select
            and g.literal(g.args(source)[2]) == 0
            and follows_difference(self.ranges, g.args(source)[0], (rows, columns))
        ):
            condition, source, _ = g.args(source)  # It keeps whole diagonals.
            wanted = self.moved(condition, rows, columns)
        value, mask = self.new[source], self.new[g.args(node)[3]]
        value = value if g.literal(mask) else b.apply(ops.select, mask, value, 0)
        value = b.spread(value, union(*(ops.axes(index.at) for index in indices)))
        sums = b.emit(ops.diagonal_sums, value, rows, columns, axis)
        return b.emit(ops.atomic_add, memory, self.moved_indices(node, rows, columns), sums, wanted)
