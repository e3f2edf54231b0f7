"""Work in the background, and the outside tools that it runs, as many at once as there are cores.

A job is a thread that mostly waits for a tool. Nothing here forks a process that has CUDA and
threads, or touches a signal handler: `supervisor.py` cleans up after this process's end.
"""

from __future__ import annotations

import atexit
import contextlib
import errno
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

_SUPERVISOR = [sys.executable, "-S", "-P", str(Path(__file__).with_name("supervisor.py"))]
_ATTEMPTS = 3


def cores() -> int:
    """That this process may use."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return count or 1


def after_fork(function: Callable[[], None]) -> None:
    """Has a forked child call the function."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


class _Era:
    """The jobs since the last `stop` or fork, and their supervisors."""

    def __init__(self) -> None:
        self.cores = threading.Semaphore(cores())
        self.threads: list[threading.Thread] = []
        self.supervisors: set[subprocess.Popen[bytes]] = set()


_era = _Era()
_lock = threading.RLock()  # A fork waits for it, so the child knows every pipe that it inherits.
_local = threading.local()


class Job(Generic[T]):
    """Runs `work` on a thread of its own."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._era, self._done = _era, threading.Event()
        self._results: list[T] = []
        self._error: BaseException = CancelledError()
        try:
            thread = threading.Thread(None, self._run, "lorawave", [work], daemon=True)
            with _lock:  # Native code aborts if Python exits under it, so `stop` joins them all.
                self._era = _era
                thread.start()
                _era.threads = [*filter(threading.Thread.is_alive, _era.threads), thread]
        except RuntimeError:  # Python is exiting, and starts no more threads.
            self._run(work)

    def _run(self, work: Callable[[], T]) -> None:
        _local.era = self._era
        try:
            self._results.append(work())
        except BaseException as error:
            self._error = error
        finally:
            del _local.era
            self._done.set()

    def result(self) -> T:
        """Raises `CancelledError` if it was stopped or left behind by a fork. Ctrl-C stops all."""
        try:
            if self._era is _era:
                self._done.wait()
        except BaseException:
            stop()
            raise
        if not self._results:
            raise self._error
        return self._results[0]


def checkpoint() -> None:
    """Ends the calling job if it has been stopped."""
    if getattr(_local, "era", _era) is not _era:
        raise CancelledError


def _new_era() -> _Era:
    global _era
    with _lock:
        old, _era = _era, _Era()
        for supervisor in old.supervisors:
            assert supervisor.stdin is not None
            supervisor.stdin.close()
    return old


@atexit.register
def stop() -> None:
    """Ends every job. When it returns, their tools and folders are gone."""
    for thread in _new_era().threads:
        if thread is not threading.current_thread():
            thread.join()


def _leave_to_the_parent() -> None:
    global _lock
    _lock = threading.RLock()
    _new_era()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _lock.acquire(),
        after_in_parent=lambda: _lock.release(),
        after_in_child=_leave_to_the_parent,
    )


class Outcome(NamedTuple):
    """`failed` is the number of the command that failed, if one did. `log` is the last one's."""

    failed: int | None
    log: str
    files: dict[str, bytes]


def run(commands: list[list[str]], files: dict[str, bytes], wanted: tuple[str, ...]) -> Outcome:
    """Runs the commands in a new folder with these files. Gives those whose names end as wanted."""
    while not hasattr(_local, "era"):
        with contextlib.suppress(CancelledError):  # By another thread's Ctrl-C.
            return Job(lambda: run(commands, files, wanted)).result()
    folder = tempfile.gettempdir()
    with _local.era.cores:
        # A scheduler signals every process of a task, and this one may have a handler and go on.
        for _ in range(_ATTEMPTS):
            reply = _supervised(folder, commands, files, wanted)
            passed, status, log, found = reply or (0, -signal.SIGTERM, b"", {})
            if status != -signal.SIGTERM:
                break
    text = log.decode(errors="replace")
    if status and (full := os.strerror(errno.ENOSPC)) in text:
        raise OSError(errno.ENOSPC, full, folder)
    return Outcome(passed if status else None, text or f"Its exit status was {status}.", found)


def _supervised(folder: str, *request: object) -> tuple[int, int, bytes, dict[str, bytes]] | None:
    """The reply, or None if the supervisor was stopped."""
    era = _local.era
    with tempfile.TemporaryFile() as file:
        pickle.dump((folder, *request), file)
        file.flush()
        with _lock:
            checkpoint()
            process = subprocess.Popen(  # In its own session, a terminal's signals pass it by.
                _SUPERVISOR, bufsize=0, stdin=subprocess.PIPE, stdout=file, start_new_session=True
            )
            era.supervisors.add(process)
        status = process.wait()
        with _lock, process:
            era.supervisors.remove(process)
        checkpoint()
        if status > 0:
            raise OSError(status, os.strerror(status), folder)
        file.seek(0)
        return pickle.load(file) if not status and os.fstat(file.fileno()).st_size else None
