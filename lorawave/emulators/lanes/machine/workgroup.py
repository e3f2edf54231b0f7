"""What the threads of one workgroup share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lorawave.emulators.lanes.machine.barriers import Barriers
from lorawave.emulators.lanes.machine.clocks import Clocks
from lorawave.emulators.lanes.machine.memory import GlobalMemory
from lorawave.emulators.lanes.machine.shared import SharedMemory


class Launch(NamedTuple):
    workgroups: int
    bindings: Sequence[int]
    constants: Sequence[int]
    memory: GlobalMemory


class Workgroup(NamedTuple):
    launch: Launch
    number: int
    clocks: Clocks
    shared: SharedMemory
    barriers: Barriers

    @property
    def memory(self) -> GlobalMemory:
        return self.launch.memory
