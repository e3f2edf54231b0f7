# RUN: %python %s | filecheck %s
"""The NKI back end's source. tests/test_nki.py checks the numbers."""

import math

import torch

import lorawave as lw

M, N, K, R, D = lw.symbols("M N K R D")
ROWS = [lw.WorkgroupConstraint(M), lw.TilingConstraint(N)]


def show(kernel, *shapes, dtypes=(), numbers=()):
    dtypes = dtypes or [lw.f32] * len(shapes)
    example = [torch.empty(s, dtype=dtype, device="meta") for s, dtype in zip(shapes, dtypes)]
    source = lw.compile(kernel, *example, *numbers, target="trn2").stages["nki"]
    print(f"== {kernel.__name__}", *source.split("\n\n\n")[:2], "== end", sep="\n")


@lw.kernel([lw.WorkgroupConstraint(M), lw.WorkgroupConstraint(N), lw.TilingConstraint(K)])
def gemm(a: lw.Memory[K, M], b: lw.Memory[K, N], c: lw.Memory[M, N], alpha: float):
    @lw.iterate(K, init_args=[lw.Register[M, N, lw.f32](0.0)])
    def total(acc):
        return lw.mma(lw.read(a), lw.read(b), acc)

    scaled = total * alpha
    lw.write(scaled, c)


# Operands that have K first need no transpose. The sum stays in PSUM, and b stays in SBUF.
# CHECK-LABEL: == gemm
# CHECK: import nki.isa as nisa
# CHECK: @nki.jit
# CHECK-NEXT: def gemm(a, b, c, alpha):
# CHECK: a: bfloat16 [K, M]
# CHECK: alpha: a Python float
# CHECK: N by 1024. Loops: K by 128.
# CHECK: K, M = a.shape
# CHECK: c = new_output(c, keep_values=False)
# CHECK: for n_step in range(
# CHECK: b_cache = {}
# CHECK-NEXT: for m_step in range(
# CHECK: acc_psum = nl.ndarray((128, 1024), dtype=nl.float32, buffer=nl.psum)
# CHECK-NEXT: for k_step in range(k_last):
# CHECK-NOT: transpose
# CHECK: if k_step not in b_cache:
# CHECK-NOT: transpose
# CHECK: nisa.nc_matmul(
# CHECK-NEXT: dst=acc_psum[:, nl.ds(512 * n_block, 512)],
# CHECK-NEXT: stationary=a_tile,
# CHECK-NEXT: moving=b_tile[:, nl.ds(512 * n_block, 512)],
# CHECK-NEXT: accumulate=k_step > 0,
# CHECK: scaled = nl.ndarray((128, 1024), dtype=nl.bfloat16, buffer=nl.sbuf)
# CHECK-NEXT: nisa.tensor_scalar(dst=scaled, data=acc, op0=nl.multiply, operand0=alpha)
# CHECK: store(dst=c, src=scaled, index=(m_range, n_range), dims=(0, 1))
# CHECK-NEXT: return c
show(gemm, *[(1024, 1024)] * 3, dtypes=[lw.bf16] * 3, numbers=[2.0])


@lw.kernel(ROWS)
def causal(x: lw.Memory[M, N], table: lw.Memory[R], out: lw.Memory[M]):
    distance = lw.self_index(M) - lw.self_index(N)

    @lw.iterate(N, init_args=[lw.Register[M](-math.inf)], where=distance >= 0)
    def largest(top):
        bias = lw.read(table, {R: distance})
        return lw.maximum(top, lw.max(lw.select(distance >= 0, lw.read(x) + bias, -math.inf), N))

    lw.write(largest, out)


# Hidden tiles are skipped, the mask is no tile, and the table is read once for each diagonal.
# CHECK-LABEL: == causal
# CHECK: n_last = min(
# CHECK: for n_step in range(n_last):
# CHECK: table_tile = nl.ndarray((128, 256)
# CHECK: dst=table_tile[:1]
# CHECK: nisa.iota(dst=ints, pattern={{\[\[}}-1, 128]], offset=127, channel_multiplier=1)
# CHECK: nisa.nc_n_gather(dst=bias, data=table_tile, indices=ints.view(nl.uint32))
# CHECK: keep_where(
# CHECK: nisa.tensor_reduce({{.*}}op=nl.maximum
show(causal, (9, 9), (9,), (9,))


@lw.kernel(ROWS)
def diagonals(x: lw.Memory[M, N], sums: lw.Memory[R]):
    @lw.iterate(N)
    def _():
        lw.atomic_add(lw.read(x), sums, {R: lw.self_index(M) - lw.self_index(N)})


# Each row is shifted, the partitions are summed, and one row is added to memory.
# CHECK-LABEL: == diagonals
# CHECK: sums = new_output(sums, keep_values=True)
# CHECK: nisa.nc_n_gather(
# CHECK: nisa.tensor_partition_reduce(
# CHECK: load(dst=sums_tile
# CHECK: store(dst=sums
show(diagonals, (9, 9), (9,))


@lw.kernel([lw.WorkgroupConstraint(M)])
def embed(table: lw.Memory[R, D], ids: lw.Memory[M], out: lw.Memory[M, D]):
    lw.write(lw.read(table, {R: lw.read(ids)}), out)


# An index from memory is an indirect DMA of whole rows. An i64 is two words.
# CHECK-LABEL: == embed
# CHECK: ids: int32 [M, i64 word=2]
# CHECK: index=(m_range, 0)
# CHECK: index=(m_range, 1)
# CHECK: gather(dst=table_tile[:, :64], src=table, rows=
show(embed, (9, 64), (9,), (9, 64), dtypes=[lw.f32, lw.i64, lw.f32])
