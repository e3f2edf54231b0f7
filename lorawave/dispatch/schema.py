"""An operator's arguments as torch's dispatcher takes them.

That allows 64, fewer than a layer has. So only tensors are named, and the rest share three lists.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

TENSORS = Tensor, Tensor | None, Any

_OTHERS = {x: x for x in (int, float, bool, str, tuple[int, ...])}
_OTHERS |= {kind | None: kind for kind in _OTHERS}  # type: ignore[misc]


class Schema:
    """`places` are those of the tensors, and those of the other arguments."""

    def __init__(self, annotations: Mapping[str, Any]) -> None:
        self._annotations, kinds = annotations, list(annotations.values())
        tensors = [n for n, kind in enumerate(kinds) if kind in TENSORS]
        self.places = tensors, [n for n in range(len(kinds)) if n not in tensors]
        self._others = [(n, _OTHERS[kinds[n]].__name__) for n in self.places[1]]

    def __str__(self) -> str:
        tensors = [
            f"Tensor{'?' * (kind is not Tensor)} {name.replace('.', '_')}"
            for name, kind in self._annotations.items()
            if kind in TENSORS
        ]
        return ", ".join([*tensors, "SymInt[] integers", "float[] floats", "str[] words"])

    def packed(self, values: Sequence[Any]) -> list[Any]:
        """Each other argument has a word: nothing for None, or `=` and a string or a count."""
        integers: list[Any] = []
        floats: list[Any] = []
        words = []
        for place, kind in self._others:
            if (x := values[place]) is None or kind == "str":
                words.append("" if x is None else "=" + x)
                continue
            numbers = x if kind == "tuple" else [int(x) if kind == "bool" else x]
            (floats if kind == "float" else integers).extend(numbers)
            words.append(f"={len(numbers)}")
        return [*[values[n] for n in self.places[0]], integers, floats, words]

    def unpacked(self, given: Sequence[Any]) -> list[Any]:
        *tensors, integers, floats, words = given
        values = dict(zip(self.places[0], tensors))
        integers, floats = iter(integers), iter(floats)
        for (place, kind), word in zip(self._others, words):
            if not word or kind == "str":
                values[place] = word[1:] if word else None
            elif kind == "tuple":
                values[place] = tuple(next(integers) for _ in range(int(word[1:])))
            else:
                x = next(floats if kind == "float" else integers)
                values[place] = bool(x) if kind == "bool" else x
        return [values[n] for n in range(len(values))]
