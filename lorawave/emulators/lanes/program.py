"""A kernel's MLIR, translated once and launched on host memory."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np
from iree.compiler import ir

from lorawave.dsl.errors import EmulationError
from lorawave.emulators.lanes.machine.matrix import AMD
from lorawave.emulators.lanes.machine.memory import GlobalMemory, Region
from lorawave.emulators.lanes.machine.team import run_cluster
from lorawave.emulators.lanes.machine.workgroup import Launch
from lorawave.emulators.lanes.ops import Translator
from lorawave.emulators.lanes.ops.translator import attribute

WAVE_SIZES = dict.fromkeys(("sm_75", "sm_80", "sm_90a", "sm_120a"), 32)
WAVE_SIZES |= {arch: 64 if arch.startswith("gfx9") else 32 for arch in AMD}


class LaneProgram:
    """The function `symbol` of the module `mlir`, as `arch` would run it."""

    def __init__(self, mlir: str, symbol: str, arch: str) -> None:
        if arch not in WAVE_SIZES:
            raise EmulationError(f"cannot emulate {arch}; choose from {', '.join(WAVE_SIZES)}")
        with ir.Context():
            module = ir.Module.parse(mlir)
            function = _find_function(module.operation, symbol)
            if function is None:
                raise EmulationError(f"the module has no function named {symbol}")
            threads = _thread_count(function, arch)
            translator = Translator(arch, WAVE_SIZES[arch])
            translator.block_of(function.regions[0].blocks[0])
            self._kernel = translator.finish(threads)

    def launch(
        self,
        workgroups: int,
        bindings: Sequence[int],
        constants: Sequence[int],
        regions: Sequence[Region],
        cluster: int = 1,
    ) -> None:
        """Runs the clusters one after another. They may touch `regions` and nothing else."""
        launch = Launch(workgroups, bindings, constants, GlobalMemory(regions), cluster)
        with np.errstate(all="ignore"):
            for first in range(0, workgroups, cluster):
                run_cluster(self._kernel, launch, first)


def _find_function(op: ir.Operation, symbol: str) -> ir.Operation | None:
    if op.name == "func.func":
        return op if op.attributes["sym_name"].value == symbol else None
    children = (child for region in op.regions for block in region for child in block)
    found = (_find_function(child.operation, symbol) for child in children)
    return next((function for function in found if function is not None), None)


def _thread_count(function: ir.Operation, arch: str) -> int:
    info = str(attribute(function, "translation_info"))
    sizes = re.search(r"workgroup_size = \[(\d+), 1, 1\] subgroup_size = (\d+)", info)
    if sizes is None:
        raise EmulationError("the function needs a 1-D workgroup_size and a subgroup_size")
    threads, wave_size = map(int, sizes.groups())
    if wave_size != WAVE_SIZES[arch]:
        raise EmulationError(f"{arch} has waves of {WAVE_SIZES[arch]}, not {wave_size}")
    if threads % wave_size or not 0 < threads <= 1024:
        raise EmulationError(f"a workgroup is up to 1024 threads in whole waves, not {threads}")
    return threads
