"""Whether kernels exist for a device and fit a call: found once, then remembered."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from lorawave.compiled import emulation
from lorawave.dsl.errors import ArgumentError, KernelError, TargetError
from lorawave.runtime import launch

Case = tuple[Any, ...]
"""A kind of call: `(trial, device, *facts)`, where `trial(device, *facts)` makes a small one."""


class Verdicts(dict[Any, str | None]):
    """The reason against each device and case met so far, or None. One serves a whole model."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Verdicts, ()  # A saved model may wake on another machine.

    def on(self, device: torch.device) -> str | None:
        """Why no kernel runs on `device`, or None."""
        if torch.compiler.is_compiling():
            return _without_target(device)
        if device not in self:
            self[device] = _without_target(device)
        return self[device]

    def attempt(self, case: Case, call: Callable[[], Tensor]) -> Tensor | str:
        """What `call` gives, or the reason why the module must run its own code."""
        try:
            if torch.compiler.is_compiling():
                return self.on(case[1]) or _foreseen(case) or call()
            key = case, emulation.target, torch.is_grad_enabled()
            return (self[key] or call()) if key in self else self._first(key, case[1], call)
        except (ArgumentError, TargetError) as error:  # About this call's own sizes or tensors.
            return reason_of(error)

    def _first(self, key: Any, device: torch.device, call: Callable[[], Tensor]) -> Tensor | str:
        if reason := self.on(device):
            self[key] = reason
            return reason
        rewind = _rewinder(device)
        try:
            result = call()
        except TargetError as error:
            rewind()  # Dropout may have drawn a seed, which a checkpoint's second run would not.
            self[key] = reason = reason_of(error)
            return reason
        self[key] = None
        return result


def _rewinder(device: torch.device) -> Callable[[], None]:
    """Gives what sets the device's random generator back to where it is now."""
    if device.type != "cuda":
        return functools.partial(torch.set_rng_state, torch.get_rng_state())
    if torch.cuda.is_current_stream_capturing():  # Its state cannot be read then.
        return lambda: None
    return functools.partial(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device)


def reason_of(error: KernelError) -> str:
    return error.message.rstrip(".")


@torch.compiler.assume_constant_result
def _without_target(device: torch.device) -> str | None:
    try:
        launch.target_of(device)
    except KernelError as error:
        return reason_of(error)
    return None


def _foreseen(case: Case) -> str | None:
    """A compiled graph cannot turn back, so a small call is tried for real while it is traced."""
    if torch.compiler.is_exporting() or not torch.compiler.is_dynamo_compiling():
        return None  # Nothing runs here, and the graph may be meant for another machine.
    return _tried(torch.is_grad_enabled(), *[n.__index__() if type(n) is int else n for n in case])


@torch.compiler.assume_constant_result
def _tried(learns: bool, *case: Any) -> str | None:
    with ThreadPoolExecutor(1) as fresh:  # Unseen by this thread's checkpoints and modes.
        return fresh.submit(_outcome, emulation.target, learns, *case).result()


@functools.cache
def _outcome(
    _: str | None, learns: bool, trial: Any, device: torch.device, *facts: Any
) -> str | None:
    try:
        with (
            torch.set_grad_enabled(learns),
            torch.cuda.device(device if device.type == "cuda" else -1),
        ):
            trial(device, *facts)
    except (ArgumentError, TargetError) as error:
        return reason_of(error)
    return None
