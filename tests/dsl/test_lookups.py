"""Reads that repeat each element, and reads of a small table: what a packed weight needs."""

import pytest
import torch
from operator_cases import full
from tensors import assert_equal, poisoned

import lorawave as lw

M, N, CODES, LEVELS = lw.symbols("M N CODES LEVELS")


@lw.kernel([lw.WorkgroupConstraint(N), lw.WorkgroupConstraint(M)])
def decode(
    codes: lw.Memory[M, CODES],
    table: lw.Memory[LEVELS],
    out: lw.Memory[M, N],
    share: lw.Const,
    shift: lw.Const,
):
    code = lw.read(codes, {CODES: (lw.self_index(N) + shift) // share})
    lw.write(lw.read(table, {LEVELS: code & 15}), out)


@pytest.mark.parametrize(("share", "shift"), [(2, 0), (4, -8), full(2, 1)])
def test_reads_past_either_end_give_zero(place, share, shift):
    """The table is shorter than its index's range, and the codes than the row."""
    codes = torch.randint(256, (3, 21), dtype=torch.uint8, device=place.device)
    table = torch.arange(1.0, 21.0, device=place.device)[:11]
    decode(codes, table, out := poisoned((3, 101), lw.f32, place), share, shift)
    places = (torch.arange(101, device=place.device) + shift) // share
    found = codes.long()[:, places.clamp(0, 20)] * ((places >= 0) & (places < 21)) & 15
    assert_equal(out, torch.nn.functional.pad(table, (0, 5))[found])
