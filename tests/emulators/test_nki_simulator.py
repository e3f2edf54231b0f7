"""The NKI simulator: what its instructions compute, what it counts and what it refuses."""

import inspect
import json
import math
import os
import sys
from collections import Counter
from enum import Enum
from pathlib import Path
from textwrap import dedent, indent

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

from lorawave.dsl.errors import EmulationError
from lorawave.emulators.nki import Counts, Module, simulate
from lorawave.emulators.nki.package import MODULES

PRELUDE = """\
import nki
import nki.isa as nisa
import nki.language as nl
from nki.isa import dge_mode, engine, oob_mode, reduce_cmd
from nki.language import bfloat16 as bf16, float32 as f32, int32 as i32, uint32 as u32

def S(p=8, f=8, dtype=f32): return nl.ndarray((p, f), dtype, nl.sbuf)
def P(p=8, f=8, dtype=f32): return nl.ndarray((p, f), dtype, nl.psum)
def H(p=8, f=8, dtype=f32): return nl.ndarray((p, f), dtype, nl.shared_hbm)
def I(p=8, f=8, value=0): return nl.full((p, f), value, u32)
def N(value=0): return nisa.scalar_load(nl.full((1, 1), value, i32))

def out(tile):
    result = nl.ndarray(tile.shape, tile.dtype, nl.shared_hbm)
    nl.store(result, nl.copy(tile) if nl.is_psum(tile.buffer) else tile)
    return result
"""


def source(body, *parameters):
    return f"{PRELUDE}\n@nki.jit\ndef kernel({', '.join(parameters)}):\n{indent(body, '    ')}\n"


def run(body, **arguments):
    return simulate(source(dedent(body), *arguments), "kernel", **arguments)


def compute(body, **arrays):
    """The tile `d`, after `body` has run on tiles loaded from `arrays`."""
    loads = "".join(f"{name} = nl.load({name})\n" for name in arrays)
    return run(f"{loads}{dedent(body)}\nreturn out(d)", **arrays)[0]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def row(values, dtype=np.float32):
    return np.array([values], dtype)


A, B, C = normal(8, 8), normal(8, 8, seed=1), normal(8, 1, seed=2)
ROWS, COLUMNS = np.indices((8, 8))
LOWEST = np.finfo(np.float32).min

