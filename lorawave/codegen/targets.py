"""The targets, as data. A pass asks what a target can do, never what it is called."""

from __future__ import annotations

import functools
import os
import platform
from dataclasses import dataclass, replace
from pathlib import Path

from lorawave.codegen import instructions as matrix
from lorawave.codegen.instructions import MatrixInstruction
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
    processors: int = os.cpu_count() or 1

    @property
    def multiplies_pairs(self) -> bool:
        """Whether to use `vdpbf16ps`. It was only measured on AMD's cores, which have `sse4a`."""
        return self.lanes == 16 and {"avx512_bf16", "sse4a"}.issubset(self.features)


@dataclass(frozen=True)
class GpuTarget:
    name: str
    driver: str  # IREE's name for it: "cuda" or "hip"
    wave: int  # threads in a wave
    shared_bytes: int  # for one workgroup
    accumulators: int  # registers that a thread can spare for products' results and operands
    matrix: MatrixInstruction
    max_workgroups: int
    processors: int  # of a typical card, for when there is no device to ask
    multiplies: int  # 16-bit multiply-adds of one processor in a clock
    memory_bytes: int  # one processor's share of what global memory moves in a clock
    wide_matrix: MatrixInstruction | None = None  # For the kernels whose tiles fill it.
    code: str = ""  # The architecture that its code is compiled for, if not its name.
    ptx: tuple[int, int] = (0, 0)  # The oldest version that has its instructions.
    tuned_as: str = ""  # It also takes the tunings for this target.
    described: bool = False  # IREE does not know it, so its modules bring a description.
    slow_products: bool = False  # The card has much faster matrix instructions than `matrix`.
    tma: bool = False  # Has a copy engine for tiles, which a producer warp drives.
    multicast: bool = False  # One of its copies can go to two workgroups.
    starts_early: bool = False  # A kernel can set itself up while the one before it ends.
    async_copy: bool = False  # Threads can copy from global to shared memory without waiting.
    matrix_loads: bool = False  # Has `ldmatrix`.
    buffer_flags: int = 0  # The last word of a raw buffer's descriptor, if it has those.
    converts_float8: bool = False
    tf32: bool = False  # Its tensor cores take float32, rounded to 11 bits.
    splits_float32: bool = False  # Six 16-bit products are quicker than one on the ordinary cores.
    votes: bool = False  # A wave can branch on whether any of its threads meets a condition.

    @property
    def arch(self) -> str:
        return self.code or self.name

    @property
    def features(self) -> str:
        return f"+ptx{self.ptx[0]}{self.ptx[1]}" if self.driver == "cuda" else ""

    @property
    def generation(self) -> int:
        """NVIDIA's number for `arch`, such as 90."""
        return int(self.arch.removeprefix("sm_").removesuffix("a"))

    def runs_on(self, card: GpuTarget) -> bool:
        """Whether a card of that target has this one's instructions and shared memory."""
        if self.name == card.name or "hip" in (self.driver, card.driver):
            return self.name == card.name
        has = self.matrix in (matrix.MMA_SYNC_K8, matrix.MMA_SYNC) and card.tma >= self.tma
        later = self.tma or self.generation <= card.generation
        return has and later and self.shared_bytes <= card.shared_bytes


@dataclass(frozen=True)
class NkiTarget:
    """One NeuronCore. Its code is source for AWS's compiler, so it is no `Target` of IREE."""

    name: str
    sbuf_bytes: int  # Of each partition. It has 224 KiB, but AWS does not say how many are usable.


Target = CpuTarget | GpuTarget

