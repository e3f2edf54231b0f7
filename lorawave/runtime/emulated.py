"""Launchers for `lw.emulate`: the interpreter, and the lane emulator on a GPU target's MLIR."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import torch

from lorawave.codegen import targets
from lorawave.codegen.abi import NO_COUNTER, Entry
from lorawave.codegen.tiling import with_tiles
from lorawave.dsl.errors import EmulationError
from lorawave.dsl.graph import Program
from lorawave.dsl.interpreter import interpret
from lorawave.dsl.types import i64, wrap
from lorawave.emulators.lanes import LaneProgram, Region
from lorawave.runtime.artifact import Artifact
from lorawave.runtime.binding import Call, span
from lorawave.runtime.launch import Launch, Slots, grid

# For axes left to the target. It is unlike any target's, which exposes dependence on it.
_TILE = 48
_PROCESSORS = 2  # Few, so that a persistent workgroup gets several tiles.


class InterpreterLauncher:
    def __init__(self, program: Program) -> None:
        self.program = with_tiles(program, dict.fromkeys(program.division.tile_sizes, _TILE), None)

    def prepare(self, call: Call) -> Launch:
        program, sizes = self.program, call.sizes
        interface = [*call.tensors, *call.scalars]
        floats = [isinstance(value, float) for value in call.scalars.values()]

        def launch(
            tensors: Sequence[torch.Tensor], at: Sequence[int], scalars: Sequence[Any]
        ) -> None:
            numbers = [float(x) if f else wrap(int(x), i64) for x, f in zip(scalars, floats)]
            with torch.device("cpu"):
                interpret(program, dict(zip(interface, [*tensors, *numbers])), sizes)

        return launch


class LaneLauncher:
    def __init__(self, artifact: Artifact, entry: Entry) -> None:
        self.entry, self.interface = entry, artifact.interface
        self.target = targets.GPUS[artifact.target]
        self.program = LaneProgram(artifact.stages["mlir"], entry.symbol, self.target.arch)

    def prepare(self, call: Call) -> Launch:
        count = grid(self.entry, call, self.target.max_workgroups, _PROCESSORS)
        cluster = self.entry.cluster(call.sizes, count)
        pack = Slots(self.entry, call).pack
        # As on a stream other than the default one, which takes tiles in both ways.
        unused = NO_COUNTER * bool(self.entry.counter_bytes and not self.entry.uneven)

        def launch(
            tensors: Sequence[torch.Tensor], at: Sequence[int], scalars: Sequence[Any]
        ) -> None:
            scratch = torch.empty(self.entry.room(count) + 128, dtype=torch.uint8, device="cpu")
            scratch = scratch[-scratch.data_ptr() % 128 :]
            counter = scratch[: self.entry.counter_bytes].zero_()
            regions = [Region("scratch", scratch.data_ptr(), span(scratch), True)]
            regions += [
                Region(name, tensor.data_ptr(), span(tensor), name in self.interface.written)
                for name, tensor in zip(self.interface.memories, tensors)
            ]
            slots = pack(at, scalars)
            constants = struct.unpack(f"<{len(slots) // 4}I", slots)
            self.program.launch(count, [scratch.data_ptr() + unused], constants, regions, cluster)
            if counter.any():
                raise EmulationError("the kernel does not leave its counter of tiles at 0")

        return launch
