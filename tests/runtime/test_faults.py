"""The cache and the runtime among other processes and threads, and when the machine fails them."""

import copy
import errno
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tensors import assert_equal
from test_runtime import M, N, check, check_afresh, compiles, make  # noqa: F401

import lorawave as lw
from lorawave import ops
from lorawave.codegen import targets
from lorawave.dsl.errors import ArgumentError
from lorawave.runtime import cache, signatures

# ruff: noqa: F811

full = pytest.mark.full
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
FORK = multiprocessing.get_context("fork")


def forked(*functions):
    """Runs the functions at once, each in a process of its own, and gives the exit codes."""
    children = [FORK.Process(target=function, daemon=True) for function in functions]
    for child in children:
        child.start()
    for child in children:
        child.join(300)
        child.kill()
    return [child.exitcode for child in children]


def in_the_cache():
    return sorted(cache.directory().iterdir())


def break_writes(monkeypatch, fault):
    """A write to the cache gets half way, and then meets `fault`."""
    write = Path.write_bytes

    def half(path, data):
        if path.parent != cache.directory():
            return write(path, data)
        write(path, data[: len(data) // 2])
        return fault()

    monkeypatch.setattr(Path, "write_bytes", half)


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


# The disk cache


@full
def test_eight_processes_fill_one_cache(compiles):
    together, variants = FORK.Barrier(8), range(2, 5)

    def work():
        for columns in variants:
            together.wait(200)
            check(make(), columns=columns)

    assert forked(*[work] * 8) == [0] * 8
    for columns in variants:
        check(make(), columns=columns)
    assert (compiles, len(in_the_cache())) == ([], len(variants))


def test_processes_that_evict_each_other_read_whole_entries_or_none(compiles, monkeypatch):
    check_afresh()
    (path,) = cache.entries()
    artifact, room = cache.Entry(path.stem).fetch(), 3 * path.stat().st_size
    monkeypatch.setattr(cache, "limit", lambda: room)

    def work():
        for n in range(40):
            key = f"{n % 7:064}"
            cache.Entry(key).store(replace(artifact, extra={"key": key}))
            assert (cache.Entry(key).fetch() or artifact).vmfb == artifact.vmfb

    assert forked(*[work] * 8) == [0] * 8
    cache.trim(room)
    assert in_the_cache() == sorted(cache.entries())


def test_a_kill_during_a_write_leaves_files_that_are_swept_later(compiles, monkeypatch):
    def work():
        break_writes(monkeypatch, lambda: os.kill(os.getpid(), signal.SIGKILL))
        check_afresh()

    assert forked(work) == [-signal.SIGKILL]
    left = in_the_cache()
    assert len(left) == 2  # The lock and the half-written entry.
    check_afresh()
    assert (compiles, left[0].exists()) == (["cpu"], True)  # Its writer might still be at work.
    os.utime(left[0], (0, 0))
    cache.trim(cache.limit())
    assert in_the_cache() == list(cache.entries()) != []


def test_a_full_disk_costs_only_the_entry(compiles, monkeypatch):
    break_writes(monkeypatch, failing(errno.ENOSPC))
    check_afresh()
    assert in_the_cache() == []


def test_a_full_disk_keeps_the_file_that_a_save_would_replace(compiles, monkeypatch):
    a, path = torch.ones(5, 3), cache.directory() / "mine.py"
    path.parent.mkdir()
    path.write_text("before")
    break_writes(monkeypatch, failing(errno.ENOSPC))
    with pytest.raises(OSError, match=r"No space left.*mine\.py"):
        lw.compile(make(), a, a, True, target="trn2").save(path)
    assert (in_the_cache(), path.read_text()) == ([path], "before")


def test_a_read_only_cache_is_still_read(compiles, monkeypatch):
    check_afresh()
    before = in_the_cache()
    # Permissions would not stop root.
    break_writes(monkeypatch, failing(errno.EROFS))
    monkeypatch.setattr(os, "utime", failing(errno.EROFS))
    check_afresh()
    check(make(), columns=4)
    assert (len(compiles), in_the_cache()) == (2, before)


def test_a_cpu_with_other_features_gets_its_own_entry(compiles, monkeypatch):
    check_afresh()
    other = replace(targets.host(), features=targets.host().features[1:])
    with monkeypatch.context() as patch:
        patch.setattr(targets, "host", lambda: other)
        check_afresh()
    check_afresh()
    assert (len(compiles), len(cache.entries())) == (2, 2)


def test_a_pickle_or_another_kernel_in_an_entrys_place_is_not_loaded(compiles, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (tmp_path / "sprung",)

    check_afresh()
    (entry,) = cache.entries()
    other = entry.with_stem("0" * 64)
    entry.rename(other)
    entry.write_bytes(pickle.dumps(Trap()))
    assert cache.Entry(other.stem).fetch() is None and cache.Entry(entry.stem).fetch() is None
    assert not (tmp_path / "sprung").exists()


def test_the_least_recently_used_entries_make_room(compiles, monkeypatch):
    check_afresh()
    (path,) = cache.entries()
    artifact, noise = cache.Entry(path.stem).fetch(), {"noise": os.urandom(260_000)}
    a, b, c, d = (letter * 64 for letter in "abcd")
    path.rename(mine := path.with_name("mine.vmfb"))
    monkeypatch.setenv("LORAWAVE_CACHE_MB", "1")
    for age, key in enumerate((a, b, c, d)):
        cache.Entry(key).store(replace(artifact, code=noise, extra={"key": key}))
        os.utime(path.with_stem(key), (age, age))
        assert cache.Entry(a).fetch()
    assert {x.stem for x in cache.entries()} == {a, c, d}
    assert sum(cache.entries().values()) <= 10**6
    monkeypatch.setenv("LORAWAVE_CACHE_MB", "0")
    cache.Entry(a).store(artifact)
    assert in_the_cache() == [mine]


@pytest.mark.parametrize("text", ["2GB", "-1", "0.5"])
def test_a_limit_that_is_no_whole_number_is_refused(monkeypatch, text):
    monkeypatch.setenv("LORAWAVE_CACHE_MB", text)
    with pytest.raises(ArgumentError, match=r"LORAWAVE_CACHE_MB .* whole number of megabytes"):
        cache.limit()


# Threads and processes


@lw.kernel([lw.WorkgroupConstraint(M, 16)])
def double(a: lw.Memory[M, N]):
    lw.write(lw.read(a) * 2, a)


def test_threads_compile_and_call_one_kernel_while_it_forgets_calls(place, monkeypatch):
    monkeypatch.setattr(signatures, "_REMEMBERED", 4)
    kernel, interval = make(), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: check(kernel, 2 + n % 9, 8, device=place.device), range(100)))
    finally:
        sys.setswitchinterval(interval)


def test_a_child_forked_during_another_threads_launches_runs_and_compiles(compiles):
    stop, a = threading.Event(), torch.zeros(500, 3)
    double(a)

    def busy():
        while not stop.is_set():
            double(a)

    def work():
        double(b := torch.ones(500, 3))
        assert_equal(b, torch.full_like(b, 2))
        check_afresh()

    thread = threading.Thread(target=busy)
    thread.start()
    try:
        assert forked(work, work) == [0, 0]
    finally:
        stop.set()
        thread.join()


class Doubled(torch.utils.data.Dataset):
    def __init__(self, kernel):
        self.kernel = kernel

    def __len__(self):
        return 4

    def __getitem__(self, n):
        self.kernel(a := torch.full((100, 3), float(n)))
        return a.mean()


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=full)])
def test_dataloader_workers_call_kernels(start):
    data = Doubled(double)
    assert data[1] == 2
    loader = torch.utils.data.DataLoader(
        data, batch_size=2, num_workers=2, multiprocessing_context=start, timeout=200
    )
    assert torch.cat(list(loader)).tolist() == [0, 2, 4, 6]


