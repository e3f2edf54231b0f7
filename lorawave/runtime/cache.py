"""The disk cache. A failure to read or write it only costs a compile."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import re
from pathlib import Path

import platformdirs

from lorawave.dsl import graph as g
from lorawave.dsl.errors import ArtifactError
from lorawave.runtime.artifact import Artifact, write_atomically

_ENTRY = re.compile(r"[0-9a-f]{64}\.vmfb")


def directory() -> Path:
    return Path(
        os.environ.get("LORAWAVE_CACHE_DIR") or platformdirs.user_cache_dir("lorawave")
    ).expanduser()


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
    return artifact if artifact.extra.get("key") == key else None


def store(key: str, artifact: Artifact) -> None:
    with contextlib.suppress(OSError):
        directory().mkdir(parents=True, exist_ok=True)
        write_atomically(directory() / f"{key}.vmfb", artifact.to_bytes())


def entries() -> list[Path]:
    """The cache's own files. Whatever else lies in its folder is left alone."""
    return sorted(path for path in directory().glob("*.vmfb") if _ENTRY.fullmatch(path.name))
