"""A call's signature: all of its arguments but their addresses, contents and run-time scalars.

A call with a known signature needs no checks and no choice of code. This runs at every launch, so
all that the arguments' Python types decide is worked out once.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor

from lorawave.codegen.abi import ALIGNMENT
from lorawave.dsl.definition import Kind
from lorawave.dsl.graph import SMALL
from lorawave.dsl.types import Const, MemoryType, i64, wrap
from lorawave.runtime.private import guard, holds_its_values, is_dense_type

T = TypeVar("T")
Fingerprint = Callable[[Sequence[Any]], tuple[Hashable, Sequence[Tensor]]]

_REMEMBERED = 512
_ALIKE = 32  # Calls of one hash that a table keeps.
_OFFSET, _address = ALIGNMENT - 1, Tensor.data_ptr


def remember(table: dict[Any, T], key: Hashable, make: Callable[[], T]) -> T:
    """`table[key]`, which is made if need be. A full table forgets its oldest entry."""
    if (found := table.get(key)) is None:
        found = table[key] = make()
        if len(table) > _REMEMBERED:
            oldest, *_ = table.copy()  # Another thread may be adding to it.
            table.pop(oldest, None)
    return found


class BySignature(Generic[T]):
    """A table by a call's tensors (their dtypes, devices, shapes and strides) and other facts.

    Reading all that from Python takes as long as the driver's launch. So `get` hashes only the
    tensors' alignment and the first one's size, and torch's compiled guards compare the rest.
    """

    def __init__(self) -> None:
        self._guarded: dict[Hashable, list[tuple[Callable[..., bool], T]]] = {}
        self._exact: dict[Hashable, T] = {}

    def get(self, facts: Hashable, tensors: Sequence[Tensor], at: Sequence[int] | None) -> T | None:
        """`at` are the `addresses`. It may miss a known signature, such as in another mode."""
        if at is None:
            return None
        try:
            alike = self._guarded.get(_key(facts, tensors, at), ())
        except TypeError:  # An unhashable fact.
            return None
        for passes, value in alike:
            if passes(*tensors):
                return value
        return None

    def find(self, facts: Hashable, tensors: Sequence[Tensor], make: Callable[[], T]) -> T:
        """The slow way, which calls `make` for a new signature. That must refuse unfit ones."""
        if (at := addresses(tensors)) is None or not all(map(holds_its_values, tensors)):
            return make()
        key = _key(facts, tensors, at)
        try:
            hash(exact := (key, *[(x.dtype, x.device, x.shape, x.stride()) for x in tensors]))
        except TypeError:
            return make()
        value = remember(self._exact, exact, make)
        alike = remember(self._guarded, key, list)
        alike[:] = [(_guard(tensors), value), *alike[: _ALIKE - 1]]
        return value


def _guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Torch's takes no tensor twice, so one that repeats here has to repeat in the same places."""
    firsts: dict[int, int] = {}
    owners = picker([firsts.setdefault(id(x), n) for n, x in enumerate(tensors)])
    passes = guard((distinct := picker(list(firsts.values())))(tensors))
    if len(firsts) == len(tensors):
        return passes
    return lambda *xs: all(map(operator.is_, xs, owners(xs))) and passes(*distinct(xs))


def addresses(tensors: Sequence[Tensor]) -> list[int] | None:
    """None if one has no memory. A tensor whose storage was freed has the address 0."""
    try:
        return [*map(_address, tensors)]
    except RuntimeError:
        return None


def _key(facts: Hashable, tensors: Sequence[Tensor], at: Sequence[int]) -> Hashable:
    size = tensors[0].numel() if tensors else 0
    for address in at:
        if address & _OFFSET or not address:
            return facts, size, *[x & _OFFSET if x else None for x in at]
    return facts, size


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    """An `itemgetter` that gives a sequence even for one place, or for none."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def fingerprint(kinds: Iterable[Kind], types: Sequence[type]) -> Fingerprint:
    """For a kernel's arguments of these types, a function that gives the facts and the tensors."""
    tensors, integers, constants, alike = [], [], [], []
    for place, (kind, given) in enumerate(zip(kinds, types)):
        if isinstance(kind, MemoryType) and is_dense_type(given):
            tensors.append(place)
        elif kind is int and issubclass(given, numbers.Integral):
            integers.append(place)
        elif kind in (bool, Const) and given is not type(None):
            constants.append(place)
            if issubclass(given, float | tuple):
                alike.append(place)
    tensors_of, constants_of = picker(tensors), picker(constants)

    def of(values: Sequence[Any]) -> tuple[Hashable, Sequence[Tensor]]:
        facts = [of, *constants_of(values)]
        for place in integers:
            facts.append(-SMALL < values[place] < SMALL or _range_of(int(values[place])))
        for place in alike:  # 0.0 equals -0.0, and (1,) equals (1.0,), but they trace differently.
            facts.append(repr(values[place]))
        return tuple(facts), tensors_of(values)

    return of


def _range_of(large: int) -> Hashable:
    """Whether it fits 64 bits, and whether it is small again once it has wrapped."""
    return -(1 << 63) <= large < 1 << 64, abs(wrap(large, i64)) < SMALL
