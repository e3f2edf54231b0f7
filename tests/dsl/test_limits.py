"""Input past a limit is refused before the compiler starts. What has no limit compiles."""

import functools
import inspect
import json
import sys

import pytest
import torch
from tensors import assert_equal

import lorawave as lw
from lorawave import ops
from lorawave.dsl.derivative import derivative
from lorawave.dsl.errors import (
    ArgumentError,
    ArtifactError,
    DefinitionError,
    TraceError,
)
from lorawave.runtime import builds

M, K, R = lw.symbols("M K R")


@pytest.fixture
def no_compile(monkeypatch):
    monkeypatch.setattr(builds, "lowered", lambda *_: pytest.fail("It reached the compiler"))


@lw.kernel([lw.WorkgroupConstraint(M)])
def chain(a: lw.Memory[M], steps: lw.Const):
    value = lw.read(a)
    for _ in range(steps):
        value = value * value - 1
    lw.write(value, a)


@pytest.mark.parametrize("name", "qv")
def test_head_size(no_compile, name):
    usual, wide = torch.ones(1, 1, 2, 8), torch.ones(1, 1, 2, 1025)
    with pytest.raises(ArgumentError, match=f"'{name}' has a head size of 1025. Use 1 to 1024"):
        ops.attention(*((wide, wide, usual) if name == "q" else (usual, usual, wide)))


def test_tile_size(tmp_path):
    path, entry = tmp_path / "tuning.json", {"kernel": "chain", "tiles": {"M": 2**20 + 1}}
    path.write_text(json.dumps({"format": "lorawave-tuning", "version": 1, "entries": [entry]}))
    for kind, too_large in [
        (DefinitionError, lambda: lw.TilingConstraint(K, 2**20 + 1)),
        (DefinitionError, lambda: chain.tuned({M: 2**20 + 1})),
        (ArtifactError, lambda: chain.tuned(path)),
    ]:
        with pytest.raises(kind, match="up to 1048576"):
            too_large()


def test_graph_size(no_compile):
    with pytest.raises(TraceError, match=r"more than 5000 ops.* lw.iterate") as caught:
        chain(torch.ones(3), 10**12)
    assert "value * value" in str(caught.value)


def repeated(step, value, count):
    for n in range(count):
        value = step(value, n)
    return value


def distance():
    return lw.self_index(M) - lw.self_index(K)


def arithmetic(x, table, out, ops):
    lw.write(repeated(lambda v, n: v * 0.5 + 1.0, lw.read(x), ops // 2), out)


def in_turn(x, table, out, ops):
    lw.write(repeated(lambda v, n: v + lw.max(v, K), lw.read(x), ops // 2), out)


def pointers(x, table, out, ops):
    def follow(index, n):
        return lw.cast(lw.read(table, {R: index}), lw.i64)

    lw.write(repeated(follow, lw.self_index(M), ops // 2), out)


def diagonals(x, table, out, ops):
    index = repeated(lambda v, n: lw.minimum(v + 1, 900 + n), distance(), ops // 2)
    lw.atomic_add(lw.read(x), out, {M: index % 4, K: 0})
    lw.atomic_add(lw.read(table, {R: index}), out)


def indices(x, table, out, ops):
    index = repeated(lambda v, n: v ^ n, lw.self_index(M), ops)
    lw.write(lw.read(x, {M: index % 4}), out)


def masks(x, table, out, ops):
    index = lw.self_index(R)
    inside = repeated(lambda v, n: v & (index != 9 + n), index < 9, ops // 4)

    @lw.iterate(R, [0.0], where=inside)
    def total(acc):
        return acc + lw.sum(lw.select(inside, lw.read(table), 0))

    lw.write(total, out)


def selections(x, table, out, ops):
    tile = lw.read(x)
    lw.write(lw.sum(repeated(lambda v, n: lw.select(tile < n + 9, -v, 0), tile, ops // 3), K), out)


def bounds(x, table, out, ops):
    stop = lw.cast(lw.read(table, {R: 0}), lw.i32)
    stop = repeated(lambda v, n: lw.minimum(v + 1, 900 + n), stop, ops // 2)
    lw.write(lw.iterate(R, [0.0], stop=stop)(lambda acc: acc + lw.sum(lw.read(table))), out)


def exponent(x, table, out, ops):
    lw.write(lw.exp(repeated(lambda v, n: v - 0.001, lw.read(x), ops)), out)


def slope(x, table, out, ops):
    start = lw.read(x)
    lw.write(derivative(repeated(lambda v, n: v + start, start, ops // 4), start), out)


CHAINS = [arithmetic, in_turn, pointers, diagonals, indices, masks, selections, bounds]
CHAINS += [exponent, slope]


@lw.kernel([lw.WorkgroupConstraint(M, 4), lw.TilingConstraint(R, 4)])
def chained(x: lw.Memory[M, K], table: lw.Memory[R], out: lw.Memory[M, K], body: lw.Const):
    body(x, table, out)


def run_chain(body, ops, device="cpu"):
    x, table, out = torch.arange(8.0).view(4, 2), torch.arange(5.0).roll(1), torch.zeros(4, 2)
    x, table, out = (tensor.to(device) for tensor in (x, table, out))
    chained(x, table, out, functools.partial(body, ops=ops))
    return out


def test_a_long_chain_needs_no_deep_stack():
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack()) + 400)
    try:
        assert_equal(run_chain(arithmetic, 600), torch.full((4, 2), 2.0))
    finally:
        sys.setrecursionlimit(before)


@pytest.mark.full
@pytest.mark.parametrize("target", ["cpu", "sm_90a", "trn2"])
@pytest.mark.parametrize("body", CHAINS)
def test_every_kind_of_chain_compiles(body, target):
    ops = 4980 if body is arithmetic else 1200
    with lw.emulate("interpreter"):
        expected = run_chain(body, ops)
    with lw.emulate(target):
        assert_equal(run_chain(body, ops), expected, rtol=1e-4)


def test_index_arithmetic_before_its_loop_is_traced_once_for_each_op():
    @lw.kernel([lw.TilingConstraint(K)])
    def doubling(out: lw.Memory[K]):
        index = lw.self_index(K)
        for _ in range(40):  # 2**40 paths lead through these.
            index = index + index

        @lw.iterate(K)
        def _():
            lw.write(index, out)

    with lw.emulate("interpreter"):
        doubling(out := torch.zeros(5, dtype=torch.int64))
    assert_equal(out, torch.arange(5) << 40)


@pytest.mark.full
def test_the_rank_has_no_limit(place):
    x, weight, a, b = (
        torch.randint(-1, 2, shape, device=place.device).float()
        for shape in [(5, 8), (8, 8), (5000, 8), (8, 5000)]
    )
    assert_equal(ops.lora_linear(x, weight, a, b), x @ weight.T + x @ a.T @ b.T)
