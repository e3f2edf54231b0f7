"""transformers' experts on `ops.routed_experts`. The router before them keeps its own code."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lorawave import ops
from lorawave.integrations import experts_parts, layer_probe, subclasses
from lorawave.integrations.experts_parts import Parts
from lorawave.integrations.hooks import nncf_obstacle
from lorawave.integrations.placement import is_replaced
from lorawave.integrations.report import EXPERTS, SITE, Candidate, Site


def candidates(model: nn.Module) -> Iterator[Candidate]:
    for name, module in model.named_modules():
        if _uses_interface(module) or type(module).__name__.endswith("Experts"):
            reason = obstacle(module)
            yield Candidate(
                name, module, EXPERTS, reason, None if reason else partial(_install, module)
            )


def obstacle(module: Any) -> str | None:
    """Between calls."""
    if not _uses_interface(module):
        return f"{type(module).__name__} does not use transformers' experts interface"
    if is_replaced(module):
        return "its forward was replaced"
    found = experts_parts.parts(module, at_rest=True)
    return found if isinstance(found, str) else experts_parts.code_obstacle(module)


def _uses_interface(module: nn.Module) -> bool:
    return hasattr(type(module), "_apply_gate") and "is_transposed" in vars(module)


def _install(module: nn.Module) -> None:
    subclasses.install(module, _forward_of)


def _forward_of(own: Any) -> Any:
    names = tuple(inspect.signature(own.forward).parameters)[1:4]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (site := self.__dict__.get(SITE)) is not None:
            y = attempt(site, read(self), arguments(self, args, kwargs))
            if y is not None:
                return y
        return own.forward(self, *args, **kwargs)

    forward.__dict__["names"] = names
    return forward


def arguments(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Tokens, ids and weights, if the call has just those. Each class names them otherwise."""
    if not kwargs:
        return args
    names = type(module).forward.names[len(args) :]
    return (*args, *[kwargs[name] for name in names]) if set(kwargs) == set(names) else ()


def read(module: Any) -> Parts | str:
    """For a call of a patched module."""
    code = experts_parts.code_of(module)
    if torch.compiler.is_compiling():
        reason = _foreign(*code)
    elif (
        reason := (site := module.__dict__[SITE]).verdicts.get(key := (site.name, code), "")
    ) == "":
        reason = site.verdicts[key] = experts_parts.code_obstacle(module)
    return reason or nncf_obstacle() or experts_parts.parts(module)


@torch.compiler.assume_constant_result
def _foreign(*code: Any) -> str | None:
    """No copy can run while a graph is traced, but `patch` has checked transformers' code."""
    owner = next(filter(None, map(layer_probe.foreign, code)), None)
    return owner and f"it runs code from {owner}"


def attempt(site: Site, parts: Parts | str, given: tuple[Any, ...]) -> Tensor | None:
    """The result, or None if the module of `site` must run its own code."""
    if isinstance(parts, str) or len(given) != 3 or not isinstance(given[0], Tensor):
        site.decline(parts if isinstance(parts, str) else "the call has other arguments")
        return None
    (x, ids, weights), (gate_up, down, gate) = given, parts
    return site.attempt(
        (_trial, x.device, gate_up.dtype),
        lambda: ops.routed_experts(x, ids, weights, gate_up, down, gate=gate),
    )


def _trial(device: torch.device, dtype: torch.dtype) -> None:
    x = torch.zeros(64, 64, dtype=dtype, device=device, requires_grad=True)
    layers = (ops.Experts(x.new_zeros(2, n, 64)) for n in (128, 64))
    ops.routed_experts(x, x.new_zeros(64, 1, dtype=torch.int64), x[:, :1], *layers)
