"""A matrix product: `c = alpha * a @ b.T`. To see its code for a GPU that you need not have:

    lorawave compile playground/gemm.py:gemm --target sm_90a --stage asm \\
        --arg a=bf16[512,256] --arg b=bf16[384,256] --arg c=bf16[512,384] --arg alpha=2.0
"""

import torch

import lorawave as lw

M, N, K = lw.symbols("M N K")


# Each workgroup owns a tile of M and N, and walks along K. The target picks the tile sizes.
@lw.kernel([lw.WorkgroupConstraint(M), lw.WorkgroupConstraint(N), lw.TilingConstraint(K)])
def gemm(a: lw.Memory[M, K], b: lw.Memory[N, K], c: lw.Memory[M, N], alpha: float):
    @lw.iterate(K, init_args=[lw.Register[M, N, lw.f32](0.0)])
    def total(acc):
        return lw.mma(lw.read(a), lw.read(b), acc)  # Sums over K, which acc lacks.

    lw.write(lw.cast(total * alpha, c.dtype), c)


if __name__ == "__main__":
    device, dtype = ("cuda", lw.bf16) if torch.cuda.is_available() else ("cpu", lw.f32)
    a = torch.randn(301, 200, device=device, dtype=dtype)  # No size needs to fit a tile.
    b = torch.randn(136, 200, device=device, dtype=dtype)
    c = a.new_empty(301, 136)

    gemm(a, b, c, 2.0)

    expected = 2.0 * a.double() @ b.double().T
    assert torch.allclose(c.double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-3)
    print(f"gemm matches torch on {device}")
