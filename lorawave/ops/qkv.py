"""`fused_qkv_projection`: its checks, its torch operators, and the launches behind them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorawave.kernels.adapters import stacked_down, stacked_up
from lorawave.kernels.heads import split_heads
from lorawave.kernels.tuning import LONG_SEQUENCE
from lorawave.ops import dropout, heads, sums
from lorawave.ops.adapter import Lora, checked
from lorawave.ops.arguments import (
    FLOATS,
    autocast,
    check_shape,
    check_tensor,
    integer,
    invalid,
    padded_rank,
    rows,
    scattered,
    with_unit_stride,
)

_TENSORS = 12  # The operators' inputs start with x, weight, bias, three A, three B and three seeds.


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
    x, weight = autocast(x), autocast(weight)
    named = {"num_heads": num_heads, "num_kv_heads": num_kv_heads, "head_dim": head_dim}
    for name, value in named.items():
        if integer(name, value) < 1:
            raise invalid(name, f"must be positive, not {value}")
    sizes = [integer(name, value) for name, value in named.items()]
    widths = _widths(sizes)
    check_tensor("x", x, FLOATS)
    check_shape("x", x, B=None, S=None, E=None)
    check_tensor("weight", weight, [x.dtype], x.device)
    outputs = {"(num_heads + 2 num_kv_heads) head_dim": sum(widths)}
    check_shape("weight", weight, **outputs, E=x.shape[2])
    if bias is not None:
        check_tensor("bias", bias, FLOATS, x.device)
        check_shape("bias", bias, **outputs)
    lora = (None,) * 3 if lora is None else lora
    if not isinstance(lora, (tuple, list)) or len(lora) != 3:
        raise invalid("lora", "must be None, or an ops.Lora or None for each of q, k and v")
    a, b, seeds, scalings, ps = zip(
        *[checked(f"lora[{n}]", lora[n], weight, widths[n]) for n in range(3)]
    )
    q, k, v, _ = _forward(x, weight, bias, *a, *b, *seeds, list(scalings), list(ps), sizes)
    return q, k, v


def _widths(sizes: Sequence[int]) -> list[int]:
    return [sizes[0] * sizes[2], sizes[1] * sizes[2], sizes[1] * sizes[2]]


class _Present(NamedTuple):
    """An adapter that is there. `part` is 0 for q's, 1 for k's and 2 for v's."""

    part: int
    a: Tensor
    b: Tensor
    scaling: float
    drop: dropout.Drop


def _present(
    tensors: Sequence[Any], scalings: Sequence[float], ps: Sequence[float]
) -> list[_Present]:
    return [
        _Present(n, a, b, scaling * dropout.keep_scale(p), dropout.drop(seed, p))
        for n, (a, b, seed, scaling, p) in enumerate(
            zip(tensors[:3], tensors[3:6], tensors[6:], scalings, ps)
        )
        if a is not None
    ]


def _stacked_a(adapters: Sequence[_Present], down: Tensor, features: int) -> Tensor:
    stacked = down.new_zeros((*down.shape[1:], features))
    for matrix, adapter in zip(stacked, adapters):
        matrix[: adapter.a.shape[0]] = adapter.a
    return stacked


def _block_diagonal_b(adapters: Sequence[_Present], down: Tensor, widths: list[int]) -> Tensor:
    """With it, all the adapters are one product, also in a tile that straddles two parts."""
    blocks = down.new_zeros((sum(widths), *down.shape[1:]))
    parts = blocks.split(widths)
    for j, adapter in enumerate(adapters):
        parts[adapter.part][:, j, : adapter.b.shape[1]] = adapter.b
    return blocks.flatten(1)


@torch.library.custom_op("lorawave::qkv_projection", mutates_args=())
def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    a_q: Tensor | None,
    a_k: Tensor | None,
    a_v: Tensor | None,
    b_q: Tensor | None,
    b_k: Tensor | None,
    b_v: Tensor | None,
    seed_q: Tensor | None,
    seed_k: Tensor | None,
    seed_v: Tensor | None,
    scalings: Sequence[float],
    ps: Sequence[float],
    sizes: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Also gives the adapters' scaled thin activations, as [tokens, adapters, padded rank]."""
    q, k, v, down = _empty_results(x, weight, bias, a_q, a_k, a_v, sizes)
    adapters = _present((a_q, a_k, a_v, b_q, b_k, b_v, seed_q, seed_k, seed_v), scalings, ps)
    x, b = rows(x), None
    if down.numel():
        settings = (value for each in adapters for value in (each.scaling, *each.drop))
        a = _stacked_a(adapters, down, x.shape[1])
        stacked_down(x, a, down, len(adapters), *settings)
        b = _block_diagonal_b(adapters, down, _widths(sizes))
    thin = down.flatten(1)
    split_heads(x, weight, thin, b, bias, q, k, v, sizes[2], q.shape[2] % LONG_SEQUENCE == 0)
    return q, k, v, down


