"""A read never sees a later store, also where arguments share memory."""

import pytest
import torch
from tensors import assert_equal, whole

import lorawave as lw
from lorawave.runtime import overlap

M, N = lw.symbols("M N")


@lw.kernel([lw.WorkgroupConstraint(M, 8)])
def flip(x: lw.Memory[M, N], out: lw.Memory[M, N], axis: lw.Const):
    lw.write(lw.read(x, {axis: axis - 1 - lw.self_index(axis)}), out)


@lw.kernel([lw.WorkgroupConstraint(M, 8)])
def increment(x: lw.Memory[M, N], out: lw.Memory[M, N]):
    lw.write(lw.read(x) + 1, out)


@pytest.mark.parametrize("dim", [0, 1])
def test_flip_in_place(place, dim):
    x = whole((20, 200), lw.f32, place, 1000)
    expected = x.flip(dim)
    flip(x, torch.empty_like(x), (M, N)[dim])  # A call that is remembered must not vouch for it.
    flip(x, x, (M, N)[dim])
    assert_equal(x, expected)


@pytest.mark.parametrize(
    "views",
    [
        lambda x: (x[:-1], x[1:]),
        lambda x: (x[:, :-4], x[:, 4:]),
        lambda x: (x.T, x),
        lambda x: (x[:1].expand(40, 40), x),
    ],
    ids=["rows", "columns", "transposed", "broadcast"],
)
def test_views_that_overlap(place, views):
    x, out = views(whole((40, 40), lw.f32, place, 1000))
    expected = x + 1
    increment(x, out)
    assert_equal(out, expected)


def test_an_elementwise_update_needs_no_copy(place, monkeypatch):
    monkeypatch.setattr(overlap, "_copy", lambda _: pytest.fail("copied"))
    x = whole((40, 40), lw.f32, place)
    expected = x + 1
    increment(x, x)
    assert_equal(x, expected)


def test_two_written_arguments_that_are_one_tensor(place):
    @lw.kernel([lw.WorkgroupConstraint(M, 8)])
    def move(x: lw.Memory[M, N], out: lw.Memory[M, N], spare: int):
        lw.write(lw.read(x, {N: N - 1 - lw.self_index(N)}), out)
        lw.write(0, x, {N: spare})

    x = whole((8, 512), lw.f32, place, 1000)
    expected = x.flip(1)
    move(x, x, -1)
    assert_equal(x, expected)


@pytest.mark.parametrize("target", ["cpu", "trn2"])
def test_outputs_that_go_through_copies_keep_each_others_stores(target, tmp_path):
    @lw.kernel([lw.WorkgroupConstraint(M, 8)])
    def ends(left: lw.Memory[M, N], right: lw.Memory[M, N]):
        lw.write(1, left, {N: 0})
        lw.write(2, right, {N: N - 1})

    x = torch.zeros(2, 3)
    lw.compile(ends, x, x, target=target).save(tmp_path / "ends")
    x = torch.zeros(3, 2).T
    with lw.emulate(target):
        lw.load(tmp_path / "ends")(x, x)
    assert x.tolist() == [[1, 0, 2]] * 2


def test_a_saved_kernel_flips_in_place(tmp_path):
    x = torch.randn(20, 200)
    expected = x.flip(1)
    lw.compile(flip, x, x, N).save(tmp_path / "flip.vmfb")
    lw.load(tmp_path / "flip.vmfb")(x, x)
    assert_equal(x, expected)
