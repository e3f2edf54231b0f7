"""NKI has no 64-bit integers: each one that the chip computes becomes two 32-bit words.

    add(a, b)    ->    low = a.low + b.low; high = a.high + b.high + (low < a.low, without sign)

An i64 memory becomes an i32 memory with one more dimension, which holds the low word first. What
Python computes stays whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from lorawave.codegen.nki import primitives as p
from lorawave.codegen.nki.primitives import SIGN, Term
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import MemoryType, TileType, f32, i1, i32, i64
from lorawave.passes.rewrite import Rewriter

WORD = "i64 word"  # The added dimension. No name from `lw.symbols` has a space.


def split_words(program: g.Program) -> g.Program:
    return _Words(program).run()


class Long(NamedTuple):
    low: Term
    high: Term


def _below(a: Term, b: Term) -> Term:
    """`a < b` for words without a sign."""
    return (a ^ SIGN) < (b ^ SIGN)


def _less(a: Long, b: Long) -> Term:
    return (a.high < b.high) | (a.high.equals(b.high) & _below(a.low, b.low))


def _select(condition: Term, a: Long, b: Long) -> Long:
    return Long(*map(condition.select, a, b))


def _constant(like: Term, value: int) -> Long:
    return Long(like.constant(value, i32), like.constant(value >> 32, i32))


def _add(a: Long, b: Long) -> Long:
    low = a.low + b.low
    return Long(low, a.high + b.high + _below(low, a.low).to(i32))


def _subtract(a: Long, b: Long) -> Long:
    return Long(a.low - b.low, a.high - b.high - _below(a.low, b.low).to(i32))


def _negate(a: Long) -> Long:
    return _subtract(_constant(a.low, 0), a)


def _multiply(a: Long, b: Long) -> Long:
    (a0, a1), (b0, b1) = ((x.low & 0xFFFF, x.low.unsigned_shr(16)) for x in (a, b))
    middle = a1 * b0 + (a0 * b0).unsigned_shr(16)
    carry = a1 * b1 + middle.unsigned_shr(16) + (a0 * b1 + (middle & 0xFFFF)).unsigned_shr(16)
    return Long(a.low * b.low, carry + a.low * b.high + a.high * b.low)


def _shift_by(op: ops.Op, a: Long, count: int) -> Long:
    zero = a.low.constant(0)
    if count == 0:
        return a
    if op is ops.shl and 0 < count < 32:
        return Long(a.low << count, a.high << count | a.low.unsigned_shr(32 - count))
    if 0 < count < 32:
        return Long(a.low.unsigned_shr(count) | a.high << 32 - count, a.high >> count)
    rest = count - 32 if 32 <= count < 64 else 32  # An i32 shift by 32 shifts everything out.
    if op is ops.shl:
        return Long(zero, a.low << rest if rest else a.low)
    return Long(a.high >> rest if rest else a.high, a.high >> 31)


def _shift(op: ops.Op, a: Long, count: Long) -> Long:
    """One conditional shift for each bit of the count."""
    for bit in (1, 2, 4, 8, 16, 32):
        a = _select((count.low & bit).differs(0), _shift_by(op, a, bit), a)
    return _select(((count.low & -64) | count.high).equals(0), a, _shift_by(op, a, 64))


def _to_float(a: Long) -> Term:
    """Rounds once. Past 48 bits, the lowest 16 count only as being zero or not."""
    top = a.high >> 16
    large = top.differs(a.high >> 31)
    short = _shift_by(ops.shr, a, 16)
    a = _select(large, Long(short.low | (a.low & 0xFFFF).differs(0).to(i32), short.high), a)
    value = _shift_by(ops.shr, a, 24).low.to(f32) * 2.0**24 + (a.low & 0xFFFFFF).to(f32)
    return large.select(value * 2.0**16, value)


def _from_float(x: Term) -> Long:
    size = (abs(x) < 2.0**63).select(abs(x), 0).emit(ops.floor)
    high = (size * 2.0**-32).emit(ops.floor)
    low = size - high * 2.0**32
    whole = Long((low < 2.0**31).select(low, low - 2.0**32).emit(p.rint), high.emit(p.rint))
    limits = torch.iinfo(i64)
    result = _select(x < 0, _negate(whole), whole)
    result = _select(x >= 2.0**63, _constant(x, limits.max), result)
    return _select(x <= -(2.0**63), _constant(x, limits.min), result)


def _elementwise(op: ops.Op, a: Any, b: Any = None, c: Any = None) -> Long | Term:
    match op:
        case ops.add | ops.sub | ops.mul:
            return {ops.add: _add, ops.sub: _subtract, ops.mul: _multiply}[op](a, b)
        case ops.neg:
            return _negate(a)
        case ops.abs_:
            return _select(a.high < 0, _negate(a), a)
        case ops.minimum:
            return _select(_less(a, b), a, b)
        case ops.maximum:
            return _select(_less(a, b), b, a)
        case ops.and_ | ops.or_ | ops.xor:
            return Long(a.low.emit(op, b.low), a.high.emit(op, b.high))
        case ops.shl | ops.shr:
            known = g.literal(b.high.node) == 0 and g.literal(b.low.node) is not None
            return _shift_by(op, a, g.literal(b.low.node)) if known else _shift(op, a, b)
        case ops.lt:
            return _less(a, b)
        case ops.le:
            return ~_less(b, a)
        case ops.eq | ops.ne:
            return a.low.apply(op, (a.low ^ b.low) | (a.high ^ b.high), 0)
        case ops.select:
            return _select(a, b, c)
    if b != i64:  # What remains is a cast.
        return _to_float(a) if b == f32 else (a.low | a.high).to(i1) if b == i1 else a.low.to(b)
    return _from_float(a) if a.dtype == f32 else Long(a.to(i32), a.to(i32) >> 31)


class _Words(Rewriter):
    """An i64 node becomes a `Long`, unless Python computes it."""

    def inline(self, region: fx.Graph, arguments: Sequence[Any]) -> list[fx.Node]:
        for node in arguments if region is self.program.graph else ():
            if g.is_memory(node) and ops.dtype(node) == i64:
                node.meta["type"] = MemoryType((*ops.axes(node), WORD), i32)
        return super().inline(region, arguments)

    def visit(self, node: fx.Node) -> Any:
        b, old = self.b, g.args(node)
        if node.target is ops.loop:
            return self.loop(node)
        if node.target in (ops.read, ops.write) and ops.dtype(old[0]) == i64:
            memory, indices = g.map_nodes(old[:2], self.new.__getitem__)
            own, extra = indices[: len(ops.axes(old[0]))], indices[len(ops.axes(old[0])) :]
            places = [(memory, (*own, ops.Index(b.constant(n, i32)), *extra)) for n in range(2)]
            if node.target is ops.read:
                return Long(*(Term(b, b.emit(ops.read, *place)) for place in places))
            for place, word in zip(places, self.value(old[2])):
                b.emit(ops.write, *place, word.node, self.new[old[3]])
            return None
        if node.target in (ops.broadcast, p.take) and ops.dtype(node) == i64:
            rest = g.map_nodes(old[1:], self.new.__getitem__)
            return Long(*(word.emit(g.op(node), *rest) for word in self.value(old[0])))
        if g.is_elementwise(node) and i64 in map(ops.dtype, (node, *node.all_input_nodes)):
            operands = [self.value(x) if isinstance(x, fx.Node) else x for x in old]
            found = _elementwise(g.op(node), *operands)
            if isinstance(found, Long):
                return Long(*(Term(b, b.spread(word.node, ops.axes(node))) for word in found))
            return b.spread(found.node, ops.axes(node))
        return self.clone(node)

    def value(self, old: fx.Node) -> Any:
        """A term, or for an i64 a `Long`."""
        b, new = self.b, self.new[old]
        if isinstance(new, Long):
            return new
        if ops.dtype(new) != i64:
            return Term(b, new)
        if new.target is ops.constant:
            return _constant(Term(b, new), g.literal(new))
        texts = "wrap({0}, 32)", "{0} >> 32"
        return Long(*(Term(b, b.emit(p.python, text, (new,), i32)) for text in texts))

    def loop(self, node: fx.Node) -> list[Any]:
        first, last, inits, body = g.args(node)

        def flattened(olds: Sequence[fx.Node]) -> list[fx.Node]:
            values = map(self.value, olds)
            return [word.node for x in values for word in (x if isinstance(x, Long) else [x])]

        def paired(news: list[fx.Node]) -> list[Any]:
            words = iter(Term(self.b, new) for new in news)
            kinds: list[TileType] = [init.meta["type"] for init in inits]
            return [
                Long(next(words), next(words)) if kind.dtype == i64 else next(words).node
                for kind in kinds
            ]

        def step(counter: fx.Node, carried: list[fx.Node]) -> list[fx.Node]:
            self.inline(body, [counter, *paired(carried)])
            return flattened(g.yields(body))

        return paired(self.b.loop(self.new[first], self.new[last], flattened(inits), step))
