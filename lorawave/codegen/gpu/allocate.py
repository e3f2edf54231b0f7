"""Lays out shared memory: rings for TMA's copies, then buffers that are reused once they are dead."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from torch import fx

from lorawave.codegen.gpu.layout import Layout, Tile
from lorawave.codegen.gpu.schedule import copy_async
from lorawave.codegen.gpu.solve import Solution
from lorawave.codegen.tiling import round_up
from lorawave.dsl import graph as g
from lorawave.dsl import ops

WAVES = "#waves"  # The axis along which a reduction's waves leave their partial results.
DESCRIPTOR_BYTES = 128
_MAX_STAGES = 8


@dataclass(frozen=True)
class Ring:
    """Slots that TMA fills in turn. Each has a "full" and a "free" barrier, in two lists."""

    offset: int
    slot_bytes: int
    slots: int
    barriers: int


class _Buffer(NamedTuple):
    key: Hashable
    nbytes: int
    born: int
    dies: int


def partial_tile(solution: Solution, node: fx.Node) -> tuple[Layout, Tile] | None:
    """For a reduction that spans several waves: the layout of their results, and its tile."""
    lanes, bits, count = solution.target.wave.bit_length() - 1, list(solution.at[node].bits), 1
    for n, bit in enumerate(bits):
        if bit and bit[0] in g.args(node)[2]:
            bits[n] = (WAVES, count) if n >= lanes else None
            count <<= n >= lanes
    tile = Tile.of(
        [*ops.axes(node), WAVES], solution.extents | {WAVES: count}, ops.dtype(node).itemsize
    )
    return (Layout(tuple(bits)), tile) if count > 1 else None


class Allocation:
    """`offsets` has a buffer for each `(node, tile)`, and for each of `copy_async`'s numbers."""

    def __init__(self, solution: Solution) -> None:
        self.solution, self.position = solution, {node: n for n, node in enumerate(solution.nodes)}
        self.loops = solution.boxes.loops
        # The swizzle of TMA and `wgmma` goes by the absolute address.
        self.alignment = 1024 if solution.target.tma else 16
        self.offsets: dict[Hashable, int] = {}
        self.nbytes = 0
        self._place(self._buffers())
        self.rings: dict[fx.Node, Ring] = {}
        self.stages = self.drafts = 0
        if solution.streams:
            self._add_rings()
        if self.nbytes:
            self.nbytes += self.alignment - 16  # Room to align the start.

    def last_use(self, node: fx.Node) -> fx.Node:
        """The statement of `node`'s own region that needs it last."""
        users = []
        for user in node.users:
            while user.graph is not node.graph:
                user = self.loops[user.graph]
            users.append(user)
        return max(users, key=self.position.__getitem__, default=node)

    def _end(self, node: fx.Node) -> int:
        inner = g.body(node)
        return self.position[node if inner is None else next(iter(reversed(inner.nodes)))]

    def _buffers(self) -> list[_Buffer]:
        solution, found = self.solution, dict[Hashable, _Buffer]()

        def add(key: Hashable, nbytes: int, born: int, dies: int) -> None:
            found.setdefault(key, _Buffer(key, round_up(nbytes, self.alignment), born, dies))

        for node, made in solution.made.items():
            here = self.position[node]
            if node.target is copy_async:
                add(g.args(node)[1], 2 * solution.tile(node).nbytes, 0, len(self.position))
            if node.target is ops.reduce and (partial := partial_tile(solution, node)):
                add((node, partial[1]), partial[1].nbytes, here, here)
            if made and isinstance(made[0], Layout):
                forms = sorted(
                    solution.conversions(node), key=lambda form: isinstance(form, Layout)
                )
                for form in forms:
                    tile = form if isinstance(form, Tile) else solution.tile(node)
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
                if (
                    other.born <= buffer.dies
                    and buffer.born <= other.dies
                    and start < offset + buffer.nbytes
                ):
                    offset = max(offset, start + other.nbytes)
            self.offsets[buffer.key] = offset
            self.nbytes = max(self.nbytes, offset + buffer.nbytes)
            placed.append(buffer)

    def _add_rings(self) -> None:
        """Tiles of one size share a ring, unless one is kept while a loop runs."""
        streams, keys = self.solution.streams, dict[fx.Node, tuple[int, fx.Node | None]]()
        for node, box in streams.items():
            span = self.solution.nodes[self.position[node] : self.position[self.last_use(node)] + 1]
            kept = any(x.target is ops.loop for x in span)
            keys[node] = round_up(box.tile.nbytes, self.alignment), node if kept else None
        per_step: Counter[tuple[int, fx.Node | None]] = Counter()
        for (key, _), count in Counter((key, node.graph) for node, key in keys.items()).items():
            per_step[key] = max(per_step[key], count)

        def slots(key: tuple[int, fx.Node | None], stages: int) -> int:
            return 1 if key[1] else per_step[key] * stages

        def needed(stages: int) -> int:
            return sum(slots(key, stages) * (key[0] + 16) for key in per_step)

        room = (
            self.solution.target.shared_bytes - self.nbytes - self.alignment - 2 * DESCRIPTOR_BYTES
        )
        self.stages = max((n for n in range(1, _MAX_STAGES + 1) if needed(n) <= room), default=1)
        self.drafts = self.nbytes + sum(slots(key, self.stages) * key[0] for key in per_step)
        offset, barriers, rings = self.nbytes, self.drafts + DESCRIPTOR_BYTES, {}
        for key in per_step:
            rings[key] = Ring(offset, key[0], slots(key, self.stages), barriers)
            offset, barriers = offset + key[0] * rings[key].slots, barriers + 16 * rings[key].slots
        self.rings, self.nbytes = {node: rings[key] for node, key in keys.items()}, barriers
