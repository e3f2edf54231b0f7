"""On a GPU, a kernel that reads its rows in several loops holds those that fit its registers."""

import re

import pytest
import torch
from conftest import Place
from operator_cases import full
from tensors import assert_equal, whole

import lorawave as lw
from lorawave.codegen.abi import saved_variants

M, N = lw.symbols("M N")


@lw.kernel([lw.WorkgroupConstraint(M), lw.TilingConstraint(N)])
def less_the_sum(x: lw.Memory[M, N], y: lw.Memory[M, N], first: int):
    def total(**bounds):
        return lw.iterate(N, [lw.Register[M](0.0)], **bounds)(
            lambda acc: acc + lw.sum(lw.read(x) + 1, N)
        )

    both = total() + total(start=first)

    @lw.iterate(N)
    def _():
        lw.write(lw.read(x) - both, y)


@lw.kernel([lw.WorkgroupConstraint(M), lw.WorkgroupConstraint(N)])
def column_sums(x: lw.Memory[M, N], sums: lw.Memory[N]):
    lw.atomic_add(lw.sum(lw.read(x), M), sums)


def compiled_for(width):
    return lw.compile(less_the_sum, *torch.empty(2, 3, width), 0, target="sm_90a")


@pytest.fixture(params=["sm_90a", full("gfx942"), *["cuda"] * torch.cuda.is_available()])
def gpu(request):
    with Place(request.param).active() as place:
        yield place


@pytest.mark.parametrize("widths", [(70, 96), full((1, 0, 769, 1024, 16384, 16385))], ids=str)
def test_rows_at_the_ends_of_a_class(gpu, widths):
    for width in widths:
        x = whole((5, width), lw.f32, gpu)
        less_the_sum(x, y := torch.empty_like(x), 3)
        assert_equal(y, x - (x + 1).sum(1, True) - (x[:, 3:] + 1).sum(1, True))


def test_only_a_loop_with_bounds_of_its_own_is_left():
    ragged, exact = (compiled_for(width).stages["hoist"] for width in (72, 96))
    assert ragged.count("loop(") == exact.count("loop(") == 1
    assert ragged.count("select(") > exact.count("select(")
    assert compiled_for(72) is compiled_for(88)


def test_saved_code_takes_longer_rows():
    compiled = compiled_for(96)
    assert compiled._spec.bounds == {"N": (96, 96)}
    assert not any(x.bounds for x in saved_variants(compiled._program, compiled._spec))


def test_column_sums_are_added_one_to_a_lane(gpu):
    x = whole((70, 264), lw.f32, gpu)
    tall = column_sums.tuned({M: 64, N: 256})
    tall(x, sums := x.new_zeros(264))
    assert_equal(sums, x.sum(0))
    ptx = lw.compile(tall, x, sums, target="sm_90a").stages["asm"]
    assert len(re.findall(r"\bred\.", ptx)) == 1


@pytest.mark.parametrize("length", [1, 40, 64])
def test_every_wave_sums_a_short_row_for_itself(gpu, length):
    @lw.kernel([lw.WorkgroupConstraint(M, 4096)])
    def shifted(x: lw.Memory[M], row: lw.Memory[N], y: lw.Memory[M]):
        lw.write(lw.read(x) + lw.sum(lw.read(row), N), y)

    x, row = whole((5000,), lw.f32, gpu), whole((length,), lw.f32, gpu)
    shifted(x, row, y := torch.empty_like(x))
    assert_equal(y, x + row.sum())
    assert "barrier" not in lw.compile(shifted, x, row, y, target="sm_90a").stages["synchronize"]
