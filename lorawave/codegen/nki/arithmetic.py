"""Spells out the arithmetic that NKI lacks: division, rounding, and reductions of integers.

    div(a, b)    ->    mul(a, reciprocal(b))
    floor(x)     ->    n - (n > x), where n is the whole number nearest to x

`expand_division` goes first and works at any width. `expand_rounding` goes last, once 64-bit
integers have been split, and leaves only ops that are one instruction each.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from lorawave.codegen.nki import primitives as p
from lorawave.codegen.nki.primitives import SIGN, Term
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import Axes, f32, i1, i32, is_integer, union
from lorawave.passes.rewrite import Rewriter

_MANTISSA = 24  # Bits. Whole numbers of this width are exact in f32.


def expand_division(program: g.Program) -> g.Program:
    return _Division(program).run()


def expand_rounding(program: g.Program) -> g.Program:
    return _Rounding(program).run()


class _Expansion(Rewriter):
    """A subclass's `expand` gives a term to replace the node, or None to keep it."""

    def visit(self, node: fx.Node) -> Any:
        if not (g.is_elementwise(node) or node.target in (ops.reduce, ops.cumsum, ops.mma)):
            return self.clone(node)
        operands = g.map_nodes(self.operands(node), lambda x: Term(self.b, x))
        found = self.expand(g.op(node), *operands)
        return self.clone(node) if found is None else self.b.spread(found.node, ops.axes(node))

    def expand(self, op: ops.Op, x: Term, *others: Any) -> Term | None:
        raise NotImplementedError


class _Division(_Expansion):
    def expand(self, op: ops.Op, x: Term, *others: Any) -> Term | None:
        match op:
            case ops.div if self.program.exact:
                return _rounded_quotient(x, others[0])
            case ops.div:
                inverse = others[0].emit(p.reciprocal)
                return inverse if g.literal(x.node) == 1 else x * inverse
            case ops.floordiv | ops.mod:
                divide = _float_divmod if x.dtype == f32 else _integer_divmod
                return divide(x, others[0])[op is ops.mod]
            case ops.exp2:
                return (x * math.log(2)).emit(ops.exp)
            case ops.log2:
                return _within_range(ops.log, x) * math.log2(math.e)
            case ops.log | ops.sqrt | ops.rsqrt:
                return _within_range(op, x)
            case ops.reduce if is_integer(x.dtype):
                combine, over = others
                count = math.prod(self.program.extents[axis] for axis in over)
                if combine is ops.add:
                    return _integer_sum(x, count, op, *others)
                return _integer_extreme(x, combine, over)
            case ops.cumsum if is_integer(x.dtype):
                return _integer_sum(x, self.program.extents[others[0]], op, *others)
            case ops.mma:
                return self.product(x, *others)
        return None

    def product(self, a: Term, b: Term, acc: Term) -> Term | None:
        """The Tensor engine needs an axis that one operand has alone, for the partitions."""
        over = ops.contracted(a.node, b.node, acc.node)
        if ops.axes(a.node) == ops.axes(b.node) or not over:
            terms = a.to(f32) * b.to(f32)
            return acc + (terms.emit(ops.reduce, ops.add, over) if over else terms)
        own = union(set(ops.axes(a.node) + ops.axes(b.node)) - set(over))
        if own == ops.axes(acc.node):
            return None
        return acc + a.emit(ops.mma, b, self.b.spread(self.b.constant(0, f32), own))


def _halves(x: Term) -> tuple[Term, Term]:
    """Two floats of 12 bits each whose sum is `x`, so that their products are exact."""
    high = (x.emit(ops.bitcast, i32) & -(1 << 12)).emit(ops.bitcast, f32)
    return high, x - high


def _remainder(a: Term, quotient: Term, b: Term) -> Term:
    """`a - quotient * b`, without rounding the product. This is Dekker's method."""
    (q1, q2), (b1, b2), product = _halves(quotient), _halves(b), quotient * b
    return (a - product) - (q1 * b1 - product + q1 * b2 + q2 * b1 + q2 * b2)


def _rounded_quotient(a: Term, b: Term) -> Term:
    """One correction by the exact remainder rounds correctly in all but a few cases."""
    inverse = b.emit(p.reciprocal)
    estimate = a * inverse
    better = estimate + _remainder(a, estimate, b) * inverse
    return ((abs(better) < math.inf) & estimate.differs(0)).select(better, estimate)


def _float_divmod(a: Term, b: Term) -> tuple[Term, Term]:
    """Each round settles 23 bits of the quotient."""
    quotient, rest = a.constant(0), a
    for _ in range(2):
        part = _rounded_quotient(rest, b).emit(ops.roundeven)
        quotient, rest = quotient + part, part.equals(0).select(rest, _remainder(rest, part, b))
    return _floored(quotient, rest, b)


