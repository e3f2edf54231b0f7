# RUN: %python %s | filecheck %s

from printing import after

import lorawave as lw

M, N, R = lw.symbols("M N R")


# CHECK-LABEL: kernel toeplitz
# CHECK: [[SUMS:%[0-9]+]]: f32[M-N] = diagonal_sums({{.*}}, M, N, M-N)
# CHECK: atomic_add(table, [{{.*}}], [[SUMS]], True)
@after("sum_diagonals", lw.WorkgroupConstraint(M, 16), lw.WorkgroupConstraint(N, 8))
def toeplitz(a: lw.Memory[M, N], table: lw.Memory[R]):
    distance = lw.self_index(M) - lw.self_index(N)
    lw.atomic_add(lw.read(a), table, {R: lw.clamp(distance, 0, R - 1)})


# CHECK-LABEL: kernel hankel
# CHECK-NOT: diagonal_sums
# CHECK: atomic_add(table,
@after("sum_diagonals", lw.WorkgroupConstraint(M, 16), lw.WorkgroupConstraint(N, 8))
def hankel(a: lw.Memory[M, N], table: lw.Memory[R]):
    lw.atomic_add(lw.read(a), table, {R: lw.self_index(M) + lw.self_index(N)})
