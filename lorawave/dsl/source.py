"""Reads a file of Python source."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from lorawave.dsl.errors import ArgumentError


def read_source(file: Path) -> str:
    """As Python does: with a byte order mark, a declared encoding and any line ends."""
    if not file.is_file():
        raise ArgumentError(f"There is no file {file}.")
    if b"\0" in (data := file.read_bytes()):
        raise ArgumentError(
            f"{file} is not Python source: it is a binary file such as a .vmfb, or text in UTF-16. "
            "Name a .py file in UTF-8."
        )
    try:
        return importlib.util.decode_source(data)
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise ArgumentError(f"Python cannot decode {file}: {error}. Save it as UTF-8.") from None
