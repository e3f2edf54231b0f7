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
from lorawave.dsl.types import Axes, i1, i64, is_integer, union
from lorawave.passes.ranges import Ranges
from lorawave.passes.rewrite import Rewriter


def sum_diagonals(program: g.Program) -> g.Program:
    adds = any(node.target is ops.atomic_add for node in g.walk(program.graph))
    return Diagonals(program).run() if adds else program


def follows_difference(ranges: Ranges, node: fx.Node, pair: Axes) -> bool:
    """Whether `node` sees the two axes through the difference of their iotas alone."""
    seen, queue = set[fx.Node](), [node]
    while queue:
        if (x := queue.pop()) in seen or set(pair).isdisjoint(ops.axes(x)):
            continue
        seen.add(x)
        if is_integer(ops.dtype(x)) and x not in (terms := ranges.form(x).terms):
            iotas = [y for y in terms if y.target is ops.iota and y.args[0] in pair]
            if sum(terms[y] for y in iotas):
                return False
            queue += [y for y in terms if y not in iotas]
        elif x.target is ops.read and g.name(x.args[0]) not in ranges.program.written:
            queue += [index.at for index in g.args(x)[1]]
        elif g.is_elementwise(x):
            queue += x.all_input_nodes
        else:
            return False
    return True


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
        b, moved = self.b, dict[fx.Node, fx.Node]()

        def moves(x: fx.Node) -> bool:
            return g.is_tile(x) and not {rows, columns}.isdisjoint(ops.axes(x))

        for x in g.postorder(old, lambda x: x.all_input_nodes if moves(x) else ()):
            operands = g.map_nodes(x.args, moved.get)
            if not moves(x):
                moved[x] = self.new[x]
            elif x.target is ops.iota:
                diagonal = b.emit(ops.iota, self.diagonal_axis(rows, columns), i64)
                row = b.apply(ops.sub, diagonal, self.program.extents[columns] - 1)
                moved[x] = row if operands[0] == rows else b.constant(0, i64)
            elif x.target is ops.read:
                checked = tuple(ops.Index(index.at) for index in operands[1])
                moved[x] = b.emit(ops.read, operands[0], checked)
            else:
                moved[x] = operands[0] if x.target is ops.broadcast else b.emit(g.op(x), *operands)
        return moved[old]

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
