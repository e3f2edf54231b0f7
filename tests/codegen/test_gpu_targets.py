"""GPU targets without a GPU: planted faults, HIP's launcher, and tiles that do not fit."""

import contextlib
import ctypes
import dataclasses
import itertools
import math
import re
import struct

import pytest
import torch
from operator_cases import BF16, F16, full
from sample_kernels import K, M, N, gemm
from tensors import assert_equal

import lorawave as lw
from lorawave.codegen.gpu.emit.access import Access
from lorawave.codegen.gpu.vendors.base import Vendor
from lorawave.codegen.gpu.vendors.nvidia import Nvidia
from lorawave.codegen.resources import find_ptxas, ptxas_log
from lorawave.codegen.targets import GPUS
from lorawave.dsl.errors import EmulationError, TargetError
from lorawave.emulators.lanes import LaneProgram, Region
from lorawave.runtime import builds, gpu, hip
from lorawave.runtime.binding import span
from lorawave.runtime.launch import run

AMD = [name for name, target in GPUS.items() if target.driver == "hip"]
# One for each way of generating code. The others differ from these in numbers alone.
DISTINCT = [name for name, target in GPUS.items() if target.tma or not target.tuned_as]


def each(names, brief):
    return pytest.mark.parametrize("target", [x if x in brief else full(x) for x in names])


def operands(dtype=BF16):
    """Ragged in every axis, with several steps along K. Returns the arguments and their product."""
    a, b = (torch.randint(-3, 4, (rows, 200)).to(dtype) for rows in (150, 72))
    return (a, b, torch.full((150, 72), math.nan), -0.5), a.float() @ b.float().T * -0.5


def emulated(kernel, target):
    arguments, expected = operands(BF16 if BF16 in GPUS[target].matrix.dtypes else F16)
    with lw.emulate(target):
        kernel(*arguments)
    return arguments[2], expected


@each(GPUS, brief=DISTINCT)
def test_without_a_planted_fault_the_product_is_right(target):
    assert_equal(*emulated(gemm, target))


