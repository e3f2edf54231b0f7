"""The language's meaning, against torch: memory, reductions, products, loops and tiling."""

import math

import pytest
import torch
from tensors import assert_equal, poisoned, whole

import lorawave as lw
from lorawave import Memory, Register, TilingConstraint, WorkgroupConstraint

B, D, E, F, K, M, N, R, BLOCK = lw.symbols("B D E F K M N R BLOCK")
GRID = [WorkgroupConstraint(M), WorkgroupConstraint(N)]
ROWS = [WorkgroupConstraint(M), TilingConstraint(N)]
FLOATS = (lw.f32, lw.f16, lw.bf16)


# Memory


@lw.kernel(GRID)
def transpose(a: Memory[M, N], out: Memory[N, M]):
    lw.write(lw.read(a), out)


@pytest.mark.parametrize("dtype", [lw.f32, lw.bf16, lw.u8, lw.i64, lw.i1], ids=str)
def test_transpose_at_every_size(place, dtype):
    others = [(0, 5), (5, 0), (1, 1), (3, 257), (144, 80)] if dtype == lw.bf16 else []
    for m, n in [(131, 67), *others]:
        a, out = whole((m, n), dtype, place, 100), poisoned((n, m), dtype, place)
        transpose(a, out)
        assert_equal(out, a.T)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.T[:37, :40],
        lambda x: x[1:75:2, 3:123:3],
        lambda x: x[8:45, 1:41],
        lambda x: x[8:45, 8:48],
        lambda x: x[:1, :40].expand(37, 40),
    ],
    ids=["transposed", "stepped", "unaligned", "aligned", "broadcast"],
)
def test_views_are_read_and_written_in_place(place, view):
    a, frame = view(whole((128, 128), lw.f16, place, 100)), poisoned((128, 128), lw.f16, place)
    target = view if a.stride(0) else lambda x: x[:37, :40]
    expected = frame.clone()
    target(expected).copy_(a)
    transpose(a, target(frame).T)
    assert_equal(frame, expected)


def test_values_broadcast_by_name(place):
    @lw.kernel([WorkgroupConstraint(B, 3), WorkgroupConstraint(M)])
    def scale(
        a: Memory[B, M, D],
        rows: Memory[M, B],
        shift: Memory[D],
        one: Memory[()],
        out: Memory[D, B, M],
    ):
        lw.write(lw.read(a) * lw.read(rows) + lw.read(shift) - lw.read(one), out)

    a, rows, shift, one = (whole(s, lw.f32, place) for s in ((4, 21, 6), (21, 4), (6,), ()))
    out = poisoned((6, 4, 21), lw.f32, place)
    scale(a, rows, shift, one, out)
    assert_equal(out, (a * rows.T[..., None] + shift - one).permute(2, 0, 1))


def gathered(source, index):
    inside = (index >= 0) & (index < len(source))
    padded = torch.cat([source, source.new_zeros(1)])
    return padded[torch.where(inside, index, len(source))]


def test_mapped_reads_give_zero_out_of_range(place):
    @lw.kernel(GRID)
    def gather(source: Memory[R], ids: Memory[M, N], out: Memory[F, M, N], shift: int):
        i, j = lw.self_index(M), lw.self_index(N)
        indices = [
            lw.read(ids),
            i - j + shift,
            lw.clamp(j - i, 0, R - 1),
            (i - 9) // 4,
            (j - 50) % R,
            -1,
        ]
        for row, index in enumerate(indices):
            lw.write(lw.broadcast(lw.read(source, {R: index}), M, N), out, {F: row})

    i, j = torch.meshgrid(torch.arange(150), torch.arange(141), indexing="ij")
    ids = torch.randint(-30, 60, i.shape)
    ids[0, :4] = torch.tensor([2**32, 2**32 + 1, -(2**32), 2**62])
    for size in (23, 1, 0):
        source, out = torch.randn(size), poisoned((6, *i.shape), lw.f32, place)
        gather(source.to(place.device), ids.to(place.device), out, 5)
        indices = [
            ids,
            i - j + 5,
            (j - i).clamp(0, size - 1),
            (i - 9) // 4,
            (j - 50) % max(size, 1),
            i * 0 - 1,
        ]
        assert_equal(list(out), [gathered(source, index) for index in indices])


