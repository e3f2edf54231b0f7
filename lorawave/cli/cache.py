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
    """Show or clear the cache of compiled kernels.

    LORAWAVE_CACHE_DIR moves it, and LORAWAVE_CACHE_MB limits its size.
    """
    sizes = disk.entries().values()
    summary = f"{len(sizes)} compiled kernel{'s' * (len(sizes) != 1)} ({decimal(sum(sizes))})"
    if clear or action is Action.CLEAR:
        disk.trim(0)
        print(f"Removed {summary} from {disk.directory()}")
    else:
        print(f"{summary} in {disk.directory()}\nThe limit is {decimal(disk.limit())}.")
