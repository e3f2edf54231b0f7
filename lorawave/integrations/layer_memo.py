"""Keeps a layer's `Reading` from token to token, while nothing in its modules is assigned.

A reading holds weights that the model may let go, so it lasts only as long as the cache it served.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import starmap
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lorawave.integrations.layer_parts import Reading, leaves
from lorawave.integrations.weights import packed_sources
from lorawave.runtime import private

_READ = "_modules", "_parameters", "_forward_hooks", "_forward_pre_hooks"
_UNREAD = vars(nn.Module()).keys() - {*_READ, "_backward_hooks", "_backward_pre_hooks"}
MEMOS = "_lorawave_memos"  # The attribute under which a layer keeps them.


class _Memos(WeakKeyDictionary[Any, "_Memo"]):
    """By cache. A copy of the layer starts without any."""

    __deepcopy__: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Memos, ()


def remembered(
    layer: nn.Module, cache: Any, dtype: torch.dtype | None, read: Callable[[], Reading]
) -> Reading:
    if private.dict_version is None:
        return read()
    if (own := layer.__dict__.get(MEMOS)) is None:
        own = vars(layer)[MEMOS] = _Memos()
    memo = own.get(cache)
    if memo and memo.reading and memo.state == memo.state_of(layer, dtype):
        memo.served = True
        return memo.reading
    reading = read()
    if memo is None or memo.served:
        own[cache] = _Memo(layer, reading)
    else:  # Where every token brings a change, as under FSDP, new ones would only cost time.
        vars(memo).clear()
    return reading


class _Memo:
    """It has no `reading` if that has computed tensors, whose sources change unseen."""

    reading: Reading | None = None
    served = False

    def __init__(self, layer: nn.Module, reading: Reading) -> None:
        # Packed tensors are followed by `is_set_to`, which other devices may lack.
        packed = set(map(id, reading.packed))
        found = (x for x in leaves(reading.parts) if isinstance(x, Tensor))
        tensors = [x for x in found if not (id(x) in packed and (x.is_cpu or x.is_cuda))]
        if any(type(x) is not nn.Parameter for x in tensors):
            return
        _, *inner = modules = list(layer.modules())
        held = [x for each in modules for x in _attributes(each)]
        sources = [x for each in inner for x in packed_sources(each)]
        self._aliases = [(x.data, x) for x in sources if isinstance(x, Tensor)]
        self._typed = [*inner, *tensors]
        self._dicts = [*map(vars, inner + sources), *(x for x in held if isinstance(x, dict) and x)]
        self._empty = [x for x in held if isinstance(x, dict) and not x]
        self._names = [x for x in held if type(x) is list and all(type(y) is str for y in x)]
        self.reading, self.state = reading, self.state_of(layer, reading.dtype)

    def state_of(self, layer: nn.Module, dtype: torch.dtype | None) -> list[Any]:
        versions = map(private.dict_version, (layer.__dict__, *self._dicts))
        marks = dtype, any(self._empty), all(starmap(Tensor.is_set_to, self._aliases))
        return [*marks, *versions, *map(type, self._typed), *map(tuple, self._names)]


def _attributes(module: nn.Module) -> list[Any]:
    """Those that a reading may look into. Half of a LoRA layer's modules only hold others."""
    if type(module) in (nn.ModuleDict, nn.ParameterDict):
        return [module._modules]
    return [x for key, x in vars(module).items() if key not in _UNREAD]
