"""Choices of tile sizes, stages and waves, and the JSON file that stores them."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock
import torch

from lorawave.codegen import targets
from lorawave.dsl.constraints import MAX_TILE, HardwareConstraint, is_count, is_tile_size
from lorawave.dsl.definition import Definition
from lorawave.dsl.errors import ArtifactError
from lorawave.dsl.graph import Program
from lorawave.dsl.invariance import check_tiles
from lorawave.dsl.types import DTYPE_NAMES, DTYPES, Const, MemoryType, union
from lorawave.runtime.files import check_version, write_atomically
from lorawave.runtime.launch import multiprocessors, target_of

FORMAT, VERSION = "lorawave-tuning", 1


@dataclass(frozen=True)
class Tuning:
    """Sets `tiles`, `stages` and `waves` for the calls that fit the four fields before them.

    A dtype of None stands for an argument that is None. A size is exact, or a range `[low, high]`
    that includes its ends and may have None for `high`. What is left out fits every call.
    """

    kernel: str
    target: str | None = None
    dtypes: dict[str, str | None] = field(default_factory=dict)
    sizes: dict[str, Any] = field(default_factory=dict)
    tiles: dict[str, int] = field(default_factory=dict)
    stages: int | None = None
    waves: int | None = None
    note: str = ""

    @property
    def key(self) -> tuple[Any, ...]:
        return self.kernel, self.target, self.dtypes, self.sizes

    def fits(self, program: Program, target: str, sizes: Mapping[str, int]) -> bool:
        gpu = targets.GPUS.get(target)
        return (
            self.target in (None, target, gpu and gpu.tuned_as)
            and all(axis in sizes and _within(sizes[axis], x) for axis, x in self.sizes.items())
            and all(dtype_name(program, name) == x for name, x in self.dtypes.items())
        )


def _within(size: int, wanted: Any) -> bool:
    low, high = wanted if isinstance(wanted, list) else (wanted, wanted)
    return low <= size and (high is None or size <= high)


def dtype_name(program: Program, argument: str) -> str | None:
    memory = program.memories.get(argument)
    dtype = memory.dtype if memory else program.scalars.get(argument)
    return DTYPE_NAMES[dtype] if dtype else None


def typed_arguments(definition: Definition) -> list[str]:
    return [name for name, kind in definition.kinds.items() if kind not in (bool, Const)]


def applied(program: Program, tunings: Iterable[Tuning]) -> Program:
    """Later tunings override earlier ones, and all override the kernel's constraints."""
    sizes, hints = dict(program.division.tile_sizes), program.division.hints
    by_hand: dict[str, int] = {}
    for tuning in tunings:
        sizes |= {axis: size for axis, size in tuning.tiles.items() if axis in sizes}
        by_hand |= {} if any(tuning.key[1:]) else tuning.tiles
        if tuning.stages or tuning.waves:
            hints = (HardwareConstraint(waves_per_block=tuning.waves, stages=tuning.stages), *hints)
    check_tiles(program, sizes, by_hand)
    division = dataclasses.replace(program.division, tile_sizes=sizes, hints=hints)
    return dataclasses.replace(program, division=division)


def processors(device: torch.device, target: str) -> int | None:
    """The multiprocessors of the GPU that `target`'s code is for, if the tensors are on one."""
    if device.type == "cuda" and target == target_of(device):
        return multiprocessors(device)
    return None


def stored_for(definition: Definition, path: Path) -> list[Tuning]:
    """The file's entries for this kernel, which may name only what the kernel has."""
    memories = [kind for kind in definition.kinds.values() if isinstance(kind, MemoryType)]
    known = {
        "dtypes": typed_arguments(definition),
        "sizes": union(definition.division.rules, *(kind.axes for kind in memories)),
        "tiles": list(definition.division.tile_sizes),
    }
    every, name = read(path), definition.name
    for other in sorted({tuning.kernel for tuning in every} - {name}):
        if _plain(other) == _plain(name):
            warnings.warn(
                f"{path} has an entry for {other!r}, which does not apply to {name!r}. "
                "If it should, spell the name exactly.",
                RuntimeWarning,
                stacklevel=3,
            )
    found = [tuning for tuning in every if tuning.kernel == name]
    for tuning in found:
        for part, names in known.items():
            if unknown := [x for x in getattr(tuning, part) if x not in names]:
                raise ArtifactError(
                    f"An entry for '{tuning.kernel}' in {path} has {unknown[0]!r} in \"{part}\", "
                    f"but the kernel has only {', '.join(names)} there. If the kernel has "
                    "changed, remove the entry and tune again."
                )
    return found


