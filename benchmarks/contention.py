"""How much longer a call takes while another stream holds 16 multiprocessors, as NCCL does."""

import functools
import statistics
import time
from collections.abc import Callable

import shapes
import timing
import torch
from measure import Meter, Row
from timing import Timing
from workloads import Workload, lora

from lorawave.codegen import targets
from lorawave.codegen.abi import Entry, Specialization
from lorawave.runtime.launch import target_of

HELD, _CALLS = 16, 10
# Each workgroup waits for a quarter of a second, and with all the shared memory, waits alone.
WAIT = b""".version 8.0
.target sm_80
.address_size 64
.visible .entry wait() {
    .reg .u64 end, now;
    .reg .pred early;
    mov.u64 end, %globaltimer;
    add.u64 end, end, 250000000;
again:
    nanosleep.u32 10000;
    mov.u64 now, %globaltimer;
    setp.lt.u64 early, now, end;
    @early bra again;
    ret;
}
"""


@functools.cache
def _holder() -> tuple[Callable[[int, int], None], torch.cuda.Stream]:
    from lorawave.runtime.cuda import CudaDriver

    target = targets.named(target_of(torch.device("cuda", torch.cuda.current_device())))
    room = {"shared_bytes": target.shared_bytes}
    entry, driver = Entry("wait", Specialization({}, {}, ()), (), {}, resources=room), CudaDriver()
    return driver.starter(driver.load(WAIT, entry), entry, HELD), torch.cuda.Stream()


def _milliseconds(call: Callable[[], object], held: bool) -> float:
    """By events, since a sum of kernels' times would leave out their wait for a place."""
    (hold, other), (start, end) = _holder(), (torch.cuda.Event(enable_timing=True) for _ in "se")
    torch.cuda.synchronize()
    if held:
        hold(other.cuda_stream, 0)
    time.sleep(0.01)
    call()  # Keeps the GPU busy, so that the host is ahead.
    start.record()
    for _ in range(_CALLS):
        call()
    end.record()
    end.synchronize()
    if held and other.query():
        raise RuntimeError("The other stream ended first.")
    other.synchronize()
    return start.elapsed_time(end)


def _slowdowns(calls: timing.Candidates, device: str) -> dict[str, Timing]:
    """A dry run holds nothing."""
    timer = _milliseconds if device == "cuda" else lambda f, _: timing._cpu_block(f, 1)["wall"]
    found = {name: [] for name in calls}
    for _ in range(timing.ROUNDS):
        for name, call in calls.items():
            found[name].append(timer(call, True) / timer(call, False))
    return {name: Timing(statistics.median(ratios), {}) for name, ratios in found.items()}


def _lora(device: str) -> Workload:
    return lora(device, (8192, 4096, 4096) if device == "cuda" else (24, 32, 32), backward=True)


_attention = functools.partial(shapes.workload, case=shapes.LLAMA_8B, peers=[shapes.CUDNN])
ROWS = [
    Row("cuda", f"slowdown with {HELD} multiprocessors held: {x}", 1.1, f, Meter("x", _slowdowns))
    for x, f in (("attention llama-8b", _attention), ("LoRA 8192x4096x4096", _lora))
]
