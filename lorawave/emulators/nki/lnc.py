"""The two cores of a logical NeuronCore, which share HBM and nothing else.

AWS asks that both take the same path through loops and branches. Nothing but a barrier on a tensor
orders their accesses to it, so it is a race if one reads what the other writes, or if they write
different values to one place. The outcome here does not depend on which core runs first.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from lorawave.emulators.nki.core import RUNNING, Core, Violation, current
from lorawave.emulators.nki.enums import Engine, MemoryRegion
from lorawave.emulators.nki.operands import located
from lorawave.emulators.nki.tensor import Allocation, Tensor

_READ, _WRITTEN = 0, 1


class Access(Protocol):
    tensor: Tensor

    def get(self, memory: np.ndarray, dtype: np.dtype) -> np.ndarray: ...

    def set(self, memory: np.ndarray, values: np.ndarray) -> None: ...


def run(cores: Sequence[Core]) -> None:
    """The cores take turns, from one loop, branch or barrier to the next."""
    for tensor in cores[0].shared:
        tensor.allocation.poison(tensor.dtype)
    programs = [core.run(_consumed(core.block.steps)) for core in cores]
    while True:
        events = []
        for core, program in zip(cores, programs):
            RUNNING.set(core)
            events.append(next(program, None))
        if events[0] != events[-1]:
            first, second = (_described(event) for event in events)
            RUNNING.set(cores[events[0] is None])
            raise Violation(f"the cores diverge: core 0 {first}, but core 1 {second}")
        if isinstance(events[0], Allocation):
            events[0].touched = None
        elif events[0] is None:
            break
    for core in cores:
        core.running = None


def _consumed(steps: list[Any]) -> Iterator[Any]:
    """A step that has run lets go of its tiles, which an unrolled program has many of."""
    steps.reverse()
    while steps:
        yield steps.pop()


def _described(event: Allocation | str | None) -> str:
    return "waits at a barrier" if isinstance(event, Allocation) else event or "has ended"


def core_barrier(
    data: Tensor, cores: Sequence[int], engine: Engine = Engine.gpsimd, name: str | None = None
) -> None:
    allocation = located("data", data, (MemoryRegion.shared_hbm,)).recorded().allocation
    if tuple(cores) != (0, 1):
        raise Violation(f"cores must be (0, 1), not {cores}")
    if current().count == 1:
        raise Violation("a barrier with the core of another logical NeuronCore is not simulated")
    current().record(lambda: iter([allocation]), "core_barrier")


def _marks(access: Access) -> tuple[np.ndarray, np.ndarray] | None:
    """This core's and the other's: the bytes that each has read, and those that it has written."""
    core, allocation = current(), access.tensor.allocation
    if core.count == 1 or allocation.region is not MemoryRegion.shared_hbm:
        return None
    if allocation.touched is None and allocation.written:
        allocation.touched = np.zeros((2, 2, allocation.memory.size), np.uint8)
    touched = allocation.touched
    return None if touched is None else (touched[core.number], touched[1 - core.number])


def _race(what: str) -> Violation:
    number = current().number
    return Violation(f"a race: core {number} {what.format(1 - number)}, with no barrier between")


def note_read(access: Access) -> None:
    if marks := _marks(access):
        (own, other), word = marks, np.dtype(f"i{access.tensor.dtype.itemsize}")
        if access.get(other[_WRITTEN], word).any():
            raise _race("reads what core {} writes")
        access.set(own[_READ], np.array(-1, word))


def note_write(access: Access, values: np.ndarray) -> None:
    if marks := _marks(access):
        (own, other), word = marks, np.dtype(f"i{access.tensor.dtype.itemsize}")
        if access.get(other[_READ], word).any():
            raise _race("writes what core {} reads")
        if (both := access.get(other[_WRITTEN], word) != 0).any():
            before = access.get(access.tensor.allocation.memory, word)
            if (both & (before != np.ascontiguousarray(values).view(word))).any():
                raise _race("writes another value where core {} writes")
        access.set(own[_WRITTEN], np.array(-1, word))
