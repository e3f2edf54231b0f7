"""Loads and runs a saved kernel, without the compiler."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch

from lorawave.codegen import targets
from lorawave.codegen.abi import ALIGNMENT
from lorawave.compiled import check_device, describe, emulation, native_launcher
from lorawave.dsl.errors import ArgumentError, ArtifactError
from lorawave.runtime import overlap
from lorawave.runtime.artifact import Artifact
from lorawave.runtime.binding import Call, satisfies, specialize
from lorawave.runtime.launch import run
from lorawave.runtime.nki import NkiModule

# The x86 extensions that compiled arithmetic can use. Linux's other flags serve the system.
_INSTRUCTIONS = (
    *("sse", "ssse", "pni", "avx", "amx", "apx", "fma", "f16c", "xop", "gfni", "mmx", "3dnow"),
    *("bmi", "abm", "adx", "tbm", "popcnt", "movbe", "cmov", "cx", "lahf", "pclmul", "vpclmul"),
)


def load(path: str | os.PathLike[str]) -> LoadedKernel:
    """Opens a file that `CompiledKernel.save` wrote. It holds native code: trust its source."""
    with open(path, "rb") as file:
        data = file.read()
    if NkiModule.is_saved(data):
        return LoadedKernel(NkiModule.from_bytes(data, str(path)))
    artifact = Artifact.from_bytes(data, str(path))
    host = targets.host()
    machine, *features = artifact.extra.get("cpu") or [host.machine]
    used = (x for x in features if machine != "x86_64" or x.startswith(_INSTRUCTIONS))
    missing = sorted({machine, *used} - {host.machine, *host.features})
    if "parameters" not in artifact.extra:
        raise ArtifactError(
            f"{path} is an entry of the cache. Write a kernel with its save method."
        )
    if missing:
        raise ArtifactError(
            f"{path} was compiled for a CPU with {', '.join(missing)}, which this one lacks. "
            "Compile it here."
        )
    return LoadedKernel(artifact)


class LoadedKernel:
    """Call it like the kernel. Compile-time arguments may be left out; if given they must match."""

    def __init__(self, artifact: Artifact | NkiModule) -> None:
        self.name, self.target = artifact.interface.name, artifact.target
        self._artifact = artifact
        if self.target not in targets.NAMES:
            raise ArtifactError(
                f"'{self.name}' was saved for {self.target}, which this lorawave does not know. "
                "Upgrade lorawave."
            )
        if isinstance(artifact, Artifact):
            self._launchers = [native_launcher(artifact, entry) for entry in artifact.entries]

    def __repr__(self) -> str:
        return f"<LoadedKernel {self.name} for {self.target}>"

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if isinstance(module := self._artifact, NkiModule):
            self._run_nki(module, module.interface.bind(self._named(args, kwargs), module.sizes))
            return
        interface, entries = module.interface, module.entries
        given = interface.bind(self._named(args, kwargs), entries[0].specialization.sizes)
        check_device(self.name, self.target, given.device)
        if given.writes_nothing:
            return
        call = given._replace(
            tensors={name: _packed(t.detach()) for name, t in given.tensors.items()}
        )
        found = specialize(call, (), alignment_matters=True)
        launcher = next(
            x
            for x, entry in zip(self._launchers, entries)
            if satisfies(found, entry.specialization)
        )
        store = overlap.copy_back({k: given.tensors[k].detach() for k in interface.written})
        run(overlap.prepare(launcher, call), call.tensors.values(), call.scalars.values())
        for name in interface.written:
            original = given.tensors[name].detach()
            if original.data_ptr() != call.tensors[name].data_ptr():
                store(name, call.tensors[name])
            torch.autograd.graph.increment_version(original)

    def _run_nki(self, module: NkiModule, call: Call) -> None:
        if not (call.device.type == "cpu" and emulation.target == self.target):
            check_device(self.name, self.target, call.device)
        if not call.writes_nothing:
            run(module.prepare(call), call.tensors.values(), call.scalars.values())

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        extra = self._artifact.extra
        every, constants = extra["parameters"], extra["constants"]
        if any("." in name for name in every):
            args, kwargs = (), self._fields(args, kwargs)
        needed = [name for name in every if name not in constants]
        skips = len(args) <= len(needed) and any(
            describe(value) != constants[name]
            for name, value in zip(every, args)
            if name in constants
        )
        values = dict(zip(needed if skips else every, args))
        wrong = len(args) > len(every) or not set(kwargs) <= set(every) - set(values)
        values = extra["defaults"] | values | kwargs
        if wrong or not set(needed) <= set(values):
            raise ArgumentError(
                f"'{self.name}' takes the arguments {', '.join(every)}, "
                f"but got {len(args) + len(kwargs)}."
            )
        for name, fixed in constants.items():
            if name in values and describe(values[name]) != fixed:
                raise ArgumentError(
                    f"The argument '{name}' of '{self.name}' was saved as {fixed}, "
                    f"not {describe(values[name])}."
                )
        return values

    def _fields(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """For a kernel with structured arguments, whose file names each field."""
        every, constants = self._artifact.extra["parameters"], self._artifact.extra["constants"]
        names = list(dict.fromkeys(name.partition(".")[0] for name in every))
        if len(args) > len(names):
            raise ArgumentError(f"'{self.name}' takes the arguments {', '.join(names)}.")
        given = dict(zip([x for x in names if len(args) == len(names) or x not in constants], args))
        given, found = given | kwargs, {k: x for k, x in kwargs.items() if k not in names}
        for name, (first, *path) in ((name, name.split(".")) for name in every):
            if first in given:
                found[name] = functools.reduce(
                    lambda x, key: getattr(x, key, None), path, given[first]
                )
        return found


def _packed(tensor: torch.Tensor) -> torch.Tensor:
    """Saved code takes contiguous, aligned tensors. Any other goes through a copy."""
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
