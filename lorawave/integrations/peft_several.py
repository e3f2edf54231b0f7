"""Several of a PEFT layer's adapters as one: active together, or one for each row of a batch.

They lie side by side along the rank, with their scalings in B.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lorawave.integrations.hooks import gives_adapter_names
from lorawave.ops.layer import Several


def hooked_rows(layer: Any) -> Sequence[str] | None:
    """The `adapter_names` that PEFT's hooks would add to a call of this layer."""
    return None if (hook := _last_hook(layer)) is None else hook.keywords["adapter_names"]


def _last_hook(layer: Any) -> Any:
    found = None
    for hook in layer._forward_pre_hooks.values():
        found = hook if gives_adapter_names(hook) else found
    return found


def named_in(layer: Any, rows: Sequence[str]) -> list[str]:
    """The layer's adapters that some row asks for."""
    wanted = set(rows) - {"__base__"}
    return [name for name in layer._modules["lora_A"]._modules if name in wanted]


def together(
    weights: list[Tensor], scalings: list[Any], ps: list[float]
) -> tuple[Tensor, Tensor, Several | None]:
    """`weights` has each adapter's A and B in turn."""
    ranks = tuple([a.shape[0] for a in weights[::2]])
    return *_joined(weights, scalings), Several(ranks, tuple(ps)) if max(ps) > 0 else None


def by_row(
    layer: Any, names: list[str], rows: Sequence[str], weights: list[Tensor], scalings: list[Any]
) -> tuple[Tensor, Tensor, Several]:
    """PEFT's hook lasts for one call of the model or of `generate`, and so does what it holds."""
    ranks, device = tuple([a.shape[0] for a in weights[::2]]), weights[0].device
    spans = tuple(names), ranks, tuple(rows), device
    if torch.compiler.is_compiling() or _is_captured(device):
        return *_joined(weights, scalings), Several(spans=_spans(*spans))
    several = Several(spans=_kept_spans(*spans))
    if torch.is_grad_enabled() or (hook := _last_hook(layer)) is None:
        return *_joined(weights, scalings), several
    held, key = vars(hook), [*map(id, weights), *scalings]
    if held.get("lorawave_key") != key:  # The weights are kept too, so that their ids stay theirs.
        held.update(lorawave_key=key, lorawave_joined=(weights, _joined(weights, scalings)))
    _, (a, b) = held["lorawave_joined"]
    return a, b, several


def _joined(weights: list[Tensor], scalings: list[Any]) -> tuple[Tensor, Tensor]:
    scaled = [b * factor for b, factor in zip(weights[1::2], scalings)]
    return torch.cat(weights[::2]), torch.cat(scaled, dim=1)


def _is_captured(device: torch.device) -> bool:
    """A CUDA graph would outlive the tensors that are kept here."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _spans(
    names: tuple[str, ...], ranks: tuple[int, ...], rows: tuple[str, ...], device: torch.device
) -> Tensor:
    ends = [0, *itertools.accumulate(ranks)]
    spans = {name: ends[n : n + 2] for n, name in enumerate(names)}
    found = [spans.get(name, [ends[-1], 0]) for name in rows]
    return torch.tensor(found, dtype=torch.int32, device=device)


_kept_spans = functools.lru_cache(64)(torch.inference_mode(False)(_spans))
