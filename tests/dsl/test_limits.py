"""Input past a limit is refused before the compiler starts. What has no limit compiles."""

import inspect
import json
import sys

import pytest
import torch
from tensors import assert_equal

import lorawave as lw
from lorawave import ops
from lorawave.dsl.errors import (
    ArgumentError,
    ArtifactError,
    DefinitionError,
    TargetError,
    TraceError,
)
from lorawave.runtime import builds

M, K = lw.symbols("M K")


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


def test_a_chain_too_long_for_the_stack():
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack()) + 100)
    try:
        with pytest.raises(TargetError, match="chain of values too long"):
            chain(torch.ones(3), 60)
    finally:
        sys.setrecursionlimit(before)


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
