"""CUDA's driver API, through cuda-bindings. The driver assembles the PTX when it is loaded."""

from __future__ import annotations

from typing import Any

import torch
from cuda.bindings import driver

from lorawave.codegen.abi import Entry
from lorawave.dsl.errors import TargetError

_SUCCESS = driver.CUresult.CUDA_SUCCESS


def _checked(what: str, status: Any, *results: Any) -> Any:
    if status != _SUCCESS:
        raise TargetError(f"CUDA could not {what}: {status.name}.")
    return results[0] if results else None


def _bind_context() -> None:
    """A thread that torch has not used the GPU from has no context yet."""
    if not int(_checked("find its context", *driver.cuCtxGetCurrent())):
        device = _checked("find the device", *driver.cuDeviceGet(torch.cuda.current_device()))
        context = _checked("create a context", *driver.cuDevicePrimaryCtxRetain(device))
        _checked("use its context", *driver.cuCtxSetCurrent(context))


class CudaDriver:
    def load(self, code: bytes, entry: Entry) -> Any:
        _bind_context()
        what = f"load {entry.symbol} (it needs a driver for CUDA 12.7 or later)"
        module = _checked(what, *driver.cuModuleLoadData(code + b"\0"))
        function = _checked(what, *driver.cuModuleGetFunction(module, entry.symbol.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(what, *driver.cuFuncSetAttribute(function, limit, entry.resources["shared_bytes"]))
        return function

    def launch(self, function: Any, entry: Entry, workgroups: int, stream: int, extra: int) -> None:
        shape = workgroups, 1, 1, entry.threads, 1, 1, entry.resources["shared_bytes"]
        if driver.cuLaunchKernel(function, *shape, stream, 0, extra)[0] != _SUCCESS:
            _bind_context()
            _checked(
                f"launch {entry.symbol}", *driver.cuLaunchKernel(function, *shape, stream, 0, extra)
            )
