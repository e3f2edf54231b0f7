"""Shaw's relative position representations: each distance adds a vector to the key and the value.

Far keys all take one of the table's two ends, and run on matrix units. A second loop goes on with
the same softmax over the near keys, a diagonal at a time.
`playground/shaw_positions.py` has the key term alone, as a table for each query.
"""

import math

import torch
from against_torch import check

import lorawave as lw

H, M, N, D, R = lw.symbols("H M N D R")  # heads, queries, keys, features, 2 L + 1 distances
Queries, Keys, Table = lw.Memory[H, M, D], lw.Memory[H, N, D], lw.Memory[R, D]


def weighed(score, axis, top):
    """The new top score, the weights beside it, and the factor for all that came before."""
    new_top = lw.maximum(top, lw.max(score, axis))
    return new_top, lw.exp(score - new_top), lw.exp(top - new_top)


@lw.kernel(
    [
        lw.WorkgroupConstraint(M),
        lw.WorkgroupConstraint(H, 1),
        lw.TilingConstraint(N),
        lw.TilingConstraint(R, 1),
    ]
)
def shaw(q: Queries, k: Keys, v: Keys, for_keys: Table, for_values: Table, out: Queries):
    query, limit, scale = lw.read(q), R // 2, lw.rsqrt(D)
    wide, distance = lw.cast(query, lw.f32), lw.self_index(N) - lw.self_index(M)
    before, after = (lw.sum(wide * lw.read(for_keys, {R: end}), D) for end in (0, R - 1))
    start = [lw.Register[H, M](-1e30), *[lw.Register[H, M](0)] * 2, lw.Register[H, M, D](0)]

    @lw.iterate(N, init_args=start)
    def far(top, left, right, acc):
        score = lw.mma(query, lw.read(k), lw.Register[H, M, N](0))
        score = (score + lw.select(distance < 0, before, after)) * scale
        top, weight, decay = weighed(lw.select(abs(distance) < limit, -math.inf, score), N, top)
        left = left * decay + lw.sum(lw.select(distance < 0, weight, 0), N)
        right = right * decay + lw.sum(lw.select(distance < 0, 0, weight), N)
        return top, left, right, lw.mma(lw.cast(weight, v.dtype), lw.read(v), acc * decay)

    top, left, right, acc = far
    acc += left * lw.read(for_values, {R: 0}) + right * lw.read(for_values, {R: R - 1})

    @lw.iterate(R, init_args=[top, left + right, acc], start=1, stop=R - 1)
    def near(top, total, acc):
        key = lw.self_index(M) + lw.self_index(R) - limit
        score = lw.sum(wide * (lw.cast(lw.read(k, {N: key}), lw.f32) + lw.read(for_keys)), D)
        top, weight, decay = weighed(
            lw.select((key >= 0) & (key < N), score * scale, -math.inf), R, top
        )
        value = lw.cast(lw.read(v, {N: key}), lw.f32) + lw.read(for_values)
        return top, total * decay + lw.sum(weight, R), acc * decay + lw.sum(weight * value, R)

    _, total, acc = near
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
