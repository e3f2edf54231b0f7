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
from lorawave.integrations import peft_several as several
from lorawave.integrations import placement
from lorawave.integrations.hooks import any_hooked, nncf_obstacle
from lorawave.integrations.loss_head import FusedHead, lazy_logits
from lorawave.integrations.report import SITE, Candidate, Site
from lorawave.integrations.subclasses import OWN_CLASS
from lorawave.integrations.transformers_models import is_supported
from lorawave.integrations.weights import (
    arriving,
    kind_of,
    linear_parameters,
    packed_linear,
    plain_linear,
    weight_obstacle,
)
from lorawave.ops.dropout import seed_tensor
from lorawave.ops.layer import Dropout, Linear
from lorawave.ops.lora import apply

_FOUR_BIT = "peft.tuners.lora.bnb.Linear4bit"
_ON_PARAMETER = getattr(lora.layer, "ParamWrapper", None)
_NO_DROPOUT = Dropout()


class Fused:
    """Comes before one of PEFT's classes, among the bases of its fused twin."""

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        site, rows, result = self.__dict__.get(SITE), kwargs.get("adapter_names"), None
        names = _adapters(self, rows)
        if site is None or not names or self.disable_adapters:
            pass
        elif self.merged_adapters:
            _warn_of_ignored(self, [] if rows else names)
        elif reason := _call_obstacle(args, kwargs) or nncf_obstacle():
            site.decline(reason)
        else:
            result = _fused(self, site, names, rows, x)
        return super().forward(x, *args, **kwargs) if result is None else result  # type: ignore[misc]

    def lorawave_operands(self: Any, at_rest: bool, dtype: torch.dtype | None) -> Linear | str:
        """`_operands`, for a whole layer. Without an adapter at work, `a` and `b` are None."""
        if SITE not in self.__dict__:
            return "a LoRA layer in it is not patched"
        rows = several.hooked_rows(self) if self.__dict__["_forward_pre_hooks"] else None
        names = _adapters(self, rows)
        if self.merged_adapters and not at_rest:
            if rows is not None:
                return "PEFT refuses adapter_names while an adapter is merged"
            if self.disable_adapters:
                self.unmerge()  # As PEFT's forward does.
            else:
                _warn_of_ignored(self, names)
        idle = self.merged_adapters or self.disable_adapters
        return _operands(self, [] if idle else names, at_rest, dtype, rows)


class FusedLinear(Fused, lora.Linear):
    pass


def _fused(
    layer: Any, site: Site, names: list[str], rows: Any, x: Tensor, fetches: bool = True
) -> Any:
    """The layer's result, or None if it must run its own code."""
    base = layer._modules["base_layer"]
    away = fetches and placement.HOOK in base.__dict__ and placement.offloaded(layer)
    if isinstance(linear := _operands(layer, names, bool(away), arriving(x), rows), str):
        return site.decline(linear)
    if away:
        with placement.fetched(away):
            return _fused(layer, site, names, rows, x, False)
    a, p, doras = linear.a, linear.dropout.p, linear.magnitude is not None
    if isinstance(base, FusedHead) and (doras or linear.several is not None):
        if (loss := base.__dict__.get(SITE)) is not None:
            loss.decline("the head has DoRA, or adapters that the loss cannot take as one")
    elif isinstance(base, FusedHead):
        adapter = layer, a, linear.b, linear.scaling, p
        if (logits := lazy_logits(base, x, linear.weight, linear.bias, adapter)) is not None:
            site.count()
            return logits
    drops = 1 if p > 0 else 0  # Under torch.compile, only a branch makes it a constant.
    case = _trial, x.device, linear.dtype, a.dtype, a.shape[0], drops, doras
    return site.attempt(case, lambda: run(linear, x), x)


def run(linear: Linear, x: Tensor, seed: Tensor | None = None) -> Tensor:
    """As in bitsandbytes, a packed weight's result has the input's dtype."""
    weight, bias, a, b, scaling, how, magnitude, packing, _ = linear
    given = x if packing is None else x.to(linear.dtype)
    if linear.several is not None:
        seed = seed_tensor(seed, x.device) if how.p else None
        y = apply(given, linear._replace(dropout=Dropout(seed, 0, how.p)))
    else:
        options: Any = dict(scaling=scaling, dropout_p=how.p, seed=seed, magnitude=magnitude)
        stored = weight if packing is None else ops.PackedWeight(weight, packing)
        y = ops.lora_linear(given, stored, a, b, bias, **options)
    return y if packing is None else y.to(x.dtype)


def at_work(layer: Any, dtype: torch.dtype | None) -> Linear | str:
    """What a call would run, unless adapters are disabled."""
    return _operands(layer, [] if layer.merged_adapters else _adapters(layer), False, dtype)


def candidates(model: nn.Module) -> Iterator[Candidate]:
    return filter(None, (candidate(name, module) for name, module in model.named_modules()))


def candidate(name: str, layer: Any) -> Candidate | None:
    if not isinstance(layer, nn.Module) or not isinstance(layer, BaseTunerLayer):
        return None
    kind = kind_of(layer)
    if getattr(layer, OWN_CLASS, type(layer)) is _ON_PARAMETER and is_supported():
        from lorawave.integrations import peft_experts

        return peft_experts.candidate(name, layer)
    if type(layer) is not lora.Linear and kind != _FOUR_BIT and not isinstance(layer, Fused):
        return Candidate(name, layer, "LoRA", f"{kind} is not PEFT's plain or 4-bit LoRA linear")
    if placement.is_replaced(layer):
        return Candidate(name, layer, "LoRA", "its forward was replaced")
    found = _operands(layer, _adapters(layer), at_rest=True)
    reason = found if isinstance(found, str) else None
    return Candidate(name, layer, "LoRA", reason, partial(_install, layer))


