"""`cumsum` and `argmax`, within a tile and from step to step."""

import math

import pytest
import torch
from tensors import assert_equal, poisoned, whole

import lorawave as lw
from lorawave import Memory, Register, TilingConstraint, WorkgroupConstraint
from lorawave.dsl.errors import AxisError, DefinitionError

B, G, K, M, N = lw.symbols("B G K M N")
full = pytest.mark.full


@lw.kernel([WorkgroupConstraint(M)])
def scans(x: Memory[M, N], forwards: Memory[M, N], backwards: Memory[M, N]):
    lw.write(lw.cumsum(lw.read(x), N), forwards)
    lw.write(lw.cumsum(lw.read(x) + 1, N, reverse=True), backwards)


@pytest.mark.parametrize(
    ("shape", "dtype", "transposed"),
    [
        ((5, 70), lw.f32, False),
        ((37, 50), lw.i32, True),
        pytest.param((3, 1), lw.f32, False, marks=full),
        pytest.param((2, 3000), lw.f32, False, marks=full),
        pytest.param((1, 1024), lw.i64, False, marks=full),
        pytest.param((9, 96), lw.bf16, True, marks=full),
        pytest.param((3, 700), lw.i1, False, marks=full),
    ],
    ids=str,
)
def test_cumsum(place, shape, dtype, transposed):
    x = whole(shape[::-1], dtype, place).T if transposed else whole(shape, dtype, place)
    x = x << 30 if dtype == lw.i64 else x * (1 << 29) if dtype == lw.i32 else x
    result = dtype if dtype.is_floating_point else lw.i64
    found = [poisoned(shape, result, place) for _ in range(2)]
    scans(x, *found)
    assert_equal(found, [x.cumsum(1), (x + 1).flip(1).cumsum(1).flip(1)])


def test_infinities_reach_only_later_sums(place):
    x = whole((5, 70), lw.f32, place)
    x[0, 40], x[1, 3], x[1, 60], x[2, 69] = math.inf, math.inf, -math.inf, math.nan
    scans(x, *(found := [torch.empty_like(x) for _ in range(2)]))
    assert_equal(found, [x.cumsum(1), (x + 1).flip(1).cumsum(1).flip(1)])


@lw.kernel([WorkgroupConstraint(M), TilingConstraint(N)])
def compact(x: Memory[M, N], out: Memory[M, K], start: int):
    @lw.iterate(N, init_args=[Register[M, lw.i64](0)], start=start)
    def _(count):
        kept = (value := lw.read(x)) >= 0
        lw.write(value, out, {K: count + lw.cumsum(kept, N) - 1}, mask=kept)
        return count + lw.sum(kept, N)


def test_a_cumsum_goes_on_from_step_to_step(place):
    x, out = whole((3, 600), lw.f32, place), poisoned((3, 600), lw.f32, place)
    compact(x, out, 21)
    for row, found in zip(x[:, 21:], out):
        assert_equal(found[~found.isnan()], row[row >= 0])
        assert found[(row >= 0).sum() :].isnan().all()


@full
def test_a_cumsum_of_a_product_and_one_that_finds_a_group(place):
    @lw.kernel([WorkgroupConstraint(M, 64), TilingConstraint(K)])
    def kernel(a: Memory[M, K], w: Memory[G, N, K], tiles: Memory[G], c: Memory[M, N]):
        group = lw.sum(lw.cumsum(lw.read(tiles), G) <= lw.tile_index(M))

        @lw.iterate(K, init_args=[Register[M, N](0.0)])
        def total(acc):
            return lw.mma(lw.read(a), lw.read(w, {G: group}), acc)

        lw.write(lw.cumsum(lw.cumsum(total, N), M), c)

    a, w = whole((192, 64), lw.f16, place, 1), whole((4, 32, 64), lw.f16, place, 1)
    tiles = torch.tensor([1, 0, 2, 0], device=place.device)
    kernel(a, w, tiles, c := poisoned((192, 32), lw.f32, place))
    products = a.float().view(3, 64, 64) @ w[[0, 2, 2]].float().mT
    assert_equal(c, products.cumsum(2).cumsum(1).flatten(0, 1))
    remarks = lw.compile(kernel, a, w, tiles, c, target="sm_90a").remarks
    assert not [x for x in remarks if "No TMA" in x]


@lw.kernel([WorkgroupConstraint(M)])
def places(x: Memory[M, N], out: Memory[M]):
    lw.write(lw.argmax(lw.read(x), N), out)


@lw.kernel([WorkgroupConstraint(M), TilingConstraint(N)])
def running_places(x: Memory[M, N], out: Memory[M]):
    @lw.iterate(N, init_args=[Register[M](-math.inf), Register[M, lw.i64](0)])
    def best(top, place):
        value = lw.read(x)
        here = lw.max(value, N)
        better = (top == top) & ~(here <= top)
        return lw.maximum(top, here), lw.select(better, lw.argmax(value, N), place)

    lw.write(best[1], out)


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        (places, lw.bf16),
        (running_places, lw.f32),
        pytest.param(places, lw.i8, marks=full),
        pytest.param(places, lw.i1, marks=full),
    ],
    ids=str,
)
def test_argmax_gives_the_first_place(place, kernel, dtype):
    x = whole((7, 300), dtype, place, 40)
    if dtype.is_floating_point:
        x[0], x[1], x[2, 299], x[3, 70] = -math.inf, -1, math.inf, math.inf
        x[3, [100, 290]] = math.nan
    kernel(x, out := poisoned(7, lw.i64, place))
    assert_equal(out, x.float().argmax(1))


def step(result):
    def body(x, y):
        @lw.iterate(N, init_args=[Register[M](0.0)])
        def _(total):
            lw.write(result(total, lw.read(x)), y)
            return total + lw.sum(lw.read(x), N)

    return body


@pytest.mark.parametrize(
    ("constraint", "body"),
    [
        (WorkgroupConstraint, lambda x, y: lw.write(lw.cumsum(lw.read(x) == 50, N), y)),
        (WorkgroupConstraint, lambda x, y: lw.write(lw.argmax(lw.read(x), N), y)),
        (TilingConstraint, step(lambda total, x: lw.cumsum(x, N))),
        (TilingConstraint, step(lambda total, x: total + lw.cumsum(2 * x, N))),
        (TilingConstraint, step(lambda total, x: total + lw.cumsum(x, N, reverse=True))),
    ],
)
def test_no_result_depends_on_a_chosen_tile(constraint, body):
    @lw.kernel([WorkgroupConstraint(M), constraint(N)])
    def kernel(x: Memory[M, N], y: Memory[M, N]):
        body(x, y)

    with pytest.raises(AxisError, match="depends on the tile size of N"):
        kernel(torch.ones(2, 9), torch.ones(2, 9))


def test_splitting_the_axis_of_a_cumsum():
    x, out = torch.ones(2, 3, 5), torch.zeros(2, 15)
    with pytest.raises(DefinitionError, match="a cumsum runs along it"):
        scans.split(N, B)(x, x.clone(), x.clone())
    with lw.emulate("interpreter"):
        compact.split(N, B)(x, out, 2)
    assert out.tolist() == [[1] * 13 + [0] * 2] * 2
