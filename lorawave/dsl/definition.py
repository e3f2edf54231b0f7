"""A kernel as its author defined it: the function, its signature and its constraints."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl.constraints import Constraint, Division
from lorawave.dsl.dependence import check_writes
from lorawave.dsl.errors import ArgumentError, DefinitionError, Location
from lorawave.dsl.habits import explained
from lorawave.dsl.sized import Rule, Sized, computable, rule_of, sources, spelled
from lorawave.dsl.structure import Structure
from lorawave.dsl.tracing import record
from lorawave.dsl.types import Const, MemoryType, TileType, f32, i64
from lorawave.dsl.values import Memory, Value
from lorawave.dsl.verify import verify

Kind = MemoryType | type
_KINDS = {kind: kind for kind in (int, float, bool, Const)}
_KINDS |= {kind | None: kind for kind in _KINDS}  # type: ignore[misc]


class Definition:
    """`kinds` are the annotations: each a memory type, `int`, `float`, `bool` or `Const`.

    A structured argument has one for each of its fields, under a name such as `drop.seed`.
    """

    def __init__(
        self,
        function: Callable[..., None],
        constraints: Sequence[Constraint],
        exact: bool,
        scope: Mapping[str, Any],
        sizes: Mapping[sympy.Symbol, Any] | None = None,
    ) -> None:
        self.division = Division.of(constraints)
        if not inspect.isfunction(function):
            raise DefinitionError(f"lw.kernel decorates a Python function, not {function!r}.")
        self.function, self.name, self.exact = function, function.__name__, exact
        self.location = Location(function.__code__.co_filename, function.__code__.co_firstlineno)
        self.signature = inspect.signature(function)
        parameters = self.signature.parameters
        plain = [x.default for x in parameters.values() if x.kind != x.KEYWORD_ONLY]
        self._left_out = {  # The defaults that follow so many arguments.
            n: plain[n:]
            for n, x in enumerate(plain)
            if x is not inspect.Parameter.empty and len(plain) == len(parameters)
        }
        try:
            for name, x in parameters.items():
                if x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD):
                    raise DefinitionError(f"{self._named(name)} is variadic. Name each argument.")
            annotations = {name: x.annotation for name, x in parameters.items()}
            self._structure = Structure(annotations, {**function.__globals__, **scope})
            self.kinds = {name: self._kind(name, x) for name, x in self._structure.leaves.items()}
            self.division = replace(self.division, rules=self._rules(sizes or {}))
        except DefinitionError as error:
            raise DefinitionError(error.message, self.location) from None

    def _named(self, parameter: str) -> str:
        return f"The parameter '{parameter}' of '{self.name}'"

    def _kind(self, name: str, annotation: Any) -> Kind:
        if isinstance(annotation, MemoryType):
            return annotation
        if any(annotation == known for known in _KINDS):
            return _KINDS[annotation]
        raise DefinitionError(
            f"{self._named(name)} needs an annotation: lw.Memory[axes], int, float, bool or "
            "lw.Const, or a named tuple or dataclass of those."
        )

    def _rules(self, sizes: Mapping[sympy.Symbol, Any]) -> dict[str, Rule]:
        if not (isinstance(sizes, Mapping) and all(isinstance(x, sympy.Symbol) for x in sizes)):
            raise DefinitionError(f"sizes is a dict from axes to their sizes, not {sizes!r}.")
        memories = [x for x in self.kinds.values() if isinstance(x, MemoryType)]
        named = [*(axis for x in memories for axis in x.axes), *self.division.tile_sizes]
        rules: dict[str, Rule] = {x: x.rule for x in named if isinstance(x, Sized)}
        rules |= {axis.name: rule_of(size) for axis, size in sizes.items()}
        found = computable(rules, known := _axes(self.kinds))
        for rule in (rule for axis, rule in rules.items() if axis not in found):
            missing = min(sources(rule) - known - found.keys())
            raise DefinitionError(
                f"The size {spelled(rule)} needs that of {missing}, which is not an axis of any "
                f"Memory argument of '{self.name}'. Name {missing} alone in an annotation."
            )
        return found

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """A call's value for each of `kinds`. It may give those itself, all in order or by name."""
        if len(args) == len(self.kinds) and not kwargs and not self._structure.is_built(args):
            return args
        if not args and any("." in name for name in kwargs):
            return self._by_leaf(kwargs)
        if not kwargs and len(args) in self._left_out:
            args = *args, *self._left_out[len(args)]
        elif kwargs or len(args) != len(self.signature.parameters):
            try:
                bound = self.signature.bind(*args, **kwargs)
            except TypeError as error:
                raise self._wrong_call(str(error)) from None
            bound.apply_defaults()
            args = list(bound.arguments.values())
        return self._structure.flatten(args)

    def _by_leaf(self, given: Mapping[str, Any]) -> list[Any]:
        values = self.defaults | dict(given)
        for name in sorted(values.keys() ^ self.kinds.keys()):
            raise self._wrong_call(f"{name!r} is {'unknown' if name in values else 'missing'}")
        return [values[name] for name in self.kinds]

    @property
    def defaults(self) -> dict[str, Any]:
        """Of those of `kinds` that have one."""
        parameters = self.signature.parameters
        given = {name: x.default for name, x in parameters.items() if x.default is not x.empty}
        return self._structure.defaults(given)

    def _wrong_call(self, problem: str) -> ArgumentError:
        names = ", ".join(self.signature.parameters)
        return ArgumentError(explained(f"'{self.name}' takes the arguments {names}: {problem}."))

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
            leaves = [constants[name] if name in constants else given[name] for name in self.kinds]
            arguments = dict(zip(self.signature.parameters, self._structure.build(leaves)))
            bound = inspect.BoundArguments(self.signature, arguments)
            return self.function(*bound.args, **bound.kwargs)

        # A loop's axis may belong to optional arguments alone.
        rules = computable(self.division.rules, _axes(types))
        lapsed = {*_axes(self.kinds), *self.division.rules} - {*_axes(types), *rules}
        division = replace(self.division.without_loops(lapsed), rules=rules)
        program = record(self.name, run, types, division, self.exact, self.location)
        check_writes(program)
        verify(program, "trace")
        return program


def _axes(kinds: Mapping[str, Any]) -> set[str]:
    return {axis for kind in kinds.values() if isinstance(kind, MemoryType) for axis in kind.axes}
