"""Finds a transformers model's attention modules, and points their configs at our attention."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)

from lorawave.integrations import transformers_masks as masks
from lorawave.integrations import transformers_t5 as t5
from lorawave.integrations.report import Candidate
from lorawave.integrations.transformers_attention import OWN, attention, eager_function
from lorawave.integrations.transformers_t5 import IMPLEMENTATION

AttentionInterface.register(IMPLEMENTATION, attention)
AttentionMaskInterface.register(IMPLEMENTATION, masks.build)  # Without it, padding is dropped.


def candidates(model: nn.Module) -> Iterator[Candidate]:
    whole = any(isinstance(module, PreTrainedModel) for module in model.modules())
    counts = _is_attention if whole else _uses_interface
    found = {name: module for name, module in model.named_modules() if counts(module)}
    # A config serves all its modules and their masks, so it changes for all of them or for none.
    reasons: dict[int, str | None] = {}
    for module in filter(_uses_interface, found.values()):
        key = id(getattr(module, "config", None))
        reasons[key] = reasons.get(key) or _obstacle(module, whole)
    switch = _Switch(model)
    for name, module in found.items():
        kind = "attention with T5's table" if t5.is_member(module) else "attention"
        if not _uses_interface(module):
            reason = f"{type(module).__name__} does not use transformers' AttentionInterface"
            yield Candidate(name, module, "attention", reason)
        elif obstacle := reasons[id(getattr(module, "config", None))]:
            yield Candidate(name, module, kind, obstacle)
        else:
            yield Candidate(name, module, kind, None, switch.installer(module))


def restore(module: Any) -> None:
    if (own := vars(module).pop(OWN, None)) is not None:
        t5.restore(module)
        if module.config._attn_implementation == IMPLEMENTATION:
            module.config._attn_implementation_internal = own


def _uses_interface(module: nn.Module) -> bool:
    forwards = (vars(cls).get("forward") for cls in type(module).__mro__)
    codes = (getattr(inspect.unwrap(f), "__code__", None) for f in forwards if f is not None)
    return any(code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names for code in codes)


def _is_attention(module: nn.Module) -> bool:
    """Whether it computes attention itself, and does not just wrap a module that does."""
    if _uses_interface(module):
        return True
    inner = (child for child in module.modules() if child is not module)
    return type(module).__name__.endswith("Attention") and not any(map(_is_attention, inner))


def _own(module: Any) -> str:
    current = module.config._attn_implementation or "eager"
    return vars(module).get(OWN, "sdpa") if current == IMPLEMENTATION else current


def _obstacle(module: Any, whole: bool) -> str | None:
    if not whole:
        return "attention shares masks with the rest of its model, so patch the whole model"
    config = getattr(module, "config", None)
    if not isinstance(config, PreTrainedConfig):
        return f"{type(module).__name__} has no config"
    if _own(module) not in ("sdpa", "eager"):
        return f"the model was loaded with attn_implementation='{_own(module)}'"
    if _own(module) == "eager" and eager_function(module) is None:
        return f"{type(module).__name__} has an eager attention of its own"
    if config.output_attentions:
        return "output_attentions needs the attention weights"
    if config.model_type not in masks.OPAQUE_MASKS and _own(module) == "eager":
        return f"{config.model_type} is fused only in place of SDPA, and this model is eager"
    return None


class _Switch:
    """Models built from one config share it, so this model first gets a copy of its own."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._copied = model, False

    def installer(self, module: Any) -> Callable[[], None]:
        own = _own(module)

        def install() -> None:
            self._copy_configs()
            vars(module)[OWN] = own
            module.config._attn_implementation_internal = IMPLEMENTATION
            if t5.is_member(module):
                t5.install(module)

        return install

    def _copy_configs(self) -> None:
        if self._copied:
            return
        self._copied = True
        copies: dict[int, Any] = {}
        for module in self._model.modules():
            for name, value in vars(module).items():
                if isinstance(value, PreTrainedConfig):
                    vars(module)[name] = copy.deepcopy(value, copies)
