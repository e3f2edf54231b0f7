"""PEFT's LoRA layers on `ops.lora_linear`.

A layer's class is exchanged for a subclass, so its parameters, keys and methods stay PEFT's. Its
adapters can change at any time, which is why every call checks them anew.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lorawave import ops
from lorawave.integrations.hooks import any_hooked, nncf_obstacle
from lorawave.integrations.loss_head import FusedHead, lazy_logits
from lorawave.integrations.report import SITE, Candidate
from lorawave.integrations.weights import linear_parameters, weight_obstacle


class FusedLinear(lora.Linear):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        site, names = self.__dict__.get(SITE), _adapters(self)
        if site is None or not names or self.disable_adapters:
            return super().forward(x, *args, **kwargs)
        if self.merged_adapters:
            _warn_of_ignored(self, names)
            return super().forward(x, *args, **kwargs)
        reason = _call_obstacle(args, kwargs) if args or kwargs else None
        operands = reason or nncf_obstacle() or _operands(self, names)
        if isinstance(operands, str):
            site.decline(operands)
            return super().forward(x, *args, **kwargs)
        weight, a, b, bias, scaling, p = operands
        if isinstance(base := self._modules["base_layer"], FusedHead):
            logits = lazy_logits(base, x, weight, bias, (self, a, b, scaling, p))
            if logits is not None:
                site.count()
                return logits
        result = site.attempt(
            (_trial, x.device, weight.dtype, a.dtype, a.shape[0], p > 0),
            lambda: ops.lora_linear(x, weight, a, b, bias, scaling=scaling, dropout_p=p),
            x,
        )
        return super().forward(x, *args, **kwargs) if result is None else result

    def lorawave_operands(self, at_rest: bool) -> tuple[Any, ...] | str:
        """`_operands`, for a whole layer. Without an adapter at work, `a` and `b` are None."""
        if SITE not in self.__dict__:
            return "a LoRA layer in it is not patched"
        names = _adapters(self)
        if self.merged_adapters and not at_rest:
            if self.disable_adapters:
                self.unmerge()  # As PEFT's forward does.
            else:
                _warn_of_ignored(self, names)
        idle = self.merged_adapters or self.disable_adapters
        return _operands(self, [] if idle else names, at_rest)


def candidates(model: nn.Module) -> Iterator[Candidate]:
    return filter(None, (candidate(name, module) for name, module in model.named_modules()))


def candidate(name: str, layer: Any) -> Candidate | None:
    if not isinstance(layer, nn.Module) or not isinstance(layer, BaseTunerLayer):
        return None
    if type(layer) is not lora.Linear and not isinstance(layer, FusedLinear):
        kind = f"{type(layer).__module__}.{type(layer).__name__}"
        return Candidate(name, layer, "LoRA", f"{kind} is not PEFT's plain LoRA linear")
    if "forward" in vars(layer):
        return Candidate(name, layer, "LoRA", "its forward was replaced, as device_map does")
    found = _operands(layer, _adapters(layer), at_rest=True)
    reason = found if isinstance(found, str) else None
    return Candidate(name, layer, "LoRA", reason, partial(_install, layer))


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
    active, present = layer.active_adapters, layer._modules["lora_A"]._modules
    if len(active) == 1 and active[0] in present:
        return active
    return [name for name in active if name in present]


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


def _operands(layer: Any, names: list[str], at_rest: bool = False) -> tuple[Any, ...] | str:
    """`weight, a, b, bias, scaling, dropout_p` for the operator, or the reason against it.

    At rest, between calls, weights may be sharded, and it leaves the adapters out.
    """
    held = layer._modules
    base = held["base_layer"]
    if type(base) not in (nn.Linear, Conv1D, FusedHead):
        return f"its base is a {type(base).__name__}, which may be quantised"
    weight, bias = linear_parameters(base)
    weights, modules, scalings, p = [weight], [base], [], 0.0
    for name in names:
        if name in layer.lora_variant:
            variant = type(layer.lora_variant[name]).__name__
            return "DoRA" if variant.startswith("Dora") else f"the LoRA variant {variant}"
        a, b = held["lora_A"]._modules[name], held["lora_B"]._modules[name]
        dropout, scaling = held["lora_dropout"]._modules[name], layer.scaling[name]
        if type(a) is not nn.Linear or type(b) is not nn.Linear:
            return "its adapter's matrices were wrapped or replaced"
        if type(dropout) is nn.Dropout:
            p = dropout.p if dropout.training and dropout.p else p
        elif type(dropout) is not nn.Identity:
            return f"its dropout is a {type(dropout).__name__}"
        if type(scaling) is not float and isinstance(scaling, Tensor) and scaling.dim():
            return "its scaling is not one number"
        up, own = linear_parameters(b)
        if own is not None and not at_rest:
            bias = own * scaling if bias is None else bias + own * scaling
        weights += linear_parameters(a)[0], up
        modules += a, b, dropout
        scalings.append(scaling)
    if reason := weight_obstacle(weights, at_rest):
        return reason
    if any_hooked(modules):
        return "a fused call would skip the hooks on its submodules"
    if len(names) > 1 and p:
        return "several active adapters, each with its own dropout mask"
    if at_rest or not names:
        down, up, scaling = None, None, 1.0
    elif len(names) > 1:  # Side by side, adapters are one of the summed rank.
        down, scaling = torch.cat(weights[1::2]), 1.0
        up = torch.cat([each * factor for each, factor in zip(weights[2::2], scalings)], dim=1)
    else:
        down = weights[1]
        if type(scaling) is not float and isinstance(scaling, Tensor):  # A hot swap refills it.
            up, scaling = up * scaling, 1.0
    return weight.T if type(base) is Conv1D else weight, down, up, bias, scaling, p


def _trial(
    device: torch.device, dtype: torch.dtype, thin: torch.dtype, rank: int, drops: bool
) -> None:
    x = torch.zeros(64, 64, dtype=dtype, device=device, requires_grad=True)
    down, up = (x.new_zeros(n, dtype=thin, requires_grad=True) for n in ((rank, 64), (64, rank)))
    ops.lora_linear(x, x.detach(), down, up, dropout_p=0.5 * drops, seed=0)
