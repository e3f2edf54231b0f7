"""Stores by TMA. Each warp sends off its own rows, so no barrier is needed, and none waits."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from lorawave.codegen.gpu.allocate import WARP_BYTES, WARP_ROWS, Allocation
from lorawave.codegen.gpu.layout import Layout, Tile
from lorawave.codegen.gpu.nvidia import ptx
from lorawave.codegen.gpu.shared import SharedTile
from lorawave.codegen.gpu.workgroup import Fragment, Workgroup
from lorawave.codegen.mlir.ir import Value
from lorawave.dsl.types import union


def store_by_warps(
    group: Workgroup,
    allocation: Allocation,
    value: Fragment,
    layout: Layout,
    tile: Tile,
    descriptor: Value,
    origin: Sequence[Value],
    adds: bool,
) -> None:
    """`origin` is in the descriptor's order: the column, the row, then the rest."""
    ir, (row, column), axes, room = (
        group.ir,
        tile.order,
        union(tile.order),
        allocation.outbox_blocks,
    )
    block = Tile(tile.order, (WARP_ROWS, tile.width // tile.itemsize), tile.itemsize)
    lanes, warps = Layout(layout.bits[:5]), Layout((*[None] * 5, *layout.bits[5:]))
    within = lanes.registers(axes, dict(zip(block.order, block.shape)))
    outbox = ir.add(group.shared, ir.mul(ir.div(group.thread, 32), room * WARP_BYTES))
    leader = ir.compare("eq", ir.op("arith.andi", group.thread, 31), 0)
    starts = [ir.add(at, group.start(warps, axis)) for at, axis in zip(origin, (column, row))]
    corners = (
        [n for n in layout.offsets(axis, extent) if n % step == 0]
        for axis, extent, step in zip(tile.order, tile.shape, block.shape)
    )
    copy = f"{'reduce.' * adds}async.bulk.tensor.{len(origin)}d.global.shared::cta{'.add' * adds}.bulk_group"
    for n, (top, left) in enumerate(itertools.product(*corners)):
        if n == 0 or n >= room:
            ptx(
                ir,
                "@%0 cp.async.bulk.wait_group.read %1; bar.warp.sync -1;",
                leader,
                n and room - 1,
            )
        corner, address = (
            {row: top, column: left},
            ir.add(outbox, allocation.outbox + n % room * WARP_BYTES),
        )
        elements = {
            key: value.at({a: corner[a] + at for a, at in zip(axes, key)}) for key in within
        }
        SharedTile(group, block, value.dtype, address).store(
            Fragment(axes, value.dtype, lanes, elements)
        )
        at = [ir.add(starts[0], left), ir.add(starts[1], top), *origin[2:]]
        text = f"bar.warp.sync -1; @%0 cp.{copy} [%1, %2], [%3]; @%0 cp.async.bulk.commit_group;"
        ptx(ir, text, leader, descriptor, at, address)
