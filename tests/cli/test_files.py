"""Files as users name and save them."""

import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from iree.compiler.tools.binaries import find_tool
from test_cli import flags, run  # noqa: F401

import lorawave as lw
from lorawave.runtime import builds, cache

# ruff: noqa: F811

KERNEL = """import lorawave as lw
M = lw.symbols("M")
@lw.kernel([])
def twice(a: lw.Memory[M], out: lw.Memory[M]):  # é
    lw.write(lw.read(a) * 2, out)
"""
ARGUMENTS = flags("a=f32[4]", "out=f32[4]")
AWKWARD = "a b(c)'d\"e;$(touch sprung)`touch sprung`&%*[é]"


@pytest.fixture(autouse=True)
def _kernel_file(run, monkeypatch):
    Path("k.py").write_text(KERNEL, "utf-8")
    yield
    for name in ("helper", "late"):
        sys.modules.pop(name, None)


def contents():
    return {file: file.read_bytes() for file in Path().iterdir() if file.is_file()}


def assert_refused(run, *command):
    before = contents()
    status, _, err = run(*command)
    assert status == 1 and "this command reads that file" in err and contents() == before


def nki_module(run):
    assert run("compile", "k.py:twice", "--target=trn2", *ARGUMENTS)[0] == 0
    return Path("twice_nki.py")


@pytest.mark.parametrize("command", ["compile", "tune"])
@pytest.mark.parametrize("output", ["k.py", "sub/../k.py", "soft", "hard", "here/k.py", "{}/k.py"])
def test_the_source_is_not_written_over(run, command, output):
    os.mkdir("sub")
    os.symlink("k.py", "soft")
    os.symlink(".", "here")
    os.link("k.py", "hard")
    target = ["--target=trn2"] * (command == "compile")
    assert_refused(run, command, "k.py:twice", *target, *ARGUMENTS, "-o", output.format(Path.cwd()))


@pytest.mark.parametrize("output", ["helper.py", "late.py", "scale.txt"])
def test_what_the_source_imports_or_reads_is_not_written_over(run, output):
    for name in ("helper.py", "late.py", "scale.txt"):
        Path(name).write_text("2")
    head = "import os, pathlib, helper\npathlib.Path('scale.txt').read_text()\nos.chdir('.')\n"
    Path("k.py").write_text(head + KERNEL + "    import late\n", "utf-8")
    for _ in range(2):  # The second time, the modules are loaded already.
        assert_refused(run, "compile", "k.py:twice", "--target=trn2", *ARGUMENTS, "-o", output)


def test_the_default_name_is_not_an_input_either(run):
    os.rename("k.py", "twice_nki.py")
    assert_refused(run, "compile", "twice_nki.py:twice", "--target=trn2", *ARGUMENTS)


def test_simulate_writes_over_none_of_its_inputs(run):
    module = nki_module(run)
    module.write_text(module.read_text() + "\nimport helper\n")
    Path("helper.py").write_text("")
    np.save("a.npy", np.ones(4, np.float32))
    command = "simulate", f"{module}:twice", *flags("a=a.npy", "out=f32[4]"), "-o", "result"
    for file in (module, "helper.py", "a.npy"):
        os.symlink(file, "result.npz")
        assert_refused(run, *command)
        os.unlink("result.npz")
    for _ in range(2):  # An earlier result is no input.
        assert run(*command)[0] == 0 and np.load("result.npz")["arr_0"].tolist() == [2] * 4


def test_the_output_goes_where_it_was_named_and_stays_what_it_is(run):
    os.mkdir("sub")
    os.symlink("sub/real.py", "link.py")
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    Path("k.py").write_text("import os; os.chdir('sub')\n" + KERNEL, "utf-8")
    for output in ("link.py", "pipe"):
        assert run("compile", "k.py:twice", "--target=trn2", *ARGUMENTS, "-o", output)[0] == 0
        os.chdir("..")
    assert Path("link.py").is_symlink() and stat.S_ISFIFO(os.stat("pipe").st_mode)
    with open(reader, "rb") as piped:
        assert piped.read() == Path("sub/real.py").read_bytes()


