"""Runs every playground script. Each ends by comparing its result with torch's."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

import lorawave as lw

FOLDER = Path(__file__).parent.parent / "playground"
SCRIPTS = sorted({path.stem for path in FOLDER.glob("*.py")} - {"demo", "stages", "t5_layer"})
SCRIPTS.remove("finetune_t5")  # It needs a download, and test_patch_compiled.py runs it.
SCRIPTS.remove("finetune_trl")  # So does this, and test_trl.py runs it.
SCRIPTS.remove("finetune_qlora")  # The same.
SCRIPTS.remove("context_parallel")  # It needs torchrun, under which test_distributed.py runs it.


@pytest.fixture
def play(capsys, monkeypatch):
    def play(name, *arguments):
        monkeypatch.syspath_prepend(FOLDER)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return play


@pytest.mark.parametrize("name", SCRIPTS)
def test_script(play, name):
    assert "allclose" in (FOLDER / f"{name}.py").read_text()
    assert play(name)


@pytest.mark.parametrize("target", ["cpu", "gfx942"])
def test_stages(play, target):
    out = play("stages", target)
    assert all(f"= {stage} =" in out for stage in ("graph", "split_loops", "mlir", "asm"))
    assert out.endswith("matches torch\n")


def test_demo(play, tmp_path):
    assert play("demo", str(tmp_path)).count("largest error") == 2
    assert lw.load(tmp_path / "attention_sm_90a.vmfb").target == "sm_90a"


def test_t5_layer(play):
    pytest.importorskip("peft")
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("google-t5/t5-small", "model.safetensors")
    except OSError as error:
        pytest.skip(f"t5-small is not available: {error}")
    assert "match transformers" in play("t5_layer")


@pytest.mark.full
def test_block_sparse_attention_reads_only_its_list_and_by_tma():
    script = runpy.run_path(str(FOLDER / "block_sparse_attention.py"))
    q, k, v = torch.randn(3, 1, 512, 64, dtype=torch.bfloat16)
    visible = torch.tensor([[1, 0, 0, 0], [1, 0, 1, 1], [0, 0, 0, 1], [0, 0, 1, 1]]).bool()
    mask = visible.repeat_interleave(128, 0).repeat_interleave(128, 1)
    plain = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
    exact = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), mask
    )
    k[:, 128:256] = v[:, 128:256] = torch.nan
    with lw.emulate("sm_90a") as launched:
        found = script["sparse_attention"](q, k, v, visible)
    assert (found - exact).abs().max() <= 2 * (plain - exact).abs().max()
    (remark,) = launched[0].remarks  # Each optimisation that is given up would add one.
    assert "TMA fills" in remark and "Data decide" in remark
    assert "ping_pong_wait" in launched[0].stages["synchronize"]
