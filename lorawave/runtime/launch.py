"""What all launchers share: packing a call's slots, and choosing the launcher for a device."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from lorawave.codegen import targets
from lorawave.codegen.abi import Entry
from lorawave.dsl.errors import ArgumentError, ResourceError, TargetError
from lorawave.runtime.binding import Call, strides

Launch = Callable[[Sequence[torch.Tensor], Sequence[Any]], None]
"""Runs a call again, with other tensors of the same shapes and strides, and other scalars."""

Start = Callable[[int, int], None]
"""Has a GPU's driver start a kernel, given a stream and the address of the parameters' list."""


class Launcher(Protocol):
    def prepare(self, call: Call) -> Launch: ...


def packer(entry: Entry, call: Call) -> Callable[[Sequence[torch.Tensor], Sequence[Any]], bytes]:
    """A function that gives the slots' bytes. Sizes and strides are packed once, here."""
    fixed = [
        call.sizes[slot.name] if slot.kind == "size" else strides(call.tensors[slot.name])[slot.dim]
        for slot in entry.slots
        if slot.kind in ("size", "stride")
    ]
    tail = struct.pack(f"<{len(fixed)}q", *fixed)
    floats = [isinstance(value, float) for value in call.scalars.values()]
    head = struct.Struct(f"<{len(call.tensors)}Q" + "".join("f4x" if f else "Q" for f in floats))
    address = torch.Tensor.data_ptr

    def pack(tensors: Sequence[torch.Tensor], scalars: Sequence[Any]) -> bytes:
        try:
            return head.pack(*map(address, tensors), *scalars) + tail
        except (struct.error, OverflowError):  # A negative integer, or too large a float.
            numbers = [
                ctypes.c_float(x).value if f else int(x) % (1 << 64)
                for x, f in zip(scalars, floats)
            ]
            return head.pack(*map(address, tensors), *numbers) + tail

    return pack


def span(tensor: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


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
    return min(count, processors) if entry.persistent else count


def target_of(device: torch.device) -> str:
    """The name of the target whose code runs on `device`."""
    if device.type == "cpu":
        return "cpu"
    if device.type == "neuron":
        return "trn2"
    if device.type != "cuda":
        raise ArgumentError(
            f"Kernels run on CPU and GPU tensors, but these are on the device '{device}'."
        )
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return targets.named(properties.gcnArchName.partition(":")[0]).name
    if properties.major < 8:
        raise TargetError(
            f"{properties.name} has compute capability {properties.major}.{properties.minor}, "
            "but lorawave needs 8.0."
        )
    return "sm_90a" if properties.major == 9 else "sm_80"
