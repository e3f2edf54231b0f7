"""How to make logits that were not made: a head's operands, and torch's ops since.

A recipe gives the values themselves, and while its ops are those that models apply between their
head and their loss, also the same logits in the words of `ops.loss`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from lorawave.ops.arguments import FLOATS
from lorawave.ops.loss import Logits

aten = torch.ops.aten

_RESHAPES = aten.view.default, aten._unsafe_view.default
VIEWS = *_RESHAPES, aten.slice.Tensor, aten.alias.default, aten.detach.default
_PICKS = aten.slice.Tensor, aten.index.Tensor
_SCALES = {aten.mul.Tensor: 1, aten.div.Tensor: -1}  # The factor's power.
_PLAIN_COPY = {"layout": torch.strided, "memory_format": torch.contiguous_format}

NODES = frozenset(
    f"{name}Backward0"
    for name in ("View", "UnsafeView", "Slice", "Alias", "Index", "Mul", "Div", "Tanh")
) | {"ToCopyBackward0", "CloneBackward0"}
"""What autograd records for the ops that a recipe follows."""


class Operands(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    down: Tensor | None = None
    b: Tensor | None = None


class Step(NamedTuple):
    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    like: Tensor  # Its result, on the meta device.

    def __call__(self, logits: Tensor) -> Tensor:
        result = self.op(logits, *self.args, **self.kwargs)
        return result if self.op in VIEWS else result.contiguous()


def follow(like: Tensor, device: torch.device, op: Any, args: Any, kwargs: Any) -> Step | None:
    """The step for `op(logits, *args, **kwargs)`, if it keeps each token's logits together."""
    shape, dtype = tuple(like.shape), like.dtype
    if op in VIEWS:
        result = op(like, *args, **kwargs)
        whole = result.dim() and result.shape[-1] == shape[-1]
        return Step(op, args, kwargs, result) if whole else None
    if op is aten.index.Tensor and len(args[0]) == 1 and args[0][0].dim() < len(shape):
        args = ([args[0][0].clone()],)
        shape = (*op(torch.empty(shape[:-1], device=device), *args).shape, shape[-1])
    elif op in _SCALES:
        if type(args[0]) not in (int, float) or not 0 < args[0] < math.inf:
            return None
    elif op is aten._to_copy.default or op is aten.clone.default:
        dtype = kwargs.get("dtype", dtype)
        plain = _PLAIN_COPY | {"dtype": dtype, "device": device}
        if dtype not in FLOATS or any(plain.get(name) != x for name, x in kwargs.items()):
            return None
    elif op is not aten.tanh.default:
        return None
    return Step(op, args, kwargs, torch.empty(shape, dtype=dtype, device="meta"))


def values(operands: Operands, steps: Sequence[Step]) -> Tensor:
    x, weight, bias, down, b = operands
    with torch.autocast(x.device.type, enabled=False):
        logits = linear(x, weight, bias)
        if down is not None and b is not None:
            logits = logits + linear(down, b)
        for step in steps:
            logits = step(logits)
    return logits


def for_loss(operands: Operands, steps: Sequence[Step]) -> Logits | None:
    """Steps that move tokens move the rows of `x` instead. None for more than one `tanh`."""
    x, weight, bias, down, b = operands
    factors = [1.0]  # Before each `tanh`, and after the last.
    for step in steps:
        if step.op in _SCALES:
            factors[-1] *= step.args[0] ** _SCALES[step.op]
        elif step.op is aten.tanh.default:
            factors.append(1.0)
        elif x.shape[:-1] != step.like.shape[:-1] or step.op is aten.index.Tensor:
            x, down = _moved(x, step), None if down is None else _moved(down, step)
    if len(factors) > 2:
        return None
    scale, softcap = math.prod(factors), factors[1] if factors[1:] else None
    return Logits(x, weight, bias, down, b, None if math.isclose(scale, 1) else scale, softcap)


def _moved(rows: Tensor, step: Step) -> Tensor:
    if step.op in _PICKS:
        return step.op(rows, *step.args, **step.kwargs)
    return rows.reshape(*step.like.shape[:-1], rows.shape[-1])
