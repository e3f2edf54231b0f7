"""Launches a GPU kernel's code object on torch's current stream, so CUDA graphs capture it."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from lorawave.codegen import targets
from lorawave.codegen.abi import Entry
from lorawave.runtime.artifact import Artifact
from lorawave.runtime.binding import Call
from lorawave.runtime.launch import Launch, grid, packer


class Driver(Protocol):
    """A vendor's module API. Both calls are made with the tensors' device current."""

    def load(self, code: bytes, entry: Entry) -> Any: ...

    def launch(
        self, function: Any, entry: Entry, workgroups: int, stream: int, extra: int
    ) -> None: ...


@functools.cache
def _driver(name: str) -> Driver:
    if name == "cuda":
        from lorawave.runtime.cuda import CudaDriver

        return CudaDriver()
    from lorawave.runtime.hip import HipDriver

    return HipDriver()


def extra_packer(slot_bytes: int, end: int) -> Callable[[int, bytes], ctypes.Array[ctypes.c_char]]:
    """Makes the `extra` list in which both drivers take packed parameters, and after it its data.

    A kernel's parameters are the pointer of its first binding, which is scratch, then its slots.
    """
    layout = struct.Struct(f"<7Q{slot_bytes}s")
    empty, size = ctypes.c_char * layout.size, 8 + slot_bytes

    def with_extra(scratch: int, slots: bytes) -> ctypes.Array[ctypes.c_char]:
        buffer = empty()
        base = ctypes.addressof(buffer)
        layout.pack_into(buffer, 0, 1, base + 48, 2, base + 40, end, size, scratch, slots)
        return buffer

    return with_extra


_END_OF_EXTRA = {"cuda": 0, "hip": 3}


class GpuLauncher:
    def __init__(self, artifact: Artifact, entry: Entry) -> None:
        self.code, self.entry, self.target = (
            artifact.code[entry.symbol],
            entry,
            targets.GPUS[artifact.target],
        )
        self._functions: dict[int, Any] = {}

    def prepare(self, call: Call) -> Launch:
        entry, device, index = self.entry, call.device, call.device.index
        driver, end = _driver(self.target.driver), _END_OF_EXTRA[self.target.driver]
        processors = torch.cuda.get_device_properties(device).multi_processor_count
        count, pack = grid(entry, call, self.target.max_workgroups, processors), packer(entry, call)
        if index not in self._functions:
            with torch.cuda.device(index):
                self._functions[index] = driver.load(self.code, entry)
        function, room = self._functions[index], count * entry.scratch_bytes
        slots = pack(list(call.tensors.values()), list(call.scalars.values()))
        with_extra = extra_packer(len(slots), end)

        def launch(tensors: Sequence[torch.Tensor], scalars: Sequence[Any]) -> None:
            previous = torch.cuda._exchange_device(index)
            try:
                scratch = torch.empty(room, dtype=torch.uint8, device=device) if room else None
                address = 0 if scratch is None else scratch.data_ptr()
                extra = with_extra(address, pack(tensors, scalars))
                stream = torch._C._cuda_getCurrentRawStream(index)
                driver.launch(function, entry, count, stream, ctypes.addressof(extra))
            finally:
                torch.cuda._maybe_exchange_device(previous)

        return launch
