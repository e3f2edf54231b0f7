"""Checks that a layer's parts fit each other. Errors name a part by its path."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lorawave.kernels.activation import ACTIVATIONS
from lorawave.ops import dropout, packed
from lorawave.ops.arguments import FLOATS, check_shape, check_tensor, invalid
from lorawave.ops.layer.records import Dropout, Heads, Hidden, Linear, Norm, Output


def _tensor(name: str, value: Tensor, x: Tensor, **axes: int | None) -> None:
    check_tensor(name, value, FLOATS, x.device)
    check_shape(name, value, **axes)


def _dropout(name: str, how: Dropout, x: Tensor) -> None:
    seed: Any = how.seed
    if dropout.probability(f"{name}.p", how.p) > 0 or seed is not None:
        check_tensor(f"{name}.seed", seed, [torch.int64], x.device)
        check_shape(f"{name}.seed", seed)


def weight(name: str, linear: Linear, x: Tensor, **axes: int | None) -> None:
    if linear.packing is None:
        check_tensor(name, linear.weight, FLOATS, x.device)
    else:
        packed.check(name, linear.weight, linear.packing, x.device)
    check_shape(name, linear, **axes)


def _alike(name: str, linear: Linear, like: Linear) -> None:
    if linear.weight is None:
        check_tensor(f"{name}.weight", None, FLOATS)
    if linear.dtype != like.dtype:
        raise invalid(f"{name}.weight", f"has dtype {linear.dtype}, but must be {like.dtype}")


def _linear(name: str, linear: Linear, x: Tensor, features: int, like: Linear | None) -> int:
    """Gives the features out. The weight has the dtype and shape of any `like`."""
    like = None if like is None or like.weight is None else like
    weight(f"{name}.weight", linear, x, N=None if like is None else like.shape[0], K=features)
    _alike(name, linear, like or linear)
    outputs = linear.shape[0]
    if linear.bias is not None:
        _tensor(f"{name}.bias", linear.bias, x, N=outputs)
    if linear.magnitude is not None:
        _tensor(f"{name}.magnitude", linear.magnitude, x, N=outputs)
    if linear.a is not None or linear.b is not None or linear.magnitude is not None:
        _tensor(f"{name}.a", linear.a, x, r=None, K=features)
        _tensor(f"{name}.b", linear.b, x, N=outputs, r=linear.a.shape[0])
        _dropout(f"{name}.dropout", linear.dropout, x)
        several(f"{name}.several", linear, x)
    return outputs


def several(name: str, linear: Linear, x: Tensor) -> None:
    if linear.several is None:
        return
    ranks, ps, spans = linear.several
    if linear.magnitude is not None or (spans is None) == (linear.dropout.seed is None):
        raise invalid(name, "needs either spans or a dropout's seed, and no magnitude")
    if spans is not None:
        check_tensor(f"{name}.spans", spans, [torch.int32], x.device)
        if x.dim() < 2 or spans.shape != (x.shape[0], 2) or x.shape[0] == 0:
            raise invalid(f"{name}.spans", "must have two ranks for each of the input's sequences")
    elif not ranks or len(ranks) != len(ps or ()) or sum(ranks) != linear.a.shape[0]:
        raise invalid(name, "must have ranks that add up to the adapter's, and a dropout for each")


def _norm(name: str, norm: Norm, x: Tensor, features: int) -> None:
    if norm.weight is not None or norm.bias is not None:
        _tensor(f"{name}.weight", norm.weight, x, K=None)
        if (size := norm.weight.shape[0]) == 0 or features % size:
            raise invalid(f"{name}.weight", f"has {size} elements, which must divide {features}")
    if norm.bias is not None:
        _tensor(f"{name}.bias", norm.bias, x, K=norm.weight.shape[0])


def _input(x: Tensor) -> None:
    check_tensor("x", x, FLOATS)
    if x.dim() == 0:
        raise invalid("x", "has shape [], but must be [..., E]")


def normed(x: Tensor, given: Norm) -> None:
    _input(x)
    check_tensor("norm.weight", given.weight, FLOATS)
    _norm("norm", given, x, x.shape[-1])


def hidden(x: Tensor, given: Hidden) -> int:
    """Gives its features."""
    _input(x)
    if given.activation not in ACTIVATIONS:
        known = ", ".join(ACTIVATIONS)
        raise invalid("hidden.activation", f"is {given.activation!r}, but must be one of {known}")
    _norm("hidden.norm", given.norm, x, x.shape[-1])
    _dropout("hidden.dropout", given.dropout, x)
    features = _linear("hidden.up", given.up, x, x.shape[-1], None)
    if given.gate.weight is not None:
        _linear("hidden.gate", given.gate, x, x.shape[-1], given.up)
    return features


def output(given: Output, features: int, residual: Tensor) -> None:
    _linear("output.linear", given.linear, residual, features, None)
    check_shape("output.linear.weight", given.linear, E=residual.shape[-1], K=features)
    _dropout("output.dropout", given.dropout, residual)
    _norm("output.norm", given.norm, residual, residual.shape[-1])


def merged(attended: Tensor, given: Output, residual: Tensor) -> None:
    _tensor("attended", attended, attended, B=None, H=None, S=None, D=None)
    _tensor("residual", residual, attended, B=attended.shape[0], S=attended.shape[2], E=None)
    output(given, attended.shape[1] * attended.shape[3], residual)


def heads(x: Tensor, given: Heads) -> None:
    _tensor("x", x, x, B=None, S=None, E=None)
    _norm("heads.norm", given.norm, x, x.shape[2])
    parts = ("q", given.q, given.q_norm), ("k", given.k, given.k_norm), ("v", given.v, Norm())
    present = [part for part in parts if part[1].weight is not None]
    if not present:
        raise invalid("heads", "has no weight for q, k or v")
    for name, linear, norm in present:
        features = _linear(f"heads.{name}", linear, x, x.shape[2], given.k if name == "v" else None)
        _alike(f"heads.{name}", linear, present[0][1])
        if given.size <= 0 or features % given.size:
            raise invalid("heads.size", f"is {given.size}, which must divide {name}'s {features}")
        _norm(f"heads.{name}_norm", norm, x, features)
    if given.cos is not None or given.sin is not None:
        _tables(x, given.cos, given.sin, given.size)


def _tables(x: Tensor, cos: Any, sin: Any, size: int) -> None:
    for name, table in (("heads.cos", cos), ("heads.sin", sin)):
        _tensor(name, table, x, B=None, S=x.shape[1], rotated=None)
        if table.requires_grad and torch.is_grad_enabled():
            raise invalid(name, "requires a gradient, which the rotary embedding does not give")
        batch, _, turned = table.shape
        if batch not in (1, x.shape[0]) or turned % 2 or not 0 < turned <= size:
            wanted = f"[1 or {x.shape[0]}, {x.shape[1]}, an even number up to {size}]"
            raise invalid(name, f"has shape {list(table.shape)}, but must be {wanted}")
    if cos.shape != sin.shape:
        raise invalid("heads.sin", "must have the shape of 'heads.cos'")


def scores(x: Tensor, given: Heads, source: Tensor) -> tuple[int, int, int, int]:
    """The shape of attention's scores."""
    try:
        (batch, queries, _), (others, keys, _) = x.shape, source.shape
        count = given.q.shape[0] // given.size
    except (AttributeError, ValueError, ZeroDivisionError):
        raise invalid(
            "x", "and any source must be [B, S, E], with a weight and a size for q"
        ) from None
    if others != batch:
        raise invalid("source", f"has {others} sequences, but 'x' has {batch}")
    return batch, count, queries, keys


def attends(given: Heads) -> None:
    for name, linear in (("k", given.k), ("v", given.v)):
        _alike(f"heads.{name}", linear, given.q)
    count, groups = (x.shape[0] // given.size for x in (given.q, given.k))
    if groups == 0 or count % groups:
        raise invalid("heads.k", f"has {groups} heads, which must divide the {count} of 'heads.q'")
