"""Turns sympy expressions into ops, keeping integer arithmetic exact."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import sympy

from lorawave.dsl import ops
from lorawave.dsl.errors import TraceError
from lorawave.dsl.sizes import BITWISE, OtherSize, SameSize
from lorawave.dsl.types import f32, i64

_FOLDS = {
    sympy.Add: ops.add,
    sympy.Mul: ops.mul,
    sympy.Min: ops.minimum,
    sympy.Max: ops.maximum,
    sympy.And: ops.and_,
    sympy.Or: ops.or_,
    sympy.Xor: ops.xor,
    sympy.Mod: ops.mod,
    sympy.Eq: ops.eq,
    sympy.Ne: ops.ne,
    SameSize: ops.eq,
    OtherSize: ops.ne,
    **dict(zip(BITWISE.values(), (ops.and_, ops.or_, ops.xor, ops.shl, ops.shr))),
}


def translate(
    expression: sympy.Basic, lookup: Callable[[sympy.Symbol], Any], apply: Callable[..., Any]
) -> Any:
    """A number or a value. `lookup` gives a symbol's value; `apply(op, *args)` records an op."""

    def rounded(quotient: sympy.Expr) -> Any:
        top, bottom = sympy.fraction(sympy.together(quotient))
        if top.is_integer and bottom.is_integer:
            return apply(ops.floordiv, visit(top), visit(bottom))
        return apply(ops.cast, apply(ops.floor, visit(quotient)), i64)

    def visit(e: Any) -> Any:
        if e.is_Symbol:
            return lookup(e)
        if e in (sympy.true, sympy.false) and e.is_Boolean:
            return bool(e)
        if e.is_number and e.is_extended_real:
            return int(e) if e.is_Integer else float(e)
        if e.is_Mul and (parts := sympy.fraction(e))[1] != 1:
            return apply(ops.div, *map(visit, parts))
        if e.func in _FOLDS:
            return functools.reduce(functools.partial(apply, _FOLDS[e.func]), map(visit, e.args))
        namesake = ops.ELEMENTWISE.get(e.func.__name__.lower()) if e.is_Function else None
        if namesake and namesake.doc and not namesake.rounds:
            return apply(namesake, *map(visit, e.args))
        if e.is_Relational:
            return apply(ops.le if "=" in e.rel_op else ops.lt, visit(e.lts), visit(e.gts))
        match e.func:
            case sympy.Not:
                return apply(ops.xor, visit(e.args[0]), True)
            case sympy.floor:
                return rounded(e.args[0])
            case sympy.ceiling:
                return apply(ops.neg, rounded(-e.args[0]))
            case sympy.sign:
                value = visit(e.args[0])
                return apply(ops.select, value < 0, -1, apply(ops.select, value > 0, 1, 0))
            case sympy.Pow if e.exp.is_number:
                return visit(e.base) ** visit(e.exp)
            case sympy.Pow:
                return apply(ops.cast, visit(e.base), f32) ** visit(e.exp)
            case sympy.ITE:
                return apply(ops.select, *map(visit, e.args))
            case sympy.Piecewise if e.args[-1].cond == sympy.true:
                result = visit(e.args[-1].expr)
                for case in reversed(e.args[:-1]):
                    result = apply(ops.select, visit(case.cond), visit(case.expr), result)
                return result
        raise TraceError(
            f"The sympy expression {e} has no kernel equivalent. Use arithmetic, comparisons, Min, "
            "Max, Abs, ceiling, Mod, a function that lw has too, or a Piecewise that ends in True."
        )

    return visit(expression)
