"""Compiles in the background: in parallel, shared between processes, and ended by signals."""

import io
import os
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import filelock
import pytest
import torch
from test_faults import FORK, forked, in_the_cache, linux
from test_runtime import check, check_afresh, compiles, make  # noqa: F401

from lorawave.codegen import jobs
from lorawave.codegen.mlir import toolchain
from lorawave.dsl.errors import CompilerError, TargetError
from lorawave.runtime import builds, cache, progress

# ruff: noqa: F811

pytestmark = [linux, pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")]


def start(columns=3, target="sm_80", tile=None):
    kernel, a = make(tile), torch.ones(5, columns)
    return kernel._variant(*kernel._bind((a, a.clone(), True, 0.5)), target)


def until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return found


def processes_in(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            found += [int(process.name)] * (process / "cwd").readlink().is_relative_to(folder)
        except OSError:  # It has just ended.
            continue
    return found


@pytest.fixture
def slow(compiles, tmp_path, monkeypatch):
    """Every compile hangs in its first tool, until `resume`."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    go, run = tmp_path / "go", jobs.run
    script = f"import os, time\nwhile not os.path.exists({str(go)!r}): time.sleep(0.01)"
    hang = [sys.executable, "-S", "-c", script]
    monkeypatch.setattr(jobs, "run", lambda commands, *rest: run([hang, *commands], *rest))
    yield SimpleNamespace(
        resume=go.touch,
        tools=lambda: processes_in(folder),
        left=lambda: processes_in(folder) + os.listdir(folder),
    )
    jobs.stop()


# In parallel


def test_kernels_compile_together_on_as_many_cores_as_there_are(slow, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    jobs.stop()
    kernels = [start(columns) for columns in (3, 4, 5)]
    for kernel in kernels:
        kernel.check()
    until(lambda: len(slow.tools()) == 2)
    time.sleep(0.2)
    assert len(slow.tools()) == 2
    slow.resume()
    assert all(".entry" in kernel.stages["asm"] for kernel in kernels)
    assert (slow.left(), in_the_cache()) == ([], sorted(cache.entries()))


@pytest.mark.parametrize("target", ["sm_80", "trn2"])
def test_a_kernel_that_does_not_fit_raises_at_each_use(slow, target):
    kernel = start(1 << 17, target, tile=128)
    for use in (kernel.check, kernel.wait, lambda: kernel.stages):
        with pytest.raises(TargetError):
            use()
    assert not list(cache.directory().glob("*"))


def test_a_tools_failure_is_raised_by_the_wait_and_not_remembered(compiles, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(toolchain, "flags", lambda _: ["--no-such-option"])
        kernel = start()
        with pytest.raises(CompilerError, match=r"test_runtime\.py:\d+: IREE failed"):
            kernel.wait()
    assert ".entry" in kernel.stages["asm"]


def test_a_gpu_gets_the_code_before_anyone_waits(compiles, monkeypatch):
    loaded, kernel = [], start()
    launcher = SimpleNamespace(prepare=lambda call: loaded.append(threading.current_thread()))
    monkeypatch.setattr(kernel, "_ready", lambda call: launcher)
    kernel.preload(call := SimpleNamespace(device=torch.device("cuda", 0)))
    assert until(lambda: loaded) != [threading.current_thread()]
    assert kernel._launcher(call) is launcher


def test_postponed_builds_start_longest_first(compiles, monkeypatch):
    loaded, sizes = [], [3, 1 << 17, 5, 4]
    monkeypatch.setattr(builds.Build, "effort", lambda x: max(x._variants[0].sizes.values()))
    with builds.longest_first():
        kernels = [start(columns, tile=128) for columns in sizes]
        for columns, kernel in zip(sizes, kernels):
            kernel._build.follow(lambda job, columns=columns: loaded.append(columns))
        assert all(kernel._pending for kernel in kernels) and not compiles + loaded
        kernels[3].wait()  # It cannot be put off.
    assert loaded == [5, 3]
    with pytest.raises(TargetError):
        kernels.pop(1).check()
    assert not any(kernel.wait()._pending for kernel in kernels)


def test_a_forked_child_gets_the_kernel_that_its_parent_is_compiling(slow, compiles):
    kernel = start()
    until(slow.tools)

    def work():
        slow.resume()
        assert ".entry" in kernel.stages["asm"] and len(compiles) == 1

    assert forked(work) == [0]
    assert kernel.wait() and len(compiles) == 1


# Processes that share a cache


def test_ranks_compile_each_kernel_once(compiles):
    together, total = FORK.Barrier(3), FORK.Value("i", 0)

    def work():
        together.wait(60)
        for kernel in [start(columns) for columns in (3, 4)]:
            kernel.wait()
        with total.get_lock():
            total.value += len(compiles)

    assert (forked(work, work, work), total.value, len(in_the_cache())) == ([0] * 3, 2, 2)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_stopped_holder_blocks_nobody(slow, compiles, monkeypatch, fate):
    holder = FORK.Process(target=lambda: start().wait(), daemon=True)
    holder.start()
    until(slow.tools)
    monkeypatch.setattr(cache, "_STUCK_SECONDS", 0.3 if fate == signal.SIGSTOP else 600)
    kernel = start()
    assert compiles == []
    os.kill(holder.pid, fate)
    slow.resume()
    kernel.wait()
    holder.kill()
    assert compiles == ["sm_80"]


def test_where_the_cache_keeps_nothing_nobody_waits_for_another(slow, compiles, monkeypatch):
    monkeypatch.setenv("LORAWAVE_CACHE_MB", "0")
    for _ in range(2):
        builds.known.clear()
        start().check()
    assert len(compiles) == 2


@pytest.mark.parametrize("error", [PermissionError(), NotImplementedError()])
def test_a_cache_without_locks_still_works(compiles, monkeypatch, error):
    def refuse(*_, **__):
        raise error

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    start().wait()
    assert len(cache.entries()) == 1


# Signals and exits


@pytest.mark.parametrize("whom", ["the process", "its group"])
def test_ctrl_c_ends_every_compile_and_the_next_use_starts_again(slow, whom):
    def interrupt():
        until(slow.tools)
        os.kill(os.getpid() if whom == "the process" else -os.getpid(), signal.SIGINT)

    def work():
        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        first, second = start(3), start(4)
        threading.Timer(0.2, interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            first.wait()
        assert (slow.left(), in_the_cache()) == ([], [])
        with pytest.raises(ChildProcessError):
            os.wait()
        slow.resume()
        assert second.wait()

    assert forked(work) == [0]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("where", ["the main thread", "another", "beside a forked worker"])
def test_a_signal_that_ends_the_process_ends_the_compiler(slow, number, where):
    ready, over = FORK.Event(), FORK.Event()

    def work():
        os.setpgid(0, 0)
        kernel = ThreadPoolExecutor().submit(start).result() if where == "another" else start()
        until(slow.tools)
        if "worker" in where and not os.fork():
            over.wait(100)
            os._exit(0)
        ready.set()
        ThreadPoolExecutor().submit(kernel.wait).result() if where == "another" else kernel.wait()

    (process := FORK.Process(target=work)).start()
    ready.wait(60)
    os.kill(-process.pid if where == "another" else process.pid, number)
    try:
        until(lambda: not slow.left())
    finally:
        over.set()
    process.join()
    assert process.exitcode == -number


def test_a_process_with_its_own_handler_goes_on_when_a_scheduler_signals_all(slow):
    def work():
        seen = []
        signal.signal(signal.SIGTERM, handler := lambda *_: seen.append(True))
        kernel = start()
        (tool,) = until(slow.tools)
        supervisor = int(Path(f"/proc/{tool}/stat").read_text().rpartition(")")[2].split()[1])
        for process in (supervisor, os.getpid()):
            os.kill(process, signal.SIGTERM)
        until(lambda: tool not in slow.tools())
        slow.resume()
        kernel.wait()
        assert (seen, signal.getsignal(signal.SIGTERM), slow.left()) == ([True], handler, [])

    assert forked(work) == [0]


def test_stop_waits_until_a_job_has_freed_what_it_held():
    freed = []

    class Held:
        def __del__(self):
            time.sleep(0.2)
            freed.append(True)

    start = threading.Event()
    job = jobs.Job(lambda held=Held(): start.wait())  # noqa: B008
    start.set()
    job.result()
    jobs.stop()
    assert freed


def test_an_exit_does_not_wait_for_pending_compiles(slow):
    assert forked(lambda: start() and until(slow.tools)) == [0]
    until(lambda: not slow.left())


# Progress


@pytest.mark.parametrize("terminal", [False, True])
def test_a_long_wait_shows_on_a_terminal_and_once_in_a_log(monkeypatch, terminal):
    class Stream(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setattr(sys, "stderr", stream := Stream())
    monkeypatch.setenv("TERM", "xterm")
    for name, value in {"_hidden": False, "_ended": -1e9, "PATIENCE": 100}.items():
        monkeypatch.setattr(progress, name, value)
    with progress.waiting("quick", "cpu"):
        pass
    monkeypatch.setattr(progress, "PATIENCE", 0.01)
    with progress.waiting("gemm", "cpu"):
        until(lambda: "lorawave: compiling gemm for cpu" in stream.getvalue())
    with progress.waiting("softmax", "cpu"):
        until(lambda: "softmax" in stream.getvalue()) if terminal else time.sleep(0.1)
    text = stream.getvalue()
    assert "quick" not in text
    assert text.endswith("\x1b[2K") if terminal else text.count("\n") == 1 and "\x1b" not in text
