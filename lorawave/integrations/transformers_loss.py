"""Finds the heads of a transformers model, and guesses their losses for the look ahead."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from lorawave.integrations.loss_head import FusedHead
from lorawave.integrations.placement import is_replaced, set_class
from lorawave.integrations.report import LOSS, SITE, Candidate
from lorawave.integrations.weights import weight_obstacle
from lorawave.ops.loss import Logits, head_loss

_FORM = "_lorawave_form"  # Where a head keeps the scale and the soft cap that its config suggests.
_WRAPPERS = "base_layer", "original_module", "modules_to_save"  # PEFT's.


def candidates(model: nn.Module) -> Iterator[Candidate]:
    modules, configs = dict(model.named_modules()), {}
    for owner in modules.values():
        if isinstance(owner, transformers.PreTrainedModel) and _takes_labels(owner):
            with contextlib.suppress(AttributeError, NotImplementedError):  # It has no head.
                configs[owner.get_output_embeddings()] = owner.config
    for name, head in modules.items():
        for inner, module in _unwrapped(name, head) if head in configs else ():
            if type(module) is not nn.Linear and not isinstance(module, FusedHead):
                yield Candidate(inner, module, LOSS, f"the head is a {type(module).__name__}")
            elif is_replaced(module):
                yield Candidate(inner, module, LOSS, "the head's forward was replaced")
            else:
                obstacle = weight_obstacle([module.weight], at_rest=True)
                yield Candidate(
                    inner, module, LOSS, obstacle, partial(_install, module, configs[head])
                )


def _takes_labels(model: nn.Module) -> bool:
    return "labels" in inspect.signature(type(model).forward).parameters


def _unwrapped(name: str, head: nn.Module) -> Iterator[tuple[str, Any]]:
    """The layers that compute the logits."""
    children = dict(head.named_children())
    inner = [key for key in children if key in _WRAPPERS or isinstance(head, nn.ModuleDict)]
    for key in inner:
        yield from _unwrapped(f"{name}.{key}", children[key])
    if not inner:
        yield name, head


def _install(head: nn.Module, config: Any) -> None:
    if type(head) is nn.Linear:
        set_class(head, FusedHead)
    config = getattr(config, "text_config", config)
    scales = (getattr(config, name, None) for name in ("logits_scaling", "logit_scale"))
    scaled, cap = (
        any(x not in (None, 1) for x in scales),
        getattr(config, "final_logit_softcapping", None),
    )
    vars(head)[_FORM] = 2.0 if scaled else None, cap


def restore(module: nn.Module) -> None:
    """A class that FSDP derived from ours stays, and without its site runs torch's code."""
    vars(module).pop(_FORM, None)
    if type(module) is FusedHead:
        set_class(module, nn.Linear)


def guesses(heads: list[Any], x: Tensor) -> Iterator[tuple[Any, Callable[[], Any]]]:
    """Calls like the losses of a training step whose hidden states are like `x`."""

    def call(head: Any) -> None:
        hidden = x.new_empty((x.shape[:-1].numel(), head.in_features), dtype=head.weight.dtype)
        bias = head.bias
        if bias is not None and torch.is_autocast_enabled(x.device.type):
            bias = bias.to(torch.get_autocast_dtype(x.device.type))
        logits = Logits(hidden.requires_grad_(), head.weight, bias, None, None, *vars(head)[_FORM])
        if torch.is_grad_enabled():
            head_loss(logits, x.new_empty(len(hidden), dtype=torch.int64), -100, "mean")

    for head in heads:
        if not vars(head)[SITE].reason:
            yield (LOSS, head.weight.shape, head.weight.requires_grad), partial(call, head)
