"""PEFT's LoRA layers on `ops.lora_linear`.

A layer's class is exchanged for a subclass, so its parameters, keys and methods stay PEFT's. Its
adapters can change at any time, which is why every call checks them anew.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lorawave import ops
from lorawave.integrations.hooks import all_are_watched
from lorawave.integrations.report import SITE, Candidate
from lorawave.integrations.verdicts import Case
from lorawave.ops.arguments import FLOATS

_PLAIN = ("Parameter", "Tensor", "FakeTensor", "FunctionalTensor")
_PLAIN_AT_REST = (*_PLAIN, "DTensor")  # FSDP gathers a weight before its layer runs.


class FusedLinear(lora.Linear):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        site, names = self.__dict__.get(SITE), _adapters(self)
        if site is None or not names or self.disable_adapters:
            return super().forward(x, *args, **kwargs)
        if self.merged:
            _warn_of_ignored(self, names)
            return super().forward(x, *args, **kwargs)
        reason = _call_obstacle(args, kwargs) if args or kwargs else None
        if reason := reason or _obstacle(self, names, _PLAIN):
            site.decline(reason)
        elif (result := site.attempt(*_call(self, names, x))) is not None:
            return result
        return super().forward(x, *args, **kwargs)


def candidates(model: nn.Module) -> Iterator[Candidate]:
    layers: list[Any] = [x for x in model.named_modules() if isinstance(x[1], BaseTunerLayer)]
    for name, layer in layers:
        if type(layer) is not lora.Linear and not isinstance(layer, FusedLinear):
            kind = f"{type(layer).__module__}.{type(layer).__name__}"
            yield Candidate(name, layer, "LoRA", f"{kind} is not PEFT's plain LoRA linear")
        elif "forward" in vars(layer):
            yield Candidate(name, layer, "LoRA", "its forward was replaced, as device_map does")
        else:
            reason = _obstacle(layer, _adapters(layer), _PLAIN_AT_REST)
            yield Candidate(name, layer, "LoRA", reason, partial(_install, layer))


def _install(layer: nn.Module) -> None:
    if type(layer) is lora.Linear:
        layer.__class__ = FusedLinear


def restore(module: Any) -> None:
    """A class that FSDP derived from ours stays, and without its site runs PEFT's code."""
    if type(module) is FusedLinear:
        module.__class__ = lora.Linear  # type: ignore[assignment]


# These run on every call, and read `_modules` and `_parameters` because `nn.Module.__getattr__`
# costs a microsecond each time.


def _adapters(layer: Any) -> list[str]:
    present = layer._modules["lora_A"]._modules
    return [name for name in layer.active_adapters if name in present]


def _parts(layer: Any, name: str) -> tuple[Any, Any, Any]:
    held = layer._modules
    return (
        held["lora_A"]._modules[name],
        held["lora_B"]._modules[name],
        held["lora_dropout"]._modules[name],
    )


def _parameter(module: Any, name: str) -> Any:
    held = module._parameters
    return held[name] if name in held else getattr(module, name)


def _probability(dropout: Any) -> float:
    return dropout.p if dropout.training and type(dropout) is nn.Dropout else 0.0


def _is_hooked(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def _warn_of_ignored(layer: Any, names: list[str]) -> None:
    for name in names:
        if name not in layer.merged_adapters and not torch.compiler.is_compiling():
            warnings.warn(
                f"The adapter '{name}' is active but not merged, and PEFT ignores it while another "
                "is merged. Merge it too, or unmerge the others.",
                stacklevel=1,
            )


def _call_obstacle(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    if kwargs.get("adapter_names") is not None:
        return "a batch that mixes adapters (adapter_names)"
    if args or any(value is not None for value in kwargs.values()):
        return "the call has further arguments"
    return None


def _obstacle(layer: Any, names: list[str], plain: tuple[str, ...]) -> str | None:
    base = layer._modules["base_layer"]
    if type(base) is not nn.Linear and type(base) is not Conv1D:
        return f"its base is a {type(base).__name__}, which may be quantised"
    linears: list[Any] = [base]
    dropouts = []
    for name in names:
        if name in layer.lora_variant:
            variant = type(layer.lora_variant[name]).__name__
            return "DoRA" if variant.startswith("Dora") else f"the LoRA variant {variant}"
        a, b, dropout = _parts(layer, name)
        if type(a) is not nn.Linear or type(b) is not nn.Linear:
            return "its adapter's matrices were wrapped or replaced"
        if type(dropout) is not nn.Dropout and type(dropout) is not nn.Identity:
            return f"its dropout is a {type(dropout).__name__}"
        if isinstance(scaling := layer.scaling[name], Tensor) and scaling.dim():
            return "its scaling is not one number"
        linears += a, b
        dropouts.append(dropout)
    for module in linears:
        weight = _parameter(module, "weight")
        if type(weight).__name__ not in plain:
            return f"a weight is a {type(weight).__name__}, which may be quantised or sharded"
        if weight.dtype not in FLOATS:
            return f"a weight has dtype {weight.dtype}"
    if any(map(_is_hooked, linears + dropouts)) or all_are_watched():
        return "a fused call would skip the hooks on its submodules"
    if len(names) > 1 and any(_probability(dropout) for dropout in dropouts):
        return "several active adapters, each with its own dropout mask"
    return None


def _call(layer: Any, names: list[str], x: Tensor) -> tuple[Case, Callable[[], Tensor]]:
    base = layer._modules["base_layer"]
    weight, bias = _parameter(base, "weight"), _parameter(base, "bias")
    downs, ups, scalings = [], [], []
    for name in names:
        a, b, dropout = _parts(layer, name)
        downs.append(_parameter(a, "weight"))
        ups.append(_parameter(b, "weight"))
        scalings.append(layer.scaling[name])
        if (own := _parameter(b, "bias")) is not None:
            bias = own * scalings[-1] if bias is None else bias + own * scalings[-1]
    down, up, scaling = downs[0], ups[0], scalings[0]
    if len(names) > 1:  # Side by side, adapters are one of the summed rank.
        down, scaling = torch.cat(downs), 1.0
        up = torch.cat([each * factor for each, factor in zip(ups, scalings)], dim=1)
    elif isinstance(scaling, Tensor):  # A hot swap refills it, unseen by a compiled graph.
        up, scaling = up * scaling, 1.0
    weight, p = weight.T if type(base) is Conv1D else weight, _probability(dropout)
    case = _trial, x.device, weight.dtype, down.dtype, down.shape[0], p > 0
    return case, lambda: ops.lora_linear(x, weight, down, up, bias, scaling=scaling, dropout_p=p)


def _trial(
    device: torch.device, dtype: torch.dtype, thin: torch.dtype, rank: int, drops: bool
) -> None:
    x = torch.zeros(64, 64, dtype=dtype, device=device, requires_grad=True)
    down, up = (x.new_zeros(n, dtype=thin, requires_grad=True) for n in ((rank, 64), (64, rank)))
    ops.lora_linear(x, x.detach(), down, up, dropout_p=0.5 * drops, seed=0)
