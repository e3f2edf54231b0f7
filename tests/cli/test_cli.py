"""The `lorawave` command, run in this process."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lorawave as lw
import lorawave.check

main = pytest.importorskip("lorawave.cli", reason="needs typer and rich").main

GEMM = f"{Path(__file__).parents[2]}/playground/gemm.py:gemm"
ARGUMENTS = ["a=bf16[128,64]", "b=bfloat16[48, 64]", "c=f32[128,48]", "alpha=2"]


def flags(*arguments):
    return [part for argument in arguments for part in ("--arg", argument)]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Gives the exit status, stdout and stderr of a command, run in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(*arguments):
        with pytest.raises(SystemExit) as caught:
            main(arguments)
        return caught.value.code, *capsys.readouterr()

    return run


def test_python_m_lorawave():
    done = subprocess.run(
        [sys.executable, "-m", "lorawave", "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert all(word in done.stdout for word in ("check", "compile", "cache"))


def test_compile_writes_a_file_that_runs(run):
    assert run("compile", GEMM, "--target", "cpu", *flags(*ARGUMENTS))[0] == 0
    a, b, c = torch.ones(3, 5).bfloat16(), torch.ones(2, 5).bfloat16(), torch.zeros(3, 2)
    lw.load("gemm.vmfb")(a, b, c, 0.5)
    assert (c == 2.5).all()


def test_compile_reports_a_gpu_kernels_resources(run):
    status, out, _ = run("compile", GEMM, "--target", "gfx942", "-o", "x.vmfb", *flags(*ARGUMENTS))
    assert (status, os.listdir()) == (0, ["x.vmfb"])
    assert all(f"  {name}: " in out for name in ("registers", "spill bytes", "shared bytes"))
    assert re.search(r"(?m)^.*gemm.py:\d+: Tiles: .* Grid: ", out)


def test_compile_prints_a_stage_and_takes_every_kind_of_argument(run):
    Path("my kernels.py").write_text(
        "import lorawave as lw\n"
        "M = lw.symbols('M')\n"
        "def twice(x): return x * 2\n"
        "@lw.kernel([])\n"
        "def k(a: lw.Memory[()], b: lw.Memory[M], target: int, f: lw.Const, on: bool,\n"
        "      n: int = 3):\n"
        "    assert b is None and on is True\n"
        "    lw.write(f(lw.read(a)), a)\n"
        "if __name__ == '__main__': raise SystemExit('not this part')\n"
    )
    arguments = flags("a=f32[]", "b=none", "target=-4", "f=twice", "on=true")
    status, out, _ = run("compile", "my kernels.py:k", "--target=cpu", "--stage=graph", *arguments)
    assert status == 0 and not Path("k.vmfb").exists()
    assert out.startswith("kernel k(a: f32[], target: i64, n: i64):") and "mul(" in out


def test_compile_takes_a_records_fields(run):
    Path("k.py").write_text(
        "import typing, lorawave as lw\n"
        "class How(typing.NamedTuple):\n"
        "    scale: float\n"
        "    shift: float = 1.0\n"
        "@lw.kernel([])\n"
        "def k(a: lw.Memory[()], how: How):\n"
        "    lw.write(lw.read(a) * how.scale + how.shift, a)\n"
    )
    command = "compile", "k.py:k", "--target=cpu"
    assert run(*command, *flags("a=f32[]", "how.scale=2.0"))[0] == 0
    lw.load("k.vmfb")(a := torch.tensor(3.0), **{"how.scale": 2.0})
    assert a == 7
    status, _, err = run(*command, *flags("a=f32[]", "how.scale=2.0", "how.scales=1"))
    assert status == 1 and "'how.scales' is unknown" in err


@pytest.mark.parametrize(
    ("arguments", "wording"),
    [
        (["gemm.py"], "Expected FILE.py:KERNEL"),
        (["absent.py:gemm"], "no file absent.py"),
        ([GEMM + "s"], "no kernel 'gemms'. Its kernels are gemm."),
        ([GEMM, "--target", "h100"], "The targets are cpu, sm_75, sm_80"),
        ([GEMM, *flags(*ARGUMENTS[:3])], "'alpha'. Give each as in --arg"),
        ([GEMM, *flags(*ARGUMENTS, "beta=1")], "unexpected keyword argument 'beta'"),
        ([GEMM, *flags(*ARGUMENTS, "alpha=1")], "'alpha' is given twice"),
        ([GEMM, *flags("a")], "NAME=VALUE"),
        ([GEMM, *flags("a=f64[3]")], "dtype 'f64'. Use one of f32"),
        ([GEMM, *flags("a=f32[3x4]")], "shape [3x4]"),
        ([GEMM, *flags("a=f32[-3]")], "shape [-3]"),
        ([GEMM, *flags("alpha=two")], "'alpha' is 'two'"),
        ([GEMM, *flags("a=bf16[128,63]", *ARGUMENTS[1:])], "K is 63 in 'a'"),
        ([GEMM, *flags(*ARGUMENTS), "-o", "absent/x.vmfb"], "Cannot write absent/x.vmfb"),
        ([GEMM, *flags(*ARGUMENTS), "--target=cpu", "--stage=ptx"], "The stages are graph, "),
    ],
)
def test_compile_explains_bad_input_in_one_line(run, arguments, wording):
    status, out, err = run("compile", *arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("error: ") and ".py:" not in err.replace("FILE.py:", "").replace(
        "gemm.py:", ""
    )
    assert wording in err


@pytest.mark.parametrize(
    ("source", "wording"),
    [
        ("import lorawave as lw\nlw.TilingConstraint(0.5)", "wrong.py:2: TilingConstraint takes"),
        ("\nundefined", "wrong.py:2: Importing wrong.py raised NameError"),
        ("\ndef (", "SyntaxError: invalid syntax (wrong.py, line 2)"),
    ],
)
def test_compile_points_into_a_wrong_file(run, source, wording):
    Path("wrong.py").write_text(source)
    status, _, err = run("compile", "wrong.py:kernel")
    assert status == 1 and wording in err and "Traceback" not in err


@pytest.mark.parametrize("clear", ["clear", "--clear"])
def test_cache_shows_and_clears_only_its_own_files(run, tmp_path, monkeypatch, clear):
    monkeypatch.setenv("LORAWAVE_CACHE_DIR", str(tmp_path))
    for name in ("0" * 64, "f" * 64, "mine"):
        Path(f"{name}.vmfb").write_bytes(bytes(1000))
    monkeypatch.setenv("LORAWAVE_CACHE_MB", "30")
    shown = f"2 compiled kernels (2.0 kB) in {tmp_path}\nThe limit is 30.0 MB.\n"
    assert run("cache") == (0, shown, "")
    assert run("cache", clear)[1].startswith("Removed 2 ")
    assert os.listdir() == ["mine.vmfb"]


def test_check_prints_a_table(run):
    status, out, _ = run("check", "--target", "interpreter", "--only", "LoRA", "--jobs", "2")
    assert status == 0 and "FAILED" not in out
    assert all(text in out for text in ("Allowed", "x.grad", "checks passed on interpreter"))


def test_check_fails_on_a_wrong_result_and_goes_on_after_an_error(run, monkeypatch):
    def wrong(library, x):
        return x * (2 if library is lorawave.ops else 1)

    def refused(library, x):
        raise lw.KernelError("Too large.")

    cases = [
        lorawave.check.Case(call.__name__, lambda: {"x": torch.ones(3)}, call, frozen=("x",))
        for call in (refused, wrong)
    ]
    monkeypatch.setattr(lorawave.check, "cases", lambda: cases)
    status, out, _ = run("check", "--jobs", "1")
    assert (status, out.count("FAILED")) == (1, 2)
    assert "Too large." in out and "0 of 2 checks passed" in out


@pytest.mark.parametrize(
    ("option", "wording"), [("--target=tpu", "gfx942"), ("--only=zzz", "The cases are: LoRA")]
)
def test_check_lists_the_choices(run, option, wording):
    status, _, err = run("check", option)
    assert status == 1 and wording in err
