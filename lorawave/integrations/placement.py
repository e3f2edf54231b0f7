"""Modules that a `device_map` has placed.

accelerate wraps each one's `forward`, to move its inputs to its device and to fetch any weights
that are kept elsewhere. A fused call may pass over the first, since an operator refuses tensors on
different devices. It does the second itself.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from types import MethodType
from typing import Any

import torch
from torch import nn

HOOK = "_hf_hook"


def _hooks(module: nn.Module) -> Sequence[Any]:
    hook = module.__dict__.get(HOOK)
    return () if hook is None else getattr(hook, "hooks", (hook,))


def _is_own(module: nn.Module, forward: Any) -> bool:
    return getattr(forward, "__func__", None) is type(module).forward and forward.__self__ is module


def is_replaced(module: nn.Module) -> bool:
    """Whether it was given a `forward` that does more than place its tensors."""
    held = module.__dict__
    if (forward := held.get("forward")) is None or _is_own(module, forward):
        return False
    wrapped = getattr(getattr(forward, "func", None), "__module__", None) == "accelerate.hooks"
    places = all(type(x).__name__ == "AlignDevicesHook" and not x.no_grad for x in _hooks(module))
    return not (wrapped and places and _is_own(module, held.get("_old_forward")))


def set_class(module: nn.Module, cls: Any) -> None:
    """accelerate keeps the bound `forward`, also once its hook is removed."""
    held = module.__dict__
    bound = [key for key in ("forward", "_old_forward") if _is_own(module, held.get(key))]
    module.__class__ = cls
    held.update(dict.fromkeys(bound, MethodType(cls.forward, module)))


def offloaded(owner: nn.Module) -> list[tuple[Any, nn.Module]]:
    """The modules inside it that have their weights only while they run, each after its hook."""
    inner = (module for module in owner.modules() if module is not owner)
    return [(x, module) for module in inner for x in _hooks(module) if getattr(x, "offload", False)]


@contextlib.contextmanager
def fetched(modules: Sequence[tuple[Any, nn.Module]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for hook, module in modules:
            hook.pre_forward(module)
            stack.callback(hook.post_forward, module, None)
        yield


def device_of(module: nn.Module) -> torch.device | None:
    """Where its weights are while it runs."""
    if (parameter := next(module.parameters(), None)) is None or not parameter.is_meta:
        return None if parameter is None else parameter.device
    given = (
        getattr(x, "execution_device", None) for each in module.modules() for x in _hooks(each)
    )
    return next((torch.device(x) for x in given if x is not None), parameter.device)
