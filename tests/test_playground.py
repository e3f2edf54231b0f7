"""Runs every playground script. Each ends by comparing its result with torch's."""

import runpy
import sys
from pathlib import Path

import pytest

import lorawave as lw

FOLDER = Path(__file__).parent.parent / "playground"
SCRIPTS = sorted({path.stem for path in FOLDER.glob("*.py")} - {"demo", "stages", "t5_layer"})
SCRIPTS.remove("finetune_t5")  # It needs a download, and test_patch_compiled.py runs it.
SCRIPTS.remove("finetune_trl")  # So does this, and test_trl.py runs it.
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
