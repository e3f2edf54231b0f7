"""Compiled kernels: one variant for one target, and a saved file that holds several."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from lorawave.codegen import abi, nki, targets
from lorawave.codegen.build import build
from lorawave.codegen.resources import assembled
from lorawave.codegen.tiling import specialized
from lorawave.dsl import graph as g
from lorawave.dsl.errors import ArgumentError, TargetError
from lorawave.dsl.graph import Program
from lorawave.runtime import cache
from lorawave.runtime.artifact import Artifact
from lorawave.runtime.binding import Call, Interface
from lorawave.runtime.files import write_atomically
from lorawave.runtime.launch import Launcher, target_of
from lorawave.runtime.nki import NkiModule

if TYPE_CHECKING:
    from lorawave.jit import Kernel

INTERPRETER = "interpreter"

Progress = Callable[[str, str], contextlib.AbstractContextManager[Any]]
progress: ContextVar[Progress] = ContextVar("progress", default=lambda *_: contextlib.nullcontext())
"""Called with a kernel's name and its target, for a context to hold open while it compiles."""


class _Emulation:
    """Global, not per thread: autograd may run a backward pass on a thread of its own."""

    target: str | None = None
    launched: list[CompiledKernel]

    def applies(self, device: torch.device) -> bool:
        """To CPU tensors, and to those on a GPU that can run the target's code itself."""
        return self.target is not None and (device.type == "cpu" or _runs_on(self.target, device))


emulation = _Emulation()


@contextlib.contextmanager
def emulate(target: str) -> Iterator[list[CompiledKernel]]:
    """Makes kernels on CPU tensors take `target`'s path. Gives the list of the kernels that ran."""
    if target != INTERPRETER and target not in targets.NAMES:
        raise TargetError(
            f"Unknown target {target!r}. "
            f"Emulate {INTERPRETER} or one of {', '.join(targets.NAMES)}."
        )
    before = dict(vars(emulation))
    emulation.target, emulation.launched = target, []
    try:
        yield emulation.launched
    finally:
        vars(emulation).clear()
        vars(emulation).update(before)


def _runs_on(target: str, device: torch.device) -> bool:
    """Code for `sm_80` also runs on every later card."""
    return target == target_of(device) or (target, target_of(device)) == ("sm_80", "sm_90a")


def check_device(name: str, target: str, device: torch.device) -> None:
    if not _runs_on(target, device):
        raise ArgumentError(
            f"'{name}' was compiled for {target}, "
            f"but its tensors are on {device} ({target_of(device)})."
        )


def native_launcher(artifact: Artifact, entry: abi.Entry) -> Launcher:
    if artifact.target == "cpu":
        from lorawave.runtime.cpu import CpuLauncher

        return CpuLauncher(artifact, entry)
    from lorawave.runtime.gpu import GpuLauncher

    return GpuLauncher(artifact, entry)


@contextlib.contextmanager
def _compiling(program: Program, target: str) -> Iterator[None]:
    try:
        with progress.get()(program.name, target):
            yield
    except RecursionError:
        raise TargetError(
            f"'{program.name}' has a chain of values too long for Python's recursion limit. "
            "Use lw.iterate, or raise the limit with sys.setrecursionlimit.",
            program.location,
        ) from None


_artifacts: weakref.WeakValueDictionary[str, Artifact] = weakref.WeakValueDictionary()


def _artifact(program: Program, variants: list[abi.Specialization], target: str) -> Artifact:
    """From memory, from the disk cache, or else from the compiler."""
    record = targets.named(target)
    key = cache.key(program, variants, record)
    if (found := _artifacts.get(key) or cache.fetch(key)) is None:
        with _compiling(program, target):
            vmfb, entries, code, stages = build(program, variants, record)
        found = Artifact(vmfb, target, Interface.of(program), entries, code, stages, {"key": key})
        cache.store(key, found)
    _artifacts[key] = found
    return found


