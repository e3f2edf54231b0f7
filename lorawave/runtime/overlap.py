"""Keeps a kernel's stores from the arguments that it only reads.

Compiled code moves such a read wherever it is cheapest, and orders it against no store. So a call
in which one shares memory with a written argument reads a copy.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lorawave.runtime.binding import Call, span, storage
from lorawave.runtime.launch import Launch, Launcher, run


def prepare(launcher: Launcher, call: Call, in_place: Collection[str] = ()) -> Launch:
    """As `launcher.prepare`. The memories `in_place` need no copy if they are the output itself."""
    launch, names = launcher.prepare(call), list(call.tensors)
    examples = list(call.tensors.values())
    used = [n for n, tensor in enumerate(examples) if tensor.numel()]
    # An input, an output, the distances between which they overlap, and a distance that is safe.
    pairs = [
        (source, out, -span(x), span(y), 0 if names[source] in in_place and _alike(x, y) else None)
        for source in used
        for out in used
        if names[source] not in call.written and names[out] in call.written
        for x, y in [(examples[source], examples[out])]
    ]
    blank = call._replace(tensors={})  # Holding on to the tensors would keep their memory.
    cleared: Sequence[int] | None = None  # The last addresses at which nothing overlapped.

    def guarded(tensors: Sequence[Tensor], at: Sequence[int], scalars: Sequence[Any]) -> None:
        nonlocal cleared
        if at == cleared:
            return launch(tensors, at, scalars)
        shared: tuple[int, ...] = ()
        for source, out, low, high, safe in pairs:
            if low < (distance := at[source] - at[out]) < high and distance != safe:
                shared += (source,)
        if not shared:
            return launch(tensors, cleared := at, scalars)
        apart = [_copy(x) if n in shared else x for n, x in enumerate(tensors)]
        run(launcher.prepare(blank._replace(tensors=dict(zip(names, apart)))), apart, scalars)

    return guarded if pairs else launch


def copy_back(outputs: Mapping[str, Tensor]) -> Callable[[str, Tensor], object]:
    """For a kernel that is about to write copies of its outputs: puts a result in its place.

    Where outputs share memory, what one left unchanged must not undo the stores to another.
    """
    owners = [id(x.untyped_storage()) for x in outputs.values()]
    before = {k: x.clone() for (k, x), n in zip(outputs.items(), owners) if owners.count(n) > 1}

    def store(name: str, result: Tensor) -> Tensor:
        if name in before:
            word = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[result.itemsize]
            result = result.where(result.view(word) != before[name].view(word), outputs[name])
        return outputs[name].copy_(result)

    return store


def _alike(a: Tensor, b: Tensor) -> bool:
    return (a.itemsize, a.shape, a.stride()) == (b.itemsize, b.shape, b.stride())


def _copy(tensor: Tensor) -> Tensor:
    """Dense, with the same dimension of stride 1, so that the same code can read it."""
    minor = storage(tensor, alignment_matters=False).minor
    order = sorted(range(tensor.dim()), key=lambda dim: dim == minor)
    copy = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)
    return copy.copy_(tensor.detach())
