"""Launches a GPU kernel's code object on torch's current stream, so CUDA graphs capture it."""

from __future__ import annotations

import ctypes
import functools
import itertools
import re
import struct
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lorawave.codegen import targets
from lorawave.codegen.abi import COUNTER_BYTES, NO_COUNTER, Entry
from lorawave.runtime.artifact import Artifact
from lorawave.runtime.binding import Call
from lorawave.runtime.launch import Launch, Slots, driver, grid, multiprocessors, target_of
from lorawave.runtime.private import current_stream, on_device, profiling

_END_OF_EXTRA = {"cuda": 0, "hip": 3}
_KEPT_BYTES = 512 << 10
_LIST_BYTES = 48
_kept: dict[int, Iterator[int]] = {}  # By the device's number.
# A device's lock also guards each launch's parameters until the driver has copied them.
_in_order: dict[int, threading.Lock] = {}


def _kept_scratch(device: torch.device) -> Iterator[int]:
    """The addresses of the scratch that launches on a device's default stream take in turn.

    There are two, since a kernel may start while the one before it ends. No graph can capture that
    stream. A launch on any other allocates, so that a graph's pool owns its scratch and no more.
    """
    kept = torch.empty((2, COUNTER_BYTES + _KEPT_BYTES), dtype=torch.uint8, device=device).zero_()
    torch.cuda.synchronize(device)  # A running kernel may still have that memory.
    return _kept.setdefault(device.index, map(torch.Tensor.data_ptr, itertools.cycle(kept)))


def _extra(size: int, fixed: bytes, end: int) -> tuple[memoryview, int]:
    """The list through which both drivers take packed parameters, and its address.

    It is followed by what it points to: their size, room for `size` bytes, and the `fixed` ones.
    """
    buffer = bytearray(_LIST_BYTES + size) + fixed
    at = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    struct.pack_into("<6Q", buffer, 0, 1, at + _LIST_BYTES, 2, at + 40, end, size + len(fixed))
    return memoryview(buffer)[_LIST_BYTES:], at


def retargeted(ptx: bytes, arch: str) -> bytes:
    """TMA's descriptors tie PTX to the one architecture that it names, though others have them."""
    return re.sub(rb"(?m)^\.target \w+", f".target {arch}".encode(), ptx, count=1)


class GpuLauncher:
    def __init__(self, artifact: Artifact, entry: Entry) -> None:
        self.code, self.entry = artifact.code[entry.symbol], entry
        self.target = targets.GPUS[artifact.target]
        self._may_start_early = b"griddepcontrol.wait" in self.code
        self._functions: dict[int, Any] = {}

    def prepare(self, call: Call) -> Launch:
        entry, device, index = self.entry, call.device, call.device.index
        if f"{entry.symbol}()".encode() in self.code:  # An empty kernel loses its parameters.
            return lambda *_: None
        vendor = driver(self.target.driver)
        count = grid(entry, call, self.target.max_workgroups, multiprocessors(device))
        if index not in self._functions:
            code = self.code
            if self.target.tma and (card := targets.GPUS.get(target_of(device))):
                code = retargeted(code, card.arch)
            with torch.cuda.device(index):
                self._functions[index] = vendor.load(code, entry)
        shape = self._functions[index], entry, count, entry.cluster(call.sizes, count)
        start = early = vendor.starter(*shape)
        if self._may_start_early:
            early = vendor.starter(*shape, early=True)
        slots = Slots(entry, call)
        layout = struct.Struct(f"<Q{slots.codes}")  # The scratch comes first.
        parameters, extra = _extra(layout.size, slots.fixed, _END_OF_EXTRA[self.target.driver])
        fill = functools.partial(layout.pack_into, parameters, 0)
        in_order = _in_order.setdefault(index, threading.Lock())
        room, unused = entry.room(count), NO_COUNTER * bool(entry.counter_bytes)
        claims = unused and entry.workgroups(call.sizes) > count
        # The default stream keeps its counters at 0. Zeroing another pays if tiles are uneven.
        skipped, zeroes = COUNTER_BYTES - entry.counter_bytes, claims and entry.uneven
        skipped += 0 if claims else unused

        def launch(
            tensors: Sequence[torch.Tensor], at: Sequence[int], scalars: Sequence[Any]
        ) -> None:
            stream, scratch = current_stream(index), 0
            if not (usual := not stream and room <= _KEPT_BYTES) and room:
                owned = torch.empty(room, dtype=torch.uint8, device=device)
                scratch = owned.zero_().data_ptr() if zeroes else owned.data_ptr() + unused
            with in_order:
                if usual and room:  # A kernel without a counter leaves that of the others at zero.
                    scratch = next(_kept.get(index) or _kept_scratch(device)) + skipped
                try:
                    fill(scratch, *at, *scalars)
                except (struct.error, OverflowError):
                    fill(scratch, *at, *slots.fitted(scalars))
                # A profile would count an early start's wait as the kernel's own time.
                (early if usual and not profiling() else start)(stream, extra)

        return on_device(device, launch)
