"""Graph-to-graph passes, the same for every target."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from lorawave.dsl.graph import Program
from lorawave.dsl.verify import verify
from lorawave.passes.carry import carry_sums
from lorawave.passes.contract import contract
from lorawave.passes.diagonals import sum_diagonals
from lorawave.passes.hoist import hoist
from lorawave.passes.loops import skip_tiles, split_loops
from lorawave.passes.masks import mask_edges
from lorawave.passes.narrow import narrow_indices
from lorawave.passes.simplify import simplify
from lorawave.passes.tiles import lower_tiles

Pass = Callable[[Program], Program]
Show = Callable[[Mapping[str, object]], None]
"""Is handed stages by name. Their `str` is their text, until a later step changes them."""


def lower(
    program: Program,
    stages: dict[str, object],
    schedule: Sequence[Pass] = (),
    finish: Sequence[Pass] = (),
) -> Program:
    """Lowers a traced program whose tiles are chosen, and adds each pass's result to `stages`.

    `schedule` holds a back end's own passes, which reorder whole loops before they are split,
    and `finish` those that come last.
    """
    pipeline = (
        mask_edges,
        lower_tiles,
        simplify,
        hoist,
        skip_tiles,
        *schedule,
        split_loops,
        hoist,
        carry_sums,
        sum_diagonals,
        narrow_indices,
        contract,
        *finish,
    )
    return run(program, pipeline, stages)


def run(
    program: Program, pipeline: Sequence[Pass], stages: dict[str, object], verified: bool = True
) -> Program:
    """Adds each pass's result to `stages`, under its function's name."""
    for step in pipeline:
        name = getattr(step, "func", step).__name__
        name += "_again" * (name in stages)
        before, program = program, step(program)
        if verified and program.graph is not before.graph:
            verify(program, name)
        stages[name] = program
    return program
