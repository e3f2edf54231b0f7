"""HIP's module API, through the runtime library that a ROCm build of torch has loaded."""

from __future__ import annotations

import ctypes
from pathlib import Path
from typing import Any

from lorawave.codegen.abi import Entry
from lorawave.codegen.targets import GpuTarget
from lorawave.dsl.errors import TargetError
from lorawave.runtime.launch import Start


def _library() -> Any:
    """Streams belong to one copy of the runtime, so this finds torch's among the mapped files."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "libamdhip64.so" in line:
            return ctypes.CDLL(line[line.index("/") :])
    raise TargetError("HIP's runtime is not loaded. AMD GPUs need a ROCm build of torch.")


class HipDriver:
    def __init__(self) -> None:
        self.hip = _library()
        self.hip.hipGetErrorString.restype = ctypes.c_char_p
        self.hip.hipModuleLaunchKernel.argtypes = [
            ctypes.c_void_p,
            *[ctypes.c_uint] * 7,
            *[ctypes.c_void_p] * 3,
        ]

    def check(self, target: GpuTarget) -> None:
        """Whichever runtime torch has for the card takes its code objects."""

    def load(self, code: bytes, entry: Entry) -> Any:
        module, function, what = ctypes.c_void_p(), ctypes.c_void_p(), f"load {entry.symbol}"
        self._check(what, self.hip.hipModuleLoadData(ctypes.byref(module), code))
        self._check(
            what,
            self.hip.hipModuleGetFunction(ctypes.byref(function), module, entry.symbol.encode()),
        )
        return function

    def starter(
        self, function: Any, entry: Entry, workgroups: int, cluster: int = 1, early: bool = False
    ) -> Start:
        shape = workgroups, 1, 1, entry.threads, 1, 1, 0  # Its shared memory is static.
        launch, what = self.hip.hipModuleLaunchKernel, f"launch {entry.symbol}"
        return lambda stream, extra: self._check(
            what, launch(function, *shape, stream, None, extra)
        )

    def _check(self, what: str, status: int) -> None:
        if status:
            raise TargetError(
                f"HIP could not {what}: {self.hip.hipGetErrorString(status).decode()}."
            )