RESULTS = {
    "nisa.nc_matmul(d := P(), a, b)": A.T @ B,
    "nisa.nc_matmul(d := P(), a, b); nisa.nc_matmul(d, b, b)": A.T @ B + B.T @ B,
    "nisa.nc_matmul(d := P(), a, b); nisa.nc_matmul(d, b, b, accumulate=True)": A.T @ B + B.T @ B,
    "nisa.nc_matmul(d := P(), a, b); nisa.nc_matmul(d, b, b, accumulate=False)": B.T @ B,
    "nisa.nc_matmul(d := nl.zeros((8, 8), f32, nl.psum), a, b)": A.T @ B,
    "d = P(); nisa.nc_matmul(d[:, :4], a, b[:, :4]); nisa.nc_matmul(d, a, b)": (
        A.T @ B * (1 + (COLUMNS < 4))
    ),
    "nisa.nc_matmul(d := P(), a, nl.shared_identity_matrix(8, f32), is_transpose=True)": A.T,
    "nisa.nc_transpose(d := P(3, 8), a[:, :3])": A[:, :3].T,
    "nisa.nc_transpose(d := S(), a)": A.T,
    "nisa.dma_transpose(d := nl.ndarray((4, 2, 8), f32), a.reshape((8, 2, 4)))": (
        A.reshape(8, 2, 4).T
    ),
    "nisa.dma_copy(d := S(4, 16), a)": A.reshape(4, 16),
    "nisa.dma_compute(d := S(), [a, b], nl.add, scales=[1.0, 2.0])": A + 2 * B,
    "nisa.tensor_tensor(d := S(), a, b, nl.subtract)": A - B,
    "nisa.tensor_tensor(d := S(), a, c.broadcast(1, 8), nl.less)": A < C,
    "nisa.tensor_scalar(d := S(), a, nl.subtract, c, True, nl.multiply, 2.0)": (C - A) * 2,
    "nisa.tensor_scalar(d := S(), a, nl.abs, None, op1=nl.subtract, operand1=1, reverse1=True)": (
        1 - abs(A)
    ),
    "nisa.scalar_tensor_tensor(d := S(), a, nl.multiply, c, nl.subtract, b)": A * C - B,
    "nisa.tensor_scalar_reduce(S(), a, nl.add, c, nl.minimum, d := S(8, 1))": (
        (A + C).min(1, keepdims=True)
    ),
    "nisa.tensor_reduce(d := S(8, 2), nl.maximum, a.reshape((8, 2, 4)), 2, negate=True)": (
        -A.reshape(8, 2, 4).max(2)
    ),
    "nisa.tensor_partition_reduce(d := S(1), nl.add, a)": A.sum(0, keepdims=True),
    "nisa.activation(d := S(), nl.exp, a, bias=c, scale=0.5)": np.exp(A / 2 + C),
    "nisa.activation_reduce(S(), nl.square, a, nl.add, S(8, 1))\n"
    "nisa.activation(S(), nl.copy, b, None, 1.0, nl.add, d := S(8, 1), reduce_cmd.reduce)": (
        (A * A + B).sum(1, keepdims=True)
    ),
    "nisa.reciprocal(d := S(), a)": 1 / A,
    "nisa.tensor_tensor_scan(d := S(), a, b, c, nl.add, nl.add)": C + (A + B).cumsum(1),
    "nisa.iota(d := S(8, 8, i32), [[10, 2], [-1, 4]], 5, 100)": (
        5 + 100 * ROWS + 10 * (COLUMNS // 4) - COLUMNS % 4
    ),
    "nisa.affine_select(d := S(), [[-1, 8]], 1, a, -9.0, nl.greater_equal, 1)": (
        np.where(ROWS + 1 >= COLUMNS, A, -9)
    ),
    "low, high, d = nl.full((8, 1), 12, f32), nl.full((8, 1), 15, f32), S(8, 9)\n"
    "nisa.range_select(d[:, :8], a, nl.greater_equal, nl.less, low, high,"
    " reduce_res=d[:, 8], range_start=10)": np.c_[
        np.where((COLUMNS >= 2) & (COLUMNS < 5), A, LOWEST), A[:, 2:5].max(1)
    ],
    "nisa.tensor_copy_predicated(d := a, b, nl.less(a, b, nl.uint8))": np.maximum(A, B),
    "nisa.tensor_copy_predicated(d := a, 0.0, nl.less(a, b, u32), True)": A * (A < B),
    "nisa.iota(i := I(), [[-1, 8]], 7); nisa.nc_n_gather(d := S(), a, i)": A[:, ::-1],
    "nisa.nc_stream_shuffle(d := b, a, [7, 255] * 16)": np.where(ROWS % 2, B, A[7]),
    "d = nl.broadcast_to(a[0], (100, 8))": A[:1].repeat(100, 0),
    "d = nl.matmul(a, b)": A @ B,
    "d = nl.subtract(nl.mean(a, 1), a)": A.mean(1, keepdims=True) - A,
    "d = a[:, 1::3]": A[:, 1::3],
    "d = a[2, nl.ds(3, 2)]": A[2:3, 3:5],
    "d = a.reshape((8, 2, 4)).permute((0, 2, 1))[..., -1]": A[:, 4:],
    "d = a.reshape_dim(1, (2, 4)).expand_dim(1).squeeze_dim(1).flatten_dims(1, 2)": A,
    "d = a.ap([[8, 8], [-2, 4]], offset=7)": A[:, ::-2],
    "d = a[:, 2:].view(nl.uint16)": A.view(np.uint16)[:, 4:],
    "d = a.ap([[16, 8], [2, 8]], offset=1, dtype=nl.uint16)": A.view(np.uint16)[:, 1::2],
    "d = nl.copy(a.ap([[8, 8], [1, 2]], scalar_offset=I(1, 1, 3), indirect_dim=1))": A[:, 3:5],
}


@pytest.mark.parametrize("body", RESULTS)
def test_result(body):
    assert_allclose(compute(body, a=A, b=B, c=C), RESULTS[body], rtol=1e-5, atol=1e-5)


F = torch.nn.functional
ACTIVATIONS = {
    **{name: getattr(torch, name) for name in ("exp", "tanh", "sigmoid", "erf", "sign", "relu")},
    **{name: getattr(F, name) for name in ("gelu", "silu", "mish", "softplus")},
    "gelu_apprx_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_dx": lambda x: torch.autograd.grad(F.gelu(x).sum(), x)[0],
    "silu_dx": lambda x: torch.autograd.grad(F.silu(x).sum(), x)[0],
    "erf_dx": lambda x: torch.autograd.grad(x.erf().sum(), x)[0],
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_equals_torch(name):
    expected = ACTIVATIONS[name](torch.tensor(A, requires_grad=True)).detach()
    assert_allclose(compute(f"d = nl.{name}(a)", a=A), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "inside", "outside"),
    [
        ("log", [2.0**-64, 2.0**64], [0, 2.0**65]),
        ("sqrt", [2.0**-116, 2.0**118], [0, 2.0**119]),
        ("rsqrt", [2.0**-87, 2.0**97], [2.0**-88, 2.0**98]),
        ("reciprocal", [-(2.0**-42), 2.0**42], [0, -(2.0**43)]),
        ("sin", [-math.pi, math.pi], [-3.2, 3.2]),
        ("arctan", [-1.5, 1.5], [-1.6, 1.6]),
    ],
)
def test_activation_is_nan_outside_its_range(name, inside, outside):
    result = compute(f"d = nl.{name}(a)", a=row(inside + outside))
    assert np.isnan(result).tolist() == [[False, False, True, True]]


def test_fresh_memory_is_poisoned():
    for tile in ("S()", "P()", "S(dtype=bf16)", "S(dtype=nl.float8_e4m3)", "nl.load(H())"):
        assert np.isnan(compute(f"d = {tile}")).all()
    assert (compute("d = S(dtype=u32)") == 0xA5A5A5A5).all()


def test_floats_round_to_even_and_saturate():
    a = row([0.5, 1.5, 2.5, -2.7, 1e20, -1e20])
    assert compute("d = nl.copy(a, i32)", a=a).tolist() == [[0, 2, 2, -3, 2**31 - 1, -(2**31)]]
    assert compute("d = nl.copy(a, nl.uint8)", a=a).tolist() == [[0, 2, 2, 0, 255, 0]]
    assert compute("d = nl.copy(a, bf16)", a=row([257, 259])).tolist() == [[256, 260]]
    assert compute("d = nl.copy(a, nl.tfloat32)", a=row([2049, 2051])).tolist() == [[2048, 2052]]


def test_narrow_floats_are_added_in_fp32():
    a, b = row([256], bfloat16), row([1], bfloat16)
    assert compute("d = nl.add(a, b, f32)", a=a, b=b) == 257


@pytest.mark.parametrize(
    ("body", "exact"),
    [
        ("nisa.tensor_tensor(d, a, I(1, 1), nl.add)", True),
        ("nisa.tensor_tensor(d, a, I(1, 1), nl.add, engine.vector)", False),
        ("nisa.tensor_tensor(d, a, nl.zeros((1, 1), u32, nl.psum), nl.add)", False),
        ("nisa.tensor_scalar(d, a, nl.add, 0)", False),
        ("nisa.tensor_scalar(d, a, nl.bitwise_or, 0)", True),
        ("nisa.tensor_reduce(d, nl.add, a, 1)", False),
        ("nisa.tensor_copy(d, a)", True),
        ("nisa.tensor_copy(d, a, engine.scalar)", False),
        ("nisa.tensor_copy(d.view(i32), a)", False),
        ("nisa.dma_copy(d, a)", True),
        ("nisa.dma_copy(d.view(i32), a)", False),
        ("nisa.memset(d, 2**24 + 1)", True),
        ("nisa.iota(d, [[1, 1]], 2**24 + 1)", True),
    ],
)
def test_integers_lose_bits_only_through_fp32(body, exact):
    assert compute(f"d = I(1, 1); {body}", a=row([2**24 + 1], np.uint32)) == 2**24 + exact


def test_words_wrap_and_shift_logically():
    a = row([0x9E3779B9], np.uint32)
    assert compute("d = nl.multiply(a, a)", a=a) == 0x9E3779B9**2 % 2**32
    assert compute("d = nl.add(a, a)", a=a.view(np.int32)) == 0x9E3779B9 * 2 % 2**32
    assert compute("d = nl.right_shift(a, 28)", a=a.view(np.int32)) == 9
    assert compute("d = nl.left_shift(a, 28)", a=a) == 0x90000000


def test_hbm_patterns_broadcast_and_skew():
    w = np.arange(15, dtype=np.float32)
    assert_array_equal(run("return out(nl.load(w.ap([[0, 8], [1, 8]])))", w=w)[0], COLUMNS)
    skewed, _ = run("return out(nl.load(w.ap([[-1, 8], [1, 8]], offset=7)))", w=w)
    assert_array_equal(skewed, 7 - ROWS + COLUMNS)


def test_gather_and_scatter_skip_rows_out_of_bounds():
    index, b = np.array([[5], [8], [0]], np.int32), B.copy()
    gathered, counts = run(
        """
        index, tile = nl.load(index), nl.ones((3, 8), f32)
        nisa.dma_copy(tile, a.ap([[8, 3], [1, 8]], vector_offset=index), oob_mode=oob_mode.skip)
        rows = b.ap([[8, 3], [1, 8]], vector_offset=index)
        nisa.dma_compute(rows, [rows, tile], nl.add, oob_mode=oob_mode.skip)
        return out(tile)
        """,
        a=A,
        b=b,
        index=index,
    )
    assert_array_equal(gathered, [A[5], np.ones(8), A[0]])
    assert_array_equal(b, B + A * np.isin(ROWS, (0, 5)))
    assert (counts.hbm_read_bytes, counts.hbm_written_bytes) == (12 + 4 * 32, 5 * 32)


def test_a_device_loop_indexes_by_scalar_offset():
    total, _ = run(
        """
        total, stop = nl.zeros((1, 8), f32), nisa.register_alloc()
        nisa.register_load(stop, nl.load(n))
        def body(i):
            nisa.tensor_tensor(total, total, nl.load(a.ap([[8, 1], [1, 8]], None, i)), nl.add)
        nl.fori_loop(0, stop, body)
        return out(total)
        """,
        a=A,
        n=row([3], np.int32),
    )
    assert_allclose(total[0], A[:3].sum(0), rtol=1e-6)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("N(10) * 4 + 1", 41),
        ("N(100000) * N(100000)", 1410065408),
        ("N(2**31 - 1) + 1", -(2**31)),
        ("3 - -N(4)", 7),
        ("nisa.scalar_alu(N(-17), 4, nl.divide)", -4),
        ("nisa.scalar_alu(N(-17), 4, nl.fmod)", -1),
        ("nisa.scalar_alu(-5, N(-7), nl.maximum)", -5),
        ("(N(1) < 2) + (N(1) == 1) * 2 + (N(1) >= N(2)) * 4", 3),
    ],
)
def test_scalar_arithmetic(expression, expected):
    assert compute(f"nisa.scalar_store(d := S(1, 1, i32), {expression})") == expected


