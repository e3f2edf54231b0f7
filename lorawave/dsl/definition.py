"""A kernel as its author defined it: the function, its signature and its constraints."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl.constraints import Constraint, Division
from lorawave.dsl.dependence import check_writes
from lorawave.dsl.errors import DefinitionError, Location
from lorawave.dsl.tracing import record
from lorawave.dsl.types import Const, MemoryType, TileType, f32, i64
from lorawave.dsl.values import Memory, Value
from lorawave.dsl.verify import verify

Kind = MemoryType | type
_KINDS = {kind: kind for kind in (int, float, bool, Const)}
_KINDS |= {kind | None: kind for kind in _KINDS}  # type: ignore[misc]


class Definition:
    """`kinds` are the annotations: each a memory type, `int`, `float`, `bool` or `Const`."""

    def __init__(
        self,
        function: Callable[..., None],
        constraints: Sequence[Constraint],
        exact: bool,
        scope: Mapping[str, Any],
    ) -> None:
        self.division = Division.of(constraints)
        if not inspect.isfunction(function):
            raise DefinitionError(f"lw.kernel decorates a Python function, not {function!r}.")
        self.function, self.name, self.exact = function, function.__name__, exact
        self.location = Location(function.__code__.co_filename, function.__code__.co_firstlineno)
        self.signature = inspect.signature(function)
        self.kinds = {name: self._kind(p, scope) for name, p in self.signature.parameters.items()}

    def _kind(self, parameter: inspect.Parameter, scope: Mapping[str, Any]) -> Kind:
        annotation = parameter.annotation
        problem = f"The parameter '{parameter.name}' of '{self.name}'"
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise DefinitionError(f"{problem} is variadic. Name each argument.", self.location)
        if isinstance(annotation, str):  # As `from __future__ import annotations` leaves it.
            try:
                annotation = eval(annotation, self.function.__globals__, dict(scope))
            except NameError as error:
                raise DefinitionError(
                    f"{problem} has an annotation whose {error}.", self.location
                ) from None
        if isinstance(annotation, MemoryType):
            return annotation
        if any(annotation == known for known in _KINDS):
            return _KINDS[annotation]
        raise DefinitionError(
            f"{problem} needs an annotation: lw.Memory[axes], int, float, bool or lw.Const.",
            self.location,
        )

    def trace(self, dtypes: Mapping[str, torch.dtype], constants: Mapping[str, Any]) -> g.Program:
        """The graph for these memory dtypes and compile-time arguments."""
        types = {
            name: MemoryType(kind.axes, dtypes[name])
            if isinstance(kind, MemoryType)
            else TileType((), f32 if kind is float else i64)
            for name, kind in self.kinds.items()
            if name not in constants
        }

        def run(nodes: dict[str, fx.Node]) -> Any:
            given = {
                k: Memory(n) if g.is_memory(n) else Value(n, weak=True) for k, n in nodes.items()
            }
            bound = inspect.BoundArguments(self.signature, {**constants, **given})
            return self.function(*bound.args, **bound.kwargs)

        program = record(self.name, run, types, self.division, self.exact, self.location)
        check_writes(program)
        verify(program, "trace")
        return program
