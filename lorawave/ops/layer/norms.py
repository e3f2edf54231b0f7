"""The launches of a norm and of linear layers after one, and the operator of a norm alone."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorawave.dispatch import operator
from lorawave.kernels import norm as kernels
from lorawave.ops import sums
from lorawave.ops.arguments import with_unit_stride
from lorawave.ops.layer import checks
from lorawave.ops.layer.gradients import Gradients
from lorawave.ops.layer.linears import Backward
from lorawave.ops.layer.records import Norm


def _runs(norm: Norm, *tensors: Any) -> list[Any]:
    size = norm.weight.shape[0]
    return [None if x is None else x.reshape(x.numel() // size, size) for x in tensors]


def into(z: Tensor, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    rows, result, added = _runs(norm, x, z, residual)
    kernels.normalize(rows, kernels.Rule(*norm), result, added)
    return z


def forward(x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    return x.to(dtype) if norm.weight is None else into(x.new_empty(x.shape, dtype=dtype), x, norm)


def backward(
    book: Gradients,
    name: str,
    norm: Norm,
    x: Any,
    dz: Tensor,
    passed: Tensor | None = None,
    z: Tensor | None = None,
) -> Tensor:
    """x's gradient, plus `passed`. It fills any `z` with the norm's result again."""
    if norm.weight is None:
        return dz
    dx, for_weight = x.new_empty(x.shape), book.wants(name, "weight")
    terms = x.new_empty(x.shape, dtype=torch.float32) if for_weight else None
    rows, grad, *others, terms = _runs(norm, x, dz, passed, dx, z, terms)
    kernels.normalize_backward(rows, kernels.Rule(*norm), grad, *others, terms)
    if for_weight:
        book.found[f"{name}.weight"] = sums.gradient_of_bias(norm.weight, terms)
    if book.wants(name, "bias"):
        book.found[f"{name}.bias"] = sums.gradient_of_bias(norm.bias, grad)
    return dx


def through(
    layers: Backward, name: str, norm: Norm, x: Tensor, for_x: bool, passed: Tensor | None = None
) -> Any:
    """The backward pass of layers on norm(x). It gives x's gradient plus `passed`, if `for_x`."""
    book, dtype, dx = layers.book, next(iter(layers.grads.values())).dtype, None
    if norm.weight is not None and (for_x or book.wants(name, "weight", "bias")):
        dz = layers.to_input(x.new_empty(x.shape, dtype=dtype))
        z = torch.empty_like(dz) if layers.needs_input else None
        dx = backward(book, name, norm, x, dz, passed, z)
    else:
        dx = layers.to_input(x.new_empty(x.shape), passed) if for_x else None
        z = forward(x, norm, dtype) if layers.needs_input else None
    layers.to_parameters(z)
    return dx


class Inputs(NamedTuple):
    x: Tensor
    norm: Norm


class Results(NamedTuple):
    y: Tensor


def normalize(x: Tensor, norm: Norm) -> Tensor:
    """A norm on its own, such as the one after a model's last layer."""
    return _normalize(Inputs(x, norm)).y


@operator("normalize", outputs=["y"], unsaved=["y"], check=lambda given: checks.normed(*given))
def _normalize(given: Inputs) -> Results:
    return Results(into(given.x.new_empty(given.x.shape), *given))


@_normalize.backward
def _(given: Inputs, _: Results, grads: Results, wanted: frozenset[str]) -> dict[str, Any]:
    book = Gradients(wanted)
    dx = backward(book, "norm", given.norm, given.x, with_unit_stride(grads.y))
    return book.finished() | {"x": dx}
