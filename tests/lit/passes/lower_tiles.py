# RUN: %python %s | filecheck %s

from printing import after

import lorawave as lw

B, K, M = lw.symbols("B K M")


# CHECK-LABEL: kernel positions
# CHECK-NOT: self_index
# CHECK: [[GROUP:%[0-9]+]]: i64 = workgroup(M)
# CHECK-NEXT: mul([[GROUP]], 8)
# CHECK: loop({{.*}}) with ([[STEP:%[0-9]+]]: i64):
# CHECK: iota(K, i64)
# CHECK-NEXT: mul([[STEP]], 32)
@after("lower_tiles", lw.WorkgroupConstraint(M, 8), lw.TilingConstraint(K, 32))
def positions(a: lw.Memory[M, K], out: lw.Memory[M, K]):
    rows = lw.self_index(M)

    @lw.iterate(K)
    def _():
        lw.write(lw.read(a) + rows, out)


# CHECK-LABEL: kernel tiles_of_one_vanish
# CHECK: f32[M] = read(a,
@after("lower_tiles", lw.WorkgroupConstraint(M, 8), lw.WorkgroupConstraint(B, 1))
def tiles_of_one_vanish(a: lw.Memory[B, M], out: lw.Memory[M, B]):
    lw.write(lw.read(a), out)


# CHECK-LABEL: kernel conditional
# CHECK: [[STEPS:%[0-9]+]]: i64 = cast(
# CHECK-NEXT: loop(0, [[STEPS]], [])
# CHECK: write(out,
@after("lower_tiles", lw.WorkgroupConstraint(M, 8))
def conditional(out: lw.Memory[M], n: int):
    @lw.conditional(n > 2)
    def _():
        lw.write(1.0, out)
