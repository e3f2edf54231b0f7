"""Decides, as a stack of layers starts to run, whether it may do without dense masks and biases.

It may if only transformers' own code and patched attention will see what stands in for them. A hook
or a layer of the user's gets the tensors that it would get in an unpatched model.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.masking_utils import create_masks_for_generate

from lorawave.integrations import seeds
from lorawave.integrations.hooks import all_are_watched, any_foreign, remove_hooks
from lorawave.integrations.report import SITE
from lorawave.integrations.subclasses import OWN_CLASS
from lorawave.integrations.transformers_masks import OPAQUE_STACKS, running
from lorawave.integrations.verdicts import Verdicts

STACK = "_lorawave_stack"  # The attribute under which a stack and its attention keep the `Stack`.

_TABLE = "relative_attention_bias"
# The attributes that lead from a stack to its attention, and on to T5's table.
_PATH = frozenset(
    (
        *("encoder", "layers", "layer", "block", "h", "self_attn", "encoder_attn", "attn"),
        *("attention", "crossattention", "self", "SelfAttention", "EncDecAttention"),
        *("blocks", "self_attention", "LocalSelfAttention", "TransientGlobalSelfAttention"),
        *(_TABLE, f"global_{_TABLE}"),
    )
)
# These pass masks by position or return weights, so even a hook without `with_kwargs` sees them.
_POSITIONAL = (
    *("t5", "mt5", "umt5", "longt5", "switch_transformers"),
    *("gpt2", "bart", "bert", "roberta", "bloom", "mpt", "mpnet"),
)
_WRAPPERS = ("gemma3",)  # Multimodal models that make their text model's masks.


@dataclass(eq=False)
class Stack:
    """What held when the stack last started. A checkpoint's second run reads it again."""

    positional: bool
    by_rule: bool = False
    shows_weights: bool = False
    verdicts: Verdicts = field(default_factory=Verdicts)


def install(attention: nn.Module, ancestors: list[Any]) -> None:
    """`ancestors` are the modules above `attention`, nearest first."""
    if (stack := stack_among(ancestors)) is None:
        return
    if STACK not in vars(stack):
        vars(stack)[STACK] = Stack(stack.config.model_type in _POSITIONAL)
        _enclose(stack, _start)
        above = ancestors[ancestors.index(stack) :]
        for module in above[1:]:
            # PEFT calls its model's `forward`, which skips hooks.
            tuner = type(module).__module__.startswith("peft.tuners") and module.model is stack
            if tuner or (_model_type(module) in _WRAPPERS and module is above[1]):
                _enclose(module, partial(_enter_above, stack))
        for n, module in enumerate(above):
            if _model_type(module) not in (*OPAQUE_STACKS, *_WRAPPERS) or _is_custom(module):
                break
            if module.can_generate() and module.get_decoder() is stack:
                _serve_generate(module, above[: n + 1])
    vars(attention)[STACK] = vars(stack)[STACK]


def restore(module: nn.Module) -> None:
    vars(module).pop(STACK, None)
    remove_hooks(module, (_start, _enter_above, _leave))
    if getattr(vars(module).get("create_masks_for_generate"), "func", None) is _for_generate:
        del vars(module)["create_masks_for_generate"]


def stack_among(ancestors: list[Any]) -> Any:
    """The nearest model, if it is of a family that hands its masks on unread."""
    model = next((module for module in ancestors if isinstance(module, PreTrainedModel)), None)
    return model if _model_type(model) in OPAQUE_STACKS else None


def _model_type(module: Any) -> str | None:
    return module.config.model_type if isinstance(module, PreTrainedModel) else None


def _enclose(module: nn.Module, enter: Callable[..., Any]) -> None:
    module.register_forward_pre_hook(enter, with_kwargs=True)
    module.register_forward_hook(_leave, always_call=True)


