"""Reads transformers' experts into the arguments of `ops.routed_experts`, and checks that reading.

Their classes describe their own weights, for transformers' experts interface. Only a gate other
than `act_fn(gate) * up` needs an entry here. Either way a tiny copy must agree with the twin.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from lorawave import reference
from lorawave.integrations import layer_probe
from lorawave.integrations.families import ACTIVATIONS
from lorawave.integrations.hooks import any_hooked, foreign
from lorawave.integrations.subclasses import OWN_CLASS
from lorawave.integrations.weights import stored_experts
from lorawave.ops import Experts, Gate
from lorawave.runtime import private

WEIGHTS = "gate_up_proj", "down_proj"


class Gating(NamedTuple):
    """The strings name the attributes that hold a `Gate`'s numbers."""

    limit: str | None = None
    alpha: str | None = None
    shift: float = 0.0


GATES = {
    "GptOssExperts": Gating("limit", "alpha", 1.0),
    "OpenAIPrivacyFilterExperts": Gating("limit", "alpha", 1.0),
    "MiniMaxM3VLExperts": Gating("swiglu_limit", "swiglu_alpha", 1.0),
    "DeepseekV4Experts": Gating("limit"),
    **dict.fromkeys(
        ("HYV4Experts", "HYV4VLExperts", "Glm5NextTextExperts"), Gating("swiglu_limit")
    ),
}

_PLAIN_GATE = Gating()
_STOCK = None, "eager", "auto", "grouped_mm", "batched_mm"
_WIDTH, _INNER, _TOKENS = 8, 16, 12

Parts = tuple[Experts, Experts, Gate]


def parts(module: Any, at_rest: bool = False) -> Parts | str:
    """The module as it is now, without adapters, or the reason against it."""
    held, children = module.__dict__, module._modules
    if (name := module.config._experts_implementation) not in _STOCK:
        return f"the model has experts_implementation='{name}'"
    if not held.get("has_gate", True) or held.get("has_post_expert_norm"):
        return "its experts have no gate, or a norm after them"
    if held.get("_is_expert_parallel"):
        return "its experts are spread over ranks"
    if isinstance(gate_up := stored_experts(module, WEIGHTS[0], at_rest), str):
        return gate_up
    if isinstance(down := stored_experts(module, WEIGHTS[1], at_rest), str):
        return down
    activation: Any = "silu"
    if (function := children.get("act_fn")) is not None:
        if (activation := ACTIVATIONS.get(type(function).__name__)) is None:
            return f"its activation is a {type(function).__name__}"
        if type(function) is nn.GELU and function.approximate == "tanh":
            activation = "gelu_tanh"
        if any_hooked([function]):
            return "a fused call would skip the hooks on its activation"
    how = GATES.get(_own_class(module).__name__, _PLAIN_GATE)
    limit, alpha = how.limit and held[how.limit], held[how.alpha] if how.alpha else 1.0
    gate = Gate(activation, not held.get("is_concatenated", True), limit, alpha, how.shift)  # type: ignore[arg-type]
    return gate_up, down, gate


def _own_class(module: Any) -> Any:
    """Without the subclasses that a patch and a parametrization make."""
    own: Any = getattr(module, OWN_CLASS, type(module))
    return own.__base__ if own.__name__ == f"Parametrized{own.__base__.__name__}" else own


def code_of(module: Any) -> tuple[Any, ...]:
    """What a monkeypatch would change."""
    own, function = _own_class(module), module._modules.get("act_fn")
    gating = module.__dict__.get("_apply_gate", own._apply_gate)
    return own.forward, gating, *([] if function is None else [type(function).forward])


def code_obstacle(module: Any) -> str | None:
    own = _own_class(module)
    for function in code_of(module):
        if owner := foreign(function):
            return f"{own.__name__} runs code from {owner}"
    key = code_of(module), module.config._experts_implementation, layer_probe.settings(module)
    if key not in layer_probe.outcomes:
        outcome = partial(layer_probe.outcome, own, partial(_agrees, module, own))
        layer_probe.outcomes[key] = private.unobserved(outcome)
    return layer_probe.outcomes[key]


def _agrees(module: Any, own: Any) -> bool:
    """The tokens have all magnitudes, so that any clamp shows."""
    copy, random, count = (
        layer_probe.hollow(module, own),
        layer_probe.generator(),
        module.num_experts,
    )
    copy._modules.pop("parametrizations", None)
    for name, shape in zip(WEIGHTS, ((2 * _INNER, _WIDTH), (_WIDTH, _INNER))):
        stored = shape[::-1] if module.is_transposed else shape
        copy._parameters[name] = nn.Parameter(random(count, *stored) / 3)
        if module.has_bias:
            copy._parameters[f"{name}_bias"] = nn.Parameter(random(count, shape[0]))
    x = random(_TOKENS, _WIDTH) * torch.logspace(0, 5, _TOKENS)[:, None]
    weights, ids = random(_TOKENS, count).topk(min(count, 2))
    gate_up, down, gate = cast(Parts, parts(copy))
    found = reference.routed_experts(x, ids, weights, gate_up, down, gate=gate)
    expected = own.forward(copy, x, ids, weights)
    sizes = expected.norm(dim=1, keepdim=True)
    return found.shape == expected.shape and layer_probe.close(found / sizes, expected / sizes)
