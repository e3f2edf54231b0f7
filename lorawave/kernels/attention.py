"""Attention's forward pass: an online softmax over tiles of keys."""

import math

import lorawave as lw

B, H, G = lw.symbols("B H G")  # batch, query heads, key and value heads
M, N = lw.symbols("M N")  # queries, keys
D, E = lw.symbols("D E")  # features of a key, and of a value
R = lw.symbols("R")  # entries of a bias table


@lw.kernel(
    [
        lw.WorkgroupConstraint(M),
        lw.WorkgroupConstraint(H, 1),
        lw.WorkgroupConstraint(B, 1),
        lw.TilingConstraint(N),
    ]
)
def attention(
    q: lw.Memory[B, H, M, D],
    k: lw.Memory[B, G, N, D],
    v: lw.Memory[B, G, N, E],
    table: lw.Memory[H, R] | None,
    out: lw.Memory[B, H, M, E],
    lse: lw.Memory[B, H, M] | None,
    scale: float,
    query_offset: int,
    min_distance: int,
    causal: bool,
    clamp: bool,
) -> None:
    """`scale` is not negative. Saying so with `abs` lets the compiler scale each row's maximum."""
    query = lw.read(q)
    shared_head = {G: lw.self_index(H) // (H // G)}
    distance = lw.self_index(M) + query_offset - lw.self_index(N)
    visible = distance >= 0 if causal else None
    start = [lw.Register[B, H, M](-math.inf), lw.Register[B, H, M](0), lw.Register[B, H, M, E](0)]

    @lw.iterate(N, init_args=start, where=visible)
    def softmax(top, total, acc):
        score = lw.mma(query, lw.read(k, shared_head), lw.Register[B, H, M, N](0)) * abs(scale)
        if table is not None:
            entry = distance - min_distance
            bias = lw.read(table, {R: lw.clamp(entry, 0, R - 1) if clamp else entry})
            score += bias if clamp else lw.select((entry >= 0) & (entry < R), bias, 0)
        if causal:
            score = lw.select(visible, score, -math.inf)
        new_top = lw.maximum(top, lw.max(score, N))
        shift = lw.select(new_top == -math.inf, 0, new_top)  # No key of the row is visible yet.
        weight, decay = lw.exp(score - shift), lw.exp(top - shift)
        acc = lw.mma(lw.cast(weight, v.dtype), lw.read(v, shared_head), acc * decay)
        return new_top, total * decay + lw.sum(weight, N), acc

    top, total, acc = softmax
    lw.write(acc * lw.select(total == 0, 0, 1 / total), out)
    if lse is not None:
        lw.write(top + lw.log(total), lse)
