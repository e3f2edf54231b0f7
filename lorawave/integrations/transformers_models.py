"""Finds a transformers model's attention and layers. This file imports under any version of it."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from functools import partial

import transformers
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from torch import nn

from lorawave.integrations.report import Candidate

SUPPORTED = ">=5.15,<6"  # As in pyproject.toml.


def candidates(model: nn.Module) -> Iterator[Candidate]:
    whole = any(isinstance(module, transformers.PreTrainedModel) for module in model.modules())
    counts = _is_attention if whole else _uses_interface
    modules = dict(model.named_modules())
    for name, module in modules.items():
        if not counts(module):
            continue
        if not _is_supported():
            reason = f"it needs transformers{SUPPORTED}, and this is {transformers.__version__}"
        elif not _uses_interface(module):
            reason = f"{type(module).__name__} does not use transformers' AttentionInterface"
        elif not isinstance(getattr(module, "config", None), transformers.PreTrainedConfig):
            reason = f"{type(module).__name__} has no config"
        else:
            parts = name.split(".") if name else []
            above = [modules[".".join(parts[:n])] for n in reversed(range(len(parts)))]
            yield _candidate(name, module, above)
            continue
        yield Candidate(name, module, "attention", reason)
    if _is_supported():
        from lorawave.integrations import transformers_layers, transformers_norms

        yield from transformers_layers.candidates(model)
        yield from transformers_norms.candidates(model)


def restore(module: nn.Module) -> None:
    if _is_supported():
        from lorawave.integrations import (
            transformers_attention,
            transformers_layers,
            transformers_norms,
        )

        transformers_attention.restore(module)
        transformers_layers.restore(module)
        transformers_norms.restore(module)


def _is_supported() -> bool:
    return Version(transformers.__version__).base_version in SpecifierSet(SUPPORTED)


def _candidate(name: str, module: nn.Module, ancestors: list[nn.Module]) -> Candidate:
    from lorawave.integrations import transformers_attention as attention
    from lorawave.integrations import transformers_stacks as stacks
    from lorawave.integrations import transformers_t5 as t5

    in_stack = stacks.stack_among(ancestors) is not None
    kind = "attention with T5's table" if t5.family(module) else "attention"
    if t5.family(module) and not in_stack:
        reason = "T5's layers pass their bias along, so patch the whole model"
        return Candidate(name, module, kind, reason)
    obstacle = attention.setting_obstacle(module, in_stack)
    return Candidate(name, module, kind, obstacle, partial(attention.install, module, ancestors))


def _uses_interface(module: nn.Module) -> bool:
    forwards = (vars(cls).get("forward") for cls in type(module).__mro__)
    codes = (getattr(inspect.unwrap(f), "__code__", None) for f in forwards if f is not None)
    wanted = {"ALL_ATTENTION_FUNCTIONS", "get_interface"}
    return any(code is not None and wanted.issubset(code.co_names) for code in codes)


def _is_attention(module: nn.Module) -> bool:
    """Whether it computes attention itself, and does not just wrap a module that does."""
    if _uses_interface(module):
        return True
    inner = (child for child in module.modules() if child is not module)
    return type(module).__name__.endswith("Attention") and not any(map(_is_attention, inner))
