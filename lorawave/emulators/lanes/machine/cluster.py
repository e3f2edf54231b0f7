"""Workgroups that run together, and can reach each other's shared memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lorawave.emulators.lanes.machine.barriers import Barriers
from lorawave.emulators.lanes.machine.clocks import AGENTS, Clocks
from lorawave.emulators.lanes.machine.shared import WINDOW, SharedMemory
from lorawave.emulators.lanes.machine.threads import Threads, Wait
from lorawave.emulators.lanes.values import I64, Fault, Lanes


class Member(NamedTuple):
    shared: SharedMemory
    barriers: Barriers
    visits: dict[int, int]  # By agent, the stamp of the last access from another workgroup.


class Cluster:
    """Its barrier waits for all of the `threads` that have not ended."""

    def __init__(self, threads: int, clocks: Clocks) -> None:
        self.members: list[Member] = []
        self._clocks, self._running, self._arrived = clocks, threads, 0
        self._phases = [np.zeros(AGENTS, I64)]  # What each releases. The last has not ended.
        self._awaited: dict[Threads, int] = {}

    def member(self, rank: int) -> Member:
        if not 0 <= rank < len(self.members):
            raise Fault(f"a cluster of {len(self.members)} has no workgroup of rank {rank}")
        return self.members[rank]

    def owner(self, team: Threads, address: int, waves: Lanes) -> Barriers:
        """The barriers of the workgroup that has `address`, where `waves` are about to arrive."""
        _, barriers, visits = self.member(address // WINDOW)
        visits |= zip(waves.tolist(), self._clocks.stamp(waves, team.site).tolist())
        return barriers

    def late_visit(self, rank: int) -> str | None:
        """An access to a workgroup that none of its waves is ordered after."""
        shared, _, visits = self.members[rank]
        known = self._clocks.known[shared.waves].max(0)
        return next((self._clocks.describe(x) for a, x in visits.items() if x > known[a]), None)

    def arrive(self, team: Threads) -> None:
        if not team.active.full:
            raise Fault("the emulator knows a cluster's barrier only for whole warp groups")
        self._awaited[team] = len(self._phases) - 1
        released = self._clocks.release(team.active.distinct_waves)
        self._phases[-1] = np.maximum(self._phases[-1], released)
        self._arrived += team.size
        self._advance()

    def wait(self, team: Threads) -> Iterator[Wait]:
        if (phase := self._awaited.pop(team, None)) is None:
            raise Fault("a wait at the cluster's barrier must follow an arrival")
        yield Wait(
            lambda: phase + 1 < len(self._phases),
            lambda: f"the cluster's barrier, which {self._arrived} of {self._running} reached",
        )
        self._clocks.acquire(team.active.distinct_waves, self._phases[phase])

    def leave(self, team: Threads) -> None:
        self._running -= team.size
        self._advance()

    def _advance(self) -> None:
        if 0 < self._running <= self._arrived:
            self._phases.append(self._phases[-1])
            self._arrived = 0
