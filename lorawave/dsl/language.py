"""The functions that kernels are written with."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from lorawave.dsl import ops
from lorawave.dsl.errors import AxisError, DTypeError, TraceError, author_location
from lorawave.dsl.tracing import current
from lorawave.dsl.types import (
    DTYPE_NAMES,
    FLOAT8,
    Axes,
    f32,
    i1,
    i32,
    i64,
    is_integer,
    show_axes,
    union,
)
from lorawave.dsl.values import (
    Memory,
    Recorder,
    Value,
    arithmetic,
    as_value,
    choose,
    computed,
    convert,
    promoted,
    reinterpret,
    spread,
    substitute,
    widened,
)

IndexMapping = Mapping[sympy.Symbol, Any] | None


def _axes(value: Value) -> Axes:
    return value._traced.meta["type"].axes


def _emit(op: ops.Op, *operands: Any) -> Value:
    return Value(current().emit(op, *(x._traced if isinstance(x, Value) else x for x in operands)))


def _integer(operand: Any, role: str) -> Value:
    value = as_value(operand)
    if not is_integer(value.dtype):
        raise DTypeError(
            f"{role} must be an integer, but it is {DTYPE_NAMES[value.dtype]}. "
            "Use // instead of /, or lw.cast(value, lw.i64)."
        )
    return convert(value, i64)


def _scalar(value: Value, role: str) -> Value:
    if _axes(value):
        raise AxisError(
            f"{role} must be a scalar, but it has axes {show_axes(_axes(value))}. "
            "Reduce it with lw.max or lw.min, read one element at an lw.tile_index, or choose "
            "per element with lw.select."
        )
    return value


# Memory


def _indices(memory: Memory, mapping: IndexMapping) -> tuple[ops.Index, ...]:
    if not isinstance(memory, Memory):
        raise DTypeError(
            f"Expected a Memory argument of the kernel, but got {memory!r}. "
            "The order is read(memory) and write(value, memory)."
        )
    if not isinstance(mapping, Mapping | None):
        raise DTypeError(f"A mapping is a dict from axes to index values, not {mapping!r}.")
    mapped = {current().axis(axis): index for axis, index in (mapping or {}).items()}
    own = ops.axes(memory._node)
    for axis in mapped:
        if axis not in own:
            raise AxisError(
                f"The mapping names {axis}, but {memory} has axes {show_axes(own)}. "
                "A mapping's keys are axes of the memory."
            )
    places = (
        _integer(mapped[a], f"The index for {a}") if a in mapped else _emit(ops.self_index, a)
        for a in own
    )
    return tuple(ops.Index(place._traced) for place in places)


def read(memory: Memory, mapping: IndexMapping = None) -> Value:
    """Loads a tile. `mapping` gives the index along some of the memory's axes; outside them, 0."""
    indices = _indices(memory, mapping)
    return _emit(ops.read, memory._node, indices)


def _store(op: ops.Op, operand: Any, memory: Memory, mapping: IndexMapping, kept: Any) -> None:
    indices, value = _indices(memory, mapping), as_value(operand)
    if (mask := as_value(True if kept is None else kept)).dtype != i1:
        found = DTYPE_NAMES[mask.dtype]
        raise DTypeError(f"The mask is {found}, not bool. Compare it, as in x != 0.")
    reached = union(*(index.at.meta["type"].axes for index in indices))

    def beyond(x: Value) -> Axes:
        return tuple(axis for axis in _axes(x) if axis not in reached)

    for role, x in (("value", value), ("mask", mask)):
        if op is ops.write and beyond(x):
            raise AxisError(
                f"The {role} has axes {show_axes(_axes(x))}, but this write to {memory} only "
                f"spans {show_axes(reached)}. Reduce over {', '.join(beyond(x))}, or add a mapping."
            )
    if beyond(mask):
        value, mask = choose(mask, value, 0), as_value(True)
    if extra := beyond(value):
        value = _emit(ops.reduce, convert(value, widened(value.dtype)), ops.add, extra)
    _emit(op, memory._node, indices, convert(value, memory.dtype), mask)


def write(value: Any, memory: Memory, mapping: IndexMapping = None, *, mask: Any = None) -> None:
    """Stores a tile, cast to the memory's dtype, where it is in range and `mask` is true."""
    _store(ops.write, value, memory, mapping, mask)


def atomic_add(
    value: Any, memory: Memory, mapping: IndexMapping = None, *, mask: Any = None
) -> None:
    """Adds a tile to what the memory holds, where `mask` is true. Colliding elements all count."""
    if isinstance(memory, Memory) and memory.dtype not in (f32, i32, i64):
        raise DTypeError(
            f"atomic_add needs an f32, i32 or i64 memory, but {memory} is "
            f"{DTYPE_NAMES[memory.dtype]}. Accumulate in one of those and convert afterwards."
        )
    _store(ops.atomic_add, value, memory, mapping, mask)


