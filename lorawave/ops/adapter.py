"""`Lora`, the adapter that a fused projection takes, and its form inside the torch operators."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lorawave.ops import dropout
from lorawave.ops.arguments import FLOATS, check_shape, check_tensor, invalid, number
from lorawave.ops.layer import Dropout, Linear


@dataclass(eq=False)
class Lora:
    """Adds `scaling * dropout(x) @ a.T @ b.T` to a projection. `a` is [r, K] and `b` [N, r].

    With `seed=None`, each call draws a seed from torch's generator.
    """

    a: Tensor
    b: Tensor
    scaling: float = 1.0
    dropout_p: float = 0.0
    seed: int | Tensor | None = None


def checked(name: str, lora: Any, weight: Tensor, outputs: int) -> Linear:
    """The adapter alone, with its seed drawn."""
    if lora is None:
        return Linear()
    if not isinstance(lora, Lora):
        raise invalid(name, f"must be an ops.Lora or None, not {type(lora).__name__}")
    check_tensor(f"{name}.a", lora.a, FLOATS, weight.device)
    check_shape(f"{name}.a", lora.a, r=None, K=weight.shape[1])
    check_tensor(f"{name}.b", lora.b, FLOATS, weight.device)
    check_shape(f"{name}.b", lora.b, N=outputs, r=lora.a.shape[0])
    scaling = number(f"{name}.scaling", lora.scaling)
    p = dropout.probability(f"{name}.dropout_p", lora.dropout_p)
    seed = dropout.seed_tensor(lora.seed, weight.device) if p > 0 else None
    return Linear(None, None, lora.a, lora.b, scaling, Dropout(seed, 0, p))