COUNTING = """
total, calls = nl.zeros((1, 1), f32), []
def step(i):
    calls.append(i)
    nl.if_else(i < 2, lambda: nisa.tensor_scalar(total, total, nl.add, 10.0))
    nisa.tensor_scalar(total, total, nl.add, 1.0)
nl.fori_loop(0, n, step, unroll=unroll)
assert len(calls) == 1
return out(total)
"""


def test_a_body_is_traced_once_and_counts_once_unless_it_may_be_unrolled():
    (few, small), (many, large) = (run(COUNTING, n=n, unroll=False) for n in (1, 9))
    assert (few, many) == (11, 29)
    assert small.program_size == large.program_size == 7
    assert large.instructions["tensor_scalar"] == 11
    assert run(COUNTING, n=9, unroll=None)[1].program_size == 3 + 9 * 4


def test_a_tile_in_a_body_is_fresh_in_every_step():
    body = """
        d = S()
        def step(i):
            nisa.tensor_copy(d, tile := S())
            nisa.memset(tile, 1.0)
        nl.fori_loop(0, 2, step)
        """
    assert np.isnan(compute(body)).all()


def on_two_cores(body):
    text = source(f"me, h, x = nl.program_id(), H(2), S(1)\n{body}\nreturn h")
    return Module(text, cores=2).run("kernel")


