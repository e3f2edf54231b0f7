"""TMA's instructions: descriptors built on the device, and rings of slots guarded by barriers.

The producer and the consumers each count the tiles that have gone through a ring. The count gives
the slot, and the parity of the barrier phase to wait for.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import fx

from lorawave.codegen.abi import COUNTER_BYTES, NO_COUNTER
from lorawave.codegen.gpu.allocate import DESCRIPTOR_BYTES, DESCRIPTOR_WARPS, Allocation, Ring
from lorawave.codegen.gpu.analysis.boxes import MAX_RANK, Box
from lorawave.codegen.gpu.analysis.layout import Tile
from lorawave.codegen.gpu.emit.workgroup import Workgroup
from lorawave.codegen.gpu.vendors.base import SHARED
from lorawave.codegen.gpu.vendors.nvidia import Operand, ptx, uniform
from lorawave.codegen.mlir.ir import Value

# By size, as a copy only moves bits. 7 is f32, for adding.
_ELEMENT_TYPES = {1: 0, 2: 1, 4: 7, 8: 4}
_SWIZZLE_MODES = {0: 0, 16: 1, 48: 2, 112: 3}


class Descriptor(NamedTuple):
    """What TMA must know to copy one chunk of a box. `dims` starts with the contiguous one."""

    memory: str
    dims: tuple[int, ...]
    shape: tuple[int, int]
    itemsize: int
    swizzle: int
    parted: bool  # A cluster's workgroups each copy their share of the rows.
    chunks: int  # With more in one copy, they have a dimension of their own, the third.
    last: bool = False  # It has only the rows that whole boxes leave over.

    @classmethod
    def of(cls, box: Box, tile: Tile, parted: bool, chunks: int = 1) -> Descriptor:
        others = (d for d in reversed(range(len(box.origin))) if d not in box.dims)
        return cls(
            box.memory,
            (*box.dims[::-1], *others),
            (tile.width // tile.itemsize, tile.rows),
            tile.itemsize,
            tile.swizzle,
            parted,
            chunks,
        )


class Descriptors:
    """A kernel's descriptors, which lie in the workgroup's own part of the scratch memory."""

    def __init__(self, group: Workgroup, allocation: Allocation) -> None:
        self.group, solution = group, allocation.solution
        self.of = {
            node: Descriptor.of(box, box.tile, node in solution.sharing.loads)
            for node, box in solution.tma_loads.items()
        }
        for node, box in solution.tma_stores.items():
            block = box.tile.warp_block(solution.at[node])
            self.of[node] = Descriptor.of(box, block, False, _chunks(allocation, node, block))
        self.trimmed = solution.trimmed
        self.last = {
            node: self.of[node]._replace(parted=False, last=True)
            for node, side in self.trimmed.items()
            if side == 0
        }
        self.distinct = list(dict.fromkeys([*self.of.values(), *self.last.values()]))
        self.nbytes = len(self.distinct) * DESCRIPTOR_BYTES
        self.start = COUNTER_BYTES * solution.claims

    def address(self, descriptor: Descriptor) -> Value:
        ir, arguments = self.group.ir, self.group.arguments
        scratch = ir.op("arith.andi", arguments.scratch, ~NO_COUNTER if self.start else -1)
        own = ir.add(scratch, ir.mul(arguments.workgroup("id"), self.nbytes))
        return ir.add(own, self.start + self.distinct.index(descriptor) * DESCRIPTOR_BYTES)

    def build(self, offset: int, warp: Value) -> None:
        """The warps share the work. A barrier must follow."""
        ir = self.group.ir
        for n, descriptor in enumerate(self.distinct):
            own = ir.compare("eq", warp, n % DESCRIPTOR_WARPS)
            with ir.when(ir.every([own, self._is_needed(descriptor)])):
                local = ir.add(self.group.shared, offset + n % DESCRIPTOR_WARPS * DESCRIPTOR_BYTES)
                _build(self.group, descriptor, local, self.address(descriptor))

    def acquire(self, users: Iterable[fx.Node]) -> None:
        ir, text = self.group.ir, "fence.proxy.tensormap::generic.acquire.gpu [%0], %1;"
        used = (kind[node] for node in users for kind in (self.of, self.last) if node in kind)
        for descriptor in dict.fromkeys(used):
            with ir.when(self._is_needed(descriptor)):
                ptx(ir, text, self.address(descriptor), DESCRIPTOR_BYTES)

    def _is_needed(self, descriptor: Descriptor) -> Value | None:
        if not descriptor.last:
            return None
        return self.group.ir.compare("ne", _left_over(self.group, descriptor), 0)


def _size(group: Workgroup, memory: str, dim: int) -> Value:
    arguments = group.arguments
    return group.ir.resize(arguments.size(arguments.memories[memory].axes[dim]), "i32")


def _left_over(group: Workgroup, descriptor: Descriptor) -> Value:
    return group.ir.rem(_size(group, descriptor.memory, descriptor.dims[1]), descriptor.shape[1])


def _chunks(allocation: Allocation, store: fx.Node, block: Tile) -> int:
    """How many of a warp's blocks one copy takes. With more copies in a step, TMA's queue fills."""
    solution = allocation.solution
    box, rank = solution.tma_stores[store], len(solution.tma_stores[store].origin)
    corners, (row, column) = box.tile.warp_corners(solution.at[store]), box.tile.order
    width, axes = block.shape[1], solution.program.memories[box.memory].axes
    adjoin = corners == [{row: 0, column: n * width} for n in range(len(corners))]
    whole = solution.spec.sizes.get(axes[box.dims[1]], 1) % width == 0
    whole &= box.origin[box.dims[1]].is_multiple(width)
    fits = len(corners) <= allocation.staging_blocks and rank < MAX_RANK
    return len(corners) if store.graph in allocation.loops and adjoin and whole and fits else 1


def _build(group: Workgroup, descriptor: Descriptor, local: Value, final: Value) -> None:
    """One warp builds it in shared memory and publishes it, so the host passes only integers."""
    ir, arguments = group.ir, group.arguments
    memory, dims, shape, itemsize, swizzle, parted, chunks, last = descriptor
    sides = [ir.constant(n, "i32") for n in (*shape, chunks, *[1] * len(dims))]
    sizes = [arguments.size(arguments.memories[memory].axes[dim]) for dim in dims]
    strides = [arguments.stride(memory, dim) for dim in dims]
    if chunks > 1:
        sizes[:2] = ir.constant(shape[0], "i64"), sizes[1], ir.div(sizes[0], shape[0])
        strides.insert(2, shape[0])
    if group.cluster and parted:
        sides[1] = group.cluster.share(shape[1])
    if last:
        sides[1] = _left_over(group, descriptor)
    lane = ir.op("arith.andi", group.thread, 31)

    def put(field: str, *operands: Operand) -> None:
        listed = ", ".join(f"%{n + 1}" for n in range(len(operands)))
        width = 64 if field in ("global_address", "global_stride") else 32
        ptx(
            ir,
            f"tensormap.replace.tile.{field}.shared::cta.b1024.b{width} [%0], {listed};",
            local,
            *operands,
        )

    ptx(
        ir,
        "bar.warp.sync -1; st.shared.b32 [%0], 0; bar.warp.sync -1;",
        ir.add(local, ir.mul(lane, 4)),
    )
    with ir.when(ir.compare("eq", lane, 0)):
        put("global_address", arguments.address(memory))
        put("rank", len(sizes) - 1)
        put("elemtype", _ELEMENT_TYPES[itemsize])
        put("swizzle_mode", _SWIZZLE_MODES[swizzle])
        for n, (size, stride) in enumerate(zip(sizes, strides)):
            put("global_dim", n, ir.resize(size, "i32"))
            put("box_dim", n, sides[n])
            put("element_stride", n, ir.constant(1, "i32"))
            if n:
                put("global_stride", n - 1, ir.mul(ir.value(stride, "i64"), itemsize))
    ptx(
        ir,
        "bar.warp.sync -1; tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic"
        ".release.gpu.sync.aligned [%0], [%1], %2;"
        " cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;",
        final, local, DESCRIPTOR_BYTES,
    )  # fmt: skip


def init_barriers(group: Workgroup, rings: Iterable[Ring], consumer_warps: int) -> None:
    for ring in rings:
        cluster = group.cluster if ring.shared else None
        readers = group.ir.mul(cluster.size, consumer_warps) if cluster else None
        for n in range(2 * ring.slots):
            text = "mbarrier.init.shared::cta.b64 [%0+%1], %2;"
            ptx(
                group.ir,
                text,
                group.shared,
                ring.barriers + 8 * n,
                1 if n < ring.slots and not ring.by_consumers else readers or consumer_warps,
            )
    ptx(group.ir, "fence.proxy.async.shared::cta;")
    if group.cluster:
        ptx(group.ir, "fence.mbarrier_init.release.cluster;")


class Slot:
    """The slot of a ring that `count` selects. `following` is the count for the next tile."""

    def __init__(self, group: Workgroup, ring: Ring, count: Value) -> None:
        self.group, self.ir, self.ring, self._count = group, group.ir, ring, count
        ir, second = group.ir, group.ir.compare("uge", count, ring.slots)
        number, step = ir.select(second, ir.add(count, -ring.slots), count), ir.add(count, 1)
        number = number if ring.slots > 1 else ir.constant(0, "i32")
        self.parity = ir.resize(second, "i32", signed=False)
        self.following = ir.select(ir.compare("eq", step, 2 * ring.slots), 0, step)
        self.address = ir.add(ir.add(group.shared, ir.mul(number, ring.slot_bytes)), ring.offset)
        self._full = ir.add(ir.add(group.shared, ir.mul(number, 8)), ring.barriers)
        self._empty = ir.add(self._full, 8 * ring.slots)

    def previous(self) -> Slot:
        ir, count = self.ir, self._count
        count = ir.select(ir.compare("eq", count, 0), 2 * self.ring.slots, count)
        return Slot(self.group, self.ring, ir.add(count, -1))

    def _wait(self, barrier: Value, parity: Value) -> None:
        spin = (
            "{ .reg .pred p; W: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra W; }"
        )
        ptx(self.ir, spin, barrier, parity)

    def fill(
        self, descriptors: Descriptors, read: fx.Node, box: Box, origin: Sequence[Value]
    ) -> None:
        """The producer's part. `origin` is in the descriptor's order."""
        ir, tile, descriptor = self.ir, box.tile, descriptors.of[read]
        side, width = descriptors.trimmed.get(read), descriptor.shape[0]
        columns, nbytes = range(0, tile.shape[1], width), ir.constant(tile.nbytes, "i32")
        address, wanted = descriptors.address(descriptor), dict[int, Value]()
        joined = self.group.cluster.joined if self.group.cluster and descriptor.parted else None
        if side is not None:
            left = ir.sub(_size(self.group, box.memory, box.dims[side]), origin[1 - side])
        if side == 0:
            whole = ir.compare("uge", ir.add(left, -1), tile.rows - 1)
            nbytes = ir.select(whole, nbytes, ir.mul(left, tile.nbytes // tile.rows))
            address = ir.select(whole, address, descriptors.address(descriptors.last[read]))
            joined = joined and ir.every([joined, whole])
        elif side == 1:
            wanted = {column: ir.compare("sgt", left, column) for column in columns[1:]}
            for column in reversed(wanted):
                nbytes = ir.select(wanted[column], nbytes, column * tile.itemsize * tile.rows)
        self._wait(self._empty, ir.op("arith.xori", self.parity, 1))
        ptx(ir, "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", self._full, nbytes)
        # On sm_120, ptxas makes a copy into a cluster's memory a call.
        space = "cta" if self.group.target.ptx >= (8, 6) else "cluster"

        def copy(row: Value, to_both: bool) -> None:
            start = ir.add(self.address, ir.mul(row, tile.width))
            for column in columns:
                with ir.when(wanted.get(column)):
                    ptx(
                        ir,
                        f"cp.async.bulk.tensor.{len(origin)}d.shared::{space}.global"
                        f".mbarrier::complete_tx::bytes{'.multicast::cluster' * to_both}"
                        f" [%0], [%1, %2], [%3]{', 3' * to_both};",
                        ir.add(start, column * tile.itemsize * tile.rows),
                        address,
                        [ir.add(origin[0], column), ir.add(origin[1], row), *origin[2:]],
                        self._full,
                    )

        alone = functools.partial(copy, ir.constant(0, "i32"), False)
        if (cluster := self.group.cluster) and joined:
            ir.branch(joined, lambda: copy(ir.mul(cluster.rank, tile.rows // 2), True), alone)
        else:
            alone()

    def post(self, words: Sequence[Value]) -> None:
        """The producer's part, in a ring that carries a few i32 scalars."""
        self._wait(self._empty, self.ir.op("arith.xori", self.parity, 1))
        for n, word in enumerate(words):
            self.group.vendor.write([word], self.address, SHARED, 4 * n)
        ptx(self.ir, "mbarrier.arrive.shared::cta.b64 _, [%0];", self._full)

    def word(self, number: int) -> Value:
        """Loads one of the scalars that were posted."""
        (found,) = ptx(
            self.ir, "ld.shared.b32 %out, [%0+%1];", self.address, 4 * number, results=["i32"]
        )
        return uniform(self.ir, found)

    @contextlib.contextmanager
    def filling(self) -> Iterator[None]:
        """Around a consumer warp's stores to a slot that all of them fill for `wgmma`."""
        self._wait(self._empty, self.ir.op("arith.xori", self.parity, 1))
        yield
        ptx(self.ir, "fence.proxy.async.shared::cta; bar.warp.sync -1;")
        self._arrive(self._full)

    def acquire(self) -> None:
        self._wait(self._full, self.parity)

    def release(self, due: Value | None = None) -> None:
        if (cluster := self.group.cluster) and self.ring.shared:
            return cluster.arrive(self._empty, self.group.thread, due)
        self._arrive(self._empty, due)

    def _arrive(self, barrier: Value, due: Value | None = None) -> None:
        """One lane arrives for each consumer warp, once the election has gathered all of them."""
        (first,) = ptx(self.ir, "elect.sync _|%out, -1;", results=["i1"])
        arrives = self.ir.every([first, due]) or first
        ptx(self.ir, "@%0 mbarrier.arrive.shared::cta.b64 _, [%1];", arrives, barrier)
