"""The NKI back end: its numbers in the simulator, its source, its costs, and its files."""

import ast
import importlib.util
import inspect
import json
import math
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from fuzz.kernels import generate

import lorawave as lw
from lorawave import check, ops
from lorawave.cli import main
from lorawave.codegen.nki.source import broken
from lorawave.dsl.errors import ArgumentError, ArtifactError, TargetError
from lorawave.runtime import nki

ROOT = Path(__file__).parents[2]
SIGNATURES = json.loads((ROOT / "tests/data" / "nki_signatures.json").read_text())
M, N, K, R, D = lw.symbols("M N K R D")
full = pytest.mark.full


@pytest.fixture(params=["ours", "aws"] if importlib.util.find_spec("nki") else ["ours"])
def launched(request, monkeypatch):
    """Emulates trn2. Where AWS's package is installed, a test runs in its simulator too."""
    if request.param == "aws":
        simulate = importlib.import_module("nki").simulate
        monkeypatch.setattr(nki, "simulator", lambda module: simulate(nki.imported(module)))
        monkeypatch.setattr(
            nki.NkiModule, "_simulator", property(lambda module: nki.simulator(module))
        )
    with lw.emulate("trn2") as kernels:
        yield kernels


@pytest.fixture(params=[1, 2], ids="{} cores".format)
def cores(request, monkeypatch):
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", str(request.param))
    return request.param


def signature(function):
    parameters, kind = [], inspect.Parameter.POSITIONAL_OR_KEYWORD
    for entry in SIGNATURES[function]:
        if entry == "*":
            kind = inspect.Parameter.KEYWORD_ONLY
        else:
            name, optional, _ = entry.partition("=")
            default = None if optional else inspect.Parameter.empty
            parameters.append(inspect.Parameter(name, kind, default=default))
    return inspect.Signature(parameters)


def assert_calls_bind(source):
    """Every call into NKI fits AWS's signature, and instructions take keywords alone."""
    packages = {"nisa": "nki.isa", "nl": "nki.language", "lnc": "nki.lnc"}
    for call in ast.walk(ast.parse(source)):
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
            owner, name = getattr(call.func.value, "id", None), call.func.attr
            if owner != "math" and name not in ("append", "fetch", "index"):
                function = f"{packages.get(owner, 'nki.language.NkiTensor')}.{name}"
                signature(function).bind(*call.args, **{k.arg: k.value for k in call.keywords})
                assert owner != "nisa" or not call.args


def assert_acceptable(kernels, folder):
    for number, source in enumerate({kernel.stages["nki"] for kernel in kernels}):
        assert_calls_bind(source)
        (folder / f"kernel{number}.py").write_text(source)
    command = [sys.executable, "-m", "ruff", "check", "--config", ROOT / "pyproject.toml", folder]
    linted = subprocess.run(command, capture_output=True, text=True)
    assert linted.returncode == 0, linted.stdout + linted.stderr


# The library


def ragged_lora():
    shapes = {"x": (333, 200), "weight": (136, 200), "lora_a": (3, 200), "lora_b": (136, 3)}
    tensors = {name: torch.randn(shape) / 8 for name, shape in shapes.items()}
    return tensors | {name: tensors[name].bfloat16() for name in ("x", "weight")}


RAGGED_LORA = check.Case(
    "LoRA, ragged",
    ragged_lora,
    lambda library, **x: library.lora_linear(**x, scaling=2.0, dropout_p=0.25, seed=-3 << 40),
    frozen=("weight",),
)
QUICK = ("LoRA, ragged", "attention, bf16, causal, T5 bias")


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=() if case.name in QUICK else full)
        for case in (RAGGED_LORA, *check.cases())
    ],
)
def test_operators_are_right_and_their_source_is_acceptable(launched, case, tmp_path):
    assert [row for row in check.run(case, "cpu") if not row.passed] == []
    assert {kernel.target for kernel in launched} == {"trn2"}
    assert_acceptable(launched, tmp_path)


def test_both_passes_drop_what_the_mask_drops(launched):
    with lw.emulate("interpreter"):
        mask = ops.dropout_mask((150, 16), 0.4, 2**62 + 5)
    assert torch.equal(ops.dropout_mask((150, 16), 0.4, 2**62 + 5), mask)
    x, eye = torch.ones(150, 16, requires_grad=True), torch.eye(16)
    y = ops.lora_linear(x, eye * 0, eye, eye, dropout_p=0.4, seed=2**62 + 5)
    y.sum().backward()
    assert torch.equal(y != 0, mask) and torch.equal(x.grad != 0, mask)


