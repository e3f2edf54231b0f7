"""A workgroup runs as teams of threads in lockstep. A scheduler switches between them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from lorawave.dsl.errors import EmulationError, Location
from lorawave.emulators.lanes.machine.barriers import Barriers
from lorawave.emulators.lanes.machine.clocks import Clocks
from lorawave.emulators.lanes.machine.cluster import Cluster, Member
from lorawave.emulators.lanes.machine.shared import SharedMemory
from lorawave.emulators.lanes.machine.threads import Threads, Wait
from lorawave.emulators.lanes.machine.workgroup import Launch, Workgroup
from lorawave.emulators.lanes.values import Fault, Lanes


class Team(Threads):
    def __init__(self, workgroup: Workgroup, first: int, size: int, wave_size: int) -> None:
        super().__init__(first, size, wave_size, workgroup.shared, workgroup.memory)
        self.workgroup = workgroup

    def copy_async(self, to: Lanes, data: Lanes) -> None:
        """The bytes move at once, but stay marked as in flight until their thread has waited."""
        shared, access = self.workgroup.shared, self.access(to, data.shape[1], data.shape[1])
        stamps = self.workgroup.clocks.stamp(access.agents, self.site, in_flight=True)
        shared.store(access, data, stamps)
        self.queues["copy"].start(self.active.lanes, lambda done: shared.land(access.only(done)))


class Kernel(NamedTuple):
    """A translated function and what it needs."""

    body: Callable[[Team], Iterator[Wait]]
    sites: Sequence[Location | None]
    threads: int
    team_size: int
    wave_size: int
    shared_base: int
    shared_bytes: int


def run_cluster(kernel: Kernel, launch: Launch, start: int) -> None:
    """Runs each team until it must wait. The clocks find races whatever the order."""

    def error(message: str, team: Team) -> EmulationError:
        number = team.workgroup.number
        return EmulationError(f"{message} (workgroup {number})", kernel.sites[team.site])

    threads, size, teams = kernel.threads, kernel.team_size, list[Team]()
    clocks = Clocks(threads // kernel.wave_size, kernel.sites, launch.cluster_size)
    cluster = Cluster(threads * launch.cluster_size, clocks)
    for rank in range(launch.cluster_size):
        shared = SharedMemory(kernel.shared_base, kernel.shared_bytes, clocks, rank)
        barriers = Barriers(threads, clocks, shared)
        cluster.members.append(Member(shared, barriers, {}))
        workgroup = Workgroup(launch, start + rank, clocks, shared, barriers, cluster)
        teams += [
            Team(workgroup, first, min(size, threads - first), kernel.wave_size)
            for first in range(0, threads, size)
        ]
    running = {team: kernel.body(team) for team in teams}
    waits: dict[Team, Wait] = {}
    while running:
        team = next((t for t in running if t not in waits or waits[t].ready()), None)
        if team is None:
            lines = [
                f"threads {t.threads[0]} to {t.threads[-1]} wait at "
                f"{kernel.sites[t.site]} for {wait.describe()}"
                for t, wait in waits.items()
            ]
            raise error("deadlock: " + "; ".join(lines), next(iter(waits)))
        waits.pop(team, None)
        try:
            waits[team] = next(running[team])
        except StopIteration:
            del running[team]
            cluster.leave(team)
            if team.queues["bulk"].pending:
                raise error("the kernel ends without waiting for a TMA store", team) from None
        except Fault as fault:
            raise error(str(fault), team) from None
    for team in teams:
        if late := cluster.late_visit(team.workgroup.rank):
            raise error(f"the workgroup may end before {late} has reached it", team)
