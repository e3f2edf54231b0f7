"""An artifact on its way: from the disk cache, from another process, or from the compiler.

The back end is Python, which threads would not speed up, so it runs where the build is started.
IREE's part, the larger one, runs in the background while the caller goes on to the next kernel.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextvars import ContextVar
from typing import TypeVar

from lorawave.codegen import abi, build, targets
from lorawave.codegen.jobs import Job
from lorawave.dsl import ops
from lorawave.dsl.errors import KernelError
from lorawave.dsl.graph import Program, walk
from lorawave.runtime import cache, progress
from lorawave.runtime.artifact import Artifact
from lorawave.runtime.binding import Interface

T = TypeVar("T")
_Follower = Callable[[Job[Artifact | None]], None]

_YOUNG_OBJECTS = 100_000
_PRODUCT = 50  # About so many other nodes give IREE and the driver as much work as an `mma`.

known: weakref.WeakValueDictionary[str, Build] = weakref.WeakValueDictionary()
_postponed: ContextVar[list[Build] | None] = ContextVar("postponed", default=None)


def started(program: Program, variants: list[abi.Specialization], target: str) -> Build:
    """Equal kernels share one."""
    key = cache.key(program, variants, targets.named(target))
    if (found := known.get(key)) is None:
        found = known[key] = Build(program, variants, target, key)
    return found


@contextlib.contextmanager
def longest_first() -> Iterator[None]:
    """New builds start when this ends. The long ones then finish while the short ones are lowered.

    A build that is needed sooner, or that an interrupt leaves behind, starts when it is needed.
    """
    token = _postponed.set(builds := list[Build]())
    try:
        yield
    finally:
        _postponed.reset(token)
    for each in sorted(builds, key=Build.effort, reverse=True):
        with contextlib.suppress(Exception):  # It comes up again if the build is ever used.
            each.begin()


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
        self._followers: list[_Follower] | None = None  # A list while it is postponed.
        if self._artifact is None and (postponed := _postponed.get()) is not None:
            self._followers = []
            postponed.append(self)
        else:
            self.begin()

    def effort(self) -> int:
        return sum(_PRODUCT if x.target is ops.mma else 1 for x in walk(self._program.graph))

    def begin(self) -> None:
        followers, self._followers = self._followers, None
        if not self._fits and self.job is None:
            try:
                self._start()
            except KernelError as error:
                self._refusal = error
        for follower in followers or ():
            self.follow(follower)

    def follow(self, follower: _Follower) -> None:
        """Hands over the job that is under way, if there is one, or else when it has begun."""
        if self.job is not None:
            follower(self.job)
        elif self._followers is not None and self._artifact is None:
            self._followers.append(follower)

    @property
    def pending(self) -> bool:
        """Whether it has to compile, and nothing has waited for that yet."""
        return self._artifact is None and (self.job, self._followers) != (None, None)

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
