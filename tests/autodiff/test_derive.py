"""What is derived, against torch's autograd in float64, and what is refused."""

import math

import pytest
import torch
from torch.testing import assert_close

import lorawave as lw
from lorawave import Memory, Register, TilingConstraint, WorkgroupConstraint
from lorawave.check import deterministic
from lorawave.dispatch import poisoned
from lorawave.dsl.errors import DerivativeError

B, G, H, K, M, N, T, BLOCK = lw.symbols("B G H K M N T BLOCK")
ROWS = [WorkgroupConstraint(M)]
LOOPED = [WorkgroupConstraint(M), TilingConstraint(N)]


def check(kernel, twin, *inputs, outputs=None, **options):
    """Gives the graphs of the kernels that ran."""
    function = lw.function(kernel, outputs or {"y": lw.f32})
    found = []
    for call, dtype in ((lambda *x: function(*x, **options), lw.f32), (twin, torch.float64)):
        given = [
            x.to(dtype).detach().requires_grad_() if x.is_floating_point() else x for x in inputs
        ]
        with lw.emulate("interpreter") as launched, poisoned():
            y = call(*given)
            grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
            grads = torch.autograd.grad(y, [x for x in given if x.requires_grad], grad)
        found.append(([y, *grads], [x.stages["graph"] for x in launched]))
    assert_close(found[0][0], found[1][0], rtol=1e-4, atol=1e-4, check_dtype=False)
    return found[0][1]


def by_row(body, constraints=LOOPED):
    @lw.kernel(constraints)
    def rows(x: Memory[M, N], y: Memory[M]):
        lw.write(body(lambda: lw.read(x)), y)

    return rows


def welford(x):
    @lw.iterate(N, [Register[M](0.0)] * 3)
    def moments(count, mean, spread):
        n = lw.sum(Register[M, N](1.0), N)
        own = lw.sum(x(), N) / n
        step, both = own - mean, count + n
        spread += lw.sum((x() - own) ** 2, N) + step * step * count * n / both
        return both, mean + step * n / both, spread

    return moments[2] / N


@pytest.mark.parametrize("tile", [None, 16])
def test_a_running_variance(tile):
    kernel = by_row(welford, [WorkgroupConstraint(M), TilingConstraint(N, tile)])
    check(kernel, lambda x: x.var(1, correction=0), torch.randn(5, 70))


def test_a_tile_carried_along_its_own_axis():
    def body(x):
        return lw.sqrt(
            lw.sum(lw.iterate(N, [Register[M, N](0.0)], start=3)(lambda acc: acc + x() ** 2), N)
        )

    check(by_row(body), lambda x: x[:, 3:].norm(dim=1), torch.randn(5, 70))


def test_a_value_that_differs_with_the_tiles_is_not_saved():
    def body(x):
        @lw.iterate(N, [Register[M](0.0)] * 2)
        def sums(total, steps):
            return total + lw.sum(x(), N) + 1, steps + 1

        return lw.tanh((sums[0] - sums[1]) / 9)

    forward, *_ = check(by_row(body), lambda x: (x.sum(1) / 9).tanh(), torch.randn(5, 700))
    assert "saved" not in forward


@pytest.mark.parametrize("backwards", [False, True])
def test_running_sums(backwards):
    @lw.kernel(ROWS)
    def running(x: Memory[M, N], y: Memory[M, N]):
        value = lw.read(x)
        lw.write(lw.cumsum(value * value, N, reverse=backwards) * lw.argmax(value, N), y)

    def twin(x):
        flipped = [1] * backwards
        return (x * x).flip(flipped).cumsum(1).flip(flipped) * x.argmax(1, True)

    check(running, twin, torch.randn(5, 11))


def online(x, power, scale, guard=lambda top: top, first=-math.inf):
    @lw.iterate(N, [Register[M](first), Register[M](0.0)])
    def rows(top, total):
        new_top = lw.maximum(top, lw.max(x(), N))
        shift = guard(new_top)
        return new_top, total * power((top - shift) * scale) + lw.sum(
            power((x() - shift) * scale), N
        )

    return rows


def in_base_two(x):
    top, total = online(x, lw.exp2, math.log2(math.e))
    return top + lw.log2(total) * math.log(2)


def guarded(x):
    top, total = online(x, lw.exp, 1.0, lambda top: lw.select(top == -math.inf, 0, top))
    return lw.select(total > 0, top + lw.log(total), 0)


def from_a_finite_start(x):
    top, total = online(x, lw.exp, 1.0, first=-1e30)
    return lw.log(total) + top


