"""Gives elementwise work on a 16-bit product a shorter form for ordinary values.

    exp(s * k + c - m)      ->    either(c or m is large, the same, exp2(s * (k L) + (c - m) L))
    max(s * k + c, N)       ->    max(s, N) * k + c                                  if k >= 0
    select(m == 0, x, s)    ->    either(m == 0, the same, s)

Here `k`, `c` and `m` have fewer axes than `s`, and L is log2(e). The first leaves a softmax one
multiply-add for each element. That rounds `m` on its own, which is far less than the operands were
rounded unless `m` is large: a top score of 1e9 would get a weight of 2^64 instead of 1.
The second is exact, and the third bets that floats are seldom equal.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from torch import fx

from lorawave.codegen.gpu import ops as gpu
from lorawave.codegen.gpu.analysis.products import sources
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import f32, union
from lorawave.passes.rewrite import Rewriter

_LARGE = 256.0  # Below it, a weight is off by less than 2^-14.


def fast_paths(program: g.Program) -> g.Program:
    return program if program.exact else _FastPaths(program).run()


class _Affine(NamedTuple):
    """`tile * scale + sum(sign * shift)` in old nodes, which takes the `steps` in that order."""

    tile: fx.Node
    scale: fx.Node | None
    shifts: list[tuple[ops.Op, fx.Node]]
    steps: list[fx.Node]

    def small_axes(self) -> set[str]:
        terms = [*([self.scale] if self.scale else []), *(x for _, x in self.shifts)]
        return set(union(*map(ops.axes, terms)))


def _affine(node: fx.Node) -> _Affine | None:
    form = _Affine(node, None, [], [])
    while form.scale is None and form.tile.target in (ops.add, ops.sub, ops.mul, ops.fma):
        step, operands = form.tile, list(map(g.bare, g.args(form.tile)))
        if step.target is not ops.sub and len(ops.axes(operands[1])) > len(ops.axes(operands[0])):
            operands[:2] = operands[1::-1]
        tile, *rest = operands
        scale = rest.pop(0) if step.target in (ops.mul, ops.fma) else None
        shifts = [(ops.sub if step.target is ops.sub else ops.add, x) for x in rest]
        longer = _Affine(tile, scale, shifts + form.shifts, [step, *form.steps])
        if ops.axes(tile) != ops.axes(node) or longer.small_axes() == set(ops.axes(node)):
            break
        form = longer
    return form if form.steps and _follows_narrow_product(form.tile) else None


def _follows_narrow_product(node: fx.Node) -> bool:
    return any(x.target is ops.mma and ops.dtype(g.args(x)[0]) != f32 for x in sources(node))


def _is_nonnegative(node: fx.Node) -> bool:
    return all(
        x.target in (ops.abs_, ops.exp, ops.exp2) or (g.literal(x) or 0) > 0
        for x in g.leaves(node, ops.mul)
    )


class _FastPaths(Rewriter):
    def visit(self, node: fx.Node) -> Any:
        operands = g.args(node)
        if node.target in (ops.exp, ops.exp2) and (form := _affine(operands[0])):
            if len(form.steps) + (node.target is ops.exp) > 1:
                return self.exponential(node, form)
        elif node.target is ops.reduce and operands[1] is not ops.add:
            form = _affine(operands[0])
            keeps_order = form and (form.scale is None or _is_nonnegative(form.scale))
            if form and keeps_order and form.small_axes().isdisjoint(operands[2]):
                return self.reduced_first(form, *operands[1:])
        elif node.target is ops.select and (test := g.bare(operands[0])).target is ops.eq:
            seldom = ops.dtype(g.args(test)[0]) == f32 and len(ops.axes(test)) == 1
            large = len(ops.axes(node)) > 1 and ops.axes(operands[2]) == ops.axes(node)
            if seldom and large and _follows_narrow_product(operands[2]):
                sides = self.clone(node), self.new[operands[2]]
                return self.b.emit(gpu.either, self.new[test], *sides)
        return self.clone(node)

    def exponential(self, node: fx.Node, form: _Affine) -> fx.Node:
        b, base = self.b, math.log2(math.e) if node.target is ops.exp else 1.0
        scale = b.apply(ops.mul, self.new[form.scale], base) if form.scale else base
        if not form.shifts:
            return b.emit(ops.exp2, b.apply(ops.mul, self.new[form.tile], scale))
        shift = b.constant(0.0, f32)
        for op, term in form.shifts:
            shift = b.emit(op, shift, self.new[term])
        exponent = b.apply(ops.fma, self.new[form.tile], scale, b.apply(ops.mul, shift, base))
        sizes = [b.emit(ops.abs_, self.new[term]) for _, term in form.shifts]
        large = b.apply(ops.le, _LARGE, functools.reduce(functools.partial(b.emit, ops.add), sizes))
        return b.emit(gpu.either, large, self.clone(node), b.emit(ops.exp2, exponent))

    def reduced_first(self, form: _Affine, combine: ops.Op, over: Any) -> fx.Node:
        """The same steps round the best element as they would have in the tile."""
        source, best = form.tile, self.b.emit(ops.reduce, self.new[form.tile], combine, over)
        for step in form.steps:
            operands = [best if x is source else self.new[x] for x in map(g.bare, g.args(step))]
            source, best = step, self.b.emit(g.op(step), *operands)
        return best
