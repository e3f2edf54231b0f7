"""Checks that a layer's own code computes what its family's description says.

Code from outside transformers and torch is never passed over, whatever it computes. The rest runs
on a stand-in, which has the layer's classes and settings around tiny random weights, and must agree
with `reference.layer`. That takes a few milliseconds for each class and configuration.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache

from lorawave import reference
from lorawave.integrations import transformers_t5 as t5
from lorawave.integrations.families import Family
from lorawave.integrations.hooks import foreign
from lorawave.integrations.layer_parts import Reading, inputs_of, is_routed, located
from lorawave.integrations.layer_run import Call, Run, source_of
from lorawave.integrations.placement import is_replaced
from lorawave.integrations.report import SITE
from lorawave.integrations.subclasses import OWN_CLASS
from lorawave.integrations.transformers_attention import SEED, STAND_IN
from lorawave.integrations.transformers_masks import Visibility
from lorawave.ops.layer import Norm
from lorawave.reference import layer as twins
from lorawave.reference.dropout import dropout
from lorawave.runtime import private

_WIDTH, _INNER, _TOKENS = 8, 12, 5
_SIMPLE = bool, int, float, str, type(None)
_INCIDENTAL = SITE, "layer_idx", "training", "gradient_checkpointing"
_UNREAD = SEED, "position_bias", "position_ids", "use_cache", "output_attentions"

outcomes: dict[Any, str | None] = {}
"""By code and settings. Each `patch` empties it."""


def code_of(own: Any, reading: Reading) -> tuple[Any, ...]:
    """What a monkeypatch would change. `own` is the layer's class before the patch."""
    classes = _classes(own, reading)
    found = source_of(reading.parts[0].module)
    helpers = getattr(found, "apply_rotary_pos_emb", None), getattr(found, "rotate_half", None)
    return *classes, *[cls.forward for cls in classes], *helpers


def obstacle(layer: Any, own: Any, reading: Reading) -> str | None:
    for cls in _classes(own, reading):
        if owner := foreign(cls.forward):
            return f"the forward of {cls.__name__} is from {owner}"
    holders = layer, reading.parts[0].module.config, *reading.modules
    sizes = [x.shape for module in reading.modules for x in module.parameters(False)]
    key = code_of(own, reading), *map(settings, holders), *sizes
    if key not in outcomes:
        outcomes[key] = private.unobserved(
            partial(outcome, own, lambda: _StandIn(layer, own, reading.family).agrees())
        )
    return outcomes[key]


def norm_obstacle(norm: Any, family: Family) -> str | None:
    """The same check for a norm on its own."""
    own = getattr(norm, OWN_CLASS, type(norm))
    if owner := foreign(own.forward):
        return f"the forward of {own.__name__} is from {owner}"

    def agrees() -> bool:
        copy, random = hollow(norm, own), generator()
        _shrink(copy, family, random(_WIDTH))
        x, eps = random(2, _TOKENS, _WIDTH), getattr(copy, family.eps)
        found = twins.normalize(x, Norm(copy.weight, None, eps, family.offset))
        return close(found, copy.forward(x))

    return private.unobserved(partial(outcome, own, agrees))


def _classes(own: Any, reading: Reading) -> list[Any]:
    return [own, nn.Linear, *map(type, reading.modules)]


def settings(holder: Any) -> tuple[Any, ...]:
    held = vars(holder).items()
    return tuple(x for x in held if type(x[1]) in _SIMPLE and not x[0].startswith(_INCIDENTAL))


def outcome(own: Any, agrees: Callable[[], bool]) -> str | None:
    differs = f"{own.__name__} does not compute what lorawave expects of its family"
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return None if agrees() else differs
    except Exception as error:
        return f"{differs}: a tiny copy raised {type(error).__name__}"


