# RUN: %python %s | filecheck %s
"""When neighbouring workgroups share their loads."""

import torch

import lorawave as lw
from lorawave import Memory, Register, bf16

M, N, K = lw.symbols("M N K")


def show(columns, stop=lambda: None, asm=False):
    tiles = lw.WorkgroupConstraint(M, 128), lw.WorkgroupConstraint(N, columns)

    @lw.kernel([*tiles, lw.TilingConstraint(K, 64)])
    def product(a: Memory[M, K, bf16], b: Memory[K, N, bf16], c: Memory[M, N, bf16]):
        @lw.iterate(K, [Register[M, N](0.0)], stop=stop())
        def total(acc):
            return lw.mma(lw.read(a), lw.read(b), acc)

        lw.write(total, c)

    given = (torch.empty(512, 512, dtype=bf16) for _ in "abc")
    compiled = lw.compile(product, *given, target="sm_90a")
    print(compiled.remarks[0], compiled.stages["emitted"] if asm else "", sep="\n")


# TMA takes rows of 320 bytes in five parts, too slowly for the products, unless two share them.
# CHECK-LABEL: N = 160
# CHECK-SAME: Pairs along M share 'b' by multicast
# CHECK: barrier.cluster.wait
# CHECK-COUNT-5: .multicast::cluster
# CHECK-NOT: .multicast::cluster
# CHECK: mbarrier.arrive.shared::cluster
# CHECK: barrier.cluster.wait
show(160, asm=True)

# Whole cache lines come quickly enough.
# CHECK-LABEL: N = 128
# CHECK-NOT: Pairs
show(128)

# Neighbours whose loops differ would wait for each other for ever.
# CHECK-LABEL: N = 160
# CHECK-NOT: Pairs
show(160, lambda: lw.tile_index(M) % 3 * 64)
