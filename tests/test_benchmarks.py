"""The benchmarks of attention's shapes run, and their peers are called as they should be."""

import subprocess
import sys
from pathlib import Path

import pytest

from lorawave.codegen.resources import ptxas_log

FOLDER = Path(__file__).parent.parent / "benchmarks"
pytestmark = pytest.mark.full


def test_dry_run():
    pytest.importorskip("peft")
    words = "attention", "held", "lora-", "cold", "random 0", "random LoRA 0"
    command = [sys.executable, FOLDER / "run.py", "--dry-run", "--seed", "0", *words]
    out = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Geometric mean of 10 of 10 shapes" in out and "Left out" not in out
    assert "of 10 shapes, at most 0" in out


def test_random_shapes_cover_their_ranges(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    import shapes

    cases = [row.make.keywords["case"] for row in shapes.random_rows(0)]
    assert cases == [row.make.keywords["case"] for row in shapes.random_rows(0)]
    assert {x.mask for x in cases} == {*shapes.MASKS}
    assert {x.groups < x.heads for x in cases} == {False, True}
    assert {128, 32768} <= {x.length for x in cases} and {32, 256} <= {x.size for x in cases}


def test_the_kernel_that_holds_multiprocessors_assembles(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    import contention

    if (log := ptxas_log(contention.WAIT, "sm_90")) is None:
        pytest.skip("needs ptxas")
    assert "Compiling entry function 'wait'" in log
