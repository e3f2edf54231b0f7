"""transformers' masks as a window, a key mask and segments, in place of a [B, 1, Sq, Sk] tensor."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils as masks
from transformers.utils.import_utils import is_tracing

# These hand their mask to attention without looking into it. Others get an ordinary tensor.
OPAQUE_MASKS = (
    *("t5", "mt5", "umt5", "longt5", "switch_transformers"),
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "smollm3", "granite"),
    *("gemma", "gemma2", "gemma3_text", "phi", "phi3", "olmo2", "starcoder2", "cohere"),
    *("gpt2", "gpt_neox", "opt", "bart", "bert", "roberta"),
)
# So do these language models, which exist only inside a vision-language model.
OPAQUE_STACKS = *OPAQUE_MASKS, "qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"

# A mask function is a closure. Its code says which rule it is.
_AND = masks.and_masks().__code__
_PAST_WINDOW = masks.sliding_window_overlay(1).__code__
_TWO_SIDED_WINDOW = masks.sliding_window_bidirectional_overlay(1).__code__
_PACKED = masks.packed_sequence_mask_function(torch.empty(0)).__code__
_remap = getattr(masks, "remap_positions_for_packed_sequence", None)
_REMAPPED = _remap and _remap(None, None).__code__

_STOCK = masks.sdpa_mask, masks.eager_mask

running = threading.local()
"""Its `config` is that of the patched model now running, if that may be given a `Visibility`.

Its `masks` are those that the model has asked for, and `packed` says whether the batch is, if that
is known without a look at its positions.
"""


@dataclass(eq=False)
class Visibility:
    """Which keys each query sees, in the terms of `ops.attention`.

    `generate` feeds a mask back into transformers' mask code, which asks for `shape` and `ndim`.
    """

    shape: tuple[int, int, int, int]
    left: int | None = None
    right: int | None = None
    offset: int | Tensor = 0
    key_mask: Tensor | None = None
    segments: Tensor | None = None
    ndim: int = 4

    def dense(self, queries: int, keys: int, device: torch.device) -> Tensor:
        position = torch.arange(queries, device=device)[:, None] + self.offset
        distance = position - torch.arange(keys, device=device)
        seen = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=device)
        if self.left is not None:
            seen = seen & (distance <= self.left)
        if self.right is not None:
            seen = seen & (distance >= -self.right)
        if self.key_mask is not None:
            seen = seen & self.key_mask.to(device)[:, None, None, :]
        if self.segments is not None:
            ids = self.segments.to(device)
            seen = seen & (ids[:, None, :, None] == ids[:, None, None, :])
        return seen


def build(own: Callable[..., Any], *args: Any, **request: Any) -> Any:
    """Stands before a mask function of transformers, which serves every model but a patched one."""
    config, attention_mask = getattr(running, "config", None), request.get("attention_mask")
    ours = config is not None and request.get("config") is config
    if isinstance(attention_mask, Visibility):  # `generate` made it ahead of the forward pass.
        return attention_mask
    if args or not ours or own not in _STOCK:
        return own(*args, **request)
    batch, keys, first_key = request["batch_size"], request["kv_length"], request["kv_offset"]
    mask = Visibility((batch, 1, request["q_length"], keys))
    if not _absorb(mask, request["mask_function"]):
        return own(**request)
    mask.offset = request["q_offset"] - first_key  # A copy: static caches count in place.
    padding = masks.prepare_padding_mask(attention_mask, keys, first_key)
    if padding is not None:
        padding = padding[:batch, first_key : first_key + keys]
        mask.key_mask = padding if is_tracing(padding) or not padding.all() else None
    if implied := own is masks.sdpa_mask and _is_implied(mask, request):
        mask.left = None
    if not torch.compiler.is_compiling():
        running.masks = *getattr(running, "masks", ()), mask
    return None if implied else mask


def _is_implied(mask: Visibility, request: dict[str, Any]) -> bool:
    """Whether SDPA gets no mask here, so that each module's `is_causal` decides."""
    queries, keys = mask.shape[2:]
    if mask.key_mask is not None or keys >= (request.get("local_size") or keys + 1):
        return False
    if request["config"].model_type == "umt5":  # Its `is_causal` is wrong in transformers 5.17.
        return False
    causal = request.get("allow_is_causal_skip", True) and queries == keys
    return bool(causal or request.get("allow_is_bidirectional_skip"))


def _segments(own: Callable[[Tensor], Tensor | None], position_ids: Tensor) -> Tensor | None:
    """transformers waits for the device, to learn whether any row holds several sequences."""
    packed = getattr(running, "packed", None)
    if packed is None:
        return own(position_ids)
    if not packed:
        return None
    return (position_ids.diff(prepend=position_ids[:, :1] - 1) != 1).cumsum(1)


def intercept() -> None:
    find = masks.find_packed_sequence_indices
    masks.find_packed_sequence_indices = update_wrapper(partial(_segments, find), find)
    for name in ("sdpa", "eager"):
        own = masks.AttentionMaskInterface()[name]
        masks.AttentionMaskInterface.register(name, update_wrapper(partial(build, own), own))


def _absorb(mask: Visibility, rule: Any) -> bool:
    """Narrows `mask` by a mask function, and says whether that was one it knows."""
    if rule is masks.bidirectional_mask_function:
        return True
    if rule is masks.causal_mask_function:
        mask.right = 0
        return True
    if torch.compiler.is_compiling():  # It cannot look into a closure.
        return False
    code = getattr(rule, "__code__", None)
    if code is _AND:
        return all(_absorb(mask, part) for part in _captured(rule, "mask_functions"))
    if code is _PAST_WINDOW or code is _TWO_SIDED_WINDOW:
        width = _captured(rule, "sliding_window")
        if mask.left is not None or width < 1:
            return False
        mask.left = width - 1 if code is _PAST_WINDOW else width
        if code is _TWO_SIDED_WINDOW and mask.right is None:
            mask.right = width
        return True
    if code is _PACKED and mask.segments is None:
        mask.segments = _captured(rule, "packed_sequence_mask")
        return True
    if code is not None and code is _REMAPPED:  # Within a segment, distances stay the same.
        return _absorb(mask, _captured(rule, "mask_function"))
    return False


def _captured(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
