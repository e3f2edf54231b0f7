"""A product for each group of rows, as in a mixture of experts. `ends` has where each ends."""

import torch
from against_torch import check

import lorawave as lw

G, M, N, K = lw.symbols("G M N K")


@lw.kernel(
    [
        lw.WorkgroupConstraint(N),
        lw.WorkgroupConstraint(G, 1),
        lw.TilingConstraint(M),
        lw.TilingConstraint(K),
    ]
)
def grouped_gemm(x: lw.Memory[M, K], w: lw.Memory[G, N, K], ends: lw.Memory[G], y: lw.Memory[M, N]):
    group = lw.tile_index(G)

    @lw.iterate(M, start=lw.read(ends, {G: group - 1}), stop=lw.read(ends, {G: group}))
    def _():
        @lw.iterate(K, init_args=[lw.Register[M, N](0.0)])
        def product(acc):
            return lw.mma(lw.read(x), lw.read(w, {G: group}), acc)

        lw.write(product, y)


function = lw.function(grouped_gemm, outputs={"y": "x"})


def twin(x, w, ends):
    return torch.cat([rows @ own.T for rows, own in zip(x.tensor_split(ends[:-1].tolist()), w)])


def example():
    return (
        torch.randn(150, 72),
        torch.randn(4, 40, 72),
        torch.tensor([5, 5, 140, 150], dtype=lw.i32),
    )


if __name__ == "__main__":
    check(function, twin, example())
