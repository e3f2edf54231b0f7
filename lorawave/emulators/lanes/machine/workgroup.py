"""What the threads of one workgroup share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lorawave.emulators.lanes.machine.barriers import Barriers
from lorawave.emulators.lanes.machine.clocks import Clocks
from lorawave.emulators.lanes.machine.cluster import Cluster
from lorawave.emulators.lanes.machine.memory import GlobalMemory
from lorawave.emulators.lanes.machine.shared import SharedMemory


class Launch(NamedTuple):
    workgroups: int
    bindings: Sequence[int]
    constants: Sequence[int]
    memory: GlobalMemory
    cluster_size: int


class Workgroup(NamedTuple):
    launch: Launch
    number: int
    clocks: Clocks
    shared: SharedMemory
    barriers: Barriers
    cluster: Cluster

    @property
    def rank(self) -> int:
        return self.number % self.launch.cluster_size

    @property
    def memory(self) -> GlobalMemory:
        return self.launch.memory
