"""Prints `mma` for the Tensor engine.

`nc_matmul` sums across the partitions. The operand that has the result's partition axis is the
stationary one, and the other moves, at most one PSUM bank of columns at a time. PSUM carries
nothing from one step of a loop to the next, so each step adds its sum to a tile in SBUF.
"""

from __future__ import annotations

import math

from torch import fx

from lorawave.codegen.nki import primitives as p
from lorawave.codegen.nki.function import Function
from lorawave.codegen.nki.layout import FILLER, Layout, Tile, blocks_of, span
from lorawave.codegen.nki.plan import Partition
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import f32

BANK = 512  # f32 elements in a partition of one PSUM bank


def _sides(node: fx.Node, partition: Partition) -> tuple[fx.Node, fx.Node]:
    a, b, _ = g.args(node)
    return (a, b) if partition in ops.axes(a) else (b, a)


def _columns(node: fx.Node, layout: Layout) -> str | None:
    stationary, moving = _sides(node, layout.partition)
    own = set(ops.axes(moving)) - set(ops.axes(stationary))
    return next((dim for dim in reversed(layout.free) if dim in own), None)


def product(f: Function, node: fx.Node) -> None:
    partition, summed = f.plan.home(node), f.plan.summed(node)
    layout = f.plan.layout(node, partition)
    stationary, moving = (f.tile(x, summed) for x in _sides(node, partition))
    along = _columns(node, layout)
    size = layout.free[along] if along else 1
    width = size if size <= BANK else math.gcd(size, BANK)
    outer = {dim: n for dim, n in layout.free.items() if dim != along}
    over = [blocks_of(summed), *ops.contracted(*g.args(node))]
    inner = {dim: n for dim, n in stationary.layout.free.items() if dim in over}
    dst = f.new(node, partition)
    with f.each(outer | {blocks_of(along): size // width}) as at:
        columns = span(at[blocks_of(along)], width, size)
        rows = span(
            at.get(blocks_of(partition), "0"), layout.lanes, f.program.extents[partition or ""]
        )
        sums = Layout(partition, layout.lanes, {along or FILLER: width})
        f.allocate(Tile("psum", sums, f32), "psum")
        with f.each(inner) as steps:
            f.isa(
                "nc_matmul",
                dst="psum",
                stationary=stationary.matrix(at | steps, partition, rows),
                moving=moving.matrix(at | steps, along, columns),
                accumulate=" or ".join(f"{x} > 0" for x in steps.values() if x != "0") or False,
            )
        start = g.args(node)[2]
        whole = not p.is_immediate(start) and ops.axes(g.bare(start)) == ops.axes(node)
        addend = f.tile(g.bare(start), partition).matrix(at, along, columns) if whole else None
        _leave_psum(f, dst.matrix(at, along, columns), start, addend)
    if not whole and not p.is_immediate(start):
        addend = f.tile(g.bare(start), partition).like(layout)
        f.isa("tensor_tensor", dst=dst.name, data1=dst.name, data2=addend, op="nl.add")


def _leave_psum(f: Function, dst: str, start: fx.Node, addend: str | None) -> None:
    """PSUM cannot be preloaded, so a sum's starting value is added on the way out."""
    if addend:
        f.isa("tensor_tensor", dst=dst, data1="psum", data2=addend, op="nl.add")
    elif p.is_immediate(start) and g.literal(start) != 0:
        f.isa("tensor_scalar", dst=dst, data="psum", op0="nl.add", operand0=f.text(start))
    else:
        f.isa("tensor_copy", dst=dst, src="psum")
