"""Float8: conversions with torch's bits, promotion, and products."""

import math

import pytest
import torch
from conftest import places
from operator_cases import full, interpreted
from sample_kernels import K, M, N, gemm
from tensors import assert_equal, poisoned, whole

import lorawave as lw
from lorawave.codegen.resources import find_ptxas, ptxas_log
from lorawave.dsl.errors import TargetError

E4, E5 = lw.f8e4m3, lw.f8e5m2
kinds = pytest.mark.parametrize("dtype", [E4, E5], ids=["e4m3", "e5m2"])
OTHERS = "interpreter", "sm_80", "gfx942", "gfx1100", "trn2"
everywhere = pytest.mark.parametrize(
    "place", [*dict.fromkeys([*places(), "sm_90a"]), *map(full, OTHERS)], indirect=True
)


@lw.kernel([lw.WorkgroupConstraint(M)])
def copy(x: lw.Memory[M], out: lw.Memory[M]):
    lw.write(lw.read(x), out)


def every(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


def skip_refused(place, *dtypes):
    if place.name == "trn2" and E4 in dtypes:
        pytest.skip("trn2 has no f8e4m3")


def borders(dtype):
    """Every value and every tie, with their neighbours in f32, and what lies beyond the largest."""
    values = every(dtype).float()
    values = values[values.isfinite()].unique()
    ties = (values[1:] + values[:-1]) / 2
    beyond = torch.tensor([464, 480, 61440, 65536, 1e38, math.inf, math.nan, 1e-40, 0.0])
    points = torch.cat([values, ties, beyond, -beyond])
    near = [points.nextafter(torch.tensor(end)) for end in (-math.inf, math.inf)]
    found = torch.cat([points, *near])
    return torch.cat([found, found.new_zeros(-len(found) % 16)])


@kinds
@everywhere
@pytest.mark.parametrize("length", [None, full(-1)], ids=["packed", "single"])
def test_rounding_gives_torchs_bits(place, dtype, length):
    skip_refused(place, dtype)
    x = borders(dtype)[:length]
    out = poisoned(len(x), dtype, place)
    copy(x.to(place.device), out)
    expected = (x.clamp(-448, 448) if dtype == E4 else x).to(dtype)  # Older torch gives NaN.
    if place.name == "trn2":  # It has a NaN of its own.
        assert_equal(out.float(), expected.float())
    else:
        assert_equal(out.view(torch.uint8), expected.view(torch.uint8))


@kinds
@everywhere
@pytest.mark.parametrize(("to", "length"), [(lw.f32, 256), full(lw.f16, 256), full(lw.bf16, 255)])
def test_every_value_widens_exactly(place, dtype, to, length):
    skip_refused(place, dtype)
    x, out = every(dtype)[-length:].clone(), torch.ones(length, dtype=to, device=place.device)
    copy(x.to(place.device), out)
    assert_equal(out, x.to(to))
    assert_equal(out.signbit()[~out.isnan()], x.float().signbit()[~x.isnan()])


@interpreted
def test_only_a_cast_rounds_to_float8(place):
    @lw.kernel([])
    def kernel(a: lw.Memory[M], b: lw.Memory[M], half: lw.Memory[M], out: lw.Memory[M]):
        x, y, h = lw.read(a), lw.read(b), lw.read(half)
        assert (x * 2).dtype == (x * x).dtype == lw.sum(x).dtype == (x**2).dtype == lw.f32
        assert ((x * h).dtype, (x * y).dtype) == (lw.bf16, lw.f16)
        assert lw.select(x > 0, x, 0).dtype == lw.bitcast(lw.bitcast(x, lw.u8), E4).dtype == E4
        lw.write(lw.sum(x) + x * 2 + lw.cast(1e9, E4), out)

    x, out = torch.full((3,), 448.0), poisoned(3, lw.f32, place)
    kernel(x.to(E4), x.to(E5), x.bfloat16(), out)
    assert_equal(out, 6 * x)


@everywhere
@pytest.mark.parametrize(
    ("left", "right", "depth", "transposed"),
    [
        (E4, E5, 272, False),
        full(E5, E5, 77, False),
        full(E4, E4, 144, True),
        full(lw.bf16, E4, 144, False),
    ],
)
def test_products(place, left, right, depth, transposed):
    skip_refused(place, left, right)
    a, b = whole((150, depth), left, place), whole((80, depth), right, place)
    b, c = b.T.contiguous().T if transposed else b, poisoned((150, 80), lw.f32, place)
    gemm(a, b, c, 0.5)
    assert_equal(c, a.float() @ b.float().T / 2)


@pytest.mark.full
@everywhere
def test_a_result_is_rounded_for_the_next_product(place):
    @lw.kernel([lw.WorkgroupConstraint(M), lw.TilingConstraint(N)])
    def chain(q: lw.Memory[M, K], k: lw.Memory[N, K], vt: lw.Memory[K, N], out: lw.Memory[M, K]):
        rows = lw.read(q)

        @lw.iterate(N, init_args=[lw.Register[M, K](0.0)])
        def total(acc):
            scores = lw.mma(rows, lw.read(k), lw.Register[M, N](0.0))
            return lw.mma(lw.cast(scores, E5), lw.read(vt), acc)

        lw.write(total, out)

    q, k, vt = (whole(shape, E5, place) for shape in ((70, 64), (208, 64), (64, 208)))
    chain(q, k, vt, out := poisoned((70, 64), lw.f32, place))
    assert_equal(out, (q.float() @ k.float().T).to(E5).float() @ vt.float().T)


@pytest.mark.full
def test_hopper_multiplies_float8_in_short_sums(processors):
    processors(None)
    a, c = (torch.empty(8192, 8192, dtype=x, device="meta") for x in (E4, lw.bf16))
    ptx = lw.compile(gemm, a, a, c, 1.0, target="sm_90a").stages["asm"]
    assert "cp.async.bulk.tensor" in ptx
    assert (ptx.count("k32.f32.e4m3.e4m3"), ptx.count(", 0, 1, 1;")) == (4, 1)
    if find_ptxas():
        log = ptxas_log(ptx.encode(), "sm_90a")
        assert " 0 bytes spill stores" in log and "Performance Loss" not in log


@pytest.mark.full
@kinds
def test_a_saved_kernel_takes_float8(tmp_path, dtype):
    x, out = every(dtype), torch.ones(256)
    lw.compile(copy, x, out).save(tmp_path / "copy.vmfb")
    lw.load(tmp_path / "copy.vmfb")(x, out)
    assert_equal(out, x.float())


def test_trainium_refuses_the_format_that_it_lacks():
    with pytest.raises(TargetError, match=r"test_float8.py:\d+.*trn2 has no f8e4m3.*lw.f8e5m2"):
        lw.compile(copy, every(E4), torch.empty(256), target="trn2")
