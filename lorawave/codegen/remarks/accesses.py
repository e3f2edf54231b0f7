"""Remarks on reads and stores that move one element at a time."""

from __future__ import annotations

from collections.abc import Container, Iterator

from torch import fx

from lorawave.codegen.abi import ALIGNMENT, Specialization
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.errors import Location
from lorawave.dsl.types import Axes, union
from lorawave.passes.diagonals import follows_difference
from lorawave.passes.ranges import INTERLEAVED, Linear, Ranges

Remark = tuple[Location | None, str]


def memory(access: fx.Node) -> str:
    return f"'{g.name(access.args[0])}'"


def remarks(
    ranges: Ranges, spec: Specialization, aligned: bool, copied: Container[fx.Node] = ()
) -> Iterator[Remark]:
    """On the accesses that have most of the traffic, unless hardware has `copied` them."""
    nodes = [x for x in g.walk(ranges.program.graph) if x.target in (ops.read, *ops.STORES)]
    rank = min(2, max((len(_axes(x)) for x in nodes), default=0))
    for node in nodes:
        if len(_axes(node)) < max(rank, 1) or node in copied or _is_by_diagonal(ranges, node):
            continue
        if node.target is ops.atomic_add:
            why = "each is an atomic addition. Sum in a loop and write once, if you can."
            yield g.location(node), f"Scalar accesses to {memory(node)}: {why}"
        elif not _picks_from_vectors(ranges, spec, node, aligned) and (
            reason := obstacle(ranges, spec, node, aligned)
        ):
            yield g.location(node), f"Scalar accesses to {memory(node)}: {reason}"


def obstacle(ranges: Ranges, spec: Specialization, access: fx.Node, aligned: bool) -> str | None:
    """Why the access is not of runs of neighbours, which if `aligned` start at 16 bytes."""
    tensor, indices = g.args(access)[:2]
    storage, run = spec.storage[g.name(tensor)], ALIGNMENT // ops.dtype(tensor).itemsize
    if storage.minor is None:
        return "no dimension of it has stride 1. Pass a contiguous tensor."
    axis, form = ops.axes(tensor)[storage.minor], ranges.form(indices[storage.minor].at)
    steps = {x: n for x, n in form.terms.items() if ops.axes(x)}
    if not steps:
        return (
            f"it is contiguous along {axis}, where this takes one element. Give that axis a longer "
            "tile, or make the tensor contiguous along another."
        )
    along = [x for x, n in steps.items() if (x.target, n) == (ops.iota, 1)]
    elsewhere = union(*(ops.axes(x.at) for n, x in enumerate(indices) if n != storage.minor))
    others = union(elsewhere, *(ops.axes(x) for x in steps if x not in along))
    if all(ops.axes(x)[0] in others for x in along):
        return (
            f"neighbours in the tile are no neighbours along {axis}, its contiguous axis. "
            "Index that by lw.self_index plus an offset."
        )
    if aligned and not storage.aligned:
        return (
            f"its address, its strides or its size along {axis} are no multiple of {ALIGNMENT} "
            f"bytes. Pad {axis} to a multiple of {run}, or pass a copy."
        )
    if aligned and not (form - Linear({x: 1 for x in along})).is_multiple(run):
        return (
            f"its tiles may start anywhere along {axis}. Make the tile and any offset a visible "
            f"multiple of {run}, as in {run} * n."
        )
    return None


def _picks_from_vectors(ranges: Ranges, spec: Specialization, read: fx.Node, gpu: bool) -> bool:
    """As one at `2 * i + 1` does, and on a GPU one at `i ^ 1`."""
    storage = spec.storage[g.name(read.args[0])]
    if read.target is not ops.read or storage.minor is None or (gpu and not storage.aligned):
        return False
    index = g.args(read)[1][storage.minor].at
    if gpu and index.target is ops.xor and g.literal(g.args(index)[1]) == 1:
        return any(ranges.step(g.args(index)[0], axis) == 1 for axis in ops.axes(index))
    return any(ranges.step(index, axis) in INTERLEAVED for axis in ops.axes(index))


def _axes(access: fx.Node) -> Axes:
    return union(*(ops.axes(index.at) for index in g.args(access)[1]))


def _is_by_diagonal(ranges: Ranges, access: fx.Node) -> bool:
    """Such a read takes one element for each diagonal of its tile."""
    if access.target is not ops.read or len(axes := _axes(access)) != 2:
        return False
    return follows_difference(ranges, access, (axes[0], axes[1]))
