"""Hands the T5 family's attention its table, where transformers would build a dense bias.

The first block of a stack owns the table, and passes its `position_bias` on to the later ones. A
copy of the table travels that same way, as a tensor, so checkpointing and FSDP follow its gradient.
"""

from __future__ import annotations

import threading
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.t5.modeling_t5 import T5Attention

from lorawave import ops
from lorawave.integrations.hooks import remove_hooks
from lorawave.integrations.transformers_masks import Visibility
from lorawave.integrations.transformers_stacks import STACK

_SHARED_TABLE = ("T5Attention", "MT5Attention", "LongT5Attention", "SwitchTransformersAttention")
_OWN_TABLE = "UMT5Attention"
_FAMILY = (*_SHARED_TABLE, _OWN_TABLE)

_pending = threading.local()  # Its `bias` is what UMT5's next `compute_bias` calls.


def family(module: Any) -> str | None:
    for cls in type(module).__mro__:
        if cls.__name__ in _FAMILY:
            return cls.__name__
    return None


def is_table(module: Any, bias: Any) -> bool:
    """Whether this `position_bias` stands in for a dense one."""
    return isinstance(bias, Tensor) and bias.dim() <= 2 and family(module) is not None


def bias_of(module: Any, table: Tensor) -> ops.T5Bias | None:
    if table.dim() < 2:
        return None
    return ops.T5Bias(table, module.relative_attention_max_distance, not module.is_decoder)


def dense(module: Any, table: Tensor, query: Tensor, key: Tensor, mask: Any) -> Tensor | None:
    """The bias as transformers builds it, for a call that cannot be fused."""
    if (bias := bias_of(module, table)) is None:
        return None
    offset = mask.offset if isinstance(mask, Visibility) else 0
    return expanded(bias, query.shape[2], key.shape[2], offset).to(query.dtype)


def expanded(bias: ops.T5Bias, queries: int, keys: int, offset: int | Tensor = 0) -> Tensor:
    rows, columns = (torch.arange(n, device=bias.table.device) for n in (queries, keys))
    settings = bias.bidirectional, bias.table.shape[0], bias.max_distance
    buckets = T5Attention._relative_position_bucket(columns - rows[:, None] - offset, *settings)
    return bias.table[buckets].permute(2, 0, 1)[None]


def install(module: Any) -> None:
    if family(module) != _OWN_TABLE:
        if module.has_relative_attention_bias or not module.layer_idx:
            module.register_forward_pre_hook(_supply, with_kwargs=True)
    elif module.has_relative_attention_bias:
        module.register_forward_pre_hook(_announce, with_kwargs=True)
        vars(module)["compute_bias"] = partial(_compute_bias, module)


def restore(module: nn.Module) -> None:
    remove_hooks(module, (_supply, _announce))
    if getattr(vars(module).get("compute_bias"), "func", None) is _compute_bias:
        del vars(module)["compute_bias"]


def _supply(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs.get("position_bias") is not None or not _takes_table(module, args, kwargs, "mask"):
        return None
    return args, {**kwargs, "position_bias": table(module, args[0])}


def _announce(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """UMT5 takes no `position_bias`: each layer asks its own `compute_bias`."""
    _pending.bias = (
        module,
        args[0] if _takes_table(module, args, kwargs, "attention_mask") else None,
    )


def _compute_bias(module: Any, *args: Any, **kwargs: Any) -> Tensor:
    module, hidden = getattr(_pending, "bias", None) or (module, None)
    _pending.bias = None
    if hidden is None:
        return type(module).compute_bias(module, *args, **kwargs)
    return table(module, hidden)


def _takes_table(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], mask: str) -> bool:
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    return len(args) == 1 and takes_table(module, kwargs.get(mask), cache)


def takes_table(module: Any, mask: Any, cache: Any) -> bool:
    """A table needs the queries' offset, which must be in the mask, or else be 0."""
    if isinstance(mask, Visibility):
        return True
    if not module.__dict__[STACK].by_rule:
        return False
    if cache is None or not module.has_relative_attention_bias:
        return True
    seen = cache.get_seq_length(module.layer_idx)
    return not isinstance(seen, Tensor) and seen == 0


def table(module: Any, hidden: Tensor) -> Tensor:
    """[buckets, H], or an empty stand-in for cross-attention's zeros."""
    if not module.has_relative_attention_bias:
        return hidden.new_empty(0, dtype=torch.bool)
    return entries(module.relative_attention_bias, module.relative_attention_num_buckets, hidden)


def entries(embedding: Any, count: int, hidden: Tensor) -> Tensor:
    """The embedding is called and not read, since it may be wrapped, hooked or sharded."""
    found = embedding(torch.arange(count, device=hidden.device))
    return found.to(torch.promote_types(found.dtype, torch.float32))


def empty_table(module: Any, hidden: Tensor) -> Tensor:
    """Like `table`, for a rehearsal."""
    if not module.has_relative_attention_bias:
        return table(module, hidden)
    trained = any(weight.requires_grad for weight in module.relative_attention_bias.parameters())
    shape = module.relative_attention_num_buckets, module.n_heads
    return hidden.new_empty(shape, dtype=torch.float32, requires_grad=trained)
