"""One call of a layer, from its parts and the operators of `ops.layer` or their twins."""

from __future__ import annotations

import functools
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import EncoderDecoderCache

from lorawave.dsl.errors import ArgumentError, KernelError, TargetError
from lorawave.integrations import cache_room
from lorawave.integrations import transformers_attention as attention
from lorawave.integrations import transformers_t5 as t5
from lorawave.integrations.families import Family, rotates
from lorawave.integrations.layer_parts import Part, seeded
from lorawave.integrations.report import SITE, Site
from lorawave.integrations.weights import arriving
from lorawave.ops.layer import Heads, Linear, Norm
from lorawave.reference import layer as twins


class Call(NamedTuple):
    """A layer's arguments. `options` are those that it hands on to the attention function."""

    x: Any
    mask: Any = None
    turns: Any = None
    cache: Any = None
    bias: Any = None
    source: Any = None
    source_mask: Any = None
    source_bias: Any = None
    options: Any = None

    @staticmethod
    def of(given: dict[str, Any]) -> Call:
        """Takes `given` over. The cache has had two names."""
        take = given.pop
        cache, older = take("cache", None), take("past_key_values", None)
        return Call(
            take("hidden_states", None),
            take("attention_mask", None),
            take("position_embeddings", None),
            older if cache is None else cache,
            take("position_bias", None),
            take("encoder_hidden_states", None),
            take("encoder_attention_mask", None),
            take("encoder_decoder_position_bias", None),
            given,
        )


def source_of(module: Any) -> Any:
    """The file of transformers that defines this module's class."""
    for cls in type(module).__mro__:
        if cls.__module__.startswith("transformers.models."):
            return sys.modules[cls.__module__]
    return None


class Run:
    """Once a cache has taken a call's keys, the layer's own code cannot start again.

    So an operator that refuses after that is replaced by its twin, and `refusal` keeps its error.
    `sites` are those of the attention modules that ran inside `attention_half`.
    """

    def __init__(self, operators: Any, family: Family, call: Call, seed: Tensor | None) -> None:
        self.operators, self.family, self.call, self.seed = operators, family, call, seed
        self.stored = False
        self.refusal: KernelError | None = None
        self.sites: list[Site] = []

    def result(self, parts: list[Part]) -> Any:
        call, table, seed = self.call, self.family.table, self.seed
        x, bias, source_bias = call.x, call.bias, None
        for part in parts:
            if seed is not None:
                part = seeded(part, seed)
            if part.output is None:
                x = x + self.route(part.module, self._apply("normalize", x, part.start))
            elif part.kind == "mlp":
                x = self._apply("mlp_half", x, part.start, part.output)
            elif part.kind == "self":
                if table and bias is None:
                    bias = self.table(part.module, x)
                x = self._attention(part, x, None, call.mask, bias)
            elif call.source is None:
                continue
            else:
                source_bias = call.source_bias
                if source_bias is None:
                    source_bias = self.table(part.module, x)
                x = self._attention(part, x, call.source, call.source_mask, source_bias)
            if table and x.dtype == torch.float16:
                x = _clamped(x)
        return (x, bias, source_bias) if table == "shared" else x

    def _apply(self, name: str, *arguments: Any) -> Any:
        try:
            return getattr(self.operators, name)(*arguments)
        except (ArgumentError, TargetError) as error:
            if not self.stored:
                raise
            self.refusal = error.with_traceback(None)
        return getattr(twins, name)(*arguments)

    def _attention(self, part: Part, x: Tensor, source: Any, mask: Any, bias: Any) -> Tensor:
        _, module, heads, output = part
        family, call, seed = self.family, self.call, self.seed
        if rotates(family, module):
            turns = [y.tile(2) for y in call.turns] if family.half_turns else call.turns
            heads = Heads(*heads[:-2], *turns)
        options = {
            **call.options,
            "dropout": getattr(module, family.dropout) if module.training else 0.0,
            "scaling": module.scaling,
        }
        for name, path in family.options:
            options[name] = functools.reduce(getattr, path.split("."), module)
        if bias is not None:
            options["position_bias"] = bias
        if seed is not None and options["dropout"]:
            options[attention.SEED] = seed if source is None else seed + 1
        found = source_of(module)
        function = found.ALL_ATTENTION_FUNCTIONS.get_interface(
            module.config._attn_implementation, found.eager_attention_forward
        )
        held = None
        if call.cache is not None and source is None:
            held = self.growing(module, mask, heads.k)
        whole = call.cache is None and (source is None or source.shape[0] == x.shape[0])
        if (whole or held) and (rules := attention.by_rule(function, module, x, mask, options)):
            self.sites.append(module.__dict__[SITE])
            if whole:
                return self.operators.attention_half(x, heads, output, source, **rules)
            step = functools.partial(self.operators.decoding_half, x, heads, output)
            x = cache_room.grow(held, mask, rules, step)
            self.stored = True
            return x
        qkv = self._heads(module, x, heads, source)
        attended = self.attend(function, module, qkv, mask, options)
        attended = attended.reshape(*x.shape[:2], -1, heads.size).transpose(1, 2)
        return self._apply("project_output", attended, output, x)

    def _heads(self, module: Any, x: Tensor, heads: Heads, source: Any) -> tuple[Any, Any, Any]:
        cache, index = self.call.cache, module.layer_idx
        if source is None:
            q, k, v = self._apply("project_heads", x, heads)
        else:
            q = self._apply("project_heads", x, heads._replace(k=Linear(), v=Linear()))[0]
            if isinstance(cache, EncoderDecoderCache) and cache.is_updated.get(index):
                held = cache.cross_attention_cache.layers[index]
                return q, held.keys, held.values
            _, k, v = self._apply("project_heads", source, heads._replace(norm=Norm(), q=Linear()))
        if cache is not None:
            k, v = self.store(cache, index, k, v, source is not None)
        return q, k, v

    # A rehearsal does these in its own way.

    def growing(self, module: Any, mask: Any, k: Linear) -> Any:
        dtype = arriving(k.weight) if k.packing is None else k.dtype
        return cache_room.growing(self.call.cache, module.layer_idx, mask, dtype)

    def route(self, module: Any, x: Tensor) -> Tensor:
        y = module(x)
        return y[0] if isinstance(y, tuple) else y

    def table(self, module: Any, x: Tensor) -> Tensor:
        return t5.table(module, x)

    def store(self, cache: Any, index: int, k: Tensor, v: Tensor, crosses: bool) -> Any:
        self.stored = True
        if not isinstance(cache, EncoderDecoderCache):
            return cache.update(k, v, index)
        if not crosses:
            return cache.self_attention_cache.update(k, v, index)
        cache.is_updated[index] = True
        return cache.cross_attention_cache.update(k, v, index)

    def attend(self, function: Any, module: Any, qkv: Any, mask: Any, options: Any) -> Tensor:
        return function(module, *qkv, mask, **options)[0]


def _clamped(x: Tensor) -> Tensor:
    """As T5 keeps float16 finite."""
    most = torch.finfo(x.dtype).max
    bound = torch.where(x.isinf().any(), most - 1000, most)
    return x.clamp(-bound, bound)
