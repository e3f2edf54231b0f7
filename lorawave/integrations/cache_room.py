"""Lets a `DynamicCache` grow in place, a token at a time.

A layer's keys and values become views of the start of longer tensors, their rooms. Attention takes
those whole, so one plan serves every length until they are full. A token goes only where no view
has reached, so a cache that was copied, cropped or given other tensors moves to new rooms.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from lorawave.integrations.hooks import foreign
from lorawave.integrations.transformers_masks import Visibility
from lorawave.runtime import private

_ROOM, _TAKEN = "_lorawave_room", "_lorawave_taken"  # A view's room, and how far that is taken.
_LEAST_STEP, _STEPS = 32, 8  # Rooms grow by an eighth at most, or by so many tokens.


def growing(cache: Any, index: int, mask: Any, dtype: torch.dtype | None) -> Any:
    """The cache's layer, if a call with this mask does no more than append one token to it."""
    if type(mask) is not Visibility or torch.is_grad_enabled() or private.transformed():
        return None
    cache = cache.self_attention_cache if type(cache) is EncoderDecoderCache else cache
    _, _, queries, keys = mask.shape
    if queries != 1 or index >= len(cache.layers) or cache.offloading:
        return None
    layer = cache.layers[index]
    slides = type(layer) is DynamicSlidingWindowLayer
    if not (keys < layer.sliding_window if slides else type(layer) is DynamicLayer):
        return None
    if mask.right != 0 or mask.segments is not None or mask.offset != keys - 1:
        return None
    for x in (layer.keys, layer.values):
        if type(x) is not Tensor or x.dtype != dtype or x.shape[2:3] != (keys - 1,):
            return None
    return None if foreign(cache.update) or foreign(layer.update) else layer


def rooms(layer: Any, mask: Visibility) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Those of the keys and the values, and the options that stand for `mask` in them."""
    length = mask.shape[3] - 1
    step = max(_LEAST_STEP, (1 << length.bit_length()) // (2 * _STEPS))
    spare = step - length % step
    keys, values = _room(layer.keys, length, spare), _room(layer.values, length, spare)
    if (options := mask.in_rooms.get(device := keys.device)) is None:
        seen = mask.key_mask
        options = mask.in_rooms[device] = {
            "query_offset": torch.full((), length, device=device),
            "key_mask": None if seen is None else functional.pad(seen, (0, spare - 1)).to(device),
        }
    return keys, values, options


def _room(view: Tensor, length: int, spare: int) -> Tensor:
    room = view.__dict__.get(_ROOM)
    free = room is not None and room.__dict__[_TAKEN] == length < room.shape[2]
    if room is None or not free or room.data_ptr() != view.data_ptr():
        room = functional.pad(view, (0, 0, 0, spare))
    room.__dict__[_TAKEN] = length + 1
    return room


def grow(layer: Any, keys: Tensor, values: Tensor) -> None:
    """Shows the token that has been written to these rooms."""
    length = keys.__dict__[_TAKEN]
    layer.keys, layer.values = keys.narrow(2, 0, length), values.narrow(2, 0, length)
    layer.keys.__dict__[_ROOM], layer.values.__dict__[_ROOM] = keys, values
    if layer.is_sliding:
        layer.cumulative_length += 1
