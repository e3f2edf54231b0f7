"""Recognises a call that repeats an earlier one, with other addresses and scalars.

Such a call needs no checks and no choice of code. This runs at every launch, so all that the
arguments' Python types decide is worked out once.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from torch import Tensor

from lorawave.codegen.abi import ALIGNMENT
from lorawave.dsl.definition import Kind
from lorawave.dsl.graph import SMALL
from lorawave.dsl.types import Const, MemoryType, i64, wrap

Fingerprint = Callable[[Sequence[Any]], Hashable]


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    """An `itemgetter` that gives a sequence even for one place, or for none."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def fingerprint(kinds: Iterable[Kind], types: Sequence[type]) -> Fingerprint:
    """For arguments of these types, a function whose result is equal for calls that repeat."""
    tensors, integers, constants, alike = [], [], [], []
    for place, (kind, given) in enumerate(zip(kinds, types)):
        if isinstance(kind, MemoryType) and issubclass(given, Tensor):
            tensors.append(place)
        elif kind is int and issubclass(given, numbers.Integral):
            integers.append(place)
        elif kind in (bool, Const) and given is not type(None):
            constants.append(place)
            if issubclass(given, float | tuple):
                alike.append(place)
    tensors_of, constants_of = picker(tensors), picker(constants)

    def of(values: Sequence[Any]) -> Hashable:
        found = [of, *constants_of(values)]
        for x in tensors_of(values):
            found += x.dtype, x.shape, x.stride(), x.device, x.data_ptr() % ALIGNMENT, x.is_neg()
        for place in integers:
            found.append(-SMALL < values[place] < SMALL or _range_of(int(values[place])))
        for place in alike:  # 0.0 equals -0.0, and (1,) equals (1.0,), but they trace differently.
            found.append(repr(values[place]))
        return tuple(found)

    return of


def _range_of(large: int) -> Hashable:
    """Whether it fits 64 bits, and whether it is small again once it has wrapped."""
    return -(1 << 63) <= large < 1 << 64, abs(wrap(large, i64)) < SMALL
