"""CUDA's driver API, through cuda-bindings. The driver assembles the PTX when it is loaded."""

from __future__ import annotations

import functools
from typing import Any

import torch
from cuda.bindings import driver

from lorawave.codegen.abi import Entry
from lorawave.codegen.targets import GpuTarget
from lorawave.dsl.errors import TargetError
from lorawave.runtime.launch import Start

_FIRST_CUDA = {(8, 0): (12, 0), (8, 5): (12, 5), (8, 7): (12, 8)}  # For each version of PTX.
_SUCCESS = driver.CUresult.CUDA_SUCCESS
_DEFAULT_STREAM = driver.CUstream(0)  # An integer would be converted at every launch.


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


def _config(shape: tuple[int, ...], cluster: int, early: bool) -> Any:
    """For the default stream. `early` is programmatic dependent launch."""
    config, overlap, joined = driver.CUlaunchConfig(), *(driver.CUlaunchAttribute() for _ in "ab")
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    joined.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    sides = joined.value.clusterDim
    sides.x, sides.y, sides.z = cluster, 1, 1
    attributes = [overlap] * early + [joined] * (cluster > 1)
    config.attrs, config.numAttrs = attributes, len(attributes)
    config.gridDimX, config.gridDimY, config.gridDimZ = shape[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ, config.sharedMemBytes = shape[3:]
    return config


class CudaDriver:
    def check(self, target: GpuTarget) -> None:
        version = _checked("find its version", *driver.cuDriverGetVersion())
        if (found := (version // 1000, version % 1000 // 10)) < (oldest := _FIRST_CUDA[target.ptx]):
            raise TargetError(
                f"This NVIDIA driver is for CUDA {found[0]}.{found[1]}, but {target.name} needs "
                f"one for {oldest[0]}.{oldest[1]} or later."
            )

    def load(self, code: bytes, entry: Entry) -> Any:
        """Libraries assemble in parallel. A module would lock the context, even against torch."""
        _bind_context()
        what = f"load {entry.symbol}"
        library = _checked(what, *driver.cuLibraryLoadData(code + b"\0", [], [], 0, [], [], 0))
        kernel = _checked(what, *driver.cuLibraryGetKernel(library, entry.symbol.encode()))
        function = _checked(what, *driver.cuKernelGetFunction(kernel))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(what, *driver.cuFuncSetAttribute(function, limit, entry.resources["shared_bytes"]))
        return function

    def starter(
        self, function: Any, entry: Entry, workgroups: int, cluster: int = 1, early: bool = False
    ) -> Start:
        shape = workgroups, 1, 1, entry.threads, 1, 1, entry.resources["shared_bytes"]
        launch: Any = functools.partial(driver.cuLaunchKernel, function, *shape)
        if early or cluster > 1:
            config = _config(shape, cluster, early)

            def launch(stream: Any, none: int, extra: int) -> Any:
                if not early:
                    config.hStream = stream
                return driver.cuLaunchKernelEx(config, function, none, extra)

        def start(stream: int, extra: int) -> None:
            if launch(stream or _DEFAULT_STREAM, 0, extra)[0] != _SUCCESS:
                _bind_context()
                _checked(f"launch {entry.symbol}", *launch(stream, 0, extra))

        return start
