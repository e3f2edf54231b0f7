"""The disk cache. A failure to read or write it only costs a compile."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

import filelock
import platformdirs

from lorawave.codegen import jobs
from lorawave.dsl import graph as g
from lorawave.dsl.errors import ArgumentError, ArtifactError
from lorawave.runtime.artifact import Artifact
from lorawave.runtime.files import TEMPORARY, write_atomically

_ENTRY = re.compile(r"[0-9a-f]{64}\.vmfb")
_LEFTOVER = re.compile(rf"{TEMPORARY.pattern}|[0-9a-f]{{64}}\.lock")
_DEFAULT_MEGABYTES = 1000
_ABANDONED_SECONDS = 3600  # A temporary file or a lock this old is that of a killed process.
_STUCK_SECONDS = 60  # So long a process waits for another's compile, which may have been stopped.


def directory() -> Path:
    folder = os.environ.get("LORAWAVE_CACHE_DIR") or platformdirs.user_cache_dir("lorawave")
    return Path(os.path.expanduser(folder)).absolute()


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
    fields = [getattr(program, x.name) for x in dataclasses.fields(program) if x.name != "graph"]
    return hashlib.sha256(
        repr((_toolchain(), str(program), lines, fields, options)).encode()
    ).hexdigest()


class Entry:
    """One kernel's place in the cache, as the environment names it now."""

    def __init__(self, key: str) -> None:
        self.key, self.path, self._room = key, directory() / f"{key}.vmfb", limit()

    def fetch(self) -> Artifact | None:
        try:
            artifact = Artifact.from_bytes(self.path.read_bytes(), str(self.path))
        except (OSError, ArtifactError):
            return None
        with contextlib.suppress(OSError):
            os.utime(self.path)  # The time of modification stands for that of the last use.
        return artifact if artifact.extra.get("key") == self.key else None

    def store(self, artifact: Artifact) -> None:
        data, folder = artifact.to_bytes(), self.path.parent
        fits = len(data) <= self._room
        with contextlib.suppress(OSError):
            trim(self._room - len(data) if fits else self._room, folder)
        if fits:
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                write_atomically(self.path, data)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[bool]:
        """Gives whether to compile the entry: not if another process is at it, or has just been."""
        lock = filelock.FileLock(self.path.with_suffix(".lock"), timeout=0, thread_local=False)
        held = taken = False
        try:
            held = bool(self._room and lock.acquire())
        except (OSError, NotImplementedError) as error:  # With no lock, each compiles for itself.
            taken = isinstance(error, filelock.Timeout)
        try:
            yield not taken and not os.path.exists(self.path)
        finally:
            if held:
                with contextlib.suppress(OSError):
                    os.unlink(lock.lock_file)  # At worst, a late process compiles it once more.
                lock.release()

    def awaited(self) -> Artifact | None:
        """What the process that has claimed the entry leaves. It may fail, or find no room."""
        deadline = time.monotonic() + _STUCK_SECONDS
        while (found := self.fetch()) is None and time.monotonic() < deadline:
            with self.claimed() as mine:
                if mine or os.path.exists(self.path):
                    return self.fetch()
            jobs.checkpoint()
            time.sleep(0.02)
        return found


def trim(room: int, folder: Path | None = None) -> None:
    """Removes abandoned files, and the least recently used entries until the rest fit `room`."""
    for path, status in _files(_LEFTOVER, folder).items():
        if status.st_mtime < time.time() - _ABANDONED_SECONDS:
            path.unlink(missing_ok=True)
    for path, size in reversed(entries(folder).items()):
        room -= size
        if room < 0 or not size:
            path.unlink(missing_ok=True)


def entries(folder: Path | None = None) -> dict[Path, int]:
    """The bytes of each entry, from the least recently used to the most."""
    return {path: status.st_size for path, status in _files(_ENTRY, folder).items()}


def _files(names: re.Pattern[str], folder: Path | None) -> dict[Path, os.stat_result]:
    """Oldest first. Whatever else lies in the folder is not the cache's, and is left alone."""
    found = {}
    for path in (folder or directory()).glob("*"):
        if names.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):  # Another process has just removed it.
                found[path] = path.stat()
    return dict(sorted(found.items(), key=lambda item: item[1].st_mtime_ns))
