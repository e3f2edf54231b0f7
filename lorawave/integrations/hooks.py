"""Finding and removing the hooks of torch's modules, for which torch has no public way."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as everywhere

from lorawave.integrations.placement import is_replaced
from lorawave.runtime import private

# Their hooks and layers hand masks on unread.
_TRUSTED = ("transformers.", "torch.", "lorawave.", "peft.", "accelerate.", "deepspeed.")


def any_foreign(functions: Iterable[Any]) -> bool:
    """Whether one of these is the user's own, or from a library that is not known here."""
    for function in functions:
        if type(function) is partial:
            function = function.func
        if not (getattr(function, "__module__", None) or "").startswith(_TRUSTED):
            return True
    return False


def foreign(function: Any) -> str | None:
    """By its globals, since `functools.wraps` copies `__module__`."""
    while function is not None:
        owner = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
        function = getattr(function, "__wrapped__", None)
        decorates = function is not None and owner.startswith("kernels.")  # For transformers.
        if not decorates and not owner.startswith(("transformers.", "torch.")):
            return owner
    return None


def all_are_watched() -> bool:
    """Whether a foreign hook is registered for every module."""
    before, after = everywhere._global_forward_pre_hooks, everywhere._global_forward_hooks
    return len(before) + len(after) > 0 and any_foreign([*before.values(), *after.values()])


def gives_adapter_names(hook: Any) -> bool:
    """Whether it is the hook by which PEFT tells a layer each row's adapter."""
    function = hook.func if type(hook) is partial else None
    return getattr(function, "__name__", None) == "_adapter_names_pre_forward_hook"


def any_hooked(modules: Iterable[nn.Module], but_names: bool = False) -> bool:
    """Whether calling one of these does more than run its class's `forward` on its device."""
    for module in modules:
        held = module.__dict__  # An attribute of a module takes longer to find.
        if held["_forward_hooks"]:
            return True
        before = held["_forward_pre_hooks"]
        if before and not (but_names and all(map(gives_adapter_names, before.values()))):
            return True
        if "forward" in held and is_replaced(module):
            return True
        if held["_backward_hooks"] or held["_backward_pre_hooks"]:
            return True
    return all_are_watched()


def any_backward_hook(module: nn.Module) -> bool:
    own = module._backward_hooks or module._backward_pre_hooks
    return bool(own or everywhere._global_backward_hooks or everywhere._global_backward_pre_hooks)


def any_passed_over(modules: Iterable[nn.Module], spared: tuple[str, ...]) -> bool:
    """`any_hooked`, but for the forward hooks that the files in `spared` define."""
    for module in modules:
        held = module.__dict__
        if is_replaced(module) or held["_backward_hooks"] or held["_backward_pre_hooks"]:
            return True
        for hook in (*held["_forward_hooks"].values(), *held["_forward_pre_hooks"].values()):
            if getattr(hook, "__module__", None) not in spared:
                return True
    return all_are_watched()


def nncf_obstacle() -> str | None:
    """NNCF's hooks are on torch's calls, which a mode of its own sees while its model runs."""
    for mode in () if torch.compiler.is_compiling() else private.function_modes():
        if type(mode).__module__.startswith("nncf."):
            return "NNCF may have quantised its weights"
    return None


def remove_hooks(module: nn.Module, functions: tuple[Any, ...]) -> None:
    """By their functions, since a hook's handle would not follow the model into a copy."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in list(hooks.items()):
            if getattr(hook, "func", hook) in functions:
                del hooks[key]
                module._forward_pre_hooks_with_kwargs.pop(key, None)
                module._forward_hooks_always_called.pop(key, None)
