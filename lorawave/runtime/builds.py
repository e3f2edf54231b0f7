"""An artifact on its way: from the disk cache, from another process, or from the compiler.

The back end is Python, which threads would not speed up, so it runs where the build is started.
IREE's part, the larger one, runs in the background while the caller goes on to the next kernel.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import TypeVar

from lorawave.codegen import abi, build, targets
from lorawave.codegen.jobs import Job
from lorawave.dsl.errors import KernelError
from lorawave.dsl.graph import Program
from lorawave.runtime import cache, progress
from lorawave.runtime.artifact import Artifact
from lorawave.runtime.binding import Interface

T = TypeVar("T")

_YOUNG_OBJECTS = 100_000

known: weakref.WeakValueDictionary[str, Build] = weakref.WeakValueDictionary()


def started(program: Program, variants: list[abi.Specialization], target: str) -> Build:
    """Equal kernels share one."""
    key = cache.key(program, variants, targets.named(target))
    if (found := known.get(key)) is None:
        found = known[key] = Build(program, variants, target, key)
    return found


def lowered(program: Program, target: str, back_end: Callable[[], T]) -> T:
    """Graphs are cycles, and collecting them at Python's usual pace takes a quarter of the time."""
    with contextlib.ExitStack() as stack:
        if 0 < (usual := gc.get_threshold())[0] < _YOUNG_OBJECTS:
            stack.callback(gc.set_threshold, *usual)
            gc.set_threshold(_YOUNG_OBJECTS)
        stack.enter_context(progress.waiting(program.name, target))
        return back_end()


class Build:
    """After it has raised an error, or was interrupted, its next use starts it again."""

    def __init__(
        self, program: Program, variants: list[abi.Specialization], target: str, key: str
    ) -> None:
        self._program, self._variants, self._target, self._key = program, variants, target, key
        self._artifact = cache.Entry(key).fetch()
        self._fits, self._patient = self._artifact is not None, True
        self._refusal: KernelError | None = None
        self.job: Job[Artifact | None] | None = None
        if self._artifact is None:
            try:
                self._start()
            except KernelError as error:
                self._refusal = error

    def check(self) -> None:
        """Waits only if another process is compiling the kernel."""
        if not self._fits:
            self._advance(lambda: self._fits)

    def wait(self) -> Artifact:
        if self._artifact is None:
            self._advance(lambda: self._artifact is not None)
        assert self._artifact is not None
        return self._artifact

    def _advance(self, far_enough: Callable[[], bool]) -> None:
        refusal, self._refusal = self._refusal, None
        if refusal is not None:
            raise refusal
        while not far_enough():
            if (job := self.job) is None:
                self._start()
                continue
            try:
                with contextlib.suppress(CancelledError):
                    with progress.waiting(self._program.name, self._target):
                        self._artifact = job.result() or self._artifact
                    self._fits |= self._artifact is not None
            finally:
                self.job = None

    def _start(self) -> None:
        """Leaves the work to any process that is already at it, but only once."""
        entry = cache.Entry(self._key)
        with contextlib.ExitStack() as stack:
            if self._patient and not stack.enter_context(entry.claimed()):
                self.job, self._patient = Job(entry.awaited), False
                return
            program, target = self._program, targets.named(self._target)
            emit = functools.partial(build.emit, program, self._variants, target)
            source, self._fits = lowered(program, self._target, emit), True
            interface, claim = Interface.of(program), stack.pop_all()

        def finish() -> Artifact:
            with claim:
                vmfb, entries, code, stages = build.finish(source, target)
                extra = {"key": entry.key}
                artifact = Artifact(vmfb, target.name, interface, entries, code, stages, extra)
                entry.store(artifact)
            return artifact

        self.job = Job(finish)
