"""Stands between transformers' attention modules and the function that they would call.

The implementation keeps its name, so the model takes every branch that it takes unpatched. A module
that is not patched, or a call that cannot be fused, reaches the function that it asked for.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils import output_capturing

import lorawave as lw
from lorawave import ops
from lorawave.integrations import transformers_masks as masks
from lorawave.integrations import transformers_stacks as stacks
from lorawave.integrations import transformers_t5 as t5
from lorawave.integrations.hooks import all_are_watched, any_foreign
from lorawave.integrations.report import SITE
from lorawave.integrations.transformers_masks import OPAQUE_STACKS, Visibility
from lorawave.integrations.transformers_stacks import STACK
from lorawave.integrations.verdicts import Case
from lorawave.ops.arguments import FLOATS

Function = Callable[..., Any]

SEED = "lorawave_seed"  # The keyword by which a whole layer passes dropout's seed.
STAND_IN = "_lorawave_stand_in"  # The attribute of a probed module that replaces its function.

_OPERANDS = "query", "key", "value", "attention_mask"
_MARK = "_lorawave_attention"
WEIGHTS = "output_attentions needs the attention weights"

# Keywords that reach attention but that SDPA ignores. Windows and packing are in the mask.
_BYSTANDERS = frozenset(
    (
        *("position_ids", "sliding_window", "cache_position", "use_cache", "return_dict"),
        *("output_attentions", "output_hidden_states", "output_router_logits"),
        *("num_items_in_batch", "shift_labels", "labels", "logits_to_keep", "token_type_ids"),
        *("encoder_hidden_states", "encoder_attention_mask", "tie_last_hidden_states"),
        *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
        *("deterministic", "image_sizes", "grid_thw", "mm_token_type_ids", "input_ids"),
        *("indices", "block_indices"),  # Of sparse attention, which SDPA gets as a mask too.
    )
)
_OPTIONS = _BYSTANDERS.union(
    ("dropout", "scaling", "is_causal", "position_bias", "softcap", "s_aux", SEED)
)


class _Mark:
    """Kept on a patched module, so that unpickling it in a new process imports this file."""


def install(module: nn.Module, ancestors: list[Any]) -> None:
    vars(module)[_MARK] = _Mark()
    stacks.install(module, ancestors)
    if t5.family(module):
        t5.install(module)


def restore(module: nn.Module) -> None:
    stacks.restore(module)
    if vars(module).pop(_MARK, None):
        t5.restore(module)


def setting_obstacle(module: Any, in_stack: bool) -> str | None:
    """What the config has against fusing. It can change at any time."""
    config = module.config
    name = config._attn_implementation or "eager"
    if name not in ("sdpa", "eager"):
        return f"the model has attn_implementation='{name}'"
    if name == "sdpa":
        return None
    if config.model_type not in OPAQUE_STACKS:
        return f"{config.model_type} is fused only in place of SDPA, and this model is eager"
    if not in_stack:
        return "eager attention shares masks with the rest of its model, so patch the whole model"
    return WEIGHTS if config.output_attentions else None


def _dispatch(own: Function, module: Any, *args: Any, **options: Any) -> Any:
    site = getattr(module, SITE, None)  # Not from `__dict__`, where a compiled graph is blind.
    mask = args[3] if len(args) > 3 else options.get("attention_mask")
    table = t5.is_table(module, options.get("position_bias"))
    if site is None and STAND_IN in module.__dict__:
        return module.__dict__[STAND_IN](module, *args, **options)
    if site is None and not table and not isinstance(mask, Visibility):
        return own(module, *args, **options)
    if len(args) < 4:
        args = *args, *[options.pop(name, None) for name in _OPERANDS[len(args) :]]
    query, key, value = args[:3]
    sdpa = own is sdpa_attention_forward
    if site is not None:
        reason = None if sdpa else _eager_obstacle(own, module)
        reason = "attention's options came by position" if len(args) > 4 else reason
        reason = reason or _obstacle(module, query, key, value, options)
        if reason is None:
            rules, dense = _split(module, query, key, mask, sdpa, options.get("is_causal"))
            reason = _mask_obstacle(dense, table, options)
        if reason is not None:
            site.decline(reason)
        else:
            out = site.attempt(*_call(module, query, key, value, rules, dense, table, options))
            if out is not None:
                return out.transpose(1, 2).contiguous(), None
    options.pop(SEED, None)
    if table:
        options["position_bias"] = t5.dense(module, options["position_bias"], query, key, mask)
    if isinstance(mask, Visibility):
        mask = _stock_mask(module, mask, query, key, options)
    return own(module, query, key, value, mask, *args[4:], **options)


def by_rule(
    function: Any, module: Any, x: Tensor, mask: Any, options: dict[str, Any]
) -> dict[str, Any] | None:
    """The options of `ops.attention` that stand for a call of `function` on the heads of `x`.

    It gives None if the call needs more than that, or has an obstacle, which `function` will note.
    """
    if getattr(function, "func", None) is not _dispatch or SITE not in module.__dict__:
        return None
    sdpa, bias = function.args[0] is sdpa_attention_forward, options.get("position_bias")
    if _options_obstacle(module, options) or not (bias is None or t5.is_table(module, bias)):
        return None
    if not sdpa and _eager_obstacle(function.args[0], module):
        return None
    batch, queries = x.shape[:2]
    if mask is None:
        mask = _unmasked(module, (batch, 1, queries, 0), sdpa, options.get("is_causal"))
    if not isinstance(mask, Visibility) or mask.shape[0] != batch:
        return None
    found = settings_of(mask, x.device, options)
    found["bias"] = None if bias is None else t5.bias_of(module, bias)
    return found


def _eager_obstacle(own: Function, module: Any) -> str | None:
    if reason := setting_obstacle(module, STACK in module.__dict__):
        return reason
    stock = (getattr(own, "__module__", None) or "").startswith("transformers.models.")
    if not stock or module.config._attn_implementation == "sdpa":
        return "transformers' attention function was replaced"
    return weights_obstacle(module)


def weights_obstacle(module: Any) -> str | None:
    """Eager attention returns its weights."""
    hooked = any_foreign(module._forward_hooks.values()) or all_are_watched()
    if module.__dict__[STACK].shows_weights or hooked:
        return "output_attentions or a forward hook may read the attention weights"
    if torch.compiler.is_compiling():
        return None
    collected = output_capturing._active_collector.get() or ()  # By a stack that is not patched.
    return WEIGHTS if any("attentions" in name for name in collected) else None


def _obstacle(
    module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
) -> str | None:
    if reason := _options_obstacle(module, options):
        return reason
    if query.dtype not in FLOATS:
        return f"the queries have dtype {query.dtype}"
    if not query.dim() == key.dim() == value.dim() == 4:
        return "its queries, keys and values are not [batch, heads, tokens, size]"
    return None


def _options_obstacle(module: Any, options: dict[str, Any]) -> str | None:
    for name in options:
        if name not in _OPTIONS and options[name] is not None:
            return f"the unknown attention option '{name}'"
    if options.get("output_attentions"):
        return WEIGHTS
    if options.get("softcap") is not None and module.config.model_type not in OPAQUE_STACKS:
        return "a soft cap, which SDPA does not apply"
    if options.get("s_aux") is not None and module.config.model_type != "gpt_oss":
        return "sinks, which this model's attention function may not apply"
    return None


def _mask_obstacle(dense: Any, table: bool, options: dict[str, Any]) -> str | None:
    bias: Any = options.get("position_bias")
    if dense is not None and table and bias.dim() == 2:
        return "a dense attention mask beside T5's table"
    if options.get("softcap") is not None and (dense is not None or bias is not None):
        return "a soft cap beside a bias or a dense attention mask"
    return None


def _split(
    module: Any, query: Tensor, key: Tensor, mask: Any, sdpa: bool, causal: bool | None
) -> tuple[Visibility, Tensor | None]:
    """The mask as what the kernels know by rule, and what they must read in full."""
    if isinstance(mask, Visibility):
        return mask, mask.bias
    queries, keys = query.shape[2], key.shape[2]
    rules = Visibility((query.shape[0], 1, queries, keys))
    if mask is None:
        rules = _unmasked(module, rules.shape, sdpa, causal)
    elif mask.dtype == torch.bool and not sdpa:  # Eager attention adds whatever it is given.
        mask = mask.to(query.dtype)
    elif mask.shape[1:] == (1, 1, keys):
        if mask.dtype == torch.bool:
            rules.key_mask, mask = mask[:, 0, 0], None
        elif t5.family(module) == "SwitchTransformersAttention" and not module.is_decoder:
            rules.key_mask, mask = mask[:, 0, 0] == 0, None  # Its encoder's is 0 or finfo.min.
    return rules, mask


def _unmasked(module: Any, shape: Any, sdpa: bool, causal: bool | None) -> Visibility:
    """What a mask of None means. To eager attention it hides nothing."""
    causal = getattr(module, "is_causal", True) if causal is None else causal
    return Visibility(shape, right=0 if sdpa and causal and shape[2] > 1 else None)


def settings_of(rules: Visibility, device: torch.device, options: dict[str, Any]) -> dict[str, Any]:
    cap = options.get("softcap")
    return {
        "window": (rules.left, rules.right),
        "query_offset": rules.offset,
        "key_mask": None if rules.key_mask is None else rules.key_mask.to(device),
        "segment_ids": None if rules.segments is None else rules.segments.to(device),
        "scale": options.get("scaling"),
        "score_mod": None if cap is None else _soft_cap(cap),
        "dropout_p": options.get("dropout", 0.0),
        "seed": options.get(SEED),
        "sinks": options.get("s_aux"),
    }


def _call(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rules: Visibility,
    dense: Tensor | None,
    table: bool,
    options: dict[str, Any],
) -> tuple[Case, Callable[[], Tensor]]:
    device, batch = query.device, max(query.shape[0], key.shape[0])
    bias: Any = options.get("position_bias")
    settings = settings_of(rules, device, options)
    key_mask = settings["key_mask"]
    if query.shape[0] != key.shape[0] or (key_mask is not None and key_mask.shape[0] != batch):
        spread = (_spread(x, batch) for x in (query, key, value, key_mask))
        query, key, value, settings["key_mask"] = spread

    def call() -> Tensor:
        added: Any = t5.bias_of(module, bias) if table else bias
        if dense is not None:
            hidden = _additive(dense, query.dtype)
            added = hidden if added is None else added + hidden
        return ops.attention(query, key, value, added, **settings)

    kind = "table" if table and bias.dim() == 2 else None
    kind = "dense" if dense is not None or (bias is not None and not table) else kind
    return case_of(query, value, kind, settings), call


def case_of(query: Tensor, value: Tensor, bias: str | None, settings: dict[str, Any]) -> Case:
    """`bias` is "table", "dense" or None, and `settings` are keywords of `ops.attention`."""
    given = [settings.get(name) for name in ("key_mask", "segment_ids", "score_mod", "sinks")]
    flags = [x is not None for x in (*settings.get("window", (None, None)), *given)]
    sizes = query.shape[3], value.shape[3]
    return _trial, query.device, value.dtype, *sizes, bias, *flags, settings["dropout_p"] > 0


def _spread(x: Any, batch: int) -> Any:
    """SDPA broadcasts over the batch."""
    return x if x is None or x.shape[0] != 1 else x.expand(batch, *x.shape[1:])


def _trial(
    device: torch.device, dtype: torch.dtype, size: int, value_size: int, bias: Any, *flags: bool
) -> None:
    def zeros(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device, requires_grad=True)

    left, right, padded, packed, capped, sinks, drops = flags
    query, ones = zeros(2, 2, 16, size), torch.ones(2, 16, dtype=torch.int64, device=device)
    table, dense = ops.T5Bias(zeros(32, 2).float()), zeros(2, 2, 16, 16)
    ops.attention(
        query,
        query,
        zeros(2, 2, 16, value_size),
        table if bias == "table" else dense if bias == "dense" else None,
        window=(4 if left else None, 0 if right else None),
        key_mask=ones.bool() if padded else None,
        segment_ids=ones if packed else None,
        score_mod=_soft_cap(50.0) if capped else None,
        dropout_p=0.5 * drops,
        seed=0,
        sinks=zeros(2) if sinks else None,
    )


def _stock_mask(
    module: Any, mask: Visibility, query: Tensor, key: Tensor, options: dict[str, Any]
) -> Tensor | None:
    queries, keys = query.shape[2], key.shape[2]
    if module.config._attn_implementation != "sdpa" or mask.bias is not None:
        return mask.additive(queries, keys, query)
    plain = mask.key_mask is None and mask.segments is None and mask.left is None
    if plain and (mask.right is None or (mask.right == 0 and queries == keys)):
        options["is_causal"] = mask.right == 0  # Without a mask, SDPA has its quickest kernels.
        return None
    return mask.dense(queries, keys, query.device)


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)


@functools.lru_cache(maxsize=16)
def _soft_cap(cap: float) -> Function:
    return lambda score, batch, head, query, key: cap * lw.tanh(score / cap)


def _get_interface(interface: AttentionInterface, *args: Any, **kwargs: Any) -> Any:
    own = _stock_get_interface(interface, *args, **kwargs)
    return own if own is None else functools.partial(_dispatch, own)


_stock_get_interface = AttentionInterface.get_interface
AttentionInterface.get_interface = _get_interface  # type: ignore[assignment]
masks.intercept()