@_forward.register_fake
def _empty_results(x: Tensor, *inputs: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    ranks, (count, kv_count, size) = [a.shape[0] for a in inputs[2:5] if a is not None], inputs[-1]
    q, k, v = (x.new_empty((x.shape[0], n, x.shape[1], size)) for n in (count, kv_count, kv_count))
    rank = padded_rank(functools.reduce(torch.sym_max, ranks, 0))
    return q, k, v, x.new_empty((math.prod(x.shape[:2]), len(ranks), rank))


def _input_gradient(
    grads: Sequence[Tensor], x: Tensor, weight: Tensor, ddown: Tensor, adapters: Sequence[_Present]
) -> Tensor:
    dx, thin = x.new_empty(x.shape), ddown.flatten(1)
    a = _stacked_a(adapters, ddown, x.shape[2]).permute(2, 0, 1) if ddown.numel() else None
    if a is not None and any(adapter.drop[0] is not None for adapter in adapters):
        drops = (value for adapter in adapters for value in adapter.drop)
        stacked_up(ddown, a, rows(dx), len(adapters), *drops)
        heads.merge(grads, weight.T, thin[:, :0], None, None, rows(dx), rows(dx))
    else:
        heads.merge(grads, weight.T, thin, a if a is None else a.flatten(1), None, None, rows(dx))
    return dx


def _bias_gradient(grads: Sequence[Tensor], x: Tensor, bias: Tensor, widths: list[int]) -> Tensor:
    """A sum over tokens is a product with a column of ones."""
    ones = x.new_ones((x.shape[0], padded_rank(1)))
    partial, size = sums.empty_slabs(bias, x.shape[0], widths[1])
    for grad, part in zip(grads, partial.split(widths, 1)):
        heads.thin_gradient(grad, ones, part[..., None], size)
    return sums.total(partial, bias)


@torch.library.custom_op("lorawave::qkv_projection_backward", mutates_args=())
def _backward(
    grads: Sequence[Tensor],
    down: Tensor,
    tensors: Sequence[Tensor | None],
    scalings: Sequence[float],
    ps: Sequence[float],
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The gradients that `wanted` selects among those of `tensors`, the forward's inputs."""
    x, weight, bias = tensors[:3]
    assert x is not None and weight is not None
    for_x, for_weight, for_bias, for_a, for_b = *wanted[:3], wanted[3:6], wanted[6:9]
    widths = [grad.shape[1] * grad.shape[3] for grad in grads]
    grads = heads.as_one_sequence(*map(with_unit_stride, grads))
    adapters, ddown, found = _present(tensors[3:], scalings, ps), torch.empty_like(down), []
    for j, adapter in enumerate(adapters):
        if for_x or for_a[adapter.part]:
            heads.project_down(grads[adapter.part], adapter.b.T, ddown[:, j], adapter.scaling)
    if for_x:
        found.append(_input_gradient(grads, x, weight, ddown, adapters))
    x = rows(x)
    if for_weight:
        found.append(weight.new_empty(weight.shape))
        for grad, part in zip(grads, found[-1].split(widths)):
            heads.wide_gradient(grad, x, part)
    if for_bias and bias is not None:
        found.append(_bias_gradient(grads, x, bias, widths))
    for j, adapter in enumerate(adapters):
        if for_a[adapter.part]:
            found.append(sums.gradient_of_a(adapter.a, x, ddown[:, j], adapter.drop))
    for j, adapter in enumerate(adapters):
        if for_b[adapter.part]:
            partial, size = sums.empty_slabs(adapter.b, x.shape[0], widths[adapter.part])
            heads.thin_gradient(grads[adapter.part], down[:, j], partial, size)
            found.append(sums.total(partial, adapter.b))
    return found


@_backward.register_fake
def _empty_gradients(grads: Any, down: Tensor, tensors: Any, *numbers: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, needed in zip(tensors, numbers[-1]) if needed]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(output[3], *inputs[:_TENSORS])
    ctx.numbers = inputs[_TENSORS:-1]
    ctx.mark_non_differentiable(output[3])


def _differentiate(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    (down, *tensors), wanted = ctx.saved_tensors, ctx.needs_input_grad[:_TENSORS]
    found = _backward(grads[:3], down, tensors, *ctx.numbers, wanted)
    return *scattered(found, wanted), None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
