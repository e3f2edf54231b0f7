"""No result depends on a tile size that the target or a tuning chose."""

import json
import math

import pytest
import torch
from torch._subclasses import FakeTensorMode

import lorawave as lw
from lorawave.dsl import invariance
from lorawave.dsl.errors import AxisError, DefinitionError

M, N, S, BLOCK = lw.symbols("M N S BLOCK")


@pytest.fixture(autouse=True)
def _interpreted():
    with lw.emulate("interpreter"):
        yield


def kernel_of(body, constraint):
    @lw.kernel([lw.WorkgroupConstraint(M), constraint])
    def kernel(x: lw.Memory[M, N], y: lw.Memory[M, N], rows: lw.Memory[M], slabs: lw.Memory[S, M]):
        body(x, y, rows, slabs)

    return kernel


def run(kernel):
    x = torch.randn(5, 70, generator=torch.Generator().manual_seed(0))
    outputs = torch.zeros(5, 70), torch.zeros(5), torch.zeros(9, 5)
    kernel(x, *outputs)
    return outputs


def softmax(x, y, *_):
    weight = lw.exp(lw.read(x) - lw.max(lw.read(x), N))
    lw.write(weight / lw.sum(weight, N), y)


def first():
    return lw.min(lw.self_index(N), N)


def tile_sums(x, y, rows, slabs):
    lw.write(lw.sum(lw.read(x), N), slabs, {S: first() // BLOCK})


def carrying(step, *starts):
    """Stores the first of the values that `step(tile, *carried)` updates."""

    def body(x, y, rows, slabs):
        inits = [lw.Register[M](start) for start in starts or [0]]
        results = lw.iterate(N, inits)(lambda *carried: step(lw.read(x), *carried))
        lw.write(results[0] if len(inits) > 1 else results, rows)

    return body


def looped(body):
    return lambda *memories: lw.iterate(N)(lambda: body(*memories))


def when_large(x, y, *_):
    lw.conditional(lw.max(lw.read(x)) > 90)(lambda: lw.write(1, y))


def up_to_the_diagonal(masked):
    def body(x, y, rows, slabs):
        @lw.iterate(N, [lw.Register[M](0)], stop=lw.max(lw.self_index(M)) + 1)
        def total(acc):
            kept = lw.self_index(N) <= lw.self_index(M) if masked else True
            return acc + lw.sum(lw.select(kept, lw.read(x), 0), N)

        lw.write(total, rows)

    return body


def running_sums(x, y, *_):
    @lw.iterate(N, [lw.Register[M](0)])
    def _(acc):
        lw.write(lw.read(x) + acc, y)
        return acc + lw.sum(lw.read(x), N)


def logsumexp(x, total):
    top = lw.maximum(total, lw.max(x, N))
    return top + lw.log(lw.exp(total - top) + lw.sum(lw.cast(lw.exp(x - top), lw.f32), N))


def online(decay=lw.exp, weight=lw.exp):
    def step(x, total, top):
        new_top = lw.maximum(top, lw.max(x, N))
        return total * decay(top - new_top) + lw.sum(weight(x - new_top) * x, N), new_top

    return carrying(step, 0, -math.inf)


def welford(x, squares, mean, count):
    n = lw.sum(lw.broadcast(1.0, N))
    gap = lw.sum(x, N) / n - mean
    own = lw.sum((x - lw.sum(x, N) / n) ** 2, N)
    return (
        squares + own + gap * gap * count * n / (count + n),
        mean + gap * n / (count + n),
        count + n,
    )


def argmax(x, place, best):
    top = lw.max(x, N)
    found = lw.min(lw.select(x == top, lw.cast(lw.self_index(N), lw.f32), math.inf), N)
    return lw.select(top > best, found, place), lw.maximum(best, top)


GRID, LOOP = lw.WorkgroupConstraint(N), lw.TilingConstraint(N)
SYMBOLIC = lw.WorkgroupConstraint(N, BLOCK)
DEPENDENT = {
    "softmax": (softmax, GRID),
    "softmax with a symbol": (softmax, SYMBOLIC),
    "softmax in a loop": (looped(softmax), LOOP),
    "added maxima": (lambda x, y, rows, _: lw.atomic_add(lw.max(lw.read(x), N), rows), GRID),
    "added norms": (lambda x, y, rows, _: lw.atomic_add(lw.sum(lw.read(x), N) ** 2, rows), GRID),
    "a bias in each": (lambda x, y, rows, _: lw.atomic_add(lw.sum(lw.read(x), N) + 1, rows), GRID),
    "the tile size": (lambda x, y, *_: lw.write(lw.read(x) / BLOCK, y), SYMBOLIC),
    "a place in the tile": (lambda x, y, *_: lw.write(lw.self_index(N) - first(), y), GRID),
    "a sum for each tile": (tile_sums, SYMBOLIC),
    "a tile's condition": (when_large, GRID),
    "a flip": (lambda x, y, *_: lw.write(lw.read(y, {N: N - 1 - lw.self_index(N)}), y), GRID),
    "counted steps": (carrying(lambda x, acc: acc + 1), LOOP),
    "added steps": (looped(lambda x, y, rows, _: lw.atomic_add(1, rows)), LOOP),
    "steps in memory": (looped(lambda x, y, rows, _: lw.write(lw.read(rows) + 1, rows)), LOOP),
    "decay": (carrying(lambda x, acc: acc * 0.99 + lw.sum(x, N)), LOOP),
    "a sum of maxima": (carrying(lambda x, acc: acc + lw.max(x, N)), LOOP),
    "a maximum of sums": (carrying(lambda x, acc: lw.maximum(acc, lw.sum(x, N))), LOOP),
    "the last tile": (carrying(lambda x, acc: lw.sum(x, N)), LOOP),
    "no rescaling": (
        carrying(lambda x, acc: acc + lw.sum(lw.exp(x - lw.max(x, N)), N)),
        LOOP,
    ),
    "two bases": (online(decay=lw.exp2), LOOP),
    "two temperatures": (online(weight=lambda x: lw.exp(x * 2)), LOOP),
    "squared weights": (online(weight=lambda x: lw.exp(x) * lw.exp(x)), LOOP),
    "running sums": (running_sums, LOOP),
    "a bound without a mask": (up_to_the_diagonal(False), LOOP),
}
INDEPENDENT = {
    "a split sum": (lambda x, y, rows, _: lw.atomic_add(lw.sum(lw.read(x), N) / N, rows), GRID),
    "a sum in memory": (
        looped(lambda x, y, rows, _: lw.write(lw.read(rows) + lw.sum(lw.read(x), N), rows)),
        LOOP,
    ),
    "a minimum": (carrying(lambda x, acc: lw.minimum(lw.min(x, N), acc)), LOOP),
    "logsumexp": (carrying(logsumexp, -math.inf), LOOP),
    "an online softmax": (online(), LOOP),
    "welford": (carrying(welford, 0, 0, 0), LOOP),
    "argmax": (carrying(argmax, 0, -math.inf), LOOP),
    "a bound with a mask": (up_to_the_diagonal(True), LOOP),
}


@pytest.mark.parametrize("case", DEPENDENT)
def test_a_result_that_depends_on_the_targets_tiles_is_refused(case):
    with pytest.raises(AxisError, match=r"depends on the tile size of [MN].* fix their size") as e:
        run(kernel_of(*DEPENDENT[case]))
    assert str(e.value).startswith(__file__)


@pytest.mark.parametrize("case", INDEPENDENT)
def test_tiles_that_add_up_may_have_any_size(case):
    body, constraint = INDEPENDENT[case]
    expected = run(kernel_of(body, constraint))
    assert expected[1].any()
    fixed = kernel_of(body, type(constraint)(N, 64))
    torch.testing.assert_close(run(fixed.tuned({M: 2, N: 9})), expected)


def test_attention_is_proved_without_trials(monkeypatch):
    monkeypatch.setattr(invariance, "differing", lambda *_: pytest.fail("interpreted"))
    for dtype, dropout_p in ((lw.f32, 0.0), (lw.bf16, 0.1)):
        q = torch.randn(1, 1, 3, 8, dtype=dtype, requires_grad=True)
        out = lw.ops.attention(q, q, q, dropout_p=dropout_p, score_mod=lambda s, *_: s * 0.987)
        out.sum().backward()
        assert q.grad.isfinite().all()


def test_a_tile_may_pick_any_slab_to_add_to():
    def spread(x, y, rows, slabs):
        lw.atomic_add(lw.read(x), slabs, {S: first() // 16 % S})

    sums = [run(kernel_of(spread, GRID).tuned({N: tile}))[2].sum(0) for tile in (16, 70)]
    torch.testing.assert_close(*sums)


def test_no_tuning_changes_a_size_that_matters(tmp_path):
    blocks = kernel_of(softmax, lw.WorkgroupConstraint(N, 35))
    torch.testing.assert_close(run(blocks.tuned({M: 2, N: 35}))[0].sum(1), torch.full([5], 2.0))
    entries = [{"kernel": "kernel", "sizes": {"M": 5}, "tiles": {"N": 10}}]
    path = tmp_path / "tuning.json"
    path.write_text(json.dumps({"format": "lorawave-tuning", "version": 1, "entries": entries}))
    by_hand = kernel_of(tile_sums, SYMBOLIC).tuned({BLOCK: 35})
    assert run(by_hand)[2].any(1).sum() == 2
    for tuned in (blocks.tuned({N: 10}), blocks.tuned(path), by_hand.tuned(path)):
        with pytest.raises(DefinitionError, match="tile size of N from 35 to 10, but"):
            run(tuned)
    with pytest.raises(AxisError, match="depends on the tile size of N"):
        run(kernel_of(softmax, GRID).tuned({N: 70}))


def test_the_check_works_among_fake_tensors():
    examples = [torch.ones(shape) for shape in ((5, 7), (5, 7), 5, (9, 5))]
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        pytest.raises(AxisError, match="depends on the tile size"),
    ):
        lw.compile(kernel_of(*DEPENDENT["decay"]), *examples, target="interpreter")
