"""Runs measurements in processes that get ready side by side, and are then timed one at a time.

Most of a measurement is importing and compiling, which overlaps well. A process takes GPU memory
only when its estimate fits, and while it is timed all the others are suspended.
"""

import contextlib
import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Hashable, Iterator
from enum import Enum
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import psutil


class Phase(Enum):
    IMPORTING = "importing"
    IMPORTED = "waiting for memory"
    WARMING = "warming up"
    WARM = "waiting for its turn"
    TIMED = "being timed"


class Clock:
    """Seconds, shared by all processes, that stand still while they are suspended."""

    def __init__(self) -> None:
        self.suspended = multiprocessing.RawValue("d")

    def __call__(self) -> float:
        return time.monotonic() - self.suspended.value


class Task(NamedTuple):
    """`run(wait, clock)` calls `wait` before it takes GPU memory, and again before it is timed."""

    key: Hashable
    run: Callable[[Callable[[], None], Clock], dict[str, Any]]
    gib: float


def _work(task: Task, pipe: Connection, folder: str, clock: Clock) -> None:
    os.chdir(folder)  # Unsloth writes where it runs.
    with open("log", "w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)

    def ask() -> None:
        pipe.send(None)
        pipe.recv()

    try:
        pipe.send(task.run(ask, clock))
    except Exception:
        pipe.send({"failed": traceback.format_exc(limit=-4)})


class _Worker:
    def __init__(self, task: Task, root: str, clock: Clock) -> None:
        context = multiprocessing.get_context("spawn")
        self.task, self.clock, self.folder = task, clock, tempfile.mkdtemp(dir=root)
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(task, theirs, self.folder, clock))
        self.process.start()
        theirs.close()
        self.phase, self.since = Phase.IMPORTING, clock()

    def enter(self, phase: Phase) -> None:
        with contextlib.suppress(OSError):  # The next `poll` finds that it has died.
            self.pipe.send(None)
        self.phase, self.since = phase, self.clock()

    def poll(self, patience: float) -> dict[str, Any] | None:
        """Its result, once it has ended, died or hung."""
        if self.pipe.poll():
            try:
                result = self.pipe.recv()
            except (EOFError, OSError):
                return self._failure("The process died")
            if result is None:
                self.phase = Phase.IMPORTED if self.phase is Phase.IMPORTING else Phase.WARM
            return result
        waiting = self.phase in (Phase.IMPORTED, Phase.WARM)
        if not waiting and self.clock() - self.since > patience:
            return self._failure(f"No answer in {patience:.0f} s")
        return None

    def _failure(self, what: str) -> dict[str, Any]:
        log = Path(self.folder, "log")
        tail = log.read_text(errors="replace")[-600:] if log.exists() else ""
        return {"failed": f"{tail}\n{what} while {self.phase.value}".lstrip()}

    def signal(self, send: Callable[[psutil.Process], None]) -> None:
        """To the process and its compilers."""
        with contextlib.suppress(psutil.NoSuchProcess):
            send(own := psutil.Process(self.process.pid))
            for child in own.children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    send(child)

    def end(self) -> None:
        self.process.kill()
        self.process.join()


def _time_alone(worker: _Worker, others: list[_Worker], patience: float) -> dict[str, Any]:
    start = time.monotonic()
    try:
        for other in others:
            other.signal(psutil.Process.suspend)
        worker.enter(Phase.TIMED)
        while (result := worker.poll(patience)) is None:
            worker.pipe.poll(1)
        return result
    finally:
        worker.clock.suspended.value += time.monotonic() - start
        for other in others:
            other.signal(psutil.Process.resume)


def _admit(workers: list[_Worker], gib: float) -> None:
    """A task that is larger than `gib` runs when no other does."""
    taken = sum(w.task.gib for w in workers if w.phase in (Phase.WARMING, Phase.WARM))
    for worker in workers:
        if worker.phase is Phase.IMPORTED and (not taken or taken + worker.task.gib <= gib):
            worker.enter(Phase.WARMING)
            taken += worker.task.gib


def run_all(
    tasks: list[Task], gib: float, processes: int, patience: float, limit: float
) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yields each task's key and result as it comes, and stops after about `limit` seconds.

    A task that runs out of memory is tried once more, alone.
    """
    queue, clock, deadline = list(tasks), Clock(), time.monotonic() + limit
    workers: list[_Worker] = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        try:
            while (queue or workers) and time.monotonic() < deadline:
                while queue and len(workers) < processes:
                    workers.append(_Worker(queue.pop(0), root, clock))
                _admit(workers, gib)
                wait([worker.pipe for worker in workers], 1)
                for worker in list(workers):
                    result = worker.poll(patience)
                    if result is None and worker.phase is Phase.WARM:
                        others = [other for other in workers if other is not worker]
                        result = _time_alone(worker, others, patience / 5)
                    if result is None:
                        continue
                    worker.end()
                    workers.remove(worker)
                    _admit(workers, gib)
                    error = result.get("failed", "")
                    starved = "out of memory" in error or "ALLOC_FAILED" in error
                    if starved and worker.task.gib <= gib:
                        queue.insert(0, worker.task._replace(gib=gib + 1))
                    else:
                        yield worker.task.key, result
        finally:
            for worker in workers:
                worker.end()
