"""A first kernel: a softmax over each row, with a bias for each column."""

import torch

import lorawave as lw

M, N = lw.symbols("M N")  # rows, columns


# Workgroups share out the rows. N has no constraint, so each tile holds its rows whole.
@lw.kernel([lw.WorkgroupConstraint(M)])
def softmax(x: lw.Memory[M, N], bias: lw.Memory[N], out: lw.Memory[M, N], temperature: float):
    score = (lw.read(x) + lw.read(bias)) / temperature  # Axes match by name.
    weight = lw.exp(score - lw.max(score, N))
    lw.write(weight / lw.sum(weight, N), out)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, bias = torch.randn(1000, 50, device=device), torch.randn(50, device=device)
    out = torch.empty_like(x)

    softmax(x, bias, out, 2.0)  # The first call compiles for the tensors' device.

    assert torch.allclose(out, ((x + bias) / 2.0).softmax(-1), atol=1e-6)
    print(f"softmax matches torch on {device}")
