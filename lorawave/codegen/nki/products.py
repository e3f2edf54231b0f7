"""Prints `mma` for the Tensor engine.

`nc_matmul` sums across the partitions. The operand that has the result's partition axis is the
stationary one, and the other moves, at most one PSUM bank of columns at a time. A sum that a loop
only ever adds to stays in PSUM until the loop ends.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import fx

from lorawave.codegen.nki import primitives as p
from lorawave.codegen.nki.function import Function
from lorawave.codegen.nki.layout import FILLER, Layout, Tile, blocks_of, span
from lorawave.codegen.nki.plan import Partition, Plan
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import f32

BANK = 512  # f32 elements in a partition of one PSUM bank
RESIDENT_BANKS = 4  # Of the 8. The others serve the products and transposes that come and go.


class Resident(NamedTuple):
    """A sum in PSUM, and the source of the condition that an earlier step has begun it."""

    tile: Tile
    begun: str


def _sides(node: fx.Node, partition: Partition) -> tuple[fx.Node, fx.Node]:
    a, b, _ = g.args(node)
    return (a, b) if partition in ops.axes(a) else (b, a)


def _columns(node: fx.Node, layout: Layout) -> str | None:
    stationary, moving = _sides(node, layout.partition)
    own = set(ops.axes(moving)) - set(ops.axes(stationary))
    return next((dim for dim in reversed(layout.free) if dim in own), None)


def resident_sums(plan: Plan, loop: fx.Node) -> Iterator[tuple[fx.Node, fx.Node, int]]:
    """Each carried value that can stay in PSUM, with its product and the banks that it takes."""
    updates = g.yields(g.args(loop)[-1])
    for _, carried, update in g.carried(loop):
        if update.target is not ops.mma or list(carried.users) != [update]:
            continue
        partition = plan.home(update)
        layout = plan.layout(update, partition)
        alone = len(update.users) == updates.count(update) == 1 and carried not in update.args[:2]
        matrix = list(layout.free) == [_columns(update, layout) or FILLER]
        if alone and matrix and partition == plan.home(carried):
            yield carried, update, -(-layout.elements // BANK)


def product(f: Function, node: fx.Node, resident: Resident | None) -> None:
    partition, summed = f.plan.home(node), f.plan.summed(node)
    layout = f.plan.layout(node, partition)
    stationary, moving = (f.tile(x, summed) for x in _sides(node, partition))
    along = _columns(node, layout)
    size = layout.free[along] if along else 1
    width = size if size <= BANK else math.gcd(size, BANK)
    outer = {dim: n for dim, n in layout.free.items() if dim != along}
    over = [blocks_of(summed), *ops.contracted(*g.args(node))]
    inner = {dim: n for dim, n in stationary.layout.free.items() if dim in over}
    dst = resident.tile if resident else f.new(node, partition)
    with f.each(outer | {blocks_of(along): size // width}) as at:
        columns = span(at[blocks_of(along)], width, size)
        rows = span(
            at.get(blocks_of(partition), "0"), layout.lanes, f.program.extents[partition or ""]
        )
        if not resident:
            f.allocate(
                Tile("psum", Layout(partition, layout.lanes, {along or FILLER: width}), f32), "psum"
            )
        with f.each(inner) as steps:
            begun = [resident.begun] if resident else []
            begun += [f"{step} > 0" for step in steps.values() if step != "0"]
            f.isa(
                "nc_matmul",
                dst=dst.matrix(at, along, columns) if resident else "psum",
                stationary=stationary.matrix(at | steps, partition, rows),
                moving=moving.matrix(at | steps, along, columns),
                accumulate=" or ".join(begun) or False,
            )
        if not resident:
            start = g.args(node)[2]
            whole = not p.is_immediate(start) and ops.axes(g.bare(start)) == ops.axes(node)
            addend = f.tile(g.bare(start), partition).matrix(at, along, columns) if whole else None
            leave_psum(f, dst.matrix(at, along, columns), "psum", start, addend)
    if not resident and not whole and not p.is_immediate(start):
        addend = f.tile(g.bare(start), partition).like(layout)
        f.isa("tensor_tensor", dst=dst.name, data1=dst.name, data2=addend, op="nl.add")


def leave_psum(f: Function, dst: str, sums: str, start: fx.Node, addend: str | None) -> None:
    """PSUM cannot be preloaded, so a sum's starting value is added on the way out."""
    if p.is_immediate(start) and g.literal(start) != 0:
        f.isa("tensor_scalar", dst=dst, data=sums, op0="nl.add", operand0=f.text(start))
    elif addend and not p.is_immediate(start):
        f.isa("tensor_tensor", dst=dst, data1=sums, data2=addend, op="nl.add")
    else:
        f.isa("tensor_copy", dst=dst, src=sums)
