"""A softmax over rows that a tile holds whole. The maximum cancels, so it gets no gradient."""

import torch
from against_torch import check

import lorawave as lw

M, N = lw.symbols("M N")


@lw.kernel([lw.WorkgroupConstraint(M)])
def softmax(x: lw.Memory[M, N], y: lw.Memory[M, N]):
    score = lw.cast(lw.read(x), lw.f32)
    weight = lw.exp(score - lw.max(score, N))
    lw.write(weight / lw.sum(weight, N), y)


function = lw.function(softmax, outputs={"y": "x"})


def twin(x):
    return x.softmax(1)


def example():
    return (3 * torch.randn(37, 101),)


if __name__ == "__main__":
    check(function, twin, example())
