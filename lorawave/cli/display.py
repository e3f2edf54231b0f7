"""Shows on the terminal which kernels are compiling."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from lorawave import compiled


@contextlib.contextmanager
def progress() -> Iterator[Progress]:
    """A display on stderr with a line for each running compile. Without a terminal it is silent."""
    console = Console(stderr=True)
    display = Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )

    @contextlib.contextmanager
    def compiling(name: str, target: str) -> Iterator[None]:
        task = display.add_task(f"Compiling {name} for {target}", total=None)
        try:
            yield
        finally:
            display.remove_task(task)

    token = compiled.progress.set(compiling)
    try:
        with display:
            yield display
    finally:
        compiled.progress.reset(token)
