"""Stand-ins for the tensors that a kernel writes, so that trials leave the caller's alone."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.runtime.binding import span

_ALIGNMENT = 256  # A copy's address equals its original's modulo this.
_POISON = 85  # For integers and booleans. Floats get NaN.
_FINEST = 1e-4  # Another order of additions moves a long float32 sum by less than this.


class Sandbox:
    """Copies keep strides, alignment and overlaps. What nothing can write to is not copied."""

    def __init__(self, program: g.Program, tensors: Mapping[str, Tensor]) -> None:
        nodes = list(g.walk(program.graph))
        self.tensors, self._written = dict(tensors), sorted(program.written)
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._outputs: list[Tensor] = []
        used = {g.name(x.args[0]) for x in nodes if x.target in (ops.read, ops.atomic_add)}
        for group in _overlapping(tensors):
            if program.written.isdisjoint(group):
                continue
            self._copy(group)
            if used.isdisjoint(group):
                self._outputs += [self.tensors[name] for name in group if name in self._written]
        floats = {ops.dtype(x) for x in nodes if g.is_tile(x) and ops.dtype(x).is_floating_point}
        self._tolerance = max([_FINEST, *(4 * torch.finfo(dtype).eps for dtype in floats)])

    def _copy(self, group: Mapping[str, Tensor]) -> None:
        first = next(iter(group.values()))
        length = max(x.data_ptr() + span(x) for x in group.values()) - first.data_ptr()
        buffer = first.new_empty(length + _ALIGNMENT, dtype=torch.uint8)
        shift = (first.data_ptr() - buffer.data_ptr()) % _ALIGNMENT
        for name, x in group.items():
            start = (shift + x.data_ptr() - first.data_ptr()) // x.itemsize
            copy = x.new_empty(0).set_(buffer.untyped_storage(), start, x.shape, x.stride())
            self.tensors[name] = copy
            self._copies.append((_bytes(copy), _bytes(x)))

    def reset(self) -> None:
        """Pure outputs are poisoned, so that an earlier result cannot hide a missing store."""
        for copy, original in self._copies:
            copy.copy_(original)
        for output in self._outputs:
            output.fill_(math.nan if output.is_floating_point() else _POISON)

    def results(self) -> dict[str, Tensor]:
        return {name: self.tensors[name].detach().clone() for name in self._written}

    def difference(self, expected: Mapping[str, Tensor]) -> str | None:
        """Says where the results differ by more than the kernel's coarsest dtype explains."""
        for name, wanted in expected.items():
            found = self.tensors[name].detach()
            if wanted.is_floating_point() and wanted.numel():
                largest = float(wanted.nan_to_num(0, 0, 0).abs().max())
                tolerance = self._tolerance, self._tolerance * largest / 4
                right = torch.isclose(found, wanted, *tolerance, equal_nan=True)
            else:
                right = found == wanted
            if wrong := right.numel() - int(right.count_nonzero()):
                return f"{wrong} of {right.numel()} elements of '{name}' differ"
        return None


def _overlapping(tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """Groups whose address ranges overlap, each in order of address."""
    groups: list[dict[str, Tensor]] = []
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda pair: pair[1].data_ptr()):
        if tensor.numel():
            if tensor.data_ptr() >= end:
                groups.append({})
            groups[-1][name] = tensor.detach()
            end = max(end, tensor.data_ptr() + span(tensor))
    return groups


def _bytes(tensor: Tensor) -> Tensor:
    start = int(tensor.storage_offset()) * tensor.itemsize
    empty = tensor.new_empty(0, dtype=torch.uint8)
    return empty.set_(tensor.untyped_storage(), start, (span(tensor),), (1,))
