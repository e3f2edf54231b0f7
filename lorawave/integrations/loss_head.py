"""A language model's head, which gives lazy logits to a forward pass that has labels."""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn import functional

from lorawave.integrations.hooks import any_backward_hook, nncf_obstacle
from lorawave.integrations.lazy_logits import deferred
from lorawave.integrations.logits_recipe import Operands
from lorawave.integrations.report import SITE
from lorawave.integrations.weights import linear_parameters, weight_obstacle
from lorawave.runtime import private

_MOST_FRAMES = 16  # Between a model's `forward` and its head's, with wrappers and their hooks.


class FusedHead(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        logits = lazy_logits(self, input, *linear_parameters(self))
        return super().forward(_as_rows(input)) if logits is None else logits


def _as_rows(x: Tensor) -> Tensor:
    """Given a slice, such as a prompt's last token, torch would take a slow batched product."""
    return x.reshape(-1).view(x.shape) if type(x) is Tensor and not x.is_nested else x


def lazy_logits(
    head: nn.Module, x: Tensor, weight: Tensor, bias: Any, adapter: Any = None
) -> Tensor | None:
    """None if the head must run its own code. `adapter` is `layer, a, b, scaling, dropout_p`."""
    if torch.compiler.is_compiling() or (site := head.__dict__.get(SITE)) is None:
        return None
    if not _has_labels():
        return None
    called = head if adapter is None else adapter[0]
    casts = torch.amp.is_autocast_available(kind := x.device.type)
    dtype = torch.get_autocast_dtype(kind) if casts and torch.is_autocast_enabled(kind) else None
    if reason := site.verdicts.on(x.device) or _obstacle(called, x, weight, dtype):
        site.decline(reason)
        return None
    x = x.to(dtype := dtype or x.dtype)
    # What may change before the logits are read is copied: a merge changes an adapted weight.
    shared = adapter is None and weight.dtype == dtype and _is_steady(head, weight)
    weight = weight if shared else weight.to(dtype, copy=True)
    operands = Operands(x, weight, None if bias is None else bias.to(dtype, copy=True))
    if adapter is not None:
        _, a, b, scaling, p = adapter
        down = functional.linear(functional.dropout(x, p), a.to(dtype)) * scaling
        operands = operands._replace(down=down, b=b.to(dtype, copy=True))
    return deferred(operands, site, shared)


def _has_labels() -> bool:
    """Whether the `forward` that calls the head was given labels. Only speed depends on it.

    A hook on the model could not tell, since PEFT calls its `forward` directly.
    """
    frame = inspect.currentframe()
    for _ in range(_MOST_FRAMES):
        if frame is None or (frame := frame.f_back) is None:
            break
        if frame.f_code.co_name == "forward" and "labels" in frame.f_code.co_varnames:
            return frame.f_locals.get("labels") is not None
    return False


def _obstacle(head: nn.Module, x: Tensor, weight: Tensor, cast: torch.dtype | None) -> str | None:
    if reason := weight_obstacle([weight], at_rest=False) or nncf_obstacle():
        return reason
    if type(x) is not Tensor or x.is_nested or x.dim() < 2 or x.shape[-1] != weight.shape[1]:
        return "its input is not a plain batch of hidden states"
    if x.device != weight.device or (x.dtype != weight.dtype and cast is None):
        return "its input and its weight differ in dtype or device"
    if any_backward_hook(head):
        return "a backward hook waits for the logits' gradient"
    if torch.is_inference_mode_enabled():
        return "inference mode does not track the changes that would make lazy logits wrong"
    if private.transformed() or torch.jit.is_tracing() or get_proxy_mode() is not None:
        return "a transform or a tracer needs the logits"
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph must compute the logits in each replay"
    return None


def _is_steady(head: nn.Module, weight: Tensor) -> bool:
    """FSDP and DeepSpeed free a frozen weight too, between a module's calls.

    The rows must be whole words of 8 bytes, for their checksums.
    """
    sharded = "_is_fsdp_managed_module" in head.__dict__ or hasattr(weight, "ds_id")
    if type(weight) is not nn.Parameter or weight.requires_grad or sharded or not weight.numel():
        return False
    lengths = weight.shape[1], weight.stride(0), int(weight.storage_offset())
    return weight.stride(1) == 1 and math.gcd(*lengths) * weight.itemsize % 8 == 0
