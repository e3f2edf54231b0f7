"""Structured arguments: named tuples and dataclasses, whose fields are passed one by one.

class Drop(NamedTuple):
    seed: Memory[i64]          drop: Drop    ->    drop.seed, drop.threshold
    threshold: int
"""

from __future__ import annotations

import dataclasses
import inspect
import sys
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from lorawave.dsl.errors import ArgumentError, DefinitionError


class Structure:
    """A record, or with no `kind` a function's parameters. `leaves` has dotted names."""

    def __init__(
        self,
        annotations: Mapping[str, Any],
        scope: Mapping[str, Any],
        kind: type | None = None,
        path: str = "",
        optional: bool = False,
    ) -> None:
        self.kind, self.path, self.optional = kind, path, optional
        self.fields: dict[str, Structure | None] = {}
        self.leaves: dict[str, Any] = {}
        self._records: list[tuple[int, Structure]] = []  # At any depth, each with its first leaf.
        for name, annotation in annotations.items():
            dotted = f"{path}.{name}" if path else name
            annotation = _evaluated(annotation, scope, dotted)
            inner = self.fields[name] = Structure.of(annotation, scope, dotted)
            if inner is not None:
                below = (0, inner), *inner._records
                self._records += [(len(self.leaves) + n, record) for n, record in below]
            self.leaves |= inner.leaves if inner else {dotted: annotation}
        self._tuple = kind if kind and issubclass(kind, tuple) else None
        self._absent = (None,) * len(self.fields)

    @classmethod
    def of(cls, annotation: Any, scope: Mapping[str, Any], path: str = "") -> Structure | None:
        """None unless the annotation is a record, or a record `| None`."""
        is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
        kind, *rest = typing.get_args(annotation) if is_union else [annotation]
        if not isinstance(kind, type) or rest not in ([], [type(None)]):
            return None
        if dataclasses.is_dataclass(kind):
            annotations = {field.name: field.type for field in dataclasses.fields(kind)}
        elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
            owners = [x for x in kind.__mro__ if "_fields" in vars(x)]
            annotations = dict.fromkeys(kind._fields) | inspect.get_annotations(owners[0])
        else:
            return None
        if path.count(".") > _DEEPEST:
            raise DefinitionError(f"{kind.__name__} contains itself, or is nested too deeply.")
        module = getattr(sys.modules.get(kind.__module__), "__dict__", {})
        return cls(annotations, {**scope, **module}, kind, path, bool(rest))

    def is_built(self, values: Sequence[Any]) -> bool:
        """Whether as many values as there are leaves hold records instead."""
        kinds = [inner.kind if inner else None for inner in self.fields.values()]
        return any(isinstance(value, kind) for value, kind in zip(values, kinds) if kind)

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """By leaf, from these defaults of the fields and else from those of their own fields."""
        found: dict[str, Any] = {}
        for name, inner in self.fields.items():
            if inner is not None and name in given:
                found |= dict(zip(inner.leaves, inner.flatten(inner._fields_of(given[name]))))
            elif inner is not None:
                own = inspect.signature(inner.kind or tuple).parameters.values()
                found |= inner.defaults(
                    {x.name: x.default for x in own if x.default is not x.empty}
                )
            elif name in given:
                found[f"{self.path}.{name}" if self.path else name] = given[name]
        return found

    def flatten(self, values: Sequence[Any]) -> list[Any]:
        """The leaves, from the fields' values in order. A record of None has None in each."""
        found = list(values)
        for n, inner in self._records:
            if type(record := found[n]) is not inner._tuple:
                record = inner._absent if record is None else inner._fields_of(record)
            found[n : n + 1] = record
        return found

    def _fields_of(self, record: Any) -> Sequence[Any]:
        if record is None:
            return self._absent
        if self.kind is not None and not isinstance(record, self.kind):
            raise ArgumentError(
                f"The argument '{self.path}' must be a {self.kind.__name__}, "
                f"not {type(record).__name__}."
            )
        return [getattr(record, name) for name in self.fields]

    def build(self, leaves: Sequence[Any]) -> Any:
        """The inverse of `flatten`. An optional record is None if all its leaves are."""
        values = list(leaves)
        for n, inner in reversed(self._records):
            fields = slice(n, n + len(inner.fields))
            values[fields] = [inner._made(values[fields], leaves, n)]
        return self._made(values, leaves, 0)

    def _made(self, values: list[Any], leaves: Sequence[Any], first: int) -> Any:
        if self.optional and all(x is None for x in leaves[first : first + len(self.leaves)]):
            return None
        if self._tuple:
            return tuple.__new__(self._tuple, values)
        if self.kind is None:
            return values
        record: Any = object.__new__(self.kind)  # Its own checks would not take stand-ins.
        for name, value in zip(self.fields, values):
            object.__setattr__(record, name, value)
        return record


_DEEPEST = 8


def _evaluated(annotation: Any, scope: Mapping[str, Any], name: str) -> Any:
    """`from __future__ import annotations` leaves text, which a named tuple wraps."""
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    try:
        return eval(annotation, dict(scope)) if isinstance(annotation, str) else annotation
    except NameError as error:
        raise DefinitionError(f"The parameter '{name}' has an annotation whose {error}.") from None
