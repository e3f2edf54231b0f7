"""Lays out shared memory: rings for TMA's copies, then buffers that are reused once dead."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from torch import fx

from lorawave.codegen.gpu.analysis.layout import Layout, Tile
from lorawave.codegen.gpu.analysis.products import is_plain
from lorawave.codegen.gpu.analysis.room import half_of_shared
from lorawave.codegen.gpu.ops import copy_async, is_for_later_step
from lorawave.codegen.gpu.solve import Solution
from lorawave.codegen.tiling import round_up
from lorawave.dsl import graph as g
from lorawave.dsl import ops

WAVES = "#waves"  # The axis along which a reduction's waves leave their partial results.
DESCRIPTOR_BYTES = 128
DESCRIPTOR_WARPS = 8  # So many warps build descriptors at once.
WARP_BYTES = 16 * 128  # The largest `Tile.warp_block`.
_ENOUGH_STAGES, MAX_STAGES = 3, 8
_QUEUE_SLOTS = 4


@dataclass(frozen=True)
class Ring:
    """Slots that TMA fills in turn. Each has a "full" and an "empty" barrier, in two lists."""

    offset: int
    slot_bytes: int
    slots: int
    barriers: int
    shared: bool = False  # A cluster's workgroups fill it together.
    by_consumers: bool = False  # Whether they fill it, and not TMA.


class _Buffer(NamedTuple):
    key: Hashable
    nbytes: int
    born: int
    dies: int
    # For a ring of copies, the start of its outermost loop. The last copies are still in flight
    # after their loop, and only another ring waits for them.
    copied_from: int | None

    def meets(self, other: _Buffer) -> bool:
        for ring, plain in ((self, other), (other, self)):
            if ring.copied_from is not None and plain.copied_from is None:
                return ring.copied_from <= plain.dies
        return other.born <= self.dies and self.born <= other.dies


def partial_tile(solution: Solution, node: fx.Node) -> tuple[Layout, Tile] | None:
    """For a reduction or a scan that spans several waves: their totals' layout, and its tile."""
    if node.target is not ops.reduce:
        return _block_totals(solution, node) if node.target is ops.cumsum else None
    lanes, bits, count = solution.target.wave.bit_length() - 1, list(solution.at[node].bits), 1
    for n, bit in enumerate(bits):
        if bit and bit[0] in g.args(node)[2]:
            bits[n] = (WAVES, count) if n >= lanes else None
            count <<= n >= lanes
    # Lanes whose runs lie side by side would all meet in one bank, if waves were innermost.
    totals, extents = Layout(tuple(bits)), solution.extents | {WAVES: count}
    runs = [x for x in ops.axes(node) if totals.mask(x) and totals.run(x, extents[x]) >= 4]
    order = sorted([*ops.axes(node), WAVES], key=runs.__contains__)
    return (totals, Tile.of(order, extents, ops.dtype(node).itemsize)) if count > 1 else None


