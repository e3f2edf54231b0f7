"""Compiles, checks and times candidates, and picks the winner."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from rich import progress
from rich.console import Console

from lorawave import jit
from lorawave.codegen import targets
from lorawave.compiled import CompiledKernel, emulation
from lorawave.dsl.constraints import is_count
from lorawave.dsl.errors import ArgumentError, KernelError, ResourceError, TargetError
from lorawave.runtime import tuning
from lorawave.runtime.binding import specialize, takes_tf32
from lorawave.runtime.launch import target_of
from lorawave.runtime.progress import hidden
from lorawave.tuner.sandbox import Sandbox
from lorawave.tuner.space import Choice, Neighbourhood, combinations
from lorawave.tuner.timing import GpuTimer, Timer

TRIALS = 48


@dataclass
class Trial:
    """`problem` says why it was not timed. `ratio` is its time over the untuned kernel's."""

    choice: Choice
    kernel: jit.Kernel
    problem: str | None = None
    ratio: float = 1.0


class Search:
    """One kernel and one call. The first of `trials` is the untuned kernel: the reference."""

    def __init__(self, kernel: jit.Kernel, values: Sequence[Any]) -> None:
        self.definition = kernel._definition
        self.program, _, self.call = kernel._bind(values)
        device = self.call.device
        self.target = (emulation.applies(device) and emulation.target) or target_of(device)
        if self.target not in (targets.GPUS if device.type == "cuda" else ["cpu"]):
            raise TargetError(f"Cannot time code for {self.target} here. Tune on a CPU or a GPU.")
        if not any(self.call.tensors[name].numel() for name in self.program.written):
            raise ArgumentError(
                f"'{self.program.name}' writes nothing for these arguments. Tune with larger ones."
            )
        self.entry = self._key(kernel)
        self.kernel = kernel._with([x for x in kernel._tunings if x.key != self.entry.key])
        self.sandbox = Sandbox(self.program, self.call.tensors)
        self.values = [
            self.sandbox.tensors.get(k, x) for k, x in zip(self.definition.kinds, values)
        ]
        reset = self.sandbox.reset
        self.timer = GpuTimer(reset, device) if device.type == "cuda" else Timer(reset)
        self.trials: dict[Choice, Trial] = {}
        self.untuned_seconds = 0.0
        self._expected: dict[str, torch.Tensor] = {}
        self._codes: dict[str, Choice] = {}
        self._display = _display()
        self._task = self._display.add_task("", total=0)

    def _key(self, kernel: jit.Kernel) -> tuning.Tuning:
        """Where the kernel's entries tell ranges of a size apart, the winner keeps to its range."""
        program, sizes = self.program, self.call.sizes
        fitting = [x for x in kernel._tunings if x.fits(program, self.target, sizes)]
        ranges = {axis: size for x in fitting for axis, size in x.sizes.items()}
        dtypes = {x: tuning.dtype_name(program, x) for x in tuning.typed_arguments(self.definition)}
        held = {axis: sizes[axis] for axis in program.held}
        return tuning.Tuning(program.name, self.target, dtypes, ranges | held)

    def run(
        self, space: Mapping[Any, Sequence[int]] | None, limit: int, file: Path | None
    ) -> Trial:
        if not is_count(limit):
            raise ArgumentError(f"trials is {limit!r}. Give a positive integer.")
        if file is not None:
            tuning.check_writable(file)
        with self._display, hidden():
            if space is None:
                best = self._climb(limit)
            else:
                asked = self.definition.division.tile_sizes
                best = self._round([Choice(), *combinations(asked, space)], Choice())
        if file is not None:
            tuning.store(file, self._record(self.trials[best]))
        return self.trials[best]

    def _climb(self, limit: int) -> Choice:
        """Moves to the best neighbour until none is better."""
        program = self.kernel._with_tunings(self.program, self.target, self.call.sizes)
        spec = specialize(
            self.call, program.held, self.target in targets.GPUS, takes_tf32(program, self.target)
        )
        neighbourhood = Neighbourhood(program, spec, self.target, self.call.sizes)
        best, centre = Choice(), neighbourhood.start()
        while True:
            near = dict.fromkeys([best, *neighbourhood.around(centre)])
            fresh = [x for x in near if x not in self.trials][: limit - len(self.trials)]
            if not fresh or (winner := self._round(fresh, best)) == best:
                return best
            best = centre = winner

    def _round(self, choices: Iterable[Choice], best: Choice) -> Choice:
        """A challenger must beat the best so far by the timer's margin, twice."""
        passed = [trial for trial in self._admit(choices) if trial.choice != best]
        self._show("timing")
        holder = self.trials[best]
        self._time(holder, passed)
        enough = holder.ratio * (1 - self.timer.margin)
        finalists = sorted((x for x in passed if x.ratio < enough), key=lambda x: x.ratio)[:3]
        if not finalists:
            return best
        self._time(holder, finalists)
        # Among near ties the order of proposal decides, which is the same in every run.
        tie = min(x.ratio for x in finalists) * (1 + self.timer.margin / 2)
        winners = (x for x in passed if x in finalists and x.ratio <= tie and x.ratio < enough)
        return next(winners, holder).choice

    def _time(self, holder: Trial, others: list[Trial]) -> None:
        """Times from different rounds are comparable only through the holder's."""
        runs = [functools.partial(x.kernel, *self.values) for x in (holder, *others)]
        reference, *seconds = self.timer.compare(runs)
        self.untuned_seconds = reference / holder.ratio
        for trial, each in zip(others, seconds):
            trial.ratio = each / self.untuned_seconds

    def _admit(self, choices: Iterable[Choice]) -> list[Trial]:
        """Those that compile, in parallel, to new code that gives the right result."""
        fresh = [Trial(x, self._candidate(x)) for x in dict.fromkeys(choices)]
        self.trials |= {trial.choice: trial for trial in fresh}
        self._show("compiling")
        for trial, compiled in zip(fresh, [self._start(x.kernel) for x in fresh]):
            trial.problem = self._problem(trial, compiled)
            self._display.advance(self._task)
        return [trial for trial in fresh if trial.problem is None]

    def _start(self, kernel: jit.Kernel) -> CompiledKernel:
        compiled = kernel._variant(*kernel._bind(self.values), self.target)
        compiled.preload(self.call)
        return compiled

    def _problem(self, trial: Trial, compiled: CompiledKernel) -> str | None:
        try:
            code = compiled.stages["mlir"]
            if self._codes.setdefault(code, trial.choice) != trial.choice:
                return f"the same code as {self._codes[code]}"
            self.sandbox.reset()
            trial.kernel(*self.values)
        except KernelError as error:
            if trial.choice == Choice():
                raise
            if isinstance(error, ResourceError):
                return "does not fit"
            return self._warn(trial, f"broken: {error.message}")
        if trial.choice == Choice():
            self._expected = self.sandbox.results()
        elif difference := self.sandbox.difference(self._expected):
            return self._warn(trial, f"wrong: {difference} from the untuned kernel's")
        return None

    def _warn(self, trial: Trial, problem: str) -> str:
        message = f"'{self.program.name}' with {trial.choice} is left out. It is {problem}"
        warnings.warn_explicit(message, RuntimeWarning, *self.definition.location)
        return problem

    def _candidate(self, choice: Choice) -> jit.Kernel:
        return self.kernel._with([*self.kernel._tunings, choice.tuning(self.entry)])

    def _record(self, winner: Trial) -> tuning.Tuning:
        """With what the kernel already had from `tuned`, so that the entry stands alone."""
        division = winner.kernel._with_tunings(self.program, self.target, self.call.sizes).division
        own, device = self.definition.division, self.call.device
        tiles = {a: n for a, n in division.tile_sizes.items() if n != own.tile_sizes[a]}
        machine = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        sizes = " ".join(f"{axis}={size}" for axis, size in self.call.sizes.items())
        untuned = self.untuned_seconds * 1e6
        return dataclasses.replace(
            self.entry,
            tiles={axis: n for axis, n in tiles.items() if isinstance(n, int)},
            stages=division.stages if division.stages != own.stages else None,
            waves=division.waves if division.waves != own.waves else None,
            note=f"{machine}, {sizes}: {untuned * winner.ratio:.1f} us, untuned {untuned:.1f} us",
        )

    def _show(self, activity: str) -> None:
        description = f"Tuning {self.program.name} for {self.target}: {activity}"
        self._display.update(self._task, description=description, total=len(self.trials))


def _display() -> progress.Progress:
    """On stderr. Outside a terminal or a notebook it is silent."""
    console = Console(stderr=True)
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        disable=not (console.is_terminal or console.is_jupyter),
    )
