"""Merges multiplications into the additions and exponentials after them. `exact` kernels skip it.

    add(mul(a, b), c)                   ->     fma(a, b, c)
    max(s * k + c, N)                   ->     max(s, N) * k + c                 if k >= 0
    exp(s * k + c - m)                  ->     exp2(s * (k * L) + (c - m) * L)   L = log2(e)

The last two apply where `s` is a product of 16-bit operands and `k`, `c` and `m` have fewer axes.
They leave a softmax one multiply-add per element. They reorder roundings, by far less than the
operands were rounded.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import f32, union
from lorawave.passes.rewrite import Rewriter


def contract(program: g.Program) -> g.Program:
    return program if program.exact else _MultiplyAdd(_Scales(program).run()).run()


class _Scaled(NamedTuple):
    """`product * scale + sum(sign * shift)`, in old nodes."""

    product: fx.Node
    scale: fx.Node
    shifts: tuple[tuple[ops.Op, fx.Node], ...]

    def small_axes(self) -> set[str]:
        return set(union(ops.axes(self.scale), *(ops.axes(shift) for _, shift in self.shifts)))


def _scaled(node: fx.Node) -> _Scaled | None:
    shifts: list[tuple[ops.Op, fx.Node]] = []
    while node.target in (ops.mul, ops.add, ops.sub):
        tile, other = g.args(node)
        if node.target is not ops.sub and len(ops.axes(other)) > len(ops.axes(tile)):
            tile, other = other, tile
        if node.target is ops.mul:
            found = _Scaled(tile, g.bare(other), tuple(reversed(shifts)))
            narrow = tile.target is ops.mma and ops.dtype(g.args(tile)[0]) != f32
            return found if narrow and found.small_axes() < set(ops.axes(tile)) else None
        shifts.append((g.op(node), g.bare(other)))
        node = tile
    return None


def _is_nonnegative(node: fx.Node) -> bool:
    return all(
        x.target in (ops.abs_, ops.exp, ops.exp2) or (g.literal(x) or 0) > 0
        for x in g.leaves(node, ops.mul)
    )


class _Scales(Rewriter):
    def visit(self, node: fx.Node) -> Any:
        b = self.b
        if node.target in (ops.exp, ops.exp2) and (form := _scaled(g.args(node)[0])):
            base = math.log2(math.e) if node.target is ops.exp else 1.0
            scale = b.apply(ops.mul, self.new[form.scale], base)
            shift = b.apply(ops.mul, self.shifted(b.constant(0.0, f32), form), base)
            return b.emit(ops.exp2, b.emit(ops.fma, self.new[form.product], scale, shift))
        if node.target is ops.reduce and g.args(node)[1] is not ops.add:
            value, combine, over = g.args(node)
            form = _scaled(value)
            if form and _is_nonnegative(form.scale) and form.small_axes().isdisjoint(over):
                best = b.emit(ops.reduce, self.new[form.product], combine, over)
                return self.shifted(b.emit(ops.mul, best, self.new[form.scale]), form)
        return self.clone(node)

    def shifted(self, value: fx.Node, form: _Scaled) -> fx.Node:
        for op, shift in form.shifts:
            value = self.b.emit(op, value, self.new[shift])
        return value


class _MultiplyAdd(Rewriter):
    def visit(self, node: fx.Node) -> Any:
        if node.target is ops.add and ops.dtype(node) == f32:
            for product, other in (g.args(node), g.args(node)[::-1]):
                alone = len(product.users) == 1 and product.graph is node.graph
                if product.target is ops.mul and alone and ops.axes(product) == ops.axes(node):
                    return self.b.emit(ops.fma, *self.operands(product), self.new[other])
        return self.clone(node)
