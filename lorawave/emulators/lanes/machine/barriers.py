"""Workgroup barriers, NVIDIA's named barriers, and mbarriers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from lorawave.emulators.lanes.machine.clocks import AGENTS, Clocks
from lorawave.emulators.lanes.machine.shared import SharedMemory
from lorawave.emulators.lanes.machine.threads import Threads, Wait
from lorawave.emulators.lanes.values import I64, Fault, Lanes

_NAMED_BARRIERS = 16
_MBARRIER_LIMIT = 1 << 20  # bounds both arrival counts and pending bytes
_MBARRIER_BYTES = b"mbarrier"  # stands for the opaque state, so that overwriting it shows

Owner = Callable[[Threads, int, Lanes], "Barriers"]  # Finds those at an address, for some waves.


@dataclass
class _Meeting:
    """One use of a barrier."""

    expected: int
    arrived: int = 0
    released: Lanes = field(default_factory=lambda: np.zeros(AGENTS, I64))


class MBarrier:
    """A phase ends when its arrivals have come and as many bytes as they announced."""

    def __init__(self, count: int, agent: int) -> None:
        self.agent = agent
        self.phase = 0
        self.count = self.missing = count
        self.missing_bytes = 0
        self.released = np.zeros(AGENTS, I64)  # as of the last phase that ended
        self._releasing = self.released

    def update(self, released: Lanes, arrivals: int = 0, nbytes: int = 0) -> None:
        """Takes arrivals, and bytes announced (positive) or delivered (negative)."""
        self._releasing = np.maximum(self._releasing, released)
        self.missing -= arrivals
        self.missing_bytes += nbytes
        if self.missing < 0:
            raise Fault(f"more arrivals in one phase than the mbarrier's count of {self.count}")
        if abs(self.missing_bytes) >= _MBARRIER_LIMIT:
            raise Fault(f"an mbarrier cannot have {self.missing_bytes} bytes pending")
        if self.missing == 0 and self.missing_bytes == 0:
            self.phase += 1
            self.missing, self.released = self.count, self._releasing


class Barriers:
    """The barriers of one workgroup."""

    def __init__(self, threads: int, clocks: Clocks, shared: SharedMemory) -> None:
        self._threads, self._clocks, self._shared = threads, clocks, shared
        self._meetings: dict[int, _Meeting] = {}
        self._mbarriers: dict[int, MBarrier] = {}

    def arrive(self, team: Threads, name: int, expected: int) -> _Meeting:
        team.require_whole_waves("barrier")
        if not 0 <= name < _NAMED_BARRIERS:
            raise Fault(f"there is no barrier {name}: ids run from 0 to {_NAMED_BARRIERS - 1}")
        meeting = self._meetings.setdefault(name, _Meeting(expected))
        if meeting.expected != expected:
            raise Fault(f"barrier {name} is given both {meeting.expected} and {expected} threads")
        meeting.arrived += team.active.count
        if meeting.arrived > expected:
            raise Fault(f"{meeting.arrived} threads reach barrier {name}, which expects {expected}")
        released = self._clocks.release(team.active.distinct_waves)
        meeting.released = np.maximum(meeting.released, released)
        if meeting.arrived == expected:
            del self._meetings[name]
        return meeting

    def sync(self, team: Threads, name: int = 0, expected: int | None = None) -> Iterator[Wait]:
        """Waits for `expected` threads, or for the whole workgroup."""
        if expected is None and not team.active.full:
            raise Fault("barrier under divergent control flow: only some threads reach it")
        meeting = self.arrive(team, name, self._threads if expected is None else expected)
        if meeting.arrived < meeting.expected:
            yield Wait(
                lambda: meeting.arrived == meeting.expected,
                lambda: f"barrier {name}, which {meeting.arrived} of {meeting.expected} reached",
            )
        elif expected is None:
            self._shared.settle()
        self._clocks.acquire(team.active.distinct_waves, meeting.released)

    def initialize(self, team: Threads, address: Lanes, count: Lanes) -> None:
        state = np.tile(np.frombuffer(_MBARRIER_BYTES, I64), (team.size, 1))
        team.store(True, address, state, 8)
        for at, arrivals in zip(team.gather(address).tolist(), team.gather(count).tolist()):
            if not 0 < arrivals < _MBARRIER_LIMIT:
                raise Fault(f"an mbarrier cannot have a count of {arrivals}")
            old = self._mbarriers.get(at)
            agent = old.agent if old else self._clocks.new_copy_agent()
            self._mbarriers[at] = MBarrier(arrivals, agent)

    def mbarrier(self, team: Threads, address: int, waves: Lanes) -> MBarrier:
        """The mbarrier at `address`, whose initialisation `waves` must be ordered after."""
        if address not in self._mbarriers:
            raise Fault(f"no mbarrier was initialised at shared address {address}")
        access = self._shared.access(np.full(len(waves), address), 8, 8, waves, team.site)
        if self._shared.peek(access)[0].tobytes() != _MBARRIER_BYTES:
            raise Fault(f"the mbarrier at shared address {address} was overwritten")
        return self._mbarriers[address]

    def signal(
        self, team: Threads, address: Lanes, arrivals: Lanes, nbytes: Lanes, owner: Owner | None
    ) -> None:
        """Each active thread announces `nbytes`, and then arrives `arrivals` times."""
        addresses, arrivals, nbytes = map(team.gather, (address, arrivals, nbytes))
        for at in set(addresses.tolist()):
            chosen = addresses == at
            waves = np.unique(team.active.waves[chosen])
            (owner(team, at, waves) if owner else self).mbarrier(team, at, waves).update(
                self._clocks.release(waves), int(arrivals[chosen].sum()), int(nbytes[chosen].sum())
            )

    def wait(self, team: Threads, address: Lanes, parity: Lanes) -> Iterator[Wait]:
        """Waits until the latest phase to end has the given parity."""
        at, waves = team.uniform(address, "the mbarrier waited on"), team.active.distinct_waves
        barrier, wanted = self.mbarrier(team, at, waves), team.uniform(parity, "the parity")
        if wanted not in (0, 1):
            raise Fault(f"a parity is 0 or 1, not {wanted}")
        if barrier.phase % 2 == wanted:
            yield Wait(
                lambda: barrier.phase % 2 != wanted,
                lambda: (
                    f"phase {barrier.phase} of the mbarrier at shared address {at}, which lacks "
                    f"{barrier.missing} arrivals and {barrier.missing_bytes} bytes"
                ),
            )
        self._clocks.acquire(waves, barrier.released)
