"""The GPU back end, for CUDA and ROCm alike: a tile is spread over a workgroup's threads."""

from __future__ import annotations

import itertools

from lorawave.codegen import abi
from lorawave.codegen.gpu import schedule
from lorawave.codegen.gpu.allocate import Allocation
from lorawave.codegen.gpu.configure import configurations
from lorawave.codegen.gpu.function import emit_function
from lorawave.codegen.gpu.solve import Solution
from lorawave.codegen.targets import GpuTarget
from lorawave.dsl.errors import TargetError
from lorawave.dsl.graph import Program
from lorawave.passes import lower

_MAX_ATTEMPTS = 24


def generate(
    program: Program,
    spec: abi.Specialization,
    target: GpuTarget,
    symbol: str,
    stages: dict[str, str],
) -> abi.Function:
    allocation, graphs = _first_that_fits(program, spec, target)
    stages |= graphs | {"layouts": str(allocation.solution)}
    return emit_function(allocation, symbol)


def _first_that_fits(
    program: Program, spec: abi.Specialization, target: GpuTarget
) -> tuple[Allocation, dict[str, str]]:
    """Prefers a configuration with room to copy one step ahead."""
    fallback, error = None, None
    candidates = list(configurations(program, spec, target))
    smallest = min(candidates, key=lambda candidate: sum(candidate.program.tiles.values()))
    for tiled, threads, spare in itertools.chain(candidates[:_MAX_ATTEMPTS], [smallest]):
        for passes in (schedule.passes(spec, target), []):
            graphs: dict[str, str] = {}
            lowered = lower(tiled, graphs, passes)
            for thrifty in (False, True)[: 1 + target.tma]:
                try:
                    allocation = Allocation(
                        Solution(lowered, spec, target, threads, spare, thrifty)
                    )
                except TargetError as too_large:
                    error = too_large
                    break
                if allocation.nbytes > target.shared_bytes:
                    error = _no_room(lowered, target, allocation.nbytes)
                elif allocation.stages != 1:
                    return allocation, graphs
                else:
                    fallback = fallback or (allocation, graphs)
            if tiled is not smallest.program:
                break
    if fallback is None:
        assert error is not None
        raise error
    return fallback


def _no_room(program: Program, target: GpuTarget, nbytes: int) -> TargetError:
    tiles = ", ".join(f"{axis} = {size}" for axis, size in program.tiles.items() if size > 1)
    return TargetError(
        f"With tiles of {tiles}, '{program.name}' needs {nbytes} bytes of shared memory, but "
        f"{target.name} has {target.shared_bytes}. Use smaller tiles, or give a large axis a "
        "WorkgroupConstraint or a TilingConstraint.",
        program.location,
    )
