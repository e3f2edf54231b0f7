# RUN: %python %s | filecheck %s

from printing import after

import lorawave as lw

D, M = lw.symbols("D M")


# CHECK-LABEL: kernel decided
# CHECK-NOT: select
# CHECK-NOT: minimum
# CHECK: write(out,
@after("simplify", lw.WorkgroupConstraint(M, 16))
def decided(a: lw.Memory[M, D], out: lw.Memory[M, D]):
    x = lw.read(a, {D: lw.minimum(lw.self_index(D), 99)})
    lw.write(lw.select(lw.self_index(M) >= 0, x, 5.0), out)


# CHECK-LABEL: kernel indices
# CHECK: shr({{.*}}, 2)
# CHECK: [[WRAPPED:%[0-9]+]]: i64[M] = and({{.*}}, 7)
# CHECK: read(a, [{{.*}}, [[WRAPPED]]!])
@after("simplify", lw.WorkgroupConstraint(M, 16))
def indices(a: lw.Memory[M, D], out: lw.Memory[M, D]):
    i = lw.self_index(M)
    lw.write(lw.read(a, {M: i // 4, D: i % 8}) + lw.read(a), out)


# CHECK-LABEL: kernel fewest_axes
# CHECK: f32[M] = exp(
@after("simplify", lw.WorkgroupConstraint(M, 16))
def fewest_axes(a: lw.Memory[M], out: lw.Memory[M, D]):
    lw.write(lw.exp(lw.broadcast(lw.read(a), D)), out)


# CHECK-LABEL: kernel inner_axes
# CHECK: f32[M] = read(scales,
# CHECK-NOT: shr(
# CHECK-NOT: select
@after("simplify", lw.WorkgroupConstraint(M, 16), lw.WorkgroupConstraint(D, 4))
def inner_axes(scales: lw.Memory[M], out: lw.Memory[M, D]):
    place = 8 * lw.self_index(M) + 2 * (lw.self_index(D) - 4 * lw.tile_index(D)) + 1
    lw.write(lw.select(place % 2 == 1, lw.read(scales, {M: place // 8}), 0), out)


# CHECK-LABEL: kernel masked_twice
# CHECK: select
# CHECK-NOT: select
@after("simplify", lw.WorkgroupConstraint(M, 16))
def masked_twice(a: lw.Memory[M], out: lw.Memory[M]):
    x = lw.read(a)
    lw.write(lw.select(x > 1, lw.select(x > 1, x, 0.0), 0.0), out)
