"""An operator's arguments as torch's dispatcher takes them.

That allows 64, fewer than a layer has. So they share a list for each type, and each has a word:
nothing for None, or else `=` and a string's text or the number of its entries in its list.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from torch import Tensor

ARGUMENTS = "Tensor[] tensors, SymInt[] integers, float[] floats, str[] words"
TENSORS = Tensor, Tensor | None, Any
Constant = Annotated[Any, "A tensor that never gets a gradient, or None."]

_KINDS: dict[Any, str] = {x: x.__name__ for x in (int, float, bool, str, tuple[int, ...])}
_KINDS |= {tuple[float, ...]: "floats"}
_KINDS |= {kind | None: name for kind, name in _KINDS.items()}
_LISTS = {"tensor": 0, "int": 1, "bool": 1, "tuple": 1, "float": 2, "floats": 2}
_SEVERAL = "tuple", "floats"


class Schema:
    def __init__(self, annotations: Iterable[Any]) -> None:
        self.kinds = ["tensor" if x in (*TENSORS, Constant) else _KINDS[x] for x in annotations]

    def packed(self, values: Sequence[Any]) -> list[list[Any]]:
        lists: list[list[Any]] = [[], [], [], []]
        for kind, x in zip(self.kinds, values):
            if x is None or kind == "str":
                lists[-1].append("" if x is None else "=" + x)
            else:
                entries = x if kind in _SEVERAL else [int(x) if kind == "bool" else x]
                lists[_LISTS[kind]].extend(entries)
                lists[-1].append(f"={len(entries)}")
        return lists

    def unpacked(self, given: Sequence[Any]) -> list[Any]:
        lists = list(map(iter, given))

        def value(kind: str, word: str) -> Any:
            if kind == "str":
                return word
            entries = tuple(itertools.islice(lists[_LISTS[kind]], int(word)))
            return entries if kind in _SEVERAL else bool(*entries) if kind == "bool" else entries[0]

        return [value(kind, x[1:]) if x else None for kind, x in zip(self.kinds, given[-1])]
