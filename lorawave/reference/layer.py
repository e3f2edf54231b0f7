"""The halves of a transformer layer in plain torch: the twins of `ops.layer`."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lorawave.ops.layer.records import Dropout, Heads, Hidden, Linear, Norm, Output
from lorawave.reference.attend import attention
from lorawave.reference.dropout import dropout
from lorawave.reference.lora import lora_linear
from lorawave.reference.packed import unpacked

ACTIVATIONS: dict[str, Any] = {
    "identity": torch.clone,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


def project_heads(x: Tensor, heads: Heads) -> tuple[Any, Any, Any]:
    z = normalize(x, heads.norm)

    def part(linear: Linear, norm: Norm, turns: bool) -> Tensor | None:
        if linear.weight is None:
            return None
        y = normalize(project(z, linear), norm).unflatten(2, (-1, heads.size)).transpose(1, 2)
        if heads.cos is None or heads.sin is None or not turns:
            return y
        turned, rest = y.tensor_split([heads.cos.shape[2]], 3)
        first, second = turned.chunk(2, 3)
        turned = turned * heads.cos[:, None] + torch.cat([-second, first], 3) * heads.sin[:, None]
        return torch.cat([turned.to(y.dtype), rest], 3)

    q, k = part(heads.q, heads.q_norm, True), part(heads.k, heads.k_norm, True)
    return q, k, part(heads.v, Norm(), False)


def project_output(attended: Tensor, output: Output, residual: Tensor) -> Tensor:
    return _output(attended.transpose(1, 2).flatten(2), output, residual)


def attention_half(
    x: Tensor, heads: Heads, output: Output, source: Tensor | None = None, **options: Any
) -> Tensor:
    if source is None:
        q, k, v = project_heads(x, heads)
    else:
        q = project_heads(x, heads._replace(k=Linear(), v=Linear()))[0]
        _, k, v = project_heads(source, heads._replace(norm=Norm(), q=Linear()))
    return project_output(attention(q, k, v, **options), output, x)


def mlp_half(x: Tensor, hidden: Hidden, output: Output) -> Tensor:
    z, activation = normalize(x, hidden.norm), ACTIVATIONS[hidden.activation]
    up = project(z, hidden.up)
    h = activation(up) if hidden.gate.weight is None else activation(project(z, hidden.gate)) * up
    return _output(_dropout(h, hidden.dropout), output, x)


def _output(h: Tensor, output: Output, residual: Tensor) -> Tensor:
    y = _dropout(project(h, output.linear), output.dropout) * output.scale
    return residual + normalize(y, output.norm)


def _dropout(x: Tensor, how: Dropout) -> Tensor:
    return x if how.seed is None else dropout(x, how.p, how.seed + how.stream)


def project(x: Tensor, linear: Linear) -> Tensor:
    x, how = x.to(linear.dtype), linear.dropout
    weight = unpacked(linear.weight, linear.packing, linear.dtype)
    if linear.a is None or linear.several is not None:
        y = functional.linear(x, weight, None if linear.bias is None else linear.bias.to(x.dtype))
        return y if linear.several is None else y + _several(x, linear, linear.several.spans)
    drops: Any = {} if how.seed is None else {"dropout_p": how.p, "seed": how.seed + how.stream}
    tensors = x, weight, linear.a, linear.b, linear.bias
    return lora_linear(*tensors, scaling=linear.scaling, magnitude=linear.magnitude, **drops)


def _several(x: Tensor, linear: Linear, spans: Tensor | None) -> Tensor:
    a, b = linear.a.to(x.dtype), linear.b.to(x.dtype)
    if spans is not None:
        rank, rows = torch.arange(len(a), device=x.device), x.reshape(len(x), -1, x.shape[-1])
        own = ((rank >= spans[:, :1]) & (rank < spans[:, 1:]))[..., None]
        y = rows @ torch.where(own, a, 0).mT @ torch.where(own, b.T, 0)
        return linear.scaling * y.view(*x.shape[:-1], len(b))
    down = torch.cat([_dropout(x, how) @ a[ranks].T for ranks, how in linear.dropouts()], -1)
    return linear.scaling * (down @ b.T)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    if norm.weight is None:
        return x
    wide = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(-1, (-1, len(norm.weight)))
    if norm.centred:
        wide = wide - wide.mean(-1, keepdim=True)
    wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)
    wide = wide * (norm.weight.to(wide.dtype) + norm.offset)
    return (wide if norm.bias is None else wide + norm.bias).flatten(-2).to(x.dtype)