def _integer_divmod(a: Term, b: Term) -> tuple[Term, Term]:
    """Each round estimates 21 bits of the quotient in floats, and takes the remainder exactly."""
    known = g.literal(b.node)
    safe = b if known else b.equals(0).select(1, b)
    inverse = a.constant(1 / known, f32) if known else safe.to(f32).emit(p.reciprocal)
    quotient, rest = a.constant(0), a
    for _ in range(-(-torch.iinfo(a.dtype).bits // 21)):
        estimate = rest.to(f32) * inverse
        part = estimate.emit(p.rint) if a.dtype == i32 else estimate.emit(ops.roundeven).to(a.dtype)
        quotient, rest = quotient + part, rest - part * safe
    quotient, rest = _floored(quotient, rest, safe)
    return quotient if known else b.equals(0).select(0, quotient), rest


def _floored(quotient: Term, rest: Term, b: Term) -> tuple[Term, Term]:
    """From a remainder smaller than `b` to the one with `b`'s sign."""
    over = rest.differs(0) & ((rest < 0) ^ (b < 0))
    return over.select(quotient - 1, quotient), over.select(rest + b, rest)


def _within_range(op: ops.Op, x: Term) -> Term:
    """The Scalar engine's log, sqrt and rsqrt hold on part of the floats, so others are moved."""
    shift = 90
    small, large = x < 2.0**-60, x > 2.0**60

    def by_size(if_small: float, otherwise: float, if_large: float) -> Term:
        return small.select(if_small, large.select(if_large, x.constant(otherwise)))

    ordinary = (x > 0) & (x < math.inf)
    result = ordinary.select(x * by_size(2.0**shift, 1, 2.0**-shift), 1).emit(op)
    if op is ops.log:
        result += by_size(-shift * math.log(2), 0, shift * math.log(2))
        edge = x.equals(0).select(-math.inf, x)
    else:
        factor = 2.0 ** (shift // 2 if op is ops.sqrt else -shift // 2)
        result *= by_size(1 / factor, 1, factor)
        edge = x if op is ops.sqrt else x.emit(p.reciprocal)
    return ordinary.select(result, (x < 0).select(math.nan, edge))


def _digits(x: Term, width: int) -> list[tuple[int, Term]]:
    """Each digit's shift and its value as a float, from the highest, which alone has a sign."""
    if x.node.target is ops.cast and ops.dtype(g.args(x.node)[0]) == i1:
        return [(0, x.to(i32).to(f32))]
    found: list[tuple[int, Term]] = []
    for shift in reversed(range(0, torch.iinfo(x.dtype).bits, width)):
        digit = (x >> shift if shift else x).to(i32)
        found.append((shift, (digit & (1 << width) - 1 if found else digit).to(f32)))
    return found


def _joined(digits: list[tuple[int, Term]], dtype: torch.dtype) -> Term:
    parts = [(shift, digit.emit(p.rint).to(dtype)) for shift, digit in digits]
    return sum((part << shift for shift, part in parts[:-1]), parts[-1][1])


def _integer_sum(x: Term, count: int, op: ops.Op, *others: Any) -> Term:
    """Reductions are done in f32, so they take digits that are too short to be rounded."""
    digits = _digits(x, max(1, _MANTISSA - (count - 1).bit_length()))
    return _joined([(n, digit.emit(op, *others)) for n, digit in digits], x.dtype)


def _integer_extreme(x: Term, combine: ops.Op, over: Axes) -> Term:
    best, tied = [], None
    for shift, digit in _digits(x, _MANTISSA):
        digit = digit if tied is None else tied.select(digit, ops.identity(combine, f32))
        best.append((shift, digit.emit(ops.reduce, combine, over)))
        tied = digit.equals(best[-1][1])
    return _joined(best, x.dtype)


class _Rounding(_Expansion):
    def visit(self, node: fx.Node) -> Any:
        """A mask that clears what a right shift copied from the sign makes it a logical one."""
        if node.target is ops.and_ and (shifted := g.args(node)[0]).target is ops.shr:
            value, count = g.args(shifted)[0], g.literal(g.args(shifted)[1]) or 0
            if 0 < count < 32 and g.literal(g.args(node)[1]) == (1 << 32 - count) - 1:
                bits = self.b.apply(p.logical_shr, self.new[value], count)
                return self.b.spread(bits, ops.axes(node))
        return super().visit(node)

    def expand(self, op: ops.Op, x: Term, *others: Any) -> Term | None:
        match op:
            case ops.neg:
                return x * -1 if x.dtype == f32 else 0 - x
            case ops.abs_ if x.dtype != f32:
                return x.apply(ops.maximum, x, 0 - x)
            case ops.roundeven:
                return _nearest(x)
            case ops.floor:
                return _nearest(x) - (_nearest(x) > x).to(f32)
            case ops.cast:
                return _cast(x, *others)
            case ops.shl | ops.shr:
                return _shift(op, x, *others)
        return None


def _nearest(x: Term) -> Term:
    return (abs(x) < 2.0 ** (_MANTISSA - 1)).select(x.emit(p.rint).to(f32), x)


def _cast(x: Term, to: torch.dtype) -> Term | None:
    if to == i1:
        return x.differs(0)
    if to.is_floating_point:
        return None
    if x.dtype == f32:
        size = _nearest(abs(x))
        size -= (size > abs(x)).to(f32)
        return (x < 0).select(size * -1, (x > 0).select(size, 0)).emit(p.rint)
    x, bits = x.emit(p.relabel, i32) if x.dtype != i32 else x, torch.iinfo(to).bits
    if to == i32:
        return x
    half = (1 << bits - 1) * to.is_signed
    return (((x + half) & (1 << bits) - 1) - half).emit(p.relabel, to)


def _shift(op: ops.Op, x: Term, count: Term) -> Term | None:
    """The hardware's right shift is logical, and its counts lie in [0, 32)."""
    known = g.literal(count.node)
    if known is None:
        inside = (count >= 0) & (count < 32)
        count = inside.select(count, 31)
        if op is ops.shl:
            return inside.select(x << count, 0)
        return (x ^ SIGN).unsigned_shr(count) - x.constant(SIGN).unsigned_shr(count)
    if op is ops.shl:
        return None if 0 <= known < 32 else x.constant(0)
    known = known if 0 <= known < 32 else 31
    return (x ^ SIGN).unsigned_shr(known) - (1 << 31 >> known)
