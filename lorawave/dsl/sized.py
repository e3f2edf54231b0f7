"""Axes whose size is a number, or follows from the sizes of other axes.

    Memory[M, N // 2]    ->    the axis "N // 2", with the rule ("floordiv", "N", 2)

A rule is plain data, so a saved file can hold it. Its ops are those of the graph, by name.
"""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import sympy

from lorawave.dsl.errors import DefinitionError

Rule: TypeAlias = int | str | Sequence[Any]  # A number, an axis, or an op with two rules.

LARGEST = 1 << 60
_FOLDS = {sympy.Mul: "mul", sympy.Mod: "mod", sympy.Min: "minimum", sympy.Max: "maximum"}
_OPS: dict[str, tuple[str, Callable[[int, int], int]]] = {
    "add": ("({0} + {1})", operator.add),
    "sub": ("({0} - {1})", operator.sub),
    "mul": ("({0} * {1})", operator.mul),
    "floordiv": ("({0} // {1})", lambda a, b: b and a // b),
    "mod": ("({0} % {1})", lambda a, b: b and a % b),
    "minimum": ("min({0}, {1})", min),
    "maximum": ("max({0}, {1})", max),
}


class Sized(str):
    """The name of an axis that is written as its size."""

    rule: Rule


def is_axis(item: Any) -> bool:
    return isinstance(item, sympy.Expr | numbers.Integral) and not isinstance(item, bool)


def axis_name(item: Any) -> str:
    """For a symbol, a number or an expression."""
    if isinstance(item, sympy.Symbol):
        return item.name
    rule = rule_of(item)
    name = Sized(spelled(rule))
    name.rule = rule
    return name


def rule_of(size: Any) -> Rule:
    def fold(op: str, operands: Sequence[Any]) -> Rule:
        return functools.reduce(lambda a, b: (op, a, b), map(visit, operands))

    def visit(e: Any) -> Rule:
        if e.is_Symbol:
            return e.name
        if e.is_Integer and abs(e) <= LARGEST:
            return int(e)
        if e.is_Add:
            first, *rest = sorted(e.as_ordered_terms(), key=lambda x: x.could_extract_minus_sign())
            total = visit(first)
            for x in rest:
                minus = x.could_extract_minus_sign()
                total = ("sub", total, visit(-x)) if minus else ("add", total, visit(x))
            return total
        if e.func in _FOLDS:
            return fold(_FOLDS[e.func], e.args)
        if e.is_Pow and e.exp.is_Integer and 1 < e.exp <= 8:
            return fold("mul", [e.base] * int(e.exp))
        if e.func in (sympy.floor, sympy.ceiling):
            top, bottom = sympy.fraction(sympy.together(e.args[0]))
            return fold("floordiv", [top if e.func is sympy.floor else top + bottom - 1, bottom])
        raise wrong()

    def wrong() -> DefinitionError:
        return DefinitionError(
            f"{size!r} is no size for an axis. Give a whole number from 0 to 2**60, or combine "
            "axes and integers with + - * // % and sympy's ceiling, Min and Max."
        )

    if not is_axis(size) or sympy.sympify(size).is_negative:
        raise wrong()
    return visit(sympy.sympify(size))


def evaluate(rule: Rule, leaf: Callable[[Any], Any], apply: Callable[[str, Any, Any], Any]) -> Any:
    """`leaf` takes a number or an axis, and `apply` an op's name and its operands' results."""
    if isinstance(rule, int | str):
        return leaf(rule)
    return apply(rule[0], evaluate(rule[1], leaf, apply), evaluate(rule[2], leaf, apply))


def floored(rule: Rule) -> Rule:
    """A size that would be negative is 0."""
    falls = evaluate(
        rule, lambda x: isinstance(x, int) and x < 0, lambda op, *xs: op == "sub" or any(xs)
    )
    return ("maximum", rule, 0) if falls else rule


def size_of(rule: Rule, sizes: Mapping[str, int]) -> int:
    return evaluate(floored(rule), lambda x: sizes.get(x, x), lambda op, a, b: _OPS[op][1](a, b))


def sources(rule: Rule) -> set[str]:
    """The axes that it names."""
    return evaluate(rule, lambda x: {x} if isinstance(x, str) else set(), lambda _, a, b: a | b)


def spelled(rule: Rule, variables: Mapping[str, Any] | None = None) -> str:
    """As Python. With `variables` for the axes it is source code, in which 0 may divide."""

    def apply(op: str, a: str, b: str) -> str:
        text = _OPS[op][0].format(a, b)
        guarded = (
            variables is not None and op in ("floordiv", "mod") and not (b.isdigit() and int(b))
        )
        return f"({b} and {text})" if guarded else text

    text = evaluate(rule, lambda x: str((variables or {}).get(x, x)), apply)
    return text[1:-1] if not isinstance(rule, int | str) and text.startswith("(") else text


def computable(rules: Mapping[str, Rule], known: Collection[str]) -> dict[str, Rule]:
    """Those that follow from the `known` axes, each after those that it names."""
    found: dict[str, Rule] = {}
    for _ in rules:
        found |= {a: rule for a, rule in rules.items() if sources(rule) <= {*known, *found}}
    return found
