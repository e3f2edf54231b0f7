"""On a GPU, rows that start anywhere are accessed by aligned vectors, which the emulator checks."""

import re

import pytest
import torch
from conftest import Place, places
from tensors import assert_equal, poisoned, whole

import lorawave as lw
from lorawave import Memory, WorkgroupConstraint

M, N, R = lw.symbols("M N R")
full = pytest.mark.full
ON_CARDS = [x for x in places() if x.startswith("cuda")]


@lw.kernel([WorkgroupConstraint(M, 16), WorkgroupConstraint(N, 256)])
def moved(x: Memory[M, R], y: Memory[M, N], z: Memory[M, R], by: int):
    at = lw.self_index(N) + by
    value = lw.read(x, {R: at})
    lw.write(value, y)
    lw.write(value, z, {R: at}, mask=value != 7)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("sm_90a", lw.bf16),
        pytest.param("sm_80", lw.f32, marks=full),
        pytest.param("sm_80", lw.i8, marks=full),
        pytest.param("gfx942", lw.f16, marks=full),
        pytest.param("gfx942", lw.i32, marks=full),
        *((name, dtype) for name in ON_CARDS for dtype in (lw.bf16, lw.f32, lw.i8)),
    ],
    ids=str,
)
def test_every_misalignment(name, dtype):
    with Place(name).active() as place:
        for width, by in ((531, 0), (531, -5), (257, 3), (3, 0), (1, 1)):
            x = whole(19 * width + 1, dtype, place, 20)[1:].view(19, width)
            frames = [poisoned((21, width + 2), dtype, place) for _ in range(2)]
            expected = [frame.clone() for frame in frames]
            moved(x, *(frame[1:-1, 1:-1] for frame in frames), by)
            y, z = (frame[1:-1, 1:-1] for frame in expected)
            y.copy_(torch.nn.functional.pad(x, (8, 8))[:, 8 + by :][:, :width])
            at = torch.arange(width, device=place.device)
            z.copy_(x.where((x != 7) & (at >= by) & (at < width + by), z))
            assert_equal(frames, expected)


@full
@pytest.mark.parametrize(
    ("target", "load", "store"),
    [
        ("sm_90a", r"ld\.global\S*", r"st\.global\S*"),
        ("gfx942", r"global_load_\w+", r"global_store_\w+"),
    ],
)
def test_a_vocabulary_of_50257_is_accessed_by_vectors(target, load, store):
    @lw.kernel([WorkgroupConstraint(M), WorkgroupConstraint(N)])
    def doubled(x: Memory[M, N], y: Memory[M, N]):
        lw.write(2 * lw.read(x), y)

    x = torch.empty(4096, 50257, dtype=lw.bf16, device="meta")
    compiled = lw.compile(doubled, x, torch.empty_like(x), target=target)
    loads, stores = (re.findall(text, compiled.stages["asm"]) for text in (load, store))
    assert all(any(re.search("v4|x4", x) for x in found) for found in (loads, stores))
    assert not compiled.remarks[1:]


def test_odd_rows_beside_an_aligned_tile_leave_it_its_vectors():
    @lw.kernel([WorkgroupConstraint(M, 64), WorkgroupConstraint(R, 1)])
    def sums(x: Memory[R, M, N], first: Memory[R, M], second: Memory[R, M], y: Memory[R, M]):
        lw.write(lw.sum(lw.cast(lw.read(x), lw.f32), N) + lw.read(first) * lw.read(second), y)

    x, rows = torch.empty(3, 1001, 128, dtype=lw.bf16), [torch.empty(3, 1001) for _ in range(3)]
    loads = re.findall(r"ld\.global\S*", lw.compile(sums, x, *rows, target="sm_90a").stages["asm"])
    assert any("v4" in x for x in loads) and not any("16" in x for x in loads)