def _install(layer: nn.Module) -> None:
    if type(layer) is lora.Linear:
        placement.set_class(layer, FusedLinear)
    elif not isinstance(layer, Fused):
        from lorawave.integrations.peft_bnb import FusedLinear4bit

        placement.set_class(layer, FusedLinear4bit)


def restore(module: Any) -> None:
    """A class that FSDP derived from ours stays, and without its site runs PEFT's code."""
    if (bases := type(module).__bases__)[0] is Fused:
        placement.set_class(module, bases[1])


# These run on every call, and read `_modules` and `_parameters` because `nn.Module.__getattr__`
# costs a microsecond each time.


def _adapters(layer: Any, rows: Any = None) -> list[str]:
    """Those at work. `rows` are a call's `adapter_names`."""
    if rows is not None:
        return several.named_in(layer, rows)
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
    if args or any(x is not None for name, x in kwargs.items() if name != "adapter_names"):
        return "the call has further arguments"
    return None


def _frozen(base: Any, at_rest: bool, dtype: torch.dtype | None) -> Linear | str:
    if type(base) in (nn.Linear, Conv1D, FusedHead):
        return plain_linear(base, at_rest)
    unknown = f"its base is a {type(base).__name__}, which may be quantised"
    return packed_linear(base, at_rest, dtype) or unknown


def _operands(
    layer: Any,
    names: list[str],
    at_rest: bool = False,
    dtype: torch.dtype | None = None,
    rows: Any = None,
) -> Linear | str:
    """The layer for the operator, without a seed, or the reason against it.

    At rest, between calls, weights may be sharded, and it leaves the adapters out. `dtype` is from
    `arriving`.
    """
    held = layer._modules
    base = held["base_layer"]
    if isinstance(frozen := _frozen(base, at_rest, dtype), str):
        return frozen
    weight, bias, magnitude = frozen.weight, frozen.bias, None
    weights: list[Any] = []
    modules, scalings, ps = [base], [], []
    for name in names:
        if name in layer.lora_variant:
            if (variant := type(layer.lora_variant[name]).__name__) != "DoraLinearVariant":
                return f"the LoRA variant {variant}"
            if len(names) > 1 or rows is not None:
                return "DoRA beside another active adapter, or with adapter_names"
            modules.append(vector := held["lora_magnitude_vector"]._modules[name])
            magnitude = vector.weight
        a, b = held["lora_A"]._modules[name], held["lora_B"]._modules[name]
        dropout, scaling = held["lora_dropout"]._modules[name], layer.scaling[name]
        if type(a) is not nn.Linear or type(b) is not nn.Linear:
            return "its adapter's matrices were wrapped or replaced"
        if type(dropout) not in (nn.Dropout, nn.Identity):
            return f"its dropout is a {type(dropout).__name__}"
        ps.append(float(dropout.p) if type(dropout) is nn.Dropout and dropout.training else 0.0)
        if type(scaling) is not float and isinstance(scaling, Tensor) and scaling.dim():
            return "its scaling is not one number"
        up, own = linear_parameters(b)
        if rows is not None and (own is not None or ps[-1]):
            return "adapter_names, with a bias on lora_B or with dropout on"
        if own is not None and not at_rest:
            bias = own * scaling if bias is None else bias + own * scaling
        weights += linear_parameters(a)[0], up
        modules += a, b, dropout
        scalings.append(scaling)
    p, parts = max(ps, default=0.0), None
    if magnitude is not None and not layer.training:  # As in PEFT, whatever its dropout's mode.
        p = 0.0
    if reason := weight_obstacle(weights if magnitude is None else [*weights, magnitude], at_rest):
        return reason
    if any_hooked(modules):
        return "a fused call would skip the hooks on its submodules"
    if at_rest or not names:
        down, up, scaling, magnitude = None, None, 1.0, None
    elif rows is not None:
        (down, up, parts), scaling = several.by_row(layer, names, rows, weights, scalings), 1.0
    elif len(names) > 1:
        (down, up, parts), scaling = several.together(weights, scalings, ps), 1.0
    else:
        down = weights[0]
        if type(scaling) is not float and isinstance(scaling, Tensor):  # A hot swap refills it.
            up, scaling = up * scaling, 1.0
    weight = weight.T if type(base) is Conv1D else weight
    how = Dropout(None, 0, p) if p else _NO_DROPOUT
    return Linear(weight, bias, down, up, scaling, how, magnitude, frozen.packing, parts)


def _trial(
    device: torch.device, dtype: torch.dtype, thin: torch.dtype, rank: int, drops: int, doras: bool
) -> None:
    x = torch.zeros(64, 64, dtype=dtype, device=device, requires_grad=True)
    down, up = (x.new_zeros(n, dtype=thin, requires_grad=True) for n in ((rank, 64), (64, rank)))
    magnitude = down.new_ones(64, requires_grad=True) if doras else None
    ops.lora_linear(x, x.detach(), down, up, dropout_p=0.5 * drops, seed=0, magnitude=magnitude)
