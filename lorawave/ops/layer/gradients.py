"""What a backward pass is asked for, and has found. Names are paths, as in `heads.q.a`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lorawave.codegen.targets import GPUS
from lorawave.compiled import emulation
from lorawave.runtime import private


class Gradients:
    """`sums` start at zero, and a GPU adds to them from every tile, in no fixed order. They are
    those among `summed` that are wanted, each of its tensor's shape.
    """

    def __init__(self, wanted: frozenset[str], summed: Mapping[str, Tensor] | None = None) -> None:
        self.wanted, self.found = wanted, dict[str, Any].fromkeys(wanted)
        self._summed = summed or {}
        self.sums = {
            name: x.new_empty(x.shape, dtype=torch.float32)
            for name, x in self._summed.items()
            if name in wanted and may_use_atomics(x)
        }
        if self.sums:
            private.zero_all(list(self.sums.values()))

    def wants(self, owner: str, *fields: str) -> bool:
        return any(f"{owner}.{field}" in self.wanted for field in fields)

    def finished(self) -> dict[str, Any]:
        return self.found | {k: x.to(self._summed[k].dtype) for k, x in self.sums.items()}


def may_use_atomics(x: Tensor) -> bool:
    on_gpu = x.is_cuda or emulation.target in GPUS
    return on_gpu and not torch.are_deterministic_algorithms_enabled()
