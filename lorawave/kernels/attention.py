"""Attention's forward pass: an online softmax over tiles of keys."""

import math

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.scores import LONE, SLACK, B, D, E, G, H, M, N, Options, Scores, shared_head
from lorawave.kernels.tuning import shipped

BY_QUERY = [
    lw.WorkgroupConstraint(M),
    lw.WorkgroupConstraint(H, 1),
    lw.WorkgroupConstraint(B, 1),
    lw.TilingConstraint(N),
]


@shipped
@lw.kernel(BY_QUERY)
def attention(
    q: lw.Memory[B, H, M, D],
    k: lw.Memory[B, G, N, D],
    v: lw.Memory[B, G, N, E],
    out: lw.Memory[B, H, M, E],
    lse: lw.Memory[B, H, M, lw.f32] | None,
    shifts: lw.Memory[B, H, M, lw.f32],
    rests: lw.Memory[B, H, M, lw.f32],
    hide_unseen: bool,
    options: Options,
) -> None:
    """`shifts` and `rests` are for `Rows`.

    `hide_unseen` is for one query. It keeps what a hidden key holds out of the products.
    """
    scores, query, head = Scores(options), lw.read(q), shared_head()
    only = Scores(options, row=0) if hide_unseen else None
    start = [lw.Register[B, H, M](-math.inf), lw.Register[B, H, M](0), lw.Register[B, H, M, E](0)]

    @lw.iterate(N, init_args=start, where=scores.window)
    def softmax(top: Value, total: Value, acc: Value) -> tuple[Value, Value, Value]:
        score = scores.forward(query, lw.read(k, head))
        if (seen := only and only.visible()) is not None and options.dense is not None:
            score = lw.select(seen, score, -math.inf)
        new_top = lw.maximum(top, lw.max(score, N))
        shift = _finite(new_top)
        weight, decay = lw.exp(score - shift), lw.exp(top - shift)
        (kept,) = scores.dropped(weight)
        kept, value = lw.cast(kept, v.dtype), lw.read(v, head)
        acc = lw.mma(kept, value if seen is None else lw.select(seen, value, 0), acc * decay)
        return new_top, total * decay + lw.sum(weight, N), acc

    top, total, acc = softmax
    lw.write(acc * scores.rescaled(lw.select(total == 0, 0, 1 / total)), out)
    if lse is not None:
        lw.write(top + lw.log(total), lse)
    top, log = _finite(top), lw.select(total == 0, 0, lw.log(total))
    rest = top - (top + log) + log
    lw.write(top + log, shifts)
    lw.write(rest if q.dtype == lw.f32 else lw.select(total < 1 + SLACK, LONE, rest), rests)


def _finite(top: Value) -> Value:
    """It is -inf while no key of the row is visible."""
    return lw.select(top == -math.inf, 0, top)
