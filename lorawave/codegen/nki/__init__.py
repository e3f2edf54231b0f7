"""The NKI back end: prints a kernel as a Python module for AWS Trainium.

tiles         chooses tile sizes
sharing       decides how two cores can share the workgroups
control       makes loops of workgroups, and gives every loop the same steps on both cores
accesses      rewrites the reads and stores that no DMA does; `places` says where a DMA goes
host          finds what Python can compute; `fold` prints that, and the device's scalars
arithmetic    spells out division, rounding and integer reductions
words         splits 64-bit integers
casts         drops the casts that instructions do anyway
primitives    the ops that those passes leave
plan          chooses each tile's partition axis; `layout` says what that means
emit          walks the graph; `compute`, `movement` and `products` print the instructions
caches        keeps in SBUF the tiles that the next workgroup reads again
function      variables, and the SBUF that they hold; `source` formats the text
module        the docstring and the prologue; `routines` is NKI source that it copies in
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from lorawave.codegen import abi
from lorawave.codegen.nki import accesses, arithmetic, casts, control, places, tiles, words
from lorawave.codegen.nki.module import print_module
from lorawave.codegen.nki.plan import best_plan
from lorawave.codegen.nki.sharing import Sharing, share
from lorawave.codegen.targets import KIB, NkiTarget
from lorawave.dsl.errors import ResourceError, TargetError
from lorawave.dsl.graph import Program, is_tile, location, walk
from lorawave.dsl.types import f8e4m3
from lorawave.passes import (
    Pass,
    hoist,
    lower_tiles,
    narrow_indices,
    run,
    simplify,
    skip_tiles,
    sum_diagonals,
)
from lorawave.passes.loops import without_shortcuts


class Module(NamedTuple):
    """`orders` lists each memory's dimensions in the order in which `function` takes them."""

    source: str
    function: str
    orders: dict[str, list[int]]
    stages: dict[str, object]
    tiled: Program


def generate(program: Program, spec: abi.Specialization, target: NkiTarget) -> Module:
    """Takes the first choice of tiles that fits SBUF."""
    _check_dtypes(program, target)
    orders = tiles.orders(program, spec)
    for tiled in tiles.candidates(program, orders):
        stages: dict[str, object] = {"graph": program}
        sharing = share(tiled)
        plan = best_plan(_lower(tiled, orders, sharing, stages))
        source, function, used = print_module(plan, tiled, sharing, target.sbuf_bytes)
        if used <= target.sbuf_bytes:
            stages |= {"plan": plan, "nki": source}
            return Module(source, function, orders, stages, tiled)
    sizes = ", ".join(f"{axis} = {tile}" for axis, tile in tiled.tiles.items())
    raise ResourceError(
        f"The tiles of '{program.name}' ({sizes}) need {used // KIB} KiB of each SBUF partition, "
        f"but the limit is {target.sbuf_bytes // KIB} KiB. "
        "Use smaller tiles, or constrain a long axis.",
        program.location,
    )


def _check_dtypes(program: Program, target: NkiTarget) -> None:
    for node in walk(program.graph):
        if is_tile(node) and node.meta["type"].dtype == f8e4m3:
            raise TargetError(
                f"{target.name} has no f8e4m3: its own format of that name ends at 240, and "
                "torch's at 448. Use lw.f8e5m2 or lw.bf16.",
                location(node),
            )


def _lower(
    program: Program, orders: dict[str, list[int]], sharing: Sharing, stages: dict[str, object]
) -> Program:
    """Loops are not split: the cores would not agree on where."""
    order = tiles.workgroup_order(program)
    pipeline: list[Pass] = [
        functools.partial(control.mask_edges, sharing=sharing),
        lower_tiles,
        functools.partial(control.loop_over_workgroups, order=order, sharing=sharing),
        functools.partial(accesses.reorder_memories, orders=orders),
        simplify,
        hoist,
        control.pad_loops,
        without_shortcuts,
        skip_tiles,
        control.join_bounds,
        simplify,
        sum_diagonals,
        accesses.read_windows,
        accesses.add_in_turn,
        accesses.split_quotients,
        narrow_indices,
        functools.partial(places.fold_scalars, sharing=sharing),
        arithmetic.expand_division,
        words.split_words,
        arithmetic.expand_rounding,
        hoist,
        casts.absorb_casts,
    ]
    return run(program, pipeline, stages, verified=False)  # The last pass breaks the type rules.