def test_a_kernel_that_has_run_can_be_copied_and_pickled():
    double(a := torch.ones(100, 3))
    local, tuned = make(), pickle.loads(pickle.dumps(double.tuned({M: 7})))
    assert pickle.loads(pickle.dumps(double)) is double and copy.deepcopy(local) is local
    assert "M by 7" in lw.compile(tuned, a, target="trn2").stages["nki"]


# Memory


def growth(call, count):
    """The bytes that `count` calls add to Python's heap, and to the resident set."""

    def resident():
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    for n in range(1000):
        call(n)
    before = resident()
    for n in range(count):
        call(n)
    grown = resident() - before
    tracemalloc.start()
    try:
        sizes = []
        # Bounded tables look as if they grew until all their objects were made under tracing.
        for start in range(count, count + 4000, 1000):
            for n in range(start, start + 1000):
                call(n)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    return sizes[-1] - sizes[-2], grown


def launches(folder):
    kernel, a, out = make(), torch.ones(100, 3), torch.ones(100, 3)
    return lambda n: kernel(a, out, True, float(n))


def new_sizes(folder):
    kernel, a = make(), torch.zeros(15000, 3)
    return lambda n: kernel(a[: n + 2], a[: n + 2], True)


def loaded(folder):
    a = torch.zeros(100, 3)
    lw.compile(make(), a, a, True).save(folder / "scale.vmfb")
    kernel = lw.load(folder / "scale.vmfb")
    return lambda n: kernel(a, a.clone())


def training(folder):
    x, weight, a, b = (torch.randn(8, 8, requires_grad=True) for _ in range(4))
    return lambda n: ops.lora_linear(x, weight, a, b).sum().backward()


@linux
@pytest.mark.parametrize(
    "calls", [launches, *(pytest.param(x, marks=full) for x in (new_sizes, loaded, training))]
)
def test_ten_thousand_calls_do_not_grow_memory(calls, tmp_path):
    heap, resident = growth(calls(tmp_path), 10_000)
    assert heap < 30_000 and resident < 1_000_000
