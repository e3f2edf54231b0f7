"""`fused_qkv_projection`: its checks, and its launches forward and backward."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorawave.dispatch import operator
from lorawave.kernels.adapters import Setting, stacked_down, stacked_up
from lorawave.kernels.heads import split_heads
from lorawave.kernels.tuning import LONG_SEQUENCE
from lorawave.ops import heads, sums
from lorawave.ops.adapter import Adapter, Lora, checked
from lorawave.ops.arguments import (
    FLOATS,
    check_shape,
    check_tensor,
    empty_thin,
    integer,
    invalid,
    rows,
    with_unit_stride,
)

_PARTS = "q", "k", "v"


def fused_qkv_projection(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    *,
    lora: Sequence[Lora | None] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`x @ weight.T + bias` as contiguous q [B, H, S, D], and k and v [B, Hkv, S, D].

    `x` is [B, S, E]. The rows of `weight` are q's heads, then k's, then v's. `lora` has an adapter,
    or None, for each of the three.
    """
    named = {"num_heads": num_heads, "num_kv_heads": num_kv_heads, "head_dim": head_dim}
    for name, value in named.items():
        if integer(name, value) < 1:
            raise invalid(name, f"must be positive, not {value}")
    sizes = [integer(name, value) for name, value in named.items()]
    widths = _widths(sizes)
    check_tensor("x", x, FLOATS)
    check_shape("x", x, B=None, S=None, E=None)
    check_tensor("weight", weight, FLOATS, x.device)
    outputs = {"(num_heads + 2 num_kv_heads) head_dim": sum(widths)}
    check_shape("weight", weight, **outputs, E=x.shape[2])
    if bias is not None:
        check_tensor("bias", bias, FLOATS, x.device)
        check_shape("bias", bias, **outputs)
    lora = (None,) * 3 if lora is None else lora
    if not isinstance(lora, (tuple, list)) or len(lora) != 3:
        raise invalid("lora", "must be None, or an ops.Lora or None for each of q, k and v")
    three = [checked(f"lora[{n}]", lora[n], weight, widths[n]) for n in range(3)]
    found = _project(Inputs(x, weight, bias, three[0], three[1], three[2], tuple(sizes)))
    return found.q, found.k, found.v


def _widths(sizes: Sequence[int]) -> list[int]:
    return [sizes[0] * sizes[2], sizes[1] * sizes[2], sizes[1] * sizes[2]]


class Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Any
    q: Adapter
    k: Adapter
    v: Adapter
    sizes: tuple[int, ...]  # The numbers of heads and of key heads, and a head's size.

    @property
    def adapters(self) -> dict[int, Adapter]:
        """Those that are there, by their part's number."""
        return {n: each for n, each in enumerate((self.q, self.k, self.v)) if each.a is not None}

    @property
    def settings(self) -> list[Setting]:
        return [Setting._make((each.factor, *each.drop)) for each in self.adapters.values()]


class Results(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    down: Tensor  # The adapters' scaled thin activations, as [tokens, adapters, padded rank].


def _stacked_a(given: Inputs, down: Tensor) -> Tensor:
    stacked = down.new_zeros((*down.shape[1:], given.x.shape[2]))
    for j, adapter in enumerate(given.adapters.values()):
        stacked[j, : adapter.a.shape[0]] = adapter.a
    return stacked


def _block_diagonal_b(given: Inputs, down: Tensor) -> Tensor:
    """With it, all the adapters are one product, also in a tile that straddles two parts."""
    blocks = down.new_zeros((given.weight.shape[0], *down.shape[1:]))
    parts = blocks.split(_widths(given.sizes))
    for j, (part, adapter) in enumerate(given.adapters.items()):
        parts[part][:, j, : adapter.b.shape[1]] = adapter.b
    return blocks.flatten(1)


@operator(
    "qkv_projection",
    outputs=_PARTS,
    unsaved=_PARTS,
    autocast=["x", "weight"],
    check=lambda given: check_tensor("weight", given.weight, [given.x.dtype]),
)
def _project(given: Inputs) -> Results:
    x, (count, kv_count, size), adapters = given.x, given.sizes, list(given.adapters.values())
    q, k, v = (x.new_empty((x.shape[0], n, x.shape[1], size)) for n in (count, kv_count, kv_count))
    rank = functools.reduce(torch.sym_max, [each.a.shape[0] for each in adapters], 0)
    down = empty_thin(x, math.prod(x.shape[:2]), len(adapters), rank=rank)
    x, b = rows(x), None
    if down.numel():
        stacked_down(x, _stacked_a(given, down), down, *given.settings)
        b = _block_diagonal_b(given, down)
    long = q.shape[2] % LONG_SEQUENCE == 0
    split_heads(x, given.weight, down.flatten(1), b, given.bias, q, k, v, size, long)
    return Results(q, k, v, down)


def _input_gradient(given: Inputs, grads: Sequence[Tensor], ddown: Tensor) -> Tensor:
    dx, thin, adapters = given.x.new_empty(given.x.shape), ddown.flatten(1), given.adapters.values()
    a = _stacked_a(given, ddown).permute(2, 0, 1) if ddown.numel() else None
    if a is not None and any(adapter.seed is not None for adapter in adapters):
        stacked_up(ddown, a, rows(dx), *given.settings)
        heads.merge(grads, given.weight.T, thin[:, :0], None, None, rows(dx), rows(dx))
    else:
        a = a if a is None else a.flatten(1)
        heads.merge(grads, given.weight.T, thin, a, None, None, rows(dx))
    return dx


def _bias_gradient(grads: Sequence[Tensor], x: Tensor, bias: Tensor, widths: list[int]) -> Tensor:
    """A sum over tokens is a product with a column of ones."""
    ones = x.new_ones((x.shape[0], 8))
    partial, size = sums.empty_slabs(bias, x.shape[0], widths[1])
    for grad, part in zip(grads, partial.split(widths, 1)):
        heads.gradient(grad, ones, part[..., None], size)
    return sums.total(partial, bias)


@_project.backward
def _(given: Inputs, results: Results, found: Results, wanted: frozenset[str]) -> dict[str, Tensor]:
    x, widths, (batch, length, _) = rows(given.x), _widths(given.sizes), given.x.shape
    grads = heads.as_one_sequence(
        *(
            x.new_zeros((batch, count, length, given.sizes[2]))
            if g is None
            else with_unit_stride(g)
            for g, count in zip(found, (given.sizes[0], given.sizes[1], given.sizes[1]))
        )
    )
    ddown, result = torch.empty_like(results.down), {}
    for j, (part, adapter) in enumerate(given.adapters.items()):
        name = _PARTS[part]
        if wanted & {"x", f"{name}.a"}:
            heads.project_down(grads[part], adapter.b.T, ddown[:, j], adapter.factor)
        if f"{name}.a" in wanted:
            result[f"{name}.a"] = sums.gradient_of_a(adapter.a, x, ddown[:, j], adapter.drop)
        if f"{name}.b" in wanted:
            partial, size = sums.empty_slabs(adapter.b, x.shape[0], widths[part])
            heads.gradient(grads[part], results.down[:, j], partial, size)
            result[f"{name}.b"] = sums.total(partial, adapter.b)
    if "x" in wanted:
        result["x"] = _input_gradient(given, grads, ddown)
    if "weight" in wanted:
        result["weight"] = given.weight.new_empty(given.weight.shape)
        for grad, part in zip(grads, result["weight"].split(widths)):
            heads.gradient(grad, x, part[None], None)
    if "bias" in wanted:
        result["bias"] = _bias_gradient(grads, x, given.bias, widths)
    return result
