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
    modules, probed = dict(model.named_modules()), dict[nn.Module, str | None]()
    for name, module in modules.items():
        if not counts(module):
            continue
        if not is_supported():
            reason = f"it needs transformers{SUPPORTED}, and this is {transformers.__version__}"
            yield Candidate(name, module, "attention", reason)
        else:
            parts = name.split(".") if name else []
            above = [modules[".".join(parts[:n])] for n in reversed(range(len(parts)))]
            yield _candidate(name, module, above, probed)
    if is_supported():
        from lorawave.integrations import (
            transformers_experts,
            transformers_layers,
            transformers_norms,
        )

        yield from transformers_experts.candidates(model)
        yield from transformers_layers.candidates(model)
        yield from transformers_norms.candidates(model)


def restore(module: nn.Module) -> None:
    if is_supported():
        from lorawave.integrations import (
            transformers_attention,
            transformers_bypass,
            transformers_layers,
            transformers_norms,
        )

        transformers_attention.restore(module)
        transformers_bypass.restore(module)
        transformers_layers.restore(module)
        transformers_norms.restore(module)


def is_supported() -> bool:
    return Version(transformers.__version__).base_version in SpecifierSet(SUPPORTED)


def _candidate(
    name: str, module: nn.Module, ancestors: list[nn.Module], probed: dict[nn.Module, str | None]
) -> Candidate:
    """`probed` keeps the reason against each stack."""
    from lorawave.integrations import stack_probe
    from lorawave.integrations import transformers_attention as attention
    from lorawave.integrations import transformers_bypass as bypass
    from lorawave.integrations import transformers_stacks as stacks
    from lorawave.integrations import transformers_t5 as t5

    stack, own = stacks.stack_among(ancestors), type(module).__name__
    family = None if _uses_interface(module) else bypass.family_of(module)
    kind = family.kind if family else "attention"
    kind = "attention with T5's table" if t5.family(module) else kind
    reason = None
    if not family and not _uses_interface(module):
        reason = f"{own} does not use transformers' AttentionInterface"
    elif not family and not isinstance(
        getattr(module, "config", None), transformers.PreTrainedConfig
    ):
        reason = f"{own} has no config"
    elif stack is None and (family or t5.family(module)):
        reason = "its layers pass their bias along, so patch the whole model"
    elif family:
        reason = bypass.obstacle(module)
    if not reason and (family or (stack is not None and stack_probe.folds_alibi(stack))):
        if stack not in probed:
            probed[stack] = stack_probe.obstacle(stack)
        reason = probed[stack]
    if reason:
        return Candidate(name, module, kind, reason)
    if family:
        return Candidate(name, module, kind, None, partial(bypass.install, module, ancestors))
    obstacle = attention.setting_obstacle(module, stack is not None)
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
