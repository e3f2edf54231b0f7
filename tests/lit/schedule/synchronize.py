# RUN: %python %s | filecheck %s
"""Where threads wait for slots, for products and for each other."""

from printing import scheduled

import lorawave as lw
from lorawave import Memory, Register, bf16

M, N, K, D = lw.symbols("M N K D")
ROWS, OVER_K = lw.WorkgroupConstraint(M, 128), lw.TilingConstraint(K, 64)
Left, Right, Out = Memory[M, K, bf16], Memory[D, K, bf16], Memory[M, D]


# A slot is acquired for its first reader, and released once its last one has finished.
# CHECK-LABEL: kernel slots
# CHECK: [[A:%[0-9]+]]: bf16[K, M] = read(a,
# CHECK: [[B:%[0-9]+]]: bf16[D, K] = read(b,
# CHECK: [[C:%[0-9]+]]: bf16[D, K] = read(c,
# CHECK-NEXT: [[FIRST:%[0-9]+]]: f32[D, M] = mma(
# CHECK-NEXT: acquire([[A]])
# CHECK-NEXT: acquire([[B]])
# CHECK-NEXT: ping_pong_wait()
# CHECK-NEXT: issue([[FIRST]])
# CHECK-NEXT: [[SECOND:%[0-9]+]]: f32[D, M] = mma(
# CHECK-NEXT: acquire([[C]])
# CHECK-NEXT: issue([[SECOND]])
# CHECK-NEXT: ping_pong_arrive()
# CHECK-NEXT: wait({{.}}[[FIRST]]], 1)
# CHECK-NEXT: release([[B]])
# CHECK-NEXT: wait({{.}}[[SECOND]]], 0)
# CHECK-NEXT: release([[A]])
# CHECK-NEXT: release([[C]])
# CHECK-NEXT: yield
@scheduled("sm_90a", ROWS, OVER_K, lw.HardwareConstraint(stages=2))
def slots(a: Left, b: Right, c: Right, out: Out):
    @lw.iterate(K, [Register[M, D](0.0)] * 2)
    def totals(first, second):
        rows = lw.read(a)
        return lw.mma(rows, lw.read(b), first), lw.mma(rows, lw.read(c), second)

    lw.write(totals[0] - totals[1], out)


# With four stages, a product that the next step only adds to runs on into that step.
# CHECK-LABEL: kernel runs_on
# CHECK: [[A:%[0-9]+]]: bf16[K, M] = read(a,
# CHECK: [[B:%[0-9]+]]: bf16[D, K] = read(b,
# CHECK: issue([[SUM:%[0-9]+]])
# CHECK-NEXT: wait_behind({{.}}[[SUM]]], {{.}}[[A]], [[B]]])
# CHECK-NEXT: yield
@scheduled("sm_90a", ROWS, OVER_K)
def runs_on(a: Left, b: Right, out: Out):
    @lw.iterate(K, [Register[M, D](0.0)])
    def total(acc):
        return lw.mma(lw.read(a), lw.read(b), acc)

    lw.write(total, out)


# Not if the next step does anything else with it.
# CHECK-LABEL: kernel rescaled
# CHECK: issue([[SUM:%[0-9]+]])
# CHECK-NEXT: wait({{.}}[[SUM]]], 0)
@scheduled("sm_90a", ROWS, OVER_K)
def rescaled(a: Left, b: Right, out: Out):
    @lw.iterate(K, [Register[M, D](0.0)])
    def total(acc):
        return lw.mma(lw.read(a), lw.read(b), -acc)

    lw.write(total, out)


# A slot that a loop reads is held around it, since the loop may take no step.
# CHECK-LABEL: kernel held
# CHECK: [[B:%[0-9]+]]: bf16[D, N] = read(b,
# CHECK: acquire([[B]])
# CHECK-NEXT: loop(
# CHECK-NOT: release([[B]])
# CHECK: yield
# CHECK-NEXT: release([[B]])
@scheduled("sm_90a", lw.TilingConstraint(M, 128), lw.WorkgroupConstraint(N, 32))
def held(a: Memory[M, D, bf16], b: Memory[N, D, bf16], out: Memory[M, N]):
    @lw.iterate(M)
    def _():
        lw.write(lw.mma(lw.read(a), lw.read(b), Register[M, N](0.0)), out)


