"""One sweep over the chunks of tokens: each token's loss, and the gradients that are wanted."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorawave.kernels import loss as kernels
from lorawave.kernels.loss import BLOCK, Counts, Packed, Tokens
from lorawave.kernels.tuning import LOSS_DEPTH, loss_groups, loss_slabs
from lorawave.ops.arguments import machine

FACTORS = {"x": "weight", "down": "b"}  # The logits are the sum of these pairs' products.


class Swept(NamedTuple):
    """Tokens are packed, and everything is float32."""

    loss: Tensor
    gradients: dict[str, Tensor]  # For `x` and `down`, those of each token's own loss.


def sweep(
    given: Any,
    head: Any,
    target: Tensor,
    seen: Tensor,
    count: Tensor,
    ignore_index: int,
    wanted: Collection[str],
    grad: Tensor | None = None,
) -> Swept:
    """`given` and `head` are the kernels' records. It fills `count`.

    `grad` weighs the packed tokens in the gradients of the head's own tensors.
    """
    x, length, blocks = given.x, len(target), -(-head.weight.shape[0] // BLOCK)

    def floats(*shape: int) -> Any:
        return x.new_empty(shape, dtype=torch.float32)

    def grid(*shape: int) -> Tensor:
        return count.expand(shape)

    packed = Packed(*(each.new_empty(each.shape) for each in given))
    tokens: Any = Tokens(
        x.new_empty(length, dtype=torch.int32), *(floats(length) for _ in range(5))
    )
    counts = Counts._make([count, torch.empty_like(count)])
    kernels.loss_pack(given, target, seen, head, packed, tokens, counts, ignore_index)

    tensors = packed._asdict() | head._asdict()
    found = {name: floats(*tensors[name].shape) for name in sorted(wanted)}
    if "bias" in found:
        found["bias"].zero_()
    on_gpu, processors = machine(x.device)
    held = sum(4 * math.prod(found[name].shape) for name in FACTORS.values() if name in found)
    groups, rows = loss_groups(length, blocks * BLOCK * x.element_size(), held, on_gpu)
    exponentials = x.new_empty((blocks, groups, rows, BLOCK)) if wanted else None
    shifts, sums = floats(blocks, groups, rows), floats(blocks, groups, rows)
    depth = LOSS_DEPTH[on_gpu]
    partials = {}
    for name in sorted(FACTORS.keys() & wanted):
        width = tensors[name].shape[1]
        slabs = loss_slabs(groups, blocks, width, processors)
        partials[name] = floats(slabs, rows, width)

    form = 1.0 if head.scale is None else head.scale, head.softcap, x.dtype
    tiles, words = grid(blocks * groups, BLOCK), grid(blocks * BLOCK // depth, depth)
    chunk, steps = grid(groups, rows), grid(-(-groups * rows // depth), depth)
    for first in range(0, max(length, 1), groups * rows):
        kernels.loss_exponentials(
            packed, head, *tokens[:2], count, exponentials, shifts, sums, tiles, first
        )
        kernels.loss_totals(shifts.flatten(1), sums.flatten(1), tokens, counts, first, *form)
        for name, partial in partials.items():
            weight = tensors[FACTORS[name]]
            kernels.loss_product(
                exponentials, weight, shifts, tokens.shift, counts, partial, words, first
            )
            kernels.loss_direction(partial, weight, tokens, count, found[name], chunk, first)
        if exponentials is None or found.keys() <= FACTORS.keys():
            continue
        slopes = exponentials.flatten(1, 2)
        kernels.loss_slopes(
            slopes, shifts.flatten(1), tokens, count, grad, found.get("bias"), chunk, first
        )
        for name, weight in FACTORS.items():
            if (total := found.get(weight)) is not None:
                before = total if first else None
                kernels.loss_weight_gradient(
                    slopes, tensors[name], count, before, total, steps, first
                )
    return Swept(tokens.loss, found)
