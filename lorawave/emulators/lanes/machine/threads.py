"""Threads that the emulator runs in lockstep, as the elements of its arrays."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lorawave.emulators.lanes.machine.memory import GlobalMemory
from lorawave.emulators.lanes.machine.shared import Access, SharedMemory
from lorawave.emulators.lanes.values import I64, DType, Fault, Lanes


class Wait(NamedTuple):
    """What a team yields when it cannot go on."""

    ready: Callable[[], bool]
    describe: Callable[[], str]


class Active:
    """The threads of a team that control flow has not switched off. There is at least one."""

    def __init__(self, mask: Lanes, team_waves: Lanes, wave_size: int) -> None:
        self.mask = mask
        self.lanes = mask.nonzero()[0]
        self.count = len(self.lanes)
        self.full = self.count == len(mask)
        self.waves = team_waves[self.lanes]  # one for each active thread
        self._team_waves, self._wave_size = team_waves, wave_size

    @cached_property
    def distinct_waves(self) -> Lanes:
        return np.unique(self.waves)

    @cached_property
    def whole_waves(self) -> bool:
        return self.count == len(self.distinct_waves) * self._wave_size

    def split(self, condition: Lanes) -> tuple[Active | None, Active | None]:
        """The threads for which `condition` holds, and the others."""
        taken = self.mask & condition if condition.ndim else None
        count = self.count * bool(condition) if taken is None else np.count_nonzero(taken)
        if count in (0, self.count):
            return (self, None) if count else (None, self)
        return self._subset(taken), self._subset(self.mask ^ taken)

    def _subset(self, mask: Lanes) -> Active:
        return Active(mask, self._team_waves, self._wave_size)


class AsyncGroups:
    """Asynchronous operations, which each thread commits in groups and waits for in order."""

    def __init__(self, threads: int) -> None:
        self._committed = np.zeros(threads, I64)
        self.pending: list[tuple[Lanes, Lanes, Callable[[Lanes], None]]] = []

    def start(self, lanes: Lanes, finish: Callable[[Lanes], None]) -> None:
        """`finish` is called with a mask over `lanes` whenever some of them complete."""
        self.pending.append((lanes, self._committed[lanes], finish))

    def commit(self, active: Active) -> None:
        self._committed += active.mask

    def wait(self, active: Active, allowed: int) -> None:
        """Completes all but the latest `allowed` groups of the active threads."""
        finished = np.iinfo(I64).max
        limits = np.where(active.mask, self._committed - allowed, 0)
        for lanes, groups, finish in self.pending:
            done = groups < limits[lanes]
            if done.any():
                finish(done)
                groups[done] = finished
        self.pending = [entry for entry in self.pending if entry[1].min() != finished]


class Threads:
    """Loads and stores here act for the active threads, on the memory that `shared` picks."""

    def __init__(
        self, first: int, size: int, wave_size: int, shared: SharedMemory, memory: GlobalMemory
    ) -> None:
        self.size, self.wave_size, self._shared, self._memory = size, wave_size, shared, memory
        self.threads = np.arange(first, first + size)
        self.lane = self.threads % self.wave_size
        self.active = Active(
            np.ones(size, bool), shared.waves[self.threads // wave_size], wave_size
        )
        self.site = 0
        self.queues: dict[str, AsyncGroups] = defaultdict(lambda: AsyncGroups(size))

    def spread(self, scalar: Lanes) -> Lanes:
        """A scalar as an array, even if it is uniform."""
        return scalar if scalar.ndim else np.full(self.size, scalar)

    def gather(self, value: Lanes) -> Lanes:
        """The value in each active thread."""
        if value.ndim == 0:
            return np.full(self.active.count, value)
        return value if self.active.full else value[self.active.lanes]

    def scatter(self, rows: Lanes) -> Lanes:
        """The vector that has `rows` in the active threads."""
        if self.active.full:
            return rows
        vector = np.zeros((self.size, rows.shape[1]), rows.dtype)
        vector[self.active.lanes] = rows
        return vector

    def uniform(self, scalar: Lanes, what: str) -> int:
        if scalar.ndim == 0:
            return int(scalar)
        values = self.gather(scalar)
        if (values != values[0]).any():
            raise Fault(f"{what} differs between threads")
        return int(values[0])

    def require_whole_waves(self, what: str) -> None:
        if not (self.active.full or self.active.whole_waves):
            raise Fault(f"{what} under divergent control flow: only part of a wave reaches it")

    def shuffle(self, value: Lanes, source_lanes: Lanes) -> Lanes:
        """For each thread, `value` in the given lane of its wave."""
        if value.ndim == 0:
            return value
        sources = np.arange(self.size) - self.lane + source_lanes
        if not self.active.full and not self.active.mask[self.gather(sources)].all():
            raise Fault("shuffle under divergent control flow: it reads an inactive lane")
        return value[sources]

    def access(self, address: Lanes, size: int, alignment: int) -> Access:
        """The active threads' access to shared memory."""
        return self._shared.access(
            self.gather(address), size, alignment, self.active.waves, self.site
        )

    def load(
        self, shared: bool, address: Lanes, dtype: DType, length: int, alignment: int
    ) -> Lanes:
        size = dtype.itemsize * length
        if shared:
            data = self._shared.load(self.access(address, size, alignment))
        else:
            data = self._memory.load(self.gather(address), size, alignment)
        return self.scatter(data.reshape(-1, size).view(dtype))

    def store(self, shared: bool, address: Lanes, vector: Lanes, alignment: int) -> None:
        if shared:
            access = self.access(address, vector.itemsize * vector.shape[1], alignment)
            self._shared.store(access, self.gather(vector))
        else:
            self._memory.store(self.gather(address), self.gather(vector), alignment)

    def add(self, shared: bool, address: Lanes, vector: Lanes, fetch: bool) -> Lanes:
        """Adds atomically. The result means something only with `fetch`."""
        values = self.gather(vector)
        if not shared:
            return self.scatter(self._memory.add(self.gather(address), values, fetch))
        access = self.access(address, vector.itemsize * vector.shape[1], vector.itemsize)
        return self.scatter(self._shared.add(access, values, fetch))
