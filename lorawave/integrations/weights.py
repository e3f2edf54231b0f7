"""A module's weights, and whether the operators take them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from lorawave.ops.arguments import FLOATS

_PLAIN = ("Parameter", "Tensor", "FakeTensor", "FunctionalTensor")
_PLAIN_AT_REST = (*_PLAIN, "DTensor")  # FSDP gathers a weight before its layer runs.


def linear_parameters(linear: Any) -> tuple[Any, Any]:
    held = linear._parameters
    if "weight" in held and "bias" in held:
        return held["weight"], held["bias"]
    return linear.weight, linear.bias


def weight_obstacle(weights: Iterable[Tensor], at_rest: bool) -> str | None:
    plain = _PLAIN_AT_REST if at_rest else _PLAIN
    for tensor in weights:
        if type(tensor) is not nn.Parameter and type(tensor).__name__ not in plain:
            return f"a weight is a {type(tensor).__name__}, which may be quantised or sharded"
        if tensor.dtype not in FLOATS:
            return f"a weight has dtype {tensor.dtype}"
    return None
