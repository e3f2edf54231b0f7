"""Stores by TMA. Each warp sends off its own rows, so no barrier is needed, and none waits."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from torch import fx

from lorawave.codegen.gpu.allocate import WARP_BYTES, Allocation
from lorawave.codegen.gpu.analysis.layout import Layout, Tile
from lorawave.codegen.gpu.emit.elements import Element
from lorawave.codegen.gpu.emit.hopper.tma import Descriptors
from lorawave.codegen.gpu.emit.shared import SharedTile
from lorawave.codegen.gpu.emit.workgroup import Fragment, Workgroup
from lorawave.codegen.gpu.vendors.base import SHARED
from lorawave.codegen.gpu.vendors.nvidia import ptx
from lorawave.codegen.mlir.ir import Value
from lorawave.dsl import ops

_BLOCK = "#block"


def wait_for_stores(group: Workgroup, pending: int) -> None:
    """Until TMA has read all of this warp's groups of copies but the last few."""
    ptx(group.ir, "cp.async.bulk.wait_group.read %0; bar.warp.sync -1;", pending)


def store_by_warps(
    group: Workgroup,
    allocation: Allocation,
    node: fx.Node,
    value: Fragment,
    descriptors: Descriptors,
    origin: Sequence[Value],
) -> None:
    """`origin` is in the descriptor's order: the column, the row, then the rest.

    Blocks that all have room go together, behind one fence. Otherwise they take the places in turn.
    A store with a place of its own needs only `wait_for_stores` before the step's first.
    """
    ir, solution, descriptor = group.ir, allocation.solution, descriptors.of[node]
    layout, tile = solution.at[node], solution.tma_stores[node].tile
    room, place = allocation.staging_blocks, allocation.step_places.get(node)
    (row, column), block = tile.order, tile.warp_block(layout)
    warps, corners = Layout((*[None] * 5, *layout.bits[5:])), tile.warp_corners(layout)
    own = ir.mul(ir.div(group.thread, 32), room * WARP_BYTES + allocation.step_bytes)
    starts = [ir.add(at, group.start(warps, axis)) for at, axis in zip(origin, (column, row))]
    each = WARP_BYTES // block.nbytes
    together = len(corners) if place is not None or len(corners) <= room * each else each
    adds, rank = node.target is ops.atomic_add, len(origin) + (descriptor.chunks > 1)
    copy = f"cp.{'reduce.' * adds}async.bulk.tensor.{rank}d.global.shared::cta{'.add' * adds}"
    address = descriptors.address(descriptor)

    def send(corner: Mapping[str, int], source: Value) -> None:
        at = [ir.add(starts[0], corner[column]), ir.add(starts[1], corner[row]), *origin[2:]]
        # TMA clips a block at the far ends, but refuses one that starts before the memory.
        signs = functools.reduce(functools.partial(ir.op, "arith.ori"), at)
        with ir.when(ir.compare("sge", signs, 0)):
            if descriptor.chunks > 1:
                at[:2] = ir.constant(0, "i32"), at[1], ir.div(at[0], block.shape[1])
            ptx(ir, f"{copy}.bulk_group [%0, %1], [%2];", address, at, source)

    for turn, first in enumerate(range(0, len(corners), together)):
        batch = corners[first : first + together]
        offset = turn % room * WARP_BYTES if place is None else room * WARP_BYTES + place
        staged = ir.add(ir.add(group.shared, own), allocation.staging + offset)
        if place is None and not 0 < turn < room:
            wait_for_stores(group, room - 1 if turn else 0)
        _stage(group, value, block, batch, staged)
        ptx(ir, "fence.proxy.async.shared::cta; bar.warp.sync -1;")
        with ir.when(ptx(ir, "elect.sync _|%out, -1;", results=["i1"])[0]):
            for n in range(0, len(batch), descriptor.chunks):
                send(batch[n], ir.add(staged, n * block.nbytes))
        ptx(ir, "cp.async.bulk.commit_group;")


def _stage(
    group: Workgroup, value: Fragment, block: Tile, corners: list[dict[str, int]], address: Value
) -> None:
    """Puts a warp's blocks with these corners behind each other in shared memory."""
    ir, column = group.ir, block.order[1]
    tile = Tile((_BLOCK, *block.order), (len(corners), *block.shape), block.itemsize)
    lanes, axes = Layout(value.layout.bits[:5]), tuple(sorted(tile.order))
    keys = lanes.registers(axes, dict(zip(tile.order, tile.shape)))
    places = [dict(zip(axes, key)) for key in keys]

    def element(at: dict[str, int]) -> Element:
        return value.at({axis: first + at[axis] for axis, first in corners[at[_BLOCK]].items()})

    shared = SharedTile(group, tile, value.dtype, address)
    if (block.itemsize, block.width) != (4, 128):
        return shared.store(
            Fragment(axes, value.dtype, lanes, dict(zip(keys, map(element, places))))
        )
    # Neighbouring rows would meet in the same banks, so odd rows begin with their other half.
    turn = ir.mul(ir.op("arith.andi", group.thread, 4), 4)
    odd, find = ir.compare("ne", turn, 0), shared.places(lanes, {column: (turn, 32)})
    for at in (x for x in places if x[column] % 2 == 0):
        other, pair = (
            [group.elements.value(element(at | {column: at[column] ^ flip ^ n})) for n in (0, 1)]
            for flip in (16, 0)
        )
        start, offset = find(at)
        group.vendor.write([ir.select(odd, *x) for x in zip(other, pair)], start, SHARED, offset)
