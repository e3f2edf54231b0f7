"""Integers that only the device knows, and the loops and branches that they steer.

The rules are those of NKI 0.8.0. Scalars are simulated as int32 alone.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lorawave.emulators.nki import dtypes
from lorawave.emulators.nki.core import Block, Violation, current, instruction, recorded
from lorawave.emulators.nki.enums import SBUF, Engine, MemoryRegion, choose
from lorawave.emulators.nki.operands import located, put
from lorawave.emulators.nki.tensor import Register, Tensor, integer

_LIMIT = 1 << 31


def _divide(a: int, b: int) -> int:
    if b == 0:
        raise Violation("the divisor is 0")
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _divide,
    "fmod": lambda a, b: a - _divide(a, b) * b,
    "maximum": max,
    "minimum": min,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
}


def _operator(name: str, swap: bool = False) -> Callable[[Any, Any], Any]:
    return lambda a, b: _apply(name, b, a) if swap else _apply(name, a, b)


class NkiScalar(Register):
    """Arithmetic on it is recorded, and wraps at 32 bits."""

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swap=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swap=True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")

    def __neg__(self) -> NkiScalar:
        return 0 - self


def _held(role: str, value: object, kind: type[Register] = NkiScalar) -> Register:
    """A scalar, or a Python integer in a register of its own."""
    if isinstance(value, kind):
        return value.recorded()
    if not -_LIMIT <= (number := integer(f"{role}, if not a scalar,", value)) < _LIMIT:
        raise Violation(f"{role} is {number}, which a 32-bit scalar cannot hold")
    return Register(number)


def _apply(name: str, data1: object, data2: object) -> Any:
    function = _OPERATIONS[name]
    if not isinstance(data1, Register) and not isinstance(data2, Register):
        return function(integer("data1", data1), integer("data2", data2))
    a, b, result = _held("an operand", data1), _held("an operand", data2), NkiScalar()

    def compute() -> None:
        result.value = (function(a.value, b.value) + _LIMIT) % (2 * _LIMIT) - _LIMIT

    current().record(compute, "scalar_alu")
    return result


def scalar_alu(
    data1: NkiScalar | int, data2: NkiScalar | int, op: object, name: str | None = None
) -> NkiScalar | int:
    if (operation := getattr(op, "__name__", "")) not in _OPERATIONS:
        raise Violation(f"op must be one of nl.{', nl.'.join(_OPERATIONS)}")
    return _apply(operation, data1, data2)


def _cell(role: str, tensor: object) -> Tensor:
    """A kernel's arguments and results are not allowed, and here no other shared tensor is."""
    found = located(role, tensor, (*SBUF, MemoryRegion.private_hbm))
    if found.size != 1 or found.dtype is not dtypes.int32 or found.indirection is not None:
        raise Violation(f"{role} must be one int32 at a fixed place, not {found}")
    return found.recorded()


def scalar_load(src: Tensor, engine: Engine | None = None) -> NkiScalar:
    if engine is not None:
        raise Violation("a scalar that is bound to one engine is not simulated")
    cell, result = _cell("src", src), NkiScalar()
    current().record(lambda: setattr(result, "value", cell.data.item()), "scalar_load")
    return result


def scalar_store(dst: Tensor, value: NkiScalar, engine: Engine | None = None) -> None:
    if not isinstance(value, NkiScalar):
        raise Violation(f"value must be a scalar, not {value!r}; use memset for a constant")
    if engine is not None:
        choose("engine", engine, *(x for x in Engine if x not in (Engine.dma, Engine.unknown)))
    cell, scalar = _cell("dst", dst), recorded(value)
    current().record(lambda: put(cell, np.array(scalar.value, np.int32)), "scalar_store")


def register_alloc(x: int | None = None) -> Register:
    return Register(0 if x is None else integer("x", x))


@instruction
def register_load(dst: Register, src: Tensor) -> None:
    regions = tuple(x for x in MemoryRegion if x is not MemoryRegion.psum)
    if located("src", src, regions).size != 1 or not src.dtype.is_integer:
        raise Violation(f"src must be one integer, not {src}")
    dst.value = src.data.item()


def _traced(function: Callable[..., object] | None, *arguments: Callable[[], Any]) -> Block:
    with current().nested() as block:
        if function is not None and function(*(make() for make in arguments)) is not None:
            raise Violation("a loop's body or a branch cannot return a value")
    return block


def fori_loop(
    lower: int | Register,
    upper: int | Register,
    body_fun: Callable[[Register], object],
    step: int = 1,
    unroll: bool | None = None,
) -> None:
    """Unless `unroll` is False the compiler may unroll known bounds, so the size counts as that."""
    core, counters = current(), list[Register]()
    start, stop = _held("lower", lower, Register), _held("upper", upper, Register)
    known = not isinstance(lower, Register) and not isinstance(upper, Register)
    if integer("step", step) < 1 or (unroll and not known):
        raise Violation("step must be positive, and a loop that is unrolled needs known bounds")

    def counter() -> Register:
        counters.append(Register() if Register in (type(lower), type(upper)) else NkiScalar())
        return counters[0]

    size = core.counts.program_size
    body = _traced(body_fun, counter)
    if known and unroll is not False:
        copies = len(range(start.value, stop.value, step))
        core.counts.program_size += (core.counts.program_size - size) * (copies - 1)

    def run() -> Iterator[Any]:
        values = range(start.value, stop.value, step)
        yield f"takes {len(values)} steps of this loop"
        for counters[0].value in values:
            yield from core.run(body.steps)

    core.record(run, "fori_loop")


def if_else(
    cond: NkiScalar | int,
    then_fn: Callable[[], object],
    else_fn: Callable[[], object] | None = None,
) -> None:
    if not isinstance(cond, Register):
        if chosen := then_fn if integer("cond", cond) else else_fn:
            chosen()
        return
    core, condition = current(), _held("cond", cond)
    branches = _traced(else_fn), _traced(then_fn)

    def run() -> Iterator[Any]:
        yield f"finds this condition {condition.value != 0}"
        yield from core.run(branches[condition.value != 0].steps)

    core.record(run, "if_else")
