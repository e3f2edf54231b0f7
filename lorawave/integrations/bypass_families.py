"""Attention that transformers computes inside its module, written again around `attend`.

`attend(q, k, v, bias, **keywords)` stands for `ops.attention`. Each function here takes the module,
that, and the module's own arguments by name.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lorawave import ops
from lorawave.integrations import transformers_t5 as t5
from lorawave.integrations.layer_run import source_of
from lorawave.integrations.transformers_attention import settings_of
from lorawave.integrations.transformers_masks import Visibility
from lorawave.integrations.transformers_stacks import STACK

Attend = Callable[..., Any]
Given = dict[str, Any]

MPNET_BUCKETS = 32  # Whatever its config says.
_BUILT = "its masks and biases were built in full, for code that may read them"


def _heads(x: Tensor, size: int) -> Tensor:
    return x.unflatten(-1, (-1, size)).transpose(1, 2)


def _merged(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(2)


def _chance(dropout: Any) -> float:
    return dropout.p if dropout.training else 0.0


def _settings(mask: Visibility, q: Tensor, scale: float | None, p: float) -> Given:
    return settings_of(mask, q.device, {"scaling": scale, "dropout": p})


def _mask_obstacle(_: Any, given: Given) -> str | None:
    return None if isinstance(given.get("attention_mask"), Visibility) else _BUILT


def _additive(given: Given) -> Given:
    if not isinstance(mask := given.get("attention_mask"), Visibility):
        return given
    return given | {"attention_mask": mask.additive(*mask.shape[2:], given["hidden_states"])}


# ALiBi. The bias is the model's own number for each key, which keeps how it counts and rounds them.


def _bloom(module: Any, attend: Attend, given: Given) -> Any:
    joined = _heads(module.query_key_value(given["hidden_states"]), 3 * module.head_dim)
    q, k, v = joined.chunk(3, -1)
    if (cache := given.get("layer_past")) is not None:
        k, v = cache.update(k, v, module.layer_idx)
    bias = given["alibi"].unflatten(0, q.shape[:2]) * module.beta
    p = _chance(module.attention_dropout)
    out = attend(q, k, v, bias, **_settings(given["attention_mask"], q, module.inv_norm_factor, p))
    out = F.dropout(module.dense(_merged(out)), module.hidden_dropout, module.training)
    return given["residual"] + out, None


def _bloom_obstacle(module: Any, given: Given) -> str | None:
    slices = module.slow_but_exact and module.pretraining_tp > 1
    return "slow_but_exact" if slices else _mask_obstacle(module, given)


def _mpt(module: Any, attend: Attend, given: Given) -> Any:
    joined = module.Wqkv(given["hidden_states"])
    if module.clip_qkv:
        joined = joined.clamp(-module.clip_qkv, module.clip_qkv)
    q, k, v = _heads(joined, module.head_dim).chunk(3, 1)
    if (cache := given.get("cache", given.get("past_key_values"))) is not None:
        k, v = cache.update(k, v, module.layer_idx)
    bias, p = given["position_bias"], module.attn_dropout_p if module.training else 0.0
    bias = None if bias is None else bias[..., -k.shape[2] :]
    out = attend(q, k, v, bias, **_settings(given["attention_mask"], q, module.softmax_scale, p))
    return module.out_proj(_merged(out)), None


def _mpt_stock(given: Given) -> Given:
    if not isinstance(given.get("attention_mask"), Visibility):
        return given
    return given | {"attention_mask": _additive(given)["attention_mask"].bool()}


# T5's buckets. The table travels from layer to layer in place of the dense bias.


def _is_table(bias: Any) -> bool:
    return isinstance(bias, Tensor) and bias.dim() == 2


def _mpnet(module: Any, attend: Attend, given: Given) -> Any:
    x: Tensor = given["hidden_states"]
    bias: Any = given.get("position_bias")
    q, k, v = (_heads(f(x), module.attention_head_size) for f in (module.q, module.k, module.v))
    bias = ops.T5Bias(bias, bidirectional=True) if _is_table(bias) else bias
    settings = _settings(given["attention_mask"], q, None, _chance(module.dropout))
    return (module.o(_merged(attend(q, k, v, bias, **settings))),)


def _mpnet_stock(given: Given) -> Given:
    x, table = given["hidden_states"], given.get("position_bias")
    if table is not None and _is_table(table):
        bias = t5.expanded(ops.T5Bias(table, bidirectional=True), x.shape[1], x.shape[1])
        given = given | {"position_bias": bias.to(x.dtype)}
    return _additive(given)


def _long_t5(module: Any, attend: Attend, given: Given) -> Any:
    """Local attention is a window. Transient-global attention adds a key for each block of tokens.

    Its two tables travel side by side.
    """
    x, mask, tables = given["hidden_states"], given["mask"], given.get("position_bias")
    transient, size = hasattr(module, "global_block_size"), module.key_value_proj_dim
    if tables is None:
        tables = t5.table(module, x)
        if transient:
            more = t5.entries(module.global_relative_attention_bias, tables.shape[0], x)
            tables = torch.cat([tables, more], 1)
    if not transient:  # The stack has cut it into blocks, in which each real token sees itself.
        mask = mask[:, 0].diagonal(module.block_len, -2, -1).flatten(1)[:, : x.shape[1]]
    q, k, v = (_heads(f(x), size) for f in (module.q, module.k, module.v))
    settings = {"scale": 1.0, "dropout_p": module.dropout if module.training else 0.0}
    settings["return_lse"] = transient
    bias, window = t5.bias_of(module, tables[:, : q.shape[1]]), (module.block_len - 1,) * 2
    out = attend(q, k, v, bias, window=window, key_mask=mask != 0, **settings)
    if transient:
        far = _to_blocks(module, attend, x, q, mask, tables[:, q.shape[1] :], settings)
        shares = torch.stack([lse for _, lse in (out, *far)]).clamp(min=-1e38).softmax(0)
        parts = [part * share[..., None] for (part, _), share in zip((out, *far), shares)]
        out = sum(parts[1:], parts[0]).to(out[0].dtype)
    return module.o(_merged(out)), tables


def _to_blocks(
    module: Any, attend: Attend, x: Tensor, q: Tensor, mask: Tensor, table: Tensor, settings: Given
) -> list[Any]:
    """Attention to the blocks' sums, as two results with their lse. Each token is in one of them.

    The bias goes by the distance in blocks. With the places in a block taken as heads, that is T5's
    usual bias. The tokens after a row's last whole block count as in it, and so share one row.
    """
    width, length = module.global_block_size, x.shape[1]
    block, real = source_of(module)._make_global_fixed_block_ids(mask, width)
    count, block = real.shape[1], block.long()
    places = (block + 1)[..., None].expand_as(x)
    sums = x.new_zeros(x.shape[0], count + 1, x.shape[2], dtype=torch.float32)
    sums = module.global_input_layer_norm(sums.scatter_add(1, places, x.float())[:, 1:].to(x.dtype))
    k, v = (_heads(f(sums), module.key_value_proj_dim) for f in (module.k, module.v))
    late = (block != torch.arange(length, device=x.device) // width).int()
    keys, extra = real.int() - 1, -length % width  # A real block's segment is 0.

    folded = F.pad(q, (0, 0, 0, extra)).unflatten(2, (-1, width)).transpose(2, 3).flatten(1, 2)
    bias = t5.bias_of(module, table.repeat_interleave(width, 1))
    own = attend(folded, k, v, bias, key_mask=real != 0, query_offset=0, **settings)
    out, lse = (
        y.unflatten(1, (-1, width)).transpose(2, 3).flatten(2, 3)[:, :, :length] for y in own
    )

    ahead = torch.arange(count, device=x.device) - block.amax(1, keepdim=True)
    sizes = table.shape[0], module.relative_attention_max_distance
    row = table[module._relative_position_bucket(ahead, not module.is_decoder, *sizes)]
    last = attend(q, k, v, row.mT[:, :, None], segment_ids=(1 - late, keys), **settings)
    return [(out, lse.masked_fill(late.bool()[:, None], -torch.inf)), last]


def _long_t5_obstacle(module: Any, given: Given) -> str | None:
    """The first layer decides for the rest."""
    mask, bias = given.get("mask"), given.get("position_bias")
    if _is_table(bias):
        return None
    if mask is None:
        return "it has no mask, as under torch.compile without an attention_mask"
    width = getattr(module, "global_block_size", None)
    if width is not None and (width & (width - 1) or mask.dtype in (torch.half, torch.bfloat16)):
        return "rounding decides its blocks: their size is no power of 2, or the mask has 16 bits"
    first = bias is None and module.has_relative_attention_bias
    return None if first and module.__dict__[STACK].by_rule else _BUILT


def _long_t5_stock(given: Given) -> Given | None:
    return None if _is_table(given.get("position_bias")) else given


class Family(NamedTuple):
    """`stock` turns the stand-ins among a call's arguments into what the module's own code takes.

    It gives None if it cannot. `skipped` names a submodule that `forward` does not call.
    """

    kind: str
    forward: Callable[[Any, Attend, Given], Any]
    obstacle: Callable[[Any, Given], str | None]
    stock: Callable[[Given], Given | None]
    skipped: str | None = None


_ALIBI, _TABLE = "attention with ALiBi", "attention with T5's table"
_LONG_T5 = Family(_TABLE, _long_t5, _long_t5_obstacle, _long_t5_stock)

FAMILIES = {
    "BloomAttention": Family(_ALIBI, _bloom, _bloom_obstacle, _additive, "attention_dropout"),
    "MptAttention": Family(_ALIBI, _mpt, _mask_obstacle, _mpt_stock),
    "MPNetSelfAttention": Family(_TABLE, _mpnet, _mask_obstacle, _mpnet_stock, "dropout"),
    "LongT5LocalAttention": _LONG_T5,
    "LongT5TransientGlobalAttention": _LONG_T5,
}
