"""Causal attention with a learned bias for each distance. Both backward kernels skip the future."""

import math

import torch
from against_torch import check

import lorawave as lw

B, H, M, N, D = lw.symbols("B H M N D")  # batch, heads, queries, keys, features
R = lw.symbols("R")  # distances in the table; the last serves all greater ones
Queries, Keys = lw.Memory[B, H, M, D], lw.Memory[B, H, N, D]
HEADS = lw.WorkgroupConstraint(H, 1), lw.WorkgroupConstraint(B, 1)


@lw.kernel([lw.WorkgroupConstraint(M), *HEADS, lw.TilingConstraint(N)])
def attention(q: Queries, k: Keys, v: Keys, table: lw.Memory[H, R], out: Queries):
    query, distance = lw.read(q), lw.self_index(M) - lw.self_index(N)
    start = [lw.Register[B, H, M](-math.inf), lw.Register[B, H, M](0), lw.Register[B, H, M, D](0)]

    @lw.iterate(N, init_args=start, where=distance >= 0)
    def softmax(top, total, acc):
        score = lw.mma(query, lw.read(k), lw.Register[B, H, M, N](0)) * lw.rsqrt(D)
        score += lw.read(table, {R: lw.clamp(distance, 0, R - 1)})
        score = lw.select(distance >= 0, score, -math.inf)
        new_top = lw.maximum(top, lw.max(score, N))
        weight, decay = lw.exp(score - new_top), lw.exp(top - new_top)
        acc = lw.mma(lw.cast(weight, v.dtype), lw.read(v), acc * decay)
        return new_top, total * decay + lw.sum(weight, N), acc

    _, total, acc = softmax
    lw.write(acc / total, out)


function = lw.function(attention, outputs={"out": "q"})


def twin(q, k, v, table):
    place = torch.arange(q.shape[2], device=q.device)
    distance = place[:, None] - place
    score = q @ k.mT * q.shape[3] ** -0.5 + table[:, distance.clamp(0, table.shape[1] - 1)]
    return score.masked_fill(distance < 0, -math.inf).softmax(3) @ v


def example():
    return *torch.randn(3, 2, 2, 150, 32), torch.randn(2, 16)


if __name__ == "__main__":
    check(function, twin, example())
