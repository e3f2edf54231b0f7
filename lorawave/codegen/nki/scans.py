"""Prints `cumsum`. The instruction runs forwards along a free axis, one row at a time."""

from __future__ import annotations

from torch import fx

from lorawave.codegen.nki.function import Function
from lorawave.codegen.nki.layout import Layout
from lorawave.codegen.nki.plan import Partition
from lorawave.dsl import graph as g
from lorawave.dsl.types import f32, i32


def cumsum(f: Function, node: fx.Node, partition: Partition) -> None:
    value, axis, reverse = g.args(node)
    source, dst, length = f.tile(value, partition), f.new(node, partition), f.program.extents[axis]
    row = Layout(partition, dst.layout.lanes, {axis: length})
    spare = [f.allocate(f.reserve(row, dtype)) for dtype in (f32, f32, f32, i32)[: 1 + 3 * reverse]]
    zeros, *flipping = (tile.name for tile in spare)
    f.isa("memset", dst=zeros, value=0.0)

    def scan(to: str, data: str) -> None:
        steps = {"initial": 0.0, "op0": "nl.add", "op1": "nl.add"}
        f.isa("tensor_tensor_scan", dst=to, data0=data, data1=zeros, **steps)

    def flip(to: str, data: str) -> None:
        f.isa("nc_n_gather", dst=to, data=data, indices=f"{flipping[2]}.view(nl.uint32)")

    if reverse:
        f.isa(
            "iota", dst=flipping[2], pattern=[[-1, length]], offset=length - 1, channel_multiplier=0
        )
    with f.each({dim: size for dim, size in dst.layout.free.items() if dim != axis}) as at:
        if reverse:
            flip(flipping[0], source.matrix(at, axis))
            scan(flipping[1], flipping[0])
            flip(dst.matrix(at, axis), flipping[1])
        else:
            scan(dst.matrix(at, axis), source.matrix(at, axis))
    for tile in spare:
        f.release(tile)
