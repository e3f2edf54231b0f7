"""Lets a `DynamicCache` grow in place, a token at a time.

A layer's keys and values become views of the start of longer tensors, their rooms. Attention takes
those whole, so one plan serves every length until they are full. A room is used again only if
nothing but its layer can see it. So whoever keeps earlier keys, or a copy of the cache, keeps the
old room, and the layer moves to a new one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from lorawave.integrations.hooks import foreign
from lorawave.integrations.transformers_masks import Visibility
from lorawave.runtime import private

_ROOM = "_lorawave_room"  # A view's attribute: its room, and the shape that it was made with.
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
        if type(x) is not Tensor or x.dtype != dtype or x.dim() != 4 or x.shape[2] != keys - 1:
            return None
    return None if foreign(cache.update) or foreign(layer.update) else layer


def grow(
    layer: Any, mask: Visibility, rules: dict[str, Any], step: Callable[..., Tensor]
) -> Tensor:
    """What `step(keys, values, **rules)` gives, which writes a token to these rooms."""
    length, device = mask.shape[3] - 1, layer.keys.device
    unit = max(_LEAST_STEP, (1 << length.bit_length()) // (2 * _STEPS))
    spare = unit - length % unit
    if (within := mask.in_rooms.get(device)) is None:
        seen = mask.key_mask
        within = mask.in_rooms[device] = {
            "query_offset": torch.full((), length, device=device),
            "key_mask": None if seen is None else functional.pad(seen, (0, spare - 1)).to(device),
        }
    rooms = {}
    try:
        for name in ("keys", "values"):
            rooms[name] = _room(layer, name, length, spare)
        result = step(*rooms.values(), **rules | within)
        length += 1
    finally:
        for name, room in rooms.items():
            _show(layer, name, room, length)
    if layer.is_sliding:
        layer.cumulative_length += 1
    return result


def _room(layer: Any, name: str, length: int, spare: int) -> Tensor:
    """The layer gives up its view, so that any which is left must be someone else's."""
    view = getattr(layer, name)
    room, shape = view.__dict__.get(_ROOM, (None, None))
    fits = view.shape == shape and room.shape[2] == length + spare
    if fits and view.data_ptr() == room.data_ptr() and view.stride() == room.stride():
        setattr(layer, name, view := None)
        if private.is_sole_user(room):
            return room
        view = _show(layer, name, room, length)
    return functional.pad(view, (0, 0, 0, spare))


def _show(layer: Any, name: str, room: Tensor, length: int) -> Tensor:
    batch, heads, _, size = room.shape
    view = room.as_strided(shape := (batch, heads, length, size), room.stride())
    view.__dict__[_ROOM] = room, shape
    setattr(layer, name, view)
    return view
