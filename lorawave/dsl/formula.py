"""Elementwise functions as text, for passing where a Python function cannot go.

    lambda s, i: lw.tanh(s / 30) * i     <->     "div %0 30.0;tanh %2;mul %3 %1;return %4"

A torch operator takes no function, and a fresh lambda would miss every cache. Its text has neither
problem. Recording is plain Python: it takes microseconds, and `torch.compile` traces through it and
so guards on the numbers that the function closes over.
"""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_scalar

from lorawave.dsl import ops, tracing
from lorawave.dsl.constraints import Division
from lorawave.dsl.errors import DTypeError, Location, TraceError
from lorawave.dsl.types import DTYPE_NAMES, DTYPES, TileType, f32, i1
from lorawave.dsl.values import Recorder, Value, arithmetic, as_value, choose, convert, reinterpret

# Plain names, which `torch.compile` can trace through.
_COMPARISONS = tuple(name for name, op in ops.ELEMENTWISE.items() if op.gives == i1)
_FLOAT_RESULTS = tuple(name for name, op in ops.ELEMENTWISE.items() if op.makes_floats)
_WORDS: dict[str, Any] = {"True": True, "False": False, **DTYPES}


class _Step(Recorder):
    """An input, or the result of the op `name`. `lines` holds a line for each step so far."""

    def __init__(self, lines: list[str], line: str, name: str, operands: Sequence[Any]) -> None:
        self._lines, self._name, self._operands = lines, name, operands
        self._word = f"%{len(lines)}"
        lines.append(line)

    def record(self, name: str, *operands: Any) -> Value:
        line = " ".join([name] + [_word(operand) for operand in operands])
        return _Step(self._lines, line, name, operands)

    @property
    def dtype(self) -> torch.dtype:
        if self._name in _COMPARISONS:
            return i1
        if self._name in ("input", "cast", "bitcast"):
            return self._operands[-1]
        operands = self._operands[1:] if self._name == "select" else self._operands
        dtype = i1
        for x in operands:
            dtype = torch.promote_types(dtype, x.dtype) if isinstance(x, Value) else dtype
        fraction = self._name in _FLOAT_RESULTS or any(isinstance(x, float) for x in operands)
        if fraction and not dtype.is_floating_point:
            return f32
        return torch.int64 if dtype == i1 and any(type(x) is int for x in operands) else dtype

    @property
    def _traced(self) -> NoReturn:  # type: ignore[override]
        raise TraceError(
            "This function must be elementwise. Use arithmetic, comparisons, lw.select, lw.cast "
            "and functions such as lw.tanh; it cannot reduce, multiply tiles or reach memory."
        )

    def __neg__(self) -> Value:
        return self.record("neg", self)

    def __abs__(self) -> Value:
        return self.record("abs", self)

    def __invert__(self) -> Value:
        return self.record("xor", self, True if self.dtype == i1 else -1)

    def __repr__(self) -> str:
        return f"Value({DTYPE_NAMES[self.dtype]})"


def _method(name: str, swap: bool) -> Callable[[_Step, Any], Value]:
    return lambda a, b: a.record(name, b, a) if swap else a.record(name, a, b)


# `Value`'s own operators close over `Op` objects, which `torch.compile` cannot trace.
for _name in (
    "add",
    "sub",
    "mul",
    "div",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "shl",
    "shr",
):
    _python = {"div": "truediv", "shl": "lshift", "shr": "rshift"}.get(_name, _name)
    setattr(_Step, f"__{_python}__", _method(_name, swap=False))
    setattr(_Step, f"__r{_python}__", _method(_name, swap=True))
for _name, _mirror in (("lt", "gt"), ("le", "ge"), ("eq", "eq"), ("ne", "ne")):
    setattr(_Step, f"__{_mirror}__", _method(_name, swap=True))
    setattr(_Step, f"__{_name}__", _method(_name, swap=False))


def _word(operand: Any) -> str:
    if isinstance(operand, _Step):
        return operand._word
    if isinstance(operand, torch.dtype) and operand in DTYPE_NAMES:
        return DTYPE_NAMES[operand]
    if type(operand) in (bool, int, float):
        return f"{guard_scalar(operand)}"
    if isinstance(operand, numbers.Real):
        return f"{int(operand) if isinstance(operand, numbers.Integral) else float(operand)}"
    raise DTypeError(
        f"An elementwise function works on its arguments and on Python numbers, but got a "
        f"{type(operand).__name__}. It cannot capture tensors: pass them to the operator."
    )


def record(function: Callable[..., Any], dtypes: Sequence[torch.dtype]) -> str:
    """The text of `function`, whose arguments have these dtypes."""
    lines: list[str] = []
    result = function(*[_Step(lines, "", "input", [dtype]) for dtype in dtypes])
    return ";".join([*lines[len(dtypes) :], f"return {_word(result)}"])


def record_checked(function: Callable[..., Any], dtypes: Sequence[torch.dtype]) -> str:
    """As `record`, but traces a new function once, so that a wrong dtype is met at its own line."""
    try:
        text = record(function, dtypes)
    except TraceError as error:
        if "@lw.kernel" not in error.message:
            raise
        problem = "This op must be elementwise, with an operand that comes from the arguments."
        raise TraceError(f"{problem} For constants, use Python's math.", error.location) from None
    if not (seen := _seen(text, *dtypes)):

        def run(nodes: dict[str, fx.Node]) -> None:
            function(*map(Value, nodes.values()))

        types = {f"x{n}": TileType((), dtype) for n, dtype in enumerate(dtypes)}
        tracing.record("formula", run, types, Division.of([]), False, Location(__file__, 0))
        seen.append(True)
    return text


@functools.lru_cache(maxsize=512)
def _seen(*key: Any) -> list[bool]:
    """A slot that is filled once the function has passed, for the most recent functions."""
    return []


def evaluate(text: str, inputs: Sequence[Any], apply: Callable[..., Any]) -> Any:
    """Runs a recorded function. `apply(name, *operands)` computes one step."""
    values = list(inputs)

    def operand(word: str) -> Any:
        if word.startswith("%"):
            return values[int(word[1:])]
        if word in _WORDS:
            return _WORDS[word]
        return int(word) if word.lstrip("-").isdigit() else float(word)

    *steps, (_, result) = (line.split() for line in text.split(";"))
    for name, *words in steps:
        values.append(apply(name, *map(operand, words)))
    return operand(result)


def replay(text: str, *inputs: Any) -> Value:
    """Traces a recorded function into the current kernel."""

    def apply(name: str, *operands: Any) -> Value:
        match name:
            case "cast":
                return convert(*operands)
            case "bitcast":
                return reinterpret(*operands)
            case "select":
                return choose(*operands)
            case "pow":
                return operands[0] ** operands[1]
        return arithmetic(ops.ELEMENTWISE[name], *operands)

    return as_value(evaluate(text, inputs, apply))
