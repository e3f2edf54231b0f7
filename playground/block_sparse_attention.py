"""Block-sparse attention: each block of queries lists the blocks of keys that it sees.

The loop walks that list, so the cost follows the visible blocks and not the length.
"""

import math
import time

import torch
from torch.nn.functional import scaled_dot_product_attention

import lorawave as lw

H, M, N = lw.symbols("H M N")  # heads, queries, the keys of one block
D, E = lw.symbols("D E")  # features of a key, and of a value
Q, K, L = lw.symbols("Q K L")  # blocks of queries, blocks of keys, places in a list
BLOCK = 128


@lw.kernel(
    [lw.WorkgroupConstraint(M, BLOCK), lw.WorkgroupConstraint(H, 1), lw.TilingConstraint(L, 1)]
)
def attention(
    q: lw.Memory[H, M, D],
    k: lw.Memory[H, K, N, D],
    v: lw.Memory[H, K, N, E],
    lists: lw.Memory[Q, L, lw.i32],
    counts: lw.Memory[Q, lw.i32],
    out: lw.Memory[H, M, E],
):
    query, own = lw.read(q), {Q: lw.min(lw.self_index(M), M) // BLOCK}
    start = [lw.Register[H, M](-math.inf), lw.Register[H, M](0.0), lw.Register[H, M, E](0.0)]

    @lw.iterate(L, init_args=start, stop=lw.read(counts, own))
    def softmax(top, total, acc):
        block = {K: lw.sum(lw.read(lists, own), L)}
        score = lw.mma(query, lw.read(k, block), lw.Register[H, M, N](0.0)) * lw.rsqrt(D)
        new_top = lw.maximum(top, lw.max(score, N))
        weight, decay = lw.exp(score - new_top), lw.exp(top - new_top)
        acc = lw.mma(lw.cast(weight, v.dtype), lw.read(v, block), acc * decay)
        return new_top, total * decay + lw.sum(weight, N), acc

    _, total, acc = softmax
    lw.write(acc / total, out)


def sparse_attention(q, k, v, visible):
    """`visible` is boolean, [query blocks, key blocks], with a true in every row."""
    lists = visible.int().argsort(dim=1, descending=True, stable=True).int()
    blocks, out = [x.unflatten(1, (-1, BLOCK)) for x in (k, v)], torch.empty_like(q)
    attention(q, *blocks, lists, visible.sum(1).int(), out)
    return out


def milliseconds(*arguments):
    times = []
    for _ in range(3):
        start = time.perf_counter()
        sparse_attention(*arguments)[0, 0, 0].item()  # Waits for the device.
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


if __name__ == "__main__":
    device, dtype = ("cuda", lw.bf16) if torch.cuda.is_available() else ("cpu", lw.f32)
    heads, blocks = (32, 128) if device == "cuda" else (1, 16)
    q, k, v = torch.randn(3, heads, blocks * BLOCK, 64, device=device, dtype=dtype)
    chance = torch.rand(blocks, blocks, device=device).fill_diagonal_(0)

    visible = chance < 0.25
    mask = visible.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    expected = scaled_dot_product_attention(*(x[:1].double() for x in (q, k, v)), mask)
    found = sparse_attention(q, k, v, visible)[:1].double()
    assert torch.allclose(found, expected, atol=1e-5 if dtype == lw.f32 else 3e-2)
    print(f"block-sparse attention matches torch on {device}")

    for share in (1, 1 / 2, 1 / 4, 1 / 8):
        visible = chance < share
        print(f"{visible.sum():6} visible blocks: {milliseconds(q, k, v, visible):6.2f} ms")
