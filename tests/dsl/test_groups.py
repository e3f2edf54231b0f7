"""Tile numbers and masked stores, with the grouped products that they serve."""

import pytest
import torch
from tensors import assert_equal, poisoned, whole

import lorawave as lw
from lorawave import Memory, Register, TilingConstraint, WorkgroupConstraint
from lorawave.dsl.errors import AxisError, DefinitionError, DTypeError

E, G, K, M, N, R, S, T, BLOCK = lw.symbols("E G K M N R S T BLOCK")
GRID = [WorkgroupConstraint(M), WorkgroupConstraint(N)]


def product(left, right, rows=M):
    @lw.iterate(K, init_args=[Register[rows, N](0.0)])
    def total(acc):
        return lw.mma(left(), right(), acc)

    return total


@lw.kernel(
    [WorkgroupConstraint(N), WorkgroupConstraint(G, 1), TilingConstraint(M), TilingConstraint(K)]
)
def by_range(a: Memory[M, K], w: Memory[G, N, K], ends: Memory[G], c: Memory[M, N]):
    group = lw.tile_index(G)

    @lw.iterate(M, start=lw.read(ends, {G: group - 1}), stop=lw.read(ends, {G: group}))
    def _():
        lw.write(product(lambda: lw.read(a), lambda: lw.read(w, {G: group})), c)


@lw.kernel([WorkgroupConstraint(N), WorkgroupConstraint(M, BLOCK), TilingConstraint(K)])
def by_tile(a: Memory[M, K], w: Memory[G, N, K], groups: Memory[T], c: Memory[M, N]):
    group = lw.read(groups, {T: lw.tile_index(M)})
    lw.write(product(lambda: lw.read(a), lambda: lw.read(w, {G: group})), c)


@lw.kernel(
    [
        WorkgroupConstraint(N),
        WorkgroupConstraint(M),
        WorkgroupConstraint(G, 1),
        TilingConstraint(K),
    ]
)
def by_mask(a: Memory[M, K], w: Memory[G, N, K], ends: Memory[G], c: Memory[M, N]):
    group = lw.tile_index(G)
    rows = lw.read(ends, {G: group - 1}) + lw.self_index(M)
    total = product(lambda: lw.read(a, {M: rows}), lambda: lw.read(w, {G: group}))
    lw.write(total, c, {M: rows}, mask=rows < lw.read(ends, {G: group}))


GROUPED = {
    "range": (by_range, [5, 5, 140, 150]),
    "mask": (by_mask, [5, 5, 140, 150]),
    "tile": (by_tile.tuned({BLOCK: 64}), [3, 0, 2]),
}


