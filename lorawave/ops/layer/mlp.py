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
from lorawave.kernels.tuning import ATOMIC_RANK, feature_slabs
from lorawave.ops import sums
from lorawave.ops.arguments import rows, with_unit_stride
from lorawave.ops.layer import adapters, checks, dora, ending, linears, norms, products
from lorawave.ops.layer.gradients import Gradients
from lorawave.ops.layer.records import Hidden, Kept, Linear, Output

_LAYERS = "hidden.up", "hidden.gate"


def mlp_half(x: Tensor, hidden: Hidden, output: Output) -> Tensor:
    """`output(hidden(x))` with `x`, which is [..., E], as the residual."""
    return _mlp.first(Inputs(x, hidden, output))


class Inputs(NamedTuple):
    x: Tensor
    hidden: Hidden
    output: Output


class Results(NamedTuple):
    y: Tensor
    unnormed: Any = None
    kept: Kept = Kept()
    up: Any = None
    gate: Any = None
    up_kept: Kept = Kept()
    gate_kept: Kept = Kept()


def _check(given: Inputs) -> None:
    checks.output(given.output, checks.hidden(given.x, given.hidden), given.x)


def _waiting(hidden: Hidden) -> list[Linear]:
    """The layers whose gains wait for the activation: all, or none."""
    layers = [x for x in (hidden.up, hidden.gate) if x.weight is not None]
    return layers if all(map(dora.can_wait, layers)) else []


def _project(z: Tensor, hidden: Hidden) -> tuple[list[Any], list[Kept]]:
    layers, waiting = [hidden.up, hidden.gate], list(map(dora.before_gain, _waiting(hidden)))
    layers[: len(waiting)] = [plain for plain, _, _ in waiting]
    found, kept = linears.project(z, layers)
    for n, (_, gain, inverse) in enumerate(waiting):
        kept[n] = kept[n]._replace(gain=gain, inverse=inverse)
    return found, kept


def _activation(hidden: Hidden, up: Tensor, gate: Any, kept: Sequence[Kept]) -> kernels.Hidden:
    mask = adapters.mask(hidden.dropout)
    scale = None if mask is None else adapters.scaled(1.0, hidden.dropout)
    gains = [x.gain for x in kept] if _waiting(hidden) else []
    return kernels.Hidden(up, gate, hidden.activation, mask, scale, *gains)


@operator(
    "mlp_half",
    outputs=["y"],
    unsaved=["y"],
    autocast=[f"{name}.weight" for name in (*_LAYERS, ending.NAME)],
    check=_check,
)
def _mlp(given: Inputs, wanted: frozenset[str]) -> Results:
    x, hidden, output = given
    z, last = norms.forward(rows(x), hidden.norm, hidden.up.dtype), output.linear
    (up, gate), before = _project(z, hidden)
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
    y, unnormed = ending.forward(h, kept, output, x)
    return Results(y, unnormed, kept, up, gate, *before) if wanted else Results(y)


def _takes_one_pass(given: Inputs, wanted: frozenset[str]) -> bool:
    """Whether `activate_thin_backward` can give all that needs h, or the gradients before it."""
    hidden, last = given.hidden, given.output.linear
    before = {k: x for k, x in zip(_LAYERS, (hidden.up, hidden.gate)) if x.weight is not None}
    if f"{ending.NAME}.weight" in wanted or not all(f"{k}.b" in wanted for k in before):
        return False
    if any(x.magnitude is not None or x.several for x in (*before.values(), last)):
        return False
    ranks = [x.a.shape[0] for x in (*before.values(), last) if x.a is not None]
    same = all(rank == ranks[0] <= ATOMIC_RANK for rank in ranks)
    return same and hidden.up.dtype == last.dtype == torch.bfloat16


@_mlp.backward
def _(given: Inputs, saved: Results, grads: Results, wanted: frozenset[str]) -> dict[str, Any]:
    (x, hidden, output), grad = given, with_unit_stride(rows(grads.y))
    named, one_pass = dict(zip(_LAYERS, (hidden.up, hidden.gate))), _takes_one_pass(given, wanted)
    summed = {f"{k}.b": y.b for k, y in named.items()} | {f"{ending.NAME}.a": output.linear.a}
    book = Gradients(wanted, summed if one_pass else None)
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
    first, again = linears.Backward(book, named, kept, found), h if last.needs_input else None
    if one_pass and book.sums:
        _in_one_pass(activation, dh, first, last)
    elif waiting := _waiting(hidden):
        first.gains |= zip(_LAYERS, dora.through(activation, dh, again, waiting, kept))
    else:
        kernels.activate_backward(activation, dh, *found, again)
    last.to_parameters(h)
    dx = norms.through(first, "hidden.norm", hidden.norm, rows(x), "x" in wanted, grad)
    return book.finished() | {"x": None if dx is None else dx.view(x.shape)}


def _in_one_pass(
    activation: kernels.Hidden, dh: Tensor, first: linears.Backward, last: linears.Backward
) -> None:
    (count, size), totals, before = feature_slabs(*dh.shape), first.book.sums, {}
    for name in first.grads:
        linear, down = first.linears[name], first.kept[name].down
        partial = down.new_empty((count, *down.shape), dtype=torch.float32)
        factor = adapters.scaled(linear.scaling, linear.dropout)
        before[name] = kernels.Before(linear.b, down, partial, totals[f"{name}.b"], factor)
        first.ddowns[name] = torch.empty_like(down)
    after = None
    if (da := totals.get(f"{ending.NAME}.a")) is not None:
        mask = adapters.mask(last.linears[ending.NAME].dropout)
        after = kernels.After(last.ddown(ending.NAME), da, mask)
    grads, thin = map(first.grads.get, _LAYERS), map(before.get, _LAYERS)
    kernels.activate_thin_backward(activation, dh, *grads, *thin, after, size)
    sums.add([x.ddown for x in before.values()], list(first.ddowns.values()))
