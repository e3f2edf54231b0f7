"""`linear_cross_entropy`: its checks, and what is left for its backward pass.

The logits exist once, in the forward pass, so that pass also takes the gradients as far as it can
without the loss's own. The backward pass only scales them. A head that trains under
`reduction="none"` is the exception: its gradient weighs the tokens, and needs the logits again.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorawave import jit
from lorawave.dispatch import operator
from lorawave.kernels import loss as kernels
from lorawave.ops.arguments import (
    FLOATS,
    check_shape,
    check_tensor,
    integer,
    invalid,
    number,
    rows,
)
from lorawave.ops.loss_sweep import FACTORS, Swept, sweep
from lorawave.runtime import private
from lorawave.runtime.binding import unreadable

REDUCTIONS = "mean", "sum", "none"
_DIFFERENTIABLE = "x", "down", "weight", "b", "bias"


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    softcap: float | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(x, weight, bias).float(), target)`, without all the logits at once.

    `x` is [..., K], `weight` [V, K], `target` [...] and `bias` [V]. With `softcap`, the logits are
    `softcap * tanh(logits / softcap)`. A target outside the vocabulary raises on the CPU. Elsewhere
    that would wait for the device, so the token's loss and gradients are NaN.
    """
    return head_loss(Logits(x, weight, bias, softcap=softcap), target, ignore_index, reduction)


class Logits(NamedTuple):
    """`softcap * tanh(scale * (x @ weight.T + down @ b.T + bias) / softcap)`."""

    x: Tensor
    weight: Tensor
    bias: Any = None
    down: Any = None
    b: Any = None
    scale: float | None = None
    softcap: float | None = None


def head_loss(logits: Logits, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    """`linear_cross_entropy` for any model's head, which may have an adapter and a scale."""
    if reduction not in REDUCTIONS:
        raise invalid("reduction", f"is {reduction!r}, but must be 'mean', 'sum' or 'none'")
    if logits.softcap is not None:
        logits = logits._replace(softcap=(softcap := number("softcap", logits.softcap)))
        if not 0 < softcap < math.inf:
            raise invalid("softcap", f"is {softcap}, but must be positive and finite, or None")
    ignore_index = integer("ignore_index", ignore_index)
    loss = _loss(Inputs(*logits, target, ignore_index, reduction)).loss
    if not torch.compiler.is_compiling() and target.is_cpu:
        _check_targets(target, logits.weight.shape[0], ignore_index)
    return loss


def _check_targets(target: Tensor, words: int, ignore_index: int) -> None:
    if private.watched() or private.transformed() or jit.interceptor.get() or unreadable(target):
        return
    if len(bad := target[((target < 0) | (target >= words)) & (target != ignore_index)]):
        problem = f"holds {int(bad[0])}, which is neither in [0, {words}) nor ignore_index"
        raise invalid("target", f"{problem} ({ignore_index})")


class Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Any
    down: Any
    b: Any
    scale: float | None
    softcap: float | None
    target: Tensor
    ignore_index: int
    reduction: str


class Results(NamedTuple):
    loss: Tensor
    seen: Tensor  # How many tokens count, up to each
    counted: Tensor  # and in all.
    dx: Tensor | None
    ddown: Tensor | None
    dweight: Tensor | None
    db: Tensor | None
    dbias: Tensor | None


def _check(given: Inputs) -> None:
    x, weight, target = given.x, given.weight, given.target
    check_tensor("x", x, FLOATS)
    if x.dim() == 0:
        raise invalid("x", "has shape [], but must be [..., K]")
    check_tensor("weight", weight, [x.dtype], x.device)
    check_shape("weight", weight, V=None, K=x.shape[-1])
    if not 0 < weight.shape[0] <= kernels.MOST_WORDS:
        raise invalid("weight", f"has {weight.shape[0]} rows, but must have from 1 to 2^28")
    check_tensor("target", target, [torch.int64, torch.int32], x.device)
    if target.shape != x.shape[:-1]:
        problem = f"has shape {list(target.shape)}, but must be {list(x.shape[:-1])}"
        raise invalid("target", f"{problem}: one class for each row of x")
    if given.bias is not None:
        check_tensor("bias", given.bias, FLOATS, x.device)
        check_shape("bias", given.bias, V=weight.shape[0])


def _sweep(
    given: Inputs, seen: Tensor, count: Tensor, wanted: Collection[str], grad: Tensor | None = None
) -> Swept:
    x = rows(given.x)
    tokens = kernels.Packed._make([x, x[:, :0] if given.down is None else rows(given.down)])
    head = kernels.Head._make([given.weight, given.b, given.bias, given.scale, given.softcap])
    target = given.target.reshape(-1)
    return sweep(tokens, head, target, seen, count, given.ignore_index, wanted, grad)


def _divisor(given: Inputs, count: Tensor) -> kernels.Divisor:
    return kernels.Divisor._make([count, int(given.reduction == "mean")])


@operator(
    "linear_cross_entropy",
    outputs=["loss"],
    unsaved=["loss"],
    autocast=["x", "weight", "down", "b"],
    check=_check,
)
def _loss(given: Inputs, wanted: frozenset[str]) -> Results:
    x, each = given.x, given.reduction == "none"
    seen = torch.ne(given.target.reshape(-1), given.ignore_index).cumsum(0, dtype=torch.int32)
    count = x.new_empty((), dtype=torch.int32)
    losses, found = _sweep(given, seen, count, wanted & FACTORS.keys() if each else wanted)
    loss = x.new_empty(given.target.shape if each else (), dtype=torch.float32)
    if each:
        kernels.loss_unpack(
            losses[:, None], seen, None, _divisor(given, count), loss.view(-1)[:, None]
        )
    else:
        kernels.loss_sum(losses, _divisor(given, count), loss)
    return Results(loss, seen, count, *map(found.get, _DIFFERENTIABLE))


@_loss.backward
def _(given: Inputs, results: Results, grads: Results, wanted: frozenset[str]) -> dict[str, Tensor]:
    seen, divisor = results.seen, _divisor(given, results.counted)
    grad = grads.loss.reshape(-1).expand(seen.shape)
    early = {name: x for name, x in zip(_DIFFERENTIABLE, results[3:]) if x is not None}
    late: dict[str, Tensor] = {}
    if missing := wanted - early.keys():
        kernels.loss_pack_gradient(grad, seen, divisor, packed := grad.new_empty(seen.shape))
        late = _sweep(given, seen, torch.empty_like(results.counted), missing, packed).gradients
    found = {}
    for name in sorted(wanted):
        like = getattr(given, name)
        if name in FACTORS:
            found[name] = like.new_empty(like.shape)
            kernels.loss_unpack((early | late)[name], seen, grad, divisor, rows(found[name]))
        elif name in early:
            found[name] = like.new_empty(like.shape)
            kernels.loss_scale(early[name].view(-1), grads.loss, divisor, found[name].view(-1))
        else:
            found[name] = late[name].to(like.dtype)
    return found
