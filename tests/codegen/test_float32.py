"""Products of float32 on tensor cores: in pieces by default, and as TF32 if torch allows it."""

import contextlib
import math

import pytest
import torch
from conftest import places
from operator_cases import BF16, F16, F32, assert_matches, full, heads, leaves
from tensors import assert_equal, poisoned, whole

import lorawave as lw
from lorawave import ops, reference
from lorawave.runtime.artifact import Artifact

M, N, K = lw.symbols("M N K")
GPU = [x for x in places() if x == "cuda"]
on_hopper = pytest.mark.parametrize(
    "place", ["sm_90a", full("sm_80_a100"), *GPU, *["cuda:sm_80_a100"] * len(GPU)], indirect=True
)
LARGEST = torch.finfo(F32).max


def body(a: lw.Memory[M, K], b: lw.Memory[N, K], c: lw.Memory[M, N]):
    loop = lw.iterate(K, [lw.Register[M, N](0.0)])
    lw.write(loop(lambda acc: lw.mma(lw.read(a), lw.read(b), acc)), c)


TILES = [lw.WorkgroupConstraint(M, 64), lw.WorkgroupConstraint(N, 32), lw.TilingConstraint(K, 32)]
gemm = lw.kernel(TILES)(body)


def product(a, b, place, kernel=gemm):
    c = poisoned((len(a), len(b)), F32, place)
    kernel(a.to(place.device), b.to(place.device), c)
    return c.cpu()


def error(found, a, b):
    exact = a.double() @ b.double().T
    return ((found - exact).norm() / exact.norm()).item()


@contextlib.contextmanager
def precision(name):
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


@on_hopper
@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
def test_a_long_sum_is_as_accurate_as_torchs(place, draw):
    """Truncation in one running sum would make positive terms fall short by 4e-6."""
    a, b = draw(64, 2048), draw(32, 2048)
    assert error(product(a, b, place), a, b) <= 2 * error(a @ b.T, a, b)


@on_hopper
def test_the_pieces_hold_every_bit(place):
    a = torch.randn(64, 32) * 2.0 ** torch.randint(-110, 125, (64, 32))
    a[0, :4] = torch.tensor([LARGEST, -LARGEST, 2.0**-122 * (1 + 2.0**-23), 2.0**-145])
    assert_equal(product(a, torch.eye(32), place), a)
    assert_equal(product(torch.eye(32), a, place), a.T)


@on_hopper
def test_special_values_behave_as_in_float32(place):
    sizes = [0, 1, 1.001, 0.3, 1e-36, 2.0**-130, 3.3e30, 1.7e38, LARGEST, math.inf, math.nan]
    a = torch.zeros(2 * len(sizes) + 1, 32)
    a[:-1, 5] = torch.tensor([sign * x for x in sizes for sign in (1, -1)])
    a.view(torch.int32)[-1, 5] = 0x7F800001  # A NaN that truncation would make infinite.
    assert_equal(product(a, a, place), a[:, 5, None] * a[:, 5], rtol=3e-7, atol=2.0**-147)


@pytest.mark.parametrize(("dtype", "count"), [(F32, 6), (F16, 5), (BF16, 3)])
def test_a_widened_operand_has_fewer_pieces(dtype, count):
    a, b, c = torch.randn(64, 32), torch.randn(32, 32).to(dtype), torch.empty(64, 32)
    with lw.emulate("sm_90a") as launched:
        gemm(a, b, c)
    assert error(c, a, b) < 2e-7
    assert launched[0].stages["split_products"].count("mma(") == count


@pytest.mark.parametrize("place", ["sm_90a", full("sm_80"), full("sm_120"), *GPU], indirect=True)
def test_each_call_follows_torchs_setting(place):
    a, b = torch.randn(64, 96), torch.randn(32, 96)
    for name in ("highest", "high", "highest", "medium"):
        with precision(name):
            found = error(product(a, b, place), a, b)
        assert found < 3e-7 if name == "highest" else 1e-4 < found < 4e-4
    with precision("high"):
        a, b = (whole((n, 40), F32, place).cpu() for n in (70, 33))
        assert_equal(product(a, b, place), a @ b.T)


def test_an_operators_plan_follows_the_setting():
    matmul, a, b = lw.function(gemm, outputs={"c": "a"}), torch.randn(64, 96), torch.randn(32, 96)
    with lw.emulate("sm_90a"):
        before = matmul(a, b)
        with precision("high"):
            assert error(matmul(a, b), a, b) > 1e-4
        assert_equal(matmul(a, b), before)


def test_other_kernels_ignore_the_setting():
    exact, x = lw.kernel(TILES, exact=True)(body), torch.empty(64, 64)
    cases = (exact, x, "sm_90a"), (gemm, x.bfloat16(), "sm_90a"), (gemm, x, "sm_75")
    for kernel, given, target in cases:
        before = lw.compile(kernel, given, given, x.clone(), target=target)
        with precision("high"):
            assert lw.compile(kernel, given, given, x.clone(), target=target) is before
        assert ("mma" in before.stages["asm"].replace("lw_", "")) == (given.dtype == BF16)


@pytest.mark.full
@pytest.mark.parametrize(("then", "now"), [("high", "highest"), ("highest", "high")])
def test_compiled_and_saved_code_keeps_its_precision(tmp_path, then, now):
    a, b, c = torch.randn(64, 96), torch.randn(32, 96), torch.empty(64, 32)
    with precision(then):
        compiled = lw.compile(gemm, a, b, c, target="sm_90a")
    with precision(now), lw.emulate("sm_90a"):
        compiled.save(file := tmp_path / "gemm.vmfb")
        compiled(a, b, c)
    assert (error(c, a, b) > 1e-4) == (then == "high")
    saved = Artifact.from_bytes(file.read_bytes(), "").code.values()
    assert [b".tf32.tf32" in code for code in saved] == [then == "high"] * 2


@pytest.mark.full
@on_hopper
def test_attention(place):
    inputs = heads(1, 2, 150, 150, 40)
    assert_matches(lambda library, **x: library.attention(**x, causal=True), inputs, place)


@pytest.mark.full
def test_pieces_stay_clear_of_the_copies_that_are_under_way():
    """The causal loop has two copies, which share their rings."""
    q, k, v = heads(1, 1, 150, 150, 128).values()
    with lw.emulate("sm_80_a100"):
        found = ops.attention(q, k, v, causal=True)
    assert_equal(found, reference.attention(q, k, v, causal=True), atol=3e-6)


@pytest.mark.full
@pytest.mark.parametrize("target", ["sm_90a", "sm_80_a100"])
@pytest.mark.parametrize("size", [192, 256])
def test_both_passes_of_attention_multiply_alike(target, size):
    """Or a large score would differ from its row's maximum by more than `exp` can bear."""
    inputs = leaves(heads(1, 1, 70, 70, size) | {"bias": torch.randn(1, 1, 70, 70)}, "cpu")
    with lw.emulate(target) as launched:
        ops.attention(**inputs).sum().backward()
    kernels = [x for x in launched if x.name.startswith("attention")]
    assert len(kernels) >= 4
    assert [".bf16.bf16" in x.stages["asm"] for x in kernels] == [size <= 192] * len(kernels)
