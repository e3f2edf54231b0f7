"""The targets, as data. A pass asks what a target can do, never what it is called."""

from __future__ import annotations

import functools
import platform
from dataclasses import dataclass
from pathlib import Path

from lorawave.codegen import instructions as matrix
from lorawave.dsl.errors import TargetError

KIB = 1024


@dataclass(frozen=True)
class CpuTarget:
    """This machine's processor. Code compiled for it may use every one of `features`."""

    name: str
    lanes: int  # f32 elements in a vector register
    registers: int  # vector registers
    machine: str
    features: tuple[str, ...]


@dataclass(frozen=True)
class GpuTarget:
    name: str
    driver: str  # IREE's name for it: "cuda" or "hip"
    wave: int  # threads in a wave
    shared_bytes: int  # for one workgroup
    registers: int  # 32-bit, for one thread
    matrix: matrix.MatrixInstruction
    max_workgroups: int
    tma: bool = False  # Has a copy engine for tiles, which a producer warp drives.
    async_copy: bool = False  # Threads can copy from global to shared memory without waiting.
    matrix_loads: bool = False  # Has `ldmatrix`.
    processors: int = 0  # The size of a persistent grid where the device cannot be asked.


Target = CpuTarget | GpuTarget

_CUDA_GRID, _HIP_GRID = (1 << 31) - 1, (1 << 32) // 256 - 1

GPUS = {
    target.name: target
    for target in (
        # 99 KiB is what consumer cards, such as the RTX 3090, give a workgroup.
        GpuTarget(
            "sm_80",
            "cuda",
            32,
            99 * KIB,
            255,
            matrix.MMA_SYNC,
            _CUDA_GRID,
            async_copy=True,
            matrix_loads=True,
        ),
        GpuTarget(
            "sm_90a",
            "cuda",
            32,
            227 * KIB,
            240,
            matrix.WGMMA,
            _CUDA_GRID,
            tma=True,
            async_copy=True,
            matrix_loads=True,
            processors=132,
        ),
        GpuTarget("gfx942", "hip", 64, 64 * KIB, 512, matrix.MFMA_16X16X16, _HIP_GRID),
        GpuTarget("gfx950", "hip", 64, 160 * KIB, 512, matrix.MFMA_16X16X32, _HIP_GRID),
        GpuTarget("gfx1100", "hip", 32, 64 * KIB, 256, matrix.WMMA_RDNA3, _HIP_GRID),
        GpuTarget("gfx1201", "hip", 32, 64 * KIB, 256, matrix.WMMA_RDNA4, _HIP_GRID),
    )
}
NAMES = ("cpu", *GPUS)


@functools.cache
def host() -> CpuTarget:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    listed = next((line for line in lines if line.startswith(("flags", "Features"))), ":")
    features = tuple(sorted(listed.partition(":")[2].split())) or (platform.processor(),)
    machine = platform.machine().lower()
    if "avx512f" in features:
        return CpuTarget("cpu", 16, 32, machine, features)
    if machine in ("aarch64", "arm64"):
        return CpuTarget("cpu", 4, 32, machine, features)
    return CpuTarget("cpu", 8, 16, machine, features)


def named(name: str) -> Target:
    if name not in NAMES:
        raise TargetError(f"Unknown target {name!r}. The targets are {', '.join(NAMES)}.")
    return host() if name == "cpu" else GPUS[name]
