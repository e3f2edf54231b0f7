"""A persistent workgroup's loop over tiles.

Finding a tile takes several divisions. The producer does them while the consumers are still busy,
and posts the tile's numbers in a small ring, where the consumers look them up when they need them.
"""

from __future__ import annotations

from collections.abc import Callable

from lorawave.codegen.gpu.emit import Emitter
from lorawave.codegen.gpu.grid import Grid
from lorawave.codegen.gpu.tma import Slot
from lorawave.codegen.mlir.ir import Value


def lead(producer: Emitter, grid: Grid) -> None:
    def step(turn: Value, counts: list[Value]) -> list[Value]:
        numbers, exists = grid.tile(turn)
        flags = [] if exists is None else [grid.ir.resize(exists, "i32", signed=False)]
        _slot(producer, turn).post([*(numbers[axis] for axis in grid.tiles), *flags])
        return _work(producer, numbers.__getitem__, exists, counts)

    _repeat(producer, grid, step)


def follow(consumer: Emitter, grid: Grid) -> None:
    ir, axes = grid.ir, list(grid.tiles)

    def step(turn: Value, counts: list[Value]) -> list[Value]:
        slot = _slot(consumer, turn)
        slot.wait_until_full()
        exists = ir.compare("ne", slot.word(len(axes)), 0) if grid.uneven else None
        counts = _work(consumer, lambda axis: slot.word(axes.index(axis)), exists, counts)
        slot.release()
        return counts

    _repeat(consumer, grid, step)


def _slot(emitter: Emitter, turn: Value) -> Slot:
    ring = emitter.allocation.agenda
    assert ring is not None
    return Slot(emitter.group, ring, emitter.ir.rem(turn, 2 * ring.slots))


def _work(
    emitter: Emitter, numbers: Callable[[str], Value], exists: Value | None, counts: list[Value]
) -> list[Value]:
    if exists is None:
        return emitter.work(numbers, counts)
    zero, times = emitter.ir.constant(0, "i32"), emitter.ir.resize(exists, "i32", signed=False)
    return emitter.group.loop(zero, times, 1, counts, lambda _, now: emitter.work(numbers, now))


def _repeat(
    emitter: Emitter, grid: Grid, step: Callable[[Value, list[Value]], list[Value]]
) -> None:
    zero = emitter.ir.constant(0, "i32")
    emitter.group.loop(zero, grid.turns(), 1, [zero] * len(emitter.distinct_clocks), step)
