"""The scripts in playground/derived, against float64 autograd, and the kernels derived for them."""

import importlib
from pathlib import Path

import pytest
import torch
from conftest import Place

import lorawave as lw
from lorawave.check import deterministic
from lorawave.dispatch import poisoned

FOLDER = Path(__file__).parents[2] / "playground" / "derived"
KERNELS = {
    "cross_entropy": ["saving", "dlogits"],
    "embedding": ["", "dtable"],
    "grouped_gemm": ["", "dw", "dx"],
    "layer_norm": ["saving", "dweight_dbias", "dx"],
    "linear_gelu": ["saving", "dbias", "dw", "dx"],
    "lora_dropout": ["saving", "before_0", "da", "db", "dw", "dx"],
    "relative_attention": ["saving", "dk_dv", "dq_dtable"],
    "shaw_attention": ["saving", "dfor_keys_dfor_values", "dk_dv", "dq_dk_dv"],
    "softmax": ["saving", "dx"],
}
each_script = pytest.mark.parametrize("name", KERNELS)


@pytest.fixture
def script(name, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module(name)


def compare(script, dtype, device="cpu"):
    with poisoned():
        compared = script.function, script.twin, script.example()
        importlib.import_module("against_torch").compare(*compared, dtype, device)


def test_every_script_is_listed():
    assert {x.stem for x in FOLDER.glob("*.py")} == {*KERNELS, "against_torch"}


@each_script
@pytest.mark.parametrize("dtype", [lw.f32, lw.bf16, lw.f16], ids=str)
def test_in_the_interpreter(script, name, dtype):
    with lw.emulate("interpreter") as launched:
        compare(script, dtype)
    title = script.function.__name__
    first, *others = [x.name[len(title) + 1 :] for x in launched if x.name != "draw"]
    assert [first, *sorted(others)] == KERNELS[name]


@each_script
def test_deterministic_mode_needs_no_atomics(script):
    with lw.emulate("interpreter") as launched, deterministic():
        compare(script, lw.f32)
    assert not any("atomic_add" in x.stages["graph"] for x in launched)


@pytest.mark.parametrize("dtype", [lw.f32, pytest.param(lw.bf16, marks=pytest.mark.full)], ids=str)
@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.full] * (x != "relative_attention")) for x in KERNELS],
)
def test_compiled(script, place, dtype):
    compare(script, dtype, place.device)


@pytest.mark.full
@each_script
@pytest.mark.parametrize("target", ["sm_90a", "gfx942", "trn2"])
def test_emulated(script, target):
    with Place(target).active():
        compare(script, lw.bf16)


@pytest.mark.full
@pytest.mark.parametrize("name", ["relative_attention"])
def test_attention_keeps_its_skipping_and_its_diagonals(script):
    q, table = torch.empty(4, 16, 4096, 128, dtype=lw.bf16, device="meta"), torch.empty(16, 128)
    with lw.emulate("interpreter"):
        small = [x.to(lw.bf16).requires_grad_() for x in script.example()]
        _, (by_query, _), (by_key, _) = script.function.launches(
            *small[:3], table[:2].requires_grad_()
        )
    sizes = dict(zip("BHMD", q.shape), N=4096, R=128)
    for kernel in (by_query, by_key):
        kinds = kernel._definition.kinds.values()
        arguments = [q.new_empty([sizes[a] for a in x.axes], dtype=x.dtype) for x in kinds]
        compiled = lw.compile(kernel, *arguments, target="sm_90a")
        assert "wgmma.mma_async" in compiled.stages["asm"]
        assert not [x for x in compiled.remarks if ": No " in x and "No overlap" not in x]
        assert compiled.stages["skip_tiles"] != compiled.stages["hoist"]
        assert ("diagonal_sums" in compiled.stages["sum_diagonals"]) == (kernel is by_query)
