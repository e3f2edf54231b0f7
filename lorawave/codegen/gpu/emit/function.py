"""Emits a GPU kernel's function: its set-up, and the roles of its threads."""

from __future__ import annotations

from lorawave.codegen import abi
from lorawave.codegen.gpu.allocate import Allocation
from lorawave.codegen.gpu.emit.consumer import Consumer
from lorawave.codegen.gpu.emit.hopper import persistent, tma
from lorawave.codegen.gpu.emit.hopper.producer import Producer
from lorawave.codegen.gpu.emit.hopper.wgmma import WARP_GROUP, Products
from lorawave.codegen.gpu.emit.tile_scheduler import TileScheduler
from lorawave.codegen.gpu.emit.workgroup import Workgroup
from lorawave.codegen.gpu.pipeline import copy_async
from lorawave.codegen.gpu.vendors.amd import Amd
from lorawave.codegen.gpu.vendors.nvidia import Nvidia, ptx, uniform
from lorawave.codegen.mlir.arguments import Arguments
from lorawave.codegen.mlir.ir import Ir, Value
from lorawave.dsl import ops

_VENDORS = {"cuda": Nvidia, "hip": Amd}
# By the number of consumers: each of the producer's threads' registers, and of theirs. They add up
# to what the launch gives all threads alike.
_REGISTERS = {2: (24, 240), 4: (32, 112)}


def emit_function(allocation: Allocation, symbol: str) -> abi.Function:
    solution = allocation.solution
    program, target, threads = solution.program, solution.target, solution.threads
    ir = Ir()
    ir.locate(program.location)
    vendor = _VENDORS[target.driver](ir, program.exact)
    group = Workgroup(
        vendor,
        Arguments(ir, program, solution.spec, on_cpu=False, join=vendor.join),
        target,
        program.extents,
        ir.resize(ir.pure("gpu.thread_id x", "index"), "i32", signed=False),
        _shared_memory(ir, allocation),
        solution.ordered,
    )
    number = ir.div(group.thread, WARP_GROUP)
    number = uniform(ir, number) if target.tma and solution.products else number
    products = Products(group, number, threads // WARP_GROUP)
    group.drain = products.drain
    consumer, scheduler, scratch = (
        Consumer(group, allocation, products),
        TileScheduler(group, program),
        0,
    )
    if solution.tma_loads:
        producer = Producer(group, allocation)
        _specialize(producer, consumer, scheduler)
        threads, scratch = threads + WARP_GROUP, producer.descriptors.nbytes
    else:
        consumer.work(scheduler.only_tile().__getitem__, [])
        if any(node.target is copy_async for node in solution.nodes):
            consumer.finish_copies()
    entry = abi.Entry(
        symbol,
        solution.spec,
        group.arguments.slots,
        {axis: program.tiles[axis] for axis in program.division.workgroup},
        threads,
        persistent=bool(solution.tma_loads),
        scratch_bytes=scratch,
        resources={"threads": threads, "shared_bytes": allocation.nbytes},
    )
    return abi.Function(entry, ir.text())


def _shared_memory(ir: Ir, allocation: Allocation) -> Value:
    if not allocation.nbytes:
        return ir.constant(0, "i32")
    kind = f"memref<{allocation.nbytes}xi8, #gpu.address_space<workgroup>>"
    start = ir.address_of(ir.effect(f"memref.alloc() alignment = 16 : {kind}", kind), "i32")
    return ir.op("arith.andi", ir.add(start, allocation.alignment - 1), -allocation.alignment)


def _specialize(producer: Producer, consumer: Consumer, scheduler: TileScheduler) -> None:
    """The last warp group feeds the others, and gives them its registers. All of them persist."""
    group, ir, products = consumer.group, consumer.ir, consumer.products
    threads, allocation = consumer.solution.threads, consumer.allocation
    solution, descriptors, wave = consumer.solution, consumer.descriptors, group.target.wave
    warp = uniform(ir, ir.div(group.thread, wave))
    descriptors.build(allocation.descriptor_offset, warp)
    with ir.when(ir.compare("eq", group.thread, threads)):
        rings = dict.fromkeys([*allocation.rings.values(), allocation.tile_queue])
        tma.init_barriers(group, filter(None, rings), threads // wave)
    group.barrier()
    assert isinstance(group.vendor, Nvidia)
    group.vendor.consumers = threads

    def produce() -> None:
        if products.count in _REGISTERS:
            ptx(ir, "setmaxnreg.dec.sync.aligned.u32 %0;", _REGISTERS[products.count][0])
        with ir.when(ir.compare("eq", warp, threads // wave)):
            descriptors.acquire(solution.tma_loads)
            with ir.when(ptx(ir, "elect.sync _|%out, -1;", results=["i1"])[0]):
                persistent.produce(producer, scheduler)

    def consume() -> None:
        if products.count in _REGISTERS:
            ptx(ir, "setmaxnreg.inc.sync.aligned.u32 %0;", _REGISTERS[products.count][1])
        if any(node.target is ops.turn for node in consumer.solution.nodes):
            products.grant_first_turn()
        descriptors.acquire(solution.tma_stores)
        persistent.consume(consumer, scheduler)
        if solution.tma_stores:
            ptx(ir, "cp.async.bulk.wait_group 0;")

    ir.branch(ir.compare("eq", products.number, products.count), produce, consume)
