"""Stores by TMA. Each warp sends off its own rows, so no barrier is needed, and none waits."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from lorawave.codegen.gpu.allocate import WARP_BYTES, Allocation
from lorawave.codegen.gpu.analysis.layout import Layout, Tile
from lorawave.codegen.gpu.emit.shared import SharedTile
from lorawave.codegen.gpu.emit.workgroup import Fragment, Workgroup
from lorawave.codegen.gpu.vendors.nvidia import ptx
from lorawave.codegen.mlir.ir import Value
from lorawave.dsl.types import union


def _leader(group: Workgroup) -> Value:
    return group.ir.compare("eq", group.ir.op("arith.andi", group.thread, 31), 0)


def wait_for_stores(group: Workgroup, pending: int) -> None:
    """Until TMA has read all of this warp's blocks but the last few."""
    text = "@%0 cp.async.bulk.wait_group.read %1; bar.warp.sync -1;"
    ptx(group.ir, text, _leader(group), pending)


def store_by_warps(
    group: Workgroup,
    allocation: Allocation,
    value: Fragment,
    layout: Layout,
    tile: Tile,
    descriptor: Value,
    origin: Sequence[Value],
    adds: bool,
    place: int | None,
) -> None:
    """`origin` is in the descriptor's order: the column, the row, then the rest.

    Each block is a group of copies, even if it is empty, and their number is a multiple of the
    staging buffer's room. So a block's place is free once all but the last few groups are read.
    A store with a `place` of its own needs only `wait_for_stores` before the step's first.
    """
    ir, (row, column), axes = group.ir, tile.order, union(tile.order)
    room, block = allocation.staging_blocks, tile.warp_block()
    lanes, warps = Layout(layout.bits[:5]), Layout((*[None] * 5, *layout.bits[5:]))
    within = lanes.registers(axes, dict(zip(block.order, block.shape)))
    own = ir.mul(ir.div(group.thread, 32), (room + allocation.step_blocks) * WARP_BYTES)
    staging, leader = ir.add(group.shared, own), _leader(group)
    starts = [ir.add(at, group.start(warps, axis)) for at, axis in zip(origin, (column, row))]
    steps = zip(tile.order, tile.shape, block.shape)
    corners = list(
        itertools.product(
            *([n for n in layout.offsets(a, size) if n % step == 0] for a, size, step in steps)
        )
    )
    copy = f"{'reduce.' * adds}async.bulk.tensor.{len(origin)}d.global.shared::cta{'.add' * adds}"
    for n, (top, left) in enumerate(corners):
        corner, number = {row: top, column: left}, n % room if place is None else room + place + n
        address = ir.add(staging, allocation.staging + number * WARP_BYTES)
        at = [ir.add(starts[0], left), ir.add(starts[1], top), *origin[2:]]
        elements = {key: value.at({a: corner[a] + k for a, k in zip(axes, key)}) for key in within}
        if place is None:
            wait_for_stores(group, room - 1)
        SharedTile(group, block, value.dtype, address).store(
            Fragment(axes, value.dtype, lanes, elements)
        )
        # TMA clips a block at the far ends, but refuses one that starts before the memory.
        sends = ir.every(
            [
                leader,
                ir.compare("sge", functools.reduce(functools.partial(ir.op, "arith.ori"), at), 0),
            ]
        )
        assert sends is not None
        ptx(
            ir,
            "fence.proxy.async.shared::cta; bar.warp.sync -1;"
            f" @%0 cp.{copy}.bulk_group [%1, %2], [%3];",
            sends,
            descriptor,
            at,
            address,
        )
        ptx(ir, "@%0 cp.async.bulk.commit_group;", leader)
    for _ in range(-len(corners) % room if place is None else 0):
        ptx(ir, "@%0 cp.async.bulk.commit_group;", leader)
