"""Random kernels against the interpreter. `python -m tests.fuzz` runs more, and shows a seed."""

import pytest
from fuzz.case import WrongResult
from fuzz.gradients import check_gradients
from fuzz.kernels import generate
from fuzz.lowered import lowered
from fuzz.split import split

import lorawave as lw
from lorawave import passes
from lorawave.autodiff.reverse import Reverse
from lorawave.codegen.targets import GPUS
from lorawave.dsl.errors import ResourceError, TargetError


def seeds(quick, full):
    rest = (pytest.param(seed, marks=pytest.mark.full) for seed in range(quick, full))
    return pytest.mark.parametrize("seed", [*range(quick), *rest])


@seeds(40, 300)
def test_the_passes_keep_a_kernels_meaning(seed):
    assert generate(seed).check(wrap=lambda kernel: lowered(kernel, seed)) is None


@seeds(12, 200)
def test_splitting_an_axis_keeps_a_kernels_meaning(seed):
    assert generate(seed).check(wrap=lambda kernel: split(kernel, seed, lowered)) is None


def skip_if_too_large(refusal):
    if refusal is not None:
        pytest.skip(f"does not fit: {refusal.message}")


@seeds(8, 100)
def test_compiled_code_agrees(place, seed):
    skip_if_too_large(generate(seed).check(place.device))


DISTINCT = [name for name, target in GPUS.items() if target.tma or not target.tuned_as]


@seeds(len(DISTINCT), 60)
def test_an_emulated_gpu_agrees(seed):
    """The other targets differ from one of these only in numbers."""
    with lw.emulate(DISTINCT[seed % len(DISTINCT)]):
        skip_if_too_large(generate(seed).check())


@pytest.mark.full
def test_a_step_may_pass_two_operands_between_warps():
    with lw.emulate("sm_90a"):
        assert generate(111).check() is None


def test_a_tile_that_a_loop_masks_outlives_the_loop():
    with lw.emulate("sm_90a"):
        assert generate(34).check() is None


@seeds(30, 400)
def test_derived_kernels_give_the_interpreters_gradients(seed):
    with lw.emulate("interpreter"):
        assert check_gradients(generate(seed)) is None


@seeds(2, 40)
def test_compiled_gradients_agree(place, seed):
    skip_if_too_large(check_gradients(generate(seed), place.device))


def test_dropped_guards_are_caught(monkeypatch):
    monkeypatch.setattr(Reverse, "_guarded", lambda self, term, *guards: term)
    with pytest.raises(WrongResult), lw.emulate("interpreter"):
        for seed in range(20):
            check_gradients(generate(seed))


def test_only_a_kernel_that_does_not_fit_is_excused():
    def raising(error):
        def launch(*args):
            raise error

        return lambda kernel: launch

    too_large = ResourceError("The tiles are too large.")
    assert generate(0).check(wrap=raising(too_large)) is too_large
    with pytest.raises(TargetError, match="INVALID_PTX"):
        generate(0).check(wrap=raising(TargetError("CUDA_ERROR_INVALID_PTX")))


def test_a_seed_fixes_its_kernel():
    assert str(generate(7)) == str(generate(7)) != str(generate(8))


def test_dropped_masks_are_caught(monkeypatch):
    def mask_edges(program):
        return program

    monkeypatch.setattr(passes, "mask_edges", mask_edges)
    with pytest.raises(WrongResult):
        for seed in range(20):
            generate(seed).check(wrap=lowered)
