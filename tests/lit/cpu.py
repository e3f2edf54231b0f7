# RUN: %python %s | filecheck %s
"""The CPU back end's plans and code. tests/test_cpu.py checks the numbers."""

import torch

import lorawave as lw

M, N, K, R = lw.symbols("M N K R")
BY_TILE = [lw.WorkgroupConstraint(M, 48), lw.WorkgroupConstraint(N, 32)]


def show(kernel, *shapes, stage):
    example = [torch.empty(shape, device="meta") for shape in shapes]
    print(f"== {kernel.__name__} {stage}")
    print(lw.compile(kernel, *example, target="cpu").stages[stage], "== end", sep="")


@lw.kernel(BY_TILE)
def chain(x: lw.Memory[M, N], bias: lw.Memory[N], y: lw.Memory[M, N]):
    lw.write(lw.tanh(lw.read(x) * 2 + lw.read(bias)), y)


# The chain is one loop nest. Only what every row needs again is stored.
# CHECK-LABEL: == chain plan
# CHECK-NEXT: read: f32[N] stored along N
# CHECK-NEXT: == end
show(chain, (9, 9), (9,), (9, 9), stage="plan")


@lw.kernel([*BY_TILE, lw.TilingConstraint(K, 16)])
def gemm(a: lw.Memory[M, K], b: lw.Memory[N, K], c: lw.Memory[M, N]):
    @lw.iterate(K, init_args=[lw.Register[M, N, lw.f32](0.0)])
    def total(acc):
        return lw.mma(lw.read(a), lw.read(b), acc)

    lw.write(total, c)


# One operand is transposed, by shuffles, so that the result's rows need not be.
# CHECK-LABEL: == gemm plan
# CHECK: read: f32[K, M] stored along K{{$}}
# CHECK-NEXT: read: f32[K, N] stored along K, N
# CHECK-NEXT: mma: f32[M, N] stored along N
show(gemm, (9, 9), (9, 9), (9, 9), stage="plan")

# CHECK-LABEL: == gemm mlir
# CHECK: memref.alloc() {{.*}} #iree_codegen.workgroup_local
# CHECK-NOT: masked.gather
# CHECK: vector.shuffle
# CHECK-NOT: masked.gather
# CHECK: scf.for {{.*}} iter_args{{.*}} -> (vector<{{.*}}xf32>, vector<{{.*}}xf32>, vector<
# CHECK: llvm.fma
show(gemm, (9, 9), (9, 9), (9, 9), stage="mlir")

# In a long step, the second operand is never stored whole. Few rows are not transposed either.
# CHECK-LABEL: == gemm plan
# CHECK: read: f32[K, M] stored along K{{$}}
# CHECK-NEXT: read: f32[K, N] in strips along K{{$}}
# CHECK-NEXT: mma: f32[M, N] stored along N
show(gemm.tuned({K: 512}), (9, 9), (9, 9), (9, 9), stage="plan")

# CHECK-LABEL: == gemm plan
# CHECK: read: f32[K, M] stored along K, M
# CHECK-NEXT: read: f32[K, N] in strips along K{{$}}
# CHECK-NEXT: mma: f32[M, N] stored along M
show(gemm.tuned({M: 64, K: 512}), (9, 9), (9, 9), (9, 9), stage="plan")


@lw.kernel([lw.WorkgroupConstraint(M, 64), lw.TilingConstraint(N, 64)])
def totals(q: lw.Memory[M, K], k: lw.Memory[N, K], table: lw.Memory[R], out: lw.Memory[M]):
    @lw.iterate(N, init_args=[lw.Register[M](0.0)])
    def total(acc):
        score = lw.mma(lw.read(q), lw.read(k), lw.Register[M, N](0.0))
        entry = abs(lw.self_index(M) - lw.self_index(N)) % R
        return acc + lw.sum(lw.exp(score + lw.read(table, {R: entry})), N)

    lw.write(total, out)


# Vectors run along the axis that is kept: the one transpose is outside the loop, and no lanes are
# summed. The table is read once for each diagonal.
# CHECK-LABEL: == totals plan
# CHECK: read: f32[K, M] stored along K, M
# CHECK: carried: f32[M]
# CHECK: read: f32[K, N] stored along K{{$}}
# CHECK: mma: f32[M, N] stored along M{{$}}
# CHECK: read: f32[M, N] as a window along M
show(totals, (9, 32), (9, 32), (5,), (9,), stage="plan")
