"""`lw.kernel` and `lw.compile`: ties tracing, compiling and launching together."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import sympy
import torch
from torch import Tensor

from lorawave.codegen import targets
from lorawave.codegen.abi import Specialization
from lorawave.codegen.chooser import Chooser
from lorawave.compiled import INTERPRETER, CompiledKernel, describe, emulation
from lorawave.dsl.captures import Captures
from lorawave.dsl.constraints import MAX_TILE, Constraint, is_count, is_tile_size
from lorawave.dsl.definition import Definition
from lorawave.dsl.errors import ArgumentError, DefinitionError
from lorawave.dsl.graph import Program
from lorawave.dsl.sized import axis_name, is_axis
from lorawave.dsl.sizes import operators_held
from lorawave.dsl.types import Const, MemoryType
from lorawave.passes.split import SplitDefinition
from lorawave.runtime import overlap
from lorawave.runtime.binding import Call, Interface, check_tensor, specialize, takes_tf32
from lorawave.runtime.handles import handle_for
from lorawave.runtime.launch import Launch, target_of
from lorawave.runtime.private import increment_versions, matmul_precision
from lorawave.runtime.signatures import (
    BySignature,
    Fingerprint,
    addresses,
    fingerprint,
    picker,
    remember,
)
from lorawave.runtime.tuning import Tuning, applied, processors, stored_for

interceptor: ContextVar[Callable[[Kernel, Sequence[Any]], None] | None] = ContextVar(
    "interceptor", default=None
)
"""If set, it is called with a kernel and its arguments in place of each launch."""


@contextlib.contextmanager
def intercepted(launch: Callable[[Kernel, Sequence[Any]], None] | None) -> Iterator[None]:
    token = interceptor.set(launch)
    try:
        with operators_held():
            yield
    finally:
        interceptor.reset(token)


class Selection(NamedTuple):
    """A checked call, and the code for it, which may still be compiling."""

    compiled: CompiledKernel
    call: Call
    emulated: bool

    def launch(self, may_overlap: bool) -> Launch:
        """`may_overlap` says whether an input can share memory with an output."""
        compiled, call, launcher = self.compiled, self.call, self.compiled._launcher(self.call)
        if may_overlap:
            launch = overlap.prepare(launcher, call, compiled._program.in_place)
        else:
            launch = launcher.prepare(call)

        def listed(*arguments: Any) -> None:
            launch(*arguments)
            emulation.launched.append(compiled)

        return listed if self.emulated else launch


class _Prepared(NamedTuple):
    launch: Launch
    scalars_of: Callable[[Sequence[Any]], Any]
    written_of: Callable[[Sequence[Any]], Any]


class Kernel:
    """A kernel. Calling it compiles for the tensors' device if need be, and launches."""

    def __init__(self, definition: Definition) -> None:
        functools.update_wrapper(self, definition.function)
        self._definition, self._handle = definition, handle_for(self)
        self._tunings: tuple[Tuning, ...] = ()
        self._origin: tuple[Kernel, tuple[Any, ...]] | None = None  # What `split` was called with.
        self._fingerprints: dict[Hashable, Fingerprint] = {}
        self._programs: dict[Any, tuple[Program, Interface]] = {}
        self._choosers: dict[Hashable, tuple[Program, Chooser]] = {}
        self._variants: dict[Hashable, CompiledKernel] = {}
        self._prepared: BySignature[_Prepared] = BySignature()
        self._captures: Captures | None = None

    def __repr__(self) -> str:
        return f"<Kernel {self._definition.name}>"

    def __reduce__(self) -> Any:
        """Pickles by name, as a function does, so that a spawned worker can be handed a kernel."""
        if self._origin is not None:
            whole, arguments = self._origin
            return whole.split, arguments, {"_tunings": self._tunings}
        function = self._definition.function
        named = getattr(sys.modules.get(function.__module__), function.__qualname__, self)
        if named is not self and getattr(named, "_definition", None) is self._definition:
            return named._with, (self._tunings,)
        return function.__qualname__

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        compiler = torch.compiler
        if compiler.is_compiling() and (compiler.is_dynamo_compiling() or not interceptor.get()):
            from lorawave.compiling import launch

            return launch(self, self._definition.flatten(args, kwargs))
        self._run(args, kwargs, None)

    def __getitem__(self, grid: Any) -> NoReturn:
        raise ArgumentError(
            f"A kernel takes no grid: call {self._definition.name}(...). Each WorkgroupConstraint "
            "gives the grid an axis, whose size comes from the tensors."
        )

    def tuned(
        self,
        tiles: Mapping[sympy.Symbol, int] | str | os.PathLike[str] | None = None,
        target: str | None = None,
        *,
        stages: int | None = None,
        waves: int | None = None,
    ) -> Kernel:
        """A copy with these tile sizes, by axis or by tile symbol, on one target or on all.

        `stages` and `waves` are hints for a GPU. A tuning file may take the place of everything.
        """
        if isinstance(tiles, str | os.PathLike):
            if (target, stages, waves) != (None, None, None):
                raise DefinitionError("A tuning file comes alone. Call tuned again for the rest.")
            return self._with([*self._tunings, *stored_for(self._definition, Path(tiles))])
        for name, count in (("stages", stages), ("waves", waves)):
            if count is not None and not is_count(count):
                raise DefinitionError(f"{name} is {count!r}. Give a positive integer, or None.")
        asked = self._definition.division.tile_sizes
        chosen: dict[str, int] = {}
        for symbol, size in (tiles or {}).items():
            label = axis_name(symbol) if is_axis(symbol) else symbol
            axes = [axis for axis, tile in asked.items() if label == axis or symbol == tile]
            if not axes or not is_tile_size(size):
                raise DefinitionError(
                    f"Cannot set the tile size of {symbol} to {size!r}. Give a positive integer "
                    f"up to {MAX_TILE} for one of the constrained axes ({', '.join(asked)}) or "
                    "their tile symbols."
                )
            chosen |= dict.fromkeys(axes, size)
        name, target = self._definition.name, target and targets.checked(target)
        tuning = Tuning(name, target, tiles=chosen, stages=stages, waves=waves)
        return self._with([*self._tunings, tuning])

    def split(self, axis: sympy.Symbol, outer: sympy.Symbol, size: int | None = None) -> Kernel:
        """A copy for tensors that hold `axis` in blocks, as two dimensions: `outer`, then `axis`.

        With `size`, every block has that many elements, which is compiled in.
        """
        if not (isinstance(axis, sympy.Symbol) and isinstance(outer, sympy.Symbol)):
            raise DefinitionError(f"split takes two axes, not {axis!r} and {outer!r}.")
        if size is not None and not is_count(size):
            raise DefinitionError(f"size is {size!r}. Give a positive integer, or None.")
        other = Kernel(SplitDefinition(self._definition, axis.name, outer.name, size))
        other._tunings, other._origin = self._tunings, (self, (axis, outer, size))
        return other

    def _with(self, tunings: Sequence[Tuning]) -> Kernel:
        other = Kernel(self._definition)
        other._tunings, other._origin = tuple(tunings), self._origin
        return other

    def _run(
        self, args: Sequence[Any], kwargs: dict[str, Any], pinned: CompiledKernel | None
    ) -> None:
        values = args  # If their types are known, they are flat already.
        if kwargs or (identify := self._fingerprints.get(tuple(map(type, args)))) is None:
            values = self._definition.flatten(args, kwargs)
            types, kinds = tuple(map(type, values)), self._definition.kinds.values()
            identify = remember(self._fingerprints, types, lambda: fingerprint(kinds, types))
        if (intercept := interceptor.get()) is not None:
            return intercept(self, values)
        if self._captures is not None:
            self._follow_captures()
        own, tensors = identify(values)
        facts, at = (own, emulation.target, pinned, matmul_precision()), addresses(tensors)
        launch, scalars_of, written_of = self._prepared.get(facts, tensors, at) or (
            self._prepared.find(facts, tensors, functools.partial(self._prepare, values, pinned))
        )
        launch(tensors, at or (), scalars_of(values))
        increment_versions(written_of(values))

    def _follow_captures(self) -> None:
        if self._captures is not None and self._captures.changed():
            self._programs, self._prepared, self._captures = {}, BySignature(), None

    def _prepare(self, values: Sequence[Any], pinned: CompiledKernel | None) -> _Prepared:
        if (selection := self._select(values, pinned)) is None:
            return _Prepared(lambda *_: None, picker([]), picker([]))
        names, groups = (
            list(self._definition.kinds),
            (selection.call.scalars, selection.call.written),
        )
        pickers = [picker([names.index(x) for x in group]) for group in groups]
        return _Prepared(selection.launch(True), *pickers)

    def _select(self, values: Sequence[Any], pinned: CompiledKernel | None) -> Selection | None:
        """None if the call has nothing to write."""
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
        if call.writes_nothing:
            return None
        compiled = self._variant(program, constants, call, target, pinned)
        return Selection(compiled, call, bool(emulated))

    def _bind(self, values: Sequence[Any]) -> tuple[Program, dict[str, Any], Call]:
        """Checks a call's arguments, and traces the kernel for them."""
        definition, dtypes, constants = self._definition, {}, {}
        named = dict(zip(definition.kinds, values))
        for name, kind in definition.kinds.items():
            value = named[name]
            if value is None or kind in (bool, Const):
                constants[name] = value
            elif isinstance(kind, MemoryType):
                if not (isinstance(value, Tensor) and value.dtype in kind.dtypes):
                    check_tensor(definition.name, name, value, kind)
                dtypes[name] = value.dtype
        program, interface = self._traced(dtypes, constants)
        return program, constants, interface.bind(named, {})

    def _traced(
        self, dtypes: Mapping[str, torch.dtype], constants: Mapping[str, Any]
    ) -> tuple[Program, Interface]:
        self._follow_captures()
        definition = self._definition
        for name, value in constants.items():
            _check_constant(definition.name, name, value, definition.kinds[name])
        for name, dtype in dtypes.items():
            kind: Any = definition.kinds[name]
            if dtype not in kind.dtypes:
                example = torch.empty([0] * len(kind.axes), dtype=dtype, device="meta")
                check_tensor(definition.name, name, example, kind)
        key = frozenset(dtypes.items()), frozenset((k, v, repr(v)) for k, v in constants.items())

        def trace() -> tuple[Program, Interface]:
            program = definition.trace(dtypes, constants)
            given = [x for _, fixed in (*self._programs, key) for _, x, _ in fixed]
            self._captures = Captures([definition.function, *given]) or None
            return program, Interface.of(program)

        return remember(self._programs, key, trace)

    def _variant(
        self,
        program: Program,
        constants: dict[str, Any],
        call: Call,
        target: str,
        pinned: CompiledKernel | None = None,
    ) -> CompiledKernel:
        tf32 = pinned._spec.tf32 if pinned else takes_tf32(program, target)
        spec = specialize(call, program.held, target in targets.GPUS, tf32)
        tuned, chooser = self._tuned(program, spec, target, call.sizes)
        chosen = chooser.choose(call.sizes, processors(call.device, target))

        def compiled() -> CompiledKernel:
            return CompiledKernel(self, tuned, constants, chosen, target)

        key = chooser, *chosen.tiles.values(), *chosen.bounds.values()
        return remember(self._variants, key, compiled)

    def _tuned(
        self, program: Program, spec: Specialization, target: str, sizes: Mapping[str, int]
    ) -> tuple[Program, Chooser]:
        """With the tunings for these sizes, and with what chooses the remaining tiles."""
        fitting = self._fitting(program, target, sizes)

        def make() -> tuple[Program, Chooser]:
            return (tuned := applied(program, fitting)), Chooser(tuned, spec, target)

        assumed = (
            *spec.sizes.values(),
            *spec.storage.values(),
            spec.wide,
            spec.contiguous,
            spec.tf32,
        )
        return remember(self._choosers, (program.graph, target, assumed, *map(id, fitting)), make)

    def _fitting(self, program: Program, target: str, sizes: Mapping[str, int]) -> list[Tuning]:
        return [x for x in self._tunings if x.fits(program, target, sizes)]

    def _with_tunings(self, program: Program, target: str, sizes: Mapping[str, int]) -> Program:
        return applied(program, self._fitting(program, target, sizes))


