"""NKI's device loops, and how two cores share them."""

import math
import runpy
from pathlib import Path

import pytest
import torch

import lorawave as lw
from lorawave import check, ops
from lorawave.dsl.errors import EmulationError
from lorawave.runtime import nki

M, N, R = lw.symbols("M N R")
COUNTS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "nki_counts.py"))
full = pytest.mark.full


@pytest.fixture(params=[1, 2], ids="{} cores".format)
def costs(request, monkeypatch):
    """Emulates trn2, and gives each kernel's name and counts."""
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", str(request.param))
    with lw.emulate("trn2"), nki.counting() as kernels:
        yield kernels


def whole(*shape):
    return torch.randint(-3, 4, shape).float()


# Sizes


@pytest.mark.parametrize(
    "job",
    [
        pytest.param(job, marks=() if job == "Causal attention" else full)
        for job in COUNTS["real_jobs"](1, 128, 4)
    ],
)
def test_programs_do_not_grow_with_batch_tokens_or_heads(job):
    """The kernels of a layer's half differ by the edges of their slabs and their widths."""
    small, *others = (
        COUNTS["program_sizes"](COUNTS["real_jobs"](*sizes)[job]) for sizes in COUNTS["REAL_SIZES"]
    )
    assert len(small) >= 4 and all(0 < size < 2000 for _, size in small)
    for sizes in others:
        assert [name for name, _ in sizes] == [name for name, _ in small]
        assert all(large[1] <= own[1] for large, own in zip(sizes, small))
        assert sizes == small or "half" in job


# Bounds and edges


def test_a_bound_from_memory_skips_steps(costs):
    @lw.kernel([lw.WorkgroupConstraint(M, 1), lw.TilingConstraint(N, 16)])
    def spans(x: lw.Memory[M, N], ends: lw.Memory[M, R], out: lw.Memory[M]):
        start, stop = (lw.sum(lw.read(ends, {R: n}), M) for n in (0, 1))

        @lw.iterate(N, [lw.Register[M](0)], start=start, stop=stop)
        def total(acc):
            return acc + lw.sum(lw.read(x), N) + 1

        lw.write(total, out)

    ends = torch.tensor([[0, 0], [5, 21], [900, 2**40], [-(2**40), 3], [500, 100]])
    spans(x := whole(5, 1000), ends, out := torch.empty(5))
    steps = torch.tensor([0, 2, 7, 1, 0])
    sums = torch.stack([row[a:b].sum() for row, (a, b) in zip(x, ends.clamp(0, 1000))])
    assert torch.equal(out, sums + steps)
    assert costs[0][1].hbm_read_bytes < x.nbytes / 10


@full
def test_packed_attention_skips_the_other_documents(costs):
    q, k, v = torch.randn(3, 1, 2, 512, 16).bfloat16()
    for documents in (1, 4):
        ops.attention(q, k, v, segment_ids=torch.arange(512)[None] * documents // 512)
    one, four = (cost.matmul_flops for name, cost in costs if name == "attention")
    assert four * 4 == one


@full
def test_ignored_tokens_save_work(costs):
    x, weight = torch.randn(1024, 512).bfloat16(), torch.randn(512, 512).bfloat16()
    for counted in (1024, 256):
        ops.linear_cross_entropy(x, weight, torch.where(torch.arange(1024) < counted, 3, -100))
    every, few = (cost for name, cost in costs if name == "loss_exponentials")
    assert few.matmul_flops * 4 == every.matmul_flops == 2 * 1024 * 512 * 512


@pytest.mark.parametrize("stride", [1, 3, 8, 16])
def test_windows_that_cross_both_ends_of_a_memory(costs, stride):
    @lw.kernel([lw.WorkgroupConstraint(M, 1)])
    def windows(x: lw.Memory[R], out: lw.Memory[M, N], back: lw.Memory[R], shift: int):
        place = lw.self_index(M) * stride + lw.self_index(N) + shift
        lw.write(lw.read(x, {R: place}), out)
        lw.atomic_add(lw.Register[M, N](1.0), back, {R: place})

    x, out, back = whole(37), torch.full((7, 20), math.nan), torch.ones(37)
    windows(x, out, back, -25)
    place = torch.arange(7)[:, None] * stride + torch.arange(20) - 25
    inside = (place >= 0) & (place < 37)
    assert torch.equal(out, torch.where(inside, x[place.clamp(0, 36)], 0))
    assert torch.equal(back, 1.0 + place[inside].bincount(minlength=37))


@pytest.mark.parametrize("length", [5, 16, 24])
def test_slabs_of_any_length_write_only_their_own_columns(costs, length):
    @lw.kernel([lw.WorkgroupConstraint(R, 1), lw.TilingConstraint(N, 16)])
    def number(grid: lw.Memory[R], out: lw.Memory[M, N], length: int):
        slab = lw.sum(lw.self_index(R), R)

        @lw.iterate(N, start=slab * length, stop=slab * length + length)
        def _():
            lw.write(lw.read(out) + lw.cast(slab, lw.f32), out)

    number(torch.empty(3), out := torch.ones(2, 60), length)
    slab = torch.arange(60) // length
    assert torch.equal(out, (1.0 + slab * (slab < 3)).expand(2, 60))
    with pytest.raises(EmulationError, match=r"bound reaches 2\*\*30"):
        number(torch.empty(9), out, 2**27)


def test_a_bound_in_units_of_positions_stays_in_registers(costs):
    @lw.kernel([lw.WorkgroupConstraint(R, 1), lw.TilingConstraint(N, 16)])
    def sums(x: lw.Memory[N], out: lw.Memory[R], length: int, unit: lw.Const):
        slab, units = lw.sum(lw.self_index(R), R), length // unit
        bounds = {"start": slab * units * unit, "stop": (slab + 1) * units * unit}

        @lw.iterate(N, [lw.Register[R](0)], **bounds)
        def total(acc):
            return acc + lw.sum(lw.read(x), N)

        lw.write(total, out)

    for unit in (1, 8):
        sums(x := whole(72), out := torch.empty(3), 24, unit)
        assert torch.equal(out, x.view(3, 24).sum(1))
    plain, in_units = (counts.program_size for _, counts in costs)
    assert in_units < 1.5 * plain


def test_carried_values_may_change_places(costs):
    @lw.kernel([lw.WorkgroupConstraint(M, 2), lw.TilingConstraint(N, 1)])
    def fibonacci(x: lw.Memory[M, N], out: lw.Memory[M]):
        @lw.iterate(N, [lw.Register[M](0), lw.Register[M](1), lw.Register[M](5)])
        def last(a, b, c):
            return b, a + b + lw.sum(lw.read(x), N), a

        lw.write(last[0] * 100 + last[2], out)

    fibonacci(torch.zeros(3, 10), out := torch.empty(3))
    assert out.tolist() == [5534] * 3


# Two cores


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.int64], ids=str)
def test_all_workgroups_add_to_one_place(costs, dtype):
    @lw.kernel([lw.WorkgroupConstraint(M, 4)])
    def columns(x: lw.Memory[M, N], sums: lw.Memory[N]):
        lw.atomic_add(lw.sum(lw.read(x), M), sums)

    x = (whole(19, 5).long() * (1 if dtype.is_floating_point else 2**25 + 1)).to(dtype)
    columns(x, sums := torch.ones(5, dtype=dtype))
    assert torch.equal(sums, 1 + x.sum(0, dtype=dtype))


