"""Emits a GPU kernel's function: its set-up, and the roles of its threads."""

from __future__ import annotations

from lorawave.codegen import abi
from lorawave.codegen.gpu.allocate import Allocation
from lorawave.codegen.gpu.configure import MARGIN
from lorawave.codegen.gpu.emit.consumer import Consumer
from lorawave.codegen.gpu.emit.hopper import persistent, tma
from lorawave.codegen.gpu.emit.hopper.cluster import Cluster
from lorawave.codegen.gpu.emit.hopper.producer import Producer
from lorawave.codegen.gpu.emit.hopper.wgmma import WARP_GROUP, WarpGroup
from lorawave.codegen.gpu.emit.tile_scheduler import TileScheduler
from lorawave.codegen.gpu.emit.workgroup import Workgroup
from lorawave.codegen.gpu.ops import ping_pong_wait
from lorawave.codegen.gpu.vendors.amd import Amd
from lorawave.codegen.gpu.vendors.nvidia import Nvidia, ptx, uniform
from lorawave.codegen.mlir.arguments import Arguments
from lorawave.codegen.mlir.ir import Ir, Value
from lorawave.dsl import graph as g

_VENDORS = {"cuda": Nvidia, "hip": Amd}
# By the number of consumers: each of the producer's threads' registers, and of theirs. They add up
# to what the launch gives all threads alike. One consumer is short only beside a second workgroup.
_REGISTERS = {1: (24, 232), 2: (24, 240), 4: (32, 112)}
_FORESEEING = {**_REGISTERS, 1: (32, 224), 2: (40, 232)}  # For a producer with many loops' bounds.


def emit_function(allocation: Allocation, symbol: str) -> abi.Function:
    solution = allocation.solution
    program, target, threads = solution.program, solution.target, solution.threads
    ir = Ir()
    ir.locate(program.location)
    vendor = _VENDORS[target.driver](ir, program.exact, target)
    short = target.matrix.name == "mma.sync" and (solution.crowded or solution.resident)
    vendor.forgets = bool(solution.tma_loads or short)
    group = Workgroup(
        vendor,
        Arguments(ir, program, solution.spec, on_cpu=False, join=vendor.join),
        target,
        program.extents,
        ir.resize(ir.pure("gpu.thread_id x", "index"), "i32", signed=False),
        _shared_memory(ir, allocation),
        solution.boxes.near() if target.buffer_flags else frozenset(),
    )
    if paired := solution.sharing.axis:
        group.cluster = Cluster(ir, paired, group.arguments.workgroup("id"))
    number = ir.div(group.thread, WARP_GROUP)
    number = uniform(ir, number) if target.tma and solution.products else number
    consumer = Consumer(group, allocation, WarpGroup(group, number, threads // WARP_GROUP))
    scheduler, scratch = TileScheduler(group, solution), 0
    if solution.tma_loads:
        producer = Producer(group, allocation)
        _specialize(producer, consumer, scheduler)
        threads, scratch = threads + WARP_GROUP, producer.descriptors.nbytes
    else:
        if target.starts_early:
            _wait_for_predecessor(ir)
        consumer.work(scheduler.only_tile().__getitem__, [])
    entry = abi.Entry(
        symbol,
        solution.spec,
        group.arguments.slots,
        {axis: program.tiles[axis] for axis in program.division.workgroup},
        threads,
        persistent=bool(solution.tma_loads),
        scratch_bytes=scratch,
        counter_bytes=consumer.descriptors.start,
        resources={"threads": threads, "shared_bytes": allocation.nbytes},
        resident=allocation.resident,
        paired=paired,
        uneven=solution.irregular or bool(program.uneven),
    )
    return abi.Function(entry, ir.text())


def _wait_for_predecessor(ir: Ir) -> None:
    """Until here a kernel may run beside the stream's last one, and touches no tensor.

    From here on the next one may start. So at most two are under way.
    """
    ptx(ir, "griddepcontrol.wait; griddepcontrol.launch_dependents;")


def _shared_memory(ir: Ir, allocation: Allocation) -> Value:
    if not allocation.nbytes:
        return ir.constant(0, "i32")
    kind = f"memref<{allocation.nbytes}xi8, #gpu.address_space<workgroup>>"
    start = ir.address_of(ir.effect(f"memref.alloc() alignment = 16 : {kind}", kind), "i32")
    return ir.op("arith.andi", ir.add(start, allocation.alignment - 1), -allocation.alignment)


def _specialize(producer: Producer, consumer: Consumer, scheduler: TileScheduler) -> None:
    """The last warp group feeds the others, and gives them its registers. All of them persist."""
    group, ir, warps = consumer.group, consumer.ir, consumer.warp_group
    threads, allocation = consumer.solution.threads, consumer.allocation
    solution, descriptors, wave = consumer.solution, consumer.descriptors, group.target.wave
    warp = uniform(ir, ir.div(group.thread, wave))
    feeds = ir.compare("eq", warp, threads // wave)
    # Different warps find the first tile, build the descriptors and set up the barriers, at once.
    zero = ir.constant(0, "i32")
    none = [zero] * len(scheduler.tiles) + [feeds]
    first = ir.branch(feeds, lambda: persistent.next_tile(scheduler, zero, feeds), lambda: none)
    descriptors.build(allocation.descriptor_offset, warp)
    with ir.when(ir.compare("eq", group.thread, threads + wave)):
        rings = dict.fromkeys([*allocation.rings.values(), allocation.tile_queue])
        tma.init_barriers(group, filter(None, rings), threads // wave)
    consumer.barrier()
    if group.cluster:
        group.cluster.meet()
    assert isinstance(group.vendor, Nvidia)
    group.vendor.consumers = threads

    lends = solution.spare >= (MARGIN // 2 if solution.program.uneven else 4 * MARGIN)
    lends &= not (solution.exchanged or solution.handed)
    busy = solution.irregular or solution.trimmed
    shares = _FORESEEING if lends or (busy and not solution.crowded) else _REGISTERS
    short = warps.count * allocation.resident > 1

    def produce() -> None:
        if short:
            ptx(ir, "setmaxnreg.dec.sync.aligned.u32 %0;", shares[warps.count][0])
        with ir.when(feeds):
            descriptors.acquire(solution.tma_loads)
            _wait_for_predecessor(ir)
            persistent.produce(producer, scheduler, first)

    def consume() -> None:
        if short:
            ptx(ir, "setmaxnreg.inc.sync.aligned.u32 %0;", shares[warps.count][1])
        if any(node.target is ping_pong_wait for node in g.walk(solution.program.graph)):
            warps.start_ping_pong()
        descriptors.acquire(solution.tma_stores)
        _wait_for_predecessor(ir)
        persistent.consume(consumer, scheduler)
        if solution.tma_stores:
            ptx(ir, "cp.async.bulk.wait_group 0;")
        if group.cluster:
            group.cluster.meet()

    ir.branch(ir.compare("eq", warps.number, warps.count), produce, consume)
