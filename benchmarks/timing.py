"""Times several candidates in alternating blocks, so that a drifting clock favours none."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

ROUNDS = 5


class Timing(NamedTuple):
    """Milliseconds for one call: the median over blocks, and on a GPU each kernel's share."""

    total: float
    kernels: dict[str, float]


def _gpu_block(call: Callable[[], object], calls: int = 20) -> dict[str, float]:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
    events = [event for event in profiler.key_averages() if event.self_device_time_total]
    return {event.key: event.self_device_time_total / calls / 1e3 for event in events}


def _cpu_block(call: Callable[[], object], calls: int = 5) -> dict[str, float]:
    """The best call. The pause lets the previous candidate's worker threads stop spinning."""
    time.sleep(0.1)
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return {"wall": 1e3 * min(times)}


def compare(candidates: Mapping[str, Callable[[], object]], device: str) -> dict[str, Timing]:
    """Summed kernel time on a GPU, and wall time on the CPU."""
    blocks = defaultdict(list)
    for call in candidates.values():
        call()
    for _ in range(ROUNDS):
        for name, call in candidates.items():
            blocks[name].append(_gpu_block(call) if device == "cuda" else _cpu_block(call))
    return {
        name: Timing(
            statistics.median(sum(block.values()) for block in found),
            {key: statistics.median(block.get(key, 0) for block in found) for key in found[0]},
        )
        for name, found in blocks.items()
    }
