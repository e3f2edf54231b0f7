"""Clean-up: folds constants and what range analysis decides, and moves broadcasts outwards.

    select(iota(D) < 64, x + broadcast(0, [D]), y)    ->    broadcast(x, [D])    in a tile of 64
    (64 * step + iota(K)) // 128                      ->    step // 2            in a tile of 64

Every node keeps its type, but its work is done on as few axes as it needs.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import f32, i1, is_integer, union
from lorawave.passes.ranges import Linear, Ranges
from lorawave.passes.rewrite import Rewriter


def simplify(program: g.Program) -> g.Program:
    return Simplifier(program).run()


class Simplifier(Rewriter):
    """`self.ranges` describes the old graph; a subclass may swap in one that knows more."""

    def __init__(self, program: g.Program) -> None:
        super().__init__(program)
        self.ranges = Ranges(program)
        self.size_nodes = {n.args[0]: n for n in g.walk(program.graph) if n.target is ops.size}

    def visit(self, node: fx.Node) -> Any:
        if node.target is ops.loop:
            first, last, inits, _ = g.args(node)
            if self.ranges.holds(self.ranges.form(first) - self.ranges.form(last)):
                return [self.new[init] for init in inits]
        elif node.target in ops.STORES:
            return self.store(node)
        elif node.target is ops.read:
            found = self.b.emit(ops.read, self.new[g.args(node)[0]], self.indices(node))
            return self.b.spread(found, ops.axes(node))
        elif node.target is ops.reduce and g.literal(self.new[g.args(node)[0]]) == 0:
            return self.b.spread(self.b.constant(0, ops.dtype(node)), ops.axes(node))
        elif node.target is ops.broadcast:
            return self.b.spread(g.bare(self.new[g.args(node)[0]]), ops.axes(node))
        elif g.is_elementwise(node):
            return self.b.spread(self.elementwise(node), ops.axes(node))
        return self.clone(node)

    def elementwise(self, node: fx.Node) -> fx.Node:
        b, dtype = self.b, ops.dtype(node)
        operands = g.map_nodes(self.operands(node), g.bare)
        if is_integer(dtype) and len(set(interval := self.ranges.interval(node))) == 1:
            return b.constant(interval[0], dtype)
        if (answer := self.ranges.answer(node)) is not None:
            if dtype == i1:
                return b.constant(answer, i1)
            if node.target is ops.abs_:
                return operands[0] if answer else b.emit(ops.neg, *operands)
            return operands[0 if answer else 1]
        if node.target is ops.bitcast and (
            dtype.is_floating_point or g.literal(operands[0]) is None
        ):
            return b.emit(ops.bitcast, *operands)  # A constant would lose the bits of a NaN.
        if all(x.target is ops.constant for x in operands if isinstance(x, fx.Node)):
            values = g.map_nodes(operands, lambda x: torch.tensor(x.args[0], dtype=ops.dtype(x)))
            return b.constant(g.op(node)(None, *values).item(), dtype)
        if node.target in (ops.floordiv, ops.mod) and (found := self.within_block(node)):
            return found
        if node.target is ops.cast:
            return self.cast(*operands)
        return self.identity(g.op(node), *operands) or b.emit(g.op(node), *operands)

    def within_block(self, node: fx.Node) -> fx.Node | None:
        """`k // n` is a scalar and `k % n` a run of positions, if the tile is within one block.

        If only its inner axes are, as in `(64 * g + j) // 64`, the quotient does without those.
        """
        b, (position, divisor), dtype = self.b, g.args(node), ops.dtype(node)
        if not is_integer(dtype) or (block := g.literal(self.new[divisor]) or 0) <= 1:
            return None
        form = self.ranges.form(position)
        steps = sorted(form.within_tile().terms.items(), key=lambda term: -abs(term[1]))
        if not steps or any(map(ops.axes, (form - form.within_tile()).terms)):
            return None
        for outer in range(len(steps) + 1):
            within = Linear(dict(steps[outer:]))
            unit = math.gcd(block, *(form - within).terms.values())
            origin = form - (within := within + form.constant % unit)
            low, high = self.ranges.bounds(within)
            if unit > 1 and 0 <= low <= high < unit:
                break
        else:
            return None

        def value(form: Linear, unit: int) -> fx.Node:
            total = b.constant(form.constant // unit, dtype)
            for atom, factor in form.terms.items():
                term = self.new[atom]
                term = term if ops.dtype(term) == dtype else b.emit(ops.cast, term, dtype)
                total = self.simple(ops.add, total, self.simple(ops.mul, term, factor // unit))
            return total

        if node.target is ops.mod and unit == block:
            return value(within, 1)
        found = self.simple(g.op(node), value(origin, unit), block // unit)
        if node.target is ops.floordiv:
            return found
        return self.simple(ops.add, self.simple(ops.mul, found, unit), value(within, 1))

    def simple(self, op: ops.Op, a: fx.Node, b: g.Operand) -> fx.Node:
        b = b if isinstance(b, fx.Node) else self.b.constant(b, ops.dtype(a))
        return self.identity(op, a, b) or self.b.emit(op, a, b)

    def cast(self, value: fx.Node, to: torch.dtype) -> fx.Node:
        if value.target is ops.cast and ops.dtype(source := g.args(value)[0]) == to:
            middle = ops.dtype(value)
            if middle.itemsize > to.itemsize and (middle == f32) == to.is_floating_point:
                return source
        return self.b.emit(ops.cast, value, to)

    def identity(self, op: ops.Op, *operands: fx.Node) -> fx.Node | None:
        """Something cheaper that gives the same bits, if there is any."""
        b = self.b
        if op is ops.select:
            known = g.literal(operands[0])
            if known or operands[1] is operands[2]:
                return operands[1]
            if operands[1].target is op and g.args(operands[1])[::2] == tuple(operands[::2]):
                return operands[1]
            return None if known is None else operands[2]
        if op in _COMMUTES and g.literal(operands[0]) is not None:
            operands = operands[::-1]
        x, k = operands[0], g.literal(operands[-1])
        whole = not ops.dtype(x).is_floating_point
        if k is None:
            return x if op in (ops.and_, ops.or_) and x is operands[1] else None
        if (k == 1 and op in (ops.mul, ops.div)) or (k == 0 and whole and op in _KEEPS_AT_ZERO):
            return x
        if ops.dtype(x) == i1 and op in (ops.and_, ops.or_):
            return x if op is ops.and_ and k else operands[1]
        if op is ops.xor and x.target in (ops.lt, ops.le) and is_integer(ops.dtype(g.args(x)[0])):
            return b.emit(ops.le if x.target is ops.lt else ops.lt, *x.args[::-1])
        if whole and op in (ops.floordiv, ops.mod) and k > 0 and k.bit_count() == 1:
            if op is ops.mod:
                return b.apply(ops.and_, x, k - 1)
            return b.apply(ops.shr, x, k.bit_length() - 1) if k > 1 else x
        return None

    def indices(self, access: fx.Node) -> tuple[ops.Index, ...]:
        memory, indices = g.args(access)[:2]
        return tuple(
            ops.Index(
                g.bare(self.new[index.at]), index.checked and not self.in_range(index.at, axis)
            )
            for axis, index in zip(ops.axes(memory), indices)
        )

    def in_range(self, index: fx.Node, axis: str) -> bool:
        ranges, known = self.ranges, self.size_nodes.get(axis)
        size = ranges.form(known) if known else Linear({}, ranges.size(axis)[0])
        return ranges.holds(ranges.form(index)) and ranges.holds(size - ranges.form(index) - 1)

    def store(self, node: fx.Node) -> fx.Node | None:
        b, (memory, old, value, mask) = self.b, self.operands(node)
        indices = self.indices(node)
        spanned = union(*map(ops.axes, (value, mask, *(index.at for index in old))))
        if g.literal(mask) is False or (node.target is ops.atomic_add and g.literal(value) == 0):
            return None
        if any(self.ranges.interval(index.at)[1] < 0 for index in g.args(node)[1]):
            return None
        reached = union(*(ops.axes(index.at) for index in indices))
        if node.target is ops.atomic_add and reached != spanned:
            # Elements that all collide are summed first.
            value = b.spread(b.apply(ops.select, mask, value, 0), spanned)
            value = b.emit(ops.reduce, value, ops.add, union(set(spanned) - set(reached)))
            mask = b.constant(True, i1)
        return b.emit(g.op(node), memory, indices, g.bare(value), g.bare(mask))


_COMMUTES = (ops.add, ops.mul, ops.and_, ops.or_, ops.xor)
_KEEPS_AT_ZERO = (ops.add, ops.sub, ops.or_, ops.xor, ops.shl, ops.shr)
