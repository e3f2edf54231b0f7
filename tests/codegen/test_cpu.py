"""The CPU back end and its runtime, on the cases that its own design makes delicate."""

import dataclasses
import math
import os
import platform
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from sample_kernels import gemm
from torch.testing import assert_close

import lorawave as lw
from lorawave.codegen import targets
from lorawave.codegen.cpu.emit import Emitter
from lorawave.dsl.errors import TargetError

B, M, N, K, L, R = lw.symbols("B M N K L R")


def agrees(kernel, *args, tolerance=1e-4):
    """The compiled kernel leaves its tensors as the interpreter does."""
    expected = [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x)
        if torch.is_tensor(x)
        else x
        for x in args
    ]
    with lw.emulate("interpreter"):
        kernel(*expected)
    kernel(*args)
    assert_close(list(args), expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def poisoned(*shape, dtype=torch.float32):
    return torch.full(shape, 77, dtype=dtype)


@lw.kernel([lw.WorkgroupConstraint(N)], exact=True)
def pointwise(x: lw.Memory[N], y: lw.Memory[N], function: lw.Const):
    lw.write(function(lw.read(x)), y)


# Arithmetic


def every_kind_of_float():
    edges = [0.0, -0.0, 1.0, math.inf, -math.inf, math.nan, 88.72283, 88.7229, 128, 0.5, 2.5, 1e-40]
    bits = torch.randint(-(2**31), 2**31, (20000,), dtype=torch.int32)
    return torch.cat([bits.view(torch.float32), torch.randn(20000) * 30, torch.tensor(edges)])


@pytest.mark.parametrize("name", ["exp", "exp2", "log", "log2", "tanh", "rsqrt"])
def test_functions_are_within_a_few_roundings(name):
    x = every_kind_of_float()
    y = torch.empty_like(x)
    pointwise(x, y, getattr(lw, name))
    expected = getattr(torch, name)(x.double()).float()
    assert_close(y, expected, rtol=5e-7, atol=2.0**-126, equal_nan=True)


@pytest.mark.parametrize(
    "function, reference",
    [
        (lambda x: x * x + x / 3, lambda x: x * x + x / 3),
        (lw.roundeven, torch.round),
        (lambda x: lw.cast(lw.cast(x, lw.f16), lw.f32), lambda x: x.half().float()),
    ],
)
def test_exact_arithmetic_keeps_every_bit_and_denormals(function, reference):
    x = every_kind_of_float()
    y = torch.empty_like(x)
    pointwise(x, y, function)
    assert_close(y, reference(x), rtol=0, atol=0, equal_nan=True)


# Products


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gemm_at_every_edge(dtype):
    for m, n, k in [(1, 1, 1), (5, 17, 0), (127, 129, 131), (257, 16, 300), (0, 3, 3)]:
        a, b, c = torch.randn(m, k).to(dtype), torch.randn(n, k).to(dtype), poisoned(m, n)
        gemm(a, b, c, 2.0)
        assert_close(c, 2 * a.float() @ b.float().T, atol=2e-4, rtol=1e-5)


def test_gemm_on_strided_views():
    a, b = torch.randn(70, 90)[::2, ::3], torch.randn(30, 1).expand(30, 41).T
    whole = poisoned(43, 37)
    gemm(a, b, whole[1:-1, 1:-1].T, 1.0)
    assert_close(whole, torch.nn.functional.pad(b @ a.T, (1, 1, 1, 1), value=77), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "left, right, result",
    [
        ((B, M, K, L), (B, N, K, L), (B, M, N)),
        ((M, K), (K,), (M,)),
        ((K,), (K,), ()),
        ((M, K), (M, K), (M,)),
        ((M, K), (K,), (B, M, N)),
    ],
)
def test_products_of_any_rank(left, right, result):
    @lw.kernel([])
    def product(a: lw.Memory[left], b: lw.Memory[right], c: lw.Memory[result]):
        lw.write(lw.mma(lw.read(a), lw.read(b), lw.read(c)), c)

    sizes = {B: 3, M: 13, N: 20, K: 9, L: 2}
    agrees(product, *(torch.randn([sizes[x] for x in axes]) for axes in (left, right, result)))


@pytest.mark.parametrize("depth", [2, 9, 16, 80])
def test_products_of_bf16_pairs(depth):
    """Operands lie along the summed axis or across it, and are read or are another product."""

    @lw.kernel([lw.WorkgroupConstraint(M), lw.TilingConstraint(N)])
    def twice(q: lw.Memory[M, K], k: lw.Memory[K, N], v: lw.Memory[L, N], out: lw.Memory[M, L]):
        @lw.iterate(N, init_args=[lw.Register[M, L](0)])
        def total(acc):
            score = lw.mma(lw.read(q), lw.read(k), lw.Register[M, N](0))
            return lw.mma(lw.cast(score, lw.bf16), lw.read(v), acc)

        lw.write(total, out)

    shapes = (37, depth), (depth, 75), (21, 75)
    operands = [torch.randint(-1, 2, shape).bfloat16() for shape in shapes]
    agrees(twice, *operands, poisoned(37, 21), tolerance=0)
    paired = targets.host().multiplies_pairs
    assert ("dpbf16ps" in lw.compile(twice, *operands, poisoned(37, 21)).stages["mlir"]) == paired


@pytest.mark.parametrize("lanes", [4, 16])
def test_other_vector_registers(monkeypatch, lanes):
    other = dataclasses.replace(targets.host(), lanes=lanes, registers=32)
    monkeypatch.setattr(targets, "host", lambda: other)

    @lw.kernel([lw.WorkgroupConstraint(M), lw.TilingConstraint(N)])
    def mix(q: lw.Memory[M, K], k: lw.Memory[N, K], table: lw.Memory[R], out: lw.Memory[M, K]):
        @lw.iterate(N, init_args=[lw.Register[M, K](0)])
        def total(acc):
            score = lw.mma(lw.read(q), lw.read(k), lw.Register[M, N](0))
            score += lw.read(table, {R: lw.self_index(M) - lw.self_index(N)})
            return lw.mma(lw.tanh(score), lw.read(k), acc)

        lw.write(total - lw.max(total, K), out)

    agrees(mix, *torch.randn(2, 150, 40), torch.randn(9), poisoned(150, 40))


OTHER_REGISTERS = [pytest.param(x, marks=pytest.mark.full) for x in [(8, 16), (4, 32)]]


@pytest.fixture(params=[(16, 32), *OTHER_REGISTERS], ids=str)
def registers(request, monkeypatch):
    """Those of AVX-512, AVX2 and NEON. LLVM makes them of this machine's."""
    lanes, count = request.param
    other = dataclasses.replace(targets.host(), lanes=lanes, registers=count)
    monkeypatch.setattr(targets, "host", lambda: other)


def small(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape).to(dtype)


@pytest.mark.parametrize("rows", [3, 10, 96])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_long_products_take_their_matrix_in_strips(registers, rows, dtype):
    """It is read in place for 3 rows, copied for 10, and multiplied crosswise for 96."""
    kernel = gemm.tuned({M: rows, N: 20, K: 320})
    for m, n, k in [
        (1, 1, 1),
        (2 * rows + 2, 47, 700),
        (2, 16, 336),
        (rows + 1, 20, 320),
        (40, 9, 0),
    ]:
        a, b, c = small(m, k, dtype=dtype), small(n, k, dtype=dtype), poisoned(m, n)
        kernel(a, b, c, 1.0)
        assert torch.equal(c, a.float() @ b.float().T)


def decoder(tiles, step, scales_type, place):
    """A product with 4-bit codes, each times the scale at `place(row, column, byte)`."""

    @lw.kernel([*(lw.WorkgroupConstraint(*x) for x in tiles.items()), lw.TilingConstraint(K, step)])
    def decoded(
        x: lw.Memory[M, K],
        codes: lw.Memory[N, L],
        scales: scales_type,
        table: lw.Memory[R],
        y: lw.Memory[M, N],
    ):
        @lw.iterate(K, init_args=[lw.Register[M, N](0)])
        def total(acc):
            n, k = lw.self_index(N), lw.self_index(K)
            byte = lw.cast(lw.read(codes, {L: k // 2}), lw.i32)
            level = lw.read(table, {R: byte >> (k & 1) * 4 & 15})
            weight = level * lw.read(scales, {B: place(n, k, byte)})
            return lw.mma(lw.read(x), lw.cast(weight, x.dtype), acc)

        lw.write(total, y)

    return decoded


@pytest.mark.parametrize("rows, run", [(3, 64), (64, 32), (10, 4)])
def test_strips_of_scaled_lookups(registers, rows, run):
    """Where a run fills a vector, its scale multiplies the table. That has only 13 entries."""
    decoded = decoder({M: rows, N: 12}, 384, lw.Memory[N, B], lambda n, k, code: k // run)
    codes = torch.randint(0, 256, (29, 400), dtype=torch.uint8)
    x, scales = small(rows + 2, 800, dtype=torch.bfloat16), small(29, 800 // run)
    agrees(decoded, x, codes, scales, small(13), poisoned(rows + 2, 29), tolerance=0)


PLACES = {
    "rising": lambda n, k, code: n * B // 8 + k // 64,
    "falling": lambda n, k, code: 20 - (96 * n + k) // 96,
    "turning": lambda n, k, code: 16 - lw.abs((k + n) // 64 - 2),
    "wrapping": lambda n, k, code: lw.cast(k // 64 + 4 * n, lw.i32) * (1 << 30) >> 28,
    "from memory": lambda n, k, code: code >> 4,
}


@pytest.mark.parametrize("rows", [4, pytest.param(10, marks=pytest.mark.full)])
@pytest.mark.parametrize("place", PLACES)
def test_a_strip_reads_zeros_wherever_it_leaves_a_memory(registers, rows, place):
    """Each memory in turn is too short, and is followed by values that would show."""
    decoded = decoder({M: rows, N: 16}, 320, lw.Memory[B], PLACES[place])
    x = small(rows, 320, dtype=torch.bfloat16)
    codes = torch.randint(0, 256, (16, 160), dtype=torch.uint8)
    scales, table = torch.randint(1, 4, (2, 100)).float()
    for columns, count, levels in [(160, 40, 16), (159, 40, 16), (160, 15, 16), (160, 40, 15)]:
        memories = codes[:, :columns], scales[32:][:count], table[:levels]
        agrees(decoded, x, *memories, poisoned(rows, 16), tolerance=0)


def test_a_product_rounds_its_operand_as_torch_does():
    """Ties, the largest numbers, and special values."""

    @lw.kernel([lw.WorkgroupConstraint(M)])
    def rounded(x: lw.Memory[M, K], first: lw.Memory[N, K], y: lw.Memory[M, N]):
        lw.write(lw.mma(lw.cast(lw.read(x), lw.bf16), lw.read(first), lw.Register[M, N](0)), y)

    values = [1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8 - 2**-20, 3.39e38, 3.4e38, -math.inf, math.nan]
    x, y = torch.zeros(len(values), 32), poisoned(len(values), 1)
    x[:, 0] = torch.tensor(values)
    rounded(x, torch.eye(1, 32, dtype=torch.bfloat16), y)
    assert_close(y, x[:, :1].bfloat16().float(), rtol=0, atol=0, equal_nan=True)


def test_scratch_memory_starts_on_a_cache_line(monkeypatch, tmp_path):
    """The kernel is made to write where it does. One workgroup runs on the calling thread."""
    emit = Emitter.function

    def telling(self):
        emit(self)
        self.ir.store(self.scratch._base, self.ir.pointer(self.arguments.address("y"), 0), 1)
        return self.scratch.declaration() + self.ir.text()

    monkeypatch.setattr(Emitter, "function", telling)
    monkeypatch.setenv("LORAWAVE_CACHE_DIR", str(tmp_path))
    y, heap = torch.ones(1, dtype=torch.int64), []
    for size in range(1000, 1128, 16):
        heap.append(bytearray(size))
        pointwise(torch.ones_like(y), y, abs)
        assert y % 64 == 0


# Layouts and memory


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float16, torch.int64])
def test_transposes(dtype):
    @lw.kernel([lw.WorkgroupConstraint(M, 21), lw.WorkgroupConstraint(N, 11)])
    def permute(x: lw.Memory[M, B, N], y: lw.Memory[N, B, M]):
        lw.write(lw.read(x), y)

    x, y = torch.randint(0, 3, (50, 3, 29)).to(dtype), poisoned(29, 3, 50, dtype=dtype)
    permute(x, y)
    assert torch.equal(y, x.permute(2, 1, 0))


def test_reductions_along_and_across_vectors():
    @lw.kernel([lw.WorkgroupConstraint(B, 4)])
    def summarise(x: lw.Memory[B, M, N], rows: lw.Memory[B, M], columns: lw.Memory[N, B]):
        lw.write(lw.max(lw.read(x), N) - lw.min(lw.read(x), M, N), rows)
        lw.write(lw.sum(lw.read(x), M), columns)

    x = torch.randn(7, 5, 19) - 9
    x[2, 3, 18] = math.nan
    agrees(summarise, x, poisoned(7, 5), poisoned(19, 7))


@pytest.mark.parametrize("entries", [0, 10])
def test_gathers_scatters_and_atomics_stay_in_range(entries):
    @lw.kernel([lw.WorkgroupConstraint(N, 24)])
    def route(
        at: lw.Memory[N], table: lw.Memory[R], found: lw.Memory[N], counts: lw.Memory[R, lw.i64]
    ):
        place = lw.read(at)
        lw.write(lw.read(table, {R: place}), found, {N: N - 1 - lw.self_index(N)})
        lw.atomic_add(place, counts, {R: place})

    at = torch.cat([torch.randint(-3, 13, (5000,)), torch.tensor([-(2**63), 2**63 - 1, 2**32])])
    agrees(route, at, torch.randn(entries), poisoned(5003), torch.zeros(entries, dtype=torch.int64))


@pytest.mark.parametrize("transposed", [False, True])
def test_toeplitz_reads_and_sums(transposed):
    @lw.kernel([lw.WorkgroupConstraint(M, 20), lw.WorkgroupConstraint(N, 50)])
    def band(
        x: lw.Memory[M, N], table: lw.Memory[R], y: lw.Memory[M, N], sums: lw.Memory[R], shift: int
    ):
        entry = {R: lw.clamp(lw.self_index(M) - lw.self_index(N) + shift, 0, R - 1)}
        lw.write(lw.read(x) + lw.read(table, entry), y)
        lw.atomic_add(lw.read(x), sums, entry)

    x, y = (each.T if transposed else each for each in torch.randn(2, 67, 67))
    agrees(band, x, torch.randn(40), y, torch.zeros(40), 11)


def test_reads_of_written_memory_keep_their_order():
    @lw.kernel([])
    def rotate(x: lw.Memory[N], y: lw.Memory[N]):
        before = lw.read(x)
        lw.write(lw.read(x, {N: lw.self_index(N) - 1}), x)
        lw.write(before - 2 * lw.read(x), y)

    agrees(rotate, torch.randn(70), poisoned(70))


@pytest.mark.parametrize("steps", [0, 1, 5])
def test_loops_swap_share_and_pass_on_what_they_carry(steps):
    @lw.kernel([lw.TilingConstraint(K, 1)])
    def shuffle(x: lw.Memory[M, N], weights: lw.Memory[K], y: lw.Memory[M, N]):
        start = lw.read(x)

        @lw.iterate(K, init_args=[start, start, start * 3, start + 1, lw.sum(start, M, N)])
        def last(a, b, c, d, total):
            return b, a * lw.sum(lw.read(weights), K) + c, c, a, total + lw.max(d, M, N)

        a, b, c, d, total = last
        lw.write(a + 2 * b + 3 * c + 5 * d + total, y)

    agrees(shuffle, torch.randn(5, 19), torch.randn(steps), poisoned(5, 19))


def test_offsets_past_two_to_the_31():
    stride = 2**30 + 5  # Only the pages that are touched take memory.
    x = torch.empty(3 * stride + 40, dtype=torch.uint8).as_strided((4, 40), (stride, 1))
    x.copy_(torch.randint(0, 100, (4, 40)))
    expected = x + 1

    @lw.kernel([lw.WorkgroupConstraint(M), lw.WorkgroupConstraint(N)])
    def increment(x: lw.Memory[M, N]):
        lw.write(lw.read(x) + 1, x)

    increment(x)
    assert torch.equal(x, expected)


def test_tiles_that_do_not_fit_are_refused():
    with pytest.raises(TargetError, match=r"need \d+ KiB, but a CPU worker has 4096 KiB"):
        gemm.tuned({M: 2048, N: 2048})(*torch.randn(3, 4, 4), 1.0)


# The runtime


def check_gemm(size):
    a, b, c = torch.randn(3, size, size)
    gemm(a, b, c, 1.0)
    assert_close(c, a @ b.T, atol=2e-4, rtol=1e-5)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="concerns x86")
def test_switching_off_flushing_declares_the_flags_that_it_changes():
    """Otherwise LLVM may put it between a comparison and its use, which then goes wrong."""
    code = lw.compile(gemm, *torch.empty(3, 8, 8, device="meta"), 1.0).stages["mlir"]
    (switch,) = [line for line in code.splitlines() if "stmxcsr" in line]
    assert "~{flags}" in switch


def test_calls_from_several_threads():
    check_gemm(8)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check_gemm, [8, 200, 300, 77] * 8))


@pytest.mark.parametrize("threads", [1, 3])
def test_any_number_of_torch_threads(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check_gemm(300)
    finally:
        torch.set_num_threads(before)


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="it describes a machine as Linux does")
def test_workers_take_the_cores_of_every_numa_node(tmp_path):
    if not os.sched_getaffinity(0) >= {0, 1}:
        pytest.skip("it needs the first two cores")
    machine = dict.fromkeys(("cpu/present", "cpu/online", "node/online"), "0-1")
    for n in (0, 1):
        machine |= {f"node/node{n}/cpulist": n, f"cpu/cpu{n}/topology/core_id": 0}
        machine |= {
            f"cpu/cpu{n}/topology/{x}": n for x in ("physical_package_id", "core_cpus_list")
        }
    for name, text in machine.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    script = """
        import os, sys, iree.runtime, torch, lorawave as lw
        from lorawave.runtime import cpu
        N = lw.symbols("N")

        @lw.kernel([lw.WorkgroupConstraint(N, 16)])
        def double(x: lw.Memory[N]):
            lw.write(lw.read(x) * 2, x)

        iree.runtime.flags.parse_flags(f"--task_topology_snapshot={sys.argv[1]}")
        cpu._cores = lambda: 2
        torch.set_num_threads(2)
        double(x := torch.ones(10000))
        cores = [os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task")]
        assert {0} in cores and {1} in cores and (x == 2).all(), cores
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script), tmp_path], check=True)


def test_a_forked_child_runs_kernels_and_exits():
    script = """
        import os, signal, sys, torch, lorawave as lw
        N = lw.symbols("N")

        @lw.kernel([lw.WorkgroupConstraint(N, 16)])
        def double(x: lw.Memory[N]):
            lw.write(lw.read(x) * 2, x)

        torch.set_num_threads(2)
        with lw.runtime.progress.hidden():  # On a slow machine it would write to stderr.
            double(x := torch.ones(100))
        if os.fork() == 0:
            signal.alarm(60)
            double(x)
            sys.exit(x.tolist() != [4] * 100)
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


# Saved kernels


@lw.kernel([lw.WorkgroupConstraint(M), lw.WorkgroupConstraint(N)])
def mixed(
    x: lw.Memory[M, N],
    keep: lw.Memory[M, N],
    scale: float,
    gain: lw.Memory[()],
    y: lw.Memory[M, N],
    shift: int,
    above: lw.Memory[M, N],
):
    value = lw.select(lw.read(keep), lw.cast(lw.read(x), lw.f32) * scale * lw.read(gain), 0) + shift
    lw.write(value, y)
    lw.write(value > shift, above)


def mixed_arguments(m, n, shift=3):
    x, keep = torch.randint(-9, 9, (m, n)).bfloat16(), torch.rand(m, n) < 0.5
    return [x, keep, 0.5, torch.tensor(4.0), poisoned(m, n), shift, torch.zeros(m, n).bool()]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    lw.compile(mixed, *mixed_arguments(4, 8)).save(folder / "mixed.vmfb")
    lw.compile(gemm, *torch.empty(3, 8, 8, device="meta"), 1.0).save(folder / "gemm.vmfb")
    return folder


def run_module(folder, name, inputs, outputs=()):
    command = [sys.executable, "-m", "iree._runtime.scripts.iree_run_module", "--device=local-task"]
    command += [f"--module={name}.vmfb", f"--function={name}"]
    command += [f"--input={x}" for x in inputs] + [f"--output=@{x}" for x in outputs]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("m, n, shift", [(4, 8, 3), (70, 1, -1), (33, 301, 2**40), (0, 5, 0)])
def test_a_loaded_kernel_takes_any_size(saved, m, n, shift):
    x, keep, *_, y, _, above = args = mixed_arguments(m, n, shift)
    lw.load(saved / "mixed.vmfb")(*args)
    assert_close(y, x.float() * 2 * keep + shift)
    assert torch.equal(above, y > shift)


def test_a_loaded_kernel_takes_empty_and_strided_inputs(saved):
    for k in (0, 150):
        a, b, c = torch.randn(k, 140).T, torch.randn(9, k), poisoned(9, 140).T
        lw.load(saved / "gemm.vmfb")(a, b, c, 1.0)
        assert_close(c, a @ b.T, atol=1e-4, rtol=1e-5)


def test_iree_runs_a_saved_gemm(saved):
    a, b = torch.randn(300, 70), torch.randn(129, 70)
    numpy.save(saved / "a.npy", a), numpy.save(saved / "b.npy", b)
    done = run_module(saved, "gemm", ["@a.npy", "@b.npy", "300x129xf32=0", "2.0"], ["c.npy"])
    assert done.returncode == 0, done.stderr
    assert_close(torch.from_numpy(numpy.load(saved / "c.npy")), 2 * a @ b.T, atol=1e-4, rtol=1e-5)


def test_iree_runs_scalars_bools_and_several_outputs(saved):
    inputs = ["1x3xbf16=1 -2 3", "1x3xi1=01 01 00", "0.5", "f32=4", "1x3xf32=0", "7", "1x3xi1=00"]
    done = run_module(saved, "mixed", inputs)
    assert done.returncode == 0, done.stderr
    assert "1x3xf32=[9 3 7]" in done.stdout and "=[01 00 00]" in done.stdout


@pytest.mark.parametrize(
    "a, problem",
    [("4x5xf32=1", "another size along K"), ("24xf32=1", "rank"), ("4x6xf16=1", "type")],
)
def test_iree_refuses_wrong_tensors(saved, a, problem):
    done = run_module(saved, "gemm", [a, "3x6xf32=1", "4x3xf32=0", "1.0"])
    assert done.returncode != 0 and problem in done.stderr
