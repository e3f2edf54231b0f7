"""Attention's forward pass: an online softmax over tiles of keys."""

import math

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.scores import B, D, E, G, H, M, N, Scores, shared_head, with_options
from lorawave.kernels.tuning import shipped

BY_QUERY = [
    lw.WorkgroupConstraint(M),
    lw.WorkgroupConstraint(H, 1),
    lw.WorkgroupConstraint(B, 1),
    lw.TilingConstraint(N),
]


@shipped
@lw.kernel(BY_QUERY)
@with_options
def attention(
    q: lw.Memory[B, H, M, D],
    k: lw.Memory[B, G, N, D],
    v: lw.Memory[B, G, N, E],
    out: lw.Memory[B, H, M, E],
    lse: lw.Memory[B, H, M, lw.f32],
    lse_error: lw.Memory[B, H, M, lw.f32] | None,
    scores: Scores,
) -> None:
    """`lse_error` is what rounding the lse loses: all of log(total), if the scores are -1e38."""
    query, head = lw.read(q), shared_head()
    start = [lw.Register[B, H, M](-math.inf), lw.Register[B, H, M](0), lw.Register[B, H, M, E](0)]

    @lw.iterate(N, init_args=start, where=scores.window)
    def softmax(top: Value, total: Value, acc: Value) -> tuple[Value, Value, Value]:
        score = scores.forward(query, lw.read(k, head))
        new_top = lw.maximum(top, lw.max(score, N))
        shift = lw.select(new_top == -math.inf, 0, new_top)  # No key of the row is visible yet.
        weight, decay = lw.exp(score - shift), lw.exp(top - shift)
        (kept,) = scores.dropped(weight)
        acc = lw.mma(lw.cast(kept, v.dtype), lw.read(v, head), acc * decay)
        return new_top, total * decay + lw.sum(weight, N), acc

    top, total, acc = softmax
    lw.write(acc * scores.rescaled(lw.select(total == 0, 0, 1 / total)), out)
    rounded = top + lw.log(total)
    lw.write(rounded, lse)
    if lse_error is not None:
        lw.write(lw.select(total == 0, 0, top - rounded + lw.log(total)), lse_error)