_SM_80 = GpuTarget(
    name="sm_80",
    driver="cuda",
    wave=32,
    shared_bytes=99 * KIB,  # What consumer cards, such as the RTX 3090, give a workgroup.
    accumulators=176,
    matrix=matrix.MMA_SYNC,
    max_workgroups=(1 << 31) - 1,
    processors=108,
    multiplies=1024,
    memory_bytes=13,
    ptx=(8, 0),
    described=True,
    async_copy=True,
    matrix_loads=True,
    votes=True,
    tf32=True,
)
_LIKE_SM_80 = replace(_SM_80, tuned_as="sm_80")
_GFX942 = GpuTarget(
    name="gfx942",
    driver="hip",
    wave=64,
    shared_bytes=64 * KIB,
    accumulators=176,
    matrix=matrix.MFMA_16X16X16,
    wide_matrix=matrix.MFMA_32X32X8,
    max_workgroups=(1 << 22) - 1,  # HIP counts a grid's threads in 32 bits.
    processors=304,
    multiplies=1024,
    memory_bytes=8,
    buffer_flags=0x27000,
)
_GFX1201 = replace(
    _GFX942,
    name="gfx1201",
    wave=32,
    accumulators=112,
    matrix=matrix.WMMA_RDNA4,
    wide_matrix=None,
    processors=64,
    multiplies=512,
    memory_bytes=4,
    buffer_flags=0x31027000,
)
_GFX1100 = replace(
    _GFX1201, name="gfx1100", matrix=matrix.WMMA_RDNA3, processors=96, multiplies=256
)
_LIKE_GFX1100 = replace(_GFX1100, tuned_as="gfx1100")

# fmt: off
_ROWS = (
    replace(
        _SM_80, name="sm_75", shared_bytes=64 * KIB, matrix=matrix.MMA_SYNC_K8, async_copy=False,
        processors=40, multiplies=512, memory_bytes=5, tf32=False,
    ),
    _SM_80,
    replace(
        _LIKE_SM_80, name="sm_80_a100", code="sm_80", shared_bytes=163 * KIB, splits_float32=True
    ),
    replace(
        _SM_80, name="sm_90a", ptx=(8, 5), shared_bytes=227 * KIB, accumulators=208,
        matrix=matrix.WGMMA, tma=True, multicast=True, starts_early=True, converts_float8=True,
        splits_float32=True, processors=132, multiplies=2048,
    ),
    replace(
        _LIKE_SM_80, name="sm_100", code="sm_80", shared_bytes=227 * KIB, slow_products=True,
        splits_float32=True, processors=148, memory_bytes=27,
    ),
    replace(
        _LIKE_SM_80, name="sm_120", code="sm_120a", ptx=(8, 7), tma=True, starts_early=True,
        converts_float8=True, processors=170, multiplies=256, memory_bytes=4,
    ),
    replace(_GFX942, name="gfx90a", tuned_as="gfx942", processors=104, multiplies=512),
    _GFX942,
    replace(
        _GFX942, name="gfx950", shared_bytes=160 * KIB, matrix=matrix.MFMA_16X16X32,
        wide_matrix=matrix.MFMA_32X32X16, async_copy=True, processors=256, multiplies=2048,
        memory_bytes=13,
    ),
    _GFX1100,
    replace(_LIKE_GFX1100, name="gfx1101", processors=60),
    replace(_LIKE_GFX1100, name="gfx1102", described=True, processors=32),
    replace(_LIKE_GFX1100, name="gfx1150", processors=16, memory_bytes=3),
    replace(_LIKE_GFX1100, name="gfx1151", processors=40, memory_bytes=2),
    replace(_GFX1201, name="gfx1200", tuned_as="gfx1201", processors=32),
    _GFX1201,
)
# fmt: on
GPUS = {target.name: target for target in _ROWS}
# By compute capability, or else its first digit. Any other card from 8.0 on takes `sm_80`.
CAPABILITIES = {
    (7, 5): "sm_75",
    (8, 0): "sm_80_a100",
    9: "sm_90a",
    10: "sm_100",
    11: "sm_100",
    (12, 0): "sm_120",
}
NEURON = {"trn2": NkiTarget("trn2", 192 * KIB)}
NAMES = ("cpu", *GPUS, *NEURON)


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


def checked(name: str) -> str:
    if name not in NAMES:
        raise TargetError(f"Unknown target {name!r}. The targets are {', '.join(NAMES)}.")
    return name


def named(name: str) -> Target:
    if checked(name) in NEURON:
        raise TargetError(f"{name} takes NKI source, not a .vmfb. Use lw.compile on each kernel.")
    return host() if name == "cpu" else GPUS[name]
