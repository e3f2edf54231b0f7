"""`lora_linear`: its checks, and its launches forward and backward."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from lorawave.dispatch import operator
from lorawave.ops import dropout
from lorawave.ops.arguments import (
    FLOATS,
    check_shape,
    check_tensor,
    invalid,
    number,
    rows,
    with_unit_stride,
)
from lorawave.ops.layer import Dropout, Kept, Linear, checks, linears
from lorawave.ops.layer.gradients import Gradients
from lorawave.ops.packed import PackedWeight


def lora_linear(
    x: Tensor,
    weight: Tensor | PackedWeight,
    lora_a: Tensor,
    lora_b: Tensor,
    bias: Tensor | None = None,
    *,
    scaling: float = 1.0,
    dropout_p: float = 0.0,
    seed: int | Tensor | None = None,
    magnitude: Tensor | None = None,
) -> Tensor:
    """`x @ weight.T + bias + scaling * dropout(x) @ lora_a.T @ lora_b.T`, with PEFT's shapes.

    `x` is [..., K], `weight` [N, K], `lora_a` [r, K], `lora_b` [N, r] and `bias` [N]. The adapters
    are rounded to `x`'s dtype for the products. `seed=None` draws from torch's generator.
    A `magnitude` [N] makes it DoRA.
    """
    check_tensor("x", x, FLOATS)
    scaling, p = number("scaling", scaling), dropout.probability("dropout_p", dropout_p)
    drawn = dropout.seed_tensor(seed, x.device) if p > 0 else None
    stored, packing = weight if isinstance(weight, PackedWeight) else (weight, None)
    linear = Linear(stored, bias, lora_a, lora_b, scaling, Dropout(drawn, 0, p), magnitude, packing)
    return apply(x, linear)


def apply(x: Tensor, linear: Linear) -> Tensor:
    """The same for a record, which may hold several adapters."""
    return _lora(Inputs(x, linear)).y


class Inputs(NamedTuple):
    x: Tensor
    linear: Linear


class Results(NamedTuple):
    y: Tensor
    kept: Kept


def _check(given: Inputs) -> None:
    x, linear = given
    if x.dim() == 0:
        raise invalid("x", "has shape [], but must be [..., K]")
    if linear.packing is None:
        check_tensor("weight", linear.weight, [x.dtype], x.device)
    checks.weight("weight", linear, x, N=None, K=x.shape[-1])
    check_tensor("lora_a", linear.a, FLOATS, x.device)
    check_shape("lora_a", linear.a, r=None, K=x.shape[-1])
    check_tensor("lora_b", linear.b, FLOATS, x.device)
    check_shape("lora_b", linear.b, N=linear.shape[0], r=linear.a.shape[0])
    for name, vector in (("bias", linear.bias), ("magnitude", linear.magnitude)):
        if vector is not None:
            check_tensor(name, vector, FLOATS, x.device)
            check_shape(name, vector, N=linear.shape[0])
    checks.several("several", linear, x)


@operator(
    "lora_linear", outputs=["y"], unsaved=["y"], autocast=["x", "linear.weight"], check=_check
)
def _lora(given: Inputs) -> Results:
    x, linear = rows(given.x), given.linear
    y = x.new_empty((*given.x.shape[:-1], linear.shape[0]))
    (kept,) = linears.thin(x, [linear])
    linears.product(x, linear, kept, rows(y))
    return Results(y, kept)


@_lora.backward
def _(given: Inputs, results: Results, grads: Results, wanted: frozenset[str]) -> dict[str, Any]:
    x, named = given.x, {"linear": given.linear}
    book = Gradients(wanted)
    layer = linears.Backward(book, named, [results.kept], [with_unit_stride(rows(grads.y))])
    layer.to_parameters(rows(x) if layer.needs_input else None)  # While the gradient is cached.
    if "x" in wanted:
        book.found["x"] = dx = x.new_empty(x.shape)
        layer.to_input(rows(dx))
    return book.finished()
