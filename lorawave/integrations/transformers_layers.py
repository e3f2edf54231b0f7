"""transformers' layers on `ops.layer`, in place of their modules one by one.

A layer's class is exchanged for a subclass of the same name. A call that cannot run whole runs the
layer's own code, in which attention and LoRA layers are still fused.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker
from transformers import DynamicCache, EncoderDecoderCache, StaticCache
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import output_capturing

from lorawave.dispatch import rehearse
from lorawave.dsl.errors import ArgumentError, TargetError
from lorawave.integrations import layer_memo, layer_probe, placement, seeds, subclasses
from lorawave.integrations import transformers_t5 as t5
from lorawave.integrations.families import Family, family_of
from lorawave.integrations.hooks import any_hooked, any_passed_over, nncf_obstacle
from lorawave.integrations.layer_parts import Reading, Unfusable
from lorawave.integrations.layer_rehearsal import rehearsal, small_call
from lorawave.integrations.layer_run import Call, Run
from lorawave.integrations.report import LAYER, SITE, Candidate, Site
from lorawave.integrations.subclasses import OWN_CLASS
from lorawave.integrations.verdicts import reason_of, under_torch_compile
from lorawave.integrations.weights import arriving
from lorawave.ops import layer as operators
from lorawave.ops.arguments import FLOATS
from lorawave.ops.dropout import seed_tensor
from lorawave.runtime import private

_HOOKED = "_lorawave_hooked"  # What the last call that may be repeated found.
_CACHES = DynamicCache, StaticCache, EncoderDecoderCache
_HOOKS = "a whole layer would skip the hooks on its modules, or a forward that one was given"
_ATTENTIONS = "output_attentions reads the results of its attention"
_autograd = ModuleTracker()


def candidates(model: nn.Module) -> Iterator[Candidate]:
    layer_probe.outcomes.clear()
    for name, layer in model.named_modules():
        if not isinstance(layer, GradientCheckpointingLayer):
            continue
        if family_of(layer) is None:
            reason = f"{type(layer).__name__} is not of a family that lorawave knows"
            yield Candidate(name, layer, LAYER, reason)
        elif placement.is_replaced(layer):
            yield Candidate(name, layer, LAYER, "its forward was replaced")
        else:
            yield Candidate(name, layer, LAYER, None, partial(_install, layer))


def _install(layer: Any) -> str | None:
    """Its modules are patched by now, so only now can it be read."""
    own = subclasses.install(layer, _forward_of)
    try:
        reading = _read(layer, family_of(layer), at_rest=True)  # type: ignore[arg-type]
    except Unfusable as obstacle:
        return obstacle.args[0]
    return _hooks_obstacle(reading) or layer_probe.obstacle(layer, own, reading)


def restore(module: Any) -> None:
    subclasses.restore(module)
    for name in (_HOOKED, layer_memo.MEMOS):
        vars(module).pop(name, None)


def _forward_of(own: Any) -> Any:
    family = family_of(object.__new__(own))
    names = tuple(inspect.signature(own.forward).parameters)[1:]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        step, site = kwargs.pop(seeds.KEYWORD, None), self.__dict__.get(SITE)
        if site is not None:
            call = Call.of(dict(zip(names, args), **kwargs))
            whole = _traced if torch.compiler.is_compiling() else _whole
            if (result := whole(self, family, site, call, step)) is not None:
                return result
        return own.forward(self, *args, **kwargs)

    return forward


def _whole(layer: Any, family: Any, site: Site, call: Call, step: Any, fetches: bool = True) -> Any:
    """The layer's result, or None if it must run its own code."""
    away = fetches and placement.HOOK in layer.__dict__ and placement.offloaded(layer)
    read = partial(_read, layer, family, dtype := arriving(call.x), bool(away))
    decodes = type(call.cache) in _CACHES and getattr(call.x, "shape", ())[1:2] == (1,)
    try:
        keeps = decodes and fetches and not away
        reading = layer_memo.remembered(layer, call.cache, dtype, read) if keeps else read()
        reason = _hooks_as_before(layer, reading, call.x) or _code_obstacle(layer, site, reading)
        reason = reason or _call_obstacle(reading, call)
    except Unfusable as obstacle:
        reason = obstacle.args[0]
    if reason:
        site.decline(reason)
        return None
    if away:
        with placement.fetched(away):
            return _whole(layer, family, site, call, step, False)
    x, drops = call.x, reading.drops
    run = Run(operators, family, call, None)

    def attempt() -> Any:
        run.seed = seeds.of_layer(step, layer, x.device) if drops else None
        return run.result(reading.parts)

    def first() -> Any:
        """A checkpoint counts what its layer saves, so a refusal must come before all of it."""
        if type(x) is Tensor and not private.watched():
            rehearse(partial(rehearsal, reading, call), torch.is_grad_enabled(), checks=True)
        return attempt()

    case = type(layer), x.device, x.dtype, len(reading.parts), drops, call.cache is None
    if (result := site.attempt(case, attempt, (layer, call), first)) is None:
        return None
    if run.refusal is not None:
        site.decline(reason_of(run.refusal))
    else:
        for inner in (*reading.sites, *run.sites):
            inner.count()
    return result


