"""Files that 0.1.0 wrote for a float32 `gemm` still open. `test_neuron.py` has the NKI module."""

import dataclasses
import os
from pathlib import Path

import pytest
import torch
from tensors import assert_equal, poisoned, whole

import lorawave as lw
from lorawave.codegen import targets
from lorawave.dsl.errors import ArgumentError, ArtifactError
from lorawave.runtime.launch import target_of

M, N, K = lw.symbols("M N K")


@lw.kernel([lw.WorkgroupConstraint(M), lw.WorkgroupConstraint(N), lw.TilingConstraint(K)])
def gemm(a: lw.Memory[M, K], b: lw.Memory[N, K], c: lw.Memory[M, N], alpha: float):
    @lw.iterate(K, init_args=[lw.Register[M, N](0.0)])
    def total(acc):
        return lw.mma(lw.read(a), lw.read(b), acc)

    lw.write(total * alpha, c)


@pytest.fixture
def released():
    if "LORAWAVE_VENDOR_DATA" not in os.environ:
        pytest.skip("LORAWAVE_VENDOR_DATA is not set")
    return Path(os.environ["LORAWAVE_VENDOR_DATA"], "released")


def assert_multiplies(kernel, place):
    a, b = whole((33, 70), lw.f32, place), whole((65, 70), lw.f32, place)
    kernel(a, b, c := poisoned((33, 65), lw.f32, place), 2.0)
    assert_equal(c, 2 * a @ b.T)


def test_a_saved_kernel_runs(released, place):
    target = target_of(torch.empty(0, device=place.device).device)
    if not (path := released / f"gemm_{target}.vmfb").exists():
        pytest.skip(f"There is no sample for {target}.")
    try:
        kernel = lw.load(path)
    except ArtifactError as error:
        if "which this one lacks" not in error.message:
            raise
        pytest.skip(error.message)
    assert_multiplies(kernel, place)


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_a_gpus_file_opens_anywhere(released, target):
    kernel, a = lw.load(released / f"gemm_{target}.vmfb"), torch.ones(2, 2)
    with pytest.raises(ArgumentError, match=f"'gemm' was compiled for {target}"):
        kernel(a, a, a.clone(), 1.0)


def test_a_tuning_file_applies(released):
    a = torch.empty(33, 70)
    tuned = gemm.tuned(released / "tuning.json")
    compiled = lw.compile(tuned, a, a, torch.empty(33, 33), 1.0, target="interpreter")
    assert compiled._program.division.tile_sizes["M"] == 7


def test_only_instructions_tie_a_file_to_its_cpu(tmp_path, monkeypatch):
    if (host := targets.host()).machine != "x86_64":
        pytest.skip("Elsewhere every flag counts.")
    a = torch.empty(33, 70)
    lw.compile(gemm, a, a, torch.empty(33, 33), 1.0).save(path := tmp_path / "gemm.vmfb")

    def without(flag):
        assert flag in host.features
        other = dataclasses.replace(host, features=tuple(set(host.features) - {flag}))
        monkeypatch.setattr(targets, "host", lambda: other)
        return lw.load(path)

    assert without("tsc").name == "gemm"
    with pytest.raises(ArtifactError, match="a CPU with sse2, which"):
        without("sse2")
