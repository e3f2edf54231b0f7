"""A persistent workgroup's loop over tiles.

Finding a tile takes several divisions, and perhaps reads that bound its loops. The producer does
them while the consumers are still busy, and posts the results in a small ring, where the consumers
look them up when they need them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lorawave.codegen.gpu.emit.emitter import Emitter, Facts
from lorawave.codegen.gpu.emit.hopper.producer import Producer
from lorawave.codegen.gpu.emit.hopper.tma import Slot
from lorawave.codegen.gpu.emit.tile_scheduler import TileScheduler
from lorawave.codegen.gpu.vendors.nvidia import ptx, uniform
from lorawave.codegen.mlir.ir import Ir, Value, register_type
from lorawave.dsl import ops


def next_tile(scheduler: TileScheduler, iteration: Value, wanted: Value) -> list[Value]:
    """For a whole warp: its numbers, and whether it exists."""
    tile, exists = scheduler.tile(uniform(scheduler.ir, scheduler.claim(iteration, wanted)))
    return [*(tile[axis] for axis in scheduler.tiles), exists]


def produce(producer: Producer, scheduler: TileScheduler, first: list[Value]) -> None:
    """For a whole warp. One of its threads starts the copies."""
    ir, axes = scheduler.ir, list(scheduler.tiles)

    def step(state: list[Value]) -> tuple[Value, list[Value]]:
        tile, (exists, iteration, *counts) = dict(zip(axes, state)), state[len(axes) :]
        posted = producer.foresee(tile.__getitem__)

        def feed() -> list[Value]:
            words = [*tile.values(), ir.resize(exists, "i32", False)]
            _slot(producer, iteration).post([*words, *(x for y in posted for x in _words(ir, y))])
            return _work(producer, tile.__getitem__, exists, counts)

        (elected,) = ptx(ir, "elect.sync _|%out, -1;", results=["i1"])
        fed = ir.branch(elected, feed, lambda: counts)
        following = ir.add(iteration, 1)
        return exists, [*next_tile(scheduler, following, exists), following, *fed]

    ir.repeat([*first, *_zeros(producer)], step)


def consume(consumer: Emitter, scheduler: TileScheduler) -> None:
    ir, axes = scheduler.ir, list(scheduler.tiles)

    def step(state: list[Value]) -> tuple[Value, list[Value]]:
        iteration, *counts = state
        slot = _slot(consumer, iteration)
        slot.acquire()
        exists = ir.compare("ne", slot.word(len(axes)), 0)
        counts = _work(consumer, _posted(consumer, axes, slot.word), exists, counts)
        slot.release()
        return exists, [ir.add(iteration, 1), *counts]

    ir.repeat(_zeros(consumer), step)


def _words(ir: Ir, value: Value) -> list[Value]:
    if value.type != "i64":
        return [ir.bitcast(value, "i32")]
    return [ir.extract(ir.bitcast(value, "vector<2xi32>"), n) for n in range(2)]


def _posted(consumer: Emitter, axes: list[str], word: Callable[[int], Value]) -> Facts:
    ir, owners = consumer.ir, list[Any]([*axes, None])
    owners += [x for x in consumer.solution.posted for _ in range(ops.dtype(x).itemsize // 4)]

    def fact(key: Any) -> Value:
        words = [word(n) for n, owner in enumerate(owners) if owner == key]
        kind = "i32" if isinstance(key, str) else register_type(ops.dtype(key))
        return ir.bitcast(ir.vector(words) if words[1:] else words[0], kind)

    return fact


def _slot(emitter: Emitter, iteration: Value) -> Slot:
    ring = emitter.allocation.tile_queue
    assert ring is not None
    return Slot(emitter.group, ring, emitter.ir.rem(iteration, 2 * ring.slots))


def _work(emitter: Emitter, facts: Facts, exists: Value, counts: list[Value]) -> list[Value]:
    times = emitter.ir.resize(exists, "i32", signed=False)
    return emitter.ir.loop(0, times, 1, counts, lambda _, now: emitter.work(facts, now))


def _zeros(emitter: Emitter) -> list[Value]:
    """The counts of the queue and of the rings."""
    return [emitter.ir.constant(0, "i32")] * (1 + len(emitter.distinct_counters))