# Control


def iterate(
    axis: sympy.Symbol,
    init_args: Sequence[Any] = (),
    *,
    start: Any = 0,
    stop: Any = None,
    where: Any = None,
) -> Callable[[Callable[..., Any]], Any]:
    """Decorates a loop's body, which runs once per tile of `axis`. Its name becomes the results.

    The body takes and returns one value per entry of `init_args`. Positions outside [start, stop)
    are padding. Tiles in which `where` is false throughout may be skipped; the body still masks.
    """
    tracer, line = current(), author_location()
    name = tracer.axis(axis)
    if name not in tracer.division.tiled:
        raise AxisError(f"Cannot iterate over {name}. Give it a TilingConstraint({name}) alone.")
    if name in tracer.loops:
        raise AxisError(f"This is already inside a loop over {name}. Use a second axis.")
    if not isinstance(init_args, list | tuple):
        raise DTypeError(f"init_args is a list of starting values, not {init_args!r}.")
    bounds = [
        tracer.place(_scalar(_integer(bound, role), role)._traced)
        for role, bound in (("start", start), ("stop", axis if stop is None else stop))
    ]
    inits = tuple(tracer.place(as_value(init)._traced) for init in init_args)

    def update(returned: Any, init: fx.Node, position: int) -> fx.Node:
        value = as_value(returned)
        if value._weak and promoted(value, Value(init)) == ops.dtype(init):
            value = convert(value, ops.dtype(init))
        value = spread(value, list(ops.axes(init)))
        if (found := value._traced.meta["type"]) != init.meta["type"]:
            raise (DTypeError if found.axes == ops.axes(init) else AxisError)(
                f"The loop over {name} starts its value {position} as {init.meta['type']}, but the "
                f"body returns {found}. Cast or reduce the result, or change init_args.",
                line,
            )
        return tracer.place(value._traced)

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            inspect.signature(function).bind(*inits)
        except TypeError:
            message = f"The body must take one argument for each of the {len(inits)} init_args."
            raise TraceError(message, line) from None
        with tracer.region(name) as body:
            carried = [Value(tracer.builder.parameter("carried", x.meta["type"])) for x in inits]
            if where is not None:
                _emit(ops.matters, as_value(where))
            returned = function(*carried)
            if not isinstance(returned, list | tuple):
                returned = () if returned is None else (returned,)
            if len(returned) != len(inits):
                raise TraceError(
                    f"The loop over {name} has {len(inits)} init_args, but its body returns "
                    f"{len(returned)} values. Return one for each.",
                    line,
                )
            tracer.builder.finish([update(x, inits[n], n) for n, x in enumerate(returned)])
        node = tracer.emit(ops.iterate, name, *bounds, inits, body)
        results = tuple(_emit(ops.result, node, position) for position in range(len(inits)))
        return results[0] if len(results) == 1 else results or None

    return decorate


def conditional(condition: Any) -> Callable[[Callable[[], None]], None]:
    """Decorates a function without arguments, whose stores happen if the scalar is true."""
    tracer, test = current(), _scalar(convert(condition, i1), "The condition")

    def decorate(function: Callable[[], Any]) -> None:
        with tracer.region() as body:
            if function() is not None:
                raise TraceError("A conditional returns nothing. Choose values with lw.select.")
            tracer.builder.finish()
        _emit(ops.conditional, test, body)

    return decorate


# Values


def self_index(axis: sympy.Symbol) -> Value:
    """Each element's position along `axis`, as i64."""
    return _emit(ops.self_index, current().axis(axis))


def tile_index(axis: sympy.Symbol) -> Value:
    """The number of the workgroup's tile along `axis`, or of the loop's step, as an i64 scalar."""
    tracer = current()
    if (name := tracer.axis(axis)) not in (*tracer.division.workgroup, *tracer.loops):
        raise AxisError(
            f"There is no tile of {name} to number here. Give it a WorkgroupConstraint, or ask "
            f"inside lw.iterate({name})."
        )
    return _emit(ops.tile_index, name)


def apply_expr(value: Any, function: Callable[..., Any]) -> Value:
    """Applies a function written with sympy to a value, or to a list of values."""
    values = [as_value(x) for x in (value if isinstance(value, list | tuple) else [value])]
    dummies = [sympy.Dummy(integer=is_integer(x.dtype) or None, real=True) for x in values]
    result = substitute(function(*dummies), dict(zip(dummies, values)))
    if isinstance(result, Recorder):
        return result
    return spread(result, list(union(*map(_axes, values))))


