"""A softmax over rows of any length. The maximum cancels, so it gets no gradient."""

import math

import torch
from against_torch import check

import lorawave as lw

M, N = lw.symbols("M N")


@lw.kernel([lw.WorkgroupConstraint(M), lw.TilingConstraint(N)])
def softmax(x: lw.Memory[M, N], y: lw.Memory[M, N]):
    @lw.iterate(N, init_args=[lw.Register[M](-math.inf), lw.Register[M](0.0)])
    def rows(top, total):
        score = lw.cast(lw.read(x), lw.f32)
        new_top = lw.maximum(top, lw.max(score, N))
        return new_top, total * lw.exp(top - new_top) + lw.sum(lw.exp(score - new_top), N)

    top, total = rows

    @lw.iterate(N)
    def _():
        lw.write(lw.exp(lw.read(x) - top) * (1 / total), y)


function = lw.function(softmax, outputs={"y": "x"})


def twin(x):
    return x.softmax(1)


def example():
    return (3 * torch.randn(37, 301),)


if __name__ == "__main__":
    check(function, twin, example())
