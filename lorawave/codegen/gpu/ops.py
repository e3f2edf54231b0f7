"""The ops that a GPU's schedule adds to the graph. None changes what the graph computes.

On Hopper a read by TMA only names the next slot of its ring, and an `mma` by `wgmma` only names its
operands. The ops here say when they happen.

    mma_cluster(begins)         stands before and after products that are to start together
    acquire(load)               waits until TMA has filled the load's slot
    release(load)               hands that slot back to the producer
    exchange(value, layout, tile)   stores this warp's part of an operand in a slot that the warps
                                fill themselves, and then acquire and release like a load's
    pin(values)                 keeps the assembler from making these any later
    issue(product)              starts a product, which reads its operands until it is waited for
    wait(products, pending)     waits for the oldest products, and leaves `pending` in flight
    wait_behind(products, loads)    ends a step: waits for the last step's, and releases its slots
    ping_pong_wait()            waits until the other warp group's turn is over
    ping_pong_arrive()          ends this one's turn
    wait_copies(pending)        waits for this thread's part of all but the last `copy_async`s
    fence()                     shows this thread's stores to `wgmma`, which reads by another path
    barrier()                   joins the threads that compute
    shuffle(value, from, to)    gives a value another layout, within each wave
    alloc_shared(value, tile, offset), store_shared(value, layout, tile),
    load_shared(value, tile, layout)        move a value through shared memory
"""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor, fx

from lorawave.dsl import ops
from lorawave.dsl.types import Axes


@ops.define(lambda read, *_: read.meta["type"], effect=True)
def copy_async(
    frame: Any, read: Tensor, buffer: int, step: Tensor, slots: int, midway: bool
) -> Tensor:
    """A read that lands in slot `step % slots` of a shared buffer, before that step begins."""
    return read


def is_midway(node: fx.Node) -> bool:
    """Whether it is a `copy_async` whose loop copies between its products, and not before them."""
    return node.target is copy_async and bool(node.args[4])


def is_for_later_step(copy: fx.Node) -> bool:
    """Otherwise the `copy_async` stands before its loop, and is for one of the first steps."""
    return any(user.op == "output" for user in copy.users)


@ops.define(lambda value, _: value.meta["type"], effect=True)
def hand_over(frame: Any, value: Tensor, order: Axes) -> Tensor:
    """Stores each warp's part in a slot, with its axes in this order, for the next `take_over`."""
    return value


@ops.define(lambda value: value.meta["type"], effect=True)
def take_over(frame: Any, value: Tensor) -> Tensor:
    """Names the slot of the last `hand_over`, which is then acquired and released like a load's."""
    return value


# A `select` whose condition mostly holds. A wave in which all of it does skips the other value.
usually = dataclasses.replace(ops.select, name="usually")
# 1 / x for x >= 1. As in NVIDIA's `exp`, a result below the normal range is 0.
reciprocal = dataclasses.replace(ops.rsqrt, name="reciprocal", eager=lambda _, x: 1 / x)


def _effects(*names: str) -> list[ops.Op]:
    return [ops.Op(name, lambda *_: None, lambda *_: None, effect=True) for name in names]


acquire, release, issue, wait = _effects("acquire", "release", "issue", "wait")
wait_behind, pin = _effects("wait_behind", "pin")
ping_pong_wait, ping_pong_arrive = _effects("ping_pong_wait", "ping_pong_arrive")
mma_cluster, wait_copies, barrier = _effects("mma_cluster", "wait_copies", "barrier")
alloc_shared, store_shared, load_shared = _effects("alloc_shared", "store_shared", "load_shared")
shuffle, fence, exchange = _effects("shuffle", "fence", "exchange")
