"""The passes keep results, and range analysis is sound. `lit/passes` shows what each one does."""

import dataclasses
import math
import operator

import pytest
import torch
from fuzz.lowered import lowered
from tensors import assert_equal

import lorawave as lw
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.errors import CompilerError
from lorawave.dsl.verify import verify

D, K, M, N, R = lw.symbols("D K M N R")
PADDINGS = pytest.mark.parametrize("seed", [0, 1, 2, 7])


def whole(*shape):
    return torch.randint(-3, 4, shape).float()


def distances(rows, columns):
    return torch.arange(rows)[:, None] - torch.arange(columns)


@PADDINGS
def test_masks_keep_infinite_padding_out_of_results(seed):
    @lw.kernel([lw.WorkgroupConstraint(M, 5), lw.TilingConstraint(N, 7)])
    def fold(a: lw.Memory[M, N], low: lw.Memory[M], columns: lw.Memory[N], squares: lw.Memory[M]):
        @lw.iterate(N, [lw.Register[M](math.inf), lw.Register[M](0)], start=3)
        def results(least, total):
            x = 1 / lw.read(a)
            lw.atomic_add(x, columns)
            return lw.minimum(least, lw.min(-x, N)), lw.mma(x, x, total)

        lw.write(results[0], low)
        lw.write(results[1], squares)

    a, outputs = 2 ** whole(13, 25), [torch.zeros(13), torch.zeros(25), torch.zeros(13)]
    lowered(fold, seed)(a, *outputs)
    x = (1 / a) * (torch.arange(25) >= 3)
    assert_equal(outputs, [-x.amax(1), x.sum(0), (x * x).sum(1)])


@lw.kernel([lw.WorkgroupConstraint(M, 8), lw.TilingConstraint(N, 4)])
def band(
    a: lw.Memory[M, N],
    table: lw.Memory[R],
    out: lw.Memory[M],
    steps: lw.Memory[()],
    low: int,
    high: int,
):
    distance = lw.self_index(M) - lw.self_index(N)
    inside = (distance >= low) & (distance <= high)

    @lw.iterate(N, [lw.Register[M](0)], where=inside)
    def total(acc):
        lw.atomic_add(lw.max(lw.broadcast(1, M)), steps)  # Not masked, so that it counts tiles.
        x = lw.read(a) * lw.read(table, {R: lw.clamp(distance + 2, 0, R - 1)})
        return acc + lw.sum(lw.select(inside, x, 0), N)

    lw.write(total, out)


@pytest.mark.parametrize(
    ("low", "high"), [(0, 99), (-99, 99), (-30, 21), (0, 0), (50, 60), (-(2**40), 3)]
)
def test_skipping_runs_the_tiles_that_matter_and_splitting_keeps_their_sum(low, high):
    a, table, out, steps = whole(40, 47), whole(6), torch.zeros(40), torch.zeros(())
    lowered(band)(a, table, out, steps, low, high)
    distance = distances(40, 48)
    inside = (distance >= low) & (distance <= high)
    assert_equal(out, (a * (table[(distance + 2).clamp(0, 5)] * inside)[:, :47]).sum(1))
    assert steps == inside.reshape(5, 8, 12, 4).any(3).any(1).sum()


def test_hoisting_leaves_a_read_that_only_the_loops_bounds_make_safe():
    @lw.kernel([lw.TilingConstraint(K, 64)])
    def head(a: lw.Memory[K], out: lw.Memory[()]):
        early = lw.self_index(K) < 5

        @lw.iterate(K, where=early)
        def _():
            lw.atomic_add(lw.select(early, lw.read(a), 0), out)

    a, out = whole(9), torch.zeros(())
    lowered(head)(a, out)
    assert out == a[:5].sum()


