"""A layer's call on tensors that hold nothing, for `dispatch.rehearse`.

No module runs, no cache changes and no seed is drawn.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lorawave import ops
from lorawave.dsl.errors import KernelError
from lorawave.integrations import transformers_attention as attention
from lorawave.integrations import transformers_t5 as t5
from lorawave.integrations.families import family_of, rotates
from lorawave.integrations.layer_parts import Reading, leaves
from lorawave.integrations.layer_run import Call, Run
from lorawave.integrations.transformers_masks import Visibility, running
from lorawave.integrations.weights import arriving
from lorawave.ops import layer as operators


def rehearsal(reading: Reading, call: Call) -> Any:
    seed = call.x.new_empty((), dtype=torch.int64) if reading.drops else None
    return _Rehearsed(_Operators(), reading.family, call, seed).result(reading.parts)


def guesses(layers: list[Any], first: Any, call: Call, learns: bool) -> Iterator[Any]:
    """Rehearsals of `first`, which is about to get `call`, and of the layers like it, with keys."""
    family: Any = family_of(first)
    dtype, x = arriving(call.x), call.x.detach().requires_grad_(learns)
    leading = Reading(first, family, dtype=dtype)
    yield None, partial(rehearsal, leading, call)
    for layer in layers:
        if layer is first or type(layer) is not type(first):
            continue
        reading = Reading(layer, family, dtype=dtype)
        module, guess = reading.parts[0].module, call._replace(x=x)
        if len(reading.parts) != len(leading.parts):
            # A decoder that has yet to start is taken to get as many tokens, but only in training.
            if not (learns and module.is_decoder and module.has_relative_attention_bias):
                continue
            causal = Visibility((len(x), 1, x.shape[1], x.shape[1]), right=0)
            guess = guess._replace(mask=causal, source=x, source_mask=call.mask)
        elif family.table == "shared":
            guess = guess._replace(bias=t5.empty_table(leading.parts[0].module, x))
        elif family.table is None and len(masks := getattr(running, "masks", ())) > 1:
            slides = getattr(module, "sliding_window", None) is not None
            fitting = (mask for mask in masks if (mask.left is not None) == slides)
            guess = guess._replace(mask=next(fitting, call.mask))
        weights = [
            (y.shape, y.dtype, y.requires_grad) if isinstance(y, Tensor) else y
            for y in leaves([part[2:] for part in reading.parts])
        ]
        key = *weights, getattr(guess.mask, "left", None), rotates(family, module)
        yield key, partial(rehearsal, reading, guess)


def small_call(reading: Reading, device: torch.device, dtype: torch.dtype) -> Call:
    heads, family, tokens = reading.parts[0].start, reading.family, 16
    shape = 2, tokens, heads.q.shape[1]
    x = torch.empty(shape, dtype=dtype, device=device, requires_grad=True)
    angles = heads.size // 2 * (1 if family.half_turns else 2)
    turns = (x.new_empty((1, tokens, angles)),) * 2 if family.rotary else None
    mask = Visibility((2, 1, tokens, tokens), right=0)
    return Call(x, mask, turns, source=x if len(reading.parts) > 2 else None, options={})


class _Operators:
    def __getattr__(self, name: str) -> Any:
        return partial(_followed, getattr(operators, name))


def _followed(operator: Any, *arguments: Any, **options: Any) -> Any:
    """Autograd does not see a rehearsal, so this says which results would need a gradient."""
    results = operator(*arguments, **options)
    if not any(getattr(x, "requires_grad", False) for x in leaves(arguments)):
        return results
    marked = [x if x is None else x.detach().requires_grad_() for x in leaves(results)]
    return marked[0] if isinstance(results, Tensor) else marked


class _Rehearsed(Run):
    def growing(self, *_: Any) -> None:
        return None

    def route(self, module: Any, x: Tensor) -> Tensor:
        return x

    def table(self, module: Any, x: Tensor) -> Tensor:
        return t5.empty_table(module, x)

    def store(self, cache: Any, index: int, k: Tensor, v: Tensor, crosses: bool) -> Any:
        mask, keys = self.call.mask, k.shape[2]
        keys = mask.shape[3] if isinstance(mask, Visibility) and not crosses else keys
        shape = *k.shape[:2], keys, k.shape[3]
        return [x.new_empty(shape, requires_grad=x.requires_grad) for x in (k, v)]

    def attend(self, function: Any, module: Any, qkv: Any, mask: Any, options: Any) -> Tensor:
        q = qkv[0].transpose(1, 2)
        if (rules := attention.by_rule(function, module, q, mask, options)) is not None:
            with contextlib.suppress(KernelError):  # Attention has its own way out.
                ops.attention(*qkv, **rules)
        return q.new_empty(q.shape, requires_grad=any(x.requires_grad for x in qkv))