def with_a_scale_from_a_size(x):
    scale = lw.cast(N, lw.f32) / 70
    top, total = online(x, lw.exp, scale)
    return (top * scale + lw.log(total)) / scale


@pytest.mark.parametrize(
    "body", [in_base_two, guarded, from_a_finite_start, with_a_scale_from_a_size]
)
def test_a_maximum_that_cancels_gets_no_gradient(body):
    _, backward = check(by_row(body), lambda x: x.logsumexp(1), torch.randn(5, 70))
    assert "iterate" not in backward and "[M, N] = eq(" not in backward


@pytest.mark.parametrize("factor", [0, 0.999, 2])
def test_a_maximum_that_does_not_cancel_gets_one(factor):
    def body(x):
        top, total = online(x, lw.exp, 1.0)
        return factor * top + lw.log(total)

    check(by_row(body), lambda x: x.logsumexp(1) + (factor - 1) * x.amax(1), 3 * torch.randn(5, 70))


def test_held_rows_stay_whole_and_their_weights_get_workgroups():
    @lw.kernel(ROWS)
    def softmax(x: Memory[M, N], w: Memory[N], y: Memory[M, N]):
        weight = lw.exp(lw.read(x) - lw.max(lw.read(x), N))
        lw.write(weight / lw.sum(weight, N) * lw.read(w), y)

    _, *graphs = check(softmax, lambda x, w: x.softmax(1) * w, torch.randn(9, 30), torch.randn(30))
    assert sorted("atomic_add" in x for x in graphs) == [False, True]
    assert not any("iterate" in x for x in graphs)


def test_the_best_of_products_is_found_once():
    @lw.kernel(LOOPED)
    def best(q: Memory[M, K], k: Memory[N, K], y: Memory[M]):
        @lw.iterate(N, [Register[M](-math.inf)])
        def top(acc):
            return lw.maximum(acc, lw.max(lw.mma(lw.read(q), lw.read(k), Register[M, N](0)), N))

        lw.write(top, y)

    graphs = check(best, lambda q, k: (q @ k.T).amax(1), torch.randn(9, 8), torch.randn(70, 8))
    assert sum("f32[M, N] = mma(" in x for x in graphs[1:]) == 1


def test_what_bounds_and_masks_hide_may_hold_anything():
    @lw.kernel(LOOPED)
    def hidden(x: Memory[M, N], y: Memory[M]):
        @lw.iterate(N, [Register[M](0.0)], start=2, stop=N - 1)
        def total(acc):
            return acc + lw.sum(lw.select(lw.read(x) > 0, lw.sqrt(lw.read(x)), 0), N)

        lw.write(total, y)

    x = torch.tensor([[math.nan, math.inf, 4, -1, 0, 1, math.nan]], requires_grad=True)
    with lw.emulate("interpreter"):
        lw.function(hidden, {"y": "x"})(x).backward(torch.ones(1))
    assert x.grad.tolist() == [[0, 0, 0.25, 0, 0, 0.5, 0]]


def test_bounds_from_the_tile_let_both_kernels_skip():
    @lw.kernel(LOOPED)
    def lower(a: Memory[M, K], b: Memory[N, K], y: Memory[M]):
        @lw.iterate(N, [Register[M](0.0)], stop=lw.max(lw.self_index(M), M) + 1)
        def total(acc):
            score = lw.tanh(lw.mma(lw.read(a), lw.read(b), Register[M, N](0)))
            return acc + lw.sum(lw.select(lw.self_index(N) <= lw.self_index(M), score, 0), N)

        lw.write(total, y)

    inputs = torch.randn(70, 4), torch.randn(90, 4)
    graphs = check(lower, lambda a, b: (a @ b.T).tanh().tril().sum(1), *inputs)
    assert ["matters" in x for x in graphs[-2:]] == [True, True]


@lw.kernel(LOOPED)
def windows(a: Memory[M, K], b: Memory[N, K], starts: Memory[M], y: Memory[M]):
    start, column = lw.read(starts), lw.self_index(N)
    near = (column >= lw.min(start, M)) & (column < lw.max(start, M) + 9)

    @lw.iterate(N, [Register[M](0.0)], where=near)
    def total(acc):
        score = lw.tanh(lw.mma(lw.read(a), lw.read(b), Register[M, N](0)))
        return acc + lw.sum(lw.select((column >= start) & (column < start + 9), score, 0), N)

    lw.write(total, y)


