"""TMA leaves out the padding of a product's operands, where no result can see it."""

import pytest
from conftest import Place, places
from tensors import assert_equal, poisoned, whole

import lorawave as lw
from lorawave.emulators.lanes.ptx import tma

M, N, K = lw.symbols("M N K")
TILES = [lw.WorkgroupConstraint(M), lw.WorkgroupConstraint(N), lw.TilingConstraint(K, 64)]


@pytest.fixture(params=dict.fromkeys([*places(), "sm_90a"]))
def place(request):
    with Place(request.param).active() as chosen:
        yield chosen


@lw.kernel(TILES)
def gemm(a: lw.Memory[M, K], b: lw.Memory[K, N], c: lw.Memory[M, N], sums: lw.Memory[N]):
    start = lw.Register[M, N](0.0)
    total = lw.iterate(K, [start])(lambda acc: lw.mma(lw.read(a), lw.read(b), acc))
    lw.write(total, c)
    lw.atomic_add(lw.sum(total, M), sums)


def check(place, tiles, m, n):
    a, b = whole((m, 128), lw.bf16, place), whole((128, n), lw.bf16, place)
    c = poisoned((m, n), lw.f32, place)
    gemm.tuned(dict(zip((M, N), tiles)), "sm_90a")(a, b, c, sums := c.new_zeros(n))
    assert_equal(c, expected := a.float() @ b.float())
    assert_equal(sums, expected.sum(0))


@pytest.mark.parametrize(
    "tiles", [(128, 128), pytest.param((144, 128), marks=pytest.mark.full)], ids=str
)
def test_stale_padding_reaches_no_result(place, tiles):
    for m, n in (3, 8), (157, 200):
        check(place, tiles, m, n)


def test_a_turned_product_stores_by_tma():
    a, b = (whole(shape, lw.bf16, Place("sm_90a")) for shape in ((8, 64), (64, 8)))
    c, turned = poisoned((8, 8), lw.f32, Place("sm_90a")), gemm.tuned({M: 144, N: 128})
    asm = lw.compile(turned, a, b, c, c[0].clone(), target="sm_90a").stages["asm"]
    assert "m64n144k16" in asm and "cp.async.bulk.tensor.2d.global" in asm


def test_no_copy_of_an_operand_reaches_past_its_end(monkeypatch):
    def noted(tensor_map, corner):
        addresses, inside = elements(tensor_map, corner)
        if tensor_map.dtype.itemsize == 2:
            copies.append(inside.all())
        return addresses, inside

    copies, elements = [], tma._TensorMap.elements
    monkeypatch.setattr(tma._TensorMap, "elements", noted)
    with Place("sm_90a").active() as place:
        check(place, (128, 128), 157, 192)
    assert copies and all(copies)
