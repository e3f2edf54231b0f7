# RUN: %python %s | filecheck %s

from printing import after

import lorawave as lw

M, N = lw.symbols("M N")


# The loop ends at the last tile that the workgroup's last row can see.
# CHECK-LABEL: kernel causal
# CHECK: [[ORIGIN:%[0-9]+]]: i64 = mul({{.*}}, 16)
# CHECK: [[LAST_ROW:%[0-9]+]]: i64 = add(15, [[ORIGIN]])
# CHECK-NEXT: floordiv([[LAST_ROW]], 8)
# CHECK: loop(0,
@after("skip_tiles", lw.WorkgroupConstraint(M, 16), lw.TilingConstraint(N, 8))
def causal(a: lw.Memory[M, N], out: lw.Memory[M]):
    visible = lw.self_index(M) >= lw.self_index(N)

    @lw.iterate(N, where=visible)
    def _():
        lw.atomic_add(lw.select(visible, lw.read(a), 0.0), out)


# CHECK-LABEL: kernel window
# CHECK: loop(%{{[0-9]+}}, %{{[0-9]+}}, [])
@after("skip_tiles", lw.WorkgroupConstraint(M, 16), lw.TilingConstraint(N, 8))
def window(a: lw.Memory[M, N], out: lw.Memory[M], radius: int):
    visible = abs(lw.self_index(M) - lw.self_index(N)) <= radius

    @lw.iterate(N, where=visible)
    def _():
        lw.atomic_add(lw.select(visible, lw.read(a), 0.0), out)