@pytest.mark.parametrize("case", GROUPED)
def test_grouped_products(place, case):
    kernel, table = GROUPED[case][0], torch.tensor(GROUPED[case][1], device=place.device)
    a, w = whole((150, 72), lw.bf16, place, 1), whole((4, 40, 72), lw.bf16, place, 1)
    kernel(a, w, table, c := poisoned((150, 40), lw.bf16, place))
    rows = torch.arange(150, device=place.device)
    groups = table[rows // 64] if case == "tile" else torch.bucketize(rows, table, right=True)
    assert_equal(c, torch.einsum("mk,mnk->mn", a, w[groups]))


@pytest.mark.parametrize("case", [pytest.param(x, marks=pytest.mark.full) for x in GROUPED])
def test_grouped_products_keep_tma_and_tensor_cores(case):
    a, w = torch.empty(4096, 512, dtype=lw.bf16), torch.empty(8, 512, 512, dtype=lw.bf16)
    table = torch.empty(8, dtype=lw.i64)
    compiled = lw.compile(GROUPED[case][0], a, w, table, a.clone(), target="sm_90a")
    assert "wgmma.mma_async" in compiled.stages["asm"]
    assert compiled.stages["synchronize"].count("acquire(") >= 2
    assert not [x for x in compiled.remarks if "No TMA" in x or "No tensor" in x]


def test_steps_are_numbered_from_the_start_of_the_axis(place):
    @lw.kernel([WorkgroupConstraint(M, 2), TilingConstraint(N, 8)])
    def numbers(out: Memory[M, N]):
        @lw.iterate(N, start=11)
        def _():
            lw.write(10 * lw.tile_index(M) + lw.tile_index(N), out)

    numbers(out := torch.zeros(5, 30, dtype=lw.i32, device=place.device))
    expected = 10 * (torch.arange(5)[:, None] // 2) + torch.arange(30) // 8
    assert_equal(out, (expected * (torch.arange(30) >= 11)).int())


def run(constraints, body, tiles=None):
    @lw.kernel(constraints)
    def kernel(x: Memory[M, N], y: Memory[M, N], rows: Memory[M], slabs: Memory[S, M]):
        body(x, y, rows, slabs)

    outputs = torch.zeros(5, 70), torch.zeros(5), torch.zeros(9, 5)
    with lw.emulate("interpreter"):
        kernel.tuned(tiles)(torch.ones(5, 70), *outputs)
    return outputs


def in_a_late_tile(x, y, *_):
    lw.conditional(lw.tile_index(N) == 9)(lambda: lw.write(1, y))


@pytest.mark.parametrize(
    "body",
    [
        lambda x, y, *_: lw.write(lw.tile_index(N), y),
        lambda x, y, *_: lw.write(1, y, mask=lw.tile_index(N) == 9),
        lambda x, y, *_: lw.write(1, y, mask=lw.read(x) == lw.max(lw.read(x), N)),
        lambda x, y, rows, slabs: lw.atomic_add(1, slabs, {S: lw.tile_index(N) % S}),
        in_a_late_tile,
    ],
)
def test_no_result_depends_on_a_chosen_tile(body):
    with pytest.raises(AxisError, match="depends on the tile size of N"):
        run(GRID, body)
    with pytest.raises(DefinitionError, match="tile size of N from 7 to 8"):
        run([GRID[0], WorkgroupConstraint(N, 7)], body, {N: 8})


def test_a_tile_of_any_size_may_pick_a_slab():
    def body(x, y, rows, slabs):
        lw.atomic_add(lw.read(x), slabs, {S: lw.tile_index(N) % S})

    assert run(GRID, body)[2].sum(0).tolist() == [70] * 5


def test_workgroups_may_not_all_write_their_own_value_to_one_place():
    fixed = [GRID[0], WorkgroupConstraint(N, 7)]
    with pytest.raises(AxisError, match=r"partial result.*tile_index\(N\)"):
        run(fixed, lambda x, y, rows, _: lw.write(lw.tile_index(N), rows))

    def last(x, y, rows, slabs):
        lw.write(lw.tile_index(N), rows, mask=lw.tile_index(N) == 9)

    assert run(fixed, last)[1].tolist() == [9] * 5


@pytest.mark.parametrize("constraints", [[], [TilingConstraint(N, 8)]])
def test_only_a_tile_has_a_number(constraints):
    with pytest.raises(AxisError, match="no tile of N to number"):
        run(constraints, lambda x, y, *_: lw.write(lw.tile_index(N), y))


def test_masked_stores(place):
    @lw.kernel(GRID)
    def masked(x: Memory[M, N], y: Memory[M, N], z: Memory[M, N], sums: Memory[M], bins: Memory[R]):
        value = lw.read(x)
        lw.write(value, y, mask=value > 0)
        lw.write(value, z, mask=lw.self_index(M) % 3 == 0)
        lw.atomic_add(2 / value, sums, mask=abs(value) == 1)
        lw.atomic_add(1, bins, {R: lw.cast(value, lw.i64)}, mask=lw.self_index(N) < 9)

    x = whole((37, 72), lw.f32, place)
    y, z = (poisoned(x.shape, dtype, place) for dtype in (lw.bf16, lw.f32))
    sums, bins = x.new_ones(37), x.new_zeros(4)
    masked(x, y, z, sums, bins)
    assert_equal(y, x.where(x > 0, torch.nan).bfloat16())
    assert_equal(z, x.where(torch.arange(37, device=x.device)[:, None] % 3 == 0, torch.nan))
    assert_equal(sums, 1 + 2 * (x * (x.abs() == 1)).sum(1))
    assert bins.tolist() == [(x[:, :9] == n).sum() for n in range(4)]


def test_a_mask_is_a_condition_on_the_stored_elements():
    with pytest.raises(DTypeError, match="The mask is f32, not bool"):
        run(GRID, lambda x, y, *_: lw.write(1, y, mask=lw.read(x)))
    with pytest.raises(AxisError, match=r"The mask has axes \(M, N\).*Reduce over N"):
        run(GRID, lambda x, y, rows, _: lw.write(1, rows, mask=lw.read(x) > 0))
