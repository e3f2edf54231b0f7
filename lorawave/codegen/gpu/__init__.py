"""The GPU back end, for CUDA and ROCm alike: a tile is spread over a workgroup's threads."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools

from lorawave.codegen import abi
from lorawave.codegen.gpu import float32, pipeline
from lorawave.codegen.gpu.allocate import Allocation
from lorawave.codegen.gpu.analysis.ordering import ordered_memories
from lorawave.codegen.gpu.analysis.tma_copies import TmaUse
from lorawave.codegen.gpu.configure import configurations
from lorawave.codegen.gpu.emit.function import emit_function
from lorawave.codegen.gpu.fast_paths import fast_paths
from lorawave.codegen.gpu.solve import Solution
from lorawave.codegen.gpu.synchronize import synchronize
from lorawave.codegen.targets import GpuTarget
from lorawave.dsl.errors import ResourceError
from lorawave.dsl.graph import Program
from lorawave.passes import Show, lower


def generate(
    program: Program,
    spec: abi.Specialization,
    target: GpuTarget,
    symbol: str,
    show: Show,
) -> abi.Function:
    allocation, graphs = first_that_fits(program, spec, target)
    show(graphs | {"layouts": allocation.solution})
    synchronize(allocation)
    show({"synchronize": allocation.solution.program})
    return emit_function(allocation, symbol)


def first_that_fits(
    program: Program, spec: abi.Specialization, target: GpuTarget
) -> tuple[Allocation, dict[str, object]]:
    """Float32 products that have no room on tensor cores go to the ordinary ones."""
    for faster in float32.multipliers(program, spec, target)[:-1]:
        with contextlib.suppress(ResourceError):
            return _fitted(program, spec, faster)
        program = dataclasses.replace(program, tiles={})
    return _fitted(program, spec, target)


def _fitted(
    program: Program, spec: abi.Specialization, target: GpuTarget
) -> tuple[Allocation, dict[str, object]]:
    """Prefers a configuration with room to copy one step ahead."""
    cramped, errors, ordered = [], [], ordered_memories(program)
    uses = list(TmaUse) if target.tma else [TmaUse.OPERANDS]
    # `ldmatrix` transposes for free. A transposed copy may take more shared memory.
    transposing = [False] if target.matrix_loads else [True, False]
    # A slot is free again as soon as its tile is split, and the pieces are a stage of their own.
    wants_two = program.division.stages != 1 and not target.matrix.in_pieces
    for configuration in configurations(program, spec, target):
        graphs: dict[str, object] = {}
        schedule, finish = pipeline.passes(configuration, spec, target)
        if target.matrix.in_pieces:  # Their barriers leave nothing to gain by clusters of products.
            finish = [float32.splitter(target, configuration.threads)]
        if target.votes:
            finish = [functools.partial(fast_paths, asynchronous=target.matrix.b is None), *finish]
        lowered = lower(configuration.program, graphs, schedule, finish)
        configuration = configuration._replace(program=lowered)
        for use, transposes in itertools.product(uses, transposing):
            try:
                solution = Solution(configuration, spec, target, use, ordered, transposes)
                allocation = Allocation(solution)
            except ResourceError as too_large:
                errors.append(too_large)
                break
            if allocation.nbytes > target.shared_bytes:
                errors.append(_no_room(lowered, target, allocation.nbytes))
            elif allocation.stages == 1 and wants_two:
                cramped.append((allocation, graphs))
            else:
                return allocation, graphs
        if cramped and not configuration.pipelined:
            break
    if not cramped:
        raise errors[-1]
    return cramped[0]


def _no_room(program: Program, target: GpuTarget, nbytes: int) -> ResourceError:
    tiles = ", ".join(f"{axis} = {size}" for axis, size in program.tiles.items() if size > 1)
    return ResourceError(
        f"With tiles of {tiles}, '{program.name}' needs {nbytes} bytes of shared memory, but "
        f"{target.name} has {target.shared_bytes}. Use smaller tiles, or give a large axis a "
        "WorkgroupConstraint or a TilingConstraint.",
        program.location,
    )
