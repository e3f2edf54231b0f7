"""The launches that make attention's q, k and v, forward and backward, and their operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lorawave.dispatch import operator
from lorawave.kernels import rotary
from lorawave.ops.arguments import rows, with_unit_stride
from lorawave.ops.layer import checks, linears, norms
from lorawave.ops.layer.gradients import Gradients
from lorawave.ops.layer.records import Heads, Kept, Linear, Norm

WEIGHTS = [f"heads.{name}.weight" for name in "qkv"]


def project_heads(x: Tensor, heads: Heads) -> tuple[Any, Any, Any]:
    """q, k and v, each a view of [B, S, heads, size]. One without a weight is None."""
    return _project(Inputs(x, heads))[:3]


class Inputs(NamedTuple):
    x: Tensor
    heads: Heads


class Results(NamedTuple):
    q: Any = None
    k: Any = None
    v: Any = None
    q_kept: Kept = Kept()
    k_kept: Kept = Kept()
    v_kept: Kept = Kept()
    unnormed_q: Any = None
    unnormed_k: Any = None


def named(heads: Heads) -> dict[str, Linear]:
    return {"heads.q": heads.q, "heads.k": heads.k, "heads.v": heads.v}


def _rotated(x: Tensor, heads: Heads, backward: bool) -> Tensor:
    """`x` is [B, S, heads, size]."""
    if heads.cos is None or heads.sin is None:
        return x
    y, turned = x.new_empty(x.shape), heads.cos.shape[2]
    halves = slice(turned // 2), slice(turned // 2, turned)
    cos, sin = (table.expand(x.shape[0], -1, -1) for table in (heads.cos, heads.sin))
    parts = (
        rotary.Half(x[..., own], cos[..., own], sin[..., other if backward else own], y[..., own])
        for own, other in (halves, halves[::-1])
    )
    rotary.rotate(*parts, -1.0 if backward else 1.0)
    if turned < heads.size:
        y[..., turned:] = x[..., turned:]
    return y


def forward(x: Tensor, heads: Heads) -> Results:
    layers = list(named(heads).values())
    dtype = next(layer.dtype for layer in layers if layer.weight is not None)
    products, kept = linears.project(norms.forward(rows(x), heads.norm, dtype), layers)
    found, unnormed = list[Any]([None] * 3), list[Any]([None] * 3)
    for n, (y, norm) in enumerate(zip(products, (heads.q_norm, heads.k_norm, Norm()))):
        if y is not None:
            unnormed[n] = None if norm.weight is None else y
            y = norms.forward(y, norm, dtype).view(
                *x.shape[:2], y.shape[1] // heads.size, heads.size
            )
            found[n] = (_rotated(y, heads, False) if n < 2 else y).transpose(1, 2)
    return Results(*found, *kept, *unnormed[:2])


def backward(
    book: Gradients,
    x: Tensor,
    heads: Heads,
    saved: Results,
    grads: Sequence[Any],
    for_x: bool,
    passed: Tensor | None = None,
) -> Any:
    """From the gradients of q, k and v, of which some may be None, to x's plus `passed`."""
    found = [None if y is None else with_unit_stride(y).transpose(1, 2) for y in grads]
    for n, (name, norm) in enumerate({"q": heads.q_norm, "k": heads.k_norm, "v": Norm()}.items()):
        if (grad := found[n]) is not None:
            grad = rows((_rotated(grad, heads, True) if n < 2 else grad).flatten(2))
            unnormed = getattr(saved, f"unnormed_{name}", None)
            found[n] = norms.backward(book, f"heads.{name}_norm", norm, unnormed, grad)
    layers = linears.Backward(book, named(heads), saved[3:6], found)
    dx = norms.through(layers, "heads.norm", heads.norm, rows(x), for_x, passed)
    return None if dx is None else dx.view(x.shape)


@operator(
    "project_heads",
    outputs=["q", "k", "v"],
    unsaved=["q", "k", "v"],
    autocast=WEIGHTS,
    check=lambda given: checks.heads(given.x, given.heads),
)
def _project(given: Inputs) -> Results:
    return forward(*given)


@_project.backward
def _(given: Inputs, saved: Results, grads: Results, wanted: frozenset[str]) -> dict[str, Any]:
    book = Gradients(wanted)
    dx = backward(book, *given, saved, grads[:3], "x" in wanted)
    return book.finished() | {"x": dx}
