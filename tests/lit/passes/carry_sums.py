# RUN: %python %s | filecheck %s

from printing import after

import lorawave as lw

M, N, R = lw.symbols("M N R")
DIVISION = lw.WorkgroupConstraint(M, 8), lw.TilingConstraint(N, 4)


# CHECK-LABEL: kernel far_end
# CHECK: [[LOOP:%[0-9]+]] = loop({{.*}}) with ({{.*}}: f32[M]):
# CHECK: f32[M] = reduce({{.*}}, add, [N])
# CHECK-NOT: atomic_add
# CHECK: result([[LOOP]], 0)
# CHECK: [[SUM:%[0-9]+]]: f32 = reduce({{.*}}, add, [M])
# CHECK: atomic_add(table, [{{.*}}], [[SUM]], True)
@after("carry_sums", *DIVISION)
def far_end(a: lw.Memory[M, N], table: lw.Memory[R]):
    @lw.iterate(N)
    def _():
        distance = lw.self_index(M) - lw.self_index(N)
        lw.atomic_add(lw.read(a), table, {R: lw.clamp(distance, 0, 2)})


# CHECK-LABEL: kernel moving
# CHECK: loop(
# CHECK-NOT: yield
# CHECK: atomic_add(table,
@after("carry_sums", *DIVISION)
def moving(a: lw.Memory[M, N], table: lw.Memory[R]):
    @lw.iterate(N)
    def _():
        lw.atomic_add(lw.read(a), table, {R: lw.tile_index(N)})
