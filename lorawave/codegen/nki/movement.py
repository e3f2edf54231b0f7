"""Prints the instructions that move tiles: loads, stores, transposes and gathers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import fx

from lorawave.codegen.nki.function import Function
from lorawave.codegen.nki.layout import PARTITIONS, Layout, Tile, blocks_of, span
from lorawave.codegen.nki.plan import Partition, is_flat
from lorawave.codegen.nki.source import sequence
from lorawave.codegen.nki.words import WORD
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import union


def read(f: Function, node: fx.Node, partition: Partition) -> None:
    dst, memory = f.new(node, partition), f.text(g.args(node)[0])
    if is_flat(node):
        f.isa("memset", dst=dst.name, value=0)
        with _rows(f, node, dst) as (part, where):
            f.source.call("gather", dst=part, src=memory, **where)
    else:
        f.source.call("load", dst=_distinct(dst), src=memory, **_listed(f, node, dst.layout))
    if partition is None:
        f.source.line(f"replicate({dst.name})")


def write(f: Function, node: fx.Node) -> None:
    memory, indices, value, mask = g.args(node)
    partition = f.plan.home(node)
    axes = f.plan.ordered(union(*(ops.axes(index.at) for index in indices)))
    source, layout = f.tile(value, partition), Layout.of(axes, partition, f.program.extents)
    with contextlib.nullcontext() if g.literal(mask) else f.source.block(f"if {f.text(mask)}"):
        whole = source
        if source.layout != layout:
            whole = f.allocate(f.reserve(layout, source.dtype))
            f.isa("tensor_copy", dst=whole.name, src=source.like(layout))
            f.release(whole)
        if is_flat(node):
            with _rows(f, node, whole) as (part, where):
                f.source.call("scatter", dst=f.text(memory), src=part, **where)
        else:
            where = _listed(f, node, layout)
            f.source.call("store", dst=f.text(memory), src=_distinct(whole), **where)


def _distinct(tile: Tile) -> str:
    """Without a partition axis, the first partition stands for all."""
    return tile.name if tile.layout.partition else f"{tile.name}[:1]"


def _listed(f: Function, access: fx.Node, layout: Layout) -> dict[str, str]:
    places = [index.at for index in g.args(access)[1]]
    axes = [layout.partition, *(dim for dim in layout.free if dim != blocks_of(layout.partition))]
    dims = (axes.index(ops.axes(at)[0]) if ops.axes(at) else None for at in places)
    return {"index": sequence(map(f.text, places)), "dims": sequence(dims)}


@contextlib.contextmanager
def _rows(f: Function, access: fx.Node, tile: Tile) -> Iterator[tuple[str, dict[str, str]]]:
    """Loops over the columns of a flat index. Gives that part of the tile, and its place."""
    memory, (flat, *rest) = g.args(access)[:2]
    index, where = f.tile(flat.at, tile.layout.partition), {}
    if ops.axes(memory)[-1:] == (WORD,):
        where = {"word": f.text(rest.pop().at), "words": "2"}
    along = ops.axes(rest[0].at)[0] if rest else None
    width = f":{f.program.sizes[along]}" if along else ":"
    lanes = ":" if tile.layout.partition else ":1"
    with f.each(index.layout.free) as at:
        rows = index.matrix(at, None, lanes=lanes)
        yield tile.matrix(at, along, width, lanes), {"rows": rows} | where


def move(f: Function, node: fx.Node, source: Tile, partition: Partition) -> None:
    """Gives a tile another partition axis, in blocks of at most 128 x 128."""
    dst, old = f.new(node, partition), source.layout.partition
    both = source.layout.free | dst.layout.free
    dims = {dim: size for dim, size in both.items() if dim not in (old, partition)}

    def block(tile: Tile, along: Partition, at: dict[str, str]) -> str:
        size = f.program.extents[along] if along else 1
        part = span(at.get(blocks_of(along), "0"), min(size, PARTITIONS), size)
        return tile.matrix(at, along, part, ":" if tile.layout.partition else ":1")

    contiguous = (list(source.layout.free)[-1], list(dst.layout.free)[-1]) == (partition, old)
    by_dma = contiguous and dst.dtype.itemsize == 2
    with f.each(dims) as at:
        ends = {"dst": block(dst, old, at), "src": block(source, partition, at)}
        f.source.call("nisa.dma_transpose" if by_dma else "transpose", **ends)
    if partition is None:
        f.source.line(f"replicate({dst.name})")


def take(f: Function, node: fx.Node, partition: Partition) -> None:
    value, axis, index = g.args(node)
    data, indices, dst = f.tile(value, partition), f.tile(index, partition), f.new(node, partition)
    (along,) = set(ops.axes(index)) - {partition}
    lanes = ":" if data.layout.lanes == dst.layout.lanes else f":{dst.layout.lanes}"
    with f.each({dim: size for dim, size in dst.layout.free.items() if dim != along}) as at:
        f.isa(
            "nc_n_gather",
            dst=dst.matrix(at, along),
            data=data.matrix(at, axis, lanes=lanes),
            indices=f"{indices.matrix(at, along)}.view(nl.uint32)",
        )
