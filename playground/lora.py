"""A LoRA layer in one kernel: `x @ weight.T + scaling * (x @ lora_a.T) @ lora_b.T`."""

import torch

import lorawave as lw

M, N, K, R = lw.symbols("M N K R")  # tokens, output features, input features, rank


# R has no constraint: the rank is small, so a tile holds all of it.
@lw.kernel([lw.WorkgroupConstraint(M), lw.WorkgroupConstraint(N), lw.TilingConstraint(K)])
def lora(
    x: lw.Memory[M, K],
    weight: lw.Memory[N, K],
    lora_a: lw.Memory[R, K],
    lora_b: lw.Memory[N, R],
    out: lw.Memory[M, N],
    scaling: float,
):
    @lw.iterate(K, init_args=[lw.Register[M, N](0.0), lw.Register[M, R](0.0)])
    def products(frozen, down):
        tokens = lw.read(x)  # One read feeds both products.
        return lw.mma(tokens, lw.read(weight), frozen), lw.mma(tokens, lw.read(lora_a), down)

    frozen, down = products
    lw.write(lw.mma(lw.cast(down * scaling, x.dtype), lw.read(lora_b), frozen), out)


if __name__ == "__main__":
    device, dtype = ("cuda", lw.bf16) if torch.cuda.is_available() else ("cpu", lw.f32)
    shapes = (300, 256), (200, 256), (16, 256), (200, 16)
    inputs = [torch.randn(shape, device=device, dtype=dtype) / 8 for shape in shapes]
    out = torch.empty(300, 200, device=device, dtype=dtype)

    lora(*inputs, out, 2.0)

    x, weight, lora_a, lora_b = (tensor.double() for tensor in inputs)
    expected = x @ weight.T + 2.0 * (x @ lora_a.T) @ lora_b.T
    assert torch.allclose(out.double(), expected, atol=1e-5 if dtype == lw.f32 else 2e-2)
    print(f"LoRA matches torch on {device}")
