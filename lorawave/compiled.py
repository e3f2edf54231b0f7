"""Compiled kernels: one variant for one target, and a saved file that holds several."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

from lorawave.codegen import abi, build, nki, targets
from lorawave.codegen.jobs import Job
from lorawave.codegen.resources import assembled
from lorawave.codegen.tiling import specialized
from lorawave.dsl import graph as g
from lorawave.dsl.definition import Definition
from lorawave.dsl.errors import ArgumentError, TargetError
from lorawave.dsl.graph import Program
from lorawave.runtime import builds
from lorawave.runtime.artifact import Artifact
from lorawave.runtime.binding import Call, Interface
from lorawave.runtime.files import write_atomically
from lorawave.runtime.launch import Launcher, target_of
from lorawave.runtime.nki import NkiModule

INTERPRETER = "interpreter"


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
    own, gpus = target_of(device), targets.GPUS
    return gpus[target].runs_on(gpus[own]) if target in gpus and own in gpus else target == own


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


def _nki_module(
    program: Program, spec: abi.Specialization, target: str
) -> tuple[NkiModule, dict[str, object]]:
    """With its stages. Printing it takes too little time to be worth a place in the disk cache."""
    generate = functools.partial(nki.generate, specialized(program, spec), spec)
    source, function, orders, stages, _ = builds.lowered(
        program, target, lambda: generate(targets.NEURON[target])
    )
    interface, names = Interface.of(program), [g.name(x) for x in g.parameters(program.graph)]
    module = NkiModule(
        source, function, target, interface, names, orders, spec.sizes, list(spec.wide), {}
    )
    return module, stages


class _Stages(Mapping[str, str]):
    """Texts that are made when they are read. The names of the `early` ones take a run too."""

    def __init__(
        self, early: Callable[[], Mapping[str, object]], **late: Callable[[], str]
    ) -> None:
        self._early, self._late = early, late

    def __getitem__(self, name: str) -> str:
        return self._late[name]() if name in self._late else str(self._early()[name])

    def __iter__(self) -> Iterator[str]:
        return itertools.chain(self._early(), self._late)

    def __len__(self) -> int:
        return len(self._early()) + len(self._late)


class Origin(Protocol):
    """The kernel that a variant came from. It checks calls, and picks the variant for each."""

    _definition: Definition

    def _run(self, args: Any, kwargs: dict[str, Any], pinned: CompiledKernel, /) -> None: ...


class CompiledKernel:
    """A kernel compiled for one target, with its dtypes, compile-time arguments and held axes.

    Making one starts its compile. Whatever needs the code waits for it, and raises its errors.
    """

    def __init__(
        self,
        kernel: Origin,
        program: Program,
        constants: Mapping[str, Any],
        spec: abi.Specialization,
        target: str,
    ) -> None:
        self.name, self.target = program.name, target
        self._kernel, self._program, self._constants, self._spec = kernel, program, constants, spec
        self._launchers: dict[bool, Launcher] = {}
        self._loading: Job[Any] | None = None
        in_iree = target != INTERPRETER and target not in targets.NEURON
        self._build = builds.started(program, [spec], target) if in_iree else None
        self._printed: tuple[NkiModule, dict[str, object]] | None = None

    def __repr__(self) -> str:
        return f"<CompiledKernel {self.name} for {self.target}>"

    def check(self) -> None:
        """Raises a `TargetError` unless the kernel fits its target, without waiting for IREE."""
        if self._build is not None:
            self._build.check()
        elif self.target != INTERPRETER and self._printed is None:
            self._printed = _nki_module(self._program, self._spec, self.target)

    def wait(self) -> CompiledKernel:
        """Until the code is ready."""
        self.check()
        if self._build is not None:
            self._build.wait()
        return self

    @property
    def _pending(self) -> bool:
        return self._build is not None and self._build.pending

    def preload(self, call: Call) -> None:
        """Hands code that is still compiling to the call's GPU as soon as it is ready.

        A driver takes about as long to assemble it. Any error comes up again at the launch.
        """

        def load(job: Job[Artifact | None]) -> None:
            if self._loading is None:
                self._loading = Job(lambda: job.result() and self._ready(call).prepare(call))

        if self._build is not None and call.device.type == "cuda":
            self._build.follow(load)

    @property
    def _artifact(self) -> Artifact | None:
        return self._build.wait() if self._build else None

    @property
    def stages(self) -> Mapping[str, str]:
        """The text after each stage of the compiler, in order."""
        if (artifact := self.wait()._artifact) is None:
            printed = self._printed
            return _Stages(lambda: printed[1]) if printed else {"graph": str(self._program)}
        return _Stages(
            lambda: self._back_end_stages,
            mlir=lambda: artifact.stages["mlir"],
            asm=lambda: artifact.stages["asm"] or self._listing,
        )

    @functools.cached_property
    def _back_end_stages(self) -> dict[str, str]:
        return build.stages(self._program, self._spec, targets.named(self.target))

    @functools.cached_property
    def _listing(self) -> str:
        artifact, target = self._artifact, targets.named(self.target)
        assert artifact is not None
        symbol = artifact.entries[0].symbol
        return build.listing(self.stages["emitted"], symbol, target, self._program.location)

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
        return entry.resources | assembled(self._artifact.code[entry.symbol], gpu.arch)

    @functools.cached_property
    def remarks(self) -> list[str]:
        """The tiles and the grid, and then where speed was lost, each with the author's line."""
        from lorawave.codegen.remarks import remarks

        if self.target == INTERPRETER:
            return []
        return remarks(self._program, self._spec, self.target, self.resources)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        """Runs the kernel on this target. Other sizes or strides may compile another variant."""
        self._kernel._run(args, kwargs, self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.vmfb`, or an NKI module, for `lw.load`. It takes every run-time size."""
        if self.target == INTERPRETER:
            raise TargetError("The interpreter has no code to save. Compile for a target.")
        program, variants = self._program, abi.saved_variants(self._program, self._spec)
        definition, host = self._kernel._definition, targets.host()
        defaults = {k: x for k, x in definition.defaults.items() if k in program.scalars}
        extra = {
            "parameters": list(definition.kinds),
            "constants": {name: describe(value) for name, value in self._constants.items()},
            "defaults": defaults,
            "cpu": [host.machine, *host.features] if self.target == "cpu" else [],
        }
        if self.target in targets.NEURON:
            module, _ = _nki_module(program, dataclasses.replace(self._spec, tiles={}), self.target)
            write_atomically(Path(path), dataclasses.replace(module, extra=extra).to_bytes())
            return
        artifact = dataclasses.replace(
            builds.started(program, variants, self.target).wait(), stages={}, extra=extra
        )
        write_atomically(Path(path), artifact.to_bytes())

    def _launcher(self, call: Call) -> Launcher:
        self.wait()
        if self._loading is not None:
            with contextlib.suppress(Exception):
                self._loading.result()
        return self._ready(call)

    def _ready(self, call: Call) -> Launcher:
        emulated = (
            call.device.type == "cpu" and self.target != "cpu" and emulation.target == self.target
        )
        if not emulated and self.target != INTERPRETER:
            check_device(self.name, self.target, call.device)
        if emulated not in self._launchers:
            self._launchers[emulated] = self._new_launcher(emulated)
        return self._launchers[emulated]

    def _new_launcher(self, emulated: bool) -> Launcher:
        if self._printed is not None:
            return self._printed[0]
        if self._artifact is not None and not emulated:
            return native_launcher(self._artifact, self._artifact.entries[0])
        from lorawave.runtime.emulated import InterpreterLauncher, LaneLauncher

        if self._artifact is None:
            return InterpreterLauncher(specialized(self._program, self._spec))
        return LaneLauncher(self._artifact, self._artifact.entries[0])


def describe(constant: Any) -> str:
    """A compile-time argument as text that another process would give for it too."""
    return getattr(constant, "__qualname__", None) or repr(constant)
