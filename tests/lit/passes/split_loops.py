# RUN: %python %s | filecheck %s

from printing import after

import lorawave as lw

M, N, R, K, D = lw.symbols("M N R K D")


# Far from the diagonal there is no mask and no range check, and the bias is one number.
# CHECK-LABEL: kernel biased
# CHECK: loop(0, [[EDGE:%[0-9]+]],
# CHECK-NOT: select
# CHECK: read(a, [{{.*}}!])
# CHECK-NEXT: f32 = read(table, [7])
# CHECK-NOT: select
# CHECK: loop([[EDGE]],
# CHECK: f32[M, N] = read(table,
# CHECK: select(
# CHECK-NOT: loop(
@after("split_loops", lw.WorkgroupConstraint(M, 16), lw.TilingConstraint(N, 8))
def biased(a: lw.Memory[M, N], table: lw.Memory[R], out: lw.Memory[M]):
    distance = lw.self_index(M) - lw.self_index(N)

    @lw.iterate(N, [lw.Register[M](0.0)], where=distance >= 0)
    def total(acc):
        x = lw.read(a) + lw.read(table, {R: lw.minimum(distance, 7)})
        return acc + lw.sum(lw.select(distance >= 0, x, 0.0), N)

    lw.write(total, out)


# With a far side both before and after it, the general body is still emitted once.
# CHECK-LABEL: kernel both_sides
# CHECK: loop(0, 2,
# CHECK: f32[M, N] = read(table,
# CHECK-NOT: f32[M, N] = read(table,
# CHECK: f32 = read(table, [0])
# CHECK-NOT: f32[M, N] = read(table,
@after("split_loops", lw.WorkgroupConstraint(M, 16), lw.TilingConstraint(N, 8))
def both_sides(table: lw.Memory[R], out: lw.Memory[M, N]):
    @lw.iterate(N)
    def _():
        lw.write(lw.read(table, {R: lw.clamp(lw.self_index(M) - lw.self_index(N), 0, 7)}), out)


# One copy runs if the condition fails. Those with and without a mask take the shortcut.
# CHECK-LABEL: kernel shortcut
# CHECK-NOT: exp2(
# CHECK: = exp(
# CHECK: loop(
# CHECK-COUNT-2: = exp2(
# CHECK-NOT: = exp(
@after("split_loops", lw.WorkgroupConstraint(M, 16), lw.TilingConstraint(N, 16))
def shortcut(a: lw.Memory[M, N], out: lw.Memory[M], allowed: int):
    @lw.iterate(N, [lw.Register[M](0.0)])
    def total(acc):
        x = lw.read(a)
        return acc + lw.sum(
            lw.select(lw.shortcut(allowed > 0), lw.exp2(x * 1.442695), lw.exp(x)), N
        )

    lw.write(total, out)


# Steps before and after the stretch share the copy that reads the mask. Those within need none.
# CHECK-LABEL: kernel stretch
# CHECK: loop(0, 2,
# CHECK: loop(
# CHECK: read(mask,
# CHECK: loop(
# CHECK-NOT: read(mask,
@after("split_loops", lw.WorkgroupConstraint(M, 16), lw.TilingConstraint(N, 8))
def stretch(a: lw.Memory[M, N], mask: lw.Memory[N], out: lw.Memory[M], first: int):
    @lw.iterate(N, [lw.Register[M](0.0)])
    def total(acc):
        within = lw.self_index(N) >= first
        return acc + lw.sum(
            lw.select(lw.shortcut(within) | (lw.read(mask) > 0) | within, lw.read(a), 0), N
        )

    lw.write(total, out)


# The edge's mask only joins a conversion, so one copy takes every step.
# CHECK-LABEL: kernel converted
# CHECK: loop(
# CHECK: select(
# CHECK-NOT: loop(
# CHECK: write(
@after("split_loops", lw.WorkgroupConstraint(M, 16), lw.TilingConstraint(K, 16))
def converted(a: lw.Memory[M, K, lw.bf16], b: lw.Memory[N, D], out: lw.Memory[M, D]):
    @lw.iterate(K, [lw.Register[M, D](0.0)])
    def total(acc):
        return lw.mma(lw.read(a), lw.cast(lw.read(b, {N: lw.self_index(K)}), lw.bf16), acc)

    lw.write(total, out)