def window_inputs():
    return torch.randn(200, 16), torch.randn(300, 16), torch.arange(200) // 3 * 4


def test_bounds_from_memory_are_turned_round():
    def twin(a, b, starts):
        place = torch.arange(300) - starts[:, None]
        return ((a @ b.T).tanh() * ((place >= 0) & (place < 9))).sum(1)

    graphs = check(windows, twin, *window_inputs())
    (by_column,) = (x for x in graphs if x.startswith("kernel windows_db"))
    assert by_column.count("matters") == 2


@pytest.mark.full
def test_turned_bounds_skip_tiles_and_keep_tma():
    a, b, starts = window_inputs()
    with lw.emulate("interpreter"):
        launches = lw.function(windows, {"y": "a"}).launches(
            a.bfloat16(), b.bfloat16().requires_grad_(), starts
        )
    compiled = lw.compile(launches[-1][0], *launches[-1][1], target="sm_90a")
    assert compiled.name == "windows_db" and "Data decide the work" in compiled.remarks[0]
    assert not [x for x in compiled.remarks if "No TMA" in x or "No tile skipping" in x]


def test_a_scale_for_each_tile():
    @lw.kernel([WorkgroupConstraint(M), WorkgroupConstraint(N, 8)])
    def normalized(x: Memory[M, N], y: Memory[M, N]):
        lw.write(lw.read(x) / lw.max(abs(lw.read(x)), N), y)

    def twin(x):
        return torch.cat([part / part.abs().amax(1, True) for part in x.split(8, 1)], 1)

    check(normalized, twin, torch.randn(5, 21))


