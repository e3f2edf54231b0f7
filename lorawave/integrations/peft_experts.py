"""PEFT's adapters on the experts' parameters (`target_parameters`), without merging them.

PEFT wraps the experts once for each parameter. The outermost wrapper runs them all as one operator.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor

from lorawave.integrations import subclasses, transformers_experts
from lorawave.integrations.experts_parts import WEIGHTS, Parts
from lorawave.integrations.hooks import any_hooked, any_passed_over
from lorawave.integrations.placement import is_replaced
from lorawave.integrations.report import SITE, Candidate
from lorawave.integrations.weights import PARAMETRIZING, weight_obstacle
from lorawave.ops import Experts


def candidate(name: str, layer: Any) -> Candidate:
    *wrappers, experts = _chain(layer)
    reason: str | None
    if layer.parameter_name not in WEIGHTS:
        reason = f"it adapts the parameter '{layer.parameter_name}', which is no expert's weight"
    elif is_replaced(layer):
        reason = "its forward was replaced"
    elif not (reason := transformers_experts.obstacle(experts)):
        return Candidate(
            name, layer, "LoRA", _obstacle(wrappers, experts), partial(_install, layer)
        )
    return Candidate(name, layer, "LoRA", reason)


def _install(layer: Any) -> None:
    subclasses.install(layer, _forward_of)


def _forward_of(own: Any) -> Any:
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (site := self.__dict__.get(SITE)) is not None and _at_work(self):
            *wrappers, experts = _chain(self)
            found = read(wrappers, experts)
            given = (
                ()
                if isinstance(found, str)
                else transformers_experts.arguments(experts, (x, *args), kwargs)
            )
            if (y := transformers_experts.attempt(site, found, given)) is not None:
                for inner in (*wrappers[1:], experts):
                    inner.__dict__[SITE].count()
                return y
        return own.forward(self, x, *args, **kwargs)

    return forward


def _chain(layer: Any) -> list[Any]:
    """The wrappers from this one inwards, and then what they wrap."""
    found = [layer]
    while isinstance(found[-1], ParamWrapper):
        found.append(found[-1]._modules["base_layer"])
    return found


def _at_work(layer: Any) -> list[str]:
    if layer.disable_adapters or layer.merged_adapters:
        return []
    return [name for name in layer.active_adapters if name in layer._modules["lora_A"]._modules]


def _obstacle(wrappers: list[Any], experts: Any) -> str | None:
    for layer in wrappers:
        swapped = getattr(layer, "_did_swap_in_out_features", False)
        if layer.parameter_name not in WEIGHTS:
            return f"an adapter inside it is on the parameter '{layer.parameter_name}'"
        if swapped == experts.is_transposed or layer.num_experts == 1:
            return "PEFT lays out its matrices in another way"
    if any_hooked(wrappers[1:]) or any_passed_over([experts], (PARAMETRIZING,)):
        return "a fused call would skip the hooks on its submodules"
    return None


def read(wrappers: list[Any], experts: Any) -> Parts | str:
    if not all(SITE in module.__dict__ for module in (*wrappers, experts)):
        return "a module inside it is not patched"
    if isinstance(parts := _obstacle(wrappers, experts) or transformers_experts.read(experts), str):
        return parts
    adapters: dict[str, list[Any]] = {name: [] for name in WEIGHTS}
    for layer in wrappers:
        if layer.disable_adapters and layer.merged_adapters:
            layer.unmerge()  # As PEFT's forward does.
        for name in _at_work(layer):
            a, b = (layer._modules[key]._modules[name].weight for key in ("lora_A", "lora_B"))
            if reason := weight_obstacle([a, b], False):
                return reason
            a = a.unflatten(0, (layer.num_experts, -1))
            b = b.unflatten(1, (-1, layer.num_experts)).permute(2, 0, 1)
            adapters[layer.parameter_name].append((a, b, layer.scaling[name]))
    return (
        _adapted(parts[0], adapters[WEIGHTS[0]]),
        _adapted(parts[1], adapters[WEIGHTS[1]]),
        parts[2],
    )


def _adapted(layer: Experts, adapters: list[Any]) -> Experts:
    """Side by side, adapters are one of the summed rank."""
    if not adapters:
        return layer
    if len(adapters) == 1 and not isinstance(adapters[0][2], Tensor):
        a, b, scaling = adapters[0]
        return Experts(layer.weight, layer.bias, a, b, scaling, layer.packing)
    a = torch.cat([a for a, _, _ in adapters], 1)
    return layer._replace(a=a, b=torch.cat([b * s for _, b, s in adapters], 2))


def readers(modules: list[Any]) -> dict[Any, Callable[[], Parts | str]]:
    """For each set of experts under adapters at work, what its outermost wrapper would run."""
    chains = [_chain(x) for x in modules if isinstance(x, ParamWrapper) and _at_work(x)]
    return {x[-1]: partial(read, x[:-1], x[-1]) for x in sorted(chains, key=len)}
