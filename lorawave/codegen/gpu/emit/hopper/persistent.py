"""A persistent workgroup's loop over tiles.

Finding a tile takes several divisions. The producer does them while the consumers are still busy,
and posts the tile's numbers in a small ring, where the consumers look them up when they need them.
"""

from __future__ import annotations

from collections.abc import Callable

from lorawave.codegen.gpu.emit.emitter import Emitter
from lorawave.codegen.gpu.emit.hopper.tma import Slot
from lorawave.codegen.gpu.emit.tile_scheduler import TileScheduler
from lorawave.codegen.mlir.ir import Value


def produce(producer: Emitter, scheduler: TileScheduler) -> None:
    def step(iteration: Value, counts: list[Value]) -> list[Value]:
        numbers, exists = scheduler.tile(iteration)
        flags = [] if exists is None else [scheduler.ir.resize(exists, "i32", signed=False)]
        _slot(producer, iteration).post([*(numbers[axis] for axis in scheduler.tiles), *flags])
        return _work(producer, numbers.__getitem__, exists, counts)

    _repeat(producer, scheduler, step)


def consume(consumer: Emitter, scheduler: TileScheduler) -> None:
    ir, axes = scheduler.ir, list(scheduler.tiles)

    def step(iteration: Value, counts: list[Value]) -> list[Value]:
        slot = _slot(consumer, iteration)
        slot.acquire()
        exists = ir.compare("ne", slot.word(len(axes)), 0) if scheduler.uneven else None
        counts = _work(consumer, lambda axis: slot.word(axes.index(axis)), exists, counts)
        slot.release()
        return counts

    _repeat(consumer, scheduler, step)


def _slot(emitter: Emitter, iteration: Value) -> Slot:
    ring = emitter.allocation.tile_queue
    assert ring is not None
    return Slot(emitter.group, ring, emitter.ir.rem(iteration, 2 * ring.slots))


def _work(
    emitter: Emitter, numbers: Callable[[str], Value], exists: Value | None, counts: list[Value]
) -> list[Value]:
    if exists is None:
        return emitter.work(numbers, counts)
    times = emitter.ir.resize(exists, "i32", signed=False)
    return emitter.ir.loop(0, times, 1, counts, lambda _, now: emitter.work(numbers, now))


def _repeat(
    emitter: Emitter, scheduler: TileScheduler, step: Callable[[Value, list[Value]], list[Value]]
) -> None:
    zero = emitter.ir.constant(0, "i32")
    emitter.ir.loop(0, scheduler.iterations(), 1, [zero] * len(emitter.distinct_counters), step)
