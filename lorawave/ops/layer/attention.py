"""Attention's half of a layer as one operator, and its end alone, for use around a cache."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from lorawave.dispatch import operator
from lorawave.ops import attend, attention_gradients, attention_op
from lorawave.ops.arguments import rows, with_unit_stride
from lorawave.ops.layer import checks, ending, linears
from lorawave.ops.layer import heads as projections
from lorawave.ops.layer.gradients import Gradients
from lorawave.ops.layer.records import Heads, Kept, Linear, Norm, Output

_WEIGHT = f"{ending.NAME}.weight"
WEIGHTS = [*projections.WEIGHTS, _WEIGHT]


def project_output(attended: Tensor, output: Output, residual: Tensor) -> Tensor:
    """From attention's [B, heads, S, size] to the layer's [B, S, E]."""
    return end.first(EndInputs(attended, output, residual))


def attention_half(
    x: Tensor, heads: Heads, output: Output, source: Tensor | None = None, **options: Any
) -> Tensor:
    """`project_heads`, `ops.attention` with these options, and `project_output` onto `x`.

    With a `source`, k and v come from that, and it takes no norm.
    """
    shape = checks.scores(x, heads, x if source is None else source)
    how = attend.prepared(shape, x.device, **options)
    return _half.first(Inputs(x, heads, output, source, how))


class EndInputs(NamedTuple):
    attended: Tensor
    output: Output
    residual: Tensor


class End(NamedTuple):
    y: Tensor
    unnormed: Any = None
    kept: Kept = Kept()


def _merged(attended: Tensor) -> Tensor:
    return rows(attended.transpose(1, 2).flatten(2))


@operator(
    "project_heads_output",
    outputs=["y"],
    unsaved=["y"],
    adds={"residual": "y"},
    autocast=["attended", _WEIGHT],
    check=lambda given: checks.merged(*given),
)
def end(given: EndInputs) -> End:
    h = _merged(given.attended).to(given.output.linear.dtype)
    (kept,) = linears.thin(h, [given.output.linear])
    return End(*ending.forward(h, kept, given.output, given.residual), kept)


def _end_backward(
    book: Gradients, attended: Tensor, output: Output, saved: End, grad: Tensor, for_heads: bool
) -> Any:
    last, found = ending.backward(book, output, saved.kept, saved.unnormed, grad), None
    if for_heads:
        batch, heads, length, size = attended.shape
        dh = last.to_input(attended.new_empty((batch * length, heads * size)))
        found = dh.view(batch, length, heads, size).transpose(1, 2)
    dtype = output.linear.dtype
    last.to_parameters(_merged(attended).to(dtype) if last.needs_input else None)
    return found


@end.backward
def _(given: EndInputs, saved: End, grads: End, wanted: frozenset[str]) -> dict[str, Any]:
    book, grad = Gradients(wanted), rows(grads.y)
    found = _end_backward(book, *given[:2], saved, with_unit_stride(grad), "attended" in wanted)
    return book.finished() | {"attended": found}


class Inputs(NamedTuple):
    x: Tensor
    heads: Heads
    output: Output
    source: Tensor | None
    attention: attention_op.Inputs


class Results(NamedTuple):
    end: End
    made: projections.Results = projections.Results()
    attended: attention_op.Results = attention_op.Results(None)


def _crossed(heads: Heads) -> tuple[Heads, Heads]:
    """What is left for the layer's input, and what goes to the source."""
    return heads._replace(k=Linear(), v=Linear()), heads._replace(norm=Norm(), q=Linear())


def check(given: Inputs) -> None:
    x, heads, output, source, _ = given
    for pair in [(x, heads)] if source is None else zip((x, source), _crossed(heads)):
        checks.heads(*pair)
    checks.attends(heads)
    checks.output(output, heads.q.shape[0], x)


@operator(
    "attention_half",
    outputs=["end.y"],
    unsaved=["end.y"],
    autocast=WEIGHTS,
    check=check,
)
def _half(given: Inputs, wanted: frozenset[str]) -> Results:
    x, heads, output, source, how = given
    if source is None:
        made = projections.forward(x, heads)
    else:
        own, made = map(projections.forward, (x, source), _crossed(heads))
        made = made._replace(q=own.q, q_kept=own.q_kept, unnormed_q=own.unnormed_q)
    attended = attention_op.attend.forward(how._replace(q=made.q, k=made.k, v=made.v))
    if attended.k is not None:  # These copies are saved instead.
        made = made._replace(k=None, v=None)
    ended = end.forward(EndInputs(attended.out, output, x))
    return Results(ended, made, attended) if wanted else Results(End(ended.y))


@_half.backward
def _(given: Inputs, saved: Results, grads: Results, wanted: frozenset[str]) -> dict[str, Any]:
    (x, heads, output, source, how), (ended, made, attended) = given, saved
    book = Gradients(wanted)
    grad = with_unit_stride(rows(grads.end.y))
    inner = any(not k.startswith("output") for k in wanted)
    dout = _end_backward(book, attended.out, output, ended, grad, inner)
    if not inner:
        return book.finished()
    own = {name.removeprefix("attention.") for name in wanted if name.startswith("attention.")}
    how = how._replace(q=made.q, k=made.k, v=made.v)
    found = attention_gradients.backward(
        how, attended, attention_op.Results(dout), frozenset({*"qkv", *own})
    )
    dq, dk, dv = (found[name] for name in "qkv")
    results = {f"attention.{name}": found[name] for name in own}
    if source is not None:
        (heads, theirs), keys, (dk, dv) = _crossed(heads), (None, dk, dv), (None, None)
        results["source"] = projections.backward(
            book, source, theirs, made, keys, "source" in wanted
        )
    results["x"] = projections.backward(book, x, heads, made, (dq, dk, dv), "x" in wanted, grad)
    return book.finished() | results
