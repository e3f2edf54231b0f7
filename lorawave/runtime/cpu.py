"""Launches CPU kernels on IREE's worker threads, in place on torch's memory."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Sequence
from typing import Any

import iree.runtime as rt
import torch

from lorawave.codegen.abi import WORKER_BYTES, Entry
from lorawave.runtime.artifact import Artifact
from lorawave.runtime.binding import Call
from lorawave.runtime.launch import Launch, grid, packer, span

_MAX_WORKGROUPS = (1 << 31) - 1
_ELEMENTS = {
    "f32": "FLOAT_32",
    "f16": "FLOAT_16",
    "bf16": "BFLOAT_16",
    "i8": "INT_8",
    "u8": "INT_8",
    "i16": "INT_16",
    "i32": "INT_32",
    "i64": "INT_64",
    "bool": "BOOL_8",
}
_PLACEHOLDER = torch.empty(16)  # Stands in for an empty tensor, whose null pointer crashes IREE.


class _Process:
    """IREE's device, which does not survive a fork. Its workers run one kernel at a time."""

    def __init__(self) -> None:
        self.instance, self.lock = rt.VmInstance(), threading.Lock()
        rt.flags.parse_flags(f"--task_worker_local_memory={WORKER_BYTES}")
        self.device = rt._binding.create_hal_driver("local-task").create_default_device()
        self.hal = rt.create_hal_module(self.instance, self.device)

    def view(self, address: int, nbytes: int, shape: Sequence[int], element: str) -> Any:
        memory = (ctypes.c_char * nbytes).from_address(address)
        kind = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE)
        buffer = self.device.allocator.import_host_allocation(
            memory, kind, int(rt.BufferUsage.DEFAULT)
        )
        return rt.HalBufferView(buffer, list(shape), getattr(rt.HalElementType, _ELEMENTS[element]))


@functools.cache
def _process(pid: int) -> _Process:
    return _Process()


class CpuLauncher:
    def __init__(self, artifact: Artifact, entry: Entry) -> None:
        self.artifact, self.entry = artifact, entry
        self._loaded: dict[int, tuple[Any, ...]] = {}

    def prepare(self, call: Call) -> Launch:
        count, pack = grid(self.entry, call, _MAX_WORKGROUPS), packer(self.entry, call)

        def launch(tensors: Sequence[torch.Tensor], scalars: Sequence[Any]) -> None:
            process, context, function, block, view = self._load()
            slots, arguments = pack(tensors, scalars), rt.VmVariantList(2)
            arguments.push_ref(view)
            arguments.push_int(count)
            with process.lock:
                ctypes.memmove(block.data_ptr(), slots, len(slots))
                context.invoke(function, arguments, rt.VmVariantList(1))

        return self._launch_saved if self.entry.specialization.contiguous else launch

    def _load(self) -> tuple[Any, ...]:
        if (pid := os.getpid()) not in self._loaded:
            process, saved = _process(pid), self.entry.specialization.contiguous
            module = rt.VmModule.copy_buffer(process.instance, self.artifact.vmfb)
            function = module.lookup_function(self.artifact.interface.name if saved else "main")
            with torch.device("cpu"):
                block = torch.zeros(len(self.entry.slots) + 1, dtype=torch.int64)
            view = process.view(block.data_ptr(), block.nbytes, [block.nbytes], "i8")
            self._loaded[pid] = (
                process,
                rt.VmContext(process.instance, [process.hal, module]),
                function,
                block,
                view,
            )
        return self._loaded[pid]

    def _launch_saved(self, tensors: Sequence[torch.Tensor], scalars: Sequence[Any]) -> None:
        """Calls the function that IREE's own tools would."""
        process, context, function, *_ = self._load()
        interface = self.artifact.interface
        values = dict(zip([*interface.memories, *interface.scalars], [*tensors, *scalars]))
        arguments, results = rt.VmVariantList(len(values)), rt.VmVariantList(len(interface.written))
        for name in self.artifact.extra["parameters"]:
            if name in interface.memories:
                tensor = values[name] if values[name].numel() else _PLACEHOLDER
                arguments.push_ref(
                    process.view(
                        tensor.data_ptr(),
                        span(tensor),
                        values[name].shape,
                        interface.memories[name][1],
                    )
                )
            elif name in interface.scalars:
                (arguments.push_float if interface.scalars[name] == "f32" else arguments.push_int)(
                    values[name]
                )
        with process.lock:
            context.invoke(function, arguments, results)
