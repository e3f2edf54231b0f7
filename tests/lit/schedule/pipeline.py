# RUN: %python %s | filecheck %s
"""Which work the pipeliner moves to another step, and how it orders a step."""

from printing import scheduled

import lorawave as lw
from lorawave import Memory, Register, bf16

M, N, K, D = lw.symbols("M N K D")
ROWS, OVER_N, OVER_K = (
    lw.WorkgroupConstraint(M, 128),
    lw.TilingConstraint(N, 64),
    lw.TilingConstraint(K, 64),
)
Rows, Columns, Out = Memory[M, D, bf16], Memory[N, D, bf16], Memory[M, D]


def scores(x, y):
    return lw.mma(x, y, Register[M, N](0.0))


def weights(s):
    return lw.cast(lw.clamp(s, -2, 2), bf16)


# A product that waits for another, and only accumulates, joins the next step's cluster. What needs
# its result follows the work that hides it, and what overwrites its operand comes last.
# CHECK-LABEL: kernel behind
# CHECK-NOT: f32[D, M] = mma(
# CHECK: ping_pong_wait()
# CHECK-NEXT: issue([[S:%[0-9]+]])
# CHECK: [[O:%[0-9]+]]: f32[D, M] = mma(
# CHECK: issue([[O]])
# CHECK-NEXT: ping_pong_arrive()
# CHECK-NEXT: wait({{.}}[[S]]], 1)
# CHECK: minimum(
# CHECK: wait({{.}}[[O]]], 0)
# CHECK: neg([[O]])
# CHECK-NEXT: bf16[M, N] = cast(
@scheduled("sm_90a", ROWS, OVER_N)
def behind(x: Rows, y: Columns, z: Columns, out: Out):
    @lw.iterate(N, [Register[M, D](0.0)])
    def total(acc):
        before = -acc
        return lw.mma(weights(scores(lw.read(x), lw.read(y))), lw.read(z), before)

    lw.write(total, out)


# So do several that share their operand.
# CHECK-LABEL: kernel two_behind
# CHECK: ping_pong_wait()
# CHECK-COUNT-3: issue(
# CHECK-NEXT: ping_pong_arrive()
# CHECK-NEXT: wait({{.*}}, 2)
@scheduled("sm_90a", ROWS, OVER_N)
def two_behind(x: Rows, y: Columns, z: Columns, w: Columns, out: Out):
    @lw.iterate(N, [Register[M, D](0.0)] * 2)
    def totals(first, second):
        p = weights(scores(lw.read(x), lw.read(y)))
        return lw.mma(p, lw.read(z), first), lw.mma(p, lw.read(w), second)

    lw.write(totals[0] - totals[1], out)


# A product stays in its step if the next step's first one needs it,
# CHECK-LABEL: kernel recurrence
# CHECK-NOT: ping_pong
@scheduled("sm_90a", ROWS, OVER_N)
def recurrence(y: Columns, z: Columns, out: Out):
    @lw.iterate(N, [Register[M, D](1.0)])
    def total(acc):
        return lw.mma(weights(scores(weights(acc), lw.read(y))), lw.read(z), acc)

    lw.write(total, out)


# or if it shares a slot with that one. The independent products still start together.
# CHECK-LABEL: kernel shared_slot
# CHECK: ping_pong_wait()
# CHECK-COUNT-2: issue(
# CHECK-NEXT: ping_pong_arrive()
# CHECK-NEXT: wait({{.*}}, 1)
# CHECK: minimum(
# CHECK: wait({{.*}}, 0)
# CHECK: issue(
@scheduled("sm_90a", ROWS, OVER_N)
def shared_slot(x: Rows, y: Columns, z: Columns, out: Out):
    @lw.iterate(N, [Register[M, D](0.0)])
    def total(acc):
        rows, columns = lw.read(x), lw.read(y)
        gate = lw.clamp(scores(rows, columns), 0, 1)
        return lw.mma(weights(gate * scores(rows, lw.read(z))), columns, acc)

    lw.write(total, out)


# A light step reads its rows a step ahead, and its lanes share them without a barrier.
# CHECK-LABEL: kernel rows_ahead
# CHECK: read(shifts,
# CHECK: loop(
# CHECK-NOT: barrier(
# CHECK: [[NEXT:%[0-9]+]]: f32[N] = read(shifts,
# CHECK-NOT: barrier(
# CHECK: yield {{.*}}[[NEXT]]]
@scheduled("sm_90a", ROWS, OVER_N)
def rows_ahead(x: Rows, y: Columns, shifts: Memory[N], out: Out):
    @lw.iterate(N, [Register[M, D](0.0)])
    def total(acc):
        columns = lw.read(y)
        return lw.mma(weights(scores(lw.read(x), columns) - lw.read(shifts)), columns, acc)

    lw.write(total, out)


def product(a: Memory[M, K, bf16], b: Memory[D, K, bf16], out: Out):
    total = lw.iterate(K, [Register[M, D](0.0)])(lambda acc: lw.mma(lw.read(a), lw.read(b), acc))
    lw.write(total, out)


# Without TMA, operands are read a step ahead: by `cp.async`,
# CHECK-LABEL: kernel product
# CHECK-COUNT-2: copy_async(
# CHECK-NEXT: loop({{.*}} [[A:%[0-9]+]]: bf16[K, M], [[B:%[0-9]+]]: bf16[D, K]):
# CHECK-NEXT: wait_copies(0)
# CHECK-NEXT: barrier()
# CHECK-COUNT-2: copy_async(
# CHECK-NEXT: mma([[A]], [[B]],
scheduled("sm_80", ROWS, OVER_K, lw.HardwareConstraint(stages=2))(product)

# or into registers.
# CHECK-LABEL: kernel product
# CHECK-COUNT-2: read(
# CHECK-NEXT: loop({{.*}} [[A:%[0-9]+]]: bf16[K, M], [[B:%[0-9]+]]: bf16[D, K]):
# CHECK: store_shared([[A]],
# CHECK-COUNT-2: read(
# CHECK-NEXT: barrier()
# CHECK-NEXT: mma([[A]], [[B]],
scheduled("gfx942", ROWS, OVER_K)(product)

# Products that are over long before a copy lands get more slots, and copies stay in flight.
# CHECK-LABEL: kernel product
# CHECK-COUNT-6: copy_async({{.*}}, 4, False)
# CHECK-NEXT: loop(
# CHECK-NEXT: wait_copies(4)
scheduled("sm_80", lw.WorkgroupConstraint(M, 32), lw.TilingConstraint(K, 32))(product)


# Between products that feed each other, the barrier comes where waves turn to elementwise work.
# CHECK-LABEL: kernel chained
# CHECK-COUNT-2: copy_async({{.*}}, 3, True)
# CHECK: wait_copies(1)
# CHECK-NEXT: barrier()
# CHECK-NEXT: loop(
# CHECK: mma(
# CHECK: wait_copies(0)
# CHECK-NEXT: barrier()
# CHECK-NEXT: copy_async(
# CHECK: mma(
@scheduled("sm_80", ROWS, OVER_N)
def chained(x: Rows, y: Columns, out: Out):
    rows = lw.read(x)

    @lw.iterate(N, [Register[M, D](0.0)])
    def total(acc):
        columns = lw.read(y)
        return lw.mma(weights(scores(rows, columns)), columns, acc)

    lw.write(total, out)
