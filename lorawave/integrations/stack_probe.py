"""Checks a stack whose own code meets our stand-ins, or whose attention we write again.

A tiny model of its class and settings, with random weights, runs as it is and then as if patched,
with plain torch for the kernels. The two must agree.
"""

from __future__ import annotations

import copy
import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from lorawave.integrations import transformers_attention as attention
from lorawave.integrations import transformers_bypass as bypass
from lorawave.integrations.layer_probe import close, outcome
from lorawave.runtime import private

_TOKENS, _LATER = 140, 3  # More than T5's buckets tell apart.
_SIZES = dict(hidden_size=16, num_attention_heads=4, num_hidden_layers=2, vocab_size=8, d_kv=4)
_SIZES |= dict(intermediate_size=8, ffn_hidden_size=8, d_ff=8, local_radius=5, pad_token_id=1)
_SIZES |= dict(max_seq_len=2 * _TOKENS, max_position_embeddings=2 * _TOKENS)


def folds_alibi(stack: Any) -> bool:
    return stack.config.model_type == "falcon" and stack.config.alibi


def obstacle(stack: Any) -> str | None:
    own = next(cls for cls in type(stack).__mro__ if not cls.__module__.startswith("torch."))
    return private.unobserved(partial(outcome, own, partial(_agrees, own, stack.config)))


def _agrees(own: Any, config: Any) -> bool:
    config = copy.deepcopy(config)
    if getattr(config, "num_kv_heads", None):
        config.num_kv_heads = 2 if config.new_decoder_architecture else 4
    config.update({name: size for name, size in _SIZES.items() if hasattr(config, name)})
    config.output_attentions = False
    model = own(config).float().eval()
    torch.default_generator.manual_seed(0)
    for weight in model.parameters():
        weight.normal_(0, 0.3)
    ids, real = torch.randint(2, 8, (2, _TOKENS)), torch.ones(2, _TOKENS, dtype=torch.int64)
    real[1, :20] = real[1, 50] = 0
    expected = _results(model, ids, real)
    for module in list(model.modules()):
        if bypass.family_of(module):
            bypass.install(module, [*model.children(), model])
        elif type(module).__name__ == "FalconAttention":
            attention.install(module, [model])
    return close(_results(model, ids, real), expected)


def _results(model: Any, ids: Tensor, real: Tensor) -> Tensor:
    """Those of real tokens. A decoder takes the last few from a second call."""
    if not hasattr(model.config, "use_cache") or model.config.model_type == "longt5":
        return model(input_ids=ids, attention_mask=real)[0][real.bool()]
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    run = partial(model, use_cache=True, **{name: DynamicCache()})
    first = run(input_ids=ids[:, :-_LATER], attention_mask=real[:, :-_LATER])[0]
    return torch.cat([first, run(input_ids=ids[:, -_LATER:], attention_mask=real)[0]], 1)[
        real.bool()
    ]
