"""The CPU leaves out the rows that masks keep from every store, unless other rows need them."""

import pytest
import torch

import lorawave as lw
from lorawave.codegen.cpu import emit

M, N = lw.symbols("M N")


@pytest.mark.parametrize("how", ["alone", "summed", "beside a plain store"])
def test_masked_rows(how, monkeypatch):
    @lw.kernel([lw.WorkgroupConstraint(M, 16)])
    def head(x: lw.Memory[M, N], rows: lw.Memory[()], y: lw.Memory[M, N], z: lw.Memory[M, N]):
        tile = lw.read(x)
        tile = tile + lw.sum(tile, M) if how == "summed" else tile
        lw.write(tile, y, mask=lw.self_index(M) < lw.read(rows))
        if how == "beside a plain store":
            lw.write(tile, z)

    def noted(*arguments):
        counts.append(reach(*arguments))
        return counts[-1]

    counts, reach, x = [], emit.reach, torch.arange(48.0).view(16, 3)
    monkeypatch.setattr(emit, "reach", noted)
    for rows in (-3, 0, 5, 99):
        y, z = torch.zeros_like(x), torch.zeros_like(x)
        head(x, torch.tensor(rows, dtype=torch.int32), y, z)
        expected = x + x.sum(0) if how == "summed" else x
        assert torch.equal(y, expected * (torch.arange(16) < rows)[:, None])
        assert torch.equal(z, x * (how == "beside a plain store"))
    assert lw.compile(head, x, torch.tensor(0, dtype=torch.int32), y, z).stages["plan"] is not None
    assert counts and (counts[-1] is not None) == (how == "alone")
