"""Gives a module another `forward`, by a subclass of the same name that pickles and copies."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from lorawave.integrations.placement import set_class

OWN_CLASS = "_lorawave_own_class"  # Where the subclass keeps the class that it replaced.
living: weakref.WeakSet[Any] = weakref.WeakSet()  # The modules that were given one, and copies.


def install(module: Any, forward_of: Callable[[Any], Any]) -> Any:
    """`forward_of` makes the new `forward` from the module's own class, which this gives too."""
    if not hasattr(module, OWN_CLASS):
        set_class(module, _subclass(module.__class__, forward_of))
    living.add(module)
    return getattr(module, OWN_CLASS)


def restore(module: Any) -> None:
    """A class that FSDP derived from ours stays, and without its site runs its own code."""
    if own := vars(type(module)).get(OWN_CLASS):
        set_class(module, own)


@functools.cache
def _subclass(own: Any, forward_of: Callable[[Any], Any]) -> Any:
    def reduce(self: Any, _: int) -> tuple[Any, ...]:
        return _blank, (own, forward_of), self.__getstate__()

    forward = functools.update_wrapper(forward_of(own), own.forward, updated=())
    members = {"forward": forward, "__reduce_ex__": reduce, OWN_CLASS: own, "__module__": __name__}
    return type(own)(own.__name__, (own,), members)


def _blank(own: Any, forward_of: Callable[[Any], Any]) -> Any:
    living.add(module := object.__new__(_subclass(own, forward_of)))
    return module