def _block_totals(solution: Solution, scan: fx.Node) -> tuple[Layout, Tile] | None:
    layout, axis, extents = solution.at[scan], g.args(scan)[1], solution.extents
    block = layout.within_wave(axis, extents[axis], solution.target.wave)
    numbered = {
        x: (WAVES, x[1] // block) if x[1] >= block else None
        for x in layout.bits
        if x and x[0] == axis
    }
    order = [*(x for x in ops.axes(scan) if x != axis), WAVES]
    tile = Tile.of(order, extents | {WAVES: extents[axis] // block}, ops.dtype(scan).itemsize)
    totals = Layout(tuple(x and numbered.get(x, x) for x in layout.bits))
    return (totals, tile) if any(numbered.values()) else None


class Allocation:
    """`offsets` has a buffer for each `(node, tile)`, and for each of `copy_async`'s numbers.

    At `staging`, each warp has room for `staging_blocks` blocks on their way to global memory. Then
    come `step_bytes` for a step's several stores, each at its own place in `step_places`, so that
    none waits for another. The `tile_queue` carries the next tiles' numbers and posted values. Its
    slots lie where descriptors were built.
    """

    def __init__(self, solution: Solution) -> None:
        self.solution, self.position = solution, {node: n for n, node in enumerate(solution.nodes)}
        self.loops = solution.boxes.loops
        # The swizzle of TMA and `wgmma` goes by the absolute address.
        self.alignment = 1024 if solution.target.tma else 16
        self.offsets: dict[Hashable, int] = {}
        self.nbytes = 0
        self._place(self._buffers())
        self.rings: dict[fx.Node, Ring] = {}
        self.tile_queue: Ring | None = None
        self.stages = self.descriptor_offset = self.staging = self.staging_blocks = 0
        self.step_places, self.step_bytes = dict[fx.Node, int](), 0
        if solution.tma_loads:
            self._place_stores()
            self._add_rings()
        if self.nbytes:
            self.nbytes += self.alignment - 16  # Room to align the start.

    @property
    def resident(self) -> int:
        """Workgroups to a processor."""
        fits = self.nbytes <= half_of_shared(self.solution.target)
        return 2 if self.rings and self._wants_second() and fits else 1

    def _wants_second(self) -> bool:
        """One warp group has no other to hide its waits, but a second workgroup, for which a hint
        of few stages can leave room."""
        solution = self.solution
        lone = solution.threads == solution.target.matrix.threads
        return lone and bool(solution.program.division.stages)

    def last_use(self, node: fx.Node) -> fx.Node:
        """The statement of `node`'s own region that needs it in shared memory last."""
        users, shared = [], any(isinstance(form, Tile) for form in self.solution.wanted[node])
        for user in node.users if shared else ():
            while user.graph is not node.graph:
                user = self.loops[user.graph]
            users.append(user)
        return max(users, key=self.position.__getitem__, default=node)

    def _end(self, node: fx.Node) -> int:
        inner = g.body(node)
        return self.position[node if inner is None else next(iter(reversed(inner.nodes)))]

    def _buffers(self) -> list[_Buffer]:
        solution, found = self.solution, dict[Hashable, _Buffer]()

        def add(key: Hashable, nbytes: int, born: int, dies: int, ring: int | None = None) -> None:
            new = _Buffer(key, round_up(nbytes, self.alignment), born, dies, ring)
            known = found.get(key, new)
            # Nodes come last to first, so a ring starts at the copy that is added last.
            found[key] = known if ring is None else new._replace(dies=max(known.dies, dies))

        for node, made in solution.made.items():
            here = self.position[node]
            if node.target is copy_async:
                last = self._end(self.loops[node.graph]) if is_for_later_step(node) else here
                (_, buffer, _, slots, _), outermost = g.args(node), node
                while outermost.graph in self.loops:
                    outermost = self.loops[outermost.graph]
                add(
                    buffer, slots * solution.tile(node).nbytes, here, last, self.position[outermost]
                )
            if partial := partial_tile(solution, node):
                add((node, partial[1]), partial[1].nbytes, here, here)
            for form in sorted(solution.conversions(node), key=lambda x: isinstance(x, Layout)):
                tile = form if isinstance(form, Tile) else solution.tile(node)
                if tile not in made and node not in solution.exchanged:
                    add(
                        (node, tile),
                        tile.nbytes,
                        here,
                        self._end(self.last_use(node)) if tile is form else here,
                    )
        return list(found.values())

    def _place(self, buffers: list[_Buffer]) -> None:
        placed: list[_Buffer] = []
        for buffer in sorted(buffers, key=lambda b: -b.nbytes):
            offset = 0
            for other in sorted(placed, key=lambda b: self.offsets[b.key]):
                start = self.offsets[other.key]
                if other.meets(buffer) and start < offset + buffer.nbytes:
                    offset = max(offset, start + other.nbytes)
            self.offsets[buffer.key] = offset
            self.nbytes = max(self.nbytes, offset + buffer.nbytes)
            placed.append(buffer)

    def _of_warp(self, store: fx.Node) -> int:
        """The bytes that each warp's part of it takes."""
        warps = self.solution.threads // self.solution.target.wave
        return round_up(self.solution.tma_stores[store].tile.nbytes // warps, self.alignment)

    def _place_stores(self) -> None:
        """Fills `step_places`, unless slots that are handed over need the room."""
        stores = {} if self.solution.handed else self.solution.tma_stores
        for body in {x.graph for x in stores} & self.loops.keys():
            here, taken = [x for x in stores if x.graph is body], 0
            if len(here) > 1 and not any(x.target is ops.loop for x in body.nodes):
                for node in here:
                    self.step_places[node], taken = taken, taken + self._of_warp(node)
            self.step_bytes = max(self.step_bytes, taken)

    def _add_rings(self) -> None:
        """The nth largest tiles of all loops' steps share a ring. Any other tile has one slot.

        So have the nth largest that are exchanged, whose keys are negative. One that lasts through
        a loop gets a second if there is room, so that the grid's next tile need not wait for it.
        All that are handed over share a ring of two.
        """
        solution, steps = self.solution, Counter[tuple[fx.Graph, bool]]()
        sizes = {x: round_up(tile.nbytes, self.alignment) for x, tile in solution.slotted.items()}
        keys: dict[fx.Node, fx.Node | int] = {}
        lasting = set[fx.Node]()
        for node in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if node in solution.handed:
                keys[node] = next(iter(solution.handed))
                continue
            span = solution.nodes[self.position[node] : self.position[self.last_use(node)] + 1]
            lasting |= {node for x in span if x.target is ops.loop}
            alone = node in lasting or node.graph not in self.loops
            kind = node.graph, node in solution.exchanged
            keys[node] = node if alone else ~steps[kind] if kind[1] else steps[kind]
            steps[kind] += not alone
        slot = {key: max(sizes[x] for x in keys if keys[x] == key) for key in keys.values()}

        def slots(key: fx.Node | int, stages: int, second: bool) -> int:
            twice = key in solution.handed or (second and key in lasting)
            return stages if isinstance(key, int) and key >= 0 else 1 + twice

        warps = solution.threads // solution.target.wave
        whole = -(-max(map(self._of_warp, solution.tma_stores), default=0) // WARP_BYTES)
        entry = 4 * (len(solution.program.division.workgroup) + 1)
        entry += sum(ops.dtype(x).itemsize for x in solution.posted)
        descriptor_bytes = round_up(
            max(DESCRIPTOR_BYTES * DESCRIPTOR_WARPS, _QUEUE_SLOTS * entry), 16
        )
        self.staging = self.nbytes
        self.nbytes += self.step_bytes * warps
        fixed = self.nbytes + self.alignment + descriptor_bytes + 16 * _QUEUE_SLOTS
        hinted = solution.program.division.stages

        def within(limit: int) -> list[tuple[int, int, bool]]:
            return [
                (stages, blocks, second)
                for stages in range(1, min(hinted or MAX_STAGES, MAX_STAGES) + 1)
                for blocks in range(min(whole, 1), whole + 1)
                for second in {False, not hinted}
                if sum(slots(key, stages, second) * (n + 16) for key, n in slot.items())
                + blocks * warps * WARP_BYTES
                <= limit - fixed
            ]

        halved = within(half_of_shared(solution.target)) if self._wants_second() else []
        fitting = [x for x in halved if x[0] == hinted] or within(solution.target.shared_bytes)
        # A plain product gains more from a fourth stage than from staging a third block.
        plain = any(is_plain(x) and y.is_asynchronous for x, y in solution.products.items())
        deep = [x for x in fitting if plain and x[0] > _ENOUGH_STAGES and x[1] >= 2 and not hinted]
        # A product that every step stores gains more from being staged whole than from a third.
        enough = hinted or _ENOUGH_STAGES - bool(solution.handed)
        self.stages, self.staging_blocks, second = max(
            deep or fitting,
            key=lambda x: (min(x[0], enough), x[1], min(x[0], 4), x[2], x[0]),
            default=(1, whole, False),
        )
        offset = self.nbytes + self.staging_blocks * warps * WARP_BYTES
        self.descriptor_offset = offset + sum(
            slots(key, self.stages, second) * n for key, n in slot.items()
        )
        self.tile_queue = Ring(
            self.descriptor_offset, entry, _QUEUE_SLOTS, self.descriptor_offset + descriptor_bytes
        )
        barriers, rings = self.tile_queue.barriers + 16 * _QUEUE_SLOTS, {}
        for key, nbytes in slot.items():
            shared = any(keys[x] == key for x in solution.sharing.loads)
            count = slots(key, self.stages, second)
            exchanged = key < 0 if isinstance(key, int) else key in solution.handed
            rings[key] = ring = Ring(offset, nbytes, count, barriers, shared, exchanged)
            offset, barriers = offset + nbytes * ring.slots, barriers + 16 * ring.slots
        self.rings, self.nbytes = {node: rings[key] for node, key in keys.items()}, barriers
