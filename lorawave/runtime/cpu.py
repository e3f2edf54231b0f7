"""Launches CPU kernels on IREE's worker threads, in place on torch's memory."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy
import torch

from lorawave.codegen.abi import WORKER_BYTES, Entry
from lorawave.codegen.jobs import after_fork
from lorawave.runtime.artifact import Artifact
from lorawave.runtime.binding import Call, span
from lorawave.runtime.files import reading
from lorawave.runtime.launch import Launch, Slots, grid

_MAX_WORKGROUPS = (1 << 31) - 1
_MAX_WORKERS = 64
_ALIGNED = 64  # IREE imports no other memory.
_ELEMENTS = {
    "f32": "FLOAT_32",
    "f16": "FLOAT_16",
    "bf16": "BFLOAT_16",
    "f8e4m3": "INT_8",
    "f8e5m2": "INT_8",
    "i8": "INT_8",
    "u8": "INT_8",
    "i16": "INT_16",
    "i32": "INT_32",
    "i64": "INT_64",
    "bool": "BOOL_8",
}
_PLACEHOLDER = torch.empty(16)  # Stands in for an empty tensor, whose null pointer crashes IREE.


class _Device:
    """So many of IREE's workers, which run one kernel at a time. One is the calling thread."""

    def __init__(self, workers: int) -> None:
        self.instance, self.lock = rt.VmInstance(), threading.Lock()
        rt._binding.disable_leak_checker()  # Devices last as long as the process, on purpose.
        # Pinned workers are quicker, but processes that share a machine would pin the same cores.
        unpinned = 0 if workers == _cores() else min(workers, _MAX_WORKERS)
        rt.flags.parse_flags(
            f"--task_worker_local_memory={WORKER_BYTES}",
            f"--task_topology_group_count={unpinned}",
            "--task_topology_nodes=all",  # As one pool. By default it takes one NUMA node's cores.
        )
        driver = rt._binding.create_hal_driver("local-task" if workers > 1 else "local-sync")
        self.device = driver.create_default_device()
        self.hal = rt.create_hal_module(self.instance, self.device)

    def view(self, address: int, nbytes: int, shape: Sequence[int], element: str) -> Any:
        memory = (ctypes.c_char * nbytes).from_address(address)
        kind = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE)
        usage = int(rt.BufferUsage.DEFAULT)
        buffer = self.device.allocator.import_host_allocation(memory, kind, usage)
        return rt.HalBufferView(buffer, list(shape), getattr(rt.HalElementType, _ELEMENTS[element]))


def _cores() -> int | None:
    """The machine's physical cores, where the system says."""
    lists = Path("/sys/devices/system/cpu").glob("cpu*/topology/thread_siblings_list")
    return len({file.read_text() for file in lists}) or os.cpu_count()


_devices: dict[int, _Device] = {}
_creating = threading.Lock()


def _device(workgroups: int) -> _Device:
    """Has as many workers as torch has threads."""
    workers = torch.get_num_threads() if workgroups > 1 else 1
    if workers not in _devices:
        with _creating:
            _devices[workers] = _devices.get(workers) or _Device(workers)
    return _devices[workers]


def _abandon_devices() -> None:
    """A forked child lacks the workers, so using a device or even freeing it would hang."""
    global _creating
    for device in _devices.values():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(device))
    _devices.clear()
    _creating = threading.Lock()


after_fork(_abandon_devices)


class _Module:
    """A kernel's code on one device, with the block of memory through which it gets its slots."""

    def __init__(self, device: _Device, artifact: Artifact, function: str, slots: int) -> None:
        with reading(f"The code of '{artifact.interface.name}'"):  # Another IREE may have made it.
            module = rt.VmModule.copy_buffer(device.instance, artifact.vmfb)
            self.context = rt.VmContext(device.instance, [device.hal, module])
        self.function = module.lookup_function(function)
        size = 8 * (slots + 1)
        room = numpy.zeros(size + _ALIGNED, numpy.uint8)
        block = room[-room.ctypes.data % _ALIGNED :][:size]
        self.block, self.view = block.data, device.view(block.ctypes.data, size, [size], "i8")


class CpuLauncher:
    def __init__(self, artifact: Artifact, entry: Entry) -> None:
        self.artifact, self.entry = artifact, entry
        self._modules: dict[_Device, _Module] = {}

    def prepare(self, call: Call) -> Launch:
        count, slots = grid(self.entry, call, _MAX_WORKGROUPS), Slots(self.entry, call)
        fill, fixed = struct.Struct(f"<{slots.codes}{len(slots.fixed)}s").pack_into, slots.fixed

        @functools.cache
        def bound(device: _Device) -> tuple[Any, Callable[[], Any]]:
            module, arguments = self._module(device, "main"), rt.VmVariantList(2)
            arguments.push_ref(module.view)
            arguments.push_int(count)
            given = module.function, arguments, rt.VmVariantList(1)
            return module.block, functools.partial(module.context.invoke, *given)

        def launch(
            tensors: Sequence[torch.Tensor], at: Sequence[int], scalars: Sequence[Any]
        ) -> None:
            device = _device(count)
            with device.lock:
                block, invoke = bound(device)
                try:
                    fill(block, 0, *at, *scalars, fixed)
                except (struct.error, OverflowError):
                    fill(block, 0, *at, *slots.fitted(scalars), fixed)
                invoke()

        def launch_saved(
            tensors: Sequence[torch.Tensor], at: Sequence[int], scalars: Sequence[Any]
        ) -> None:
            """Calls the function that IREE's own tools would, which returns what it wrote."""
            device, interface = _device(count), self.artifact.interface
            written = [
                x for name, x in zip(interface.memories, tensors) if name in interface.written
            ]
            with device.lock:
                module = self._module(device, interface.name)
                results = rt.VmVariantList(len(written))
                arguments = self._arguments(device, [*tensors, *scalars])
                module.context.invoke(module.function, arguments, results)
            for position, tensor in enumerate(written):
                if tensor.numel():
                    result = results.get_as_object(position, rt.HalBufferView).map()
                    source = numpy.frombuffer(result, numpy.uint8)
                    ctypes.memmove(tensor.data_ptr(), source.ctypes.data, tensor.nbytes)

        return launch_saved if self.entry.specialization.contiguous else launch

    def _module(self, device: _Device, function: str) -> _Module:
        if device not in self._modules:
            slots = len(self.entry.slots)
            self._modules[device] = _Module(device, self.artifact, function, slots)
        return self._modules[device]

    def _arguments(self, device: _Device, given: Sequence[Any]) -> Any:
        interface = self.artifact.interface
        values = dict(zip([*interface.memories, *interface.scalars], given))
        arguments = rt.VmVariantList(len(values))
        for name in self.artifact.extra["parameters"]:
            if name in interface.memories:
                tensor, element = values[name], interface.memories[name][1]
                home = tensor if tensor.numel() else _PLACEHOLDER
                arguments.push_ref(device.view(home.data_ptr(), span(home), tensor.shape, element))
            elif interface.scalars.get(name) == "f32":
                arguments.push_float(values[name])
            elif name in interface.scalars:
                arguments.push_int(values[name])
        return arguments
