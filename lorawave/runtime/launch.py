"""What all launchers share: packing a call's slots, and choosing the launcher for a device."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch

from lorawave.codegen import targets
from lorawave.codegen.abi import Entry
from lorawave.dsl.errors import ArgumentError, ResourceError, TargetError
from lorawave.dsl.types import i64, wrap
from lorawave.runtime import neuron
from lorawave.runtime.binding import Call, strides

Launch = Callable[[Sequence[torch.Tensor], Sequence[int], Sequence[Any]], None]
"""Runs a call again, with other tensors of the same shapes and strides, and other scalars.

It also takes the tensors' addresses. Code that was compiled for its device needs only those.
"""

Start = Callable[[int, int], None]
"""Has a GPU's driver start a kernel, given a stream and the address of the parameters' list."""


class Launcher(Protocol):
    def prepare(self, call: Call) -> Launch: ...


class Driver(Protocol):
    """A vendor's module API. Code is loaded and started with the tensors' device current."""

    def check(self, target: targets.GpuTarget) -> None:
        """Raises a `TargetError` if it is too old for the target's code."""

    def load(self, code: bytes, entry: Entry) -> Any: ...

    def starter(
        self, function: Any, entry: Entry, workgroups: int, cluster: int = 1, early: bool = False
    ) -> Start:
        """An `early` kernel may start on the default stream before the last one has ended."""


def run(launch: Launch, tensors: Iterable[torch.Tensor], scalars: Iterable[Any]) -> None:
    launch(given := list(tensors), [x.data_ptr() for x in given], list(scalars))


class Slots:
    """A call's slots: addresses and scalars, in `struct`'s `codes`, and then what is `fixed`."""

    def __init__(self, entry: Entry, call: Call) -> None:
        steps = {name: strides(tensor) for name, tensor in call.tensors.items()}
        fixed = [
            call.sizes[slot.name] if slot.kind == "size" else steps[slot.name][slot.dim]
            for slot in entry.slots
            if slot.kind in ("size", "stride")
        ]
        self.fixed = struct.pack(f"<{len(fixed)}q", *fixed)
        self._floats = [isinstance(value, float) for value in call.scalars.values()]
        self.codes = "Q" * len(call.tensors) + "".join("f4x" if f else "q" for f in self._floats)

    def fitted(self, scalars: Sequence[Any]) -> list[Any]:
        """`struct` refuses an unsigned integer, and too large a float."""
        pairs = zip(scalars, self._floats)
        return [ctypes.c_float(x).value if f else wrap(int(x), i64) for x, f in pairs]

    def pack(self, addresses: Sequence[int], scalars: Sequence[Any]) -> bytes:
        return struct.pack(f"<{self.codes}", *addresses, *self.fitted(scalars)) + self.fixed


def grid(entry: Entry, call: Call, limit: int, processors: int = 0) -> int:
    count = entry.workgroups(call.sizes)
    if count > limit:
        tiles = ", ".join(
            f"{call.sizes[a]} along {a} in tiles of {n}" for a, n in entry.grid.items()
        )
        raise ResourceError(
            f"This call needs {count} workgroups ({tiles}), but the limit is {limit}. "
            "Use larger tiles."
        )
    return min(count, processors * entry.resident) if entry.persistent else count


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def target_of(device: torch.device) -> str:
    """The name of the target whose code runs on `device`. The error says why there is none."""
    if device.type == "cpu":
        return "cpu"
    if device.type in (neuron.NATIVE, neuron.LAZY):
        return neuron.target(device)
    if device.type != "cuda":
        raise ArgumentError(
            f"Kernels run on CPU and GPU tensors, but these are on the device '{device}'."
        )
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        name = properties.gcnArchName.partition(":")[0]
        if name not in targets.GPUS:
            known = ", ".join(x.name for x in targets.GPUS.values() if x.driver == "hip")
            raise TargetError(f"{properties.name} is a {name}, but lorawave needs one of {known}.")
    elif (capability := (properties.major, properties.minor)) < (7, 5):
        raise TargetError(
            f"{properties.name} has compute capability {properties.major}.{properties.minor}, "
            "but lorawave needs 7.5."
        )
    else:
        name = targets.CAPABILITIES.get(capability) or targets.CAPABILITIES.get(
            capability[0], "sm_80"
        )
    driver(targets.GPUS[name].driver).check(targets.GPUS[name])
    return name


@functools.cache
def driver(name: str) -> Driver:
    if name == "hip":
        from lorawave.runtime.hip import HipDriver

        return HipDriver()
    try:
        from lorawave.runtime.cuda import CudaDriver
    except ImportError as error:
        raise TargetError(f"NVIDIA GPUs need the package cuda-bindings ({error}).") from None
    return CudaDriver()
