"""The short pipeline through IREE, held against the whole one."""

import re

import pytest
import torch

import lorawave as lw
from lorawave import ops
from lorawave.codegen import targets
from lorawave.codegen.mlir import toolchain
from lorawave.dsl.errors import CompilerError, Location

M, N, K = lw.symbols("M N K")
HERE = Location(__file__, 1)


@lw.kernel([lw.WorkgroupConstraint(M, 64), lw.TilingConstraint(K, 32)])
def scores(a: lw.Memory[M, K], b: lw.Memory[N, K], out: lw.Memory[M, N]):
    @lw.iterate(K, init_args=[lw.Register[M, N, lw.f32](0.0)])
    def total(acc):
        return lw.mma(lw.read(a), lw.read(b), acc)

    lw.write(lw.tanh(total) + lw.cast(lw.self_index(M) // 3, lw.f32), out)


def assert_the_whole_pipeline_agrees(compiled):
    source, target = compiled.stages["emitted"], targets.named(compiled.target)
    symbol = re.search(r"func.func @(\w+)", source)[1]
    whole = toolchain.compile_module(
        source, [symbol], target, HERE, whole=True, listing=target.name == "cpu"
    )
    assert whole.assembly == {symbol: compiled.stages["asm"]}


@pytest.mark.parametrize("target", ["cpu", "sm_80", "sm_90a", "gfx942"])
def test_the_short_pipeline_gives_the_same_code(target):
    a = torch.empty(16, 64, dtype=torch.bfloat16)
    compiled = lw.compile(scores, a, a, torch.empty(16, 16), target=target)
    assert_the_whole_pipeline_agrees(compiled)
    assert (".maxntid" in compiled.stages["asm"]) == target.startswith("sm")


@pytest.mark.full
@pytest.mark.parametrize("target", ["cpu", "sm_80", "sm_90a", "gfx942", "gfx1201"])
def test_the_librarys_kernels_get_the_same_code(target):
    x, a, table = (torch.randn(n, 32).bfloat16().requires_grad_() for n in (32, 16, 32))
    with lw.emulate(target) as launched:
        q = ops.lora_linear(x, x, a, a.T)[None, None]
        ops.attention(q, q, q, ops.T5Bias(table[:, :1]), causal=True).sum().backward()
    for compiled in dict.fromkeys(launched):
        assert_the_whole_pipeline_agrees(compiled)


def test_a_tools_failure_gives_its_log_and_the_command_that_repeats_it(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(CompilerError, match=r"(?s)'nonsense' is unknown.*To repeat it: iree-opt"):
        toolchain.clean("nonsense", HERE)
    assert [x.read_text() for x in tmp_path.iterdir()] == ["nonsense"]
