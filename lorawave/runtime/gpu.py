"""Launches a GPU kernel's code object on torch's current stream, so CUDA graphs capture it."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Sequence
from typing import Any

import torch

from lorawave.codegen import targets
from lorawave.codegen.abi import COUNTER_BYTES, Entry
from lorawave.runtime.artifact import Artifact
from lorawave.runtime.binding import Call
from lorawave.runtime.launch import Launch, driver, grid, multiprocessors, packer
from lorawave.runtime.private import current_stream, on_device

_END_OF_EXTRA = {"cuda": 0, "hip": 3}
_KEPT_BYTES = 256 << 10
_kept: dict[torch.device, torch.Tensor] = {}


def _kept_scratch(device: torch.device, entry: Entry) -> int:
    """The address of the scratch that all launches on a device's default stream share.

    They run in turn, from whichever thread, and no graph can capture that stream. A launch on any
    other stream allocates, so that a graph's pool owns its scratch and keeps nothing else.
    A kernel that has no counter starts after it.
    """
    if (kept := _kept.get(device)) is None:
        fresh = torch.empty(COUNTER_BYTES + _KEPT_BYTES, dtype=torch.uint8, device=device)
        kept = _kept.setdefault(device, fresh.zero_())
    return kept.data_ptr() + COUNTER_BYTES - entry.counter_bytes


class _Extra(threading.local):
    """The list through which both drivers take packed parameters. They copy them at the launch.

    Here it is followed by what it points to: their size, and then the parameters themselves.
    """

    def __init__(self, size: int, end: int) -> None:
        buffer = ctypes.create_string_buffer(48 + size)
        self.address = at = ctypes.addressof(buffer)
        struct.pack_into("<6Q", buffer, 0, 1, at + 48, 2, at + 40, end, size)
        self.parameters = memoryview(buffer).cast("B")[48:]


class GpuLauncher:
    def __init__(self, artifact: Artifact, entry: Entry) -> None:
        self.code, self.entry = artifact.code[entry.symbol], entry
        self.target = targets.GPUS[artifact.target]
        self._functions: dict[int, Any] = {}
        self._layout = struct.Struct(f"<Q{8 * len(entry.slots)}s")  # The scratch, then the slots.
        self._extra = _Extra(self._layout.size, _END_OF_EXTRA[self.target.driver])

    def prepare(self, call: Call) -> Launch:
        entry, device, index = self.entry, call.device, call.device.index
        vendor = driver(self.target.driver)
        count = grid(entry, call, self.target.max_workgroups, multiprocessors(device))
        if index not in self._functions:
            with torch.cuda.device(index):
                self._functions[index] = vendor.load(self.code, entry)
        start = vendor.starter(self._functions[index], entry, count)
        extra, fill, pack = self._extra, self._layout.pack_into, packer(entry, call)
        room, kept = entry.room(count), 0

        def launch(
            tensors: Sequence[torch.Tensor], at: Sequence[int], scalars: Sequence[Any]
        ) -> None:
            nonlocal kept
            stream = current_stream(index)
            if not room:
                scratch = 0
            elif stream == 0 and room <= _KEPT_BYTES:
                scratch = kept = kept or _kept_scratch(device, entry)
            else:
                owned = torch.empty(room, dtype=torch.uint8, device=device)
                scratch = (owned.zero_() if entry.counter_bytes else owned).data_ptr()
            fill(extra.parameters, 0, scratch, pack(at, scalars))
            start(stream, extra.address)

        return on_device(device, launch)