@pytest.mark.parametrize("by_hand", [False, True])
def test_an_expert_for_each_tile(by_hand):
    tile = WorkgroupConstraint(M, 16 if by_hand else BLOCK)

    @lw.kernel([tile, WorkgroupConstraint(N), TilingConstraint(K)])
    def experts(x: Memory[M, K], w: Memory[G, N, K], ids: Memory[T], y: Memory[M, N]):
        number = lw.min(lw.self_index(M), M) // 16 if by_hand else lw.tile_index(M)
        own = {G: lw.read(ids, {T: number})}

        @lw.iterate(K, [Register[M, N](0.0)])
        def total(acc):
            return lw.mma(lw.read(x), lw.read(w, own), acc)

        lw.write(lw.tanh(total), y)

    def twin(x, w, ids):
        return torch.einsum("mk,mnk->mn", x, w[ids[torch.arange(40) // 16]]).tanh()

    inputs = torch.randn(40, 9), torch.randn(3, 7, 9), torch.tensor([2, 0, 2])
    check(experts if by_hand else experts.tuned({BLOCK: 16}), twin, *inputs)


def test_heads_that_share_their_keys():
    @lw.kernel([*LOOPED, WorkgroupConstraint(H, 1)])
    def shared(q: Memory[H, M, K], k: Memory[G, N, K], y: Memory[H, M]):
        @lw.iterate(N, [Register[H, M](0.0)])
        def total(acc):
            key = lw.read(k, {G: lw.self_index(H) // (H // G)})
            return acc + lw.sum(lw.tanh(lw.mma(lw.read(q), key, Register[H, M, N](0))), N)

        lw.write(total, y)

    def twin(q, k):
        return (q @ k.repeat_interleave(3, 0).mT).tanh().sum(2)

    inputs = torch.randn(6, 9, 4), torch.randn(2, 11, 4)
    check(shared, twin, *inputs)
    with deterministic():
        assert not any("atomic_add" in x for x in check(shared, twin, *inputs))


def test_a_split_kernel():
    @lw.kernel([*LOOPED])
    def weighed(x: Memory[M, N], w: Memory[N], y: Memory[M]):
        @lw.iterate(N, [Register[M](0.0)])
        def total(acc):
            return acc + lw.sum(lw.read(x) * lw.read(w) * lw.self_index(N), N)

        lw.write(total * total, y)

    def twin(x, w):
        return (x * w * torch.arange(15).view(3, 5)).sum((1, 2)) ** 2

    check(weighed.split(N, H), twin, torch.randn(4, 3, 5) / 9, torch.randn(3, 5))


def test_pairs_need_no_record_of_what_was_written():
    @lw.kernel(ROWS)
    def swapped(x: Memory[M, N // 2], y: Memory[M, N]):
        value, pair = lw.read(x), 2 * lw.self_index(N // 2)
        lw.write(lw.sin(value), y, {N: pair})
        lw.write(lw.cos(value), y, {N: pair + 1})

    def twin(x):
        return torch.stack([x.sin(), x.cos()], 2).flatten(1)

    assert len(check(swapped, twin, torch.randn(5, 4), sizes={N: 8})) == 2


def test_a_later_write_takes_the_gradient():
    @lw.kernel(ROWS)
    def patched(x: Memory[M, N], z: Memory[M], y: Memory[M, N]):
        lw.atomic_add(lw.read(x), y)
        lw.write(lw.read(x) ** 2, y, mask=lw.self_index(N) < 3)
        lw.write(lw.read(z), y, {N: lw.self_index(M)})
        lw.atomic_add(lw.read(z), y)

    def twin(x, z):
        y = torch.where(torch.arange(6) < 3, x**2, x)
        return torch.where(torch.eye(5, 6) > 0, z[:, None], y) + z[:, None]

    check(patched, twin, torch.randn(5, 6), torch.randn(5))


def test_float8_operands():
    @lw.kernel(ROWS)
    def rounded(a: Memory[M, K], b: Memory[N, K], y: Memory[M, N]):
        operands = (lw.cast(lw.read(x), lw.f8e4m3) for x in (a, b))
        lw.write(lw.mma(*operands, Register[M, N](0)), y)

    a, b = (torch.randn(n, 16, requires_grad=True) for n in (5, 7))
    with lw.emulate("interpreter"):
        lw.function(rounded, {"y": "a"})(a, b).sum().backward()
    assert_close(a.grad, b.to(lw.f8e4m3).float().sum(0).expand_as(a))


@pytest.mark.parametrize("dtype", [lw.f32, lw.bf16], ids=str)
def test_huge_scores_get_the_forward_passs_weights(dtype, monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath / "playground" / "derived")
    from relative_attention import function

    q, k, v = (torch.randn(1, 1, 8, 32).mul(size).to(dtype) for size in (3000, 3000, 1))
    with lw.emulate("interpreter"):
        function(q, k, v.requires_grad_(), torch.zeros(1, 4)).sum().backward()
    assert torch.equal(v.grad, v.grad.round()) and v.grad.sum() == 8 * 32


@lw.kernel([WorkgroupConstraint(M), TilingConstraint(N, 1)])
def decaying(x: Memory[M, N], scale: Memory[M], y: Memory[M]):
    @lw.iterate(N, [Register[M](0.0)])  # The line of the error.
    def state(acc):
        return lw.tanh(acc + lw.sum(lw.read(x), N))

    lw.write(state * lw.read(scale), y)


@lw.kernel(ROWS)
def rereading(x: Memory[M, N], scale: Memory[M], y: Memory[M]):
    lw.write(lw.sum(lw.read(x), N), y)
    lw.write(lw.read(y) * lw.read(scale), y)  # The line of the error.


@lw.kernel([WorkgroupConstraint(M), TilingConstraint(N, 2)])
def overwriting(x: Memory[M, N], scale: Memory[M], y: Memory[M]):
    @lw.iterate(N)
    def _():
        lw.write(lw.sum(lw.read(x), N) * lw.read(scale), y)  # The line of the error.


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (decaying, "each step of the loop over N needs the steps before it"),
        (rereading, "this reads 'y', which the kernel also writes"),
        (overwriting, "each tile of N writes over the last"),
    ],
)
def test_refusals_name_the_line_and_the_cause(kernel, message):
    function, x = lw.function(kernel, {"y": "x"}), torch.randn(3, 5)
    with lw.emulate("interpreter"):
        assert function(x, torch.ones(3)).isfinite().all()
        with pytest.raises(DerivativeError, match=message) as caught:
            function(x.requires_grad_(), torch.ones(3))
    assert "The line of the error" in str(caught.value)


def test_a_recurrence_that_no_gradient_passes_through_is_saved():
    x, scale = torch.randn(3, 5), torch.ones(3, requires_grad=True)
    with lw.emulate("interpreter"):
        (y := lw.function(decaying, {"y": "x"})(x, scale)).sum().backward()
    assert_close(scale.grad, y)


def test_a_shifted_read_is_refused_only_in_deterministic_mode():
    @lw.kernel(ROWS)
    def differences(x: Memory[M], y: Memory[M]):
        lw.write(lw.read(x) - lw.read(x, {M: lw.self_index(M) - 1}), y)

    arguments = differences, lambda x: x.diff(prepend=x.new_zeros(1)), torch.randn(9)
    check(*arguments)
    with deterministic(), pytest.raises(DerivativeError, match="added in no fixed order"):
        check(*arguments)
