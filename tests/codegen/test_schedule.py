"""The order of tiles and of stores, on Hopper's persistent grid above all."""

import re

import pytest
import torch
from conftest import Place, places
from fuzz.kept import UNUSED_RESULTS
from tensors import assert_equal, poisoned, whole

import lorawave as lw
from lorawave import jit, ops
from lorawave.codegen.abi import NO_COUNTER
from lorawave.codegen.gpu.emit import function
from lorawave.dispatch.plan import Rehearsal

B, M, N, K, P = lw.symbols("B M N K P")

CONSTRAINTS = [
    lw.WorkgroupConstraint(M, 64),
    lw.WorkgroupConstraint(B, 1),
    lw.TilingConstraint(K, 64),
]


@pytest.fixture(params=dict.fromkeys([*places(), "sm_90a"]))
def place(request):
    with Place(request.param).active() as chosen:
        yield chosen


@lw.kernel(CONSTRAINTS)
def triangular(a: lw.Memory[B, M, K], b: lw.Memory[N, K], c: lw.Memory[B, M, N], lower: bool):
    row, column = lw.self_index(M), lw.self_index(K)
    inside = column <= row if lower else column >= row

    @lw.iterate(K, init_args=[lw.Register[B, M, N, lw.f32](0.0)], where=inside)
    def total(acc):
        return lw.mma(lw.select(inside, lw.read(a), 0), lw.read(b), acc)

    lw.atomic_add(total, c)


@pytest.mark.parametrize("lower", [True, False])
def test_each_tile_of_an_uneven_grid_runs_once(place, lower):
    large = [(67, 320), (140, 448), (3, 6016)] if place.device == "cuda" else []
    for batch, length in [(1, 8), (1, 128), (2, 192), (5, 136), (4, 256), *large]:
        a, b = whole((batch, length, length), lw.bf16, place), whole((16, length), lw.bf16, place)
        c = torch.zeros(batch, length, 16, device=place.device)
        triangular(a, b, c, lower)
        assert_equal(c, (a.tril() if lower else a.triu()).float() @ b.float().T)


@lw.kernel(CONSTRAINTS)
def banded(
    a: lw.Memory[B, M, K],
    b: lw.Memory[N, K],
    c: lw.Memory[B, M, N],
    starts: lw.Memory[B, M],
    lower: bool,
):
    start, column = lw.read(starts), lw.self_index(K)
    below = column <= lw.self_index(M) if lower else True
    some, every = (column >= lw.cast(bound(start, M), lw.i64) for bound in (lw.min, lw.max))

    @lw.iterate(K, init_args=[lw.Register[B, M, N, lw.f32](0.0)], where=some & below)
    def total(acc):
        inside = (lw.shortcut(every) | (column >= start)) & below
        return lw.mma(lw.select(inside, lw.read(a), 0), lw.read(b), acc)

    lw.atomic_add(total, c)


@pytest.mark.parametrize(("lower", "dtype"), [(True, lw.i64), (False, lw.f32)], ids=str)
def test_each_tile_runs_once_if_data_decide_the_work(place, lower, dtype):
    large = [(67, 320), (140, 448), (3, 6016)] if place.device == "cuda" else []
    for batch, length in [(1, 8), (2, 192), (5, 136), *large]:
        a, b = whole((batch, length, length), lw.bf16, place), whole((16, length), lw.bf16, place)
        starts = torch.randint(-9, length, (batch, length), device=place.device).sort().values
        starts[0, 0], starts[-1, -1] = -(2**63), 2**63 - 1
        c = torch.zeros(batch, length, 16, device=place.device)
        banded(a, b, c, starts.to(dtype), lower)
        a = a * (torch.arange(length, device=place.device) >= starts[..., None])
        assert_equal(c, (a.tril() if lower else a).float() @ b.float().T)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the emulator runs no saved file")
@pytest.mark.parametrize("place", ["cuda"], indirect=True)
def test_a_saved_kernel_takes_such_tiles_in_turn(place, tmp_path):
    a, b = whole((5, 136, 136), lw.bf16, place), whole((16, 136), lw.bf16, place)
    c, starts = (torch.zeros(5, 136, *n, device=place.device) for n in ([16], []))
    compiled = lw.compile(banded, a, b, c, starts, True)
    compiled.save(tmp_path / "banded.vmfb")
    lw.load(tmp_path / "banded.vmfb")(a, b, c, starts + 70)
    a[..., :70] = 0
    assert_equal(c, a.tril().float() @ b.float().T)


