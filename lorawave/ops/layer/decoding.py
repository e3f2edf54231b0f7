"""Attention's half of a layer for one token after a cache, as one operator."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorawave.dispatch import operator
from lorawave.dsl.errors import DerivativeError
from lorawave.kernels.cache import Turn, append
from lorawave.ops import attend, attention_op
from lorawave.ops.arguments import check_shape, check_tensor
from lorawave.ops.layer import attention, checks
from lorawave.ops.layer import heads as projections
from lorawave.ops.layer.records import Heads, Output


def decoding_half(
    x: Tensor, heads: Heads, output: Output, keys: Tensor, values: Tensor, **options: Any
) -> Tensor:
    """`attention_half` of one token for each sequence, after those in a cache.

    The token's key and value are written to `keys` and `values`, at the tensor `query_offset`.
    Beyond that they hold zeros, which need no hiding.
    """
    if torch.is_grad_enabled():
        raise DerivativeError("decoding_half has no gradient, so call it under torch.no_grad().")
    how = attend.prepared((*checks.scores(x, heads, x)[:3], keys.shape[2]), x.device, **options)
    return _decode.first(Inputs(x, heads, output, keys, values, how))


class Inputs(NamedTuple):
    x: Tensor
    heads: Heads
    output: Output
    keys: Tensor
    values: Tensor
    attention: attention_op.Inputs


class Results(NamedTuple):
    y: Tensor


def _check(given: Inputs) -> None:
    x, heads, output, keys, values, how = given
    attention.check(attention.Inputs(x, heads, output, None, how))
    check_shape("x", x, B=None, S=1, E=None)
    groups = heads.k.shape[0] // heads.size
    for name, cache in (("keys", keys), ("values", values)):
        check_tensor(name, cache, [heads.k.dtype], x.device)
        check_shape(name, cache, B=len(x), Hkv=groups, Sk=keys.shape[2], D=heads.size)


@operator("decoding_half", autocast=attention.WEIGHTS, check=_check)
def _decode(given: Inputs) -> Results:
    x, heads, output, keys, values, how = given
    q, k, v = projections.forward(x, heads._replace(cos=None, sin=None))[:3]
    turn = None
    if heads.cos is not None and heads.sin is not None:
        cos, sin = (table[:, 0].expand(len(x), -1) for table in (heads.cos, heads.sin))
        both = q, (q := torch.empty_like(q))
        turn = Turn(cos, sin, *(y[:, :, 0].unflatten(1, (k.shape[1], -1)) for y in both))
    append(k[:, :, 0], v[:, :, 0], how.stored_offset, keys, values, turn)
    how = how._replace(q=q, k=keys, v=values, passes_over=how.left is not None)
    attended = attention_op.attend.forward(how).out
    return Results(attention.end.forward(attention.EndInputs(attended, output, x)).y)