def _check_constant(kernel: str, name: str, value: Any, kind: Any) -> None:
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


def kernel(
    constraints: Sequence[Constraint] = (),
    *,
    sizes: Mapping[sympy.Symbol, Any] | None = None,
    exact: bool = False,
) -> Callable[[Callable[..., None]], Kernel]:
    """Decorates a function as a kernel. `exact` forbids approximate division and fused rounding.

    `sizes` gives axes a number, or an expression of other axes. No tensor needs to have them.
    """
    if not isinstance(constraints, list | tuple):
        raise DefinitionError("lw.kernel takes a list of constraints: write @lw.kernel([...]).")
    scope = sys._getframe(1).f_locals  # For annotations that Python keeps as strings.
    return lambda function: Kernel(Definition(function, constraints, exact, scope, sizes))


def compile(
    kernel: Kernel, /, *args: Any, target: str | None = None, **kwargs: Any
) -> CompiledKernel:
    """Compiles for example arguments without running. The target defaults to the tensors' own."""
    if not isinstance(kernel, Kernel):
        raise ArgumentError(
            f"lw.compile takes a function decorated with @lw.kernel, not {kernel!r}."
        )
    program, constants, call = kernel._bind(kernel._definition.flatten(args, kwargs))
    if target is None:
        target = "cpu" if call.device.type == "meta" else target_of(call.device)
    return kernel._variant(
        program, constants, call, target if target == INTERPRETER else targets.checked(target)
    ).wait()
