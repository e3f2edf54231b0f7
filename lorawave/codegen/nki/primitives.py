"""The ops that only this back end's graphs have, and a shorthand for building arithmetic.

Each op stands for one NKI instruction or routine. They are never interpreted: the simulator runs
the source that is printed for them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.ops import Op
from lorawave.dsl.types import TileType, i1, i32, i64, union
from lorawave.passes.ranges import Linear

SIGN = -(1 << 31)  # The top bit of an i32.
FAR = (1 << 30) - 1  # No register holds more, so that the sum of two fits.
LONGEST = FAR // 2  # Of an axis.

Steps = tuple[tuple[str, int], ...]
"""A linear function of the positions in a tile: each axis with its factor."""


def _printed_only(*_: Any) -> NoReturn:
    raise NotImplementedError("NKI primitives have no eager meaning.")


def _op(name: str, infer: Callable[..., TileType], elementwise: bool = False) -> Op:
    return Op(name, infer, _printed_only, elementwise)


def _like(*operands: fx.Node) -> TileType:
    return TileType(union(*map(ops.axes, operands)), ops.dtype(operands[0]))


# python(template, operands, dtype): a number that Python computes while NKI traces the kernel.
python = _op("python", lambda template, operands, to: TileType((), to))
# scalar(template, operands): as `python`, but it may be a `Number`, in a register of the device.
scalar = _op("scalar", lambda template, operands: TileType((), i32))
# to_scalar(tile, low, high) and to_tile(scalar, dtype) move such a number.
to_scalar = _op("to_scalar", lambda tile, low, high: TileType((), i32))
to_tile = _op("to_tile", lambda value, to: TileType((), to))
# Python knows which core it traces for, and which workgroup axis the cores divide.
is_second_core = _op("is_second_core", lambda: TileType((), i1))
is_divided = _op("is_divided", lambda axis: TileType((), i1))
# guard(condition): unless it holds, the rest of the body leaves all written memories alone.
guard = Op("guard", lambda condition: None, _printed_only, effect=True)
# masked_read(memory, indices, mask): a read that touches nothing where the mask is false.
masked_read = Op("masked_read", lambda *xs: ops.read.infer(*xs[:2]), _printed_only, effect=True)
# positions(template, operands, axis): a sequence of Python integers, one for each place of a tile.
positions = _op("positions", lambda template, operands, axis: TileType((axis,), i64))
# affine(steps, offset): the integers `offset + sum(factor * iota(axis))`.
affine = _op("affine", lambda steps, offset: TileType(union(dict(steps)), i32))
# keep_where(value, steps, offset, fill): `value` where those integers are >= 0, else `fill`.
# Here the offset may be `Moved` by a scalar.
keep_where = _op("keep_where", lambda value, steps, offset, fill: value.meta["type"])
# take(value, axis, index): `value` at `index` along `axis`. The index has two axes and is in range.
take = _op(
    "take",
    lambda value, axis, index: TileType(
        union(set(ops.axes(value)) - {axis}, ops.axes(index)), ops.dtype(value)
    ),
)
# flat(index): as an access's last index, it is added to the offset that the others give.
flat = _op("flat", _like, elementwise=True)
# relabel(value, dtype): the same tile. On chip, bools and all small integers are 32 bits wide.
relabel = _op("relabel", lambda value, to: TileType(ops.axes(value), to), elementwise=True)
# The hardware's conversion to i32: to the nearest, ties to even, saturating.
rint = _op("rint", lambda value: TileType(ops.axes(value), i32), elementwise=True)
reciprocal = _op("reciprocal", _like, elementwise=True)
logical_shr = _op("logical_shr", _like, elementwise=True)


def is_immediate(node: fx.Node) -> bool:
    """Whether the node is a Python number in the emitted source."""
    return g.bare(node).target in (ops.constant, python)


def _is_zero(operand: g.Operand) -> bool:
    if isinstance(operand, fx.Node):
        return operand.target is ops.constant and g.literal(operand) == 0
    return operand == 0


def _operator(op: Op, swap: bool = False) -> Callable[[Term, Any], Term]:
    return lambda a, b: a.apply(op, b, a) if swap else a.apply(op, a, b)


class Term:
    """A node with Python's operators. Nothing is promoted: a number takes its partner's dtype."""

    def __init__(self, builder: g.Builder, node: fx.Node) -> None:
        self.builder, self.node = builder, node

    @property
    def dtype(self) -> torch.dtype:
        return ops.dtype(self.node)

    def apply(self, op: Op, *operands: Any) -> Term:
        nodes = [x.node if isinstance(x, Term) else x for x in operands]
        if op in (ops.add, ops.sub) and not self.dtype.is_floating_point:
            for kept, other in [nodes] if op is ops.sub else [nodes, nodes[::-1]]:
                if isinstance(kept, fx.Node) and _is_zero(other):
                    return Term(self.builder, kept)
        return Term(self.builder, self.builder.apply(op, *nodes))

    def emit(self, op: Op, *others: Any) -> Term:
        """`op` with this as its first argument, and the others as they are."""
        nodes = (x.node if isinstance(x, Term) else x for x in others)
        return Term(self.builder, self.builder.emit(op, self.node, *nodes))

    def constant(self, value: float, dtype: torch.dtype | None = None) -> Term:
        return Term(self.builder, self.builder.constant(value, dtype or self.dtype))

    def to(self, dtype: torch.dtype) -> Term:
        return self if self.dtype == dtype else self.emit(ops.cast, dtype)

    def select(self, a: Any, b: Any) -> Term:
        """`a` where this is true, else `b`. At least one of them is a term."""
        return self.apply(ops.select, self, a, b)

    def equals(self, other: Any) -> Term:
        return self.apply(ops.eq, self, other)

    def differs(self, other: Any) -> Term:
        return self.apply(ops.ne, self, other)

    def unsigned_shr(self, count: Any) -> Term:
        return self.apply(logical_shr, self, count)

    __add__, __radd__ = _operator(ops.add), _operator(ops.add, swap=True)
    __sub__, __rsub__ = _operator(ops.sub), _operator(ops.sub, swap=True)
    __mul__, __rmul__ = _operator(ops.mul), _operator(ops.mul, swap=True)
    __and__, __or__, __xor__ = _operator(ops.and_), _operator(ops.or_), _operator(ops.xor)
    __lshift__, __rshift__ = _operator(ops.shl), _operator(ops.shr)
    __lt__, __gt__ = _operator(ops.lt), _operator(ops.lt, swap=True)
    __le__, __ge__ = _operator(ops.le), _operator(ops.le, swap=True)

    def __neg__(self) -> Term:
        return self.emit(ops.neg)

    def __abs__(self) -> Term:
        return self.emit(ops.abs_)

    def __invert__(self) -> Term:
        return self ^ (True if self.dtype == i1 else -1)


def total(
    builder: g.Builder, form: Linear, new: Mapping[fx.Node, fx.Node], dtype: torch.dtype
) -> Term:
    """The form's value, from what its atoms became."""
    found = Term(builder, builder.constant(form.constant, dtype))
    for atom, factor in form.terms.items():
        term = Term(builder, new[atom]).to(dtype)
        found += term if factor == 1 else term * factor
    return found


def divisor(node: fx.Node) -> int:
    """For an integer's quotient or remainder by a positive constant, that constant. Else 0."""
    if node.target not in (ops.floordiv, ops.mod, ops.shr, ops.and_):
        return 0
    known = g.literal(g.args(node)[1])
    if ops.dtype(node) not in ops.INTEGERS or known is None or known < 0:
        return 0
    if node.target is ops.shr:
        return 1 << known if known < 31 else 0
    return known if node.target is not ops.and_ else (known + 1) * (known & known + 1 == 0)


def conjuncts(condition: fx.Node) -> list[fx.Node]:
    """The conditions that are all true exactly where this one is."""
    return [x for x in g.leaves(condition, ops.and_, ops.broadcast) if g.literal(x) is not True]


def every(builder: g.Builder, conditions: list[fx.Node]) -> fx.Node:
    result = conditions[0] if conditions else builder.constant(True, i1)
    for condition in conditions[1:]:
        result = builder.emit(ops.and_, result, condition)
    return result