@PADDINGS
@pytest.mark.parametrize("dtype", [lw.i64, lw.u8], ids=str)
def test_diagonal_sums(seed, dtype):
    @lw.kernel([lw.WorkgroupConstraint(N)])
    def bins(a: lw.Memory[M, N], buckets: lw.Memory[K], table: lw.Memory[R]):
        distance = lw.cast(lw.self_index(M), dtype) - lw.self_index(N)
        lw.atomic_add(lw.read(a), table, {R: lw.read(buckets, {K: distance + 44})})

    a, buckets, table = whole(30, 45), torch.randint(7, (74,)), torch.zeros(7)
    lowered(bins, seed)(a, buckets, table)
    places = buckets[distances(30, 45) + 44].flatten()
    assert_equal(table, torch.zeros(7).index_add(0, places, a.flatten()))


def test_contraction_keeps_a_softmax():
    @lw.kernel([lw.WorkgroupConstraint(M)])
    def weights(q: lw.Memory[M, D], k: lw.Memory[N, D], out: lw.Memory[M, N], scale: float):
        score = lw.mma(lw.read(q), lw.read(k), lw.Register[M, N](0)) * scale + 3.0
        lw.write(lw.exp(score - lw.max(score, N)), out)

    q, k, out = whole(20, 8), whole(32, 8), torch.zeros(20, 32)
    for scale in (0.3, -0.3, 0.0):
        lowered(weights)(q.bfloat16(), k.bfloat16(), out, scale)
        score = q @ k.T * scale
        assert_equal(out, (score - score.amax(1, keepdim=True)).exp(), rtol=1e-5)


def test_the_verifier_names_the_pass_that_broke_the_graph():
    program, _, _ = band.tuned({})._bind((whole(1, 1), whole(1), whole(1), whole(), 0, 0))
    node = next(node for node in g.walk(program.graph) if node.target is ops.mul)
    node.meta["type"] = dataclasses.replace(node.meta["type"], axes=())
    with pytest.raises(CompilerError, match="After the stage 'broken', a mul node has the type"):
        verify(program, "broken")


def test_range_analysis_never_changes_integer_arithmetic():
    """Folding, narrowing to 32 bits and dropping range checks all rest on it."""
    hypothesis = pytest.importorskip("hypothesis")
    st = pytest.importorskip("hypothesis.strategies")
    numbers = st.integers(-40, 40) | st.sampled_from(
        [2**k - n for k in (27, 28, 31, 62) for n in (0, 1)]
    )
    arithmetic = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
    bitwise = [operator.and_, operator.xor, operator.rshift, operator.lshift]
    others = [
        lw.minimum,
        lw.maximum,
        lambda a, b: abs(a) - b,
        lambda a, b: lw.select(a < b, a, -b),
        lambda a, b: (a <= b) * 3,
        lambda a, b: lw.cast(lw.cast(a, lw.i32) + lw.cast(b, lw.i8), lw.i64),
    ]
    trees = st.recursive(
        st.sampled_from(["i", "j", "n", "size"]) | numbers,
        lambda sides: st.tuples(st.sampled_from(arithmetic + bitwise + others), sides, sides),
        max_leaves=8,
    )

    @lw.kernel([lw.WorkgroupConstraint(M, 4), lw.TilingConstraint(N, 4)])
    def evaluate(table: lw.Memory[D], out: lw.Memory[M, N], n: int, tree: lw.Const):
        leaves = {"i": lw.self_index(M), "j": lw.self_index(N), "n": n, "size": N}

        def value(x):
            if isinstance(x, tuple):
                return x[0](*map(value, x[1:]))
            return lw.cast(leaves.get(x, x), lw.i64)

        @lw.iterate(N)
        def _():
            index = value(tree)
            lw.write(index + lw.read(table, {D: index}) * lw.sum(lw.read(table)), out)

    @hypothesis.settings(max_examples=120, deadline=None, derandomize=True, database=None)
    @hypothesis.given(trees, numbers, st.sampled_from([0, 7]))
    def check(tree, n, seed):
        table, (found, expected) = torch.arange(1, 9), torch.zeros(2, 7, 14, dtype=lw.i64)
        lowered(evaluate, seed)(table, found, n, tree)
        with lw.emulate("interpreter"):
            evaluate(table, expected, n, tree)
        assert_equal(found, expected)

    check()
