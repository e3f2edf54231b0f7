"""Axes that are split or merged, by a mapping or for a whole kernel."""

import pickle
import re

import pytest
import torch
from tensors import assert_equal, poisoned, whole

import lorawave as lw
from lorawave import Memory, Register, TilingConstraint, WorkgroupConstraint
from lorawave.dsl.errors import ArgumentError, DefinitionError

B, F, G, H, J, K, M, N = lw.symbols("B F G H J K M N")


def compiled(kernel, *shapes, target="sm_90a"):
    """For bf16 tensors of these shapes, and any other arguments as they are."""
    args = [torch.empty(x, dtype=lw.bf16) if isinstance(x, list) else x for x in shapes]
    return lw.compile(kernel, *args, target=target)


def stages(kernel, *shapes, target="sm_90a"):
    """Of a kernel that is said to lose no speed in its accesses."""
    found = compiled(kernel, *shapes, target=target)
    assert not re.findall("Scalar accesses|No TMA", str(found.remarks))
    return found.stages


def loads(ptx):
    return re.findall(r"ld\.global\S*", ptx)


# Pairs


@lw.kernel([WorkgroupConstraint(J), WorkgroupConstraint(M)])
def interleaved(x: Memory[M, K], out: Memory[F, M, J], step: lw.Const, firsts: lw.Const):
    for row, first in enumerate(firsts):
        lw.write(lw.read(x, {K: step * lw.self_index(J) + first}), out, {F: row})


@pytest.mark.parametrize(
    ("dtype", "step", "length"), [(lw.bf16, 2, 136), (lw.f32, 4, 136), (lw.f16, 2, 37)], ids=str
)
def test_reads_of_every_nth_element(place, dtype, step, length):
    x, firsts, count = whole((19, length), dtype, place, 100), (0, 1, 3, -1, -16), 72
    out = poisoned((len(firsts), 19, count), dtype, place)
    interleaved(x, out, step, firsts)
    padded = torch.nn.functional.pad(x, (16, 300))
    assert_equal(list(out), [padded[:, 16 + first :: step][:, :count] for first in firsts])


def test_pairs_are_read_as_vectors():
    both = stages(interleaved, [256, 256], [2, 256, 128], 2, (0, 1))["asm"]
    assert all(".v4.b32" in x or ".v2.b64" in x for x in loads(both))
    assert len(loads(both)) == both.count("st.global") > 0  # No byte is loaded twice.
    assert "gather" not in stages(interleaved, [9, 64], [2, 9, 32], 2, (0, 1), target="cpu")["mlir"]


@lw.kernel([WorkgroupConstraint(M)])
def partners(x: Memory[M, K], out: Memory[M, K]):
    lw.write(lw.read(x, {K: lw.self_index(K) ^ 1}), out)


def test_each_elements_partner_is_read_as_a_vector(place):
    x, out = whole((70, 64), lw.bf16, place, 100), poisoned((70, 64), lw.bf16, place)
    partners(x, out)
    assert_equal(out, x.view(70, 32, 2).flip(2).flatten(1))
    assert {".v" in x for x in loads(stages(partners, [70, 64], [70, 64])["asm"])} == {True}


# Blocks of a size that the compiler knows


