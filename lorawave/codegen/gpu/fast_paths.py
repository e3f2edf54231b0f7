"""Gives elementwise work on a 16-bit product a shorter form for ordinary values.

    exp(s * k + c - m)      ->    exp2(s * (k L) + (c - m) L)        L = log2(e)
    max(s * k + c, N)       ->    max(s, N) * k + c                  if k >= 0
    select(t, s * k, -inf)  ->    select(t, s, -inf) * k             so masked steps get those too
    1 / (1 + exp(x))        ->    reciprocal(1 + exp(x))             a tenth of a division's work
    cast(select(t, s, 0))   ->    usually(t, cast(s), 0)             if t hides whole rows

Here `k`, `c` and `m` have fewer axes than `s`. The first leaves a softmax one multiply-add for each
element. That rounds `m` on its own, which is far less than the operands were rounded unless `m` is
large: a top score of 1e9 could get a weight of 2^64 instead of 1. So where a shift is large, `s` is
first replaced by the exact exponent over `k`, and the shift by 0. The branch for that stands before
the multiply-add, so that ptxas can still interleave all that follows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from lorawave.codegen.gpu import ops as gpu
from lorawave.codegen.gpu.analysis.products import sources
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import LARGE_EXPONENT, f32, union
from lorawave.passes.hoist import hoist
from lorawave.passes.rewrite import Rewriter

_TINY = 2.0**-64
_LEAST = 2.0**-126  # It stands in for a scale of 0, which would make NaN of -inf.


def fast_paths(program: g.Program, asynchronous: bool) -> g.Program:
    """A branch for masks pays only beside `asynchronous` products. Others would spill by it."""
    if program.exact or not any(map(_is_narrow_product, g.walk(program.graph))):
        return program
    shortened = _FastPaths(_MasksFirst(program).run(), asynchronous).run()
    return (
        hoist(shortened)
        if any(x.target is gpu.usually for x in g.walk(shortened.graph))
        else shortened
    )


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
        sign: ops.Op = ops.sub if g.op(step) is ops.sub else ops.add
        shifts = [(sign, x) for x in rest]
        longer = _Affine(tile, scale, shifts + form.shifts, [step, *form.steps])
        if ops.axes(tile) != ops.axes(node) or longer.small_axes() == set(ops.axes(node)):
            break
        form = longer
    return form if form.steps and _follows_narrow_product(form.tile) else None


def _is_logistic(node: fx.Node) -> bool:
    if node.target is not ops.div or ops.dtype(node) != f32:
        return False
    top, total = g.args(node)
    if g.literal(top) != 1 or total.target is not ops.add or ops.axes(total) != ops.axes(node):
        return False
    return {g.literal(x) or x.target for x in g.args(total)} == {1, ops.exp}


def _is_narrow_product(node: fx.Node) -> bool:
    return node.target is ops.mma and ops.dtype(g.args(node)[0]) != f32


def _follows_narrow_product(node: fx.Node) -> bool:
    return any(map(_is_narrow_product, sources(node)))


def _line_masks(cast: fx.Node) -> tuple[fx.Node, list[fx.Node]] | None:
    """The tile and the tests, if all that precedes a rounding is to zero whole rows or columns.

    A mask of single elements takes those tests along for little. And if a loop carried a branch's
    result to the next step's product, ptxas would serialise the products.
    """
    tile, tests = g.args(cast)[0], []
    while tile.target is ops.select and len(tile.users) == 1:
        test, tile, other = g.args(tile)
        tests += g.leaves(test, ops.and_)
        if g.literal(other) != 0 or any(len(ops.axes(x)) != 1 for x in tests):
            return None
    stays = len(ops.axes(tile)) > 1 and all(x.op != "output" for x in cast.users)
    return (tile, tests) if tests and stays and _follows_narrow_product(tile) else None


def _is_nonnegative(node: fx.Node) -> bool:
    return all(
        x.target in (ops.abs_, ops.exp, ops.exp2)
        or (g.literal(x) or 0) > 0
        or (x.target is ops.maximum and any(map(_is_nonnegative, g.args(x))))
        for x in g.leaves(node, ops.mul)
    )


class _MasksFirst(Rewriter):
    def concerns(self, node: fx.Node) -> bool:
        return node.target is ops.select and g.literal(g.args(node)[2]) == -math.inf

    def visit(self, node: fx.Node) -> Any:
        if not self.concerns(node) or len(g.args(node)[1].users) > 1:
            return self.clone(node)
        b, (test, kept, lowest) = self.b, self.operands(node)
        form = _affine(kept) if ops.axes(kept) == ops.axes(node) else None
        if not (form and form.scale and _is_nonnegative(form.scale)) or form.shifts:
            return self.clone(node)
        masked = b.emit(ops.select, test, form.tile, lowest)
        return b.emit(ops.mul, masked, b.apply(ops.maximum, form.scale, _LEAST))


class _FastPaths(Rewriter):
    def __init__(self, program: g.Program, asynchronous: bool) -> None:
        super().__init__(program)
        self.asynchronous = asynchronous

    def concerns(self, node: fx.Node) -> bool:
        return self.shorter(node) is not None

    def visit(self, node: fx.Node) -> Any:
        return shorter() if (shorter := self.shorter(node)) else self.clone(node)

    def shorter(self, node: fx.Node) -> Callable[[], fx.Node] | None:
        """What builds the node's shorter form, if it has one."""
        operands = g.args(node)
        if _is_logistic(node):
            return lambda: self.b.emit(gpu.reciprocal, self.new[operands[1]])
        if node.target is ops.cast and ops.dtype(node).itemsize == 2:
            if self.asynchronous and (masked := _line_masks(node)):
                return functools.partial(self.narrowed_first, *masked, operands[1])
        elif node.target in (ops.exp, ops.exp2) and (form := _affine(operands[0])):
            if form.scale and form.shifts and len(form.steps) + (node.target is ops.exp) > 1:
                return functools.partial(self.exponential, node, form, form.scale)
        elif node.target is ops.reduce and operands[1] is not ops.add:
            form = _affine(operands[0])
            keeps_order = form and (form.scale is None or _is_nonnegative(form.scale))
            if form and keeps_order and form.small_axes().isdisjoint(operands[2]):
                return functools.partial(self.reduced_first, form, *operands[1:])
        return None

    def exponential(self, node: fx.Node, form: _Affine, scale: fx.Node) -> fx.Node:
        b, base = self.b, math.log2(math.e) if node.target is ops.exp else 1.0
        scale = self.new[scale]
        # A scale that is too near 0 to divide by takes the exact steps, too.
        tiny = b.apply(ops.lt, b.emit(ops.abs_, scale), _TINY)
        limit = b.apply(ops.select, tiny, 0.0, b.constant(LARGE_EXPONENT, f32))
        scale, shift = b.apply(ops.select, tiny, 1.0, scale), b.constant(0.0, f32)
        for op, term in form.shifts:
            shift = b.emit(op, shift, self.new[term])
        sizes = [b.emit(ops.abs_, self.new[term]) for _, term in form.shifts]
        small = b.emit(ops.lt, functools.reduce(functools.partial(b.emit, ops.add), sizes), limit)
        exact = b.emit(ops.mul, self.operands(node)[0], b.apply(ops.div, 1.0, scale))
        tile = b.emit(gpu.usually, small, self.new[form.tile], exact)
        shift = b.apply(ops.select, small, b.apply(ops.mul, shift, base), 0.0)
        return b.emit(ops.exp2, b.emit(ops.fma, tile, b.apply(ops.mul, scale, base), shift))

    def narrowed_first(self, tile: fx.Node, tests: list[fx.Node], dtype: torch.dtype) -> fx.Node:
        b = self.b
        narrow, zero = b.emit(ops.cast, self.new[tile], dtype), b.constant(0, dtype)
        for axes in dict.fromkeys(map(ops.axes, tests)):
            along = (self.new[x] for x in tests if ops.axes(x) == axes)
            kept = functools.reduce(functools.partial(b.emit, ops.and_), along)
            narrow = b.emit(gpu.usually, kept, narrow, zero)
        return narrow

    def reduced_first(self, form: _Affine, combine: ops.Op, over: Any) -> fx.Node:
        """The same steps round the best element as they would have in the tile."""
        source, best = form.tile, self.b.emit(ops.reduce, self.new[form.tile], combine, over)
        for step in form.steps:
            operands = [best if x is source else self.new[x] for x in map(g.bare, g.args(step))]
            source, best = step, self.b.emit(g.op(step), *operands)
        return best