def cast(value: Any, dtype: torch.dtype) -> Value:
    """Converts a value. Floats truncate towards zero when they become integers."""
    return convert(value, dtype)


def bitcast(value: Any, dtype: torch.dtype) -> Value:
    """The value's bits as another dtype of the same width."""
    return reinterpret(value, dtype)


def broadcast(value: Any, *axes: Any) -> Value:
    """Repeats a value along the axes, given one by one or as a list, that it lacks."""
    return spread(as_value(value), _names(axes))


def select(condition: Any, a: Any, b: Any) -> Value:
    """`a` where the condition holds and `b` elsewhere."""
    return choose(condition, a, b)


def shortcut(condition: Any) -> Value:
    """Whether a loop may take a shortcut that is right wherever `condition` holds.

    The loop is copied, so a `select` on it costs nothing. A target may never take it. A condition
    on the loop's position is taken in the steps where it holds throughout the tile.
    """
    return _emit(ops.shortcut, as_value(condition))


def mma(a: Any, b: Any, acc: Any) -> Value:
    """`acc + a * b`, summed in f32 over every axis that both operands have and `acc` lacks."""
    a, b, acc = as_value(a), as_value(b), as_value(acc)
    dtype = promoted(a, b)
    if not (dtype.is_floating_point and acc.dtype.is_floating_point):
        raise DTypeError(
            f"mma multiplies floats, but got {a!r}, {b!r} and {acc!r}. Convert with lw.cast first."
        )
    if not (a.dtype in FLOAT8 and b.dtype in FLOAT8):
        a, b = convert(a, dtype), convert(b, dtype)
    return convert(_emit(ops.mma, a, b, convert(acc, f32)), acc.dtype)


def _names(axes: Sequence[Any]) -> list[str]:
    listed = axes[0] if len(axes) == 1 and isinstance(axes[0], list | tuple) else axes
    return [current().axis(axis) for axis in listed]


def _reduce(combine: ops.Op, operand: Any, axes: Sequence[Any]) -> Value:
    value = as_value(operand)
    dtype = i64 if combine is ops.add and not value.dtype.is_floating_point else value.dtype
    dtype = computed(dtype)
    over = union(_names(axes) or _axes(value))
    if not over:
        return convert(value, dtype)
    return convert(_emit(ops.reduce, convert(value, widened(dtype)), combine, over), dtype)


def sum(value: Any, *axes: Any) -> Value:
    """Sums the current tile over `axes`, or over all its axes. Integers sum as i64."""
    return _reduce(ops.add, value, axes)


def max(value: Any, *axes: Any) -> Value:
    """The current tile's largest element along `axes`, or along all its axes."""
    return _reduce(ops.maximum, value, axes)


def min(value: Any, *axes: Any) -> Value:
    """The current tile's smallest element along `axes`, or along all its axes."""
    return _reduce(ops.minimum, value, axes)


def argmax(value: Any, axis: sympy.Symbol) -> Value:
    """The first position along `axis` of the current tile's largest element, or of a NaN."""
    value = as_value(value)
    best = value == _reduce(ops.maximum, value, [axis])
    best = best | (value != value) if value.dtype.is_floating_point else best
    return min(choose(best, self_index(axis), ops.identity(ops.minimum, i64)), axis)


def cumsum(value: Any, axis: sympy.Symbol, *, reverse: bool = False) -> Value:
    """Running sums along `axis` in the current tile, from its start or its end. Dtypes as `sum`."""
    value = as_value(value)
    dtype = computed(value.dtype) if value.dtype.is_floating_point else i64
    wide = convert(value, widened(dtype))
    return convert(_emit(ops.cumsum, wide, current().axis(axis), bool(reverse)), dtype)


def clamp(value: Any, low: Any, high: Any) -> Value:
    """`minimum(maximum(value, low), high)`. A bound of None is no bound."""
    value = as_value(value) if low is None else arithmetic(ops.maximum, value, low)
    return value if high is None else arithmetic(ops.minimum, value, high)


def exported(op: ops.Elementwise) -> Callable[..., Value]:
    """The op as kernels call it."""

    def unary(value: Any) -> Value:
        return arithmetic(op, value)

    def several(a: Any, b: Any, *others: Any) -> Value:
        if 2 + len(others) != op.arity:
            raise TraceError(f"{op} takes {op.arity} values, not {2 + len(others)}.")
        return arithmetic(op, a, b, *others)

    found: Any = unary if op.arity == 1 else several
    found.__name__ = found.__qualname__ = op.name
    found.__module__, found.__doc__ = "lorawave", op.doc
    return found
