# RUN: %python %s | filecheck %s

from printing import after

import lorawave as lw

K, M, N, R = lw.symbols("K M N R")


# CHECK-LABEL: kernel gemm(a: bf16[M, K], b: bf16[N, K], c: f16[M, N], alpha: f32):
# CHECK: iterate(K, 0, {{.*}}) with ([[ACC:%[0-9]+]]: f32[M, N]):
# CHECK: [[A:%[0-9]+]]: bf16[K, M] = read(a,
# CHECK: [[B:%[0-9]+]]: bf16[K, N] = read(b,
# CHECK-NEXT: [[SUM:%[0-9]+]]: f32[M, N] = mma([[A]], [[B]], [[ACC]])
# CHECK-NEXT: yield {{.}}[[SUM]]
# CHECK: f16[M, N] = cast(
# CHECK-NEXT: write(c,
@after("graph", lw.WorkgroupConstraint(M), lw.WorkgroupConstraint(N), lw.TilingConstraint(K))
def gemm(
    a: lw.Memory[M, K, lw.bf16],
    b: lw.Memory[N, K, lw.bf16],
    c: lw.Memory[M, N, lw.f16],
    alpha: float,
):
    @lw.iterate(K, [lw.Register[M, N](0.0)])
    def total(acc):
        return lw.mma(lw.read(a), lw.read(b), acc)

    lw.write(total * alpha, c)


# Axes broadcast by name, and 16-bit arithmetic is done in f32 and rounded once.
# CHECK-LABEL: kernel promotes
# CHECK: f32[M, N] = add(
# CHECK-NEXT: f16[M, N] = cast(
@after("graph", lw.WorkgroupConstraint(M))
def promotes(a: lw.Memory[M, lw.f16], b: lw.Memory[N, lw.i8], out: lw.Memory[N, M, lw.f16]):
    lw.write(lw.read(a) + lw.read(b), out)


# An index that is written before its loop is recorded inside it.
# CHECK-LABEL: kernel deferred
# CHECK-NOT: self_index(N)
# CHECK: iterate(N,
# CHECK: [[DISTANCE:%[0-9]+]]: i64[M, N] = sub(
# CHECK: matters(
# CHECK: read(table, {{.}}[[DISTANCE]]
@after("graph", lw.WorkgroupConstraint(M), lw.TilingConstraint(N))
def deferred(table: lw.Memory[R], out: lw.Memory[M, N]):
    distance = lw.self_index(M) - lw.self_index(N)

    @lw.iterate(N, where=distance > -100)
    def _():
        lw.write(lw.read(table, {R: distance}), out)