@pytest.fixture
def planted(monkeypatch, tmp_path):
    """The kernel, with caches of its own so that no other test meets the faulty code."""
    monkeypatch.setenv("LORAWAVE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(builds, "known", {})
    return gemm.tuned()


@each(DISTINCT, brief=["sm_80", "gfx942"])
def test_a_wrong_layout_gives_wrong_numbers(target, planted, monkeypatch):
    """The compiler is told that the result's lanes count in another order than they do."""
    record = GPUS[target]
    first, second, *rest = record.matrix.c.threads
    wrong = record.matrix.c._replace(threads=(second, first, *rest))
    matrix = dataclasses.replace(record.matrix, c=wrong)
    monkeypatch.setitem(GPUS, target, dataclasses.replace(record, matrix=matrix, wide_matrix=None))
    found, expected = emulated(planted, target)
    assert (found != expected).float().mean() > 0.5


@each(DISTINCT, brief=["sm_80", "gfx942"])
def test_a_dropped_barrier_is_reported(target, planted, monkeypatch):
    for vendor in (Vendor, *Vendor.__subclasses__()):
        monkeypatch.setattr(vendor, "barrier", lambda *_: None)
    with pytest.raises(EmulationError, match=r"race|unwritten|mbarrier") as caught:
        emulated(planted, target)
    assert caught.value.location.file == gemm.__wrapped__.__code__.co_filename


@each([x for x in DISTINCT if not GPUS[x].tma], brief=["gfx942"])  # TMA checks its own edges.
def test_a_dropped_mask_is_reported(target, planted, monkeypatch):
    monkeypatch.setattr(Access, "_in_range", lambda self, *_: self.group.ir.constant(1, "i1"))
    with pytest.raises(EmulationError, match=r"sample_kernels.py:\d+.*out-of-bounds global"):
        emulated(planted, target)


@each(["sm_80", "gfx950"], brief=["gfx950"])
def test_a_dropped_wait_for_copies_is_reported(target, planted, monkeypatch):
    for vendor in Vendor.__subclasses__():
        monkeypatch.setattr(vendor, "wait_copies", lambda *_: None)
    with pytest.raises(EmulationError, match="still in flight"):
        emulated(planted, target)


@pytest.mark.parametrize("stages", [3, full(4)])
def test_a_deeper_ring_waits_for_its_oldest_copies_and_no_fewer(stages, planted, monkeypatch):
    with lw.emulate("sm_80") as launched:
        arguments, expected = operands()
        planted.tuned({K: 32}, stages=stages)(*arguments)
    assert_equal(arguments[2], expected)
    assert f"cp.async.wait_group {2 * (stages - 2)};" in launched[0].stages["asm"]
    wait = Nvidia.wait_copies
    monkeypatch.setattr(Nvidia, "wait_copies", lambda self, n: wait(self, n and n + 1))
    with pytest.raises(EmulationError, match="still in flight"):
        emulated(planted.tuned({K: 16}, stages=stages), "sm_80")


@pytest.mark.parametrize(
    ("step", "slots", "dropped"),
    [
        *((64, 1, None), *(full(64, 1, n) for n in range(3))),
        *((32, 3, None), *(full(32, 3, n) for n in range(2))),
    ],
)
def test_chained_products_copy_between_them(step, slots, dropped, planted, monkeypatch):
    """With as many slots as leave room for a second workgroup. Each wait is needed."""
    E = lw.symbols("E")

    @lw.kernel([lw.WorkgroupConstraint(M, 64), lw.TilingConstraint(N, step)])
    def chained(q: lw.Memory[M, K], k: lw.Memory[N, K], v: lw.Memory[N, E], out: lw.Memory[M, E]):
        rows = lw.read(q)

        def step(acc):
            scores = lw.mma(rows, lw.read(k), lw.Register[M, N](0.0))
            return lw.mma(lw.cast(lw.clamp(scores, -2, 2), BF16), lw.read(v), acc)

        lw.write(lw.iterate(N, [lw.Register[M, E](0.0)])(step), out)

    q, k, v = (torch.randint(-3, 4, (rows, 128)).to(BF16) for rows in (50, 150, 150))
    out, wait, numbers = torch.full((50, 128), math.nan), Nvidia.wait_copies, itertools.count(-1)
    monkeypatch.setattr(Nvidia, "wait_copies", lambda *x: next(numbers) == dropped or wait(*x))
    faults = contextlib.nullcontext() if dropped is None else pytest.raises(EmulationError)
    with faults, lw.emulate("sm_80") as launched:
        chained(q, k, v, out)
        assert_equal(out, (q.float() @ k.float().T).clamp(-2, 2) @ v.float())
        assert launched[0].resources["shared_bytes"] == slots * (k[:step].nbytes + v[:step].nbytes)


@each(["gfx942", "gfx950"], brief=["gfx950"])
def test_cdna_reads_buffers_for_its_wide_products(target):
    """b is transposed on its way into shared memory, and is read from there 16 bytes at a time."""
    a, b, c, alpha = arguments = list(operands()[0])
    arguments[1] = b.T.contiguous().T
    with lw.emulate(target) as launched:
        gemm(*arguments)
    assert_equal(c, a.float() @ b.float().T * alpha)
    assembly = launched[0].stages["asm"]
    assert "v_mfma_f32_32x32x" in assembly and "global_load" not in assembly
    assert set(re.findall(r"ds_read\w+", assembly)) == {"ds_read_b128"}
    assert bool(re.search(r"buffer_load_dwordx4 .* lds", assembly)) == (target == "gfx950")


@pytest.mark.parametrize("target", [full("gfx950")])
def test_rows_beyond_a_buffers_reach_are_read_by_address(target):
    (a, b, c, alpha), expected = operands()
    apart = torch.empty(150, 1 << 23, dtype=BF16)[:, :200].copy_(a)  # Few of its pages are touched.
    with lw.emulate(target) as launched:
        gemm(apart, b, c, alpha)
    assert_equal(c, expected)
    assert "global_load" in launched[0].stages["asm"]


class FakeHip:
    """HIP's module API as C functions, so that each argument passes through its declared type."""

    MODULE, FUNCTION = 0x7F00_0000_1000, 0x7F00_0000_2000

    def __init__(self):
        pointer, out = ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
        self.status = 0
        self.hipGetErrorString = lambda status: b"invalid argument"
        self.hipModuleLoadData = ctypes.CFUNCTYPE(ctypes.c_int, out, pointer)(self.load)
        find = ctypes.CFUNCTYPE(ctypes.c_int, out, pointer, ctypes.c_char_p)
        self.hipModuleGetFunction = find(self.find)
        launch = ctypes.CFUNCTYPE(ctypes.c_int, pointer, *[ctypes.c_uint] * 7, *[pointer] * 3)
        self.hipModuleLaunchKernel = launch(self.launch)

    def load(self, module, image):
        module[0], self.magic = self.MODULE, ctypes.string_at(image, 4)
        return 0

    def find(self, function, module, name):
        function[0], self.found = self.FUNCTION, (module, name.decode())
        return 0

    def launch(self, function, *rest):
        *self.shape, self.stream, self.parameters, extra = rest
        first, data, second, size, end = struct.unpack("<5Q", ctypes.string_at(extra, 40))
        self.function, self.markers = function, (first, second, end)
        self.buffer = ctypes.string_at(data, ctypes.c_size_t.from_address(size).value)
        return self.status


STREAM = 0x7F00_0000_3000


@pytest.fixture
def fake_hip(monkeypatch):
    fake = FakeHip()
    monkeypatch.setattr(hip, "_library", lambda: fake)
    monkeypatch.setattr(gpu, "driver", lambda name: hip.HipDriver())
    monkeypatch.setattr(gpu, "multiprocessors", lambda _: 304)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(gpu, "current_stream", lambda _: STREAM)
    return fake


def launch_on_hip(target, arguments):
    kernel, call = lw.compile(gemm, *arguments, target=target), gemm._bind(arguments)[2]
    launcher = gpu.GpuLauncher(kernel._artifact, kernel._artifact.entries[0])
    run(launcher.prepare(call), arguments[:3], arguments[3:])
    return kernel


@each(AMD, brief=DISTINCT)
def test_hips_arguments_lie_where_the_code_object_expects_them(target, fake_hip):
    """The buffer is cut up as the metadata says, and the emulator computes with the pieces."""
    yaml = pytest.importorskip("yaml")
    arguments, expected = operands()
    kernel = launch_on_hip(target, arguments)
    text = re.search(
        r"\.amdgpu_metadata\n(.*)\n\s*\.end_amdgpu_metadata", kernel.stages["asm"], re.S
    )
    (metadata,) = yaml.safe_load(text[1])["amdhsa.kernels"]

    assert (fake_hip.magic, fake_hip.found) == (b"\x7fELF", (FakeHip.MODULE, metadata[".name"]))
    assert (fake_hip.function, fake_hip.stream) == (FakeHip.FUNCTION, STREAM)
    assert (fake_hip.parameters, fake_hip.markers) == (None, (1, 2, 3))  # HIP_LAUNCH_PARAM_*
    assert fake_hip.shape[1:] == [1, 1, *metadata[".reqd_workgroup_size"], 0]
    assert metadata[".group_segment_fixed_size"] == kernel.resources["shared_bytes"]
    assert metadata[".vgpr_count"] == kernel.resources["registers"]
    assert metadata[".wavefront_size"] == GPUS[target].wave

    pieces, end = {"global_buffer": [], "by_value": []}, 0
    for argument in metadata[".args"]:
        if not argument[".value_kind"].startswith("hidden_"):  # HIP appends those itself.
            start, end = argument[".offset"], argument[".offset"] + argument[".size"]
            value = int.from_bytes(fake_hip.buffer[start:end], "little")
            pieces[argument[".value_kind"]].append(value)
    assert end == len(fake_hip.buffer) <= metadata[".kernarg_segment_size"]
    regions = [Region(n, x.data_ptr(), span(x), n == "c") for n, x in zip("abc", arguments)]
    program = LaneProgram(kernel.stages["mlir"], metadata[".name"], target)
    program.launch(fake_hip.shape[0], *pieces.values(), regions)
    assert_equal(arguments[2], expected)


def test_hips_errors_are_raised(fake_hip):
    fake_hip.status = 1
    with pytest.raises(TargetError, match=r"HIP could not launch lw_gemm.*: invalid argument"):
        launch_on_hip("gfx942", operands()[0])


@each([x for x in GPUS if x not in AMD], brief=DISTINCT)
def test_ptx_assembles_and_reports_its_resources(target):
    if find_ptxas() is None:
        pytest.skip("needs ptxas")
    found = lw.compile(gemm, *operands()[0], target=target).resources
    assert 0 < found["registers"] * found["threads"] <= 1 << 16 and found["spill_bytes"] == 0
    assert 0 < found["shared_bytes"] <= GPUS[target].shared_bytes


@pytest.mark.parametrize(
    ("target", "version", "marks"),
    [
        ("sm_75", "8.0", ["m16n8k8", "ldmatrix"]),
        ("sm_80", "8.0", ["m16n8k16", "cp.async.cg"]),
        ("sm_90a", "8.5", ["wgmma", "cp.async.bulk"]),
        ("sm_120", "8.7", ["m16n8k16", "cp.async.bulk"]),
    ],
)
def test_ptx_is_of_its_oldest_version_and_assembles_for_hopper(target, version, marks):
    ptx = lw.compile(gemm, *operands(F16)[0], target=target).stages["asm"]
    assert all(mark in ptx for mark in (f".version {version}", *marks))
    assert GPUS[target].runs_on(GPUS["sm_90a"])
    if find_ptxas():
        code = gpu.retargeted(ptx.encode(), "sm_90a") if GPUS[target].tma else ptx.encode()
        assert "for 'sm_90a'" in ptxas_log(code, "sm_90a")


def test_sm_120_widens_float16_in_a_way_that_hopper_has():
    @lw.kernel([lw.WorkgroupConstraint(M)])
    def added(x: lw.Memory[M], total: lw.Memory[M]):
        lw.write(lw.read(total) + lw.read(x), total)

    x, total = torch.arange(99).half(), torch.ones(99)
    with lw.emulate("sm_120") as launched:
        added(x, total)
    assert_equal(total, x.float() + 1)
    assert set(re.findall(r"\s(\w+)[.rn]*\.f32\.f16", launched[0].stages["asm"])) == {"cvt"}


def test_a_kernel_that_does_nothing_is_not_launched(monkeypatch):
    """It has no parameters left, and CUDA refuses a launch that brings some."""

    @lw.kernel([lw.WorkgroupConstraint(M)])
    def outside(x: lw.Memory[M]):
        lw.write(lw.Register[M](1.0), x, {M: -1 - lw.self_index(M)})

    x = torch.zeros(5)
    artifact = lw.compile(outside, x, target="sm_80")._artifact
    monkeypatch.setattr(gpu, "driver", lambda _: pytest.fail("the driver was asked"))
    run(gpu.GpuLauncher(artifact, artifact.entries[0]).prepare(outside._bind([x])[2]), [x], [])


def test_code_runs_on_the_cards_that_have_its_instructions_and_memory():
    def cards(code):
        return " ".join(name for name, card in GPUS.items() if GPUS[code].runs_on(card))

    assert cards("sm_80") == "sm_80 sm_80_a100 sm_90a sm_100 sm_120"
    assert cards("sm_80_a100") == "sm_80_a100 sm_90a sm_100"
    assert cards("sm_120") == "sm_90a sm_120"
    assert (cards("sm_90a"), cards("gfx1100")) == ("sm_90a", "gfx1100")


def test_a_target_takes_the_tunings_of_the_one_that_its_card_had():
    kernel = gemm.tuned({K: 16}, target="sm_80")
    for target, tuned in (("sm_80_a100", True), ("sm_75", False)):
        graph = lw.compile(kernel, *operands()[0], target=target)._program
        assert (graph.division.tile_sizes["K"] == 16) == tuned


@each(GPUS, brief=DISTINCT)
def test_operands_that_do_not_fit_shared_memory_are_refused(target):
    limit = GPUS[target].shared_bytes
    wording = rf"K = 1024.* needs (\d+) bytes of shared memory, but {target} has {limit}\b"
    with pytest.raises(TargetError, match=wording) as caught:
        lw.compile(gemm.tuned({M: 128, N: 128, K: 1024}), *operands()[0], target=target)
    assert int(re.search(wording, str(caught.value))[1]) > limit


@pytest.mark.parametrize("target", GPUS)
def test_a_tile_that_does_not_fit_the_registers_is_refused_at_its_line(target):
    @lw.kernel([])
    def doubled(x: lw.Memory[M, N]):
        lw.write(2 * lw.read(x), x)

    with pytest.raises(TargetError, match=rf"4096 x 4096 .* {target} hold at most \d+") as caught:
        lw.compile(doubled, torch.empty(4096, 4096, device="meta"), target=target)
    assert caught.value.location.file == __file__
