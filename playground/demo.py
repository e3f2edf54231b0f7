"""What `make demo` runs: LoRA and T5 attention on this machine, and a kernel saved for an H100."""

import sys
from pathlib import Path

import torch
from relative_bias import attention

import lorawave as lw
from lorawave import ops, reference


def compare(title, operator, *tensors):
    """`operator(library, *tensors)` must be about as close to float64 as plain torch is."""
    exact = operator(reference, *(x.double() for x in tensors))
    ours, plain = ((operator(x, *tensors) - exact).abs().max() for x in (ops, reference))
    print(f"{title}: largest error {ours:.1e}; plain torch has {plain:.1e}")
    assert ours <= 2 * plain


def lora(library, x, weight, lora_a, lora_b):
    return library.lora_linear(x, weight, lora_a, lora_b, scaling=2.0)


def t5_attention(library, q, k, v, table):
    return library.attention(q, k, v, ops.T5Bias(table), causal=True)


if __name__ == "__main__":
    device, dtype = ("cuda", lw.bf16) if torch.cuda.is_available() else ("cpu", lw.f32)
    print(f"Compiling for {device} in {dtype}")
    torch.manual_seed(0)

    def random(*shape):
        return torch.randn(shape, device=device, dtype=dtype)

    weights = random(384, 512) / 16, random(16, 512) / 16, random(384, 16) / 16
    compare("LoRA of rank 16", lora, random(300, 512), *weights)
    compare(
        "Causal attention with a T5 bias", t5_attention, *random(3, 1, 4, 500, 64), random(32, 4)
    )

    # Only shapes and dtypes matter to the compiler, and the file takes every sequence length.
    q, table = (
        torch.empty(16, 4096, 128, dtype=lw.bf16, device="meta"),
        torch.empty(16, 128, device="meta"),
    )
    path = Path(sys.argv[1] if len(sys.argv) > 1 else "build", "attention_sm_90a.vmfb")
    path.parent.mkdir(parents=True, exist_ok=True)
    lw.compile(attention, q, q, q, table, q, target="sm_90a").save(path)
    print(f"Wrote {path}: causal attention with a relative bias, for sm_90a")
