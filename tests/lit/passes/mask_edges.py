# RUN: %python %s | filecheck %s

from printing import after

import lorawave as lw

D, M, N = lw.symbols("D M N")


# CHECK-LABEL: kernel reductions
# CHECK: [[X:%[0-9]+]]: f32[D, M] = read(a,
# CHECK-NEXT: reduce([[X]], add, [D])
# CHECK: [[MASKED:%[0-9]+]]: f32[D, M] = select({{.*}}, [[X]], -inf)
# CHECK-NEXT: reduce([[MASKED]], maximum, [D])
@after("mask_edges", lw.WorkgroupConstraint(M, 16))
def reductions(a: lw.Memory[M, D], out: lw.Memory[M]):
    x = lw.read(a)
    lw.write(lw.sum(x, D) + lw.max(x, D), out)


# Only the operand whose padding is not zero needs a mask.
# CHECK-LABEL: kernel product
# CHECK: [[A:%[0-9]+]]: f32[D, M] = read(a,
# CHECK: [[B:%[0-9]+]]: f32[D, N] = select({{.*}}, 0.0)
# CHECK-NEXT: mma([[A]], [[B]],
@after("mask_edges", lw.WorkgroupConstraint(M, 16))
def product(a: lw.Memory[M, D], b: lw.Memory[N, D], out: lw.Memory[M, N]):
    lw.write(lw.mma(lw.read(a), lw.read(b) + 1, lw.Register[M, N](0.0)), out)


# CHECK-LABEL: kernel once
# CHECK: [[GROUP:%[0-9]+]]: i64 = workgroup(N)
# CHECK-NEXT: eq([[GROUP]], 0)
# CHECK: atomic_add(out,
@after("mask_edges", lw.WorkgroupConstraint(M, 16), lw.WorkgroupConstraint(N, 16))
def once(a: lw.Memory[M, N], out: lw.Memory[M]):
    lw.atomic_add(1.0, out)


# A zero stays one beside a finite factor, but not beside log(0).
# CHECK-LABEL: kernel factors
# CHECK: [[KEPT:%[0-9]+]]: f32[D, M] = mul(
# CHECK-NEXT: reduce([[KEPT]], add, [D])
# CHECK: [[MASKED:%[0-9]+]]: f32[D, M] = select({{.*}}, 0.0)
# CHECK-NEXT: reduce([[MASKED]], add, [D])
@after("mask_edges", lw.WorkgroupConstraint(M, 16))
def factors(a: lw.Memory[M, D], b: lw.Memory[M, D], out: lw.Memory[M]):
    x, y = lw.read(a), lw.read(b)
    lw.write(lw.sum(x * lw.exp(y), D) + (lw.sum(x * lw.log(abs(y)), D) > 0), out)


# CHECK-LABEL: kernel whole_tiles
# CHECK-NOT: select
# CHECK: write(out,
@after("mask_edges", lw.WorkgroupConstraint(M, 16), lw.TilingConstraint(N, 4))
def whole_tiles(a: lw.Memory[M, N], out: lw.Memory[M]):
    group = lw.tile_index(M)
    step = lw.iterate(N, [lw.Register[M](0.0)], start=group * 4, stop=(group + 1) * 8)
    lw.write(step(lambda acc: acc + lw.sum(lw.read(a), N)), out)


# Padding has no weight beside a maximum that is never -inf. Beside any other it may be NaN.
# CHECK-LABEL: kernel weights
# CHECK: [[SAFE:%[0-9]+]]: f32[D, M] = exp(
# CHECK-NEXT: reduce([[SAFE]], add, [D])
# CHECK: [[MASKED:%[0-9]+]]: f32[D, M] = select({{.*}}, 0.0)
# CHECK-NEXT: reduce([[MASKED]], add, [D])
@after("mask_edges", lw.WorkgroupConstraint(M, 16))
def weights(a: lw.Memory[M, D], out: lw.Memory[M]):
    x = lw.read(a) + 1
    top = lw.max(x, D)
    total = lw.sum(lw.exp(x - lw.select(top == -float("inf"), 0, top)), D)
    lw.write(total + lw.sum(lw.exp(x - top), D), out)
