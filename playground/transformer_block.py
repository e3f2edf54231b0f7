"""Trains a transformer block made of three operators, beside the same block in plain torch.

The QKV projection writes heads as attention reads them, and the output projection reads them as
attention wrote them. The weights are frozen; four adapters and a T5 bias table learn.
"""

import torch

from lorawave import ops, reference

WIDTH, HEADS, KV_HEADS, HEAD_DIM, RANK, STEPS = 64, 4, 2, 16, 8, 20


def block(library, x, qkv, out, table, adapters, step):
    loras = [ops.Lora(a, b, 2.0, 0.1, seed=4 * step + n) for n, (a, b) in enumerate(adapters)]
    q, k, v = library.fused_qkv_projection(x, qkv, None, HEADS, KV_HEADS, HEAD_DIM, lora=loras[:3])
    heads = library.attention(q, k, v, ops.T5Bias(table), causal=True)
    return library.fused_output_projection_residual(heads, out, None, x, lora=loras[3])


def train(library):
    """The block learns to add the previous token to each token."""
    torch.manual_seed(0)
    widths = [HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM]
    x = torch.randn(2, 24, WIDTH)
    target = x + torch.nn.functional.pad(x, (0, 0, 1, -1))
    qkv, out = (torch.randn(n, WIDTH) / WIDTH**0.5 for n in (sum(widths), WIDTH))
    table = torch.zeros(32, HEADS)
    adapters = [
        (torch.randn(RANK, WIDTH) / WIDTH**0.5, torch.zeros(n, RANK)) for n in [*widths, WIDTH]
    ]
    trained = [table, *(matrix for pair in adapters for matrix in pair)]
    optimizer = torch.optim.Adam([tensor.requires_grad_() for tensor in trained], lr=0.02)
    losses = []
    for step in range(STEPS):
        loss = (block(library, x, qkv, out, table, adapters, step) - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


if __name__ == "__main__":
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        ours, plain = train(ops), train(reference)
    for step in (*range(0, STEPS, 5), STEPS - 1):
        print(f"step {step:2}: loss {ours[step]:.5f}; plain torch has {plain[step]:.5f}")
    assert torch.allclose(ours, plain, rtol=1e-3) and ours[-1] < 0.7 * ours[0]
