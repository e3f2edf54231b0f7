"""The Python source that a kernel is translated into."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from lorawave.dsl.errors import Location
from lorawave.emulators.lanes.values import DType, select


class Variable(NamedTuple):
    """A value of the generated code. `length` is None for a scalar."""

    code: str
    dtype: DType
    length: int | None = None

    def __str__(self) -> str:
        return self.code

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * (self.length or 1)


def listed(items: Sequence[object]) -> str:
    """Code for a tuple, which also serves as the target of an assignment."""
    return "(" + "".join(f"{item}, " for item in items) + ")"


class Source:
    """Collects the body of `def kernel(team)`, a generator that yields whenever it must wait."""

    def __init__(self) -> None:
        self.sites: dict[Location | None, int] = {None: 0}
        self._lines = ["def kernel(team):", " yield from ()"]
        self._depth = 1
        self._numbers = itertools.count()
        self._globals: dict[str, Any] = {}
        self._names: dict[int, str] = {}

    def fresh(self) -> str:
        return f"v{next(self._numbers)}"

    def refer(self, thing: object) -> str:
        """The name by which the generated code reaches a Python object."""
        if id(thing) not in self._names:
            name = self._names[id(thing)] = f"g{len(self._names)}"
            self._globals[name] = thing
        return self._names[id(thing)]

    def call(self, function: Callable[..., Any], *arguments: object) -> str:
        """Code for a call. Each argument is code, or prints as code."""
        return f"{self.refer(function)}({', '.join(map(str, arguments))})"

    def view(self, code: object, dtype: DType) -> str:
        return f"({code}).view({self.refer(dtype)})"

    def astype(self, code: object, dtype: DType) -> str:
        return f"({code}).astype({self.refer(dtype)})"

    def line(self, text: str) -> None:
        self._lines.append(" " * self._depth + text)

    def let(self, code: str) -> str:
        """A name for the value of `code`."""
        if code.isidentifier():
            return code
        name = self.fresh()
        self.line(f"{name} = {code}")
        return name

    def assign(self, names: Sequence[str], values: Sequence[object]) -> None:
        if names:
            self.line(f"{listed(names)} = {listed(values)}")

    def mark(self, location: Location | None) -> None:
        """Blames `location` for whatever goes wrong next."""
        self.line(f"team.site = {self.sites.setdefault(location, len(self.sites))}")

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(head + ":")
        self._depth += 1
        start = len(self._lines)
        yield
        if len(self._lines) == start:
            self.line("pass")
        self._depth -= 1

    def branch(
        self,
        condition: str,
        then: Callable[[], Sequence[object]],
        otherwise: Callable[[], Sequence[object]],
    ) -> list[str]:
        """Runs each side with the threads that take it, and merges the values they return."""
        outer, taken, others = self.let("team.active"), self.fresh(), self.fresh()
        self.line(f"{taken}, {others} = {outer}.split({condition})")
        with self.block(f"if {taken}"):
            self.line(f"team.active = {taken}")
            values = then()
            results = [self.fresh() for _ in values]
            self.assign(results, values)
        with self.block(f"if {others}"):
            self.line(f"team.active = {others}")
            values = otherwise()
            if results:
                merged = self.call(_merge, taken, listed(results), listed(values))
                self.line(f"{listed(results)} = {merged} if {taken} else {listed(values)}")
        self.line(f"team.active = {outer}")
        return results

    def compile(self) -> Callable[..., Any]:
        namespace = dict(self._globals)
        exec(compile("\n".join(self._lines), "<emulated kernel>", "exec"), namespace)
        return namespace["kernel"]


def _merge(taken: Any, firsts: Sequence[Any], seconds: Sequence[Any]) -> list[Any]:
    return [select(taken.mask, a, b) for a, b in zip(firsts, seconds)]
