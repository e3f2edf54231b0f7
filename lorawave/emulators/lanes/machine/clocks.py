"""Vector clocks: which accesses to shared memory each wave is ordered after.

An agent is whatever accesses shared memory: a wave, a warp group's tensor cores, or the copies
that report to one mbarrier. An access leaves a stamp that packs its time, source line and agent,
the time highest. It is ordered before what wave `w` does now if `stamp <= known[w, agent]`.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lorawave.dsl.errors import Location
from lorawave.emulators.lanes.values import I64, Fault, Lanes

AGENTS = 256
WAVES_PER_WARP_GROUP = 4
_TICK = 1 << 32
_ALWAYS = 1 << 61  # what a wave knows of itself
IN_FLIGHT = 1 << 62  # the time of a copy that nobody has waited for
UNWRITTEN = (1 << 63) - 1


class Clocks:
    """Of a cluster's `workgroups`, which have so many `waves` each."""

    def __init__(self, waves: int, sites: Sequence[Location | None], workgroups: int = 1) -> None:
        self._each, self._waves = waves, (waves := waves * workgroups)
        self._sites = sites
        self.readers = self._agents = waves + -(-waves // WAVES_PER_WARP_GROUP)
        self.known = np.zeros((self.readers, AGENTS), I64)
        self.known[range(waves), range(waves)] = _ALWAYS
        self.now = _TICK
        self.settled = 0  # every wave is ordered after all stamps up to this one

    def waves_of(self, rank: int) -> Lanes:
        return np.arange(self._each) + rank * self._each

    def tensor_cores(self, wave: int) -> int:
        """The agent that reads for the `wgmma` instructions of `wave`'s warp group."""
        return self._waves + wave // WAVES_PER_WARP_GROUP

    def new_copy_agent(self) -> int:
        if self._agents == AGENTS:
            raise Fault("the kernel has more mbarriers than the emulator can track")
        self.settled = 0
        self._agents += 1
        return self._agents - 1

    def stamp(self, agents: Lanes, site: int, in_flight: bool = False) -> Lanes:
        return agents + ((IN_FLIGHT if in_flight else self.now) + site * AGENTS)

    def tick(self) -> int:
        """Ends the present, and returns a bound on its stamps."""
        self.now += _TICK
        return self.now - 1

    def release(self, waves: Lanes) -> Lanes:
        """Everything that `waves` have done or are ordered after."""
        return np.minimum(self.known[waves].max(0), self.tick())

    def acquire(self, waves: Lanes, released: Lanes) -> None:
        self.known[waves] = np.maximum(self.known[waves], released)

    def settle(self) -> None:
        """Notes that all waves have met. That says nothing of copies that report to mbarriers."""
        if self._agents == self.readers and self._each == self._waves:
            self.settled = self.now - 1

    def unordered(self, stamps: Lanes, agents: Lanes) -> Lanes:
        """Which of the stamps, a row for each of `agents`, that agent is not ordered after."""
        return stamps > self.known.take((stamps & (AGENTS - 1)) + (agents * AGENTS)[:, None])

    def name(self, agent: int) -> str:
        if agent < self._waves:
            rank, wave = divmod(agent, self._each)
            return f"wave {wave}" + f" of rank {rank}" * (self._each < self._waves)
        if agent < self.readers:
            return f"the wgmma of warp group {agent - self._waves}"
        return "a TMA copy"

    def describe(self, stamp: int) -> str:
        site, agent = divmod(stamp % _TICK, AGENTS)
        return self.name(agent) + (f" at {self._sites[site]}" if self._sites[site] else "")
