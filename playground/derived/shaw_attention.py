"""Shaw's relative position representations: each distance adds a vector to the key and the value.

A tile reads one vector for each pair of a query and a key, so neither term runs on matrix units.
`playground/shaw_positions.py` has the key term alone, as a table for each query.
"""

import math

import torch
from against_torch import check

import lorawave as lw

H, M, N, D, R = lw.symbols("H M N D R")  # heads, queries, keys, features, 2 L + 1 distances
Queries, Keys, Table = lw.Memory[H, M, D], lw.Memory[H, N, D], lw.Memory[R, D]


@lw.kernel([lw.WorkgroupConstraint(M), lw.WorkgroupConstraint(H, 1), lw.TilingConstraint(N)])
def shaw(q: Queries, k: Keys, v: Keys, for_keys: Table, for_values: Table, out: Queries):
    query = lw.read(q)
    pair = {R: lw.clamp(lw.self_index(N) - lw.self_index(M) + R // 2, 0, R - 1)}
    start = [lw.Register[H, M](-math.inf), lw.Register[H, M](0), lw.Register[H, M, D](0)]

    @lw.iterate(N, init_args=start)
    def softmax(top, total, acc):
        relative = lw.sum(lw.cast(query, lw.f32) * lw.read(for_keys, pair), D)
        score = lw.mma(query, lw.read(k), relative) * lw.rsqrt(D)
        new_top = lw.maximum(top, lw.max(score, N))
        weight, decay = lw.exp(score - new_top), lw.exp(top - new_top)
        acc = acc * decay + lw.sum(weight * lw.read(for_values, pair), N)
        acc = lw.mma(lw.cast(weight, v.dtype), lw.read(v), acc)
        return new_top, total * decay + lw.sum(weight, N), acc

    _, total, acc = softmax
    lw.write(acc / total, out)


function = lw.function(shaw, outputs={"out": "q"})


def twin(q, k, v, for_keys, for_values):
    place, limit = torch.arange(q.shape[1], device=q.device), len(for_keys) // 2
    pair = (place - place[:, None]).clamp(-limit, limit) + limit
    score = q @ k.mT + torch.einsum("hid,ijd->hij", q, for_keys[pair])
    weight = (score * q.shape[2] ** -0.5).softmax(2)
    return weight @ v + torch.einsum("hij,ijd->hid", weight, for_values[pair])


def example():
    return *torch.randn(3, 2, 50, 16), *torch.randn(2, 9, 16)


if __name__ == "__main__":
    check(function, twin, example())
