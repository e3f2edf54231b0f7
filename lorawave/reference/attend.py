"""Attention in plain torch, with every bias and mask as a dense tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lorawave.dsl import formula
from lorawave.dsl.ops import ELEMENTWISE
from lorawave.ops.attend import (
    Segments,
    Window,
    position_offset,
    recorded,
    segment_pair,
    window_sides,
)
from lorawave.ops.bias import Alibi, Bias, RelativeBias, T5Bias
from lorawave.reference.dropout import dropout


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Bias | None = None,
    *,
    causal: bool = False,
    window: Window | None = None,
    query_offset: int | Tensor | None = None,
    key_mask: Tensor | None = None,
    segment_ids: Segments | None = None,
    scale: float | Tensor | None = None,
    score_mod: Callable[..., Any] | None = None,
    dropout_p: float = 0.0,
    seed: int | Tensor | None = None,
    return_lse: bool = False,
    sinks: Tensor | None = None,
) -> Any:
    """The twin of `ops.attention`. As under autocast, the softmax is in float32 or wider."""
    shape = (*q.shape[:3], k.shape[2])
    batch, head, row, key = (
        torch.arange(size, device=q.device).reshape(size, *[1] * (3 - dim))
        for dim, size in enumerate(shape)
    )
    left, right = window_sides(window, causal)
    position = row + position_offset(query_offset, q.shape[2], k.shape[2], bias, (left, right))
    distance = position - key
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))

    wide = torch.promote_types(q.dtype, torch.float32)
    score = (q @ k.mT).to(wide) * (q.shape[3] ** -0.5 if scale is None else scale)
    if bias is not None:
        score = score + _dense(bias, distance, shape, wide)
    if score_mod is not None:
        score = _modified(recorded(score_mod), score, batch, head, position, key)

    visible = score != -math.inf
    if left is not None:
        visible = visible & (distance <= left)
    if right is not None:
        visible = visible & (distance >= -right)
    if key_mask is not None:
        visible = visible & key_mask[:, None, None, :]
    if segment_ids is not None:
        of_query, of_key = segment_pair(segment_ids)
        visible = visible & (of_query[:, None, :, None] == of_key[:, None, None, :])

    score = score.masked_fill(~visible, -math.inf)
    if sinks is not None:
        score = torch.cat([score, sinks.to(wide)[:, None, None].expand(*shape[:3], 1)], -1)
    empty = (score == -math.inf).all(-1, keepdim=True)
    score = score.masked_fill(empty, 0)
    weights = score.softmax(-1).masked_fill(empty, 0)[..., : shape[3]]
    out = dropout(weights, dropout_p, seed).to(v.dtype) @ v
    return (out, score.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)) if return_lse else out


def _dense(bias: Bias, distance: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if isinstance(bias, Alibi):
        slopes = _slopes(shape[1]) if bias.slopes is None else bias.slopes
        return -slopes.to(distance.device, dtype)[:, None, None] * distance.abs()
    if isinstance(bias, T5Bias):
        return bias.table.to(dtype).T[:, _bucket(bias, distance)]
    if isinstance(bias, RelativeBias):
        table, entry = bias.table.to(dtype), distance - bias.min_distance
        nearest = entry.clamp(0, table.shape[-1] - 1)
        if table.dim() == 4:
            found = table.expand(*shape[:3], -1).gather(-1, nearest.expand(shape))
        else:
            found = table[..., nearest]
        return found if bias.outside == "clamp" else torch.where(entry == nearest, found, 0)
    return bias.to(dtype)


def _slopes(heads: int) -> Tensor:
    n = 1 << max(heads.bit_length() - 1, 0)
    powers = [-8 * (h + 1) / n if h < n else -4 * (2 * (h - n) + 1) / n for h in range(heads)]
    return torch.tensor(powers, dtype=torch.float64).exp2()


def _bucket(bias: T5Bias, distance: Tensor) -> Tensor:
    """The edges are found on the CPU: a GPU's logarithm may round the other way."""
    count = bias.table.shape[0] // (2 if bias.bidirectional else 1)
    exact, size = count // 2, torch.arange(bias.max_distance + 1, device="cpu")
    ratio = torch.log(size.clamp(min=1).float() / exact) / math.log(bias.max_distance / exact)
    far = (exact + (ratio * (count - exact)).long()).clamp(max=count - 1)
    by_size = torch.where(size < exact, size, far).to(distance.device)
    if bias.bidirectional:
        return by_size[distance.abs().clamp(max=bias.max_distance)] + count * (distance < 0)
    return by_size[distance.clamp(0, bias.max_distance)]


def _element(source: Tensor, indices: list[Tensor]) -> Tensor:
    """Out of range, it is 0."""
    inside = [(x >= -n) & (x < n) for x, n in zip(indices, source.shape)]
    found = source[tuple(x.long() * test for x, test in zip(indices, inside))]
    for test in inside:
        found = found.masked_fill(~test, 0)
    return found


def _modified(mod: formula.Formula, score: Tensor, *places: Tensor) -> Tensor:
    """Runs a recorded `score_mod` with torch's own ops, so that autograd differentiates it."""

    def tensor(x: Any) -> Tensor:
        if isinstance(x, Tensor):
            return x
        return torch.tensor(x, dtype=score.dtype if type(x) is float else None, device=score.device)

    def apply(name: str, *operands: Any) -> Tensor:
        if name == "load":
            source = mod.tensors[operands[0]]
            wide = source.is_floating_point() and score.dtype == torch.float64
            return _element(source.double() if wide else source, [*map(tensor, operands[1:-1])])
        if name == "cast":
            return operands[0].to(score.dtype if operands[1] == torch.float32 else operands[1])
        if name == "bitcast":  # Here f32 is the scores' dtype, which may be wider.
            value, to = operands[0].detach(), operands[1]
            value = (value.float() if value.dtype == score.dtype else value).view(to)
            return value.to(score.dtype) if to == torch.float32 else value
        a = [tensor(x) for x in operands]
        if name in ("select", "pow"):
            return torch.where(a[0], a[1], a[2]) if name == "select" else a[0] ** a[1]
        op, dtype = ELEMENTWISE[name], torch.result_type(a[0], a[-1])
        dtype = score.dtype if op.makes_floats and not dtype.is_floating_point else dtype
        return op.meaning(*(x.to(dtype) for x in a))

    result = tensor(formula.evaluate(mod.text, [score, *places], apply))
    return torch.where(torch.ones_like(score, dtype=torch.bool), result.to(score.dtype), score)
