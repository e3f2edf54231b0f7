"""Axes that are split or merged, by a mapping or for a whole kernel."""

import re

import pytest
import torch
from tensors import assert_equal, poisoned, whole

import lorawave as lw
from lorawave import Memory, Register, TilingConstraint, WorkgroupConstraint

F, G, J, K, M, N = lw.symbols("F G J K M N")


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
