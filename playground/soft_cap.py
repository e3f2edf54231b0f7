"""Gemma 2's soft cap on attention scores. The compiler derives its gradient."""

import torch

import lorawave as lw
from lorawave import ops

CAP = 5.0


def soft_cap(score, batch, head, query, key):
    return CAP * lw.tanh(score / CAP)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    q, k, v = (torch.randn(1, 4, 200, 32, device=device, requires_grad=True) for _ in range(3))

    out = ops.attention(q, k, v, scale=0.5, score_mod=soft_cap)

    expected = (CAP * torch.tanh(0.5 * q @ k.mT / CAP)).softmax(-1) @ v
    grad = torch.randn_like(out)
    found, wanted = ([y, *torch.autograd.grad(y, (q, k, v), grad)] for y in (out, expected))
    assert all(torch.allclose(a, b, atol=1e-4) for a, b in zip(found, wanted))
    print(f"attention with a soft cap, and its gradients, match torch on {device}")
