# RUN: %python %s | filecheck %s

from printing import after

import lorawave as lw

D, M, R = lw.symbols("D M R")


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


# A softmax's scale moves out of the maximum and into the exponent. R has no padding to mask.
# CHECK-LABEL: kernel softmax
# CHECK: [[S:%[0-9]+]]: f32[M, R] = mma(
# CHECK: [[EXPONENT:%[0-9]+]]: f32[M, R] = fma([[S]],
# CHECK-NEXT: exp2([[EXPONENT]])
@after("contract", lw.WorkgroupConstraint(M, 16))
def softmax(q: lw.Memory[M, D, lw.bf16], k: lw.Memory[R, D, lw.bf16], out: lw.Memory[M, R]):
    score = lw.mma(lw.read(q), lw.read(k), lw.Register[M, R](0.0)) * 0.125
    lw.write(lw.exp(score - lw.max(score, R)), out)
