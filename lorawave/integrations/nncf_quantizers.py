"""NNCF's LoRA quantisers on `ops.asymmetric_quantize_lora` and `ops.symmetric_quantize_lora`.

NNCF writes a quantiser's class into its checkpoints, so the class stays and the instance gets
methods of its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from nncf.torch.function_hook.hook_storage import HookStorage
from nncf.torch.quantization import layers
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function_unary

from lorawave import ops
from lorawave.dsl.errors import ArgumentError
from lorawave.integrations.hooks import remove_hooks
from lorawave.integrations.report import APART, QUANTISER, SITE, Candidate
from lorawave.integrations.verdicts import reason_of
from lorawave.runtime.private import without_function_modes

_FUSED = (
    layers.AsymmetricLoraQuantizer,
    layers.AsymmetricLoraNLSQuantizer,
    layers.SymmetricLoraQuantizer,
    layers.SymmetricLoraNLSQuantizer,
)
_SETTINGS = "_lorawave_settings"


class _Settings(NamedTuple):
    """NNCF keeps these in buffers, and reading one waits for the GPU. `stamp` says when it was."""

    enabled: bool
    levels: tuple[int, int, int]
    stamp: list[tuple[Tensor, int]]


def candidates(model: nn.Module) -> Iterator[Candidate]:
    for name, module in model.named_modules():
        if type(module) in _FUSED:
            yield Candidate(name, module, QUANTISER, _obstacle(module), partial(_install, module))
        elif isinstance(module, layers.BaseQuantizer):
            reason = f"{type(module).__name__} is not one of NNCF's LoRA quantisers"
            yield Candidate(name, module, QUANTISER, reason)


def guarded(model: nn.Module, found: list[Candidate]) -> list[Candidate]:
    """NNCF hooks weights and torch calls by name. What would bypass a hook keeps its own code."""
    stores = [module for module in model.modules() if isinstance(module, HookStorage)]
    hooks = [name for store in stores for name, _ in store.named_hooks()]
    reasons = {}
    if hooks:
        reasons["LoRA"] = "NNCF may have quantised its base"
        reasons |= dict.fromkeys(APART, "NNCF may have quantised its weights")
    if any("/" in name for name in hooks):  # A weight's name has none.
        reasons["attention"] = "NNCF hooks this model's activations"
    for n, candidate in enumerate(found):
        if reason := reasons.get(candidate.kind.split()[0]):
            found[n] = candidate._replace(obstacle=reason, install=None)
    return found


def _install(quantizer: nn.Module) -> None:
    _bind(quantizer)
    quantizer.register_forward_pre_hook(_bind)  # `DataParallel` copies attributes to its replicas.


def _bind(quantizer: nn.Module, *_: Any) -> None:
    vars(quantizer)["quantize"] = partial(_quantize, quantizer)
    vars(quantizer)["is_enabled_quantization"] = partial(_is_enabled, quantizer)


def restore(module: nn.Module) -> None:
    if _bind in module._forward_pre_hooks.values():
        remove_hooks(module, (_bind,))
        for name in ("quantize", "is_enabled_quantization", _SETTINGS):
            vars(module).pop(name, None)


def _settings(quantizer: Any) -> _Settings:
    with without_function_modes():
        buffers = quantizer.enabled, quantizer._level_low, quantizer._level_high
        known = vars(quantizer).get(_SETTINGS)
        stamp = [(buffer, buffer._version) for buffer in buffers if not buffer.is_inference()]
        fresh = known is not None and len(stamp) == len(known.stamp) == len(buffers)
        if not fresh or any(a[0] is not b[0] or a[1] != b[1] for a, b in zip(stamp, known.stamp)):
            levels = quantizer.level_low, quantizer.level_high, quantizer.levels
            known = _Settings(type(quantizer).is_enabled_quantization(quantizer), levels, stamp)
            vars(quantizer)[_SETTINGS] = known
        return known


def _is_enabled(quantizer: nn.Module) -> bool:
    return _settings(quantizer).enabled


def _call(quantizer: Any, weight: Tensor, levels: tuple[int, int, int]) -> tuple[Any, ...]:
    """The operator, followed by its arguments."""
    if isinstance(quantizer, layers.LoraNLSMixin):
        adapter = quantizer.get_active_adapters()
    else:
        adapter = quantizer.lora_A, quantizer.lora_B
    start = weight, quantizer._lspec.weight_shape, *adapter
    if isinstance(quantizer, layers.SymmetricQuantizer):
        return ops.symmetric_quantize_lora, *start, quantizer.scale, *levels, quantizer.eps
    interval = quantizer.input_low, quantizer.input_range
    return ops.asymmetric_quantize_lora, *start, *interval, *levels, quantizer.eps


def _obstacle(quantizer: Any) -> str | None:
    """The operator's own checks, on tensors without storage."""
    if quantizer.enabled.is_meta:  # Its settings cannot be read, and `patch` names the device.
        return None
    weight = torch.empty(quantizer._lspec.orig_weight_shape, device="meta")
    levels = quantizer.level_low, quantizer.level_high, quantizer.levels
    operator, *arguments = _call(quantizer, weight, levels)
    try:
        operator(*(x.detach().to("meta") if isinstance(x, Tensor) else x for x in arguments))
    except ArgumentError as error:
        return reason_of(error)
    return None


def _quantize(quantizer: Any, x: Tensor, execute_traced_op_as_identity: bool = False) -> Tensor:
    if not execute_traced_op_as_identity:
        with without_function_modes():
            if any(parameter.device != x.device for parameter in quantizer._parameters.values()):
                quantizer.to(x.device)  # NNCF makes them on the CPU, and moves them on first use.
            rank = quantizer.lora_A.shape[0]
            case = _trial, x.device, x.dtype, quantizer.lora_A.dtype, rank
        operator, *arguments = _call(quantizer, x, _settings(quantizer).levels)
        if has_torch_function_unary(x):  # NNCF's tracing must see one call, as with its own.
            operator = partial(handle_torch_function, operator, (x,))
        result = vars(quantizer)[SITE].attempt(case, partial(operator, *arguments))
        if result is not None:
            return result
    return type(quantizer).quantize(quantizer, x, execute_traced_op_as_identity)


def _trial(device: torch.device, dtype: torch.dtype, thin: torch.dtype, rank: int) -> None:
    weight = torch.zeros(64, 64, dtype=dtype, device=device)
    a, b = (weight.new_zeros(n, dtype=thin, requires_grad=True) for n in ((rank, 64), (64, rank)))
    ops.symmetric_quantize_lora(weight, (64, 64), a, b, weight[:, :1] + 1, -8, 7, 16, 0.0)