OWN_ROW = "nl.store(h[me : me + 1], nl.full((1, 8), me + 1, f32))\n"
BARRIER = "nki.lnc.core_barrier(h, (0, 1))\n"


def test_two_cores_share_hbm_and_meet_at_barriers():
    swap = f"x = nl.load(h[1 - me : 2 - me])\n{BARRIER}nl.store(h[me : me + 1], x)"
    h, counts = on_two_cores(OWN_ROW + BARRIER + swap)
    assert h[:, 0].tolist() == [2, 1]
    assert [core.hbm_written_bytes for core in counts.cores] == [64, 64]
    assert (on_two_cores("nl.store(h, nl.ones((2, 8), f32))")[0] == 1).all()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("nl.store(h, nl.add(nl.load(h), 1.0))", "a race: core 1 reads what core 0 writes"),
        ("nl.store(h, nl.full((2, 8), me, f32))", "a race: core 1 writes another value"),
        ("nl.store(h[:1], x) if me else nl.load(h)", "a race: core 1 writes what core 0 reads"),
        ("nisa.dma_compute(h[:1], [h[:1], x], nl.add)", "a race"),
        (f"{OWN_ROW}nki.lnc.core_barrier(H(), (0, 1))\nnl.load(h)", "a race"),
        ("nl.fori_loop(0, 4 - me, print)", "core 0 takes 4 steps of this loop, but core 1 takes 3"),
        ("nl.if_else(N(me), print)", "core 0 finds this condition False"),
        (f"if me: {BARRIER}", "core 0 has ended, but core 1 waits at a barrier"),
        ("H(me + 1)", "must allocate the same tensors"),
    ],
)
def test_what_two_cores_may_not_do(body, message):
    with pytest.raises(EmulationError, match=message):
        on_two_cores(body)


MATMUL = """
(depth, height), width = a.shape, b.shape[1]
c = nl.ndarray((height, width), a.dtype, nl.shared_hbm)
for m in range(0, height, 128):
    rows = min(128, height - m)
    product = P(rows, width)
    for k in range(0, depth, 128):
        ks = nl.ds(k, min(128, depth - k))
        nisa.nc_matmul(product, nl.load(a[ks, m : m + rows]), nl.load(b[ks]), accumulate=k > 0)
    nl.store(c[m : m + rows], nl.copy(product, c.dtype))
return c
"""


def test_a_ragged_matmul_and_its_counts():
    a, b = normal(200, 333).astype(bfloat16), normal(200, 136).astype(bfloat16)
    c, counts = run(MATMUL, a=a, b=b)
    assert c.dtype == bfloat16
    assert_allclose(c.astype("f"), a.astype("f").T @ b.astype("f"), rtol=2**-8, atol=1e-4)
    assert counts == Counts(
        matmul_flops=2 * 333 * 200 * 136,
        tensor_cycles=6 * 136,
        hbm_read_bytes=a.nbytes + 3 * b.nbytes,
        hbm_written_bytes=c.nbytes,
        instructions=Counter(dma_copy=15, nc_matmul=6, tensor_copy=3),
        peak_sbuf_bytes=2 * (128 + 136),
        peak_psum_banks=2,
        program_size=24,
    )


def test_counts_add_work_and_keep_the_higher_peak():
    _, counts = run("nisa.nc_transpose(P(64, 128, bf16), S(128, 64, bf16))")
    assert (counts.transpose_flops, counts.tensor_cycles) == (2 * 128 * 128 * 64, 128)
    both = counts + counts
    assert (both.tensor_cycles, both.instructions) == (256, {"nc_transpose": 2})
    assert (both.peak_sbuf_bytes, both.peak_psum_banks) == (128, 1)


def test_dead_tiles_free_their_memory():
    _, counts = run("for _ in range(20): cycle = [P(8, 1024), S(8, 1024)]; cycle.append(cycle)")
    assert counts.peak_psum_banks <= 8
    assert run("S(8, 56 * 1024); S(8, 56 * 1024)")[1].peak_sbuf_bytes == 224 * 1024


def test_inputs_are_updated_in_place_whatever_their_strides():
    x = np.zeros((8, 8), np.float32)
    run("nl.store(x, nl.load(a))", x=x.T, a=A)
    assert_array_equal(x, A.T)


