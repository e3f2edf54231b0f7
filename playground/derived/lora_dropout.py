"""LoRA with dropout on the adapter's input. The backward pass draws the same bits again."""

import torch
from against_torch import check

import lorawave as lw

M, N, K, R = lw.symbols("M N K R")  # tokens, outputs, inputs, rank
RATE = 0.25


def kept(seed):
    return lw.random_bits(seed, lw.self_index(M), lw.self_index(K)) & 0xFFFF >= int(RATE * 0x10000)


@lw.kernel([lw.WorkgroupConstraint(M), lw.WorkgroupConstraint(N), lw.TilingConstraint(K)])
def lora(
    x: lw.Memory[M, K],
    w: lw.Memory[N, K],
    a: lw.Memory[R, K],
    b: lw.Memory[N, R],
    seed: lw.Memory[()],
    y: lw.Memory[M, N],
    scale: float,
):
    key = lw.read(seed)

    @lw.iterate(K, init_args=[lw.Register[M, N](0.0), lw.Register[M, R](0.0)])
    def products(base, low):
        tile = lw.read(x)
        return lw.mma(tile, lw.read(w), base), lw.mma(
            lw.select(kept(key), tile, 0), lw.read(a), low
        )

    base, low = products
    lw.write(lw.mma(lw.cast(low * (scale / (1 - RATE)), b.dtype), lw.read(b), base), y)


function = lw.function(lora, outputs={"y": "x"})


@lw.kernel([lw.WorkgroupConstraint(M), lw.WorkgroupConstraint(K)])
def draw(seed: lw.Memory[()], mask: lw.Memory[M, K]):
    lw.write(kept(lw.read(seed)), mask)


def twin(x, w, a, b, seed, scale):
    draw(seed, mask := torch.empty_like(x, dtype=torch.bool))
    return x @ w.T + (x * mask / (1 - RATE)) @ a.T @ b.T * scale


def example():
    sizes = (150, 72), (40, 72), (16, 72), (40, 16)
    return *map(torch.randn, sizes), torch.tensor(7), 0.5


if __name__ == "__main__":
    check(function, twin, example())
