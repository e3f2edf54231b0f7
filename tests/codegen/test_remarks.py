"""Each remark names the line at fault, and goes away when its advice is taken."""

import linecache
import re

import pytest
import torch

import lorawave as lw
from lorawave.runtime import builds

M, N, K, P = lw.symbols("M N K P")
GRID = lw.WorkgroupConstraint(M, 128), lw.WorkgroupConstraint(N, 64), lw.TilingConstraint(K, 64)


def meta(*shape, dtype=lw.bf16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.fixture
def losses(monkeypatch):
    """Gives each remark after the first as its line's text and its message. IREE does not run."""
    monkeypatch.setattr(builds, "started", lambda *_: None)
    monkeypatch.setattr(lw.CompiledKernel, "resources", {"threads": 0})

    def losses(kernel, *arguments, target="sm_90a"):
        compiled = kernel._variant(*kernel._bind(arguments), target)
        found = [re.fullmatch(r"(.+?):(\d+): (.+)", x).groups() for x in compiled.remarks[1:]]
        return [f"{linecache.getline(file, int(n)).strip()} # {text}" for file, n, text in found]

    return losses


def assert_are(found, *patterns):
    assert len(found) == len(patterns), found
    for text, pattern in zip(found, patterns):
        assert re.search(pattern, text), text


@lw.kernel(GRID)
def gemm(
    a: lw.Memory[M, K], b: lw.Memory[N, K], c: lw.Memory[M, N], x: lw.Memory[M], way: lw.Const
):
    start = 0
    if way == "start from a tile":
        start = lw.min(lw.read(x))
    if way == "start from a matrix":
        start = lw.min(lw.read(x) + lw.self_index(N))
    if way == "start from a scalar":
        start = lw.read(x, {M: lw.min(lw.self_index(M))})

    @lw.iterate(K, init_args=[lw.Register[M, N, lw.f32](0.0)], start=start)
    def total(acc):
        left = lw.read(a, {M: lw.read(x)}) if way == "gather" else lw.read(a)
        if way == "scale":
            left = left * lw.read(x)
        if way == "scale and cast":
            left = lw.cast(left * lw.read(x), lw.bf16)
        return lw.mma(left, lw.read(b), acc)

    lw.write(total, c)


def operands(way=None, x=lw.i32, depth=256, dtype=lw.bf16):
    a = meta(256, depth, dtype=dtype)
    return a, a, meta(256, 256, dtype=lw.f32), meta(256, dtype=x), way


@pytest.mark.parametrize("target", ["cpu", "sm_80", "sm_90a", "gfx942", "trn2", "interpreter"])
def test_a_plain_product_loses_nothing(losses, target):
    assert losses(gemm, *operands(), target=target) == []


def test_only_a_bound_from_a_matrix_loses_tma(losses):
    found = losses(gemm, *operands("start from a matrix"))
    assert_are(found, r"start = lw.min\(.* # No TMA for 'a', 'b': .* reductions over one axis")
    assert losses(gemm, *operands("start from a tile")) == []
    assert losses(gemm, *operands("start from a scalar")) == []


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942"])
def test_a_float32_scale_loses_the_tensor_cores(losses, target):
    found = losses(gemm, *operands("scale", lw.f32), target=target)
    loss = "Slow product" if target == "sm_90a" else "No tensor cores"
    assert_are(found, rf"lw.mma.* # {loss}: 'a' is bf16, .* lw.cast\(x, lw.bf16\)")
    assert losses(gemm, *operands("scale and cast", lw.f32), target=target) == []
    found = losses(gemm, *operands(dtype=lw.f32), target=target)
    assert_are(found, *["No tensor cores: the operands are f32"] * (target != "sm_90a"))


@pytest.mark.parametrize(("target", "loss"), [("sm_90a", "No TMA"), ("sm_80", "No overlap")])
def test_operands_that_hardware_cannot_copy(losses, target, loss):
    found = losses(gemm, *operands("gather"), target=target)
    assert_are(found, rf"lw.read\(a, .* # {loss} .*'a'.*: the read is no rectangle")
    found = losses(gemm, *operands(depth=251), target=target)
    assert_are(found, *(f"{loss} .*'{x}'.* Pad K to a multiple of 8" for x in "ab"))


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_one_stage_has_no_overlap(losses, target):
    found = losses(gemm.tuned(stages=1), *operands(), target=target)
    assert found and all(re.search("No overlap of read.*: stages is 1", x) for x in found)


@lw.kernel([lw.WorkgroupConstraint(M, 2048)])
def shift(x: lw.Memory[N], out: lw.Memory[M], by: int, index: lw.Const):
    lw.write(lw.read(x, {N: index(lw.self_index(M), by)}), out)


@pytest.mark.parametrize(
    ("index", "x", "reason"),
    [
        (lambda i, by: i + 4 * by, torch.empty(64), None),
        (lambda i, by: i + by, torch.empty(64), "its tiles may start anywhere along N"),
        (lambda i, by: 3 * i, torch.empty(64), "neighbours in the tile are no neighbours along N"),
        (lambda i, by: i, torch.empty(128)[::2], "no dimension of it has stride 1"),
        (lambda i, by: i, torch.empty(65)[1:], None),
    ],
)
def test_scalar_accesses_are_those_in_the_code(index, x, reason):
    compiled = lw.compile(shift, x, torch.empty(64), 1, index, target="sm_80")
    expected = [f"Scalar accesses to 'x': {reason}"] if reason else []
    assert_are(compiled.remarks[1:], *expected)
    assert bool(re.search(r"ld\.global\S*\.v4", compiled.stages["asm"])) == (reason is None)


def test_the_cpu_minds_gathers_but_not_alignment(losses):
    x, out = torch.empty(65)[1:], torch.empty(64)
    assert losses(shift, x, out, 1, lambda i, by: i + by, target="cpu") == []
    assert_are(losses(shift, x, out, 1, lambda i, by: 3 * i, target="cpu"), "Scalar accesses")


@lw.kernel([lw.WorkgroupConstraint(M, 32), lw.TilingConstraint(N, 32)])
def lower_sums(x: lw.Memory[M, N], out: lw.Memory[M], way: lw.Const):
    below = lw.self_index(M) >= lw.self_index(N)
    curved = lw.self_index(M) * lw.self_index(M) >= lw.self_index(N)
    low, high = (lw.cast(bound(lw.read(x, {N: 0}), M), lw.i64) for bound in (lw.min, lw.max))
    where = {"linear": below, "curved": curved, "both": below & curved}
    where |= {"any i64": lw.self_index(N) < high, "two of them": low < high}
    where = where.get(way)

    @lw.iterate(N, init_args=[lw.Register[M](0.0)], where=where)
    def total(acc):
        return acc + lw.sum(lw.select(below & curved, lw.read(x), 0.0), N)

    lw.write(total, out)


@pytest.mark.parametrize("target", ["cpu", "sm_80", "trn2"])
@pytest.mark.parametrize(
    ("way", "expected"),
    [
        ("linear", []),
        ("any i64", []),
        ("two of them", ["low < high.* # No tile skipping: .* overflow"]),
        ("curved", ["^curved = .* # No tile skipping by where="]),
        ("both", ["^curved = .* # No tile skipping by this part of where="]),
        ("no where", [r"lw.select.* # No tile skipping: .* as where="]),
    ],
)
def test_tile_skipping(losses, target, way, expected):
    x, out = meta(64, 64, dtype=lw.f32), meta(64, dtype=lw.f32)
    assert_are(losses(lower_sums, x, out, way, target=target), *expected)


@lw.kernel([lw.WorkgroupConstraint(M, 64), lw.TilingConstraint(N, 64)])
def chain(
    q: lw.Memory[M, K],
    k: lw.Memory[N, K],
    v: lw.Memory[N, P],
    out: lw.Memory[M, P],
    weights: lw.Memory[M, N],
    sums: lw.Memory[N, K],
):
    @lw.iterate(N, init_args=[lw.Register[M, P, lw.f32](0.0)])
    def total(acc):
        s = lw.mma(lw.read(q), lw.read(k), lw.Register[M, N, lw.f32](0.0))
        p = lw.cast(lw.exp(s), lw.bf16)
        if weights is not None:
            lw.write(p, weights)
        if sums is not None:
            lw.atomic_add(lw.mma(p, lw.read(q), lw.Register[N, K, lw.f32](0.0)), sums)
        return lw.mma(p, lw.read(v), acc)

    lw.write(lw.cast(total, lw.bf16), out)


def test_products_that_cannot_overlap_and_layouts_that_differ(losses):
    x = meta(64, 64)
    assert losses(chain, x, x, x, x, None, None) == []
    found = losses(chain, x, x, x, x, x, None)
    assert_are(found, r"lw.read\(v\).* # No overlap of this product .* no store")
    found = losses(chain, x, x, x, x, None, meta(64, 64, dtype=lw.f32), target="sm_80")
    conversion = r"lw.mma\(p, lw.read\(q\).* # Layout conversion: this bf16\[M, N\] goes"
    assert_are(found, conversion, "Scalar accesses to 'sums': each is an atomic addition")


@lw.kernel([lw.WorkgroupConstraint(M), lw.TilingConstraint(K, 1)])
def sums(x: lw.Memory[K, M, N], out: lw.Memory[M, N]):
    @lw.iterate(K, init_args=[lw.Register[M, N, lw.f32](0.0)])
    def total(acc):
        return acc + lw.sum(lw.read(x), K)

    lw.write(total, out)


def test_spills_are_measured_or_else_foreseen(losses, monkeypatch):
    arguments = meta(2, 512, 256, dtype=lw.f32), meta(512, 256, dtype=lw.f32)
    assert losses(sums, *arguments, target="sm_80") == []
    found = losses(sums.tuned({M: 512}), *arguments, target="sm_80")
    assert_are(found, "Spills: the carried values alone need 128 registers .* smaller tiles")
    monkeypatch.setattr(lw.CompiledKernel, "resources", {"threads": 0, "spill_bytes": 24})
    found = losses(gemm.tuned(), *operands(), target="gfx942")
    assert_are(found, r"lw.mma.* # Spills: 24 bytes for each thread")


def test_the_first_gives_tiles_and_grid_from_a_warm_cache_too():
    expected = (
        f"{__file__}:{gemm._definition.location.line}: Tiles: K = 64, M = 128, N = 64. Grid: "
        "ceil(M / 128) x ceil(N / 64) workgroups, of 384 threads. It is persistent"
    )
    for _ in range(2):
        builds.known.clear()
        (remark,) = lw.compile(gemm.tuned(), *operands(), target="sm_90a").remarks
        assert remark.startswith(expected)
