"""The file that a command writes, which must be none of those that it has read."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lorawave.dsl.errors import ArgumentError

_watching: list[set[str]] = []


@functools.cache
def _watch_opens() -> None:
    """A kernel's file may read anything, and only Python knows what. The hook cannot be removed."""

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _watching and not isinstance(arguments[0], int):
            _watching[-1].add(os.path.abspath(os.fsdecode(arguments[0])))

    sys.addaudithook(note)


@contextlib.contextmanager
def guarded(output: Path | None, opens: bool = True) -> Iterator[Path | None]:
    """Around the work whose result goes to `output`. Raises if the work has used that file.

    Imported modules count, and with `opens` any file. The path that it gives survives a `chdir`.
    """
    if output is None:
        yield None
        return
    path = output.absolute()
    if os.path.isdir(path) or not os.path.isdir(path.parent):
        raise ArgumentError(f"Cannot write {output}. Name a file in a folder that exists.")
    _watch_opens()
    _watching.append(opened := set[str]())
    try:
        yield path
    finally:
        _watching.pop()
    # Not by attribute, which a lazy module may answer by importing.
    modules = {getattr(x, "__dict__", {}).get("__file__") for x in list(sys.modules.values())}
    for file in (modules | opened if opens else modules) if os.path.isfile(path) else ():
        if isinstance(file, str) and os.path.exists(file) and path.samefile(file):
            raise ArgumentError(
                f"Cannot write {output}: this command reads that file, as {file}. "
                "Name another with -o."
            )
