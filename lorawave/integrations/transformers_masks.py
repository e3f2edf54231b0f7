"""transformers' masks as a window, a key mask and segments, in place of a [B, 1, Sq, Sk] tensor."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial, update_wrapper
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
    *("gpt2", "gpt_neox", "opt", "bart", "bert", "roberta", "modernbert", "gpt_oss"),
    *("bloom", "mpt", "falcon", "mpnet"),
)
# So do these language models, which exist only inside a vision-language model.
OPAQUE_STACKS = *OPAQUE_MASKS, "qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"

# transformers composes a mask function by calling these.
_MAKERS = (
    *("and_masks", "sliding_window_overlay", "sliding_window_bidirectional_overlay"),
    *("packed_sequence_mask_function", "remap_positions_for_packed_sequence"),
)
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
    bias: Tensor | None = None  # Added where a key is seen.
    ndim: int = 4

    @cached_property
    def in_rooms(self) -> dict[torch.device, dict[str, Any]]:
        """What the first layer on each device leaves for the others in `cache_room.grow`."""
        return {}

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

    def additive(self, queries: int, keys: int, like: Tensor) -> Tensor:
        """As eager attention gets it."""
        bias = like.new_zeros(()) if self.bias is None else self.bias
        seen = self.dense(queries, keys, like.device)
        return torch.where(seen, bias, torch.finfo(bias.dtype).min)


class _Handled(Visibility):
    """Takes what two stacks do to their mask: MPT converts it, and Falcon folds ALiBi into it."""

    dtype = None

    def to(self, *_: Any, **__: Any) -> Visibility:
        return self

    def __lt__(self, _: float) -> Visibility:
        return self

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return replace(args[1], bias=args[0]) if function is torch.masked_fill else NotImplemented


@dataclass(eq=False)
class _Made:
    """A mask function that says how it was made. `torch.compile` cannot look into a closure."""

    function: Callable[..., Any]
    maker: str
    arguments: tuple[Any, ...]

    def __call__(self, *places: Any) -> Any:
        return self.function(*places)


def _make(own: Callable[..., Any], maker: str, *args: Any, **kwargs: Any) -> Any:
    made = own(*args, **kwargs)
    return made if kwargs or getattr(running, "config", None) is None else _Made(made, maker, args)


def build(own: Callable[..., Any], *args: Any, **request: Any) -> Any:
    """Stands before a mask function of transformers, which serves every model but a patched one."""
    config, attention_mask = getattr(running, "config", None), request.get("attention_mask")
    ours = config is not None and request.get("config") is config
    if isinstance(attention_mask, Visibility):  # `generate` made it ahead of the forward pass.
        return attention_mask
    if args or not ours or own not in _STOCK:
        return own(*args, **request)
    batch, keys, first_key = request["batch_size"], request["kv_length"], request["kv_offset"]
    kind = _Handled if request["config"].model_type in ("mpt", "falcon") else Visibility
    mask = kind((batch, 1, request["q_length"], keys))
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
    for name in _MAKERS:
        if own := getattr(masks, name, None):
            setattr(masks, name, update_wrapper(partial(_make, own, name), own))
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
    if not isinstance(rule, _Made):
        return False
    if rule.maker == "and_masks":
        return all(_absorb(mask, part) for part in rule.arguments)
    first = rule.arguments[0]
    if rule.maker == "remap_positions_for_packed_sequence":  # Distances in a segment stay.
        return _absorb(mask, first)
    if rule.maker == "packed_sequence_mask_function":
        if mask.segments is not None:
            return False
        mask.segments = first
        return True
    if mask.left is not None or first < 1:
        return False
    two_sided = rule.maker == "sliding_window_bidirectional_overlay"
    mask.left = first if two_sided else first - 1
    if two_sided and mask.right is None:
        mask.right = first
    return True
