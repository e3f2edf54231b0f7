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
from lorawave.integrations.layer_parts import Reading
from lorawave.integrations.layer_run import Call, Run
from lorawave.integrations.transformers_masks import Visibility
from lorawave.ops import layer as operators


def rehearsal(reading: Reading, call: Call) -> Any:
    seed = call.x.new_empty((), dtype=torch.int64) if reading.drops else None
    return _Rehearsed(_Operators(), reading.family, call, seed).result(reading.parts)


def small_call(reading: Reading, device: torch.device, dtype: torch.dtype) -> Call:
    heads, family, tokens = reading.parts[0].start, reading.family, 16
    shape = 2, tokens, heads.q.weight.shape[1]
    x = torch.empty(shape, dtype=dtype, device=device, requires_grad=True)
    turns = (x.new_empty((1, tokens, heads.size // 2 * 2)),) * 2 if family.rotary else None
    mask = Visibility((2, 1, tokens, tokens), right=0)
    return Call(x, mask, turns, source=x if len(reading.parts) > 2 else None, options={})


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for part in value:
            yield from leaves(part)
    else:
        yield value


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
