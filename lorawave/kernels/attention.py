"""Attention's forward pass: an online softmax over tiles of keys."""

import math
from typing import Any, NamedTuple

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.scores import (
    LONE,
    SLACK,
    B,
    D,
    E,
    G,
    H,
    M,
    N,
    Options,
    P,
    Scores,
    scalar_index,
    shared_head,
)
from lorawave.kernels.tuning import PART_KEYS, shipped

_BY_HEAD = [lw.WorkgroupConstraint(H, 1), lw.WorkgroupConstraint(B, 1)]
BY_QUERY = [lw.WorkgroupConstraint(M), *_BY_HEAD, lw.TilingConstraint(N)]

Softmax = tuple[Value, Value, Value]  # The top score, and beside it the sums of weights and values.


class Outputs(NamedTuple):
    """Also the sinks, which join a row's softmax only at its end."""

    out: lw.Memory[B, H, M, E]
    lse: lw.Memory[B, H, M, lw.f32] | None
    shift: lw.Memory[B, H, M, lw.f32]  # With `rest`, as in `Rows`.
    rest: lw.Memory[B, H, M, lw.f32]
    sinks: lw.Memory[B, H, M] | None


class Parts(NamedTuple):
    """A `Softmax` for each part of the keys."""

    top: lw.Memory[P, B, H, M, lw.f32]
    total: lw.Memory[P, B, H, M, lw.f32]
    acc: lw.Memory[P, B, H, M, E, lw.f32]


@shipped
@lw.kernel(BY_QUERY)
def attention(
    q: lw.Memory[B, H, M, D],
    k: lw.Memory[B, G, N, D],
    v: lw.Memory[B, G, N, E],
    outputs: Outputs,
    hide_unseen: bool,
    options: Options,
) -> None:
    """`hide_unseen` is for one query. It keeps what a hidden key holds out of the products."""
    _finish(_softmax(q, k, v, hide_unseen, Scores(options)), outputs, options.keep_scale)


@shipped
@lw.kernel([lw.WorkgroupConstraint(P, 1), *BY_QUERY])
def attention_part(
    q: lw.Memory[B, H, M, D],
    k: lw.Memory[B, G, N, D],
    v: lw.Memory[B, G, N, E],
    parts: Parts,
    hide_unseen: bool,
    options: Options,
) -> None:
    """For too few queries to fill a device. `merge_parts` follows."""
    scores, length = Scores(options), (N + P * PART_KEYS - 1) // (P * PART_KEYS) * PART_KEYS
    scores.confine(*(lw.clamp((scalar_index(P) + n) * length, 0, N) for n in (0, 1)))
    for value, memory in zip(_softmax(q, k, v, hide_unseen, scores), parts):
        lw.write(value, memory)


@shipped
@lw.kernel([lw.WorkgroupConstraint(M, 1), *_BY_HEAD, lw.TilingConstraint(P, 16)])
def merge_parts(parts: Parts, outputs: Outputs, keep_scale: float | None) -> None:
    @lw.iterate(P, init_args=_nothing())
    def softmax(top: Value, total: Value, acc: Value) -> Softmax:
        tops, totals, accs = map(lw.read, parts)
        new_top, weight, decay = _weighed(tops, lw.max(tops, P), top)
        total = total * decay + lw.sum(weight * totals, P)
        return new_top, total, acc * decay + lw.sum(weight * accs, P)

    _finish(softmax, outputs, keep_scale)


def _nothing() -> Softmax:
    return lw.Register[B, H, M](-math.inf), lw.Register[B, H, M](0), lw.Register[B, H, M, E](0)


def _weighed(score: Value, best: Value, top: Value) -> tuple[Value, Value, Value]:
    """The new top score, the weights beside it, and the factor for all that came before."""
    new_top = lw.maximum(top, best)
    shift = _finite(new_top)
    return new_top, lw.exp(score - shift), lw.exp(top - shift)


def _softmax(q: Any, k: Any, v: Any, hide_unseen: bool, scores: Scores) -> Softmax:
    options, query, head = scores.options, lw.read(q), shared_head()
    only = Scores(options, row=0) if hide_unseen else None

    @lw.iterate(N, init_args=_nothing(), where=scores.window)
    def softmax(top: Value, total: Value, acc: Value) -> Softmax:
        score = scores.forward(query, lw.read(k, head))
        if (seen := only and only.visible()) is not None and options.dense is not None:
            score = lw.select(seen, score, -math.inf)
        new_top, weight, decay = _weighed(score, lw.max(score, N), top)
        (kept,) = scores.dropped(weight)
        kept, value = lw.cast(kept, v.dtype), lw.read(v, head)
        acc = lw.mma(kept, value if seen is None else lw.select(seen, value, 0), acc * decay)
        return new_top, total * decay + lw.sum(weight, N), acc

    return softmax


def _finish(softmax: Softmax, outputs: Any, keep_scale: Any) -> None:
    top, total, acc = softmax
    decay: Value | int = 1
    if outputs.sinks is not None:
        sink = lw.cast(lw.read(outputs.sinks), lw.f32)
        top, weight, decay = _weighed(sink, sink, top)
        total = total * decay + weight
    factor = lw.select(total == 0, 0, decay / total)
    lw.write(acc * (factor if keep_scale is None else factor * keep_scale), outputs.out)
    if outputs.lse is not None:
        lw.write(top + lw.log(total), outputs.lse)
    top, log = _finite(top), lw.select(total == 0, 0, lw.log(total))
    rest, exact = top - (top + log) + log, outputs.out.dtype == lw.f32
    lw.write(top + log, outputs.shift)
    lw.write(rest if exact else lw.select(total < 1 + SLACK, LONE, rest), outputs.rest)


def _finite(top: Value) -> Value:
    """It is -inf while no key of the row is visible."""
    return lw.select(top == -math.inf, 0, top)