def test_a_file_imports_its_neighbours_without_touching_sys_modules(tmp_path):
    (tmp_path / "tiles.py").write_text(PRELUDE)
    (tmp_path / "main.py").write_text("import tiles\ndef kernel(n):\n    return tiles.H(n), n\n")
    before = sys.modules.get("nki")
    (array, n), _ = simulate(tmp_path / "main.py", "kernel", 3)
    assert (array.shape, n) == ((3, 8), 3)
    assert sys.modules.get("nki") is before and "tiles" not in sys.modules


ROW = "[[8, 8], [1, 8]]"
BOUNDS = "nl.less, nl.less, S(8, 1), S(8, 1)"
REFUSALS = {
    # Allocation
    "S(129)": "at most 128 partitions",
    "S(8, 0)": "must be positive",
    "nl.ndarray((8,), f32)": "a partition axis and a free axis",
    "S(dtype='float32')": "dtype must come from nki.language",
    "nl.ndarray((8, 8), f32, 'sbuf')": "buffer must be one of",
    "nl.ndarray((8, 8), f32, address=(0, 0))": "not simulated",
    "S(1, 56 * 1024 + 1)": "SBUF is full",
    "view = S(8, 40000)[:, :1]; S(8, 40000)": "SBUF is full",
    "[P(1, 1) for _ in range(9)]": "PSUM is full",
    "[P(1, 513) for _ in range(5)]": "PSUM is full",
    # Views
    "H()[0:9]": "outside dimension 0",
    "S()[:, -2:]": "outside dimension 1",
    "S()[:, nl.ds(6, 4)]": "outside dimension 1",
    "S()[8]": "outside dimension 0",
    "S()[:, 4:4]": "selects nothing",
    "S()[0, 0, 0]": "too many",
    "S()[:, 0.5]": "compile-time integer",
    "S()[::2]": "one partition at a time",
    "S(1).broadcast(0, 8)": "one partition at a time",
    "S().broadcast(1, 16)": "size 1",
    "S().select(2, 0)": "no dimension 2",
    "S().permute((1, 0))": "partition axis first",
    "S().permute((0, 0))": "does not permute",
    "S().reshape((4, 16))": "keep the partition axis",
    "H()[:, :4].reshape((32,))": "no view",
    "S(8, 8, bf16)[:, 1:3].view(f32)": "do not line up",
    "S().ap([[7, 8], [1, 4]])": "first step is 7, not 8",
    "S().ap([[8, 4], [1, 8]], offset=1)": "reaches outside",
    "H().ap([[-1, 8], [1, 8]])": "reaches outside",
    "H().ap([[8, 0]])": "positive counts",
    "H()[1:].ap([[1, 8]], offset=0)": "whole tensor",
    "S().ap([[8, 8]] + [[1, 1]] * 5)": "at most 4 free dimensions",
    "S(1, 40000).ap([[40000, 1], [32768, 2]])": "int16 steps",
    f"H().ap({ROW}, scalar_offset=I(1, 1), vector_offset=I(8, 1))": "not both",
    f"S().ap({ROW}, vector_offset=I(8, 1))": "tensor in HBM",
    f"H().ap({ROW}, vector_offset=S(8, 1))": "int32 or uint32 tile",
    f"H().ap({ROW}, scalar_offset=I(1, 1))[0]": "cannot be viewed again",
    f"nl.exp(S().ap({ROW}, None, I(1, 1, 1), indirect_dim=1))": "out of bounds",
    "bool(S())": "not known",
    # Operands
    "nisa.memset(S(128)[16:32], 0)": "start at partition 0 or 32 or 64 or 96, not 16",
    "nisa.memset(S(128)[32:96], 0)": "start at partition 0 or 64, not 32",
    "nisa.memset(S(128)[32:128], 0)": "start at partition 0, not 32",
    "nisa.memset(S(8, 1).broadcast(1, 8), 0)": "more than once",
    "nisa.tensor_copy(S(), H())": "src must be in sbuf or psum",
    "nisa.tensor_copy(S(), 1.0)": "must be a tensor",
    "nisa.tensor_copy(S(), P(), engine.gpsimd)": "src must be in sbuf,",
    "nisa.tensor_copy(S(), S(), engine.tensor)": "engine must be one of",
    "nisa.tensor_copy(S(), S(), 'vector')": "engine must be one of",
    "nisa.tensor_copy(S(), S(4, 16))": "8 partitions of 8 elements",
    # Tensor engine
    "nisa.nc_matmul(S(), S(), S())": "dst must be in psum",
    "nisa.nc_matmul(P(), P(), S())": "stationary must be in sbuf",
    "nisa.nc_matmul(P(), S(), H())": "moving must be in sbuf",
    "nisa.nc_matmul(P(), S(), S(4))": "contracts 8 partitions",
    "nisa.nc_matmul(P(128), S(8, 129), S())": "at most 128 x 128",
    "nisa.nc_matmul(P(8, 513), S(), S(8, 513))": "at most 512",
    "nisa.nc_matmul(P(8, 4), S(), S())": "8 partitions of 8 elements",
    "nisa.nc_matmul(P(), I(), I())": "takes floats",
    "nisa.nc_matmul(P(), S(), S(dtype=bf16))": "cannot be multiplied",
    "nisa.nc_matmul(P(dtype=bf16), S(), S())": "must be float32",
    "nisa.nc_matmul(P(8, 1024)[:, 508:516], S(), S())": "one PSUM bank",
    "nisa.nc_matmul(P(), S(), S(), accumulate=True)": "nothing has written",
    "nisa.nc_matmul(nl.zeros((8, 8), f32, nl.psum), S(), S(), accumulate=True)": "a product wrote",
    "nisa.nc_matmul(nl.ones((8, 8), f32, nl.psum), S(), S())": "a product wrote",
    "p = nl.matmul(S(), S()); nisa.memset(p[:, 0], 1); nisa.nc_matmul(p, S(), S())": "product",
    "nisa.nc_matmul(P(), S(), S(), is_transpose=True)": "needs an identity",
    "nisa.nc_matmul(P(), S(), S(), tile_size=(64, 128))": "go together",
    "nisa.nc_matmul(P(), S(), S(), tile_size=(64, 128), tile_position=(32, 0))": "no tile of",
    "nisa.nc_matmul(P(), S(65), S(65), tile_size=(64, 128), tile_position=(0, 0))": "64 x 128",
    "nisa.nc_matmul(P(), S(), S(), perf_mode=nisa.matmul_perf_mode.double_row)": "not simulated",
    "nisa.nc_transpose(S(64, 64), S(64, 64))": "dst must be in psum",
    "nisa.nc_transpose(P(64, 64), P(64, 64))": "data must be in sbuf",
    "nisa.nc_transpose(S(64, 64), S(64, 64), engine.vector)": "at most 32 x 32",
    "nisa.nc_transpose(P(128), S(8, 129))": "at most 128 x 128",
    "nisa.nc_transpose(P(), S(dtype=bf16))": "must agree",
    "nisa.nc_transpose(P(8, 4), S(8, 4))": "4 partitions of 8 elements",
    "nisa.nc_transpose(P(64, 64, u32), I(64, 64))": "takes floats",
    # DMA
    "nisa.dma_copy(H(), P())": "but it is in psum",
    "nisa.dma_copy(P(), H())": "but it is in psum",
    "nisa.dma_copy(S(), H(8, 4))": "number of elements",
    "nisa.dma_copy(S(), H(), priority=1)": "needs trn3",
    "nisa.dma_copy(S(), H(dtype=bf16), dge_mode=dge_mode.hwdge)": "must agree",
    "nisa.dma_copy(S(), H(), engine=engine.sync)": "only with dge_mode.hwdge",
    f"nisa.dma_copy(S(), H().ap({ROW}, vector_offset=I(8, 1, 8)))": "8, is out of bounds",
    f"nisa.dma_copy(S(), H().ap({ROW}, scalar_offset=I(1, 1, 1)))": "1, is out of bounds",
    f"nisa.dma_copy(H().ap({ROW}, vector_offset=I(8, 1)), S())": "must be distinct",
    "nisa.dma_transpose(H(), S())": "dst must be in sbuf",
    "nisa.dma_transpose(S(), H(dtype=bf16))": "must agree",
    "nisa.dma_transpose(S(), H(), axes=(0, 1))": "axes must be",
    "nisa.dma_transpose(S(8, 4), H(8, 4))": "shape (4, 8)",
    "nisa.dma_transpose(S(), H(), dge_mode=dge_mode.swdge)": "dge_mode must be",
    "nisa.dma_transpose(S(), H(), dge_mode=dge_mode.hwdge)": "2-byte",
    "nisa.dma_transpose(S(dtype=bf16), H(dtype=bf16), dge_mode=dge_mode.hwdge)": "16 rows",
    "nisa.dma_compute(S(), [H()] * 17, nl.add)": "1 to 16",
    "nisa.dma_compute(S(), [H()], nl.maximum)": "cannot be nl.maximum",
    "nisa.dma_compute(S(), [H()], nl.add, [1, 1])": "one number for each",
    # Arithmetic
    "nisa.tensor_tensor(S(), P(), P(), nl.add)": "cannot both be in psum",
    "nisa.tensor_tensor(S(), S(), S(8, 1), nl.add)": "8 partitions of 8 elements",
    "nisa.tensor_tensor(S(), S(), S(), nl.divide)": "cannot be nl.divide",
    "nisa.tensor_tensor(S(), S(), S(), 'add')": "must be an operator",
    "nisa.tensor_tensor(S(), S(), P(), nl.power)": "data2 must be in sbuf,",
    "nisa.tensor_tensor(S(), S(), S(), nl.bitwise_and)": "integer tiles",
    "nisa.tensor_tensor(I(), I(), S(dtype=nl.uint8), nl.bitwise_and)": "one width",
    "nisa.tensor_scalar(I(), I(), nl.mod, 2)": "cannot be nl.mod",
    "nisa.tensor_scalar(S(), S(), nl.add, S())": "8 partitions of 1 elements",
    "nisa.tensor_scalar(S(), S(), nl.add, S(8, 1, bf16))": "must be float32",
    "nisa.tensor_scalar(S(), S(), nl.add, None)": "must be a number",
    "nisa.tensor_scalar(S(), S(), nl.add, 1, operand1=1)": "needs op1",
    "nisa.tensor_scalar(S(), S(), nl.abs, 1)": "is unary",
    "nisa.tensor_scalar(I(), I(), nl.add, 1, op1=nl.left_shift, operand1=1)": "both be bitwise",
    "nisa.tensor_scalar(I(), I(), nl.left_shift, 32)": "out of range",
    "nisa.tensor_scalar(I(), I(), nl.bitwise_or, 1.0)": "compile-time integer",
    "nisa.tensor_scalar(S(), S(), nl.maximum, 1, engine=engine.scalar)": "cannot compute",
    "nisa.tensor_scalar(S(), S(), nl.add, 1, engine=engine.gpsimd)": "cannot compute",
    "nisa.scalar_tensor_tensor(S(), P(), nl.add, 1, nl.add, P())": "cannot both be in psum",
    "nisa.scalar_tensor_tensor(I(), I(), nl.left_shift, 1, nl.add, I())": "cannot be nl.left_shift",
    "nisa.tensor_scalar_reduce(S(), S(), nl.add, 1, nl.add, reduce_init=1)": "not simulated",
    "nisa.activation(S(), nl.floor, S())": "cannot be nl.floor",
    "nisa.activation(S(), nl.exp, S(), scale=S(8, 1, bf16))": "must be float32",
    "nisa.activation(S(), nl.exp, S(), bias=S(1, 8))": "8 partitions of 1 elements",
    "nisa.activation(S(), nl.exp, S(), reduce_op=nl.add, reduce_res=S(8, 1))": "never reset",
    "nisa.activation_reduce(S(), nl.exp, S(), nl.maximum, S(8, 1))": "cannot be nl.maximum",
    "nisa.tensor_reduce(S(1), nl.add, S(), 0)": "last free axes",
    "nisa.tensor_reduce(S(8, 4), nl.add, S().reshape((8, 2, 4)), 1)": "last free axes",
    "nisa.tensor_reduce(S(), nl.add, S(), 1)": "8 partitions of 1 elements",
    "nisa.tensor_reduce(S(8, 1), nl.less, S(), 1)": "cannot be nl.less",
    "nisa.tensor_reduce(I(8, 1), nl.bitwise_or, I(), 1, True)": "cannot be negated",
    "nisa.tensor_partition_reduce(S(1), nl.add, P())": "data must be in sbuf,",
    "nisa.tensor_partition_reduce(S(1), nl.minimum, S())": "cannot be nl.minimum",
    "nisa.tensor_tensor_scan(S(), P(), P(), 0, nl.add, nl.add)": "cannot both be in psum",
    # Filling, selecting and gathering
    "nisa.memset(I(), 0.0)": "compile-time integer",
    "nisa.memset(I(), -1)": "cannot hold",
    "nisa.iota(P(), [[1, 8]])": "dst must be in sbuf,",
    "nisa.iota(I(), [[1, 4]])": "8 partitions of 4 elements",
    "nisa.iota(I(), [[1, 8]] + [[0, 1]] * 4)": "at most 4 pairs",
    "nisa.iota(I(), [[1, 8]], 2**31 - 7)": "beyond int32",
    "nisa.affine_select(S(), [[1, 8]], 1, P(), 0.0)": "on_true_tile must be in sbuf,",
    "nisa.affine_select(S(), [[1, 8]], 1, S(), 0.0, nl.add)": "cannot be nl.add",
    f"nisa.range_select(I(), I(), {BOUNDS})": "must hold floats",
    f"nisa.range_select(S(), S(), {BOUNDS}, on_false_value=0.0)": "lowest finite",
    f"nisa.range_select(S(), S(), {BOUNDS}, range_start=2**24)": "below 2",
    "nisa.range_select(S(), S(), nl.less, nl.less, I(8, 1), S(8, 1))": "must be float32",
    "nisa.tensor_copy_predicated(S(), S(), S())": "predicate must be uint8",
    "nisa.tensor_copy_predicated(S(), I(), I())": "must agree",
    "nisa.tensor_copy_predicated(S(), P(), P(dtype=u32))": "cannot both be in psum",
    "nisa.nc_n_gather(S(), P(), I())": "data must be in sbuf,",
    "nisa.nc_n_gather(S(), S(), S(dtype=i32))": "must be uint32",
    "nisa.nc_n_gather(S(), S(dtype=bf16), I())": "must agree",
    "nisa.nc_n_gather(S(), S(), I(value=8))": "index 8 is outside",
    "nisa.nc_stream_shuffle(S(), S(), [0] * 8)": "32 numbers",
    "nisa.nc_stream_shuffle(S(64), S(1), [0] * 32)": "reads partition 32",
    "nisa.register_load(nisa.register_alloc(), S(1, 1))": "one integer",
    # Scalars, loops and branches
    "nisa.scalar_load(S(1, 1))": "one int32",
    "nisa.scalar_load(S(1, 2, i32))": "one int32",
    "nisa.scalar_load(P(1, 1, i32))": "but it is in psum",
    "nisa.scalar_load(H(1, 1, i32))": "but it is in shared_hbm",
    "nisa.scalar_store(S(1, 1, i32), 3)": "use memset",
    "nisa.scalar_alu(N(), 2, nl.bitwise_and)": "op must be one of",
    "nisa.scalar_alu(N(), 0, nl.divide)": "divisor is 0",
    "N() + 2**31": "cannot hold",
    "N() * 0.5": "compile-time integer",
    "N() // 2": "unsupported operand",
    "max(N(), 1)": "not known",
    "S()[:, N()]": "compile-time integer",
    "nisa.iota(I(), [[1, 8]], N())": "compile-time integer",
    "nisa.register_alloc(1) + 1": "unsupported operand",
    "nl.fori_loop(0, 2, lambda i: i + 1)": "cannot return a value",
    "nl.fori_loop(0, 2, print, step=0)": "must be positive",
    "nl.fori_loop(0, 2, print, step=N(1))": "compile-time integer",
    "nl.fori_loop(0, N(), print, unroll=True)": "needs known bounds",
    "x = []; nl.fori_loop(0, 2, x.append); x[0] + 1": "used outside it",
    "x = []; nl.if_else(N(1), lambda: x.append(S())); nisa.memset(x[0], 0)": "used outside it",
    "p = P(); nl.fori_loop(0, 2, lambda i: nisa.nc_matmul(p, S(), S()))": "cannot carry values",
    f"nisa.dma_copy(S(), H().ap({ROW}, None, N(1)), oob_mode=oob_mode.skip)": "out of bounds",
    "nki.lnc.core_barrier(S(), (0, 1))": "must be in shared_hbm",
    "nki.lnc.core_barrier(H(), (0, 2))": "must be (0, 1)",
    # The package
    "nl.store(S(), S())": "dst must be in shared_hbm or private_hbm",
    "nl.broadcast_to(S(2), (8, 8))": "cannot be broadcast",
    "nl.mgrid": "not part of NKI",
    "import neuronxcc.nki": "not simulated",
    "nki.jit(mode='simulation')": "no longer takes mode",
    "nisa.tensor_copy(S(), S(), mask=None)": "unexpected keyword",
    "assert S().shape == (4, 4), 'wrong shape'": "wrong shape",
}


