"""Elementwise functions as text, for passing where a Python function cannot go.

    lambda s, i: lw.tanh(s / 30) * i     <->     "div %0 30.0;tanh %2;mul %3 %1;return %4"

A torch operator takes no function, and a fresh lambda would miss every cache. Its text has neither
problem. Recording is plain Python: it takes microseconds, and `torch.compile` traces through it and
so guards on the numbers that the function closes over. The tensors that it indexes are set apart,
and the text loads from them by number.
"""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_scalar

from lorawave.dsl import ops, tracing
from lorawave.dsl.constraints import Division
from lorawave.dsl.errors import DTypeError, Location, TraceError
from lorawave.dsl.types import DTYPE_NAMES, DTYPES, TileType, f32, i1, is_integer
from lorawave.dsl.values import Recorder, Value, arithmetic, as_value, choose, convert, reinterpret

# Plain names, which `torch.compile` can trace through.
_COMPARISONS = tuple(name for name, op in ops.ELEMENTWISE.items() if op.gives == i1)
_FLOAT_RESULTS = tuple(name for name, op in ops.ELEMENTWISE.items() if op.makes_floats)
_WORDS: dict[str, Any] = {"True": True, "False": False, **DTYPES}
_LEFT = "add", "sub", "mul", "div", "truediv", "pow", "lt", "le", "gt", "ge", "eq", "ne"
# A tensor's operator arrives under either of its names.
_OPERATORS = {
    getattr(Tensor, spelling): {"gt": "lt", "ge": "le", "truediv": "div"}.get(name, name)
    for name in _LEFT
    for spelling in (name, f"__{name}__")
    if hasattr(Tensor, spelling)
}
_SWAPPED = Tensor.gt, Tensor.ge, Tensor.__gt__, Tensor.__ge__


class Formula(NamedTuple):
    text: str
    tensors: list[Tensor]


class _Tape:
    """A line for each step so far, and the tensors that they load from."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.tensors: list[Tensor] = []

    def load(self, tensor: Tensor, indices: tuple[Any, ...]) -> Any:
        """With fewer indices than dimensions, it waits for the others."""
        for index in indices:
            whole = isinstance(index, _Step) and is_integer(index.dtype)
            if not (whole or type(index) is int) or len(indices) > tensor.dim():
                raise _not_an_element(tensor)
        if len(indices) < tensor.dim():
            return _Part(self, tensor, indices)
        if not any([x is tensor for x in self.tensors]):
            self.tensors.append(tensor)
        number = [x is tensor for x in self.tensors].index(True)
        dtype = tensor.dtype if tensor.dtype in DTYPE_NAMES else f32  # Twins also take float64.
        return self.step("load", [number, *indices, dtype])

    def step(self, name: str, operands: Sequence[Any]) -> _Step:
        given = [self.operand(x) for x in operands]
        return _Step(self, " ".join([name] + [_word(x) for x in given]), name, given)

    def operand(self, x: Any) -> Any:
        found = self.load(x, ()) if isinstance(x, Tensor) else x
        if isinstance(found, _Part):
            raise _not_an_element(found.tensor)
        return found


def _not_an_element(tensor: Tensor) -> DTypeError:
    return DTypeError(
        f"Index a captured tensor of shape {list(tensor.shape)} with one integer for each "
        "dimension, as in bias[head, query - key]."
    )


class _Part:
    def __init__(self, tape: _Tape, tensor: Tensor, indices: tuple[Any, ...]) -> None:
        self.tape, self.tensor, self.indices = tape, tensor, indices

    def __getitem__(self, index: Any) -> Any:
        more = index if isinstance(index, tuple) else (index,)
        return self.tape.load(self.tensor, self.indices + more)


class _Step(Recorder):
    """An input, or the result of the op `name`."""

    def __init__(self, tape: _Tape, line: str, name: str, operands: Sequence[Any]) -> None:
        self._tape, self._name, self._operands = tape, name, operands
        self._word = f"%{len(tape.lines)}"
        tape.lines.append(line)

    def record(self, name: str, *operands: Any) -> Value:
        return self._tape.step(name, operands)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For a tensor that is indexed by a step, or stands on its left."""
        if len(args) == 2 and isinstance(args[0], Tensor) and not kwargs:
            tensor, other = args
            if func is Tensor.__getitem__:
                indices = other if isinstance(other, tuple) else (other,)
                return next(x for x in indices if isinstance(x, _Step))._tape.load(tensor, indices)
            if func in _OPERATORS:
                return other.record(_OPERATORS[func], *(args[::-1] if func in _SWAPPED else args))
        raise TypeError("torch's functions take no value of a kernel")

    @property
    def dtype(self) -> torch.dtype:
        if self._name in _COMPARISONS:
            return i1
        if self._name in ("input", "load", "cast", "bitcast"):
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
        "An elementwise function works on its arguments, Python numbers and elements of tensors, "
        f"but got a {type(operand).__name__}."
    )


def record(function: Callable[..., Any], dtypes: Sequence[torch.dtype]) -> Formula:
    """For a function whose arguments have these dtypes."""
    tape = _Tape()
    result = tape.operand(function(*[_Step(tape, "", "input", [dtype]) for dtype in dtypes]))
    return Formula(";".join([*tape.lines[len(dtypes) :], f"return {_word(result)}"]), tape.tensors)


def record_checked(function: Callable[..., Any], dtypes: Sequence[torch.dtype]) -> Formula:
    """As `record`, but traces a new function once, so that a wrong dtype is met at its own line."""
    try:
        found = record(function, dtypes)
    except TraceError as error:
        if "@lw.kernel" not in error.message:
            raise
        problem = "This op must be elementwise, with an operand that comes from the arguments."
        raise TraceError(f"{problem} For constants, use Python's math.", error.location) from None
    if not (found.tensors or (seen := _seen(found.text, *dtypes))):

        def run(nodes: dict[str, fx.Node]) -> None:
            function(*map(Value, nodes.values()))

        types = {f"x{n}": TileType((), dtype) for n, dtype in enumerate(dtypes)}
        tracing.record("formula", run, types, Division.of([]), False, Location(__file__, 0))
        seen.append(True)
    return found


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


def replay(text: str, inputs: Sequence[Any], load: Callable[..., Value]) -> Value:
    """Traces a recorded function into the current kernel. `load` takes a number and indices."""

    def apply(name: str, *operands: Any) -> Value:
        match name:
            case "load":
                return load(*operands[:-1])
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
