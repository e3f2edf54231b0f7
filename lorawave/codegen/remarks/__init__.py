"""Says at the author's line where a kernel lost speed, and how to get it back.

A back end decides the same every time, so remarks cost a compile nothing: on request it is run
again, and its decisions are read.

accesses   reads and stores that move one element at a time
skipping   loops that visit tiles which a mask hides
on_gpu     tensor cores, TMA, overlap, layout conversions and spills
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping

from lorawave.codegen import cpu, gpu, nki, targets
from lorawave.codegen.abi import Specialization
from lorawave.codegen.cpu.plan import Plan
from lorawave.codegen.remarks import accesses, on_gpu, skipping
from lorawave.codegen.remarks.accesses import Remark
from lorawave.codegen.tiling import specialized
from lorawave.dsl import graph as g
from lorawave.dsl import ops


def remarks(
    program: g.Program, spec: Specialization, name: str, resources: Mapping[str, int]
) -> list[str]:
    """The first gives the tiles and the grid. The others follow in the order of their lines."""
    program, detail = specialized(program, spec), ""
    if name in targets.NEURON:
        lowered, found = nki.generate(program, spec, targets.NEURON[name]).tiled, list[Remark]()
    elif isinstance(target := targets.named(name), targets.CpuTarget):
        plan = cpu.first_that_fits(program, spec, target)[0].plan
        lowered, found = plan.program, [*_transposes(plan)]
        found += accesses.remarks(plan.indexing.ranges, spec, aligned=False)
    else:
        allocation = gpu.first_that_fits(program, spec, target)[0]
        lowered, found = (
            allocation.solution.program,
            [*on_gpu.remarks(program, allocation, resources)],
        )
        detail = f", of {resources['threads']} threads"
        if allocation.solution.tma_loads:
            detail += f". It is persistent, and TMA fills {allocation.stages} stages"
            detail += ". Data decide the work of a tile" * allocation.solution.irregular
        if (shared := allocation.solution.sharing).axis:
            names = ", ".join(sorted({accesses.memory(x) for x in shared.loads}))
            detail += f". Pairs along {shared.axis} share {names} by multicast, in one even wave"
    tiled = dataclasses.replace(program, tiles=lowered.tiles, extents=lowered.extents)
    placed = {
        (where or program.location, text) for where, text in (*found, *skipping.remarks(tiled))
    }
    first = program.location, f"{_division(tiled)}{detail}."
    return [f"{where}: {text}" for where, text in (first, *sorted(placed))]


def _division(program: g.Program) -> str:
    tiles = program.tiles
    sizes = ", ".join(f"{axis} = {tiles[axis]}" for axis in program.tile_axes) or "none"
    grid = " x ".join(
        f"ceil({axis} / {tiles[axis]})" if tiles[axis] > 1 else axis
        for axis in program.division.workgroup
    )
    return f"Tiles: {sizes}. Grid: {f'{grid} workgroups' if grid else 'one workgroup'}"


def _transposes(plan: Plan) -> Iterator[Remark]:
    """Those in a loop, but for a product's operands: packing them is a small part of its work."""
    for node, (own, *others) in plan.layouts.items():
        packed = any(x.target is ops.mma and node in x.args[:2] for x in node.users)
        if others and not packed and node.graph is not plan.program.graph:
            yield (
                g.location(node),
                f"Layout conversion: this tile is made in vectors along {own}, and transposed at "
                f"each step for a use along {others[0]}. If the tensors can be, make them "
                f"contiguous along {others[0]}.",
            )