# An operand that threads compute goes through a buffer. Barriers part its store from the last
# step's reads and from this step's. No product is in flight at one, and the tensor cores are free.
# CHECK-LABEL: kernel buffered
# CHECK: loop(
# CHECK: alloc_shared([[B:%[0-9]+]],
# CHECK-NEXT: barrier()
# CHECK-NEXT: store_shared([[B]],
# CHECK: ping_pong_wait()
# CHECK-NEXT: issue([[FIRST:%[0-9]+]])
# CHECK: fence()
# CHECK-NEXT: ping_pong_arrive()
# CHECK-NEXT: wait({{.}}[[FIRST]]], 0)
# CHECK: barrier()
# CHECK-NEXT: issue(
@scheduled("sm_90a", ROWS, OVER_K)
def buffered(a: Left, b: Right, c: Right, out: Out):
    @lw.iterate(K, [Register[M, D](0.0)] * 2)
    def totals(first, second):
        rows, squares = lw.read(a), lw.cast(lw.read(c) * 2, bf16)
        return lw.mma(rows, lw.read(b), first), lw.mma(rows, squares, second)

    lw.write(totals[0] - totals[1], out)


# Work on a product that another sums across the warp groups passes through a slot instead.
# CHECK-LABEL: kernel exchanged
# CHECK: loop(
# CHECK-NOT: barrier()
# CHECK: exchange([[TILE:%[0-9]+]],
# CHECK-NOT: barrier()
# CHECK: acquire([[TILE]])
# CHECK-NEXT: issue([[SUM:%[0-9]+]])
# CHECK-NEXT: wait({{.*}}[[SUM]]], 0)
# CHECK-NEXT: release([[TILE]])
# CHECK-NEXT: neg([[SUM]])
@scheduled("sm_90a", ROWS, lw.TilingConstraint(N, 128))
def exchanged(a: Memory[M, D, bf16], b: Memory[N, D, bf16], out: Memory[N, D]):
    rows = lw.read(a)

    @lw.iterate(N)
    def _():
        tile = lw.cast(lw.mma(rows, lw.read(b), Register[M, N](0.0)), bf16)
        lw.atomic_add(-lw.mma(tile, rows, Register[N, D](0.0)), out)


# If that one is only stored, it takes the last step's operand, and a later product hides the store.
# CHECK-LABEL: kernel handed
# CHECK: hand_over(
# CHECK: loop(
# CHECK: [[LAST:%[0-9]+]]: bf16[M, N] = take_over(
# CHECK-NEXT: pin({{.}}[[TILE:%[0-9]+]]])
# CHECK-NEXT: [[SUM:%[0-9]+]]: f32[D, N] = mma([[LAST]],
# CHECK-NEXT: acquire([[LAST]])
# CHECK: hand_over([[TILE]],
# CHECK: wait({{.}}[[SUM]]], 1)
# CHECK-NEXT: release([[LAST]])
# CHECK-NEXT: atomic_add(out,
# CHECK-NOT: barrier()
# CHECK: take_over(
# CHECK: atomic_add(out,
@scheduled("sm_90a", ROWS, lw.TilingConstraint(N, 128))
def handed(a: Memory[M, D, bf16], b: Memory[N, D, bf16], out: Memory[N, D], own: Out):
    rows = lw.read(a)

    @lw.iterate(N, [Register[M, D](0.0)])
    def total(acc):
        tile = lw.cast(lw.mma(rows, columns := lw.read(b), Register[M, N](0.0)), bf16)
        lw.atomic_add(lw.mma(tile, rows, Register[N, D](0.0)), out)
        return lw.mma(tile, columns, acc)

    lw.write(total, own)


# A reduction across waves meets in shared memory. A store waits for the reads of its memory.
# CHECK-LABEL: kernel in_place
# CHECK: [[SUM:%[0-9]+]]: f32 = reduce(
# CHECK: store_shared([[SUM]],
# CHECK-NEXT: barrier()
# CHECK-NEXT: load_shared([[SUM]],
# CHECK: read(x,
# CHECK: barrier()
# CHECK-NEXT: write(x,
@scheduled("sm_80")
def in_place(a: Memory[M, D], x: Memory[M, D]):
    total = lw.sum(lw.sum(lw.read(a), D), M)
    lw.write(lw.read(x, {M: M - 1 - lw.self_index(M)}) + total, x)


# An operand that is also stored is computed once, and its logistic function needs no division.
# CHECK-LABEL: kernel stored_operand
# CHECK: load_shared(
# CHECK-NOT: {{load_shared|div}}(
# CHECK: reciprocal(
# CHECK-NOT: load_shared(
# CHECK: write(kept,
@scheduled("sm_90a", lw.WorkgroupConstraint(M, 64), lw.TilingConstraint(N, 64))
def stored_operand(
    x: Memory[M, N, bf16], y: Memory[N, D, bf16], kept: Memory[M, N, bf16], out: Memory[M, D]
):
    @lw.iterate(N, [Register[M, D](0.0)])
    def total(acc):
        wide = lw.cast(lw.read(x), lw.f32)
        tile = lw.cast(lw.roundeven(3 / 4 + 1 / (1 + lw.exp(64 * wide))), bf16)
        lw.write(tile, kept)
        return lw.mma(tile, lw.read(y), acc)

    lw.write(total, out)
