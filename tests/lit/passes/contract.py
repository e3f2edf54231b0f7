# RUN: %python %s | filecheck %s

from printing import after

import lorawave as lw

M = lw.symbols("M")


def multiply_add(a, out):
    lw.write(lw.read(a) * 3.0 + 1.0, out)


# CHECK-LABEL: kernel fused
# CHECK: fma({{.*}}, 3.0, 1.0)
@after("contract", lw.WorkgroupConstraint(M, 16))
def fused(a: lw.Memory[M], out: lw.Memory[M]):
    multiply_add(a, out)


# CHECK-LABEL: kernel exact
# CHECK-NOT: fma
@after("contract", lw.WorkgroupConstraint(M, 16), exact=True)
def exact(a: lw.Memory[M], out: lw.Memory[M]):
    multiply_add(a, out)


# A difference keeps the product's own rounding, so that a row's top score gives exactly 0.
# CHECK-LABEL: kernel difference
# CHECK-NOT: fma
@after("contract", lw.WorkgroupConstraint(M, 16))
def difference(a: lw.Memory[M], top: lw.Memory[M], out: lw.Memory[M]):
    lw.write(lw.read(a) * 3.0 - lw.read(top), out)
