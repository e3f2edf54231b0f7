"""Whether kernels exist for a device and fit a call: found once, then remembered."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from lorawave.codegen.targets import GPUS
from lorawave.compiled import emulation
from lorawave.dsl.errors import ArgumentError, KernelError, TargetError
from lorawave.runtime import launch, private

Case = tuple[Any, ...]
"""A kind of call: `(trial, device, *facts)`, where `trial(device, *facts)` makes a small one."""


class Verdicts(dict[Any, str | None]):
    """The reason against each device and case met so far, or None. One serves a whole model."""

    look_ahead: Callable[[Any], None] | None = None

    def __init__(self) -> None:
        self.modules: list[weakref.ref[Any]] = []  # For `look_ahead`.

    def __reduce__(self) -> tuple[Any, ...]:
        return Verdicts, ()  # A saved model may wake on another machine.

    def on(self, device: torch.device, light: bool = False) -> str | None:
        """Why a module keeps its code on `device`, or None. A `light` one has no large product."""
        if torch.compiler.is_compiling():
            return _against(device, light)
        if (device, light) not in self:
            self[device, light] = _against(device, light)
        return self[device, light]

    def first(self, key: Any, device: torch.device, call: Callable[[], Any], x: Any) -> Any:
        """What the first call of a case gives, or the reason against the case."""
        if x is not None and self.look_ahead is not None:
            self.look_ahead(x)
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
def _against(device: torch.device, light: bool) -> str | None:
    try:
        gpu = GPUS.get(launch.target_of(device))
    except KernelError as error:
        return reason_of(error)
    if gpu and gpu.slow_products and not light:
        return f"on {gpu.name} the model's own products use faster instructions than lorawave's"
    return None


def under_torch_compile() -> bool:
    return torch.compiler.is_dynamo_compiling() and not _exporting()


@torch.compiler.assume_constant_result
def _exporting() -> bool:
    """Asked outside the trace, where torch 2.11 always says yes."""
    return torch.compiler.is_exporting()


def while_tracing(case: Case) -> str | None:
    """A compiled graph cannot turn back, so a small call is tried for real while it is traced."""
    if not under_torch_compile():
        return None  # Nothing runs here, and the graph may be meant for another machine.
    return _tried(torch.is_grad_enabled(), *[n.__index__() if type(n) is int else n for n in case])


@torch.compiler.assume_constant_result
def _tried(learns: bool, *case: Any) -> str | None:
    return private.unobserved(functools.partial(_outcome, emulation.target, learns, *case))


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
