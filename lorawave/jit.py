"""`lw.kernel` and `lw.compile`: ties tracing, compiling and launching together."""

from __future__ import annotations

import copy
import dataclasses
import functools
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import sympy
import torch
from torch import Tensor

from lorawave.codegen import targets
from lorawave.compiled import INTERPRETER, CompiledKernel, describe, emulation
from lorawave.dsl.constraints import Constraint, is_count
from lorawave.dsl.definition import Definition
from lorawave.dsl.errors import ArgumentError, DefinitionError
from lorawave.dsl.graph import SMALL, Program
from lorawave.dsl.types import Const, MemoryType
from lorawave.runtime.binding import Call, Interface, check_tensor, specialize
from lorawave.runtime.launch import target_of

T = TypeVar("T")
_ALIKE = (float, tuple)
_REMEMBERED = 512  # Traces, variants and prepared calls, each, for one kernel.


def _remember(table: dict[Any, T], key: Hashable, make: Callable[[], T]) -> T:
    if (found := table.get(key)) is None:
        found = table[key] = make()
        if len(table) > _REMEMBERED:
            table.pop(next(iter(table)), None)
    return found


class Kernel:
    """A kernel. Calling it compiles for the tensors' device if need be, and launches."""

    def __init__(self, definition: Definition) -> None:
        functools.update_wrapper(self, definition.function)
        self._definition = definition
        self._tunings: tuple[tuple[str | None, dict[str, int]], ...] = ()
        self._forget()

    def _forget(self) -> None:
        self._programs: dict[Hashable, Program] = {}
        self._variants: dict[Hashable, CompiledKernel] = {}
        self._prepared: dict[Hashable, Callable[[Sequence[Any]], None]] = {}

    def __repr__(self) -> str:
        return f"<Kernel {self._definition.name}>"

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._run(args, kwargs, None)

    def tuned(self, tiles: Mapping[sympy.Symbol, int], target: str | None = None) -> Kernel:
        """A copy with these tile sizes, by axis or by tile symbol, on one target or on all."""
        asked = self._definition.division.tile_sizes
        chosen: dict[str, int] = {}
        for symbol, size in tiles.items():
            axes = [axis for axis, tile in asked.items() if str(symbol) == axis or symbol == tile]
            if not axes or not is_count(size):
                raise DefinitionError(
                    f"Cannot set the tile size of {symbol} to {size!r}. Give a positive integer "
                    f"for one of the constrained axes ({', '.join(asked)}) or their tile symbols."
                )
            chosen |= dict.fromkeys(axes, size)
        other = copy.copy(self)
        other._tunings += ((target and targets.named(target).name, chosen),)
        other._forget()
        return other

    def _run(
        self, args: Sequence[Any], kwargs: dict[str, Any], pinned: CompiledKernel | None
    ) -> None:
        """Calls that agree in `key` pass the same checks, and differ in addresses and scalars."""
        values = self._ordered(args, kwargs)
        key: list[Any] = [emulation.target, pinned]
        try:
            for value, kind in zip(values, self._definition.kinds.values()):
                if isinstance(value, Tensor) and kind is not Const:
                    key += (
                        value.dtype,
                        value.shape,
                        value.stride(),
                        value.device,
                        value.data_ptr() & 15,
                        value.is_neg(),
                    )
                elif kind is float or (
                    kind is int and type(value) is int and -SMALL < value < SMALL
                ):
                    key.append(type(value))
                elif kind is int and type(value) is int:
                    key.append(-(1 << 63) <= value < 1 << 64)
                else:
                    # 0.0 equals -0.0, and (1,) equals (1.0,), but they trace differently.
                    key.append((type(value), value, isinstance(value, _ALIKE) and repr(value)))
            run = self._prepared.get(tuple(key))
        except (TypeError, RuntimeError):  # An unhashable argument, or a tensor with no strides.
            self._bind(values)
            raise
        (run or _remember(self._prepared, tuple(key), lambda: self._prepare(values, pinned)))(
            values
        )

    def _ordered(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
        if not kwargs and len(args) == len(self._definition.kinds):
            return args
        try:
            bound = self._definition.signature.bind(*args, **kwargs)
        except TypeError as error:
            names = ", ".join(self._definition.kinds)
            raise ArgumentError(
                f"'{self._definition.name}' takes the arguments {names}: {error}."
            ) from None
        bound.apply_defaults()
        return list(bound.arguments.values())

    def _prepare(
        self, values: Sequence[Any], pinned: CompiledKernel | None
    ) -> Callable[[Sequence[Any]], None]:
        program, constants, call = self._bind(values)
        if pinned is not None:
            if list(map(describe, constants.items())) != list(
                map(describe, pinned._constants.items())
            ):
                raise ArgumentError(
                    f"'{program.name}' was compiled with {dict(pinned._constants)}, "
                    f"not {constants}."
                )
            Interface.of(pinned._program).bind(call.tensors | call.scalars, pinned._spec.sizes)
        emulated = emulation.target if emulation.applies(call.device) else None
        target = pinned.target if pinned else emulated or target_of(call.device)
        names = list(self._definition.kinds)
        tensors, scalars, written = (
            [names.index(x) for x in group]
            for group in (call.tensors, call.scalars, program.written)
        )
        if not any(values[n].numel() for n in written):
            return lambda values: None
        compiled = self._variant(program, constants, call, target)
        launch = compiled._launcher(call).prepare(call)

        def run(values: Sequence[Any]) -> None:
            launch([values[n] for n in tensors], [values[n] for n in scalars])
            torch._C._increment_version([values[n] for n in written])
            if emulated:
                emulation.launched.append(compiled)

        return run

    def _bind(self, values: Sequence[Any]) -> tuple[Program, dict[str, Any], Call]:
        """Checks a call's arguments, and traces the kernel for them."""
        definition, dtypes, constants = self._definition, {}, {}
        named = dict(zip(definition.kinds, values))
        for name, kind in definition.kinds.items():
            value = named[name]
            if value is None or kind in (bool, Const):
                constants[name] = _constant(definition.name, name, value, kind)
            elif isinstance(kind, MemoryType):
                check_tensor(definition.name, name, value, kind)
                dtypes[name] = value.dtype
        key = tuple(dtypes.items()), tuple((k, v, repr(v)) for k, v in constants.items())
        program = _remember(self._programs, key, lambda: definition.trace(dtypes, constants))
        return program, constants, Interface.of(program).bind(named, {})

    def _variant(
        self, program: Program, constants: dict[str, Any], call: Call, target: str
    ) -> CompiledKernel:
        spec = specialize(call, program.held, alignment_matters=target in targets.GPUS)

        def make() -> CompiledKernel:
            sizes = dict(program.division.tile_sizes)
            for where, tiles in self._tunings:
                sizes |= tiles if where in (None, target) else {}
            tuned = dataclasses.replace(
                program, division=dataclasses.replace(program.division, tile_sizes=sizes)
            )
            return CompiledKernel(self, tuned, constants, spec, target)

        return _remember(self._variants, (program.graph, repr(spec), target), make)


def _constant(kernel: str, name: str, value: Any, kind: Any) -> Any:
    problem = f"The compile-time argument '{name}' of '{kernel}'"
    if kind is bool and not isinstance(value, bool | None):
        raise ArgumentError(f"{problem} must be a bool, not {type(value).__name__}.")
    try:
        hash([] if isinstance(value, Tensor) else value)
    except TypeError:
        raise ArgumentError(
            f"{problem} must be immutable, such as a number, a tuple or a function, "
            f"not {type(value).__name__}."
        ) from None
    return value


def kernel(
    constraints: Sequence[Constraint] = (), *, exact: bool = False
) -> Callable[[Callable[..., None]], Kernel]:
    """Decorates a function as a kernel. `exact` forbids approximate division and fused rounding."""
    if not isinstance(constraints, list | tuple):
        raise DefinitionError("lw.kernel takes a list of constraints: write @lw.kernel([...]).")
    scope = sys._getframe(1).f_locals  # For annotations that Python keeps as strings.
    return lambda function: Kernel(Definition(function, constraints, exact, scope))


def compile(
    kernel: Kernel, /, *args: Any, target: str | None = None, **kwargs: Any
) -> CompiledKernel:
    """Compiles for example arguments without running. The target defaults to the tensors' own."""
    if not isinstance(kernel, Kernel):
        raise ArgumentError(
            f"lw.compile takes a function decorated with @lw.kernel, not {kernel!r}."
        )
    program, constants, call = kernel._bind(kernel._ordered(args, kwargs))
    if target is None:
        target = "cpu" if call.device.type == "meta" else target_of(call.device)
    return kernel._variant(
        program, constants, call, target if target == INTERPRETER else targets.named(target).name
    )
