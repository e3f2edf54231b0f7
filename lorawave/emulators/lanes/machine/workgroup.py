"""One workgroup's state, and the scheduler that takes turns between its teams."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from lorawave.dsl.errors import EmulationError, Location
from lorawave.emulators.lanes.machine.barriers import Barriers
from lorawave.emulators.lanes.machine.clocks import Clocks
from lorawave.emulators.lanes.machine.memory import GlobalMemory
from lorawave.emulators.lanes.machine.shared import SharedMemory
from lorawave.emulators.lanes.machine.team import Team, Wait
from lorawave.emulators.lanes.values import Fault


class Kernel(NamedTuple):
    """A translated function and what it needs."""

    body: Callable[[Team], Iterator[Wait]]
    sites: Sequence[Location | None]
    threads: int
    team_size: int
    wave_size: int
    shared_base: int
    shared_bytes: int


class Launch(NamedTuple):
    workgroups: int
    bindings: Sequence[int]
    constants: Sequence[int]
    memory: GlobalMemory


class Workgroup:
    def __init__(self, kernel: Kernel, launch: Launch, index: int) -> None:
        self.kernel, self.launch, self.index = kernel, launch, index
        self.memory = launch.memory
        self.clocks = Clocks(kernel.threads // kernel.wave_size, kernel.sites)
        self.shared = SharedMemory(kernel.shared_base, kernel.shared_bytes, self.clocks)
        self.barriers = Barriers(kernel.threads, self.clocks, self.shared)

    def run(self) -> None:
        """Runs each team until it must wait. The clocks find races whatever the order."""
        threads, size = self.kernel.threads, self.kernel.team_size
        teams = [Team(self, first, min(size, threads - first)) for first in range(0, threads, size)]
        running = {team: self.kernel.body(team) for team in teams}
        waits: dict[Team, Wait] = {}
        while running:
            team = next((t for t in running if t not in waits or waits[t].ready()), None)
            if team is None:
                raise self._deadlock(waits)
            waits.pop(team, None)
            try:
                waits[team] = next(running[team])
            except StopIteration:
                del running[team]
                if team.queues["bulk"].pending:
                    message = "the kernel ends without waiting for a TMA store"
                    raise self._error(message, team) from None
            except Fault as fault:
                raise self._error(str(fault), team) from None

    def _deadlock(self, waits: dict[Team, Wait]) -> EmulationError:
        lines = [
            f"threads {team.threads[0]} to {team.threads[-1]} wait at "
            f"{self.kernel.sites[team.site]} for {wait.describe()}"
            for team, wait in waits.items()
        ]
        return self._error("deadlock: " + "; ".join(lines), next(iter(waits)))

    def _error(self, message: str, team: Team) -> EmulationError:
        return EmulationError(f"{message} (workgroup {self.index})", self.kernel.sites[team.site])
