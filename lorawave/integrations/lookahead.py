"""Starts a whole model's compiles at its first fused call, instead of one layer after another.

It guesses the other layers' or modules' calls, and the loss's, from that one's input, and
rehearses them on empty tensors. No module runs and nothing is launched, so a wrong guess costs only
its compile.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lorawave import ops
from lorawave.codegen import jobs
from lorawave.dispatch import rehearse
from lorawave.integrations.report import EXPERTS, LAYER, LOSS, NORM, SITE
from lorawave.integrations.weights import arriving
from lorawave.ops.layer import Linear
from lorawave.runtime import builds, private

Guesses = Iterator[tuple[Hashable, Callable[[], Any]]]
"""Calls, each after a key that equal ones share."""

_FEWEST_CORES = 4  # With fewer, one layer's kernels already keep them busy.
_WIDEST = 8  # Times the input's width. A vocabulary's head may get far fewer tokens.


def look_ahead(modules: list[weakref.ref[nn.Module]], given: Any) -> None:
    """`given` is a LoRA layer's input, or a layer and its `Call`: the first call of its kind."""
    if jobs.cores() < _FEWEST_CORES or private.watched():
        return
    x, learns = given if isinstance(given, Tensor) else given[1].x, torch.is_grad_enabled()
    alive = [module for ref in modules if (module := ref()) is not None and SITE in vars(module)]
    with builds.longest_first(), contextlib.suppress(Exception), torch.no_grad():
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        layers = [m for m in alive if (site := vars(m)[SITE]).kind == LAYER and not site.reason]
        guesses: Guesses
        if given is x:
            covered = {module for layer in layers for module in layer.modules()}
            rest = [module for module in alive if module not in covered]
            passes, (_, first) = {False, learns}, next(_linears(rest, x))
            guesses = chain(_attentions(rest, x, learns), _linears(rest, x))
        else:
            from lorawave.integrations import layer_rehearsal

            guesses = layer_rehearsal.guesses(layers, given[0], given[1], learns)
            passes, (_, first) = {learns}, next(guesses)
        if not any(rehearse(first, backward) for backward in sorted(passes)):
            return
        guesses = chain(guesses, _experts(alive, x, learns), _norms(alive, x, learns))
        calls = dict(chain(guesses, _losses(alive, x) if learns else ()))
        for backward in sorted(passes):
            for call in calls.values():
                with contextlib.suppress(Exception):
                    rehearse(call, backward)


def _experts(modules: list[Any], x: Tensor, learns: bool) -> Guesses:
    """A router is taken to give weights of the dtype that it multiplies in."""
    if not (found := [m for m in modules if vars(m)[SITE].kind == EXPERTS]):
        return
    from lorawave.integrations import transformers_experts

    readers = {module: partial(transformers_experts.read, module) for module in found}
    if "peft" in sys.modules:
        from lorawave.integrations import peft_experts

        readers |= peft_experts.readers(modules)

    def call(read: Any, choices: int) -> None:
        (*layers, gate), tokens = read(), x.detach().flatten(0, -2).requires_grad_(learns)
        ids = x.new_empty((len(tokens), choices), dtype=torch.int64)
        weights = x.new_empty(ids.shape, dtype=arriving(x), requires_grad=learns)
        ops.routed_experts(tokens, ids, weights, *layers, gate=gate)

    for module, read in readers.items():
        choices = _number(module.config, "num_experts_per_tok", "moe_topk", "moe_k")
        if not isinstance(parts := read(), str):
            tensors = [y for layer in parts[:2] for y in layer if isinstance(y, Tensor)]
            key = [(y.shape, y.dtype, y.requires_grad) for y in tensors]
            yield (EXPERTS, *key), partial(call, read, choices)


def _norms(modules: list[Any], x: Tensor, learns: bool) -> Guesses:
    if norms := [module for module in modules if vars(module)[SITE].kind == NORM]:
        from lorawave.integrations import transformers_norms

        yield from transformers_norms.guesses(norms, x, learns)