@lw.kernel([WorkgroupConstraint(N), WorkgroupConstraint(M), TilingConstraint(K, 32)])
def blocked(a: Memory[G, M, J], b: Memory[N, K], c: Memory[M, N], size: lw.Const, skip: lw.Const):
    @lw.iterate(K, [Register[M, N](0)])
    def total(acc):
        k = lw.self_index(K) - skip
        return lw.mma(lw.read(a, {G: k // size, J: k % size}), lw.read(b), acc)

    lw.write(total, c)


@pytest.mark.parametrize(("size", "skip"), [(32, 0), (96, 64), (24, 0)])
def test_an_axis_that_spans_two_dimensions(place, size, skip):
    a, b = whole((3, 20, size), lw.bf16, place), whole((24, skip + 3 * size), lw.bf16, place)
    c = poisoned((20, 24), lw.f32, place)
    blocked(a, b, c, size, skip)
    assert_equal(c, a.transpose(0, 1).flatten(1).float() @ b[:, skip:].float().T)


def test_a_tile_within_one_block_keeps_tma():
    assert loads(stages(blocked, [3, 256, 96], [256, 288], [256, 256], 96, 0)["asm"]) == []


def test_a_dimension_as_two_axes_keeps_tma():
    @lw.kernel([WorkgroupConstraint(M), TilingConstraint(G, 1)])
    def grouped(a: Memory[M, K], b: Memory[N, G, J], c: Memory[M, N]):
        def step(acc):
            place = {K: lw.self_index(G) * J + lw.self_index(J)}
            return lw.mma(lw.read(a, place), lw.read(b), acc)

        lw.write(lw.iterate(G, [Register[M, N](0)])(step), c)

    assert loads(stages(grouped, [256, 192], [64, 3, 64], [256, 64])["asm"]) == []


# Kernels that are split


@lw.kernel([WorkgroupConstraint(N), WorkgroupConstraint(M), TilingConstraint(K)])
def gemm(a: Memory[M, K], b: Memory[N, K], c: Memory[M, N]):
    @lw.iterate(K, [Register[M, N](0)])
    def total(acc):
        return lw.mma(lw.read(a), lw.read(b), acc)

    lw.write(total, c)


by_heads = gemm.split(M, B).split(K, H)


def test_a_product_reads_heads_where_they_lie(place):
    for batch, heads, length, size in ((2, 3, 70, 40), (2, 0, 5, 8), (0, 2, 5, 8), (2, 2, 5, 0)):
        a = whole((batch, heads, length, size), lw.bf16, place).transpose(1, 2)
        b, c = (
            whole((24, heads, size), lw.bf16, place),
            poisoned((batch, length, 24), lw.f32, place),
        )
        by_heads(a, b, c)
        assert_equal(c, a.flatten(2).float() @ b.flatten(1).float().T)


def test_a_split_kernel_keeps_tma_at_any_size():
    a = torch.empty(2, 4, 1000, 80, dtype=lw.bf16).transpose(1, 2)
    ptx = stages(by_heads, a, [256, 4, 80], [2, 1000, 256])["asm"]
    assert loads(ptx) == [] and "st.global.b16" not in ptx and "wgmma" in ptx


@lw.kernel([WorkgroupConstraint(M), TilingConstraint(K)])
def everything(x: Memory[M, K], y: Memory[M, K], sums: Memory[M], start: int, stop: int):
    @lw.iterate(K, [Register[M](0)], start=start, stop=stop)
    def total(acc):
        k = lw.self_index(K)
        lw.write(lw.read(x, {K: K - 3 - k}) + lw.self_index(M), y)
        return acc + lw.sum(lw.read(x) * k, K)

    lw.write(total + M, sums)


@pytest.mark.parametrize("size", [None, 20])
def test_positions_sizes_bounds_and_mappings_mean_the_whole_axis(place, size):
    x, split = whole((6, 60), lw.f32, place), everything.split(K, H, size).split(M, B)
    for bounds in ((0, 60), (7, 41), (20, 40), (-5, 99), (30, 10)):
        y, sums = poisoned((6, 60), lw.f32, place), poisoned(6, lw.f32, place)
        expected = [y.cpu().clone(), sums.cpu().clone()]
        with lw.emulate("interpreter"):
            everything(x.cpu(), *expected, *bounds)
        split(x.view(2, 3, 3, 20), y.view(2, 3, 3, 20), sums.view(2, 3), *bounds)
        assert_equal([y, sums], expected)


def test_a_split_kernel_is_saved_pickled_and_checked(tmp_path):
    split = pickle.loads(pickle.dumps(everything.split(K, H, 20).tuned({M: 3})))
    x, y, sums = torch.ones(4, 3, 20), torch.empty(4, 3, 20), torch.empty(4)
    built = lw.compile(split, x, y, sums, 0, 60)
    assert "M = 3" in built.remarks[0]
    built.save(tmp_path / "split.vmfb")
    huge = torch.empty(4, 2**26, 20, device="meta")
    for kernel in (split, lw.load(tmp_path / "split.vmfb")):
        kernel(x, y, sums.zero_(), 0, 60)
        assert sums.tolist() == [4 + sum(range(60))] * 4
        with pytest.raises(ArgumentError, match="blocks of 10 along K, not 20"):
            kernel(x.view(4, 6, 10), y.view(4, 6, 10), sums, 0, 60)
        with pytest.raises(ArgumentError, match=r"up to 2\*\*30 along a split axis"):
            kernel(huge, huge, sums.to("meta"), 0, 60)


def test_wrong_splits_are_refused():
    @lw.kernel([WorkgroupConstraint(M, 4)])
    def centre(x: Memory[M]):
        lw.write(lw.read(x) - lw.max(lw.read(x)), x)

    for split, wording in [
        (lambda: gemm.split(J, B), r"Cannot split J by B.*\(K, M, N\)"),
        (lambda: gemm.split(K, M), "then a new one"),
        (lambda: by_heads.split(K, J), r"can be split \(N\)"),
        (lambda: gemm.split("K", B), "two axes"),
        (lambda: gemm.split(K, B, 0), "size is 0"),
        (lambda: centre.split(M, B)(torch.ones(2, 6)), "depends on where its tiles begin"),
    ]:
        with pytest.raises(DefinitionError, match=wording):
            split()