def _traced(layer: Any, family: Any, site: Site, call: Call, _: Any) -> Any:
    """`_whole` under `torch.compile`. Exported graphs and compiled decoding keep the modules."""
    if not under_torch_compile():
        return None
    if call.cache is not None:
        return None
    x = call.x
    try:
        reading = _read(layer, family, arriving(x))
        reason = _hooks_obstacle(reading) or _call_obstacle(reading, call)
        if placement.HOOK in layer.__dict__ and placement.offloaded(layer):
            reason = "a compiled graph cannot fetch its offloaded weights"
        reason = reason or site.verdicts.on(x.device)
    except Unfusable as obstacle:
        reason = obstacle.args[0]
    if not reason:
        casts = torch.is_autocast_enabled(x.device.type) and torch.get_autocast_dtype(x.device.type)
        reason = _tried(
            _likeness(layer, reading), x.device, x.dtype, casts, torch.is_grad_enabled()
        )
    if reason:
        site.decline(reason)
        return None
    run = Run(operators, family, call, seed_tensor(None, x.device) if reading.drops else None)
    result = run.result(reading.parts)
    for each in (site, *reading.sites, *run.sites):
        each.count()
    return result


def _likeness(layer: Any, reading: Reading) -> tuple[Any, ...]:
    size, q = reading.parts[0].start.size, reading.parts[0].start.q
    return type(layer), *map(type, reading.modules), size, *q.shape, q.dtype, q.weight.device


@torch.compiler.assume_constant_result
def _tried(like: Any, device: torch.device, dtype: torch.dtype, casts: Any, learns: bool) -> Any:
    """A compiled graph cannot turn back, so a small call is rehearsed while it is traced.

    That is done for all layers that are `like` the traced one, so that they can share its graph.
    """

    def refusal() -> str | None:
        alike = {}
        for layer in [x for x in subclasses.living if type(x) is like[0]]:
            with contextlib.suppress(Unfusable):
                reading = _read(layer, family_of(layer), casts or dtype)  # type: ignore[arg-type]
                if _likeness(layer, reading) != like:
                    continue
                if reason := layer_probe.obstacle(layer, getattr(layer, OWN_CLASS), reading):
                    return reason
                alike[tuple((x.shape, x.dtype, x.requires_grad) for x in layer.parameters())] = (
                    reading
                )
        try:
            with torch.autocast(device.type, casts or None, enabled=bool(casts)):
                for reading in alike.values():
                    rehearse(
                        partial(rehearsal, reading, small_call(reading, device, dtype)),
                        learns,
                        checks=True,
                    )
        except (ArgumentError, TargetError) as error:
            return reason_of(error)
        return None if alike else "it could not be read while it was traced"

    return private.unobserved(refusal)


def _read(layer: Any, family: Family, dtype: Any = None, at_rest: bool = False) -> Reading:
    reading = Reading(layer, family, at_rest, dtype)
    for part in reading.parts:
        if part.kind != "mlp" and SITE not in part.module.__dict__:
            raise Unfusable("its attention is not patched")
    return reading


def _code_obstacle(layer: Any, site: Site, reading: Reading) -> str | None:
    own = getattr(layer, OWN_CLASS)
    key = site.name, layer_probe.code_of(own, reading)
    if (reason := site.verdicts.get(key, "")) == "":
        reason = site.verdicts[key] = layer_probe.obstacle(layer, own, reading)
    return reason


def _call_obstacle(reading: Reading, call: Call) -> str | None:
    x, cache, family = call.x, call.cache, reading.family
    if not isinstance(x, Tensor) or x.dim() != 3 or x.dtype not in FLOATS:
        return "its input is not [batch, tokens, features] in 16 or 32 bits"
    if cache is not None and type(cache) not in _CACHES:
        return f"its cache is a {type(cache).__name__}"
    if family.rotary and (call.turns is None or call.turns[0].requires_grad):
        return "its rotary embedding is missing or is trained"
    if family.table:
        for part, mask, bias in zip(
            reading.parts, (call.mask, call.source_mask), (call.bias, call.source_bias)
        ):
            builds = bias is None and part.kind != "mlp"
            if builds and not t5.takes_table(part.module, mask, cache):
                return "it builds a dense bias, for code that may read it"
    return nncf_obstacle()


def _hooks_as_before(layer: Any, reading: Reading, x: Tensor) -> str | None:
    """A checkpoint's second run must take the first one's path, though its hooks may be gone."""
    held = layer.__dict__
    if _HOOKED in held and _autograd.is_bw:
        return held[_HOOKED]
    reason = _hooks_obstacle(reading)
    if torch.is_grad_enabled() or getattr(x, "requires_grad", False):
        held[_HOOKED] = reason
    return reason


def _hooks_obstacle(reading: Reading) -> str | None:
    """Of transformers' own hooks, those on inner modules only gather attention's weights."""
    if any_hooked(reading.linears, but_names=True):
        return _HOOKS
    if not any_hooked(reading.modules):
        return None
    if any_passed_over(reading.modules, (output_capturing.__name__, t5.__name__)):
        return _HOOKS
    collected = output_capturing._active_collector.get() or ()
    return _ATTENTIONS if any("attentions" in name for name in collected) else None
