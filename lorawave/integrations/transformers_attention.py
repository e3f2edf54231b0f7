"""The function that a patched model's attention modules call with their q, k and v."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils import output_capturing

import lorawave as lw
from lorawave import ops
from lorawave.integrations.report import SITE, Site
from lorawave.integrations.transformers_masks import Visibility
from lorawave.integrations.transformers_t5 import Positions
from lorawave.ops.arguments import FLOATS

OWN = "_lorawave_own_attention"  # The attribute under which a module keeps "sdpa" or "eager".

# Keywords that reach attention but do not bear on it. Windows and packing are in the mask.
_BYSTANDERS = frozenset(
    (
        *("position_ids", "sliding_window", "cache_position", "use_cache", "return_dict"),
        *("output_attentions", "output_hidden_states", "output_router_logits"),
        *("num_items_in_batch", "shift_labels", "labels", "logits_to_keep", "token_type_ids"),
        *("encoder_hidden_states", "encoder_attention_mask", "tie_last_hidden_states"),
    )
)
_OPTIONS = _BYSTANDERS | {"dropout", "scaling", "is_causal", "position_bias", "softcap"}


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Visibility | Tensor | None,
    lorawave_positions: Positions | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """The entry of `AttentionInterface`. It takes [B, H, S, D] and gives [B, S, H, D]."""
    # A model built from a patched model's config comes here without having been patched.
    site = module.__dict__.get(SITE) or Site(type(module).__name__, "attention", strict=False)
    positions, bias = lorawave_positions, options.pop("position_bias", None)
    if positions is not None:
        bias = positions.bias(module)
    mask, dense = _split(module, query, key, attention_mask, options.get("is_causal"))
    if reason := _obstacle(module, query, bias, dense, options):
        site.decline(reason)
        if bias is not None:
            options["position_bias"] = positions.dense(module, query, key) if positions else bias
        return _own_code(module, query, key, value, attention_mask, mask, options)

    site.count()
    if dense is not None:
        dense = _additive(dense, query.dtype, -torch.inf)
        bias = dense if bias is None else bias + dense
    device, cap = query.device, options.get("softcap")
    out = ops.attention(
        query,
        key,
        value,
        bias,
        window=(mask.left, mask.right),
        query_offset=mask.offset if positions is None else positions.offset,
        key_mask=None if mask.key_mask is None else mask.key_mask.to(device),
        segment_ids=None if mask.segments is None else mask.segments.to(device),
        scale=options.get("scaling"),
        score_mod=None if cap is None else _soft_cap(cap),
        dropout_p=options.get("dropout", 0.0),
    )
    return out.transpose(1, 2).contiguous(), None


def _split(
    module: Any, query: Tensor, key: Tensor, mask: Visibility | Tensor | None, causal: bool | None
) -> tuple[Visibility, Tensor | None]:
    """The mask as what the kernels know by rule, and what they must read in full."""
    if isinstance(mask, Visibility):
        return mask, None
    batch, queries, keys = query.shape[0], query.shape[2], key.shape[2]
    rules = Visibility((batch, 1, queries, keys))
    if mask is None:  # It means what it means to transformers' SDPA.
        if queries > 1 and (getattr(module, "is_causal", True) if causal is None else causal):
            rules.right = 0
    elif mask.dtype == torch.bool and mask.shape[1:] == (1, 1, keys):
        rules.key_mask, mask = mask[:, 0, 0].expand(batch, keys), None
    return rules, mask


def _obstacle(
    module: Any, query: Tensor, bias: Any, dense: Tensor | None, options: dict[str, Any]
) -> str | None:
    for name, value in options.items():
        if name not in _OPTIONS and value is not None:
            return f"the unknown attention option '{name}'"
    if options.get("output_attentions") or _collects_weights(module):
        return "output_attentions needs the attention weights"
    if query.dtype not in FLOATS:
        return f"the queries have dtype {query.dtype}"
    if dense is not None and isinstance(bias, ops.T5Bias):
        return "a dense attention mask beside T5's table"
    if options.get("softcap") is not None and (dense is not None or bias is not None):
        return "a soft cap beside a bias or a dense attention mask"
    return None


def _collects_weights(module: Any) -> bool:
    """Some models keep `output_attentions` from this function, and gather its second result."""
    if module.__dict__.get(OWN) != "eager":
        return False
    return any("attentions" in name for name in output_capturing._active_collector.get() or ())


def _own_code(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    given: Any,
    rules: Visibility,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    eager = module.__dict__.get(OWN) == "eager"
    if given is rules or (given is None and eager):
        given = rules.dense(query.shape[2], key.shape[2], query.device)
    if not eager:
        return sdpa_attention_forward(module, query, key, value, given, **options)
    given = _additive(given, query.dtype, torch.finfo(query.dtype).min)
    return eager_function(module)(module, query, key, value, given, **options)


def eager_function(module: Any) -> Any:
    """The `eager_attention_forward` in the file that defines this module's class, or None."""
    homes = (sys.modules.get(cls.__module__) for cls in type(module).__mro__)
    return next(filter(None, (getattr(h, "eager_attention_forward", None) for h in homes)), None)


def _additive(mask: Tensor, dtype: torch.dtype, hidden: float) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, hidden)


@functools.lru_cache(maxsize=16)
def _soft_cap(cap: float) -> Callable[..., Any]:
    return lambda score, batch, head, query, key: cap * lw.tanh(score / cap)
