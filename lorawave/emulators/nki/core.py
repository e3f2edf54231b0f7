"""A simulated core: its limits, its memory use, the program that was traced for it, and its counts.

As in NKI, the source runs once for each core, and only records instructions. They run afterwards.
"""

from __future__ import annotations

import functools
import gc
import sys
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple, ParamSpec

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
    that performs it. `peak_sbuf_bytes` is per partition. `instructions` are those that ran, and
    `program_size` those that a core holds, with a loop's body once. `cores` has each core's part.
    """

    matmul_flops: int = 0
    transpose_flops: int = 0
    tensor_cycles: int = 0
    hbm_read_bytes: int = 0
    hbm_written_bytes: int = 0
    instructions: Counter[str] = field(default_factory=Counter)
    peak_sbuf_bytes: int = 0
    peak_psum_banks: int = 0
    program_size: int = 0
    cores: tuple[Counts, ...] = field(default=(), compare=False)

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
            self.program_size + other.program_size,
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


class Lease:
    """Part of a pool, taken for as long as the source can reach a view of its tile."""

    def __init__(self, pool: Pool, amount: int) -> None:
        self.pool, self.amount = pool, 0
        pool.take(amount)
        self.amount = amount

    def __del__(self) -> None:
        self.pool.used -= self.amount


class Step(NamedTuple):
    """`action` gives None, or an iterator if it runs other steps or waits for the other core."""

    action: Callable[[], Iterator[Any] | None]
    name: str
    origin: tuple[CodeType, int] | None  # With an offset, as a line takes a search of the code.

    @property
    def line(self) -> tuple[str, int] | None:
        if self.origin is None:
            return None
        code, offset = self.origin
        return code.co_filename, next(n or 0 for _, stop, n in code.co_lines() if offset < stop)


@dataclass(eq=False)
class Block:
    """A kernel's steps, or those of a loop's body or a branch. It is open while it is traced."""

    steps: list[Step] = field(default_factory=list)
    is_open: bool = True


class Core:
    """One of `count` NeuronCores, for the length of one kernel call.

    `shared` lists the tensors in shared HBM in the order of their allocation, for all cores.
    """

    def __init__(self, number: int, count: int, shared: list[Any], files: Container[str]) -> None:
        self.number, self.count, self.shared, self.files = number, count, shared, files
        self.counts = Counts()
        self.sbuf = Pool("SBUF", "bytes per partition", SBUF_BYTES)
        self.psum = Pool("PSUM", "banks", PSUM_BANKS)
        self.accumulators: dict[str, np.ndarray] = {}  # by engine, one value per partition
        self.block = Block()
        self.allocated = 0  # How many of `shared` this core has asked for.
        self.running: Step | None = None

    def record(self, action: Callable[[], Iterator[Any] | None], name: str = "") -> None:
        """A step with a name is an instruction."""
        frame: Any = sys._getframe(1)
        while frame is not None and frame.f_code.co_filename not in self.files:
            frame = frame.f_back
        self.block.steps.append(Step(action, name, frame and (frame.f_code, frame.f_lasti)))
        self.counts.program_size += bool(name)

    @contextmanager
    def nested(self) -> Iterator[Block]:
        outer, self.block = self.block, Block()
        try:
            yield self.block
        finally:
            self.block.is_open, self.block = False, outer

    def run(self, steps: Iterable[Step]) -> Iterator[Any]:
        """Yields what the other core must agree with: each branch, trip count and barrier."""
        for step in steps:
            self.running = step
            if step.name:
                self.counts.instructions[step.name] += 1
            if (inner := step.action()) is not None:
                yield from inner


RUNNING: ContextVar[Core] = ContextVar("core")


def current() -> Core:
    try:
        return RUNNING.get()
    except LookupError:
        raise Violation("tensors and instructions exist only inside a kernel") from None


def recorded(value: Any) -> Any:
    """An argument as a step keeps it: safe from later changes, and without a tile's lease."""
    if type(value) in (list, tuple):
        return type(value)(map(recorded, value))
    return value.recorded() if hasattr(value, "recorded") else value


def instruction(function: Callable[P, None]) -> Callable[P, None]:
    """Makes an `nki.isa` function record its call, which runs later."""

    @functools.wraps(function)
    def issue(*args: P.args, **kwargs: P.kwargs) -> None:
        named = {key: recorded(value) for key, value in kwargs.items()}
        current().record(functools.partial(function, *recorded(args), **named), function.__name__)

    return issue
