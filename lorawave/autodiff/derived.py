"""The programs of a kernel's backward pass, and what its forward pass must save for them."""

from __future__ import annotations

import inspect
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from lorawave.autodiff import tensors as t
from lorawave.autodiff.emit import SIZE, Emitter, saving
from lorawave.autodiff.lift import Lifted, lift
from lorawave.autodiff.reverse import Reverse
from lorawave.autodiff.schedule import Schedule
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.definition import Definition
from lorawave.dsl.errors import ArgumentError
from lorawave.dsl.invariance import dependent_store
from lorawave.dsl.structure import Structure
from lorawave.dsl.types import MemoryType, f32, u8, union
from lorawave.dsl.verify import verify
from lorawave.passes.rewrite import Rewriter


def gradient(name: str) -> str:
    """Each name that is made up here has a space, which no author's has."""
    return f"d {name}"


class Backward(NamedTuple):
    """`fresh` are the memories that the programs write. Those in `sums` must start at zero."""

    programs: list[g.Program]
    fresh: dict[str, MemoryType]
    sums: set[str]


class Derivation:
    """For the gradients of the memories in `wanted`.

    `forward` also writes the f32 memories in `saved`. `needs` are the arguments and outputs that
    the backward pass reads.
    """

    def __init__(self, program: g.Program, wanted: Collection[str]) -> None:
        self._lifted = lifted = lift(program)
        self._wanted = {name: gradient(name) for name in program.memories if name in wanted}
        self._kept = {x: f"saved {n}" for n, x in enumerate(lifted.savable)} | _outputs(lifted)
        outputs = {x.memory for x in lifted.stores if t.is_float(x.value)}
        while True:
            schedule = self._schedule(outputs, deterministic=False)
            saved = {
                name: (lifted.savable[x], MemoryType(schedule.kind(x).axes, f32))
                for x, name in self._kept.items()
                if name in schedule.reads and name not in program.memories
            }
            self.forward = saving(program, saved) if saved else None
            if (unfit := self._depending_on_tiles({x for x, _ in saved.values()})) is None:
                break
            # If trials blame an output, they prove nothing about the rest.
            dropped = [unfit] if unfit in saved else saved
            self._kept = {x: name for x, name in self._kept.items() if name not in dropped}
        self._kept = {x: name for x, name in self._kept.items() if name in schedule.reads}
        self.needs = schedule.reads.intersection(program.memories)
        self.saved = {name: kind for name, (_, kind) in saved.items()}

    def _depending_on_tiles(self, saved: set[fx.Node]) -> str | None:
        """A saved value that is not its closed form. It has to be computed again instead."""
        doubted = (axis for axis, nodes in self._lifted.doubted.items() if saved & nodes)
        found = (self.forward and dependent_store(self.forward, axis) for axis in doubted)
        return next((x[0] for x in found if x), None)

    def _schedule(self, outputs: Collection[str], deterministic: bool) -> Schedule:
        given = {name: gradient(name) for name in outputs}
        stores = Reverse(self._lifted, given, self._wanted, deterministic).stores
        return Schedule(self._lifted, stores, self._kept, deterministic)

    def backward(self, outputs: Collection[str], deterministic: bool) -> Backward:
        """From the gradients of these outputs."""
        forward, schedule = self._lifted.program, self._schedule(outputs, deterministic)
        kinds = {name: x.meta["type"] for name, x in self._lifted.b.arguments.items()} | self.saved
        kinds |= {to: forward.memories[name] for name, to in self._wanted.items()}
        fresh = {}
        for job in schedule.jobs:
            name = job.store.memory
            kind = schedule.kind(job.node) if job.node else kinds[name]
            fresh[name] = MemoryType(kind.axes, f32) if name in schedule.sums else kind
        sized = union(
            forward.tile_axes, forward.division.rules, *(x.axes for x in forward.memories.values())
        )
        kinds |= fresh | {SIZE + axis: MemoryType((axis,), u8) for axis in sized}
        programs: list[g.Program] = []
        for n, launch in enumerate(schedule.launches):
            own = {job.store.memory for job in launch.jobs}
            what = "_".join(_spelled(x) for x in self._wanted.values() if x in own) or f"before_{n}"
            names = [x.name for x in programs]
            name = f"{forward.name}_{what}"
            programs.append(
                Emitter(schedule, launch, kinds).program(name + f"_{n}" * (name in names))
            )
            verify(programs[-1], "derive")
        return Backward(programs, fresh, schedule.sums)


def _outputs(lifted: Lifted) -> dict[fx.Node, str]:
    """Values that an output holds, where reading it saves keeping a sum of the same size."""
    found = {}
    for store in lifted.stores:
        alone = sum(x.memory == store.memory for x in lifted.stores) == 1
        rounded = store.value.target is ops.cast and ops.dtype(store.value).itemsize == 2
        value = g.args(store.value)[0] if rounded else store.value
        if alone and lifted.covers(store.memory) and ops.dtype(value) == f32:
            whole = ops.axes(value) == union(*map(ops.axes, store.indices))
            sums = (x for x in t.cone(value, ends=lifted.savable) if x in lifted.savable)
            exact = not rounded or len(value.users) + len(store.value.users) == 1
            if whole and exact and any(ops.axes(x) == ops.axes(value) for x in sums):
                found[value] = store.memory
    return found


def _spelled(name: str) -> str:
    return re.sub(r"\W", "_", re.sub("^d ", "d", name))


class Derived(Definition):
    """A kernel whose program is given. `sources` has each argument's name in that program."""

    def __init__(self, program: g.Program, like: Definition) -> None:
        program = Rewriter(program).copy()
        self.sources: list[str] = []
        self.kinds = {}
        for node in g.parameters(program.graph):
            self.sources.append(name := g.name(node))
            if " " in name:
                name = _spelled(name)
                while name in self.kinds or name in like.kinds:
                    name += "_"
            node.target = name
            kind = node.meta["type"]
            self.kinds[name] = kind if g.is_memory(node) else like.kinds[name]
        self._program, self.name, self.division = program, program.name, program.division
        self.function, self.exact, self.location = like.function, like.exact, like.location
        by_position = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.signature = inspect.Signature(
            [inspect.Parameter(_spelled(x), by_position) for x in self.kinds]
        )
        self._structure, self._left_out = Structure(self.kinds, {}), {}

    def trace(self, dtypes: Mapping[str, torch.dtype], constants: Mapping[str, Any]) -> g.Program:
        for name in constants:
            raise ArgumentError(f"The argument '{name}' of '{self.name}' cannot be None.")
        return self._program
