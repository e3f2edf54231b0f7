"""Stand-ins for the modules `nki`, `nki.isa`, `nki.language` and `nki.lnc`."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from lorawave.emulators.nki import (
    arithmetic,
    core,
    dma,
    dtypes,
    enums,
    language,
    lnc,
    matmul,
    movement,
    scalars,
)
from lorawave.emulators.nki.core import Violation
from lorawave.emulators.nki.tensor import Tensor


class _Absent(Violation, AttributeError):
    """A name that a stand-in lacks. `hasattr` and `from ... import` expect an AttributeError."""


class _StandIn(ModuleType):
    def __init__(self, name: str, *members: Any, **named: Any) -> None:
        super().__init__(name)
        vars(self).update({member.__name__: member for member in members}, **named)

    def __getattr__(self, name: str) -> Any:
        raise _Absent(f"{self.__name__}.{name} is not part of NKI, or is not simulated")


def jit(
    fn: Callable | None = None,
    *,
    compile_config: object = None,
    specialization_config: object = None,
    **kwargs: object,
) -> Callable:
    if dropped := sorted(kwargs.keys() & {"mode", "platform_target"}):
        raise Violation(f"nki.jit no longer takes {' or '.join(dropped)}")
    return jit if fn is None else fn


def get_nc_version() -> enums.nc_version:
    return enums.nc_version.gen3


_ISA = _StandIn(
    "nki.isa",
    matmul.nc_matmul,
    matmul.nc_transpose,
    dma.dma_copy,
    dma.dma_transpose,
    dma.dma_compute,
    arithmetic.tensor_tensor,
    arithmetic.tensor_scalar,
    arithmetic.scalar_tensor_tensor,
    arithmetic.tensor_scalar_reduce,
    arithmetic.activation,
    arithmetic.activation_reduce,
    arithmetic.reciprocal,
    arithmetic.tensor_reduce,
    arithmetic.tensor_partition_reduce,
    arithmetic.tensor_tensor_scan,
    movement.memset,
    movement.iota,
    movement.tensor_copy,
    movement.tensor_copy_predicated,
    movement.affine_select,
    movement.range_select,
    movement.nc_n_gather,
    movement.nc_stream_shuffle,
    get_nc_version,
    scalars.register_alloc,
    scalars.register_load,
    scalars.scalar_load,
    scalars.scalar_store,
    scalars.scalar_alu,
    scalars.NkiScalar,
    enums.engine,
    enums.reduce_cmd,
    enums.dge_mode,
    enums.oob_mode,
    enums.matmul_perf_mode,
    enums.dma_engine,
    enums.nc_version,
    **{f"{engine.name}_engine": engine for engine in enums.engine if engine.name != "dma"},
)
_LANGUAGE = _StandIn(
    "nki.language",
    enums.MemoryRegion,
    scalars.fori_loop,
    scalars.if_else,
    NkiTensor=Tensor,
    NKIObject=type("NKIObject", (), {}),
    hbm=enums.MemoryRegion.private_hbm,
    fp32=SimpleNamespace(min=dtypes.FP32_MIN, max=-dtypes.FP32_MIN),
    tile_size=SimpleNamespace(
        pmax=core.PARTITIONS,
        psum_fmax=core.BANK_BYTES // 4,
        psum_fmax_bytes=core.BANK_BYTES,
        psum_num_banks=core.PSUM_BANKS,
        gemm_stationary_fmax=core.STATIONARY_MAX,
        gemm_moving_fmax=core.MOVING_MAX,
        sbuf_fmax_bytes=core.SBUF_BYTES,
        total_available_sbuf_size=core.SBUF_BYTES,
    ),
    **enums.MemoryRegion.__members__,
    **{dtype.name: dtype for dtype in dtypes.ALL},
    **language.FUNCTIONS,
)
_LNC = _StandIn("nki.lnc", lnc.core_barrier)

MODULES: dict[str, ModuleType] = {
    "nki": _StandIn("nki", jit, isa=_ISA, language=_LANGUAGE, lnc=_LNC),
    "nki.isa": _ISA,
    "nki.language": _LANGUAGE,
    "nki.lnc": _LNC,
}
