"""What the files that lorawave writes have in common: they are whole, and have a version."""

from __future__ import annotations

import contextlib
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

from lorawave.dsl.errors import ArtifactError

TEMPORARY = re.compile(r"\.lorawave-[0-9a-f]{32}")


def write_atomically(path: Path, data: bytes) -> None:
    """A reader sees the old file or the whole new one. Only a kill leaves the temporary file.

    A link stays a link, and a device or a pipe stays what it is.
    """
    real = Path(os.path.realpath(path))
    temporary = real.parent / f".lorawave-{uuid.uuid4().hex}"
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)
        else:
            temporary.write_bytes(data)
            os.replace(temporary, real)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if os.path.exists(temporary):
            temporary.unlink()


def check_version(origin: object, found: int, newest: int) -> None:
    if found > newest:
        raise ArtifactError(
            f"{origin} has format version {found}, but this lorawave reads up to {newest}. "
            "Upgrade lorawave."
        )


@contextlib.contextmanager
def reading(origin: str) -> Iterator[None]:
    """Around code that takes apart a file whose checksum holds, but which may be another's work."""
    try:
        yield
    except (ArtifactError, MemoryError):
        raise
    except Exception as error:
        raise ArtifactError(
            f"{origin} holds what this lorawave cannot read ({type(error).__name__}: {error}). "
            "Save it again."
        ) from error
