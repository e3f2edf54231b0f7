# RUN: %python %s | filecheck %s

from printing import after

import lorawave as lw

M, R = lw.symbols("M R")


# CHECK-LABEL: kernel fits
# CHECK-NOT: i64[M]
# CHECK: i32[M] = sub(
# CHECK-NOT: i64[M]
@after("narrow_indices", lw.WorkgroupConstraint(M, 16))
def fits(a: lw.Memory[R], out: lw.Memory[M], shift: int):
    lw.write(lw.read(a, {R: lw.self_index(M) - shift}), out)


# CHECK-LABEL: kernel may_not_fit
# CHECK: i64[M] = mul(
@after("narrow_indices", lw.WorkgroupConstraint(M, 16))
def may_not_fit(a: lw.Memory[R], out: lw.Memory[M], step: int):
    lw.write(lw.read(a, {R: lw.self_index(M) * step}), out)
