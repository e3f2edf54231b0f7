# RUN: %python %s | filecheck %s

from printing import after

import lorawave as lw

K, M = lw.symbols("K M")


# CHECK-LABEL: kernel invariant
# CHECK: read(a,
# CHECK-NEXT: abs(
# CHECK: loop(
# CHECK: read(b,
@after("hoist", lw.WorkgroupConstraint(M, 16), lw.TilingConstraint(K, 16))
def invariant(a: lw.Memory[M], b: lw.Memory[K], out: lw.Memory[M, K]):
    @lw.iterate(K)
    def _():
        lw.write(abs(lw.read(a)) + lw.read(b), out)


# CHECK-LABEL: kernel written
# CHECK-NOT: read(out,
# CHECK: loop(
# CHECK: read(out,
@after("hoist", lw.WorkgroupConstraint(M, 16), lw.TilingConstraint(K, 16))
def written(b: lw.Memory[K], out: lw.Memory[M]):
    @lw.iterate(K)
    def _():
        lw.write(lw.read(out) + lw.sum(lw.read(b)), out)