def _nki_module(
    program: Program, spec: abi.Specialization, target: str
) -> tuple[NkiModule, dict[str, str]]:
    """With its stages. Printing it takes too little time to be worth a place in the disk cache."""
    with _compiling(program, target):
        source, function, orders, stages = nki.generate(
            specialized(program, spec), spec, targets.NEURON[target]
        )
    interface, names = Interface.of(program), [g.name(x) for x in g.parameters(program.graph)]
    module = NkiModule(
        source, function, target, interface, names, orders, spec.sizes, list(spec.wide), {}
    )
    return module, stages


class CompiledKernel:
    """A kernel compiled for one target, with its dtypes, compile-time arguments and held axes."""

    def __init__(
        self,
        kernel: Kernel,
        program: Program,
        constants: Mapping[str, Any],
        spec: abi.Specialization,
        target: str,
    ) -> None:
        self.name, self.target = program.name, target
        self._kernel, self._program, self._constants, self._spec = kernel, program, constants, spec
        self._artifact, self._nki, self._stages = None, None, {"graph": str(program)}
        if target in targets.NEURON:
            self._nki, self._stages = _nki_module(program, spec, target)
        elif target != INTERPRETER:
            self._artifact = _artifact(program, [spec], target)
        self._launchers: dict[bool, Launcher] = {}

    def __repr__(self) -> str:
        return f"<CompiledKernel {self.name} for {self.target}>"

    @property
    def stages(self) -> dict[str, str]:
        """The text after each stage of the compiler, in order."""
        return dict(self._artifact.stages if self._artifact else self._stages)

    @functools.cached_property
    def resources(self) -> dict[str, int]:
        """On a GPU: `threads`, `shared_bytes`, and for each thread `registers` and `spill_bytes`.

        For a CUDA target the last two come from `ptxas`, and are absent without it.
        """
        if self._artifact is None:
            return {}
        (entry,), gpu = self._artifact.entries, targets.GPUS.get(self.target)
        if gpu is None or gpu.driver != "cuda":
            return dict(entry.resources)
        return entry.resources | assembled(self._artifact.code[entry.symbol], self.target)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        """Runs the kernel on this target. Other sizes or strides may compile another variant."""
        self._kernel._run(args, kwargs, self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.vmfb`, or an NKI module, for `lw.load`. It takes every run-time size."""
        if self.target == INTERPRETER:
            raise TargetError("The interpreter has no code to save. Compile for a target.")
        program, variants = self._program, abi.saved_variants(self._program, self._spec)
        definition, host = self._kernel._definition, targets.host()
        defaults = {
            k: p.default
            for k, p in definition.signature.parameters.items()
            if k in program.scalars and p.default is not p.empty
        }
        extra = {
            "parameters": list(definition.kinds),
            "constants": {name: describe(value) for name, value in self._constants.items()},
            "defaults": defaults,
            "cpu": [host.machine, *host.features] if self.target == "cpu" else [],
        }
        if self._nki is not None:
            module, _ = _nki_module(program, dataclasses.replace(self._spec, tiles={}), self.target)
            write_atomically(Path(path), dataclasses.replace(module, extra=extra).to_bytes())
            return
        artifact = dataclasses.replace(
            _artifact(program, variants, self.target), stages={}, extra=extra
        )
        write_atomically(Path(path), artifact.to_bytes())

    def _launcher(self, call: Call) -> Launcher:
        emulated = (
            call.device.type == "cpu" and self.target != "cpu" and emulation.target == self.target
        )
        if not emulated and self.target != INTERPRETER:
            check_device(self.name, self.target, call.device)
        if emulated not in self._launchers:
            self._launchers[emulated] = self._new_launcher(emulated)
        return self._launchers[emulated]

    def _new_launcher(self, emulated: bool) -> Launcher:
        if self._nki is not None:
            return self._nki
        if self._artifact is not None and not emulated:
            return native_launcher(self._artifact, self._artifact.entries[0])
        from lorawave.runtime.emulated import InterpreterLauncher, LaneLauncher

        if self._artifact is None:
            return InterpreterLauncher(specialized(self._program, self._spec))
        return LaneLauncher(self._artifact, self._artifact.entries[0])


def describe(constant: Any) -> str:
    """A compile-time argument as text that another process would give for it too."""
    return getattr(constant, "__qualname__", None) or repr(constant)
