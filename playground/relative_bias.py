"""Causal attention with a learned bias for each distance between a query and a key."""

import math

import torch
from torch.nn.functional import scaled_dot_product_attention

import lorawave as lw

H, M, N = lw.symbols("H M N")  # heads, queries, keys
D, E = lw.symbols("D E")  # features of a key, and of a value
R = lw.symbols("R")  # distances in the table; the last serves all greater ones


@lw.kernel([lw.WorkgroupConstraint(M), lw.WorkgroupConstraint(H, 1), lw.TilingConstraint(N)])
def attention(
    q: lw.Memory[H, M, D],
    k: lw.Memory[H, N, D],
    v: lw.Memory[H, N, E],
    table: lw.Memory[H, R],
    out: lw.Memory[H, M, E],
):
    query = lw.read(q)
    distance = lw.self_index(M) - lw.self_index(N)
    start = [lw.Register[H, M](-math.inf), lw.Register[H, M](0.0), lw.Register[H, M, E](0.0)]

    @lw.iterate(N, init_args=start, where=distance >= 0)
    def softmax(top, total, acc):
        score = lw.mma(query, lw.read(k), lw.Register[H, M, N](0.0)) * lw.rsqrt(D)
        # Far from the diagonal the clamp is constant, so a tile reads one number.
        score += lw.read(table, {R: lw.clamp(distance, 0, R - 1)})
        score = lw.select(distance >= 0, score, -math.inf)
        new_top = lw.maximum(top, lw.max(score, N))
        weight, decay = lw.exp(score - new_top), lw.exp(top - new_top)
        acc = lw.mma(lw.cast(weight, v.dtype), lw.read(v), acc * decay)
        return new_top, total * decay + lw.sum(weight, N), acc

    _, total, acc = softmax
    lw.write(acc / total, out)


if __name__ == "__main__":
    device, dtype = ("cuda", lw.bf16) if torch.cuda.is_available() else ("cpu", lw.f32)
    q, k, v = torch.randn(3, 4, 300, 64, device=device, dtype=dtype)
    table = torch.randn(4, 32, device=device)
    out = torch.empty_like(v)

    attention(q, k, v, table, out)

    distance = torch.arange(300, device=device)[:, None] - torch.arange(300, device=device)
    bias = table[:, distance.clamp(0, 31)].masked_fill(distance < 0, -math.inf).double()
    expected = scaled_dot_product_attention(q.double(), k.double(), v.double(), bias)
    assert torch.allclose(out.double(), expected, atol=1e-5 if dtype == lw.f32 else 3e-2)
    print(f"attention with a relative bias matches torch on {device}")
