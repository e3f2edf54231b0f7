"""Hands the T5 family's attention its table, where transformers would build a dense bias.

The first block of a stack owns the table, and passes its `position_bias` on to the later ones. A
copy of the table travels that same way, as a tensor, so checkpointing and FSDP follow its gradient.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.t5.modeling_t5 import T5Attention

from lorawave import ops

IMPLEMENTATION = "lorawave"  # The name under which transformers finds our attention and mask.

_SHARED_TABLE = ("T5Attention", "MT5Attention", "LongT5Attention", "SwitchTransformersAttention")
_OWN_TABLE = "UMT5Attention"


@dataclass(eq=False)
class Positions:
    """A layer's table, if it has a bias, and the number of tokens in its cache."""

    table: Tensor | None
    offset: int | Tensor

    def bias(self, module: Any) -> ops.T5Bias | None:
        if self.table is None:
            return None
        return ops.T5Bias(self.table, module.relative_attention_max_distance, not module.is_decoder)

    def dense(self, module: Any, query: Tensor, key: Tensor) -> Tensor | None:
        """The bias as transformers builds it, for a call that cannot be fused."""
        if (bias := self.bias(module)) is None:
            return None
        rows, columns = (torch.arange(x.shape[2], device=x.device) for x in (query, key))
        ahead = columns - rows[:, None] - self.offset
        settings = bias.bidirectional, bias.table.shape[0], bias.max_distance
        buckets = T5Attention._relative_position_bucket(ahead, *settings)
        return bias.table[buckets].permute(2, 0, 1)[None].to(query.dtype)


def is_member(module: nn.Module) -> bool:
    return _family(module) is not None


def _family(module: nn.Module) -> str | None:
    names = (cls.__name__ for cls in type(module).__mro__)
    return next((name for name in names if name in _SHARED_TABLE or name == _OWN_TABLE), None)


def install(module: nn.Module) -> None:
    family = _family(module)
    module.register_forward_pre_hook(partial(_supply, family=family), with_kwargs=True)
    if family == _OWN_TABLE:
        vars(module)["compute_bias"] = partial(_bias_unless_fused, module)


def restore(module: nn.Module) -> None:
    for key, hook in list(module._forward_pre_hooks.items()):
        if getattr(hook, "func", None) is _supply:
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
    if getattr(vars(module).get("compute_bias"), "func", None) is _bias_unless_fused:
        del vars(module)["compute_bias"]


def _bias_unless_fused(module: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    if module.config._attn_implementation == IMPLEMENTATION:
        return None
    return type(module).compute_bias(module, *args, **kwargs)


def _supply(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], family: str | None) -> Any:
    """Before a forward: adds `Positions` to the keywords that it passes on to our attention."""
    if module.config._attn_implementation != IMPLEMENTATION:
        return None
    if len(args) > (2 if family == _OWN_TABLE else 3):
        raise TypeError("A patched T5 attention takes its position_bias and cache by keyword.")
    if (table := kwargs.get("position_bias")) is None:
        table = _table(module, args[0] if args else kwargs["hidden_states"])
    elif table.dim() > 2:
        return None  # The caller's own dense bias.
    if family != _OWN_TABLE:
        kwargs["position_bias"] = table
    if family == "SwitchTransformersAttention" and not module.is_decoder:
        mask = kwargs.get("mask")  # Its encoder makes its own, of 0 and finfo.min.
        if isinstance(mask, Tensor) and mask.is_floating_point() and mask.shape[1:3] == (1, 1):
            kwargs["mask"] = mask == 0
    if table.dim() < 2:
        kwargs["lorawave_positions"] = Positions(None, 0)
        return args, kwargs
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    seen = 0 if cache is None else cache.get_seq_length(module.layer_idx)
    kwargs["lorawave_positions"] = Positions(table, seen + 0)  # A static cache counts in place.
    return args, kwargs


def _table(module: Any, hidden: Tensor) -> Tensor:
    """[buckets, H], or an empty stand-in for cross-attention's zeros.

    The embedding is called and not read, since it may be wrapped, hooked or sharded.
    """
    if not module.has_relative_attention_bias:
        return hidden.new_empty(0, dtype=torch.bool)
    buckets = torch.arange(module.relative_attention_num_buckets, device=hidden.device)
    table = module.relative_attention_bias(buckets)
    return table.to(torch.promote_types(table.dtype, torch.float32))
