# RUN: %python %s | filecheck %s
"""The NKI back end's source. tests/codegen/test_nki.py checks the numbers."""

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


# Operands that have K first need no transpose. The device loops, and b stays in SBUF.
# CHECK-LABEL: == gemm
# CHECK: import nki.isa as nisa
# CHECK: @nki.jit
# CHECK-NEXT: def gemm(a, b, c, alpha):
# CHECK: a: bfloat16 [K, M]
# CHECK: alpha: a Python float
# CHECK: N by 1024. Loops: K by 512.
# CHECK: K, M = a.shape
# CHECK: divide_among_cores(
# CHECK: c = new_output(c, "output0", keep_values=False)
# CHECK: def _(n_turn):
# CHECK: b_cache = Cache(
# CHECK: def _(m_turn):
# CHECK: acc = nl.ndarray((128, 1024), dtype=nl.float32, buffer=nl.sbuf)
# CHECK: @loop(0, (K + 511) // 512 if K > 0 else 0)
# CHECK-NEXT: def _(k_step):
# CHECK-NOT: transpose
# CHECK: (b_tile,) = b_cache.fetch((k_step,), read_b)
# CHECK-NOT: transpose
# CHECK: nisa.nc_matmul(
# CHECK-NEXT: dst=psum,
# CHECK-NEXT: stationary=a_tile[:, k_block, :],
# CHECK-NEXT: moving=b_tile[:, k_block, nl.ds(512 * n_block, 512)],
# CHECK-NEXT: accumulate=k_block > 0,
# CHECK: nisa.tensor_tensor(
# CHECK-NEXT: dst=acc[:, nl.ds(512 * n_block, 512)],
# CHECK: scaled = nl.ndarray((128, 1024), dtype=nl.bfloat16, buffer=nl.sbuf)
# CHECK-NEXT: nisa.tensor_scalar(dst=scaled, data=acc, op0=nl.multiply, operand0=alpha)
# CHECK: store(
# CHECK: index=(m_range, n_range),
# CHECK: return c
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
# CHECK: n_last =
# CHECK: @loop(0, n_last)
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


# Each row is shifted, the partitions are summed, and one row is added to the core's own sum.
# CHECK-LABEL: == diagonals
# CHECK: sums_result = new_output(sums, "output0", keep_values=True)
# CHECK: sums_second = second_sum(
# CHECK: nisa.nc_n_gather(
# CHECK: nisa.tensor_partition_reduce(
# CHECK: dst=sums_tile
# CHECK: dst=sums,
# CHECK: join_sums(sums_result, sums_second)
show(diagonals, (9, 9), (9,))


@lw.kernel([lw.WorkgroupConstraint(M)])
def embed(table: lw.Memory[R, D], ids: lw.Memory[M], out: lw.Memory[M, D]):
    lw.write(lw.read(table, {R: lw.read(ids)}), out)


# An index from memory is an indirect DMA of whole rows. An i64 is two words.
# CHECK-LABEL: == embed
# CHECK: ids: int32 [M, i64 word=2]
# CHECK: index=(m_range, 0)
# CHECK: index=(m_range, 1)
# CHECK: load(dst=table_tile[:, :], src=table, index=(0, range(64)), dims=(None, 1), rows=
show(embed, (9, 64), (9,), (9, 64), dtypes=[lw.f32, lw.i64, lw.f32])
