"""A mixture of experts in plain torch."""

from __future__ import annotations

import torch
from torch import Tensor

from lorawave.ops.experts import SWIGLU, Experts, Gate
from lorawave.reference.layer import ACTIVATIONS
from lorawave.reference.packed import unpacked


def routed_experts(
    x: Tensor,
    expert_ids: Tensor,
    routing_weights: Tensor,
    gate_up: Experts,
    down: Experts,
    *,
    gate: Gate = SWIGLU,
) -> Tensor:
    """The twin of `ops.routed_experts`."""
    gate_up, down = _plain(gate_up), _plain(down)
    inputs = x.to(gate_up.weight.dtype).unsqueeze(-2).expand(*expert_ids.shape, -1)
    results = inputs.new_zeros(inputs.shape)
    for expert in range(len(gate_up.weight)):
        chosen = expert_ids == expert
        hidden = _gated(_linear(inputs[chosen], gate_up, expert), gate)
        results[chosen] = _linear(hidden, down, expert).to(results.dtype)
    return (results * routing_weights.unsqueeze(-1)).sum(-2).to(x.dtype)


def _plain(layer: Experts) -> Experts:
    if layer.packing is None:
        return layer
    weight = unpacked(layer.weight, layer.packing.flat(), layer.dtype)
    return layer._replace(weight=weight.view(layer.shape), packing=None)


def _linear(x: Tensor, layer: Experts, expert: int) -> Tensor:
    y = x @ layer.weight[expert].T
    if layer.bias is not None:
        y = y + layer.bias[expert].to(x.dtype)
    if layer.a is not None and layer.b is not None:
        y = y + layer.scaling * (x @ layer.a[expert].T.to(x.dtype) @ layer.b[expert].T.to(x.dtype))
    return y


def _gated(both: Tensor, how: Gate) -> Tensor:
    gate, up = (both[:, ::2], both[:, 1::2]) if how.interleaved else torch.tensor_split(both, 2, 1)
    if how.limit is not None:
        gate, up = gate.clamp(max=how.limit), up.clamp(-how.limit, how.limit)
    return ACTIVATIONS[how.activation](gate * how.alpha) / how.alpha * (up + how.shift)
