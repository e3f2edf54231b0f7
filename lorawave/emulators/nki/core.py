"""The state of the simulated core: its limits, its memory use and what it has counted."""

from __future__ import annotations

import functools
import gc
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import ParamSpec

import numpy as np

PARTITIONS = 128
QUADRANT = 32
SBUF_BYTES = 224 * 1024  # of one partition
PSUM_BANKS = 8
BANK_BYTES = 2048  # of one partition
STATIONARY_MAX = 128
MOVING_MAX = 512

P = ParamSpec("P")


class Violation(Exception):
    """A broken rule. `Module` reports it at the line of the NKI source that was running."""


@dataclass
class Counts:
    """What a run cost. Adding two gives the cost of running one after the other.

    A multiply-add is two flops, and a transpose costs as much as the product with an identity
    that performs it. `peak_sbuf_bytes` is per partition.
    """

    matmul_flops: int = 0
    transpose_flops: int = 0
    tensor_cycles: int = 0
    hbm_read_bytes: int = 0
    hbm_written_bytes: int = 0
    instructions: Counter[str] = field(default_factory=Counter)
    peak_sbuf_bytes: int = 0
    peak_psum_banks: int = 0

    def __add__(self, other: Counts) -> Counts:
        return Counts(
            self.matmul_flops + other.matmul_flops,
            self.transpose_flops + other.transpose_flops,
            self.tensor_cycles + other.tensor_cycles,
            self.hbm_read_bytes + other.hbm_read_bytes,
            self.hbm_written_bytes + other.hbm_written_bytes,
            self.instructions + other.instructions,
            max(self.peak_sbuf_bytes, other.peak_sbuf_bytes),
            max(self.peak_psum_banks, other.peak_psum_banks),
        )


@dataclass
class Pool:
    """An on-chip memory, as an amount in use. Fragmentation is not modelled."""

    name: str
    unit: str
    capacity: int
    used: int = 0
    peak: int = 0

    def take(self, amount: int) -> None:
        if self.used + amount > self.capacity:
            gc.collect()  # a dead tile may be waiting in a reference cycle
        if self.used + amount > self.capacity:
            raise Violation(
                f"{self.name} is full: this tile needs {amount} {self.unit}, and live tiles "
                f"hold {self.used} of {self.capacity}"
            )
        self.used += amount
        self.peak = max(self.peak, self.used)


class Core:
    """One NeuronCore, for the length of one kernel call."""

    def __init__(self) -> None:
        self.counts = Counts()
        self.sbuf = Pool("SBUF", "bytes per partition", SBUF_BYTES)
        self.psum = Pool("PSUM", "banks", PSUM_BANKS)
        self.accumulators: dict[str, np.ndarray] = {}  # by engine, one value per partition


RUNNING: ContextVar[Core] = ContextVar("core")


def current() -> Core:
    try:
        return RUNNING.get()
    except LookupError:
        raise Violation("tensors and instructions exist only inside a kernel") from None


def instruction(function: Callable[P, None]) -> Callable[P, None]:
    """Counts the calls of an `nki.isa` function, and names it in the rules that they break."""
    name = function.__name__

    @functools.wraps(function)
    def issue(*args: P.args, **kwargs: P.kwargs) -> None:
        current().counts.instructions[name] += 1
        try:
            function(*args, **kwargs)
        except Violation as violation:
            violation.args = (f"{name}: {violation}",)
            raise

    return issue