@pytest.mark.parametrize("body", REFUSALS)
def test_refusal(body):
    with pytest.raises(EmulationError) as caught:
        run(body)
    assert caught.value.location.file == "<nki>"
    message, line = str(caught.value).splitlines()
    assert line.strip() in (body, *PRELUDE.splitlines())
    assert REFUSALS[body] in message


def test_an_error_names_the_line_and_the_instruction():
    with pytest.raises(EmulationError) as caught:
        Module("import nki.isa as nisa\ndef f(x):\n    nisa.memset(x, 0)", "f.py").run("f", A)
    assert str(caught.value) == (
        "f.py:3: memset: dst must be in sbuf or psum, but it is in shared_hbm\n"
        "    nisa.memset(x, 0)"
    )


@pytest.mark.parametrize(
    ("text", "function", "arguments", "message"),
    [
        (source("return S()"), "kernel", (), "must be in shared_hbm"),
        (source("return H(), nl.ndarray((8,), f32, nl.private_hbm)"), "kernel", (), "shared_hbm"),
        (source("pass", "x"), "kernel", (np.zeros(3),), "float64, which is not a dtype of NKI"),
        (source("pass", "x"), "kernel", (), "missing 1 required"),
        (source("pass"), "other", (), "no function other"),
        (PRELUDE + "tile = S()", "S", (), "only inside a kernel"),
        ("\ndef broken(", "broken", (), "<nki>:2: SyntaxError"),
    ],
    ids=["sbuf", "private", "dtype", "arguments", "function", "global", "syntax"],
)
def test_refused_call(text, function, arguments, message):
    with pytest.raises(EmulationError, match=message):
        simulate(text, function, *arguments)


