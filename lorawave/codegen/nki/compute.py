"""Prints the instructions that compute on tiles: elementwise ops and reductions."""

from __future__ import annotations

from typing import Any

from torch import fx

from lorawave.codegen.nki import primitives as p
from lorawave.codegen.nki.function import Function
from lorawave.codegen.nki.layout import DTYPES, FILLER, Layout, Tile, blocks_of
from lorawave.codegen.nki.plan import Partition, immediate
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.errors import TargetError
from lorawave.dsl.types import f32, i16


def _operator(op: Any) -> str:
    return "nl.right_shift" if op is p.logical_shr else f"nl.{op.nki}"


def elementwise(f: Function, node: fx.Node, partition: Partition) -> None:
    op, operands = g.op(node), g.args(node)
    to_or_from_i16 = op is ops.bitcast and i16 in (ops.dtype(node), ops.dtype(operands[0]))
    if op in (p.relabel, ops.bitcast, p.flat) and not to_or_from_i16:
        source, tile = f.tile(operands[0], partition), f.variable(node, partition)
        suffix = f".view(nl.{DTYPES[tile.dtype]})" if op is ops.bitcast else ""
        f.source.line(f"{tile.name} = {source.name}{suffix}")
        return
    dst = f.new(node, partition)

    def view(position: int) -> str:
        return f.tile(g.bare(operands[position]), partition).like(dst.layout)

    spelled = op is p.logical_shr or (isinstance(op, ops.Elementwise) and op.nki)
    if to_or_from_i16:  # On chip that is 32 bits wide, so the float's bits are copied.
        tiles = dst, f.tile(operands[0], partition)
        to, src = (x.name + ".view(nl.int16)" * x.dtype.is_floating_point for x in tiles)
        f.isa("tensor_copy", dst=to, src=src)
    elif spelled and len(operands) == 2:
        binary(f, dst, op, operands, immediate(node))
    elif op is ops.select:
        first = immediate(node) or 2  # The side that fills the tile before the other is copied in.
        if immediate(node):
            f.isa("memset", dst=dst.name, value=f.immediate(operands[first]))
        else:
            f.isa("tensor_copy", dst=dst.name, src=view(first))
        f.isa(
            "tensor_copy_predicated",
            dst=dst.name,
            src=view(3 - first),
            predicate=f"{view(0)}.view(nl.uint32)",
            **({"reverse_pred": True} if first == 1 else {}),
        )
    elif op is ops.broadcast and immediate(node) == 0:
        f.isa("memset", dst=dst.name, value=f.immediate(operands[0]))
    elif op in (ops.cast, ops.broadcast, p.rint):
        f.isa("tensor_copy", dst=dst.name, src=view(0))
    elif op is p.reciprocal:
        f.isa("reciprocal", dst=dst.name, data=view(0))
    elif spelled:
        f.isa("activation", dst=dst.name, op=_operator(op), data=view(0))
    else:
        raise TargetError(f"NKI has no instruction for {op.name}.", g.location(node))


def binary(
    f: Function, dst: Tile, op: Any, operands: tuple[fx.Node, ...], number: int | None
) -> None:
    """`number` is the position of an operand that Python knows."""
    partition, lanes = dst.layout.partition, dst.layout.lanes
    tiles = {n: f.tile(g.bare(x), partition) for n, x in enumerate(operands) if n != number}
    scalars = {} if number is None else {number: f.immediate(operands[number])}
    for n, tile in tiles.items():
        if tile.dtype == f32 and tile.layout.elements == 1 < dst.layout.elements and not scalars:
            scalars[n] = tile.arranged([(FILLER, 1)], lanes)
    if not scalars:
        data1, data2 = (tile.like(dst.layout) for tile in tiles.values())
        f.isa("tensor_tensor", dst=dst.name, data1=data1, data2=data2, op=_operator(op))
        return
    ((position, scalar),) = scalars.items()
    f.isa(
        "tensor_scalar",
        dst=dst.name,
        data=tiles[1 - position].like(dst.layout),
        op0=_operator(op),
        operand0=scalar,
        **({"reverse0": True} if position == 0 and not op.commutes else {}),
    )


def fill(f: Function, node: fx.Node, partition: Partition) -> None:
    """A Python number as a tile."""
    f.isa("memset", dst=f.new(node, partition).name, value=f.immediate(node))


def affine(f: Function, node: fx.Node, partition: Partition) -> None:
    dst, (steps, offset) = f.new(node, partition), g.args(node)
    pattern, across = dst.layout.pattern(steps)
    f.isa("iota", dst=dst.name, pattern=pattern, offset=f.text(offset), channel_multiplier=across)


def keep_where(f: Function, node: fx.Node, partition: Partition) -> None:
    value, steps, offset, otherwise = g.args(node)
    source, dst = f.tile(value, partition), f.variable(node, partition)
    pattern, across = dst.layout.pattern(steps)
    if offset.target is p.scalar:  # The routine then has a variable for a tile of conditions.
        f.held["keep_where"] = max(f.held.get("keep_where", 0), 4 * dst.layout.elements)
    f.source.call(
        f"{dst.name} = keep_where",
        tile=source.name,
        pattern=pattern,
        channel_multiplier=across,
        offset=f.text(offset),
        fill=f.text(otherwise),
    )


def reduce(f: Function, node: fx.Node, partition: Partition) -> None:
    """First along the free axes. Across partitions there is no minimum, so that one is negated."""
    value, combine, over = g.args(node)
    source = f.tile(value, f.plan.best(ops.axes(value)))
    dst, layout = f.new(node, partition), source.layout
    gone = [(d, n) for d, n in layout.free.items() if d in over or d in map(blocks_of, over)]
    kept = [item for item in layout.free.items() if item not in gone and item[0] != FILLER]
    across, negated = layout.partition in over, layout.partition in over and combine is ops.minimum
    partial = source
    if gone or negated:
        gone, partial = gone or [(FILLER, 1)], dst
        if across:
            shape = Layout(layout.partition, layout.lanes, dst.layout.free)
            partial = f.allocate(f.reserve(shape, f32))
        f.isa(
            "tensor_reduce",
            dst=partial.name,
            op=_operator(combine),
            data=source.arranged([*kept, *gone], layout.lanes),
            axis=list(range(1 + len(kept), 1 + len(kept) + len(gone))),
            **({"negate": True} if negated else {}),
        )
    if across:
        row, op = f"{dst.name}[:1]", _operator(ops.maximum if negated else combine)
        f.isa("tensor_partition_reduce", dst=row, op=op, data=partial.name)
        if negated:
            f.isa("tensor_scalar", dst=row, data=row, op0="nl.multiply", operand0=-1.0)
        f.source.line(f"replicate({dst.name})")
        if partial is not source:
            f.release(partial)
