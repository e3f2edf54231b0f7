"""Layer norm over rows of any length: a loop for the mean, one for the variance, one to write."""

import torch
from against_torch import check

import lorawave as lw

M, N = lw.symbols("M N")


@lw.kernel([lw.WorkgroupConstraint(M), lw.TilingConstraint(N)])
def layer_norm(
    x: lw.Memory[M, N], weight: lw.Memory[N], bias: lw.Memory[N], y: lw.Memory[M, N], eps: float
):
    def row():
        return lw.cast(lw.read(x), lw.f32)

    def mean_of(value):
        return lw.iterate(N, [lw.Register[M](0.0)])(lambda acc: acc + lw.sum(value(), N)) / N

    mean = mean_of(row)
    scale = lw.rsqrt(mean_of(lambda: (row() - mean) ** 2) + eps)

    @lw.iterate(N)
    def _():
        lw.write((row() - mean) * scale * lw.read(weight) + lw.read(bias), y)


function = lw.function(layer_norm, outputs={"y": "x"})


def twin(x, weight, bias, eps):
    return torch.nn.functional.layer_norm(x, weight.shape, weight, bias, eps)


def example():
    return torch.randn(37, 301) + 2, torch.randn(301), torch.randn(301), 1e-5


if __name__ == "__main__":
    check(function, twin, example())
