"""The file format of saved kernels and cache entries.

IREE's `.vmfb` is also a zip archive. lorawave appends members to it, which IREE's tools ignore:

    lorawave/manifest.json      format version, target, interface, and each variant's entry
    lorawave/code/SYMBOL        a GPU variant's PTX or code object
    lorawave/stages/NAME        a stage's text, in cache entries only
    lorawave/tail               the end of IREE's file, which appending overwrites

The archive's comment, which ends the file, is the SHA-256 of all the bytes before it.
"""

from __future__ import annotations

import dataclasses
import hashlib
import io
import json
import zipfile
from dataclasses import dataclass
from typing import Any

from lorawave.codegen.abi import Entry
from lorawave.dsl.errors import ArtifactError
from lorawave.runtime.binding import Interface
from lorawave.runtime.files import check_version, reading

FORMAT_VERSION = 1
_MANIFEST, _TAIL, _DIGEST_LENGTH = "lorawave/manifest.json", "lorawave/tail", 64


@dataclass(frozen=True)
class Artifact:
    """`extra` holds what only a saved kernel needs: its parameters, and the CPU's features."""

    vmfb: bytes
    target: str
    interface: Interface
    entries: tuple[Entry, ...]
    code: dict[str, bytes]
    stages: dict[str, str]
    extra: dict[str, Any]

    def to_bytes(self) -> bytes:
        manifest = {
            "format": FORMAT_VERSION,
            "target": self.target,
            "interface": dataclasses.asdict(self.interface),
            "entries": [dataclasses.asdict(entry) for entry in self.entries],
            "extra": self.extra,
        }
        members: dict[str, bytes | str] = {_MANIFEST: json.dumps(manifest)}
        members |= {f"lorawave/code/{symbol}": code for symbol, code in self.code.items()}
        members |= {f"lorawave/stages/{name}": text for name, text in self.stages.items()}
        buffer = io.BytesIO(self.vmfb)
        with zipfile.ZipFile(buffer, "a") as archive:
            for name, content in members.items():
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 1)
            tail = self.vmfb[archive.getinfo(_MANIFEST).header_offset :]
            archive.writestr(zipfile.ZipInfo(_TAIL), tail)
            archive.comment = b"0" * _DIGEST_LENGTH
        data = buffer.getvalue()[:-_DIGEST_LENGTH]
        return data + _digest(data)

    @classmethod
    def from_bytes(cls, data: bytes, origin: str) -> Artifact:
        if _MANIFEST.encode() not in data:
            raise ArtifactError(
                f"{origin} was not saved by lorawave as a kernel, or it has been cut short."
            )
        if _digest(data[:-_DIGEST_LENGTH]) != data[-_DIGEST_LENGTH:]:
            raise ArtifactError(f"{origin} is damaged: its checksum does not match. Save it again.")
        with reading(origin), zipfile.ZipFile(io.BytesIO(data)) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            check_version(origin, manifest["format"], FORMAT_VERSION)

            def folder(prefix: str) -> dict[str, bytes]:
                names = [name for name in archive.namelist() if name.startswith(prefix)]
                return {name.removeprefix(prefix): archive.read(name) for name in names}

            return cls(
                data[: archive.getinfo(_MANIFEST).header_offset] + archive.read(_TAIL),
                manifest["target"],
                Interface(**manifest["interface"]),
                tuple(map(Entry.from_json, manifest["entries"])),
                folder("lorawave/code/"),
                {name: text.decode() for name, text in folder("lorawave/stages/").items()},
                manifest["extra"],
            )


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()
