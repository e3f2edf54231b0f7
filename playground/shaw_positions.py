"""The key term of Shaw's relative position representations, as a bias table for each query.

The score is scale * q_i · (k_j + embedding[clamp(j - i, -L, L) + L]). Its second part has only
2 L + 1 values for each query, so it is a small table and never a matrix over all pairs.
"""

import torch

from lorawave import ops

LIMIT, LENGTH, SIZE = 8, 200, 32
SCALE = SIZE**-0.5


def shaw_attention(q, k, v, embedding):
    table = SCALE * q @ embedding.flip(0).T  # Shaw counts j - i, and a distance is i - j.
    return ops.attention(q, k, v, ops.RelativeBias(table, min_distance=-LIMIT))


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    q, k, v = (torch.randn(1, 4, LENGTH, SIZE, device=device, requires_grad=True) for _ in range(3))
    embedding = torch.randn(2 * LIMIT + 1, SIZE, device=device, requires_grad=True)

    out = shaw_attention(q, k, v, embedding)

    place = torch.arange(LENGTH, device=device)
    pairs = embedding[(place - place[:, None]).clamp(-LIMIT, LIMIT) + LIMIT]
    expected = (SCALE * (q @ k.mT + torch.einsum("bhid,ijd->bhij", q, pairs))).softmax(-1) @ v
    inputs, grad = (q, k, v, embedding), torch.randn_like(out)
    found, wanted = ([y, *torch.autograd.grad(y, inputs, grad)] for y in (out, expected))
    assert all(torch.allclose(a, b, atol=1e-4) for a, b in zip(found, wanted))
    print(f"attention with Shaw's key term, and its gradients, match torch on {device}")
