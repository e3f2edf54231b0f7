"""Tells the user of a long wait for the compiler: live on a terminal, and once in a log."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

PATIENCE = 2.0  # In seconds.
_PAUSE = 10.0  # Waits that are less than this apart count as one.

_stderr = threading.Lock()  # Held by the thread that may write there.
_hidden = False
_waited, _ended, _logged = 0.0, 0.0, False


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """For a caller that shows its own progress."""
    global _hidden
    before, _hidden = _hidden, True
    try:
        yield
    finally:
        _hidden = before


def display() -> Progress:
    """A spinner for each task, on stderr. Without a terminal it is silent."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    return progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
    )


@contextlib.contextmanager
def waiting(kernel: str, target: str) -> Iterator[None]:
    global _waited, _ended, _logged
    if _hidden or not _stderr.acquire(blocking=False):
        yield
        return
    with contextlib.ExitStack() as stack:
        stack.callback(_stderr.release)
        if (began := time.monotonic()) > _ended + _PAUSE:
            _waited, _logged = 0.0, False
        timer = threading.Timer(PATIENCE - _waited, _show, (kernel, target, stack))
        timer.daemon = True
        with contextlib.suppress(RuntimeError):  # Python is exiting, and starts no more threads.
            timer.start()
        try:
            yield
        finally:
            timer.cancel()
            if timer.is_alive():
                timer.join()
            _ended = time.monotonic()
            _waited += _ended - began


def _show(kernel: str, target: str, stack: contextlib.ExitStack) -> None:
    global _logged
    text = f"lorawave: compiling {kernel} for {target}"
    if not (shown := display()).disable:
        stack.enter_context(shown).add_task(text)
    elif not _logged:
        _logged = True
        with contextlib.suppress(OSError, ValueError):  # Nobody reads stderr any more.
            print(f"{text}, and any other kernel that is not cached", file=sys.stderr, flush=True)
