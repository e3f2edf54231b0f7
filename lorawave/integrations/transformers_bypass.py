"""Gives our kernel to attention modules that bypass transformers' `AttentionInterface`.

Such a module's class is exchanged for a subclass, whose `forward` is in `bypass_families.py`. It
calls the same projections, so adapters and hooks on those work as before.
"""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

from torch import Tensor, nn

from lorawave import ops, reference
from lorawave.integrations import subclasses
from lorawave.integrations import transformers_attention as attention
from lorawave.integrations import transformers_stacks as stacks
from lorawave.integrations import transformers_t5 as t5
from lorawave.integrations.bypass_families import FAMILIES, MPNET_BUCKETS, Family, Given
from lorawave.integrations.hooks import any_hooked, foreign
from lorawave.integrations.placement import is_replaced
from lorawave.integrations.report import SITE, Site
from lorawave.integrations.subclasses import OWN_CLASS
from lorawave.integrations.transformers_masks import running
from lorawave.integrations.transformers_stacks import STACK
from lorawave.ops.arguments import FLOATS

_CHECKED = "_lorawave_checked"  # On our subclass: the `forward` that `patch` found.
_BIAS = "compute_position_bias"  # Of MPNet's encoder.


def family_of(module: Any) -> Family | None:
    for cls in type(module).__mro__:
        if cls.__name__ in FAMILIES and cls.__module__.startswith("transformers.models."):
            return FAMILIES[cls.__name__]
    return None


def obstacle(module: Any) -> str | None:
    own = getattr(module, OWN_CLASS, type(module))
    if is_replaced(module):
        return "its forward was replaced"
    classes = own.__mro__[: own.__mro__.index(nn.Module)]
    for name, member in [x for cls in classes for x in vars(cls).items()]:
        if inspect.isfunction(member) and name[:2] != "__" and (owner := foreign(member)):
            return f"the {name} of {own.__name__} is from {owner}"
    return None


def install(module: Any, ancestors: list[Any]) -> None:
    stacks.install(module, ancestors)
    own = subclasses.install(module, _forward_of)
    setattr(type(module), _CHECKED, (own.forward,))
    for encoder in ancestors:
        if hasattr(encoder, _BIAS) and _BIAS not in vars(encoder):
            vars(encoder)[_BIAS] = partial(_position_bias, encoder)


def restore(module: nn.Module) -> None:
    """The class is given back with those of layers."""
    if getattr(vars(module).get(_BIAS), "func", None) is _position_bias:
        del vars(module)[_BIAS]


def _position_bias(encoder: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    small = encoder.config.relative_attention_num_buckets < MPNET_BUCKETS
    if args or kwargs or small or getattr(running, "config", None) is not encoder.config:
        return getattr(type(encoder), _BIAS)(encoder, x, *args, **kwargs)
    return t5.entries(encoder.relative_attention_bias, MPNET_BUCKETS, x)


def _forward_of(own: Any) -> Any:
    family: Any = family_of(object.__new__(own))
    names = tuple(inspect.signature(own.forward).parameters)[1:]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if STACK not in self.__dict__:
            return own.forward(self, *args, **kwargs)
        given, site = dict(zip(names, args), **kwargs), getattr(self, SITE, None)
        if reason := _call_obstacle(self, own, family, given, site):
            if site is not None:
                site.decline(reason)
            if (stock := family.stock(given)) is given:
                return own.forward(self, *args, **kwargs)
            if stock is not None:
                return own.forward(self, **stock)
        return family.forward(self, partial(_attend, None if reason else site), given)

    return forward


def _call_obstacle(module: Any, own: Any, family: Family, given: Given, site: Any) -> str | None:
    x = given["hidden_states"]
    if site is not None and (reason := site.verdicts.on(x.device)):
        return reason
    if given.get("output_attentions"):
        return attention.WEIGHTS
    if x.dtype not in FLOATS:
        return f"its input has dtype {x.dtype}"
    if getattr(module, _CHECKED, (own.forward,))[0] is not own.forward:
        return f"the forward of {own.__name__} was replaced after the patch"
    if family.skipped:
        dropout = getattr(module, family.skipped)
        if type(dropout) is not nn.Dropout or any_hooked([dropout]):
            return "its dropout has a hook or was replaced, and may read the attention weights"
    return attention.weights_obstacle(module) or family.obstacle(module, given)


def _attend(site: Site | None, q: Tensor, k: Tensor, v: Tensor, bias: Any, **settings: Any) -> Any:
    """A cache may have taken the keys, so after a refusal the module cannot start again."""
    kind = None if bias is None else "dense" if isinstance(bias, Tensor) else "table"
    case = attention.case_of(q, v, kind, settings)
    found = site and site.attempt(case, lambda: ops.attention(q, k, v, bias, **settings))
    return reference.attention(q, k, v, bias, **settings) if found is None else found
