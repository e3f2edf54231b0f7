"""Checks and measures one row. A row or a peer that fails is reported, and the rest go on."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import timing
import torch
from timing import Timing
from workloads import Workload

TOLERANCE = {"cuda": 1e-2, "cpu": 1e-5}  # Of a result's relative error. Gradients get twice this.


class Meter(NamedTuple):
    unit: str
    compare: Callable[[Mapping[str, Callable[[], Any]], str], dict[str, Timing]]


TIME = Meter("ms", timing.compare)
BRIEF_TIME = Meter("ms", partial(timing.compare, rounds=3, calls=4))
HOST = Meter("us", timing.compare_host)
MEMORY = Meter("MiB", lambda calls, _: {k: Timing(timing.peak(f), {}) for k, f in calls.items()})
COMPILE = Meter("s", lambda calls, _: {k: timing.slowest(f()) for k, f in calls.items()})


class Row(NamedTuple):
    """`goal` is the most that lorawave's figure should be, over the yardstick's if there is one.

    `device` is "cpu", "cuda" or "any". A row in a `series` is its point at the size `at`.
    """

    device: str
    name: str
    goal: float | None
    make: Callable[[str], Workload]
    meter: Meter = TIME
    series: str | None = None
    at: int | None = None


@dataclass
class Result:
    """`figures` and `peak_mib` go by candidate, and `errors` by the tensor that was checked."""

    name: str
    unit: str
    goal: float | None
    series: str | None
    at: int | None
    ratio: float | None = None
    figures: dict[str, float] = field(default_factory=dict)
    peak_mib: dict[str, float] = field(default_factory=dict)
    kernels: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)


def _describe(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split())[:400]
    return f"{type(error).__name__}: {text} ({place.filename}:{place.lineno})"


def _errors(workload: Workload) -> dict[str, float]:
    with torch.no_grad():
        pairs = {"result": workload.check()} if workload.check else {}
    pairs |= workload.gradients() if workload.gradients else {}
    return {
        name: ((found.float() - expected.float()).norm() / expected.float().norm()).item()
        for name, (found, expected) in pairs.items()
    }


def _fill(result: Result, row: Row, device: str, timed: bool) -> None:
    torch.manual_seed(0)
    workload = row.make(device)
    result.errors = _errors(workload)
    for name, error in result.errors.items():
        if not error < TOLERANCE[device] * (1 if name == "result" else 2):
            result.failures.append(f"{name} is wrong, with a relative error of {error:.1e}")
    if result.failures:
        return
    calls = dict(workload.calls)
    for name in workload.calls if row.meter is not COMPILE else ():
        try:
            calls[name]()
        except Exception as error:
            spared = workload.fastest and name != "lorawave"
            (result.left_out if spared else result.failures).append(f"{name}: {_describe(error)}")
            del calls[name]
    if not timed or "lorawave" not in calls:
        return
    timings = row.meter.compare(calls, device)
    result.figures = {name: found.total for name, found in timings.items()}
    result.kernels = timings["lorawave"].kernels
    if device == "cuda" and row.meter.unit == "ms":
        result.peak_mib = {name: timing.peak(call) for name, call in calls.items()}
    by_speed = sorted(list(calls)[1:], key=result.figures.get)
    for yardstick in by_speed[:1] if workload.fastest else list(workload.calls)[1:2]:
        if yardstick in calls:
            result.ratio = result.figures["lorawave"] / result.figures[yardstick]


def measure(row: Row, device: str, timed: bool = True) -> Result:
    """Without `timed`, everything runs once, which leaves its code in the disk caches."""
    result = Result(row.name, row.meter.unit, row.goal, row.series, row.at)
    try:
        _fill(result, row, device, timed)
        if device == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    except Exception as error:
        result.failures.append(_describe(error))
    return result
