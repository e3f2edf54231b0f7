"""What a backward pass is asked for, and has found. Names are paths, as in `heads.q.a`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lorawave.codegen.targets import GPUS
from lorawave.compiled import emulation
from lorawave.kernels.tuning import ATOMIC_RANK
from lorawave.ops.layer.records import Linear
from lorawave.runtime import private


class Gradients:
    """`sums` start at zero. A GPU adds to them from every tile, in no fixed order, which saves it a
    pass over the tokens. They are those of the adapters' B, and of the A of any layer in `and_a`.
    """

    def __init__(
        self, wanted: frozenset[str], linears: Mapping[str, Linear], and_a: str | None = None
    ) -> None:
        self.wanted, self.found = wanted, dict[str, Any].fromkeys(wanted)
        thin = {k: x for k, x in linears.items() if x.a is not None and len(x.a) <= ATOMIC_RANK}
        thin = {k: x for k, x in thin.items() if x.several is None}
        self._summed = {f"{k}.b": x.b for k, x in thin.items()}
        self._summed |= {f"{k}.a": x.a for k, x in thin.items() if k == and_a}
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
