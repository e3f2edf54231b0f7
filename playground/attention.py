"""Attention as an online softmax: the scores are never stored."""

import math

import torch
from torch.nn.functional import scaled_dot_product_attention

import lorawave as lw

H, M, N = lw.symbols("H M N")  # heads, queries, keys
D, E = lw.symbols("D E")  # features of a key, and of a value


@lw.kernel([lw.WorkgroupConstraint(M), lw.WorkgroupConstraint(H, 1), lw.TilingConstraint(N)])
def attention(
    q: lw.Memory[H, M, D],
    k: lw.Memory[H, N, D],
    v: lw.Memory[H, N, E],
    out: lw.Memory[H, M, E],
):
    query = lw.read(q)
    start = [lw.Register[H, M](-math.inf), lw.Register[H, M](0.0), lw.Register[H, M, E](0.0)]

    # Each row carries its largest score so far, its sum of weights, and its weighted values.
    @lw.iterate(N, init_args=start)
    def softmax(top, total, acc):
        score = lw.mma(query, lw.read(k), lw.Register[H, M, N](0.0)) * lw.rsqrt(D)
        new_top = lw.maximum(top, lw.max(score, N))
        weight, decay = lw.exp(score - new_top), lw.exp(top - new_top)
        acc = lw.mma(lw.cast(weight, v.dtype), lw.read(v), acc * decay)
        return new_top, total * decay + lw.sum(weight, N), acc

    _, total, acc = softmax
    lw.write(acc / total, out)


if __name__ == "__main__":
    device, dtype = ("cuda", lw.bf16) if torch.cuda.is_available() else ("cpu", lw.f32)
    q, k, v = torch.randn(3, 4, 300, 64, device=device, dtype=dtype)
    out = torch.empty_like(v)

    attention(q, k, v, out)

    expected = scaled_dot_product_attention(q.double(), k.double(), v.double())
    assert torch.allclose(out.double(), expected, atol=1e-5 if dtype == lw.f32 else 3e-2)
    print(f"attention matches torch on {device}")
