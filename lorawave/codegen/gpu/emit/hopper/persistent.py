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
from lorawave.codegen.gpu.vendors.nvidia import ptx
from lorawave.codegen.mlir.ir import Ir, Value, register_type
from lorawave.dsl import ops


def produce(producer: Producer, scheduler: TileScheduler) -> None:
    """For a whole warp. One of its threads starts the copies."""
    ir = scheduler.ir

    def elected() -> Value:
        return ptx(ir, "elect.sync _|%out, -1;", results=["i1"])[0]

    def feed(
        iteration: Value, tile: Any, exists: Value | None, posted: list[Value], counts: list[Value]
    ) -> list[Value]:
        words = [tile[axis] for axis in scheduler.tiles]
        words += [] if exists is None else [ir.resize(exists, "i32", signed=False)]
        _slot(producer, iteration).post([*words, *(x for y in posted for x in _words(ir, y))])
        return _work(producer, tile.__getitem__, exists, counts)

    def fixed_share(iteration: Value, counts: list[Value]) -> list[Value]:
        return feed(iteration, *scheduler.tile(iteration), [], counts)

    def claimed(state: list[Value]) -> tuple[Value, list[Value]]:
        number, iteration, *counts = state
        tile, exists = scheduler.claimed_tile(number)
        posted = producer.foresee(tile.__getitem__)
        counts = ir.branch(
            elected(), lambda: feed(iteration, tile, exists, posted, counts), lambda: counts
        )
        return exists, [scheduler.claim(number, exists), ir.add(iteration, 1), *counts]

    if scheduler.dynamic:
        ir.repeat([scheduler.number, ir.constant(0, "i32"), *_zeros(producer)], claimed)
    else:
        with ir.when(elected()):
            ir.loop(0, scheduler.iterations(), 1, _zeros(producer), fixed_share)


def consume(consumer: Emitter, scheduler: TileScheduler) -> None:
    ir, axes = scheduler.ir, list(scheduler.tiles)

    def step(iteration: Value, counts: list[Value]) -> tuple[Any, list[Value]]:
        slot = _slot(consumer, iteration)
        slot.acquire()
        in_doubt = scheduler.uneven or scheduler.dynamic
        exists = ir.compare("ne", slot.word(len(axes)), 0) if in_doubt else None
        counts = _work(consumer, _posted(consumer, axes, slot.word), exists, counts)
        slot.release()
        return exists, counts

    def until_none(state: list[Value]) -> tuple[Value, list[Value]]:
        exists, counts = step(state[0], state[1:])
        return exists, [ir.add(state[0], 1), *counts]

    if scheduler.dynamic:
        ir.repeat([ir.constant(0, "i32"), *_zeros(consumer)], until_none)
    else:
        ir.loop(0, scheduler.iterations(), 1, _zeros(consumer), lambda *state: step(*state)[1])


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


def _work(emitter: Emitter, facts: Facts, exists: Value | None, counts: list[Value]) -> list[Value]:
    if exists is None:
        return emitter.work(facts, counts)
    times = emitter.ir.resize(exists, "i32", signed=False)
    return emitter.ir.loop(0, times, 1, counts, lambda _, now: emitter.work(facts, now))


def _zeros(emitter: Emitter) -> list[Value]:
    return [emitter.ir.constant(0, "i32")] * len(emitter.distinct_counters)