def _plain(name: str) -> str:
    return re.sub(r"\W", "", unicodedata.normalize("NFKC", name).casefold())


def read(path: Path) -> list[Tuning]:
    try:
        data = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise ArtifactError(f"Cannot read the tuning file {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise ArtifactError(
            f"{path} is damaged, or is no tuning file: {error}. Mend it, or name another file."
        ) from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ArtifactError(
            f'{path} is no tuning file: it lacks "format": "{FORMAT}". Name another file.'
        )
    if is_count(version := data.get("version")):
        check_version(path, data["version"], VERSION)
    entries = data.get("entries")
    if not is_count(version) or not isinstance(entries, list) or len(data) > 3:
        raise ArtifactError(
            f'{path} is damaged: beside "format" it must have "version": {VERSION} and a list of '
            '"entries", and nothing else.'
        )
    return [_entry(entry, f"Entry {n} of {path}") for n, entry in enumerate(entries, 1)]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f'an object has "{repeated[0]}" twice')
    return dict(pairs)


def _table(valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(valid, value.values()))


def _is_size(value: Any) -> bool:
    match value:
        case [low, high] if type(low) is int:
            return high is None or (type(high) is int and low <= high)
    return type(value) is int and value >= 0


_FIELDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "kernel": (lambda x: isinstance(x, str) and x == x.strip() != "", "a kernel's name"),
    "target": (targets.NAMES.__contains__, f"one of {', '.join(targets.NAMES)}"),
    "dtypes": (_table((None, *DTYPES).__contains__), 'dtypes by argument, as in {"a": "bf16"}'),
    "sizes": (_table(_is_size), 'sizes or ranges by axis, as in {"D": 64, "M": [1, 16]}'),
    "tiles": (
        _table(is_tile_size),
        f'positive integers by axis, as in {{"M": 128}}, up to {MAX_TILE}',
    ),
    "stages": (is_count, "a positive integer"),
    "waves": (is_count, "a positive integer"),
    "note": (lambda x: isinstance(x, str), "a string"),
}


def _entry(entry: Any, where: str) -> Tuning:
    if not isinstance(entry, dict) or entry.get("kernel") is None:
        raise ArtifactError(f'{where} must be an object that names its "kernel".')
    for name, value in entry.items():
        if name not in _FIELDS:
            raise ArtifactError(f'{where} has "{name}". Its fields are {", ".join(_FIELDS)}.')
        valid, expected = _FIELDS[name]
        if value is not None and not valid(value):
            raise ArtifactError(f'{where} has "{name}": {json.dumps(value)}. Give {expected}.')
    return Tuning(**{name: value for name, value in entry.items() if value is not None})


def check_writable(path: Path) -> None:
    """Raises now what `store` would raise after the work of tuning."""
    if path.exists():
        read(path)
    folder = path.resolve().parent
    needed = [folder, *([path] if path.exists() else [])]
    if not folder.is_dir() or not all(os.access(x, os.W_OK) for x in needed):
        raise ArtifactError(f"Cannot write {path}. Name a writable file in a folder that exists.")


def store(path: Path, tuning: Tuning) -> None:
    """Appends the entry, drops one with the same key, and keeps all the others."""
    path = path.resolve()
    # Other processes may be adding their own entries. This kind of lock leaves no file behind.
    with filelock.SoftFileLock(path.with_name(".lorawave.lock"), timeout=60):
        others = [x for x in read(path) if x.key != tuning.key] if path.exists() else []
        write_atomically(path, _text([*others, tuning]).encode())


def _text(tunings: list[Tuning]) -> str:
    """An entry to a line, so that a diff shows what was tuned."""
    lines = (json.dumps({k: v for k, v in vars(x).items() if v}) for x in tunings)
    entries = ",\n".join(f"    {line}" for line in lines)
    head = f'  "format": "{FORMAT}",\n  "version": {VERSION},\n'
    return f'{{\n{head}  "entries": [\n{entries}\n  ]\n}}\n'