def _start(stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Beyond `_enter`, it serves a stack of whole layers, whose ways are known."""
    _enter(stack, args, kwargs)
    held = stack._modules.get("layers", stack._modules.get("block"))
    if getattr(running, "config", None) is None or held is None or _is_watched(stack, False):
        return None
    layers = [*held._modules.values()]
    if not all([hasattr(layer, OWN_CLASS) and "forward" not in layer.__dict__ for layer in layers]):
        return None
    if kwargs.get("position_ids") is None:
        running.packed = False if len(args) < 3 else None
    else:
        running.packed = True if kwargs.get("cu_seq_lens_q") is not None else None
    if not stack.training or torch.compiler.is_compiling() or len(set(layers)) < len(layers):
        return None
    return args, {**kwargs, seeds.KEYWORD: seeds.Step(layers)}


def _enter(stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (record := stack.__dict__.get(STACK)) is None:
        return
    config, carriers = stack.config, _carriers(stack)
    inputs = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    name = config._attn_implementation
    by_rule = (
        name in ("sdpa", "eager") and len(inputs) > 0 and not record.verdicts.on(inputs[0].device)
    )
    by_rule = by_rule and not (_is_custom(stack) or _any_looks(carriers, record.positional))
    shows_weights = False
    if name == "eager":
        hooked = [m for m in carriers if any_foreign(m._forward_hooks.values())]
        asked = kwargs.get("output_attentions") or config.output_attentions
        shows_weights = bool(asked) or any(map(_returns_weights, hooked))
        if getattr(config, "reorder_and_upcast_attn", False):
            by_rule = False
            for site in [module.__dict__[SITE] for module in carriers if SITE in module.__dict__]:
                site.decline("reorder_and_upcast_attn bypasses transformers' AttentionInterface")
    record.by_rule, record.shows_weights = by_rule, shows_weights
    running.config = config if by_rule else None


def _enter_above(stack: Any, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not _is_watched(stack, True):
        _enter(stack, args, kwargs)


def _leave(*_: Any) -> None:
    running.config, running.masks, running.packed = None, (), None


def _carriers(module: Any) -> list[Any]:
    """The modules that masks pass through. They are sought each time, as layers can be swapped."""
    found, parents = [], [module]
    while parents:
        for name, child in parents.pop()._modules.items():
            # A list's entries are numbered, and a wrapper's content is private.
            if child is not None and (name in _PATH or name[0] in "_0123456789"):
                found.append(child)
                parents.append(child)
    return found


def _any_looks(modules: list[Any], positional: bool) -> bool:
    """Whether one of these modules, or a hook on it, may look into a mask or a bias."""
    classes = {}
    for module in modules:
        held = module.__dict__
        hooked = held["_forward_pre_hooks"] or held["_forward_hooks"]
        if (hooked and _is_watched(module, positional)) or (
            "forward" in held and _is_custom(module)
        ):
            return True
        classes[type(module), STACK in held] = module
    for (cls, patched), module in classes.items():
        bare = not patched and cls.__name__.endswith("Attention") and not _is_wrapper(module)
        if bare or any_foreign((getattr(cls, OWN_CLASS, cls).forward,)):
            return True
    return all_are_watched()


def _is_wrapper(module: Any) -> bool:
    inner = [name for name in module._modules if name in _PATH and not name.endswith(_TABLE)]
    return type(module).__name__.endswith("Attention") and len(inner) > 0


def _returns_weights(module: Any) -> bool:
    layers = "LongT5Block", "FalconDecoderLayer"
    return _is_wrapper(module) or type(module).__name__.endswith(layers)


def _is_custom(module: Any) -> bool:
    return any_foreign((module.__dict__.get("forward", type(module).forward),))


def _is_watched(module: Any, positional: bool) -> bool:
    hooks = {**module._forward_pre_hooks, **module._forward_hooks}
    keys = [*module._forward_pre_hooks_with_kwargs, *module._forward_hooks_with_kwargs]
    return any_foreign(hooks.values() if positional else [hooks[key] for key in keys])


def _serve_generate(model: Any, path: list[Any]) -> None:
    """With a static cache, `generate` makes the masks before the model starts.

    `path` leads up from its decoder. Only the hooks are kept, as the model would be a cycle.
    """
    create = getattr(model, "create_masks_for_generate", create_masks_for_generate)
    if getattr(create, "__self__", None) is model:  # BLOOM's, which makes no mask.
        return
    hooks = [x for module in path for x in (module._forward_pre_hooks, module._forward_hooks)]
    vars(model)["create_masks_for_generate"] = partial(_for_generate, create, path[0], hooks)


def _for_generate(
    create: Callable[..., Any], stack: Any, hooks: list[Any], *args: Any, **request: Any
) -> Any:
    try:
        if not any_foreign(hook for held in hooks for hook in held.values()):
            _enter(stack, args, request)
        if getattr(running, "config", None) is not None and "config" in request:
            running.config = request["config"].get_text_config()  # T5's stacks hold copies.
        return create(*args, **request)
    finally:
        _leave()