@pytest.fixture(scope="module")
def counts():
    return runpy.run_path(str(ROOT / "benchmarks" / "nki_counts.py"))


@pytest.mark.parametrize("length", [1024, pytest.param(2048, marks=full)])
def test_causal_attention_does_little_more_than_it_must(counts, length):
    job = counts["attention"](length)
    assert job.work <= 1.5 and job.traffic <= 1.6


@full
def test_lora_does_little_more_than_it_must(counts):
    job = counts["lora"](2048, 4096)
    assert job.work <= 1.05 and job.traffic <= 2.2


# Generated kernels


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(n, marks=full) for n in range(6, 120))])
def test_generated_kernels_agree_with_the_interpreter(launched, seed):
    assert generate(seed).check() is None
    for kernel in launched:
        assert_calls_bind(kernel.stages["nki"])


@full
@pytest.mark.parametrize(
    "pattern",
    [
        "dsl/test_language*.py",
        "dsl/test_scans.py",
        *(f"ops/test_{name}.py" for name in ("layer", "loss", "experts", "lora_variants")),
        "ops/test_attention_s[ip]*.py",
    ],
)
def test_the_numeric_tests_pass(monkeypatch, pattern):
    monkeypatch.setenv("LORAWAVE_TEST_PLACES", "trn2")
    files = sorted((ROOT / "tests").glob(pattern))
    quick = ["-m", "not full"] * pattern.startswith("ops")
    command = [sys.executable, "-m", "pytest", "-q", "-k", "trn2", *quick, *files]
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()


# The lowering


@lw.kernel([lw.WorkgroupConstraint(M), lw.WorkgroupConstraint(N), lw.TilingConstraint(K)])
def gemm(a: lw.Memory[M, K], b: lw.Memory[N, K], c: lw.Memory[M, N], alpha: float, shift: int = 0):
    @lw.iterate(K, init_args=[lw.Register[M, N, lw.f32](0.0)])
    def total(acc):
        return lw.mma(lw.read(a), lw.read(b), acc)

    lw.write(total * alpha + shift, c)


def whole(*shape):
    return torch.randint(-3, 4, shape).float()


def operands(m, n, k):
    return whole(m, k), whole(n, k), torch.full((m, n), math.nan)


@pytest.mark.parametrize("tiles", [{M: 256, N: 640, K: 300}, {M: 200, N: 7, K: 128}], ids=str)
def test_tiles_beyond_the_engines_limits_are_cut_into_blocks(launched, tiles):
    a, b, c = operands(300, 45, 310)
    gemm.tuned(tiles)(a, b, c, 0.5)
    assert torch.equal(c, a @ b.T * 0.5)


def test_a_tile_that_every_row_needs_is_read_once_by_each_core(launched, cores):
    a, b, c = operands(512, 100, 256)
    with nki.counting() as kernels:
        gemm(a, b, c, 1.0)
    assert all(cost.hbm_read_bytes == a.nbytes + cores * b.nbytes for _, cost in kernels)


def test_what_does_not_fit_in_sbuf_is_read_again(launched):
    a, b, c = operands(129, 9, 128 * 60)
    gemm(a, b, c, 1.0)
    assert torch.equal(c, a @ b.T)