def test_mapped_writes_drop_what_is_out_of_range(place):
    @lw.kernel([WorkgroupConstraint(M)])
    def scatter(a: Memory[M, D], ids: Memory[M], rows: Memory[R, D], flat: Memory[E]):
        lw.write(lw.read(a), rows, {R: lw.read(ids)})
        lw.write(lw.read(a), flat, {E: lw.self_index(M) * D + lw.self_index(D) - 2})

    a, ids = whole((70, 5), lw.f32, place, 100), (torch.randperm(70) - 10).to(place.device)
    rows, flat = poisoned((70, 5), lw.f32, place), poisoned(400, lw.f32, place)
    expected = [rows.clone(), flat.clone()]
    expected[0][10:60], expected[1][:348] = a[ids.argsort()][10:60], a.flatten()[2:]
    scatter(a, ids.int(), rows[10:60], flat)
    assert_equal([rows, flat], expected)


@pytest.mark.parametrize("dtype", [lw.f32, lw.i32, lw.i64], ids=str)
def test_atomics_sum_collisions_into_what_is_there(place, dtype):
    @lw.kernel(GRID)
    def bins(a: Memory[M, N], ids: Memory[M, N], out: Memory[F, R], columns: Memory[N]):
        x, distance = lw.read(a), lw.self_index(M) - lw.self_index(N)
        for row, index in enumerate([lw.read(ids), distance + 7, lw.clamp(distance, 0, R - 1), 3]):
            lw.atomic_add(x + 1, out, {F: row, R: index})
        lw.atomic_add(x, columns)

    a, ids = whole((150, 133), dtype, place), whole((150, 133), lw.i32, place, 25)
    out, columns = whole((4, 19), dtype, place), whole(133, dtype, place)
    distance = (torch.arange(150)[:, None] - torch.arange(133)).to(place.device)
    expected = [out.clone(), columns + a.sum(0).to(dtype)]
    for row, index in zip(expected[0], [ids, distance + 7, distance.clamp(0, 18), ids * 0 + 3]):
        inside = (index >= 0) & (index < 19)
        row.index_add_(0, index[inside], a[inside] + 1)
    bins(a, ids, out, columns)
    assert_equal([out, columns], expected)


