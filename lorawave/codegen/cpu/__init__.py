"""The CPU back end: a workgroup is one call on a worker thread, with its tiles in scratch memory.

tiles        chooses tile sizes
widen        gives products f32 operands, or pairs of bf16
indexing     finds contiguous accesses, and values that depend on `i - j` alone
plan         decides which tiles are stored, and along which axis each is vectorised
reach        finds the positions that masks keep from every store
scratch      lays stored tiles out, and reuses their memory
nests        loops over a tile, one vector at a time
memory       reads and stores of the kernel's arguments
lookups      reads of a small table, by permutations
products     `mma`, blocked in registers
strips       `mma` along a long axis, with an operand computed a few rows at a time
reductions   `reduce`, `cumsum` and `diagonal_sums`
arithmetic   elementwise ops
emit         walks the graph
"""

from __future__ import annotations

from lorawave import passes
from lorawave.codegen import abi
from lorawave.codegen.cpu import tiles
from lorawave.codegen.cpu.emit import Emitter
from lorawave.codegen.cpu.plan import best_plan
from lorawave.codegen.cpu.widen import widen_operands
from lorawave.codegen.targets import KIB, CpuTarget
from lorawave.dsl.errors import ResourceError
from lorawave.dsl.graph import Program


def generate(
    program: Program,
    spec: abi.Specialization,
    target: CpuTarget,
    symbol: str,
    show: passes.Show,
) -> abi.Function:
    emitter, body, graphs = first_that_fits(program, spec, target)
    show(graphs | {"plan": emitter.plan})
    grid = {axis: emitter.plan.program.tiles[axis] for axis in program.division.workgroup}
    return abi.Function(abi.Entry(symbol, spec, emitter.arguments.slots, grid), body)


def first_that_fits(
    program: Program, spec: abi.Specialization, target: CpuTarget
) -> tuple[Emitter, str, dict[str, object]]:
    """Takes the first choice of tiles that fits the budget, or else the smallest."""
    budget = tiles.budget(spec)
    for tiled in tiles.candidates(program, spec, target):
        graphs: dict[str, object] = {}
        plan = best_plan(widen_operands(passes.lower(tiled, graphs), target), spec, target)
        emitter = Emitter(plan, spec, target)
        body, used = emitter.function(), emitter.scratch.size
        if used <= budget:
            break
    if used > abi.WORKER_BYTES:
        sizes = ", ".join(f"{axis} = {tile}" for axis, tile in tiled.tiles.items())
        raise ResourceError(
            f"The tiles of '{program.name}' ({sizes}) need {used // KIB} KiB, but a CPU worker has "
            f"{abi.WORKER_BYTES // KIB} KiB. Use smaller tiles, or constrain a long axis.",
            program.location,
        )
    return emitter, body, graphs
