"""Gives sympy's operators their meaning for sizes while a kernel is traced.

To sympy, `N == 4` asks whether two formulas are the same, `N & 1` is logic, and `N % 2` is true.
Sizes go through sympy's own functions too, so no subclass could reach every expression. The
operators are therefore replaced during a trace, and differ only when a kernel's author calls them.
"""

from __future__ import annotations

import contextlib
import numbers
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import sympy
from sympy.logic.boolalg import Boolean

from lorawave.dsl.errors import TraceError, is_authored

BITWISE = {
    name: sympy.Function(f"bitwise_{name}", integer=True)
    for name in ("and", "or", "xor", "lshift", "rshift")
}

_SYMPY = object()  # A rule's answer where sympy's own meaning is right.


class SameSize(sympy.Eq):
    """`M == N`. To Python they stay two axes, so that lists and dicts of axes work."""

    def __bool__(self) -> bool:
        return False

    @property
    def negated(self) -> sympy.Basic:
        return sympy.Ne(*self.args)


class OtherSize(sympy.Ne):
    def __bool__(self) -> bool:
        return True

    @property
    def negated(self) -> sympy.Basic:
        return sympy.Eq(*self.args)


def _number(x: Any) -> Any:
    """A condition counts as 0 or 1."""
    if isinstance(x, Boolean | bool) and not isinstance(x, sympy.Expr):
        return sympy.Piecewise((1, x), (0, True))
    return x


def _is_operand(x: Any) -> bool:
    return isinstance(x, sympy.Expr | Boolean | numbers.Real)


def _equality(of_axes: type, of_sizes: type) -> Callable[[Any, Any], Any]:
    def compare(a: Any, b: Any) -> Any:
        if not isinstance(b, sympy.Basic | numbers.Number):
            return NotImplemented
        if not (_is_operand(a) and _is_operand(b)) or not sympy.Tuple(a, b).free_symbols:
            return _SYMPY
        if a.is_Symbol and isinstance(b, sympy.Symbol):
            return _SYMPY if a == b else of_axes(a, b, evaluate=False)
        return of_sizes(_number(a), _number(b))

    return compare


def _truth(a: Any) -> Any:
    if a.free_symbols:
        raise TraceError(
            f"{a} has no truth value. Sizes are symbolic here: use lw.select or lw.conditional, "
            "or a bool argument."
        )
    return _SYMPY


def _on_integers(function: Callable[..., Any]) -> Callable[..., Any]:
    def rule(*operands: Any) -> Any:
        whole = all(isinstance(x, int) or getattr(x, "is_integer", 0) is True for x in operands)
        return function(*operands) if whole else _SYMPY

    return rule


def _on_numbers(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: function(_number(a), _number(b)) if _is_operand(b) else _SYMPY


def _swapped(rule: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: rule(b, a)


def _rules() -> Iterator[tuple[type, str, Callable[..., Any]]]:
    for kind in (sympy.Basic, sympy.Integer):
        yield kind, "eq", _equality(SameSize, sympy.Eq)
        yield kind, "ne", _equality(OtherSize, sympy.Ne)
    for kind in (sympy.floor, sympy.ceiling):  # They raise where they should leave it to a value.
        for name in ("lt", "le", "gt", "ge"):
            yield kind, name, lambda a, b: _SYMPY if _is_operand(b) else NotImplemented
    for kind in (sympy.Expr, sympy.And, sympy.Or, sympy.Xor, sympy.Not):
        yield kind, "bool", _truth
    yield sympy.Expr, "invert", _on_integers(lambda a: -1 - a)
    for name, function in BITWISE.items():
        yield sympy.Expr, name, _on_integers(function)
        yield sympy.Expr, f"r{name}", _on_integers(_swapped(function))
    for name in ("add", "sub", "mul"):
        yield Boolean, name, _on_numbers(getattr(operator, name))
        yield Boolean, f"r{name}", _on_numbers(_swapped(getattr(operator, name)))


def _method(kind: Any, name: str, rule: Callable[..., Any]) -> Callable[..., Any]:
    def absent(*_: Any) -> Any:
        if name == "__invert__":
            raise TypeError("~ takes an integer or a condition")
        return name == "__bool__" or NotImplemented

    own = vars(kind).get(name)

    def method(self: Any, *other: Any) -> Any:
        authored = _tracing.get() and is_authored(sys._getframe(1).f_code.co_filename)
        if authored and (found := rule(self, *other)) is not _SYMPY:
            return found
        return own(self, *other) if own else getattr(super(kind, self), name, absent)(*other)

    return method


_METHODS = [
    (kind, f"__{name}__", _method(kind, f"__{name}__", rule), vars(kind).get(f"__{name}__"))
    for kind, name, rule in _rules()
]
_tracing, _lock = ContextVar("tracing", default=False), threading.Lock()
_holders: list[object] = []  # Of all threads.
_replaced: list[tuple[type, str, Any]] = []  # Each with sympy's own method.


@contextlib.contextmanager
def operators_held() -> Iterator[None]:
    """Replacing them takes longer than most traces. Within this, only the first trace does it."""
    with _lock:
        _holders.append(holder := object())
    try:
        yield
    finally:
        with _lock:
            _holders.remove(holder)
            while _replaced and not _holders:
                kind, name, own = _replaced.pop()
                if own:
                    setattr(kind, name, own)
                else:
                    delattr(kind, name)


@contextlib.contextmanager
def size_operators() -> Iterator[None]:
    with operators_held():
        with _lock:
            for kind, name, method, own in _METHODS[len(_replaced) :]:
                setattr(kind, name, method)
                _replaced.append((kind, name, own))
        token = _tracing.set(True)
        try:
            yield
        finally:
            _tracing.reset(token)
