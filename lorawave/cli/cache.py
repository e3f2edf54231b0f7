"""`lorawave cache`."""

from __future__ import annotations

import enum
from typing import Annotated

import typer
from rich.filesize import decimal

from lorawave.runtime import cache as disk


class Action(enum.StrEnum):
    SHOW = "show"
    CLEAR = "clear"


def cache(
    action: Annotated[Action, typer.Argument(help="What to do.")] = Action.SHOW,
    clear: Annotated[bool, typer.Option("--clear", help="The same as the action clear.")] = False,
) -> None:
    """Show or clear the cache of compiled kernels. LORAWAVE_CACHE_DIR moves it."""
    entries = disk.entries()
    size = decimal(sum(path.stat().st_size for path in entries))
    summary = f"{len(entries)} compiled kernel{'s' * (len(entries) != 1)} ({size})"
    if clear or action is Action.CLEAR:
        for path in entries:
            path.unlink(missing_ok=True)
        print(f"Removed {summary} from {disk.directory()}")
    else:
        print(f"{summary} in {disk.directory()}")
