"""Logits that are computed only if something reads them, and a cross entropy that does not.

To autograd they are ordinary: a node stands for the head, and torch records each later op. Only
their values are put off. Below autograd, an op that the recipe can follow gives lazy logits again,
and any other computes them. So no model has to be known here, and an unknown one is only slower.

`F.cross_entropy` goes back to the head's operands, and its gradient bypasses the logits. If a hook
or `retain_grad` waits for theirs, the backward pass takes the long way after all.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lorawave.dsl.errors import KernelError
from lorawave.integrations import logits_recipe as recipe
from lorawave.integrations.hooks import any_foreign
from lorawave.integrations.logits_recipe import Operands, Step
from lorawave.integrations.report import Site
from lorawave.ops.loss import REDUCTIONS, head_loss
from lorawave.runtime import private
from lorawave.runtime.binding import unreadable

# These want a tensor's memory, or hand it to code outside the model. They get a plain tensor.
_PLAIN = {
    *(Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.share_memory_),
    *(Tensor.__dlpack__, Tensor.__reduce_ex__, Tensor.__deepcopy__),
    *(Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.__repr__, Tensor.__format__),
}
_WATCH = Tensor.retain_grad, Tensor.register_hook, torch.autograd.grad, torch.autograd.backward
_CROSS_ENTROPY = inspect.signature(functional.cross_entropy).parameters
_DEFAULTS = {name: parameter.default for name, parameter in _CROSS_ENTROPY.items()}


class StaleLogitsError(KernelError, RuntimeError):
    """Logits were first read after the tensors that make them had changed."""


@dataclass(eq=False)
class _Use:
    """What has become of one call's logits. It holds no tensor, so autograd's nodes may keep it."""

    site: Site
    scored: bool = False  # By a cross entropy, fused or not.
    read: bool = False
    watched: bool = False  # Something waits for their gradient.


class _Origin:
    """One call of a head. Writes through `.data` leave a version alone, so it keeps a digest."""

    def __init__(self, operands: Operands, site: Site, shared: bool) -> None:
        self.operands, self.use = operands, _Use(site)
        self._kept = Operands._make(None if x is None else x.detach() for x in operands)
        self._versions = private.versions(self._kept)
        self._digest = _digest(self._kept.weight) if shared else None

    def values(self, steps: Sequence[Step], reader: str) -> Tensor:
        if not (self.use.scored or self.use.read):
            self.use.site.decline(f"{reader} read the logits before any loss")
        self.use.read, kept = True, self._kept
        with torch.inference_mode(False), torch.no_grad():
            if self._changed():
                raise StaleLogitsError(
                    "A patched model computes its logits when they are first read, but the head's "
                    "weights or input have changed since the forward pass. Read them before that, "
                    "as with outputs.logits.detach()."
                )
            return recipe.values(kept, steps)

    def _changed(self) -> bool:
        kept, digest = self._kept, self._digest
        if private.versions(kept) != self._versions or unreadable(kept.weight):
            return True
        return digest is not None and not digest.equal(_digest(kept.weight))


def _digest(weight: Tensor) -> Tensor:
    """Each row's checksum, and one row whole, since a sum is blind to the order of columns."""
    words = weight.view(torch.int64)
    return torch.cat([words.sum(1), words[len(words) // 2]])


@dataclass(eq=False)
class _Contents:
    """A view shares its `base`'s memory. Others start from the head, which no op can edit."""

    origin: _Origin
    steps: tuple[Step, ...]
    like: Tensor
    base: _Contents | None = None
    made: Tensor | None = None

    def values(self, reader: str) -> Tensor:
        if self.made is None and self.base is not None:
            self.made = self.steps[-1](self.base.values(reader))
        elif self.made is None:
            self.made = self.origin.values(self.steps, reader)
        return self.made


class LazyLogits(Tensor):
    _contents: _Contents

    @staticmethod
    def __new__(cls, contents: _Contents) -> LazyLogits:
        self = private.without_memory(cls, contents.like, contents.origin.operands.x.device)
        self._contents = contents
        return self

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with private.without_subclasses():
            if func is functional.cross_entropy and type(args[0]) is cls:
                given = _DEFAULTS | dict(zip(_DEFAULTS, args)) | kwargs
                if (loss := _cross_entropy(**given)) is not None:
                    return loss
            elif func in _PLAIN or func is Tensor.detach:
                plain = args[0]._contents.values(func.__name__)
                learns = args[0].requires_grad and func is not Tensor.detach
                return func(plain.detach().requires_grad_(learns), *args[1:], **kwargs)
            elif func in _WATCH and (func is not Tensor.register_hook or any_foreign(args[1:])):
                for logits in _lazy_among([*args, *kwargs.values()]):
                    logits._contents.origin.use.watched = True
            return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if type(first := args[0]) is cls and not torch.is_inference_mode_enabled():
            old = first._contents
            if not old.origin.use.read:
                device = old.origin.operands.x.device
                if step := recipe.follow(old.like, device, func, args[1:], kwargs):
                    base = old if func in recipe.VIEWS else None
                    return cls(_Contents(old.origin, (*old.steps, step), step.like, base))

        def plain(x: Any) -> Any:
            if type(x) in (tuple, list):
                return type(x)(map(plain, x))
            return x._contents.values(str(func)) if type(x) is cls else x

        result = func(*plain(args), **{name: plain(x) for name, x in kwargs.items()})
        if torch.Tag.inplace_view in func.tags:
            private.reshape_like(first, result)
        return result


def _lazy_among(values: Sequence[Any]) -> list[LazyLogits]:
    nested = [_lazy_among(x) for x in values if isinstance(x, tuple | list)]
    return [x for x in values if type(x) is LazyLogits] + [x for found in nested for x in found]


def deferred(operands: Operands, site: Site, shared: bool) -> Tensor:
    """The head's output. `shared` says that the weight is the model's own, and not a copy."""
    return _Head.apply(_Origin(operands, site, shared), *operands)


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, origin: _Origin, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight, *rest[1:])
        like = torch.empty((*x.shape[:-1], len(weight)), dtype=x.dtype, device="meta")
        return LazyLogits(_Contents(origin, (), like))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 6
        x, weight, down, b = ctx.saved_tensors
        flat = grad.reshape(-1, grad.shape[-1])
        rules = (
            lambda: grad @ weight,
            lambda: flat.T @ x.reshape(len(flat), x.shape[-1]),
            lambda: flat.sum(0),
            lambda: grad @ b,
            lambda: flat.T @ down.reshape(len(flat), down.shape[-1]),
        )
        return None, *(rule() if n else None for rule, n in zip(rules, ctx.needs_input_grad[1:]))


def _cross_entropy(
    input: LazyLogits, target: Tensor, ignore_index: int, reduction: str, **others: Any
) -> Tensor | None:
    """None if torch has to compute it."""
    origin, steps, like = input._contents.origin, input._contents.steps, input._contents.like
    use, x = origin.use, origin.operands.x
    if use.read:
        return None
    use.scored = True
    if others.pop("label_smoothing") or any(value is not None for value in others.values()):
        use.site.decline("the loss has class weights, label smoothing or a deprecated option")
    elif like.dim() != 2 or target.dtype != torch.int64 or reduction not in REDUCTIONS:
        use.site.decline("the loss does not take a class for each row of logits")
    elif not _comes_from_head(input, origin.operands):
        use.site.decline("the logits were detached, or passed through an autograd function")
    elif (logits := recipe.for_loss(origin.operands, steps)) is None:
        use.site.decline("the logits are capped twice")
    else:
        casts = torch.is_autocast_enabled(x.device.type)
        keeps = not casts or torch.get_autocast_dtype(x.device.type) == x.dtype
        with contextlib.nullcontext() if keeps else torch.autocast(x.device.type, enabled=False):
            loss = use.site.attempt(
                (head_loss, x.device, x.dtype),
                lambda: head_loss(logits, target, ignore_index, reduction),
            )
        if loss is not None:
            dtype = torch.float32 if casts else like.dtype
            options = use, steps, dtype, {"ignore_index": ignore_index, "reduction": reduction}
            return _Loss.apply(options, loss, input, target, *origin.operands)
    return None


def _comes_from_head(logits: Tensor, operands: Operands) -> bool:
    """Whether autograd's way back to the head holds just the ops that the recipe followed."""
    if not torch.is_grad_enabled():
        return True
    if (node := logits.grad_fn) is None:
        return not any(x is not None and x.requires_grad for x in (logits, *operands))
    while node is not None and node.name() in recipe.NODES:
        node = node.next_functions[0][0]
    return node is not None and node.name() == "_HeadBackward"


class _Loss(torch.autograd.Function):
    """Sends the loss's gradient into the operator, or else through the logits."""

    @staticmethod
    def forward(ctx: Any, options: Any, loss: Tensor, logits: Tensor, *saved: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        ctx.use, ctx.steps, dtype, ctx.keywords = options
        return loss.to(dtype, copy=True)  # Models add to their loss in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        again = torch.is_grad_enabled()  # The operator has no second derivative.
        if grad is None or not (ctx.use.watched or again):
            return None, grad, *(None,) * 7
        target, *operands = ctx.saved_tensors
        logits = recipe.values(Operands(*operands), ctx.steps).requires_grad_()
        with torch.enable_grad():
            loss = functional.cross_entropy(logits.to(grad.dtype), target, **ctx.keywords)
        return (
            None,
            None,
            *torch.autograd.grad(loss, logits, grad, create_graph=again),
            *(None,) * 6,
        )
