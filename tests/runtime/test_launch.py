"""What a launch remembers, and what it hands to a GPU's driver. No GPU is needed."""

import contextlib
import ctypes
import functools
import struct
from functools import partial
from types import SimpleNamespace

import numpy
import pytest
import torch
from tensors import assert_equal

import lorawave as lw
from lorawave.codegen.abi import Entry, Slot, Specialization
from lorawave.dsl.errors import ArgumentError, TargetError
from lorawave.runtime import gpu, launch
from lorawave.runtime.binding import Call

M, N = lw.symbols("M N")


@lw.kernel([lw.WorkgroupConstraint(M)])
def shift(a: lw.Memory[M], out: lw.Memory[M], by: int):
    lw.write(lw.read(a) + (lw.self_index(M) + by) // 3, out)


@lw.kernel([lw.WorkgroupConstraint(M), lw.WorkgroupConstraint(N)])
def copy(a: lw.Memory[M, N], out: lw.Memory[M, N]):
    lw.write(lw.read(a), out)


def test_an_integer_that_wraps_to_a_small_one_does_not_pass_for_a_large_one():
    a, out = torch.zeros(4, dtype=torch.int64), torch.zeros(4, dtype=torch.int64)
    for given, meant in [(2**64 - 1, -1), (2**40, 2**40), (numpy.int64(-7), -7), (True, 1)]:
        shift(a, out, given)
        assert_equal(out, (torch.arange(4) + meant) // 3)
    with pytest.raises(ArgumentError, match="does not fit 64 bits"):
        shift(a, out, 2**64 + 2**40)


def test_a_call_that_only_resembles_the_last_one_is_checked():
    a, out = torch.arange(4.0), torch.zeros(4)
    with lw.emulate("interpreter"):
        shift(a, out, 0)
        for other in (a.to("meta"), a._neg_view(), a.to_sparse(), a[:3], a.double(), [0.0] * 4):
            with pytest.raises(ArgumentError, match="'a'"):
                shift(other, out, 0)


def test_calls_that_differ_only_in_shape_or_strides_are_told_apart(place):
    """They share a hash, and there are more of them than a kernel keeps for one hash."""
    data = torch.arange(1024.0, device=place.device)
    views = [data.as_strided((n, 12 // n), (step, 1)) for n in (2, 3, 6) for step in range(8, 24)]
    for a in [*views, *reversed(views)]:
        out = a.new_empty(a.shape)
        copy(a, out)
        assert_equal(out, a)


@pytest.fixture
def device(monkeypatch):
    """A driver that records each launch's parameters, and a stream that the test can set."""
    state = SimpleNamespace(stream=0, launches=[], allocated=[])

    def launch(workgroups, stream, extra):
        first, data, second, size, end = struct.unpack("<5Q", ctypes.string_at(extra, 40))
        assert (first, second, end) == (1, 2, 0)
        parameters = ctypes.string_at(data, ctypes.c_size_t.from_address(size).value)
        state.launches.append((workgroups, stream, *struct.unpack("<QQqq", parameters)))

    def empty(*arguments, allocate=torch.empty, **options):
        state.allocated.append(allocate(*arguments, **options).fill_(1))
        return state.allocated[-1]

    driver = SimpleNamespace(
        load=lambda *_: None, starter=lambda _, __, n, cluster: partial(launch, n)
    )
    monkeypatch.setattr(gpu, "driver", lambda name: driver)
    monkeypatch.setattr(gpu, "_kept", {})
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(gpu, "current_stream", lambda _: state.stream)
    monkeypatch.setattr(gpu, "multiprocessors", lambda _: 2)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    return state


@pytest.mark.parametrize(
    ("counter", "uneven", "size", "unused"),
    [
        (0, True, 100, (0, 0)),
        (128, True, 100, (0, 0)),
        (128, False, 100, (0, 1)),
        (128, True, 16, (1, 1)),
    ],
)
def test_only_launches_on_the_default_stream_share_their_scratch(
    device, counter, uneven, size, unused
):
    """`unused` is whether the counter is, on that stream and on another."""
    a = torch.zeros(100)
    slots = Slot("address", "a"), Slot("scalar", "by"), Slot("size", "M")
    entry = Entry(
        "k", Specialization({}, {}, ()), slots, {"M": 8}, 32, True, 128, counter, uneven=uneven
    )
    launcher = gpu.GpuLauncher(SimpleNamespace(code={"k": b""}, target="sm_90a"), entry)
    launch = launcher.prepare(Call({"a": a}, {"by": 0}, {"M": size}, a.device, ["a"]))
    for device.stream in (0, 7, 7, 0, 0):
        launch((), [a.data_ptr()], [-3])
    kept, first, second = (x.data_ptr() + 64 * unused[x.dim() == 1] for x in device.allocated)
    kept += 128 - counter  # No other kernel's scratch lies over a counter.
    assert [x[..., :counter].any() for x in device.allocated] == [0, unused[1], unused[1]]
    other = kept + device.allocated[0].stride(0)
    assert device.launches == [
        (2, stream, scratch, a.data_ptr(), -3, size)
        for stream, scratch in [(0, kept), (7, first), (7, second), (0, other), (0, kept)]
    ]
    assert min(x.nbytes for x in device.allocated) == counter + 2 * 128


@pytest.mark.parametrize(
    ("hip", "card", "version", "cause"),
    [
        (None, {"major": 7, "minor": 0}, 13000, "compute capability 7.0"),
        (None, {"major": 8, "minor": 6}, 11080, "driver is for CUDA 11.8, but sm_80 .* 12.0"),
        (None, {"major": 9, "minor": 0}, 12040, "driver is for CUDA 12.4, but sm_90a .* 12.5"),
        (
            "7.0",
            {"gcnArchName": "gfx906:xnack-"},
            0,
            "is a gfx906, but lorawave needs one of gfx90a, gfx942",
        ),
    ],
)
def test_a_gpu_without_a_target_says_why(monkeypatch, hip, card, version, cause):
    bindings = pytest.importorskip("cuda.bindings.driver")
    answer = bindings.CUresult.CUDA_SUCCESS, version
    monkeypatch.setattr(bindings, "cuDriverGetVersion", lambda: answer)
    monkeypatch.setattr(launch, "driver", launch.driver.__wrapped__)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="A", **card)
    )
    with pytest.raises(TargetError, match=cause):
        launch.target_of.__wrapped__(torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("capability", "name"),
    [
        *{75: "sm_75", 80: "sm_80_a100", 86: "sm_80", 89: "sm_80", 90: "sm_90a"}.items(),
        *{100: "sm_100", 103: "sm_100", 120: "sm_120", 121: "sm_80"}.items(),
    ],
)
def test_a_cards_capability_gives_its_target(monkeypatch, capability, name):
    card = SimpleNamespace(major=capability // 10, minor=capability % 10)
    monkeypatch.setattr(launch, "driver", lambda _: SimpleNamespace(check=lambda _: None))
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    assert launch.target_of.__wrapped__(torch.device("cuda", 0)) == name


def test_cuda_code_is_loaded_as_a_library(monkeypatch):
    bindings, calls = pytest.importorskip("cuda.bindings.driver"), {}
    answers = dict(cuDriverGetVersion=13000, cuCtxGetCurrent=1, cuFuncSetAttribute=None)
    answers |= dict(cuLibraryLoadData="library", cuLibraryGetKernel="k", cuKernelGetFunction="f")

    def answer(name, *args):
        calls[name] = args
        return bindings.CUresult.CUDA_SUCCESS, answers[name]

    for name in answers:
        monkeypatch.setattr(bindings, name, functools.partial(answer, name))
    entry = SimpleNamespace(symbol="lw_copy_v0", resources={"shared_bytes": 64})
    assert launch.driver.__wrapped__("cuda").load(b"ptx", entry) == "f"
    assert calls["cuLibraryLoadData"][0] == b"ptx\0"
    assert calls["cuLibraryGetKernel"] == ("library", b"lw_copy_v0")
    assert (calls["cuKernelGetFunction"], calls["cuFuncSetAttribute"][::2]) == (("k",), ("f", 64))
