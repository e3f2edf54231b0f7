"""The MLP's half of a layer, as one operator. It saves the MLP's input, gate and up.

DoRA's gains of those two wait for the activation where they can, which saves a second copy of each.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorawave.dispatch import operator
from lorawave.kernels import activation as kernels
from lorawave.kernels.tuning import feature_slabs
from lorawave.ops import sums
from lorawave.ops.arguments import rows, with_unit_stride
from lorawave.ops.layer import adapters, checks, dora, ending, linears, norms, products
from lorawave.ops.layer.gradients import Gradients
from lorawave.ops.layer.records import Hidden, Kept, Output

_LAYERS = "hidden.up", "hidden.gate"
_ALSO_SUMMED = f"{ending.NAME}.a", *(f"{name}.magnitude" for name in _LAYERS)  # In one pass.


def mlp_half(x: Tensor, hidden: Hidden, output: Output) -> Tensor:
    """`output(hidden(x))` with `x`, which is [..., E], as the residual."""
    return _mlp(Inputs(x, hidden, output)).y


class Inputs(NamedTuple):
    x: Tensor
    hidden: Hidden
    output: Output


class Results(NamedTuple):
    y: Tensor
    unnormed: Any
    kept: Kept
    up: Any
    gate: Any
    up_kept: Kept
    gate_kept: Kept


def _check(given: Inputs) -> None:
    checks.output(given.output, checks.hidden(given.x, given.hidden), given.x)


def _activation(hidden: Hidden, up: Tensor, gate: Any, kept: Sequence[Kept]) -> kernels.Hidden:
    mask = adapters.mask(hidden.dropout)
    scale = None if mask is None else adapters.scaled(1.0, hidden.dropout)
    gains = (x.gain if x.total is None else None for x in kept)
    return kernels.Hidden(up, gate, hidden.activation, mask, scale, *gains)


@operator(
    "mlp_half",
    outputs=["y"],
    unsaved=["y"],
    autocast=[f"{name}.weight" for name in (*_LAYERS, ending.NAME)],
    check=_check,
)
def _mlp(given: Inputs) -> Results:
    x, hidden, output = given
    z, last = norms.forward(rows(x), hidden.norm, hidden.up.dtype), output.linear
    layers, gains = zip(*map(dora.before_gain, (hidden.up, hidden.gate)))
    (up, gate), before = linears.project(z, layers)
    before = [y if own[0] is None else Kept(y.down, None, *own) for y, own in zip(before, gains)]
    activation, h = _activation(hidden, up, gate, before), torch.empty_like(up, dtype=last.dtype)
    if last.a is None or last.several or products.one_by_one(h, len(last.a)):
        kernels.activate(activation, h)
        (kept,) = linears.thin(h, [last])
    else:
        kept, (count, size) = linears.empty_kept(h, last), feature_slabs(*h.shape)
        down = kept.down
        partial = down.new_empty((count, *down.shape), dtype=torch.float32)
        factor, mask = adapters.scaled(last.scaling, last.dropout), adapters.mask(last.dropout)
        kernels.activate_down(activation, h, last.a, partial, factor, mask, size)
        sums.add([partial], [down])
    return Results(*ending.forward(h, kept, output, x), kept, up, gate, *before)


def _takes_one_pass(given: Inputs, wanted: frozenset[str]) -> bool:
    """Whether `activate_thin_backward` can give all that needs h, or the gradients before it."""
    hidden, last = given.hidden, given.output.linear
    before = {k: x for k, x in zip(_LAYERS, (hidden.up, hidden.gate)) if x.weight is not None}
    if f"{ending.NAME}.weight" in wanted or not all(f"{k}.b" in wanted for k in before):
        return False
    if any(x.several for x in (*before.values(), last)):
        return False
    if not all(x.magnitude is None or dora.can_wait(x) for x in before.values()):
        return False
    ranks = [x.a.shape[0] for x in (*before.values(), last) if x.a is not None]
    same = all(rank == ranks[0] for rank in ranks)
    return same and hidden.up.dtype == last.dtype == torch.bfloat16


@_mlp.backward
def _(given: Inputs, saved: Results, grads: Results, wanted: frozenset[str]) -> dict[str, Any]:
    (x, hidden, output), grad = given, with_unit_stride(rows(grads.y))
    named, one_pass = dict(zip(_LAYERS, (hidden.up, hidden.gate))), _takes_one_pass(given, wanted)
    book = Gradients(wanted, named | {ending.NAME: output.linear}, _ALSO_SUMMED * one_pass)
    last = ending.backward(book, output, saved.kept, saved.unnormed, grad)
    kept = saved.up_kept, saved.gate_kept
    activation = _activation(hidden, saved.up, saved.gate, kept)
    h = torch.empty_like(saved.up, dtype=output.linear.dtype)
    if all(name.startswith("output") for name in wanted):
        kernels.activate(activation, h)
        last.to_parameters(h)
        return book.finished()
    dh = last.to_input(torch.empty_like(h))
    found = [None if y is None else torch.empty_like(y) for y in (saved.up, saved.gate)]
    if one_pass and book.sums:  # Its gradients are those behind any gain.
        plain = {name: y._replace(magnitude=None) for name, y in named.items()}
        _in_one_pass(activation, dh, first := linears.Backward(book, plain, kept, found), last)
    else:
        whole = [
            y._replace(total=own) if y.total is None else y for y, own in zip(kept, activation)
        ]
        first = linears.Backward(book, named, whole, found)
        kernels.activate_backward(activation, dh, *found, h if last.needs_input else None)
    last.to_parameters(h)
    dx = norms.through(first, "hidden.norm", hidden.norm, rows(x), "x" in wanted, grad)
    return book.finished() | {"x": None if dx is None else dx.view(x.shape)}


def _in_one_pass(
    activation: kernels.Hidden, dh: Tensor, first: linears.Backward, last: linears.Backward
) -> None:
    (count, size), totals, before = feature_slabs(*dh.shape), first.book.sums, {}
    for name in first.grads:
        linear, (down, *_, inverse) = first.linears[name], first.kept[name]
        partial = down.new_empty((count, *down.shape), dtype=torch.float32)
        factor = adapters.scaled(linear.scaling, linear.dropout)
        db, dmagnitude = totals[f"{name}.b"], totals.get(f"{name}.magnitude")
        before[name] = kernels.Before(linear.b, down, partial, db, factor, inverse, dmagnitude)
        first.ddowns[name] = torch.empty_like(down)
    after = None
    if (da := totals.get(f"{ending.NAME}.a")) is not None:
        mask = adapters.mask(last.linears[ending.NAME].dropout)
        after = kernels.After(last.ddown(ending.NAME), da, mask)
    grads, thin = map(first.grads.get, _LAYERS), map(before.get, _LAYERS)
    kernels.activate_thin_backward(activation, dh, *grads, *thin, after, size)
    sums.add([x.ddown for x in before.values()], list(first.ddowns.values()))
