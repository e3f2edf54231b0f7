"""Random kernels against the interpreter. `python -m tests.fuzz` runs more, and shows a seed."""

import pytest
from fuzz.case import WrongResult
from fuzz.kernels import generate
from fuzz.lowered import lowered

import lorawave as lw
from lorawave import passes
from lorawave.codegen.targets import GPUS
from lorawave.dsl.errors import TargetError


def seeds(quick, full):
    rest = (pytest.param(seed, marks=pytest.mark.full) for seed in range(quick, full))
    return pytest.mark.parametrize("seed", [*range(quick), *rest])


@seeds(40, 300)
def test_the_passes_keep_a_kernels_meaning(seed):
    assert generate(seed).check(wrap=lambda kernel: lowered(kernel, seed)) is None


def assert_right_or_too_large(refusal):
    assert refusal is None or isinstance(refusal, TargetError), refusal


@seeds(8, 100)
def test_compiled_code_agrees(place, seed):
    assert_right_or_too_large(generate(seed).check(place.device))


@seeds(len(GPUS), 60)
def test_an_emulated_gpu_agrees(seed):
    with lw.emulate(list(GPUS)[seed % len(GPUS)]):
        assert_right_or_too_large(generate(seed).check())


def test_a_seed_fixes_its_kernel():
    assert str(generate(7)) == str(generate(7)) != str(generate(8))


def test_dropped_masks_are_caught(monkeypatch):
    def mask_edges(program):
        return program

    monkeypatch.setattr(passes, "mask_edges", mask_edges)
    with pytest.raises(WrongResult):
        for seed in range(20):
            generate(seed).check(wrap=lowered)
