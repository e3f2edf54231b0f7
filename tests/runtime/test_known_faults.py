"""Inputs on which other kernel libraries have failed, that concern no single operator.

Those of attention are in test_attention_faults.py, and those of LoRA in test_lora.py.
"""

import multiprocessing
import os
import subprocess
import sys

import pytest
import torch
from tensors import assert_equal, poisoned, whole

import lorawave as lw
from lorawave.runtime import cache

B, M, N = lw.symbols("B M N")


@lw.kernel([lw.WorkgroupConstraint(M)])
def shifted(x: lw.Memory[M], out: lw.Memory[M], by: lw.Const):
    lw.write(lw.read(x) + by, out)


def compile_in_step(rank, barrier, folder, variants):
    os.environ["LORAWAVE_CACHE_DIR"] = folder
    for by in range(variants):
        barrier.wait(timeout=300)
        shifted(torch.ones(5), out := torch.zeros(5), by)
        assert out.tolist() == [1 + by] * 5
        if rank == 0 and by == 0:  # As `lorawave cache --clear` would, while the others go on.
            for entry in cache.entries():
                entry.unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("processes", "variants"), [(2, 2), pytest.param(4, 8, marks=pytest.mark.full)]
)
def test_processes_compile_in_step_into_one_empty_cache(processes, variants, tmp_path):
    multiprocessing.set_forkserver_preload(["torch._dynamo", "lorawave.check", "pytest"])
    folder, barrier = tmp_path / "cache", multiprocessing.get_context("forkserver").Barrier
    arguments = barrier(processes), str(folder), variants
    torch.multiprocessing.start_processes(
        compile_in_step, arguments, processes, start_method="forkserver"
    )
    left = [path.suffix for path in folder.iterdir()]
    assert left in ([".vmfb"] * variants, [".vmfb"] * (variants - 1))


def test_the_cpu_needs_no_cuda_toolchain_and_no_compiler_on_the_path():
    script = (
        "import sys, torch\n"
        "sys.modules['cuda'] = sys.modules['cuda.bindings'] = None\n"  # Importing them now fails.
        "from lorawave import ops, reference\n"
        "given = torch.randn(4, 8), (4, 8), torch.ones(1, 8), torch.ones(4, 1), torch.ones(4, 1)\n"
        "found = [x.symmetric_quantize_lora(*given, -8, 7, 16, 1e-16) for x in (ops, reference)]\n"
        "print(torch.equal(*found))"
    )
    bare = os.environ | {"PATH": "", "CUDA_HOME": os.devnull, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", script], env=bare, capture_output=True, text=True)
    assert done.stdout == "True\n", done.stderr


def test_column_sums_are_right_or_name_the_axis(place):
    def column_sums(store):
        @lw.kernel([lw.WorkgroupConstraint(M, 32), lw.WorkgroupConstraint(N)])
        def kernel(x: lw.Memory[M, N], out: lw.Memory[N]):
            store(lw.sum(lw.read(x), M), out)

        out = torch.zeros(96, device=place.device)
        kernel(torch.ones(128, 96, device=place.device), out)
        return out

    assert column_sums(lw.atomic_add).tolist() == [128] * 96
    with pytest.raises(lw.KernelError, match=r"\bM\b.*atomic_add"):
        column_sums(lw.write)


@lw.kernel([lw.WorkgroupConstraint(B)])
def scale_rows(acc: lw.Memory[B, M, N], factor: lw.Memory[B, M], out: lw.Memory[B, M, N]):
    lw.write(lw.read(acc) * lw.read(factor), out)


def assert_each_row_has_its_own_factor(place):
    acc, out = whole((4, 8, 64), lw.f32, place), poisoned((4, 8, 64), lw.f32, place)
    factor = torch.arange(32.0, device=place.device).view(4, 8)
    scale_rows(acc, factor, out)
    assert_equal(out, acc * factor[..., None])


def test_each_row_has_its_own_factor(place):
    assert_each_row_has_its_own_factor(place)


@pytest.mark.parametrize("place", ["trn2", "gfx942"], indirect=True)
def test_each_row_has_its_own_factor_in_the_emulators(place):
    assert_each_row_has_its_own_factor(place)
