"""`routed_experts`: its checks, and its launches forward and backward."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorawave.dispatch import operator
from lorawave.kernels import gates as kernels
from lorawave.kernels.activation import ACTIVATIONS
from lorawave.ops import grouped, packed
from lorawave.ops.arguments import (
    FLOATS,
    check_shape,
    check_tensor,
    invalid,
    number,
    rows,
    with_unit_stride,
)
from lorawave.ops.grouped import Experts, Kept, Routes

_MOST_SLOTS = 1 << 30  # Rows are numbered in 32 bits.


class Gate(NamedTuple):
    """hidden = activation(alpha gate) / alpha (up + shift).

    First, gate is clamped to at most `limit`, and up to that magnitude. They are the two halves of
    a row, or if `interleaved` its even and odd elements.
    """

    activation: str = "silu"
    interleaved: bool = False
    limit: float | None = None
    alpha: float = 1.0
    shift: float = 0.0


SWIGLU = Gate()


def routed_experts(
    x: Tensor,
    expert_ids: Tensor,
    routing_weights: Tensor,
    gate_up: Experts,
    down: Experts,
    *,
    gate: Gate = SWIGLU,
) -> Tensor:
    """For each token, the sum of `routing_weights[c] * down(gate(gate_up(x)))` over its choices.

    `x` is [..., K], and `expert_ids` and `routing_weights` are [..., choices]. An id that names no
    expert adds nothing.
    """
    for name, value, kind in (
        ("gate_up", gate_up, Experts),
        ("down", down, Experts),
        ("gate", gate, Gate),
    ):
        if not isinstance(value, kind):
            raise invalid(name, f"must be an ops.{kind.__name__}, not {type(value).__name__}")
    gate_up = Experts(*gate_up[:4], number("gate_up.scaling", gate_up.scaling), gate_up.packing)
    down = Experts(*down[:4], number("down.scaling", down.scaling), down.packing)
    limit = None if gate.limit is None else number("gate.limit", gate.limit)
    alpha, shift = number("gate.alpha", gate.alpha), number("gate.shift", gate.shift)
    gate = Gate(gate.activation, bool(gate.interleaved), limit, alpha, shift)
    return _experts(Inputs(x, expert_ids, routing_weights, gate_up, down, gate)).y


class Inputs(NamedTuple):
    x: Tensor
    expert_ids: Tensor
    routing_weights: Tensor
    gate_up: Experts
    down: Experts
    gate: Gate


class Results(NamedTuple):
    y: Tensor
    both: Tensor  # Gate and up.
    first: Kept
    last: Kept
    routes: Routes


def _check_layer(name: str, layer: Experts, x: Tensor, **axes: int | None) -> None:
    def check(field: str, **sizes: int | None) -> None:
        check_tensor(f"{name}.{field}", getattr(layer, field), FLOATS, x.device)
        check_shape(f"{name}.{field}", getattr(layer, field), **sizes)

    if layer.packing is None:
        check("weight", **axes)
    else:
        check_shape(f"{name}.weight", layer, **axes)
        packed.check(f"{name}.weight", layer.weight, layer.packing.flat(), x.device)
    count, outputs, inputs = layer.shape
    if layer.bias is not None:
        check("bias", E=count, N=outputs)
    if layer.a is not None or layer.b is not None:
        check("a", E=count, r=None, K=inputs)
        check("b", E=count, N=outputs, r=layer.a.shape[1])  # type: ignore[union-attr]


def _check(given: Inputs) -> None:
    x, ids, weights, gate_up, down, gate = given
    check_tensor("x", x, FLOATS)
    if x.dim() == 0:
        raise invalid("x", "has shape [], but must be [..., K]")
    check_tensor("expert_ids", ids, [torch.int64, torch.int32], x.device)
    check_tensor("routing_weights", weights, FLOATS, x.device)
    if ids.dim() != x.dim() or ids.shape[:-1] != x.shape[:-1] or ids.shape[-1] == 0:
        wanted = ", ".join([*map(str, x.shape[:-1]), "choices > 0"])
        raise invalid("expert_ids", f"has shape {list(ids.shape)}, but must be [{wanted}]")
    if weights.shape != ids.shape:
        raise invalid("routing_weights", "must have the shape of 'expert_ids'")
    if ids.numel() > _MOST_SLOTS:
        raise invalid("expert_ids", "has more than 2**30 elements")
    _check_layer("gate_up", gate_up, x, E=None, N=None, K=x.shape[-1])
    count, both, _ = gate_up.shape
    if count == 0 or both % 2:
        raise invalid("gate_up.weight", "must have an expert, and as many rows for gate as for up")
    _check_layer("down", down, x, E=count, N=x.shape[-1], K=both // 2)
    if down.dtype != gate_up.dtype:
        raise invalid("down.weight", f"has dtype {down.dtype}, but must be {gate_up.dtype}")
    if gate.activation not in ACTIVATIONS:
        known = ", ".join(ACTIVATIONS)
        raise invalid("gate.activation", f"is {gate.activation!r}, but must be one of {known}")
    if gate.alpha == 0 or not (gate.limit is None or gate.limit >= 0):
        raise invalid("gate", "must have an alpha other than 0, and no negative limit")


def _gated(given: Inputs, both: Tensor, routes: Routes) -> tuple[kernels.Gated, Tensor]:
    """With room for the hidden layer."""
    features = given.down.shape[2]
    gated = kernels.Gated(both, routes.shares, *given.gate, int(features))
    return gated, both.new_empty((*both.shape[:2], features))


@operator(
    "routed_experts",
    outputs=["y"],
    unsaved=["y", "expert_ids"],
    autocast=["gate_up.weight", "down.weight"],
    check=_check,
)
def _experts(given: Inputs) -> Results:
    x, ids, weights, gate_up, down, _ = given
    routes = Routes.of(rows(ids), weights, gate_up.shape[0])
    gathered = routes.gather(rows(x), gate_up.dtype)
    both, first = grouped.forward(routes, gathered, gate_up, None)
    gated, h = _gated(given, both, routes)
    kernels.gate_rows(routes.blocks, gated, h)
    results, last = grouped.forward(routes, h, down, routes.shares)
    return Results(routes.add(results, x), both, first, last, routes)


@_experts.backward
def _(given: Inputs, saved: Results, grads: Results, wanted: frozenset[str]) -> dict[str, Any]:
    def fields(owner: str) -> set[str]:
        return {name for name in Experts._fields if f"{owner}.{name}" in wanted}

    x, _, weights, gate_up, down, _ = given
    routes, dtype, found = saved.routes, saved.both.dtype, dict[str, Any]()
    grad = routes.gather(with_unit_stride(rows(grads.y)), dtype)
    last = grouped.Backward(routes, down, saved.last, grad, fields("down"))
    (gated, h), dboth, dweights = _gated(given, saved.both, routes), None, None
    if all(name.startswith("down") for name in wanted):
        kernels.gate_rows(routes.blocks, gated, h)
    else:
        if "routing_weights" in wanted:
            found["routing_weights"] = weights.new_zeros(weights.shape)
            dweights = found["routing_weights"].view(-1)
        kernels.gate_rows_backward(
            routes.blocks,
            gated,
            last.to_input(),
            dboth := torch.empty_like(saved.both),
            h if last.needs_input else None,
            routes.slots,
            dweights,
            None if down.bias is None or dweights is None else kernels.Biased(down.bias, grad),
        )
    found |= {f"down.{k}": y for k, y in last.to_parameters(h, routes.shares).items()}
    if dboth is None:
        return found
    first = grouped.Backward(routes, gate_up, saved.first, dboth, fields("gate_up"))
    if "x" in wanted:
        found["x"] = routes.add(first.to_input(), x)
    gathered = routes.gather(rows(x), dtype) if first.needs_input else None
    return found | {f"gate_up.{k}": y for k, y in first.to_parameters(gathered, None).items()}
