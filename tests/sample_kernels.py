"""Two kernels as a user would write them, for the tests that follow one through the compiler."""

import runpy
from pathlib import Path

import lorawave as lw

M, N, K = lw.symbols("M N K")

attention = runpy.run_path(str(Path(__file__).parents[1] / "playground/relative_bias.py"))[
    "attention"
]


@lw.kernel([lw.WorkgroupConstraint(M), lw.WorkgroupConstraint(N), lw.TilingConstraint(K)])
def gemm(a: lw.Memory[M, K], b: lw.Memory[N, K], c: lw.Memory[M, N], alpha: float):
    @lw.iterate(K, init_args=[lw.Register[M, N, lw.f32](0.0)])
    def total(acc):
        return lw.mma(lw.read(a), lw.read(b), acc)

    lw.write(total * alpha, c)