SAVED = {
    "a byte order mark": lambda text: text.encode("utf-8-sig"),
    "Windows' line ends": lambda text: text.replace("\n", "\r\n").encode(),
    "a declared encoding": lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_source_is_read_as_python_reads_it(run, save):
    Path("k.py").write_bytes(save(KERNEL))
    Path("helper.py").write_bytes(save("# é\n"))
    module = nki_module(run)
    module.write_bytes(save(module.read_text() + "\nimport helper  # é\n"))
    status, out, _ = run("simulate", f"{module}:twice", *ARGUMENTS)
    assert status == 0 and "result 0: float32[4], 0 NaN" in out


@pytest.mark.parametrize("command", ["compile", "simulate", "tune"])
@pytest.mark.parametrize(
    ("data", "wording"),
    [
        (b"PK\3\4-\0\0\0\xff", "k.py is not Python source: it is a binary file such as a .vmfb"),
        (KERNEL.encode("utf-16"), "or text in UTF-16"),
        (KERNEL.encode("latin-1"), "Python cannot decode k.py"),
        (b"import sys\nsys.exit(0)", "k.py:2: This called sys.exit(0), so nothing was written"),
    ],
    ids=["binary", "UTF-16", "Latin-1", "exit"],
)
def test_a_file_that_is_no_module_gets_a_message(run, command, data, wording):
    Path("k.py").write_bytes(data)
    status, out, err = run(command, "k.py:twice", *ARGUMENTS)
    assert (status, out, os.listdir()) == (1, "", ["k.py"]) and wording in err


def test_an_exit_while_tracing_is_a_failure(run):
    Path("k.py").write_text(KERNEL + "    raise SystemExit\n", "utf-8")
    status, _, err = run("compile", "k.py:twice", *ARGUMENTS)
    assert status == 1 and "k.py:6: This called sys.exit(None)" in err


@pytest.fixture
def awkward(run, monkeypatch):
    """The temporary folder, the cache, IREE's tools and the kernel all lie in such a folder."""
    (folder := Path(AWKWARD).absolute()).mkdir()
    for tool in ("iree-compile", "iree-opt", "iree-lld"):
        (folder / tool).symlink_to(find_tool(tool))
    for name in ("TMPDIR", "LORAWAVE_CACHE_DIR", "IREE_TOOL_PATH"):
        monkeypatch.setenv(name, str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(builds, "known", {})
    yield folder
    assert not list(Path().rglob("sprung")) and not list(folder.glob("lorawave-*"))


@pytest.mark.parametrize("target", ["cpu", "gfx942"])
def test_any_folder_works_and_none_is_run(run, awkward, target):
    file = Path("k.py").rename(awkward / "k.py")
    assert run("compile", f"{file}:twice", "--target", target, *ARGUMENTS)[0] == 0
    assert lw.load("twice.vmfb").target == target and len(cache.entries()) == 2


@pytest.mark.full
def test_any_folder_works_for_export(awkward):
    assert lw.export(torch.nn.ReLU(), torch.ones(3)).vmfb


@pytest.mark.full
def test_nothing_needs_fcntl_or_fork_hooks(run):
    script = (
        "import os, sys, torch\n"
        "sys.modules['fcntl'] = None\n"
        "del os.register_at_fork\n"
        "for name in [x for x in sys.modules if x.startswith('filelock')]: del sys.modules[name]\n"
        "import lorawave.cli, lorawave.ops, lorawave.runtime.cpu, lorawave.runtime.tuning as t, k\n"
        "k.twice(torch.ones(4), out := torch.empty(4))\n"
        "t.store(t.Path('t.json'), t.Tuning('twice'))\n"
        "print(out.tolist(), len(t.read(t.Path('t.json'))))"
    )
    environment = os.environ | {"LORAWAVE_CACHE_DIR": "cache"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.stdout.strip() == b"[2.0, 2.0, 2.0, 2.0] 1", done.stderr
