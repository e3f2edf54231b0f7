"""Launches a GPU kernel's code object on torch's current stream, so CUDA graphs capture it."""

from __future__ import annotations

import ctypes
import itertools
import struct
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lorawave.codegen import targets
from lorawave.codegen.abi import COUNTER_BYTES, Entry
from lorawave.runtime.artifact import Artifact
from lorawave.runtime.binding import Call
from lorawave.runtime.launch import Launch, driver, grid, multiprocessors, packer
from lorawave.runtime.private import current_stream, on_device, profiling

_END_OF_EXTRA = {"cuda": 0, "hip": 3}
_KEPT_BYTES = 512 << 10
_kept: dict[torch.device, Iterator[int]] = {}
_in_order = threading.Lock()


def _kept_scratch(device: torch.device) -> Iterator[int]:
    """The addresses of the scratch that launches on a device's default stream take in turn.

    There are two, since a kernel may start while the one before it ends. No graph can capture that
    stream. A launch on any other allocates, so that a graph's pool owns its scratch and no more.
    """
    kept = torch.empty((2, COUNTER_BYTES + _KEPT_BYTES), dtype=torch.uint8, device=device).zero_()
    torch.cuda.synchronize(device)  # A running kernel may still have that memory.
    return _kept.setdefault(device, map(torch.Tensor.data_ptr, itertools.cycle(kept)))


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
        self._may_start_early = b"griddepcontrol.wait" in self.code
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
        start = early = vendor.starter(self._functions[index], entry, count)
        if self._may_start_early:
            early = vendor.starter(self._functions[index], entry, count, early=True)
        extra, fill, pack = self._extra, self._layout.pack_into, packer(entry, call)
        room, skipped = entry.room(count), COUNTER_BYTES - entry.counter_bytes

        def launch(
            tensors: Sequence[torch.Tensor], at: Sequence[int], scalars: Sequence[Any]
        ) -> None:
            if (stream := current_stream(index)) or room > _KEPT_BYTES:
                scratch = 0
                if room:
                    owned = torch.empty(room, dtype=torch.uint8, device=device)
                    scratch = (owned.zero_() if entry.counter_bytes else owned).data_ptr()
                fill(extra.parameters, 0, scratch, pack(at, scalars))
                return start(stream, extra.address)
            with _in_order:  # A kernel that has no counter leaves that of the others at zero.
                scratch = next(_kept.get(device) or _kept_scratch(device)) + skipped if room else 0
                fill(extra.parameters, 0, scratch, pack(at, scalars))
                # A profile would count an early start's wait as the kernel's own time.
                (start if profiling() else early)(0, extra.address)

        return on_device(device, launch)