def test_a_bound_that_the_other_core_cannot_compute(costs):
    @lw.kernel([lw.WorkgroupConstraint(M, 1), lw.TilingConstraint(N, 2)])
    def countdown(x: lw.Memory[M, N], counts: lw.Memory[M]):
        @lw.iterate(N, [lw.Register[M, lw.i64](0)], stop=lw.sum(lw.read(counts), M))
        def total(acc):
            return acc + lw.sum(lw.read(x), N)

        lw.write(total, counts)

    x, counts = whole(3, 9).int(), torch.tensor([9, 0, 3]).int()
    expected = [row[:n].sum().item() for row, n in zip(x, counts)]
    countdown(x, counts)
    assert counts.tolist() == expected


def test_an_update_in_place_leaves_the_next_workgroups_elements_alone(costs):
    @lw.kernel([lw.WorkgroupConstraint(N, 8), lw.WorkgroupConstraint(M, 1)])
    def double(x: lw.Memory[R], keep: lw.Memory[M, N]):
        place = {R: lw.self_index(M) * N + lw.self_index(N)}
        lw.write(lw.read(x, place) * 2, x, place, mask=lw.read(keep))

    before, keep = whole(4 * 5), torch.rand(4, 5) < 0.5
    double(x := before.clone(), keep)
    assert torch.equal(x, before * (1 + keep.flatten()))


def flops_by_core(monkeypatch, cores, job):
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", str(cores))
    kernels = job().kernels
    return [[core.matmul_flops for core in cost.cores] for _, cost in kernels if cost.matmul_flops]


@pytest.mark.parametrize(
    "job",
    [
        pytest.param(lambda: COUNTS["attention"](1280, 16, heads=1), id="one causal head"),
        pytest.param(lambda: COUNTS["attention"](384, 16, t5=True), id="two heads", marks=full),
        pytest.param(lambda: COUNTS["attention"](2048, heads=3), id="three heads", marks=full),
        pytest.param(lambda: COUNTS["lora"](1024, 1024, dropout_p=0.1), id="LoRA", marks=full),
    ],
)
def test_each_core_takes_at_least_45_percent_off_the_other(monkeypatch, job):
    """Steps that a core takes only to keep up with the other count against it."""
    alone, shared = (flops_by_core(monkeypatch, cores, job) for cores in (1, 2))
    assert len(alone) == len(shared) >= 3
    assert all(max(both) <= 0.55 * one for (one,), both in zip(alone, shared))


@full
@pytest.mark.parametrize("case", check.cases(), ids=lambda case: case.name)
def test_operators_are_right_on_one_core(monkeypatch, case):
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "1")
    with lw.emulate("trn2"), nki.counting() as kernels:
        assert [row for row in check.run(case, "cpu") if not row.passed] == []
    assert {len(cost.cores) for _, cost in kernels} == {1}