@pytest.mark.parametrize("packed", [False, True])
def test_a_split_loop_does_not_hide_which_tiles_are_long(monkeypatch, tmp_path, packed):
    """Under a causal mask, later queries see more keys, and later keys fewer queries."""
    found = {}

    class Seen(Exception):
        pass

    def note(group, solution):
        program = solution.program
        found[program.name] = program.uneven, program.grows, solution.irregular
        raise Seen

    def lower(kernel, values):
        with pytest.raises(Seen):
            lw.compile(kernel, *values, target="sm_90a")

    monkeypatch.setenv("LORAWAVE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(function, "TileScheduler", note)
    q = torch.empty(1, 2, 300, 24, dtype=lw.bf16, requires_grad=True)
    token = jit.interceptor.set(lower)
    try:
        ids = torch.zeros(1, 300, dtype=lw.i32) if packed else None
        ops.attention(q, q, q, causal=True, segment_ids=ids).sum().backward()
    finally:
        jit.interceptor.reset(token)
    by_queries = dict.fromkeys(["attention", "attention_dq"], ("M", True, packed))
    assert found.items() >= (by_queries | {"attention_dkv": ("N", False, packed)}).items()


def test_the_flag_for_a_launch_without_a_counter_outlives_llvm():
    """The emulator runs the code from before LLVM, which knows the scratch memory's alignment."""
    a, b = torch.empty(2, 64, 64, dtype=lw.bf16), torch.empty(16, 64, dtype=lw.bf16)
    ptx = lw.compile(triangular, a, b, torch.empty(2, 64, 16), True, target="sm_90a").stages["asm"]
    masks = set(map(int, re.findall(r"and\.b64\s+%\w+, %\w+, (-?\d+);", ptx)))
    assert NO_COUNTER in masks and any(x < 0 and not x & NO_COUNTER for x in masks)


@lw.kernel(CONSTRAINTS)
def latest(a: lw.Memory[B, M, K], b: lw.Memory[N, K], c: lw.Memory[B, M, N]):
    @lw.iterate(K)
    def _():
        lw.write(lw.mma(lw.read(a), lw.read(b), lw.Register[B, M, N, lw.f32](0.0)), c)


def test_a_store_that_a_loop_repeats_leaves_its_last_value(place):
    a, b = whole((2, 72, 200), lw.bf16, place), whole((32, 200), lw.bf16, place)
    latest(a, b, c := poisoned((2, 72, 32), lw.f32, place))
    assert_equal(c, a[..., 192:].float() @ b[:, 192:].float().T)


@lw.kernel([lw.WorkgroupConstraint(M, 128), lw.TilingConstraint(B, 1), lw.TilingConstraint(K, 64)])
def around(a: lw.Memory[B, M, N], b: lw.Memory[M, K], d: lw.Memory[N, K], c: lw.Memory[B, M, N]):
    @lw.iterate(B)
    def _():
        before = lw.cast(lw.read(a), lw.f32)
        total = lw.iterate(K, [before])(lambda acc: lw.mma(lw.read(b), lw.read(d), acc))
        lw.write(total * lw.read(a, {B: B - 1 - lw.self_index(B)}), c)


def test_reads_on_both_sides_of_a_loop_share_slots_with_it(place):
    a, b, d = (whole(shape, lw.bf16, place) for shape in ((3, 72, 64), (72, 136), (64, 136)))
    around(a, b, d, c := poisoned(a.shape, lw.f32, place))
    assert_equal(c, (a + b.float() @ d.float().T) * a.flip(0))


@lw.kernel([lw.WorkgroupConstraint(M, 128), lw.TilingConstraint(K, 32)])
def twins(a: lw.Memory[M, K], b: lw.Memory[N, K], d: lw.Memory[N, K], c: lw.Memory[M, N]):
    @lw.iterate(K, [lw.Register[M, N, lw.f32](0.0)] * 2)
    def totals(first, second):
        return lw.mma(lw.read(a), lw.read(b), first), lw.mma(lw.read(a), lw.read(d), second)

    lw.write(totals[0] - totals[1], c)


def test_warp_groups_need_no_ping_pong_without_a_producer(place):
    a, b, d = (whole((rows, 67), lw.bf16, place) for rows in (72, 16, 16))  # Not aligned for TMA.
    twins(a, b, d, c := poisoned((72, 16), lw.f32, place))
    assert_equal(c, a.float() @ (b - d).float().T)


@lw.kernel([lw.WorkgroupConstraint(M, 128), lw.TilingConstraint(K, 64)])
def chained(a: lw.Memory[M, N], b: lw.Memory[K, N], d: lw.Memory[B, K, N], c: lw.Memory[M, N]):
    @lw.iterate(K, [lw.Register[M, N, lw.f32](0.0)] * 2)
    def totals(*sums):
        scores = lw.mma(lw.read(a), lw.read(b), lw.Register[M, K, lw.f32](0.0))
        weights = lw.cast(lw.clamp(scores, -2, 2), lw.bf16)
        return [lw.mma(weights, lw.read(d, {B: n}), x) for n, x in enumerate(sums)]

    lw.write(totals[0] - totals[1], c)


@pytest.mark.parametrize("length", [40, 200])
def test_several_products_may_run_a_step_behind(place, length):
    a, b, d = (whole(shape, lw.bf16, place) for shape in ((136, 16), (length, 16), (2, length, 16)))
    chained(a, b, d, c := poisoned((136, 16), lw.f32, place))
    assert_equal(c, (a.float() @ b.float().T).clamp(-2, 2) @ (d[0] - d[1]).float())


@lw.kernel(
    [lw.WorkgroupConstraint(M, 128), lw.WorkgroupConstraint(B, 1), lw.TilingConstraint(K, 64)]
)
def across(
    a: lw.Memory[B, M, N], b: lw.Memory[K, N], c: lw.Memory[P, B, K, N], first: int, adds: bool
):
    rows, seen = lw.read(a), lw.self_index(K) >= first + lw.self_index(M)

    @lw.iterate(K, where=seen)
    def _():
        scores = lw.mma(rows, lw.read(b), lw.Register[B, M, K, lw.f32](0.0))
        weights = lw.cast(lw.select(seen, lw.clamp(scores, -2, 2), 0), lw.bf16)
        store, place = (lw.atomic_add, {P: 0}) if adds else (lw.write, {P: lw.tile_index(M)})
        store(lw.mma(weights, rows, lw.Register[B, K, N, lw.f32](0.0)), c, place)


@pytest.mark.parametrize(("width", "adds"), [(32, True), (64, True), (128, False)])
def test_a_stored_product_across_warp_groups_may_run_a_step_behind(place, width, adds):
    a, b = whole((2, 300, width), lw.bf16, place), whole((200, width), lw.bf16, place)
    kernel = across.tuned(waves=8)
    for first in (-300, 0, 150, 200):  # Loops have from four steps to none.
        kernel(a, b, c := torch.zeros(3, 2, 200, width, device=place.device), first, adds)
        weights = (a.float() @ b.float().T).clamp(-2, 2).triu(first)
        assert_equal(c.sum(0), weights.mT @ a.float())
    stages = lw.compile(kernel, a, b, c, 0, adds, target="sm_90a").stages
    assert "take_over(" in stages["hand_over"] and "barrier(" not in stages["synchronize"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="only ptxas on a GPU shows this fault")
def test_unused_results_of_a_product_do_not_stand_in_for_constants():
    assert UNUSED_RESULTS.check("cuda") is None


@pytest.mark.skipif(not torch.cuda.is_available(), reason="only a real GPU's queues show this race")
@pytest.mark.parametrize("rank", [32, 256])
def test_a_slot_is_not_refilled_while_loads_from_it_wait_behind_scattered_stores(rank):
    shapes = (4096, 4096), (rank, 4096), (4096, rank), (4096, 4096)
    weight, a, b, grad = (torch.randn(shape, device="cuda").bfloat16() / 8 for shape in shapes)
    scale = torch.rand(4096, 64, 1, device="cuda") + 0.2
    leaves = [x.requires_grad_() for x in (a, b, -scale, 2 * scale)]

    def results():
        out = ops.asymmetric_quantize_lora(weight, (4096, 64, 64), *leaves, 0, 15, 16, 1e-16)
        return [out, *torch.autograd.grad(out, leaves, grad)]

    first = results()
    for _ in range(50):
        assert_equal(results(), first)


@lw.kernel([lw.WorkgroupConstraint(M, 64), lw.TilingConstraint(N, 64)])
def decaying(a: lw.Memory[M, K], b: lw.Memory[N, K], c: lw.Memory[M], watched: bool):
    rows = lw.read(a)

    @lw.iterate(N, init_args=[lw.Register[M, lw.f32](0.0)] * 2)
    def found(total, largest):
        product = lw.mma(rows, lw.read(b), lw.Register[M, N, lw.f32](0.0))
        total = total * 2 + lw.sum(product, N)
        return total, lw.maximum(largest, total) if watched else largest

    lw.write(found[0] + found[1], c)


@pytest.mark.parametrize("watched", [False, True])
def test_lanes_add_their_shares_of_a_sum_after_the_loop_unless_it_is_watched(place, watched):
    a, b = whole((70, 16), lw.bf16, place), whole((192, 16), lw.bf16, place)
    decaying(a, b, c := poisoned(70, lw.f32, place), watched)
    steps = (a.float() @ b.float().T).unflatten(1, (3, 64)).sum(2)
    totals = steps @ torch.tensor([[1.0, 2, 4], [0, 1, 2], [0, 0, 1]], device=place.device)
    assert_equal(c, totals[:, 2] + watched * totals.amax(1).relu())
    mlir = lw.compile(decaying, a, b, c, watched, target="sm_90a").stages["mlir"]
    in_loop = mlir.split("wgmma.commit_group")[-2]  # The last product is the ragged step's.
    assert (in_loop.count("shfl.sync.bfly") >= 4) == watched


def test_a_lone_warp_group_stages_its_results_in_less_room_to_let_a_second_in():
    q = torch.empty(1, 2, 256, 128, dtype=lw.bf16, requires_grad=True)
    with lw.emulate("sm_90a"), jit.intercepted(rehearsal := Rehearsal()):
        ops.attention(q, q, q, window=(20, 0))
    (kernel,) = (x for x in rehearsal.kernels if x.name == "attention_dkv")
    assert kernel.resources["threads"] == 256 and kernel.resources["shared_bytes"] < 113 << 10


@lw.kernel([lw.WorkgroupConstraint(M, 128), lw.TilingConstraint(N, 64)])
def some_rows(
    a: lw.Memory[M, K], b: lw.Memory[N, K], wanted: lw.Memory[M, lw.i1], c: lw.Memory[P, N, K]
):
    rows, kept = lw.read(a), lw.read(wanted)

    @lw.iterate(N)
    def _():
        tile = lw.mma(rows, lw.read(b), lw.Register[M, N](0.0)) + 1
        tile = lw.cast(lw.select(kept, tile, 0), a.dtype)
        lw.atomic_add(lw.mma(tile, rows, lw.Register[N, K](0.0)), c, {P: 0})


@pytest.mark.parametrize("hidden", [[], [3, 130, 199]], ids=str)
def test_rows_are_zeroed_after_rounding_and_only_where_some_are_hidden(place, hidden):
    a, b = (whole((n, 16), lw.bf16, place).clamp(-1, 1) for n in (200, 100))
    wanted = torch.ones(200, dtype=torch.bool, device=place.device)
    wanted[hidden] = False
    some_rows(a, b, wanted, c := torch.zeros(1, 100, 16, device=place.device))
    real = a[wanted].float()
    assert_equal(c[0], (real @ b.float().T + 1).T @ real)
    steps = lw.compile(some_rows, a, b, wanted, c, target="sm_90a").stages["fast_paths"]
    assert re.search(r"bf16\[M, N\] = usually", steps) and "f32[M, N] = select" not in steps


def test_a_factor_that_is_also_added_brings_no_padding_along(place):
    @lw.kernel([lw.WorkgroupConstraint(M, 64), lw.TilingConstraint(N, 64)])
    def both(a: lw.Memory[M, K], b: lw.Memory[N, K], c: lw.Memory[M, K], folded: lw.Memory[M, P]):
        rows = lw.read(a)

        @lw.iterate(N, [lw.Register[M, K](0.0)])
        def total(acc):
            tile = lw.cast(lw.mma(rows, lw.read(b), lw.Register[M, N](0.0)) + 1, a.dtype)
            lw.atomic_add(tile, folded, {P: lw.self_index(N) % 64})
            return lw.mma(tile, lw.read(b), acc)

        lw.write(total, c)

    a, b = (whole((n, 16), lw.bf16, place).clamp(-1, 1) for n in (70, 100))
    c, folded = (torch.zeros(70, n, device=place.device) for n in (16, 64))
    both(a, b, c, folded)
    tile = a.float() @ b.float().T + 1
    assert_equal(c, tile @ b.float())
    assert_equal(folded, torch.nn.functional.pad(tile, (0, 28)).view(70, 2, 64).sum(1))
