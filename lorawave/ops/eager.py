"""A way round torch's dispatcher, which costs a Python operator more than its launches do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import get_eval_frame_callback

from lorawave.ops.replay import replayed

_PLAIN = (Tensor, torch.nn.Parameter)


def _watched() -> bool:
    """Whether a mode, a transform, a tracer or a profiler expects to see the operator itself."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or get_eval_frame_callback()
        or torch.autograd._profiler_enabled()
    )


def _plain(tensors: Sequence[Any]) -> bool:
    """Whether each tensor's memory holds its values, so that the dispatcher has nothing to add."""
    for x in tensors:
        if x is not None and (
            type(x) not in _PLAIN or not (x.is_cuda or x.is_cpu) or x.is_neg() or x._is_zerotensor()
        ):
            return False
    return True


def shortcut(
    op: Any, save: Callable[..., None] | None = None, differentiate: Any = None
) -> Callable[..., Any]:
    """A function like the custom operator `op`, which in plain eager code runs its body directly.

    `save` and `differentiate` are the operator's autograd formula, if it has one.
    """
    body, schema = replayed(op._init_fn), op._opoverload._schema
    places = [n for n, argument in enumerate(schema.arguments) if "Tensor" in str(argument.type)]

    def forward(ctx: Any, *arguments: Any) -> Any:
        results = body(*arguments)
        save(ctx, arguments, results)  # type: ignore[misc]
        return results

    methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
    function: Any = type(op._name.title().replace("_", ""), (torch.autograd.Function,), methods)
    recorded = op if save is None else function.apply

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or _watched():
            return op(*arguments)
        tensors = [arguments[n] for n in places]
        if not _plain(tensors):
            return op(*arguments)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
            return recorded(*arguments)
        return body(*arguments)

    return call