def _losses(modules: list[Any], x: Tensor) -> Guesses:
    if heads := [module for module in modules if vars(module)[SITE].kind == LOSS]:
        from lorawave.integrations import transformers_loss

        yield from transformers_loss.guesses(heads, x)


def _seed(x: Tensor) -> Tensor:
    """In place of one that would be drawn."""
    return x.new_empty((), dtype=torch.int64)


def _linears(modules: list[Any], x: Tensor) -> Guesses:
    from lorawave.integrations import peft_lora

    def call(linear: Linear) -> None:
        given = x.new_empty((*x.shape[:-1], linear.shape[1]), dtype=linear.dtype)
        peft_lora.run(linear, given.requires_grad_(), _seed(x))

    for layer in modules:
        if not isinstance(layer, peft_lora.Fused):
            continue
        if isinstance(found := peft_lora.at_work(layer, arriving(x)), str) or found.a is None:
            continue
        if found.weight.device == x.device and max(found.shape) <= _WIDEST * x.shape[-1]:
            key = [(t.shape, t.dtype, t.requires_grad) for t in found if isinstance(t, Tensor)]
            yield (*key, found.shape, found.dropout.p), partial(call, found)


def _attentions(modules: list[Any], x: Tensor, learns: bool) -> Guesses:
    """A decoder that has yet to start is taken to get as many tokens, but only in training."""
    modules = [m for m in modules if vars(m)[SITE].kind.startswith("attention")]
    if not (modules := [m for m in modules if hasattr(m, "config")]):
        return
    from lorawave.integrations import transformers_t5 as t5
    from lorawave.integrations.transformers_attention import _soft_cap
    from lorawave.integrations.transformers_masks import Visibility, running

    def call(module: Any, mask: Visibility, heads: int, groups: int, size: int, p: float) -> None:
        batch, _, queries, keys = mask.shape
        q, k, v = (
            x.new_empty((batch, *rows, size)).transpose(1, 2).requires_grad_()
            for rows in ((queries, heads), (keys, groups), (keys, groups))
        )
        bias, cap = None, getattr(module, "attn_logit_softcapping", None)
        if t5.family(module) and module.has_relative_attention_bias:
            bias = t5.bias_of(module, t5.empty_table(module, x))
        ops.attention(
            q,
            k,
            v,
            bias,
            window=(mask.left, mask.right),
            query_offset=mask.offset,
            key_mask=mask.key_mask,
            segment_ids=mask.segments,
            score_mod=None if cap is None else _soft_cap(cap),
            dropout_p=p,
            seed=_seed(x),
            sinks=getattr(module, "sinks", None),
        )

    masks = getattr(running, "masks", ())
    decodes = any(mask.right == 0 for mask in masks)
    for module in modules:
        config, causal = module.config, getattr(module, "is_causal", True)
        early = not decodes and (causal or getattr(module, "is_decoder", False))
        if not masks or (early and not learns) or (t5.family(module) and module.layer_idx):
            continue
        heads = config.num_attention_heads
        groups = getattr(config, "num_key_value_heads", None) or heads
        size = _number(module, "head_dim", "key_value_proj_dim", "attention_head_size", "head_size")
        p = _number(module, "attention_dropout", "attn_dropout", "dropout") * module.training
        table = getattr(module, "has_relative_attention_bias", None)
        for mask in masks:
            key = mask, causal, table, heads, groups, size, p
            if causal and not decodes:
                mask = Visibility(mask.shape, right=0)
            if causal == (mask.right == 0):
                yield key, partial(call, module, mask, heads, groups, size, p)


def _number(module: Any, *names: str) -> Any:
    """Each family has its own name for a setting, and some keep a probability in a dropout."""
    found = next((getattr(module, name) for name in names if hasattr(module, name)), 0)
    return getattr(found, "p", found)
