"""A tile that is carried along its loop's own axis, and reduced after the loop."""

import math

import pytest
import torch
from tensors import assert_equal, poisoned, whole

import lorawave as lw
from lorawave import Memory, Register, TilingConstraint, WorkgroupConstraint
from lorawave.dsl import invariance
from lorawave.dsl.errors import AxisError

B, M, N = lw.symbols("B M N")
ROWS = [WorkgroupConstraint(M), TilingConstraint(N)]


def assert_accurate(found, twin, x):
    exact = twin(x.double())
    allowed = 2 * (twin(x) - exact).abs().max() + torch.finfo(x.dtype).eps * exact.abs().max()
    assert (found - exact).abs().max() <= allowed


@lw.kernel(ROWS)
def layer_norm(x: Memory[M, N], y: Memory[M, N]):
    @lw.iterate(N, init_args=[Register[M, N](0.0)])
    def sums(acc):
        return acc + lw.read(x)

    mean = lw.sum(sums, N) / N

    @lw.iterate(N, init_args=[Register[M, N](0.0)])
    def squares(acc):
        return acc + (lw.read(x) - mean) ** 2

    scale = lw.rsqrt(lw.sum(squares, N) / N + 1e-5)
    lw.iterate(N)(lambda: lw.write((lw.read(x) - mean) * scale, y))


def test_layer_norm_is_proved_and_right(place, monkeypatch):
    monkeypatch.setattr(invariance, "differing", lambda *_: pytest.fail("interpreted"))
    for width in (601, 5):
        x = (torch.randn(7, width, device=place.device) + 3).bfloat16()
        layer_norm(x, y := poisoned(x.shape, x.dtype, place))
        assert_accurate(y, lambda x: torch.nn.functional.layer_norm(x, x.shape[1:]), x)


@lw.kernel(ROWS)
def bounded(x: Memory[M, N], sums: Memory[M], tops: Memory[M], start: int, stop: int):
    inits = [Register[M, N, lw.i32](0), Register[M, N](-math.inf)]

    @lw.iterate(N, init_args=inits, start=start, stop=stop)
    def tiles(total, top):
        return total + lw.read(x) + 1, lw.maximum(top, lw.read(x) - 9)

    lw.write(lw.sum(tiles[0], N), sums)
    lw.write(lw.max(tiles[1], N), tops)


@pytest.mark.parametrize("tile", [24, pytest.param(1, marks=pytest.mark.full)])
def test_padding_changes_no_place(place, tile):
    x, kernel = whole((5, 70), lw.i32, place), bounded.tuned({N: tile})
    for start, stop in ((0, 70), (29, 61), (3, 5), (9, 9)):
        kernel(x, *(found := [poisoned(5, lw.f32, place) for _ in range(2)]), start, stop)
        part = x[:, start:stop].float()
        tops = torch.nn.functional.pad(part - 9, (0, 1), value=-math.inf).amax(1)
        assert_equal(found, [(part + 1).sum(1), tops])


@pytest.mark.full
def test_an_online_softmax_in_each_place(place):
    @lw.kernel(ROWS)
    def logsumexp(x: Memory[M, N], out: Memory[M]):
        @lw.iterate(N, init_args=[Register[M, N](-math.inf), Register[M, N](0.0)])
        def state(top, total):
            new = lw.maximum(top, lw.read(x))
            return new, total * lw.exp(top - new) + lw.exp(lw.read(x) - new)

        top = lw.max(state[0], N)
        lw.write(top + lw.log(lw.sum(state[1] * lw.exp(state[0] - top), N)), out)

    for width in (700, 6):
        x, out = torch.randn(3, width, device=place.device), poisoned(3, lw.f32, place)
        logsumexp(x, out)
        assert_accurate(out, lambda x: x.logsumexp(1), x)


def test_the_axis_can_be_split():
    x, y = torch.randn(3, 4, 25), torch.empty(3, 4, 25)
    with lw.emulate("interpreter"):
        layer_norm.split(N, B)(x, y)
    assert_accurate(y, lambda x: torch.nn.functional.layer_norm(x, [4, 25]), x)


@pytest.mark.parametrize(
    ("start", "finish", "message"),
    [
        (1, lambda tile, y, rows: lw.write(lw.sum(tile, N), rows), "tile size of N"),
        (0, lambda tile, y, rows: lw.write(lw.max(tile, N), rows), "tile size of N"),
        (0, lambda tile, y, rows: lw.write(lw.sum(tile * tile, N), rows), "tile size of N"),
        (0, lambda tile, y, rows: lw.iterate(N)(lambda: lw.write(tile, y)), "tile size of N"),
        (0, lambda tile, y, rows: lw.write(tile, y), "can only be reduced afterwards"),
        (0, lambda tile, y, rows: lw.argmax(tile, N), "positions only inside its loop"),
    ],
)
def test_nothing_shows_the_places(start, finish, message):
    @lw.kernel(ROWS)
    def kernel(x: Memory[M, N], y: Memory[M, N], rows: Memory[M]):
        finish(lw.iterate(N, [Register[M, N](start)])(lambda acc: acc + lw.read(x)), y, rows)

    with pytest.raises(AxisError, match=message):
        kernel(torch.ones(2, 9), torch.ones(2, 9), torch.ones(2))
