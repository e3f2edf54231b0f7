"""The disk cache. A failure to read or write it only costs a compile."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import re
import time
from pathlib import Path

import platformdirs

from lorawave.dsl import graph as g
from lorawave.dsl.errors import ArgumentError, ArtifactError
from lorawave.runtime.artifact import Artifact
from lorawave.runtime.files import DRAFT, write_atomically

_ENTRY = re.compile(r"[0-9a-f]{64}\.vmfb")
_DEFAULT_MEGABYTES = 1000
_ABANDONED_SECONDS = 3600  # A draft this old belongs to a process that was killed.


def directory() -> Path:
    return Path(
        os.environ.get("LORAWAVE_CACHE_DIR") or platformdirs.user_cache_dir("lorawave")
    ).expanduser()


def limit() -> int:
    """The most bytes that the entries may take."""
    text = os.environ.get("LORAWAVE_CACHE_MB", "").strip() or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise ArgumentError(
            f"LORAWAVE_CACHE_MB is {text!r}. Set it to a whole number of megabytes, such as 500."
        )
    return int(text) * 10**6


@functools.cache
def _toolchain() -> str:
    """Identifies the code that turns a graph into an artifact: lorawave's own, and IREE."""
    package, digest = Path(__file__).parent.parent, hashlib.sha256()
    for folder in ("dsl", "passes", "codegen", "runtime"):
        for file in sorted((package / folder).rglob("*.py")):
            digest.update(file.read_bytes())
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        digest.update(importlib.metadata.version("iree-base-compiler").encode())
    return digest.hexdigest()


def key(program: g.Program, *options: object) -> str:
    """Derived from the whole program and the `repr` of each option."""
    lines = [g.location(node) for node in g.walk(program.graph)]
    fields = {name: value for name, value in vars(program).items() if name != "graph"}
    return hashlib.sha256(
        repr((_toolchain(), str(program), lines, fields, options)).encode()
    ).hexdigest()


def fetch(key: str) -> Artifact | None:
    path = directory() / f"{key}.vmfb"
    try:
        artifact = Artifact.from_bytes(path.read_bytes(), str(path))
    except (OSError, ArtifactError):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # The time of modification stands for that of the last use.
    return artifact if artifact.extra.get("key") == key else None


def store(key: str, artifact: Artifact) -> None:
    data, room = artifact.to_bytes(), limit()
    fits = len(data) <= room
    with contextlib.suppress(OSError):
        trim(room - len(data) if fits else room)
    if fits:
        with contextlib.suppress(OSError):
            directory().mkdir(parents=True, exist_ok=True)
            write_atomically(directory() / f"{key}.vmfb", data)


def trim(room: int) -> None:
    """Removes abandoned drafts, and the least recently used entries until the rest fit `room`."""
    for path, status in _files(DRAFT).items():
        if status.st_mtime < time.time() - _ABANDONED_SECONDS:
            path.unlink(missing_ok=True)
    for path, size in reversed(entries().items()):
        room -= size
        if room < 0 or not size:
            path.unlink(missing_ok=True)


def entries() -> dict[Path, int]:
    """The bytes of each entry, from the least recently used to the most."""
    return {path: status.st_size for path, status in _files(_ENTRY).items()}


def _files(names: re.Pattern[str]) -> dict[Path, os.stat_result]:
    """Oldest first. Whatever else lies in the folder is not the cache's, and is left alone."""
    found = {}
    for path in directory().glob("*"):
        if names.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):  # Another process has just removed it.
                found[path] = path.stat()
    return dict(sorted(found.items(), key=lambda item: item[1].st_mtime_ns))