class _StandIn:
    def __init__(self, layer: Any, own: Any, family: Family) -> None:
        self.family, self.seed, self.seen = family, torch.tensor(0), list[Any]()
        self.random = generator()
        self.layer = hollow(layer, own)
        self.layer.gradient_checkpointing = False
        for half, owner, module in located(self.layer, family):
            for name in filter(None, (half.norm, half.after)):
                _shrink(owner._modules[name], family, self.random(_WIDTH))
            if is_routed(module):
                vars(module)["forward"] = lambda x, pair=half.pair: (
                    (x.sin(), x) if pair else x.sin()
                )
                continue
            names, inner = inputs_of(half, module), _INNER
            if half.kind == "mlp":
                joined = len(names) == 1 and half.plain is None
                sizes = [2 * _INNER if joined else _INNER] * len(names)
            else:
                sizes = [module._modules[name].out_features for name in names]
                inner = module._modules[half.output].in_features
                self._attention(module, half.head_norms or ())
            for name, size in zip(names, sizes):
                module._modules[name] = self._linear(_WIDTH, size)
            module._modules[half.output] = self._linear(inner, _WIDTH)
        drops = [x for x in Reading(self.layer, family).modules if type(x) is nn.Dropout]
        for stream, module in enumerate(drops, 2):
            vars(module).update(p=0.25, forward=partial(dropout, p=0.25, seed=self.seed + stream))
        self.reading = Reading(self.layer, family)

    def _linear(self, inputs: int, outputs: int) -> nn.Linear:
        linear = nn.Linear(inputs, outputs, device="meta")
        linear.weight = nn.Parameter(self.random(outputs, inputs) * inputs**-0.5)
        linear.bias = nn.Parameter(self.random(outputs) / 4)
        return linear

    def _attention(self, module: Any, norms: tuple[str, ...]) -> None:
        vars(module)[STAND_IN] = self._attend
        setattr(module, self.family.dropout, 0.125)
        for norm in [module._modules[name] for name in norms]:
            _shrink(norm, self.family, self.random(len(norm.weight)))
        if getattr(module, "has_relative_attention_bias", False):
            table = self.random(module.relative_attention_num_buckets, module.n_heads)
            module._modules["relative_attention_bias"] = nn.Embedding.from_pretrained(table)

    def _attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any
    ) -> Any:
        """Stands for the attention function, and notes what that would have been asked."""
        asked = {name: x for name, x in options.items() if x is not None and name not in _UNREAD}
        self.seen.append((mask, asked))
        bias = options.get("position_bias")
        if t5.is_table(module, bias):
            bias = t5.dense(module, bias, q, k, mask)  # type: ignore[arg-type]
        return reference.attention(q, k, v, bias).transpose(1, 2), None

    def agrees(self) -> bool:
        """Without a cache, with an empty one, and with the one that this has filled."""
        crosses = any(part.kind == "cross" for part in self.reading.parts)
        caches: list[Any] = [
            EncoderDecoderCache(DynamicCache(), DynamicCache()) if crosses else DynamicCache()
            for _ in range(2)
        ]
        names = inspect.signature(self.layer.forward).parameters
        name = "cache" if "cache" in names else "past_key_values"
        for (ours, theirs), offset in (([None, None], 0), (caches, 0), (caches, _TOKENS)):
            given = self._arguments(offset, crosses)
            expected, asked = self.layer.forward(**given, **{name: theirs}), [*self.seen]
            run = Run(twins, self.family, Call.of({**given, name: ours}), self.seed)
            found = run.result(self.reading.parts)
            if type(found) is not type(expected) or self.seen != asked * 2:
                return False
            if isinstance(found, tuple):
                if [x is None for x in found] != [x is None for x in expected]:
                    return False
                found, expected = found[0], expected[0]
            if not close(found, expected):
                return False
            self.seen.clear()
        return True

    def _arguments(self, offset: int, crosses: bool) -> dict[str, Any]:
        def mask() -> Visibility:
            return Visibility((2, 1, _TOKENS, _TOKENS), offset=offset)

        given = dict(hidden_states=self.random(2, _TOKENS, _WIDTH), attention_mask=mask(), novel=1)
        if crosses:
            source = self.random(2, _TOKENS + 1, _WIDTH)
            given |= dict(encoder_hidden_states=source, encoder_attention_mask=mask())
        if self.family.rotary:
            size = self.reading.parts[0].start.size
            halves = self.random(2, 2, _TOKENS, size // 2)
            given["position_embeddings"] = tuple(halves.tile(1 if self.family.half_turns else 2))
        return given


def generator() -> Callable[..., Tensor]:
    return partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)


def close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).norm() <= 1e-5 * expected.norm())


def _shrink(norm: Any, family: Family, noise: Tensor) -> None:
    """Its epsilon is large enough to show."""
    norm._parameters["weight"] = nn.Parameter(noise / 4 + 1 - family.offset)
    vars(norm).pop("weight", None)
    setattr(norm, family.eps, 0.1)


def hollow(module: Any, cls: Any) -> Any:
    """A copy in training mode that shares the weights, and has neither hooks nor a patch."""
    copy = object.__new__(cls)
    held = {key: x for key, x in vars(module).items() if not key.startswith(SITE)}
    held.pop("compute_bias", None)
    if not is_replaced(module):  # Then it is accelerate's, and bound to the original.
        held.pop("forward", None)
    vars(copy).update(held | vars(nn.Module()))
    copy._parameters.update(module._parameters)
    copy._buffers.update(module._buffers)
    for name, child in module._modules.items():
        leaf = child is None or hasattr(child, "in_features")
        copy._modules[name] = child if leaf else hollow(child, type(child))
    return copy