def test_a_store_without_a_workgroup_axis_happens_once(place):
    @lw.kernel([WorkgroupConstraint(M, 8), WorkgroupConstraint(N, 8)])
    def count(
        a: Memory[M, N], rows: Memory[M], calls: Memory[()], tiles: Memory[()], size: Memory[()]
    ):
        lw.atomic_add(1, rows)
        lw.atomic_add(1, calls)
        lw.atomic_add(lw.max(lw.cast(lw.self_index(M) >= 0, lw.i32)), tiles)
        lw.write(M * 100 + N, size)

    for m, n in ((20, 30), (20, 0), (0, 30)):
        rows, calls, tiles, size = (
            torch.zeros(s, dtype=lw.i32, device=place.device) for s in (m, (), (), ())
        )
        count(whole((m, n), lw.f32, place), rows, calls, tiles, size)
        assert rows.tolist() == [1] * m
        assert (calls.item(), tiles.item(), size.item()) == (1, -(-m // 8), m * 100 + n)


def test_a_read_sees_the_workgroups_earlier_stores(place):
    @lw.kernel([WorkgroupConstraint(M, 16), TilingConstraint(K, 1)])
    def mirror(a: Memory[M, D], steps: Memory[K], out: Memory[M, D]):
        before = lw.read(a)
        lw.write(before * 2, a)
        lw.write(lw.read(a, {D: D - 1 - lw.self_index(D)}) + before, out)

        @lw.iterate(K)
        def _():
            lw.write(lw.read(out) + lw.sum(lw.read(steps), K), out)

    a, steps = whole((45, 70), lw.f32, place), whole(5, lw.f32, place)
    out, expected = poisoned((45, 70), lw.f32, place), [a * 2, a.flip(1) * 2 + a + steps.sum()]
    mirror(a, steps, out)
    assert_equal([a, out], expected)


@pytest.mark.full
def test_offsets_past_two_to_the_31(place):
    @lw.kernel([WorkgroupConstraint(M)])
    def peek(a: Memory[R], out: Memory[M], start: int):
        lw.write(lw.read(a, {R: start + lw.self_index(M)}), out)

    storage = torch.empty(2**32 + 4096, dtype=lw.u8, device=place.device)  # Few pages are touched.
    a = storage.as_strided((5, 40), (2**30, 1))
    a.copy_(whole((5, 40), lw.u8, place, 100))
    out, tail = storage.as_strided((40, 5), (1, 2**30), 64), poisoned(40, lw.u8, place)
    transpose(a, out.fill_(0x55))
    if place.name == "trn2":  # Its registers have 32 bits.
        assert torch.equal(out, a.T)
        with pytest.raises(lw.KernelError, match="elements along R"):
            peek(storage, tail, 2**32)
        return
    peek(storage, tail, 2**32)
    assert_equal([out, tail], [a.T, a[4]])


# Reductions


@pytest.mark.parametrize("dtype", [lw.f32, lw.bf16, lw.i32], ids=str)
def test_reductions_never_see_padding(place, dtype):
    @lw.kernel([WorkgroupConstraint(M)])
    def fold(a: Memory[M, D, E], rows: Memory[F, M], inner: Memory[M, E], total: Memory[()]):
        x = lw.read(a)
        folded = [
            lw.sum(x + 1, D, E),
            lw.max(x - 9, D, E),
            lw.min(x + 9, [D, E]),
            lw.sum(x > 0, D, E),
        ]
        for row, value in enumerate([*folded, lw.max(lw.min(x, D), E)]):
            lw.write(value, rows, {F: row})
        lw.write(lw.sum(x, D), inner)
        lw.atomic_add(lw.sum(lw.cast(x, lw.f32) + 1), total)

    a = whole((37, 5, 11), dtype, place)
    rows, inner = poisoned((5, 37), lw.f32, place), poisoned((37, 11), dtype, place)
    total, x = torch.zeros((), device=place.device), a.float().flatten(1)
    fold(a, rows, inner, total)
    expected = [(x + 1).sum(1), (x - 9).amax(1), (x + 9).amin(1), (x > 0).sum(1).float()]
    assert_equal(list(rows), [*expected, a.amin(1).amax(1).float()])
    assert_equal([inner, total], [a.sum(1).to(dtype), (x + 1).sum()])


@lw.kernel(ROWS)
def row_statistics(a: Memory[M, N], out: Memory[F, M], start: int, stop: int):
    first = [Register[M](0), Register[M](-math.inf), Register[M](math.inf), 0]

    @lw.iterate(N, first, start=start, stop=stop)
    def results(total, top, low, count):
        x = lw.read(a)
        count += lw.sum(lw.broadcast(1, N))
        return (
            total + lw.sum(x + 1, N),
            lw.maximum(top, lw.max(x, N)),
            lw.minimum(low, lw.min(x, N)),
            count,
        )

    for row, value in enumerate(results):
        lw.write(lw.broadcast(value, M), out, {F: row})


def test_loop_bounds_make_padding_and_nan_wins_reductions(place):
    a = whole((21, 301), lw.f32, place, 50)
    a[3, 100], a[4, 0], a[5, 300], a[6], a[7] = math.nan, math.nan, math.inf, -7, 7
    edge = torch.full((21, 1), math.inf, device=place.device)
    for start, stop in (
        (0, 301),
        (1, 300),
        (-5, 999),
        (100, 101),
        (128, 256),
        (70, 70),
        (90, 20),
        (400, 500),
        (-9, -2),
    ):
        out, x = poisoned((4, 21), lw.f32, place), a[:, max(start, 0) : max(stop, 0)]
        row_statistics(a, out, start, stop)
        top, low = torch.cat([x, -edge], 1).amax(1), torch.cat([x, edge], 1).amin(1)
        assert_equal(list(out), [(x + 1).sum(1), top, low, torch.ones_like(x).sum(1)])


def test_an_empty_held_axis_reduces_to_the_identity(place):
    @lw.kernel([WorkgroupConstraint(M)])
    def fold(a: Memory[M, D], out: Memory[F, M]):
        for row, reduce in enumerate((lw.sum, lw.max, lw.min)):
            lw.write(reduce(lw.read(a) + 1, D), out, {F: row})

    out = poisoned((3, 2), lw.f32, place)
    fold(whole((2, 0), lw.f32, place), out)
    assert out.tolist() == [[0, 0], [-math.inf] * 2, [math.inf] * 2]


# Products


def gemm_with(*constraints):
    @lw.kernel(constraints)
    def gemm(a: Memory[M, K], b: Memory[N, K], c: Memory[M, N], alpha: float):
        @lw.iterate(K, init_args=[Register[M, N, lw.f32](0.0)])
        def total(acc):
            return lw.mma(lw.read(a), lw.read(b), acc)

        lw.write(lw.cast(total * alpha, c.dtype), c)

    return gemm


gemm = gemm_with(*GRID, TilingConstraint(K))


def check_gemm(kernel, a, b, place):
    c = poisoned((len(a), len(b)), a.dtype, place)
    kernel(a, b, c, 0.5)
    assert_equal(c, (a.double() @ b.double().T * 0.5).to(c.dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_gemm_at_ragged_and_empty_sizes(place, dtype):
    for m, n, k in ((33, 65, 71), (131, 3, 129), (1, 1, 1), (0, 5, 3), (5, 3, 0)):
        check_gemm(gemm, whole((m, k), dtype, place), whole((n, k), dtype, place), place)


@pytest.mark.parametrize("dtype", [lw.f32, lw.bf16], ids=str)
@pytest.mark.parametrize("flipped", ["", "a", "b", "ab"])
def test_gemm_on_aligned_operands_in_either_orientation(place, dtype, flipped):
    a = whole((200, 136), dtype, place).T if "a" in flipped else whole((136, 200), dtype, place)
    b = whole((200, 264), dtype, place).T if "b" in flipped else whole((264, 200), dtype, place)
    check_gemm(gemm, a, b, place)


def test_float32_products_keep_float32_accuracy(place):
    a, b, c = torch.randn(40, 96), torch.randn(24, 96), poisoned((40, 24), lw.f32, place)
    gemm(a.to(place.device), b.to(place.device), c, 1.0)
    assert_equal(c.double(), a.double() @ b.double().T, atol=3e-5)


@pytest.mark.parametrize(
    "kernel",
    [
        gemm_with(WorkgroupConstraint(M, 7), WorkgroupConstraint(N, 24), TilingConstraint(K, 5)),
        gemm_with(WorkgroupConstraint(M, 1), WorkgroupConstraint(N), TilingConstraint(K, 1)),
        gemm_with(
            WorkgroupConstraint(M, BLOCK, 1), WorkgroupConstraint(N, BLOCK, 0), TilingConstraint(K)
        ),
        gemm_with(*GRID, TilingConstraint(K, BLOCK)).tuned({M: 32, BLOCK: 48}),
        gemm_with(
            WorkgroupConstraint(M, 64),
            WorkgroupConstraint(N, BLOCK),
            TilingConstraint(K, 32),
            lw.WaveConstraint(M, 32),
            lw.WaveConstraint(N, BLOCK / 2),
            lw.HardwareConstraint(threads_per_wave=64, waves_per_block=(2, 2, 1)),
        ),
    ],
    ids=["odd", "ones", "symbolic", "tuned", "hinted"],
)
def test_constraints_do_not_change_results(place, kernel):
    check_gemm(kernel, whole((40, 56), lw.f16, place), whole((72, 56), lw.f16, place), place)


def test_a_tile_symbol_stands_for_the_tile_size(place):
    @lw.kernel([WorkgroupConstraint(M, BLOCK)])
    def tile_sums(a: Memory[M], out: Memory[R]):
        lw.write(lw.sum(lw.read(a)), out, {R: lw.min(lw.self_index(M)) // BLOCK})

    a, out = whole(50, lw.f32, place), poisoned(5, lw.f32, place)
    tile_sums.tuned({BLOCK: 12})(a, out)
    assert_equal(out, torch.stack([tile.sum() for tile in a.split(12)]))


@pytest.mark.parametrize("dtype", [lw.f32, lw.bf16], ids=str)
@pytest.mark.parametrize("batch_tile", [1, 3])
def test_mma_with_a_batch_axis_and_two_summed_axes(place, dtype, batch_tile):
    @lw.kernel([WorkgroupConstraint(M, 16), WorkgroupConstraint(B, batch_tile)])
    def product(a: Memory[B, M, D, E], b: Memory[E, N, B, D], out: Memory[B, N, M]):
        lw.write(lw.mma(lw.read(a), lw.read(b) + 1, Register[B, M, N](2)), out)

    a, b = whole((4, 19, 3, 10), dtype, place), whole((10, 13, 4, 3), dtype, place)
    out = poisoned((4, 13, 19), lw.f32, place)
    product(a, b, out)
    assert_equal(out, torch.einsum("bmde,enbd->bnm", a.double(), b.double() + 1).float() + 2)


@pytest.mark.parametrize("dtype", [lw.f32, lw.f16], ids=str)
def test_matvec_dot_and_outer_products(place, dtype):
    @lw.kernel([WorkgroupConstraint(M)])
    def products(
        a: Memory[M, D], v: Memory[D], out: Memory[F, M], outer: Memory[M, D], dot: Memory[()]
    ):
        x, y = lw.read(a), lw.read(v)
        column = lw.mma(x, y, Register[M](0))
        lw.write(column, out, {F: 0})
        lw.write(lw.mma(x, x, Register[M](0)), out, {F: 1})
        lw.write(lw.mma(column, y, Register[M, D](0)), outer)
        lw.write(lw.mma(y, y, 0.0), dot)

    a, v = whole((70, 37), dtype, place), whole(37, dtype, place)
    outputs = [poisoned(shape, lw.f32, place) for shape in ((2, 70), (70, 37), ())]
    products(a, v, *outputs)
    a, v = a.float(), v.float()
    assert_equal(outputs, [torch.stack([a @ v, (a * a).sum(1)]), (a @ v).outer(v), v @ v])


@pytest.mark.parametrize("dtype", [lw.f32, lw.bf16], ids=str)
def test_a_product_feeds_either_operand_of_the_next(place, dtype):
    @lw.kernel(ROWS)
    def chain(
        q: Memory[M, D], k: Memory[N, D], v: Memory[N, E], out: Memory[M, E], dk: Memory[N, D]
    ):
        query = lw.read(q)

        @lw.iterate(N, [Register[M, E](0)])
        def total(acc):
            score = lw.cast(lw.mma(query, lw.read(k), Register[M, N](1)), q.dtype)
            lw.atomic_add(lw.mma(query, score, Register[N, D](0)), dk)
            return lw.mma(score, lw.read(v), acc)

        lw.write(total, out)

    q, k, v = (whole(shape, dtype, place, 2) for shape in ((137, 40), (150, 40), (150, 24)))
    out, dk = poisoned((137, 24), lw.f32, place), torch.zeros(150, 40, device=place.device)
    chain(q, k, v, out, dk)
    score = q.float() @ k.float().T + 1
    assert_equal([out, dk], [score @ v.float(), score.T @ q.float()])


# Control


def test_loops_nest_and_repeat(place):
    @lw.kernel([*ROWS, TilingConstraint(K)])
    def centred(a: Memory[M, K], b: Memory[K, N], out: Memory[M, N]):
        def product():
            @lw.iterate(K, [Register[M, N](0)])
            def total(acc):
                return lw.mma(lw.read(a), lw.read(b), acc)

            return total

        @lw.iterate(N, [Register[M](-math.inf)])
        def top(best):
            return lw.maximum(best, lw.max(product(), N))

        @lw.iterate(N)
        def _():
            lw.write(product() - top, out)

    a, b = whole((35, 72), lw.f16, place), whole((72, 264), lw.f16, place)
    out, expected = poisoned((35, 264), lw.f32, place), a.float() @ b.float()
    centred(a, b, out)
    assert_equal(out, expected - expected.amax(1, keepdim=True))


def test_carried_values_update_together(place):
    @lw.kernel([WorkgroupConstraint(M), TilingConstraint(K, 1)])
    def fibonacci(a: Memory[M], steps: Memory[K], out: Memory[M]):
        @lw.iterate(K, [lw.read(a), Register[M, lw.i32](1), lw.read(a) * 2])
        def last(x, y, z):
            return y, x + y + z, x

        lw.write(last[0] * 3 + last[1] - last[2], out)

    a, out = whole(9, lw.i32, place), poisoned(9, lw.i32, place)
    fibonacci(a, whole(7, lw.f32, place), out)
    x, y, z = a, 1, a * 2
    for _ in range(7):
        x, y, z = y, x + y + z, x
    assert_equal(out, x * 3 + y - z)


def test_where_skips_only_tiles_that_do_not_matter(place):
    @lw.kernel([WorkgroupConstraint(M, 16), TilingConstraint(N, 16)])
    def band(a: Memory[M, N], table: Memory[R], out: Memory[M], low: int, high: int):
        distance = lw.self_index(M) - lw.self_index(N)
        inside = (distance >= low) & (distance <= high)

        @lw.iterate(N, [Register[M](0)], where=inside)
        def total(acc):
            x = lw.read(a) + lw.read(table, {R: lw.clamp(distance + 4, 0, R - 1)})
            return acc + lw.sum(lw.select(inside, x, 0), N)

        lw.write(total, out)

    a, table = whole((101, 123), lw.f32, place), whole(9, lw.f32, place)
    distance = (torch.arange(101)[:, None] - torch.arange(123)).to(place.device)
    x = a + table[(distance + 4).clamp(0, 8)]
    for low, high in (
        (0, 999),
        (-999, 0),
        (0, 0),
        (-40, 57),
        (16, 31),
        (5, -5),
        (-999, 999),
        (200, 300),
    ):
        out = poisoned(101, lw.f32, place)
        band(a, table, out, low, high)
        assert_equal(out, (x * ((distance >= low) & (distance <= high))).sum(1))


def test_conditionals_and_bounds_read_from_memory(place):
    @lw.kernel([WorkgroupConstraint(M, 1), TilingConstraint(N, 32)])
    def prefixes(a: Memory[M, N], lengths: Memory[M], out: Memory[M, N], flags: Memory[M], on: int):
        length = lw.sum(lw.read(lengths))

        @lw.conditional(on)
        def _():
            @lw.iterate(N, stop=length)
            def _():
                x = lw.read(a)
                lw.write(x, out)

                @lw.conditional(lw.max(x) > 90)
                def _():
                    lw.write(True, flags)

    a, lengths = (
        whole((5, 75), lw.f32, place),
        torch.tensor([0, 1, 64, 70, 99], device=place.device),
    )
    a[2, 63] = a[3, 70] = a[4, 74] = 99
    out, flags = poisoned((5, 75), lw.f32, place), torch.zeros(5, dtype=lw.i1, device=place.device)
    prefixes(a, lengths, out, flags, 0)
    assert out.isnan().all() and not flags.any()
    prefixes(a, lengths, out, flags, 2)
    assert_equal(out, a.where(torch.arange(75, device=place.device) < lengths[:, None], math.nan))
    assert flags.tolist() == [False, False, True, False, True]


@pytest.mark.parametrize("allowed", [0, 1])
def test_a_shortcut_is_only_taken_where_it_is_allowed(place, allowed):
    @lw.kernel([lw.WorkgroupConstraint(M, 8), lw.TilingConstraint(N, 16)])
    def sizes(a: lw.Memory[M, N], out: lw.Memory[M], positive: lw.Memory[lw.i1]):
        @lw.iterate(N, init_args=[lw.Register[M](0)])
        def total(acc):
            x = lw.read(a)
            return acc + lw.sum(lw.select(lw.shortcut(lw.read(positive)), x, abs(x)), N)

        lw.write(total, out)

    a, out = whole((9, 70), lw.f32, place), poisoned(9, lw.f32, place)
    sizes(a.abs() if allowed else a, out, torch.tensor(bool(allowed), device=place.device))
    assert_equal(out, a.abs().sum(1))
