"""`fused_qkv_projection`: its checks, and its launches forward and backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorawave.dispatch import operator
from lorawave.kernels.heads import split_heads
from lorawave.kernels.linear import Up
from lorawave.kernels.tuning import LONG_SEQUENCE
from lorawave.ops import heads, sums
from lorawave.ops.adapter import Lora, checked
from lorawave.ops.arguments import (
    FLOATS,
    check_shape,
    check_tensor,
    integer,
    invalid,
    rows,
    with_unit_stride,
)
from lorawave.ops.layer import Kept, Linear, linears
from lorawave.ops.layer.gradients import Gradients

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
    q: Linear  # These have only the adapters.
    k: Linear
    v: Linear
    sizes: tuple[int, ...]  # The numbers of heads and of key heads, and a head's size.


class Results(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    q_kept: Kept
    k_kept: Kept
    v_kept: Kept


def _empty_heads(given: Inputs) -> list[Tensor]:
    (batch, length, _), (count, kv_count, size) = given.x.shape, given.sizes
    return [given.x.new_empty((batch, n, length, size)) for n in (count, kv_count, kv_count)]


def _as_one(given: Inputs, downs: Sequence[Any]) -> Up | None:
    """With a block-diagonal B they are one product, also in a tile that straddles two parts."""
    if not (present := [x for x in downs if x is not None]):
        return None
    down, first = torch.cat(present, 1), 0
    b = down.new_zeros((given.weight.shape[0], down.shape[1]))
    for part, adapter, own in zip(b.split(_widths(given.sizes)), given[3:6], downs):
        if own is not None:
            part[:, first : first + adapter.b.shape[1]] = adapter.b
            first += own.shape[1]
    return Up(down, b)


@operator(
    "qkv_projection",
    outputs=_PARTS,
    unsaved=_PARTS,
    autocast=["x", "weight"],
    check=lambda given: check_tensor("weight", given.weight, [given.x.dtype]),
)
def _project(given: Inputs) -> Results:
    x, parts, long = rows(given.x), _empty_heads(given), given.x.shape[1] % LONG_SEQUENCE == 0
    kept = linears.thin(x, given[3:6])
    adapters = _as_one(given, [each.down for each in kept])
    split_heads(x, given.weight, adapters, given.bias, *parts, given.sizes[2], long)
    return Results._make([*parts, *kept])


@_project.backward
def _(given: Inputs, results: Results, found: Results, wanted: frozenset[str]) -> dict[str, Any]:
    x, widths = rows(given.x), _widths(given.sizes)
    parts = zip(_PARTS, given[3:6], given.weight.split(widths))
    named = {name: adapter._replace(weight=weight) for name, adapter, weight in parts}
    grads = [
        heads.matrix(like.zero_() if grad is None else with_unit_stride(grad))
        for grad, like in zip(found[:3], _empty_heads(given))
    ]
    book = Gradients(wanted)
    layers = linears.Backward(book, named, results[3:], grads)
    with heads.in_place():
        if "x" in wanted:
            book.found["x"] = dx = x.new_empty(given.x.shape)
            layers.to_input(rows(dx))
        layers.to_parameters(x)
        if "weight" in wanted:
            book.found["weight"] = dw = x.new_empty(given.weight.shape)
            for grad, part in zip(grads, dw.split(widths)):
                linears.product(grad.T, Linear(x.T), Kept(), part)
        if "bias" in wanted:
            each = map(sums.gradient_of_bias, given.bias.split(widths), grads)
            book.found["bias"] = torch.cat(list(each))
    return book.finished()
