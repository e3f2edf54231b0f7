"""NKI's enumerations. The lower-case ones keep the names that `nki.isa` gives them."""

from __future__ import annotations

from enum import Enum, IntEnum

from lorawave.emulators.nki.core import Violation

engine = Enum("engine", "tensor vector scalar gpsimd dma sync unknown")
reduce_cmd = Enum("reduce_cmd", "idle reset reduce reset_reduce load_reduce")
dge_mode = Enum("dge_mode", "unknown swdge hwdge none")
oob_mode = Enum("oob_mode", "error skip")
matmul_perf_mode = Enum("matmul_perf_mode", "none double_row")
dma_engine = Enum("dma_engine", "dma gpsimd_dma")
nc_version = IntEnum("nc_version", {"gen2": 2, "gen3": 3, "gen4": 4})
MemoryRegion = Enum("MemoryRegion", "sbuf psum private_hbm shared_hbm")

# Parameters carry the names of their enumerations, and would hide them.
Engine = engine
ReduceCmd = reduce_cmd
DgeMode = dge_mode
OobMode = oob_mode
PerfMode = matmul_perf_mode

SBUF = (MemoryRegion.sbuf,)
PSUM = (MemoryRegion.psum,)
CHIP = SBUF + PSUM
HBM = (MemoryRegion.shared_hbm, MemoryRegion.private_hbm)


def choose(role: str, value: object, *allowed: Enum) -> None:
    if value not in allowed:
        shown = value if isinstance(value, Enum) else repr(value)
        raise Violation(f"{role} must be one of {', '.join(map(str, allowed))}, not {shown}")
