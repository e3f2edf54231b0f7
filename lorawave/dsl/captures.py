"""What a kernel's Python code takes from outside its arguments, to notice when that has changed.

A trace fixes the numbers that it meets. This follows the ways to them: variables of enclosing
scopes, globals, the functions that those hold, and the attributes and items that any of it names.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import numbers
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import sympy
import torch

_LIBRARIES = {"lorawave", "torch", *sys.stdlib_module_names}
_FOLDERS = {"site-packages", "dist-packages"}
_ATOMS = numbers.Number, str, bytes, type(None), torch.dtype, numpy.generic
_MOST_OBJECTS = 10_000  # Those nearest to the kernel are followed first.
_MOST_ELEMENTS = 5_000  # Of an array. A kernel has too few ops to use more.
_GONE = object()

Getter = Callable[[], Any]


class Captures:
    """The state of all that these functions and objects can reach. False if that is nothing."""

    def __init__(self, roots: Iterable[Any]) -> None:
        roots, self._names, known = list(roots), set[str](), -1
        self._own = {
            _package(x.__module__) for x in roots if isinstance(x, FunctionType)
        } - _LIBRARIES
        while known < len(self._names):  # A function found late may name an earlier object's field.
            known = len(self._names)
            self._getters: list[Getter] = []
            self._walk(roots)
        self._values = [get() for get in self._getters]

    def __bool__(self) -> bool:
        return bool(self._getters)

    def changed(self) -> bool:
        found = [get() for get in self._getters]
        if all(map(operator.is_, found, self._values)):
            return False
        return not all(map(_same, found, self._values))

    def _walk(self, roots: list[Any]) -> None:
        waiting, seen = deque(roots), dict[int, Any]()
        while waiting and len(seen) < _MOST_OBJECTS:
            if not isinstance(x := waiting.popleft(), _ATOMS) and id(x) not in seen:
                seen[id(x)] = x
                waiting += self._parts(x)

    def _parts(self, x: Any) -> Iterator[Any]:
        if isinstance(x, torch.Tensor | numpy.ndarray):
            self._getters.append(functools.partial(_elements, x))
        elif isinstance(x, list | dict | set):
            self._getters.append(functools.partial(_items, x))
            yield from _items(x)
        elif isinstance(x, tuple):
            yield from x
        elif isinstance(x, functools.partial):
            yield from (x.func, *x.args, x.keywords)
        elif isinstance(x, MethodType):
            yield from (x.__func__, x.__self__)
        elif isinstance(x, property):
            yield x.fget
        elif isinstance(x, FunctionType) and not self._is_library(x.__globals__.get("__name__")):
            yield from self._variables(x)
        elif isinstance(x, FunctionType):  # A library's decorator, around an author's function.
            yield getattr(x, "__wrapped__", None)
        elif not isinstance(x, sympy.Basic):
            yield from self._attributes(x)

    def _variables(self, function: FunctionType) -> Iterator[Any]:
        names, scope = dict(sorted(_names(function.__code__))), function.__globals__
        self._names.update(names)
        getters = [functools.partial(scope.get, x, _GONE) for x in names if names[x] and x in scope]
        getters += [functools.partial(_contents, cell) for cell in function.__closure__ or ()]
        yield from self._watched(getters)
        yield from (function.__defaults__, function.__kwdefaults__)

    def _attributes(self, x: Any) -> Iterator[Any]:
        if isinstance(x, ModuleType | type) and self._is_fixed(x):
            return
        implied = "__init__" if isinstance(x, type) else "__call__", "__wrapped__"
        for name in sorted(self._names.union(implied)):
            found = inspect.getattr_static(x, name, None)
            if inspect.isroutine(found) or isinstance(found, property):
                yield getattr(found, "__func__", found)
            elif _attribute(x, name) is not _GONE:
                yield from self._watched([functools.partial(_attribute, x, name)])

    def _watched(self, getters: Iterable[Getter]) -> Iterator[Any]:
        for get in getters:
            if not self._is_fixed(value := get()):
                self._getters.append(get)
                yield value

    def _is_library(self, module: Any) -> bool:
        """An installed package is too large to follow, unless the kernel is part of it."""
        return _package(module) not in self._own and _is_installed(_package(module))

    def _is_fixed(self, x: Any) -> bool:
        """An axis's name is often used again for its size, which must not disturb the kernel."""
        if isinstance(x, ModuleType | type):
            return self._is_library(x.__name__ if isinstance(x, ModuleType) else x.__module__)
        return isinstance(x, sympy.Symbol)


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


@functools.cache
def _is_installed(package: str) -> bool:
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in _LIBRARIES or not _FOLDERS.isdisjoint(Path(file).parts)


def _names(code: CodeType) -> Iterator[tuple[str, bool]]:
    """Each name or string in the code, and whether it is that of a global."""
    for step in dis.get_instructions(code):
        if isinstance(name := step.argval, CodeType):
            yield from _names(name)
        elif isinstance(name, str) and name.isidentifier() and "FAST" not in step.opname:
            yield name, step.opname in ("LOAD_GLOBAL", "LOAD_NAME")


def _attribute(x: Any, name: str) -> Any:
    with contextlib.suppress(Exception):  # Its own `__getattr__` may raise anything.
        return getattr(x, name)
    return _GONE


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _GONE


class _State(tuple[Any, ...]):
    """What a container holds now."""


def _items(x: Any) -> _State:
    return _State([*x, *x.values()] if isinstance(x, Mapping) else x)


def _elements(array: Any) -> str | None:
    """A tensor on a device can only be read by waiting for it, so its version has to do."""
    if isinstance(array, torch.Tensor) and not array.is_cpu:
        return str(getattr(array, "_version", None))
    with contextlib.suppress(RuntimeError):
        if (array.size if isinstance(array, numpy.ndarray) else array.numel()) <= _MOST_ELEMENTS:
            return repr(array.tolist())
    return None


def _same(now: Any, then: Any) -> bool:
    """A name that was deleted keeps its last value."""
    if now is then or now is _GONE:
        return True
    if isinstance(now, _State):
        return len(now) == len(then) and all(map(_same, now, then))
    return isinstance(now, _ATOMS) and type(now) is type(then) and repr(now) == repr(then)
