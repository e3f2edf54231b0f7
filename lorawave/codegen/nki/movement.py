"""Prints the instructions that move tiles: loads, stores, transposes and gathers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import fx

from lorawave.codegen.nki.function import Function
from lorawave.codegen.nki.layout import PARTITIONS, Layout, Tile, blocks_of, span
from lorawave.codegen.nki.plan import Partition, flat_index
from lorawave.codegen.nki.source import sequence
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import union


def read(f: Function, node: fx.Node, partition: Partition) -> None:
    dst, memory = f.new(node, partition), f.text(g.args(node)[0])
    if flat_index(node):
        f.isa("memset", dst=dst.name, value=0)
    with _parts(f, node, dst) as (part, where):
        f.source.call("load", dst=part, src=memory, **where)
    if partition is None:
        f.source.line(f"replicate({dst.name})")


def write(f: Function, node: fx.Node) -> None:
    memory, indices, value, _ = g.args(node)
    partition = f.plan.home(node)
    axes = f.plan.ordered(union(*(ops.axes(index.at) for index in indices)))
    whole = source = f.tile(value, partition)
    if source.layout != (layout := Layout.of(axes, partition, f.program.extents)):
        whole = f.allocate(f.reserve(layout, source.dtype))
        f.isa("tensor_copy", dst=whole.name, src=source.like(layout))
        f.release(whole)
    with _parts(f, node, whole) as (part, where):
        f.source.call("store", dst=f.text(memory), src=part, **where)


@contextlib.contextmanager
def _parts(f: Function, access: fx.Node, tile: Tile) -> Iterator[tuple[str, dict[str, str]]]:
    """Gives the tile and its place. With a flat index, it loops over that one's columns."""
    (memory, indices), layout, flat = g.args(access)[:2], tile.layout, flat_index(access)
    rows = flat and f.tile(flat, layout.partition)
    with f.each(rows.layout.free if rows else {}) as at:
        free = [dim for dim in layout.free if dim not in (*at, blocks_of(layout.partition))]
        places, dims = [x.at for x in indices if x.at is not flat], [layout.partition, *free]
        texts, rank = list(map(f.text, places)), len(ops.axes(memory))
        where = {"index": sequence(texts[:rank])}
        where |= {"tests": sequence(texts[rank:])} if texts[rank:] else {}
        where["dims"] = sequence(
            dims.index(ops.axes(x)[0]) if ops.axes(x) else None for x in places
        )
        if not rows:  # Without a partition axis, the first partition stands for all.
            yield tile.name if layout.partition else f"{tile.name}[:1]", where
            return
        part = f"{tile.name}[:, {', '.join(at.get(dim, ':') for dim in layout.free)}]"
        yield part if free else tile.matrix(at, None), where | {"rows": rows.matrix(at, None)}


def to_tile(f: Function, node: fx.Node, partition: Partition) -> None:
    f.source.call("spread", dst=f.new(node, partition).name, value=f.text(g.args(node)[0]))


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