def spelled(function):
    """A signature in the notation of the vendor data, but for enumerations' class names."""
    words = []
    for name, parameter in inspect.signature(function).parameters.items():
        default = parameter.default
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        if default is not parameter.empty:
            name += f"={default.name if isinstance(default, Enum) else repr(default)}"
        words.append("**" * (parameter.kind is parameter.VAR_KEYWORD) + name)
    return [word for word in words if word != "self"]


def test_signatures_equal_awss():
    if "LORAWAVE_VENDOR_DATA" not in os.environ:
        pytest.skip("LORAWAVE_VENDOR_DATA is not set")
    data = json.loads(Path(os.environ["LORAWAVE_VENDOR_DATA"], "nki_signatures.json").read_text())
    newer = json.loads((Path(__file__).parents[1] / "data/nki_signatures.json").read_text())
    data = newer | data | {"nki.language.fori_loop": newer["nki.language.fori_loop"]}
    scopes = MODULES | {"nki.language.NkiTensor": MODULES["nki.language"].NkiTensor}
    members = {f"{s}.{name}": m for s, scope in scopes.items() for name, m in vars(scope).items()}
    for name, values in data["_source"]["enums"].items():
        assert [member.name for member in members[name]] == values
    functions = {name: m for name, m in members.items() if inspect.isfunction(m)}
    assert {name for name in functions if "NkiTensor" not in name} <= data.keys()
    for name in functions.keys() & data.keys():
        for ours, theirs in zip(spelled(functions[name]), data[name], strict=True):
            parameter, _, default = theirs.partition("=")
            if default == "...":
                assert ours.startswith(f"{parameter}="), name
            elif default[:1].isalpha():
                assert ours == f"{parameter}={default.rpartition('.')[2]}", name
            else:
                assert ours == theirs, name
