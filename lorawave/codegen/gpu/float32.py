"""Puts products of float32 on tensor cores: as TF32 if torch allows that, or else in pieces.

Three bfloat16s hold all of a float32: a = a0 + a1 / S + a2 / S². Of the pieces' nine products,
three lie below float32's rounding. The others are summed from the smallest up:

    mma(a, b, acc)    ->    t = a0 b2 + a1 b1 + a2 b0
                            t = t / S + a0 b1 + a1 b0
                            acc + (finite(t / S) + a0 b0)

Tensor cores truncate as they add, so each such sum is short, and an ordinary addition takes it to
`acc`. Without S, the last piece of a number below 2^-110 would underflow. An infinity has NaN for
its other pieces, and `finite` leaves such a result to the first ones.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from torch import fx

from lorawave.codegen.abi import Specialization
from lorawave.codegen.gpu.analysis.products import products
from lorawave.codegen.instructions import MMA_SYNC_TF32
from lorawave.codegen.targets import GpuTarget
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import bf16, f16, f32
from lorawave.passes import Pass
from lorawave.passes.rewrite import Rewriter

# Pieces of a longer axis leave no room for good tiles. The limit is the same for every kernel,
# since a backward pass must round a product as its forward pass did.
_LONGEST_HELD = 192
_SCALE = 2.0**6  # S. With a larger one, `t` could overflow while the result does not.
_INWARDS = 1 - 2.0**-9  # Keeps the largest float32s from rounding to infinity.
_PIECES = {bf16: 1, f16: 2, f32: 3}


def _factors(program: g.Program) -> list[fx.Node]:
    return [x for node in g.walk(program.graph) if node.target is ops.mma for x in g.args(node)[:2]]


def can_round(program: g.Program, target: GpuTarget) -> bool:
    """Whether TF32 serves the kernel. It has one instruction, so all products must be float32."""
    return target.tf32 and not program.exact and set(map(ops.dtype, _factors(program))) == {f32}


def multipliers(program: g.Program, spec: Specialization, target: GpuTarget) -> list[GpuTarget]:
    """The target with each instruction to try for a traced program's products, the best first."""
    if spec.tf32:
        return [replace(target, matrix=MMA_SYNC_TF32), target]
    axes = {axis for x in _factors(program) if ops.dtype(x) == f32 for axis in ops.axes(x)}
    held = max((program.sizes.get(axis, 1) for axis in axes), default=0)
    if program.exact or not target.splits_float32 or not 0 < held <= _LONGEST_HELD:
        return [target]
    unit = replace(target.matrix, dtypes=(*target.matrix.dtypes, f32), in_pieces=True)
    return [replace(target, matrix=unit), target]


def splitter(target: GpuTarget, threads: int) -> Pass:
    def split_products(program: g.Program) -> g.Program:
        found = products(program, target, threads)
        wide = {x for x in found if found[x].instruction and ops.dtype(g.args(x)[0]) == f32}
        return _Split(program, wide).run()

    return split_products


class _Split(Rewriter):
    """A value is split where it is made: outside a loop if it can be, and once for all products."""

    def __init__(self, program: g.Program, wide: set[fx.Node]) -> None:
        super().__init__(program)
        self.wide, self.factors = wide, {x for node in wide for x in g.args(node)[:2]}

    def concerns(self, node: fx.Node) -> bool:
        return node in self.wide

    def visit(self, node: fx.Node) -> Any:
        found = self.product(*self.operands(node)) if node in self.wide else self.clone(node)
        if node in self.factors:
            self.pieces(found)
        return found

    def pieces(self, value: fx.Node) -> list[fx.Node]:
        """A value that was widened has fewer."""
        b, source = self.b, g.args(value)[0] if value.target is ops.cast else value
        if (count := _PIECES.get(ops.dtype(source), _PIECES[f32])) == 1:
            return [source]
        found = [b.emit(ops.cast, b.apply(ops.mul, value, _INWARDS), bf16)]
        while len(found) < count:
            rest = b.emit(ops.sub, value, b.emit(ops.cast, found[-1], f32))
            value = b.apply(ops.mul, rest, _SCALE)
            found.append(b.emit(ops.cast, value, bf16))
        return found

    def product(self, left: fx.Node, right: fx.Node, acc: fx.Node) -> fx.Node:
        b, xs, ys = self.b, self.pieces(left), self.pieces(right)
        total = b.spread(b.constant(0, f32), ops.axes(acc))
        for order in reversed(range(_PIECES[f32])):
            if g.literal(total) is None:
                total = b.apply(ops.mul, total, 1 / _SCALE)
                if order == 0:
                    finite = b.apply(ops.lt, b.emit(ops.abs_, total), math.inf)
                    total = b.apply(ops.select, finite, total, 0.0)
            for n, x in enumerate(xs):
                if 0 <= order - n < len(ys):
                    total = b.emit(ops.mma, x, ys[order - n], total)
        return total if g.literal(acc) == 0 else b.emit(ops.add, acc, total)
