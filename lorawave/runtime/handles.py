"""Handles for kernels and functions. `torch.compile` can pass text on, but no object."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

objects: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_count = itertools.count()


def handle_for(x: Any) -> str:
    objects[handle := str(next(_count))] = x
    return handle