def test_a_loop_bound_from_memory_discards_the_other_steps(launched):
    @lw.kernel([lw.WorkgroupConstraint(M), lw.TilingConstraint(N, 16)])
    def prefix(x: lw.Memory[M, N], stop: lw.Memory[()], out: lw.Memory[M]):
        @lw.iterate(N, [lw.Register[M](0)], stop=lw.read(stop))
        def total(acc):
            return acc + lw.sum(lw.read(x), N) + 1

        lw.write(total, out)

    x, out = whole(5, 70), torch.empty(5)
    for stop in (0, 21, 70):
        prefix(x, torch.tensor(stop), out)
        assert torch.equal(out, x[:, :stop].sum(1) + -(-stop // 16))


def test_names_that_python_or_nki_uses_do_not_clash(launched):
    @lw.kernel([lw.WorkgroupConstraint(M)])
    def load(nl: lw.Memory[M], range: lw.Memory[M], i: int):
        psum = lw.read(nl, {M: (lw.self_index(M) + i) % M})
        store = psum * psum
        lw.write(store + psum, range)

    x, out = whole(9), torch.empty(9)
    load(x, out, 2)
    assert torch.equal(out, (x * x + x).roll(-2))


def test_long_statements_keep_their_meaning():
    names = [f"argument_{n}" for n in range(30)]
    for text in (f"f({', '.join(names)})", f"x = {' + '.join(names)}", f"x = f(a) + g({names})"):
        lines = broken(text, "")
        assert max(map(len, lines)) <= 100
        assert ast.dump(ast.parse("\n".join(lines))) == ast.dump(ast.parse(text))


def test_a_value_that_nki_cannot_hold_is_refused_at_its_line():
    axes = lw.symbols("A B C E F G")

    @lw.kernel()
    def deep(x: lw.Memory[axes], out: lw.Memory[axes]):
        value = lw.read(x)
        lw.write(value, out)

    with pytest.raises(TargetError, match=r"(?s)4 free dimensions.*value = lw.read\(x\)"):
        lw.compile(deep, *torch.empty([2] * 7), target="trn2")


def test_tiles_that_cannot_fit_sbuf_are_refused():
    @lw.kernel([lw.WorkgroupConstraint(M, 128)])
    def double(x: lw.Memory[M, D], y: lw.Memory[M, N], out: lw.Memory[M, D]):
        lw.write(lw.sum(lw.read(x) * lw.read(y), N), out)

    x = torch.empty(4, 4096, device="meta")
    with pytest.raises(TargetError, match=r"test_nki\.py.*of each SBUF partition"):
        lw.compile(double, x, x, x, target="trn2")


# Files and the command line


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("nki") / "gemm.py"
    compiled = lw.compile(gemm, *operands(8, 1024, 512), 1.0, target="trn2")
    assert (next(iter(compiled.stages)), list(compiled.stages)[-1]) == ("graph", "nki")
    compiled.save(path)
    assert path.read_text().startswith(compiled.stages["nki"])
    return path


def test_a_saved_module_takes_other_sizes_and_strides(launched, saved):
    a, b, c = operands(130, 3, 17)
    lw.load(saved)(a.T.contiguous().T, b, c, 2.0)
    assert torch.equal(c, a @ b.T * 2)
    with pytest.raises(ArgumentError, match="compiled for shift below"):
        lw.load(saved)(a, b, c, 2.0, 2**40)


def test_a_saved_module_needs_the_device_or_emulation(saved):
    with pytest.raises(ArgumentError, match="compiled for trn2"):
        lw.load(saved)(*operands(8, 8, 8), 1.0)


def test_an_edited_or_newer_module_is_refused(saved, tmp_path, monkeypatch):
    path = tmp_path / "other.py"
    path.write_text(saved.read_text().replace("nl.multiply", "nl.add"))
    with pytest.raises(ArtifactError, match="checksum"):
        lw.load(path)
    module = nki.NkiModule.from_bytes(saved.read_bytes(), "")
    with monkeypatch.context() as patch:
        patch.setattr(nki, "FORMAT_VERSION", nki.FORMAT_VERSION + 1)
        path.write_bytes(module.to_bytes())
    with pytest.raises(ArtifactError, match="format version"):
        lw.load(path)


def command(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main([str(argument) for argument in arguments])
    return stopped.value.code


def test_the_command_line_compiles_and_simulates(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    a, b, _ = operands(5, 6, 7)
    np.save("a.npy", a.numpy())
    np.save("b.npy", b.numpy())
    rest = "--arg", "c=f32[5,6]", "--arg", "alpha=2.0"
    shapes = "--arg", "a=f32[5,7]", "--arg", "b=f32[6,7]"
    assert command("compile", f"{__file__}:gemm", "--target", "trn2", *shapes, *rest) == 0
    arrays = "--arg", "a=a.npy", "--arg", "b=b.npy", "--arg", "shift=1"
    assert command("simulate", "gemm_nki.py:gemm", *arrays, *rest, "-o", "c.npz") == 0
    assert np.array_equal(np.load("c.npz")["arr_0"], (a @ b.T * 2 + 1).numpy())
    assert "nc_matmul: 8" in capsys.readouterr().out
    assert command("simulate", "gemm_nki.py:gemm", *shapes) == 1
    assert "missing" in capsys.readouterr().err
