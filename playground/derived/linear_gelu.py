"""A linear layer with a bias and GELU. The forward pass saves the product for the backward pass."""

import torch
from against_torch import check

import lorawave as lw

M, N, K = lw.symbols("M N K")


@lw.kernel([lw.WorkgroupConstraint(M), lw.WorkgroupConstraint(N), lw.TilingConstraint(K)])
def linear_gelu(x: lw.Memory[M, K], w: lw.Memory[N, K], bias: lw.Memory[N], y: lw.Memory[M, N]):
    @lw.iterate(K, init_args=[lw.Register[M, N](0.0)])
    def product(acc):
        return lw.mma(lw.read(x), lw.read(w), acc)

    z = product + lw.read(bias)
    lw.write(0.5 * z * (1 + lw.erf(z * 0.5**0.5)), y)


function = lw.function(linear_gelu, outputs={"y": "x"})


def twin(x, w, bias):
    return torch.nn.functional.gelu(torch.nn.functional.linear(x, w, bias))


def example():
    return torch.randn(150, 72), torch.randn(40, 72) / 8, torch.randn(40)


if __name__ == "__main__":
    check(function, twin, example())
