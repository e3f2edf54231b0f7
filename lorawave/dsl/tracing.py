"""Tracing: runs a kernel's Python function on stand-ins and records a torch.fx graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.constraints import Division
from lorawave.dsl.errors import (
    AxisError,
    DefinitionError,
    KernelError,
    Location,
    TraceError,
    author_frame,
    author_location,
    raised_at,
)
from lorawave.dsl.habits import explained
from lorawave.dsl.names import Namer
from lorawave.dsl.sized import axis_name, is_axis
from lorawave.dsl.sizes import size_operators
from lorawave.dsl.types import Axes, MemoryType, TileType, union

MAX_OPS = 5000

_current: ContextVar[Tracer] = ContextVar("tracer")


@dataclass(frozen=True, eq=False)
class Deferred:
    """Arithmetic along a tiled axis, written outside the loop over that axis.

    It is recorded where it is used, which lets `where=` and the body share one expression.
    """

    op: ops.Op
    operands: tuple[Any, ...]
    meta: dict[str, Any]

    def deferred_operands(self) -> list[Deferred]:
        return [x for x in self.operands if isinstance(x, Deferred)]


Traced = fx.Node | Deferred


def current() -> Tracer:
    try:
        return _current.get()
    except LookupError:
        raise TraceError(
            "This op only works inside a function decorated with @lw.kernel."
        ) from None


class Tracer:
    """The state of one trace: the graph so far, and which loops and bodies are open."""

    def __init__(self, division: Division, memories: Mapping[str, MemoryType]) -> None:
        self.builder = g.Builder()
        self.division = division
        self.axes = union(division.rules, *(memory.axes for memory in memories.values()))
        self.loops: list[str] = []
        self.namer = Namer()
        self._open = [self.builder.graph]
        self._ops = 0

    def axis(self, symbol: Any) -> str:
        listed = f"This kernel's axes are {', '.join(self.axes)}."
        if isinstance(symbol, int) and str(symbol) not in self.axes:
            raise AxisError(f"Axes go by name, not by position, so {symbol} is none. {listed}")
        if not is_axis(symbol):
            raise AxisError(explained(f"Expected an axis made by lw.symbols, but got {symbol!r}."))
        if (name := str(axis_name(symbol))) not in self.axes:
            for axis in (a for a, size in self.division.tile_sizes.items() if str(size) == name):
                raise AxisError(f"{name} is a tile size. A value names its axis, here {axis}.")
            raise AxisError(
                f"{name} is not an axis of any Memory argument, so it has no size. {listed} "
                "lw.kernel(..., sizes={axis: size}) adds one."
            )
        return name

    def emit(self, op: ops.Op, *operands: Any) -> Traced:
        """Records an op at the author's line."""
        self._ops += 1
        if self._ops > MAX_OPS:
            raise TraceError(
                f"This kernel has more than {MAX_OPS} ops, which is the limit. Python's loops are "
                "unrolled: use lw.iterate, or split the kernel."
            )
        self.builder.location = author_location()
        self.namer.look(author_frame())
        if op.elementwise or op in (ops.self_index, ops.broadcast):
            kind = op.infer(*operands)
            if self._absent(kind.axes):
                return Deferred(op, operands, {"type": kind, "location": self.builder.location})
        return self.builder.emit(op, *self.place(operands))

    def place(self, value: Any, placed: dict[Deferred, fx.Node] | None = None) -> Any:
        """`value` with every traced operand in it as a node that is visible from here."""
        placed = {} if placed is None else placed
        if isinstance(value, Deferred):
            here = self.builder.location
            for each in [] if value in placed else g.postorder(value, Deferred.deferred_operands):
                for axis in self._absent(each.operands) if each.op is ops.self_index else ():
                    raise AxisError(
                        f"{axis} has a TilingConstraint, so it has positions only inside its loop. "
                        f"Move this into a function decorated with @lw.iterate({axis}). A tile "
                        f"that the loop carries along {axis} can only be reduced afterwards."
                    )
                operands = self.place(each.operands, placed)
                self.builder.location = each.meta["location"]
                placed[each] = self.builder.emit(each.op, *operands)
            self.builder.location = here
            return placed[value]
        if isinstance(value, fx.Node) and value.graph not in self._open:
            raise TraceError(
                f"This uses a value from {g.location(value)}, in a loop, conditional or kernel "
                "that has ended. Carry it out of a loop through init_args and the return value."
            )
        if isinstance(value, ops.Index):
            return ops.Index(self.place(value.at, placed))
        return tuple(self.place(x, placed) for x in value) if isinstance(value, tuple) else value

    @contextlib.contextmanager
    def region(self, *loop: str) -> Iterator[fx.Graph]:
        """Opens a body, in which the tiled axis `loop`, if given, exists."""
        loops = self.loops
        with self.builder.region() as inner:
            self._open.append(inner)
            self.loops = [*loops, *loop]
            try:
                yield inner
            finally:
                self._open.pop()
                self.loops = loops

    def _absent(self, axes: Axes) -> list[str]:
        return [axis for axis in axes if axis in self.division.tiled and axis not in self.loops]


class _Expander(Tracer):
    def emit(self, op: ops.Op, *operands: Any) -> Traced:
        return self.builder.expanded(op, *operands)


@contextlib.contextmanager
def building(builder: g.Builder) -> Iterator[None]:
    """Lets a pass use the language's elementwise ops, which then append to its builder."""
    tracer = _Expander(Division.of([]), {})
    tracer.builder = builder
    token = _current.set(tracer)
    try:
        yield
    finally:
        _current.reset(token)


def record(
    name: str,
    run: Callable[[dict[str, fx.Node]], Any],
    types: Mapping[str, MemoryType | TileType],
    division: Division,
    exact: bool,
    location: Location,
) -> g.Program:
    """Traces `run`, which gets a placeholder for each run-time argument in `types`."""
    tracer = Tracer(division, {k: t for k, t in types.items() if isinstance(t, MemoryType)})
    for axis in division.tile_sizes:
        if axis not in tracer.axes:
            raise DefinitionError(
                f"The constrained axis {axis} is not an axis of any Memory argument of '{name}', "
                "so it has no size. Remove the constraint, name the axis in an annotation, or size "
                f"it with lw.kernel(..., sizes={{{axis}: size}}).",
                location,
            )
    tracer.builder.location = location
    token = _current.set(tracer)
    try:
        nodes = {key: tracer.builder.parameter(key, kind) for key, kind in types.items()}
        with size_operators():
            returned = run(nodes)
    except KernelError:
        raise
    except Exception as error:
        message = explained(f"Tracing raised {type(error).__name__}: {error}")
        raise TraceError(message, raised_at(error) or location) from error
    finally:
        _current.reset(token)
    if returned is not None:
        raise TraceError(f"'{name}' returns a value. Store results with lw.write.", location)
    graph = tracer.builder.finish()
    tracer.namer.finish(graph)
    used = union(*(ops.axes(node) for node in g.walk(graph) if g.is_tile(node)))
    held = tuple(axis for axis in used if axis not in division.tile_sizes)
    return g.Program(name, graph, division, held, exact, location)


def dtype_of(traced: Traced) -> torch.dtype:
    return traced.meta["type"].dtype
