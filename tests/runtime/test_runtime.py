"""Compiling once, the disk cache, saved kernels and `lw.emulate`."""

import contextlib
import dataclasses
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensors import assert_equal

import lorawave as lw
from lorawave.codegen import targets
from lorawave.dsl.errors import ArgumentError, ArtifactError, TargetError
from lorawave.runtime import artifact, builds, cache

M, N = lw.symbols("M N")


def make(tile=None, exact=False):
    """A kernel that remembers nothing, as in a new process."""

    @lw.kernel([lw.WorkgroupConstraint(M, tile)], exact=exact)
    def scale(a: lw.Memory[M, N], out: lw.Memory[M, N], negate: bool, by: float = 2.0):
        lw.write(lw.read(a) * (-by if negate else by), out)

    return scale


def check(kernel, rows=5, columns=3, dtype=lw.f32, device="cpu"):
    a = torch.randn(rows, columns, device=device).to(dtype)
    out = torch.full_like(a, torch.nan)
    kernel(a, out, True, 0.5)
    assert_equal(out, a * -0.5)


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Starts with empty caches, and lists the target of each run of the compiler."""
    monkeypatch.setenv("LORAWAVE_CACHE_DIR", str(tmp_path / "cache"))
    builds.known.clear()
    seen, lowered = [], builds.lowered
    monkeypatch.setattr(builds, "lowered", lambda *x: seen.append(x[1]) or lowered(*x))
    return seen


def check_afresh():
    builds.known.clear()
    check(make())


# Caches


def test_sizes_of_constrained_axes_cause_no_compile(place, compiles):
    kernel = make()
    for rows in range(100, 140):
        check(kernel, rows, 8, device=place.device)
    assert len(compiles) == (place.name != "interpreter")


def test_equal_kernels_share_code_in_memory_and_on_disk(compiles):
    check(first := make())
    (entry,) = cache.entries()
    saved = entry.read_bytes()
    entry.unlink()
    check(make())
    entry.write_bytes(saved)
    check_afresh()
    assert compiles == ["cpu"]
    a = torch.ones(5, 3)
    assert lw.compile(make(), a, a, True).stages == lw.compile(first, a, a, True).stages


@pytest.mark.parametrize(
    "damage",
    [lambda x: x[: len(x) // 2], lambda x: x[:999] + bytes([x[999] ^ 1]) + x[1000:]],
    ids=["cut", "altered"],
)
def test_a_damaged_entry_is_compiled_again(compiles, damage):
    check_afresh()
    (entry,) = cache.entries()
    entry.write_bytes(damage(entry.read_bytes()))
    check_afresh()
    check_afresh()
    assert compiles == ["cpu", "cpu"]


def test_a_cache_that_cannot_be_written_only_costs_time(compiles):
    cache.directory().write_text("a file where the folder should be")
    check_afresh()
    assert (compiles, cache.entries()) == (["cpu"], {})


def test_whatever_changes_the_code_changes_the_key(monkeypatch):
    class KeyFound(Exception):
        pass

    def stop(key):
        raise KeyFound(key)

    def key(kernel=None, a=None, negate=True, target="cpu"):
        builds.known.clear()
        a = torch.ones(5, 3) if a is None else a
        with pytest.raises(KeyFound) as caught:
            lw.compile(kernel or make(), a, a, negate, target=target)
        return caught.value.args[0]

    monkeypatch.setattr(cache, "Entry", stop)
    assert key() == key() == key(a=torch.ones(77, 3)) == key(make().tuned({M: 4}, "sm_80"))
    keys = [key(), key(make(8)), key(make(exact=True)), key(make().tuned({M: 4}))]
    keys += [key(negate=False), key(target="sm_80"), key(target="gfx942")]
    keys += [key(a=a) for a in (torch.ones(5, 4), torch.ones(5, 3).half(), torch.ones(3, 5).T)]
    keys.append(key(a=torch.empty(2**31, 3, device="meta")))
    other = targets.CpuTarget("cpu", 8, 16, "x86_64", ("another",))
    monkeypatch.setattr(targets, "host", lambda: other)
    keys.append(key())
    monkeypatch.setattr(cache, "_toolchain", lambda: "another release")
    keys.append(key())
    assert len(set(keys)) == len(keys)


@pytest.mark.full
def test_the_operators_run_from_a_warm_cache_without_the_compiler(compiles):
    script = (
        "import sys, torch; from lorawave import ops\n"
        "x = torch.ones(1, 1, 8, 8, requires_grad=True)\n"
        "ops.lora_linear(ops.attention(x, x, x), *[x[0, 0]] * 3).sum().backward()\n"
        "print('iree.compiler' in sys.modules)"
    )
    runs = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert runs == ["True\n", "False\n"]


def test_a_warm_cache_and_a_saved_file_need_no_compiler(compiles, saved):
    check_afresh()
    script = (
        "import sys; sys.modules['iree.compiler'] = None\n"  # Importing it now fails.
        "import lorawave as lw, test_runtime as t\n"
        "t.check(t.make()); t.check(lw.load(sys.argv[1])); print('ran')"
    )
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    done = subprocess.run(
        [sys.executable, "-c", script, saved],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "ran\n", done.stderr


# Compiled and saved kernels


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path, a = tmp_path_factory.mktemp("saved") / "scale.vmfb", torch.empty(8, 3, device="meta")
    lw.compile(make(), a, a, True, target="cpu").save(path)
    return path


def test_a_compiled_kernel_has_stages_and_keeps_what_it_fixed():
    a = torch.ones(5, 3)
    kernel = lw.compile(make(), a, a, negate=True)
    assert [x for x in kernel.stages if x in ("asm", "graph", "mlir")] == ["graph", "mlir", "asm"]
    check(kernel, rows=70)
    with pytest.raises(ArgumentError, match="N is 3 in the compiled kernel"):
        check(kernel, columns=4)
    with pytest.raises(ArgumentError, match=r"'a' .* must be torch.float32"):
        check(kernel, dtype=lw.f16)
    with pytest.raises(ArgumentError, match=r"compiled with \{'negate': True\}"):
        kernel(a, a, False)


def test_code_for_another_target_refuses_these_tensors():
    a = torch.ones(5, 3)
    kernel = lw.compile(make(), a, a, True, target="gfx942")
    with pytest.raises(ArgumentError, match="compiled for gfx942, but its tensors are on cpu"):
        check(kernel)
    with lw.emulate("gfx942"):
        check(kernel)


def test_a_saved_kernel_takes_every_size_and_stride(saved):
    kernel = lw.load(saved)
    for rows in (0, 1, 1000):
        check(kernel, rows)
    a, frame = torch.randn(3, 9).T, torch.zeros(9, 7)
    kernel(a, frame[:, 1:6:2])  # Without its compile-time argument, and with the default.
    assert_equal(frame[:, 1:6:2], a * -2)
    assert not frame[:, ::2].any()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_saved_kernel_runs_on_the_gpu(tmp_path):
    a = torch.ones(8, 8, device="cuda")
    lw.compile(make(), a, a, True).save(tmp_path / "scale.vmfb")
    for rows in (0, 1, 1000):
        check(lw.load(tmp_path / "scale.vmfb"), rows, 8, device="cuda")


def test_a_saved_kernel_checks_what_it_assumes(saved):
    kernel, a = lw.load(saved), torch.ones(5, 3)
    for arguments, wording in [
        ((a.half(), a), "'a' .* must be torch.float32"),
        ((a.T, a.T), "N is 3 in the compiled kernel"),
        ((a, a, False, 1.0), "'negate' .* saved as True, not False"),
        ((a,), "takes the arguments a, out, negate, by"),
        ((a, a, True, 1.0, 1.0), "takes the arguments a, out, negate, by"),
        ((a, a[:4]), r"'out' .* shape \[4, 3\] .* M is 5 in 'a'"),
        ((a[0], a), "'a' .* must have 2 dimensions"),
        ((a.numpy(), a), "'a' .* must be a torch.Tensor, not ndarray"),
        ((a, None), "'out' .* must be a torch.Tensor, not NoneType"),
        ((a, a[:1].expand(5, 3)), "'out' .* broadcast view"),
        ((a, a, True, "2"), "'by' .* must be a float, not str"),
        ((a, a.to("meta")), "'out' .* is on meta"),
        ((a.to("meta"), a.to("meta")), "on the device 'meta'"),
    ]:
        with pytest.raises(ArgumentError, match=wording):
            kernel(*arguments)


def test_a_saved_file_is_the_same_from_a_cold_cache_and_a_warm_one(compiles, tmp_path):
    a, paths = torch.empty(8, 3, device="meta"), [tmp_path / "cold.vmfb", tmp_path / "warm.vmfb"]
    for path in paths:
        builds.known.clear()
        lw.compile(make(), a, a, True).save(path)
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert len(compiles) == 2


def sealed(data):
    return data + artifact._digest(data)


def test_a_file_for_another_target_or_another_iree_is_refused(saved, tmp_path):
    good, path = artifact.Artifact.from_bytes(saved.read_bytes(), ""), tmp_path / "other.vmfb"
    for change, wording in [
        ({"target": "sm_200"}, "saved for sm_200.* Upgrade"),
        ({"vmfb": good.vmfb.replace(b"IREE", b"ELSE", 1)}, "code of 'scale' .* Save it again"),
    ]:
        path.write_bytes(dataclasses.replace(good, **change).to_bytes())
        with pytest.raises(ArtifactError, match=wording):
            check(lw.load(path))


def test_a_saved_nki_module_loads_with_the_line_ends_of_windows(tmp_path):
    a, path = torch.ones(5, 3), tmp_path / "scale.py"
    lw.compile(make(), a, a, True, target="trn2").save(path)
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    with lw.emulate("trn2"):
        check(lw.load(path))


def test_files_that_cannot_be_loaded(saved, tmp_path, monkeypatch):
    data, path = saved.read_bytes(), tmp_path / "other.vmfb"
    bare = data[: data.index(b"lorawave/manifest.json") - 30]
    with monkeypatch.context() as patch:
        patch.setattr(artifact, "FORMAT_VERSION", 99)
        a = torch.empty(8, 3, device="meta")
        lw.compile(make(), a, a, True, target="cpu").save(path)
    for content, wording in [
        (path.read_bytes(), "format version 99.* Upgrade"),
        (b"", "not saved by lorawave"),
        (pickle.dumps({"weight": [1.0]}), "not saved by lorawave"),
        (b'"""A module."""\n', "not saved by lorawave"),
        (sealed(b"lorawave/manifest.json"), "cannot read .*BadZipFile"),
        (bare, "not saved by lorawave"),
        (data[:-9], "damaged"),
        (data[:999] + bytes([data[999] ^ 1]) + data[1000:], "damaged"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ArtifactError, match=f"other.vmfb .*{wording}"):
            lw.load(path)
    monkeypatch.setattr(targets, "host", lambda: targets.CpuTarget("cpu", 4, 16, "riscv64", ()))
    with pytest.raises(ArtifactError, match=r"a CPU with .* which this one lacks"):
        lw.load(saved)


def test_the_interpreter_has_nothing_to_save(tmp_path):
    a = torch.ones(5, 3)
    with pytest.raises(TargetError, match="no code to save"):
        lw.compile(make(), a, a, True, target="interpreter").save(tmp_path / "scale.vmfb")


# Calls


@pytest.mark.parametrize("name", ["Scale", "scale.", "\uff53cale"])
def test_a_tuning_entry_whose_name_is_nearly_right_gets_a_warning(name, tmp_path):
    entries = [{"kernel": x, "tiles": {"M": 7}} for x in (name, "scale_rows")]
    path = tmp_path / "tuning.json"
    path.write_text(json.dumps({"format": "lorawave-tuning", "version": 1, "entries": entries}))
    with pytest.warns(RuntimeWarning, match=f"'{name}', which does not apply") as caught:
        make().tuned(path)
    assert [x.filename for x in caught] == [__file__]


def test_emulation_nests_and_lists_what_ran():
    kernel = make()
    with lw.emulate("interpreter") as outer:
        check(kernel)
        with contextlib.suppress(KeyError), lw.emulate("cpu") as inner:
            check(kernel)
            raise KeyError
        check(kernel)
    check(kernel)
    assert [(x.name, x.target) for x in outer] == [("scale", "interpreter")] * 2
    assert [x.target for x in inner] == ["cpu"]


def test_autograd_notices_a_kernels_writes():
    x, factor = torch.ones(5, 3, requires_grad=True), torch.ones(5, 3)
    loss = (x * factor).sum()
    make()(x, factor, True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_constants_that_compare_equal_are_told_apart():
    @lw.kernel([])
    def fill(out: lw.Memory[M], values: lw.Const):
        lw.write(1 / (lw.cast(200, lw.u8) * values[0] * 2), out)

    out, found = torch.ones(1), []
    with lw.emulate("interpreter"):
        for value in (0.0, -0.0, 1, 1.0):
            fill(out, (value,))
            found.append((1 / out).round().item() if value else out.item())
    assert found == [torch.inf, -torch.inf, 144, 400]
