"""What an author writes out of habit from Triton gets an error with our spelling."""

import pytest
import torch

import lorawave as lw

M, N, BLOCK = lw.symbols("M N BLOCK")


@lw.kernel([lw.WorkgroupConstraint(M, BLOCK)])
def kernel(x: lw.Memory[M, N], y: lw.Memory[M, N], body: lw.Const):
    body(x, y)


HABITS = [
    (lambda x, y: range(N), "@lw.iterate"),
    (lambda x, y: range(0, (M + BLOCK - 1) // BLOCK), "@lw.iterate"),
    (lambda x, y: lw.static_range(4), "@lw.iterate"),
    (lambda x, y: lw.where(lw.read(x) > 0, 1, 0), "lw.select"),
    (lambda x, y: torch.where(lw.read(x) > 0, 1, 0), "lw.select"),
    (lambda x, y: lw.read(x, mask=lw.self_index(N) < N, other=0), "0 out of range.*lw.select"),
    (lambda x, y: lw.write(1, y, where=True), "is mask="),
    (lambda x, y: lw.iterate(N, mask=True), "Pass where="),
    (lambda x, y: lw.sum(lw.read(x), dim=N), r"lw.sum\(x, N\)"),
    (lambda x, y: lw.max(lw.read(x), axis=1), r"lw.sum\(x, N\)"),
    (lambda x, y: lw.max(lw.read(x), N, keep_dims=True), "no axis is kept"),
    (lambda x, y: lw.cumsum(lw.read(x), axis=0), "by name, not by position.* M, N"),
    (lambda x, y: lw.argmax(lw.read(x), dim=-1), "Name the axis"),
    (lambda x, y: lw.max(lw.read(x), lw.read(y)), "lw.maximum"),
    (lambda x, y: lw.load(x), "lw.read"),
    (lambda x, y: lw.load(x, mask=True), "lw.read"),
    (lambda x, y: lw.store(y, 1), "lw.write"),
    (lambda x, y: lw.read(x + lw.self_index(N)), r"nor a pointer.*\{axis: index\}"),
    (lambda x, y: lw.self_index(M)[:, None], "broadcast by name"),
    (lambda x, y: lw.program_id(0), "lw.tile_index"),
    (lambda x, y: lw.arange(0, BLOCK), "lw.self_index"),
    (lambda x, y: lw.zeros([M]), "lw.Register"),
    (lambda x, y: lw.Register[BLOCK](0), "BLOCK is a tile size.* here M"),
    (lambda x, y: lw.dot(1, 2), "lw.mma"),
    (lambda x, y: lw.mma(lw.read(x), lw.read(y)), "lw.Register"),
    (lambda x, y: lw.read(x).to(lw.f32), "lw.cast"),
    (lambda x, y: torch.exp(lw.read(x)), "use lw's functions"),
    (lambda x, y: lw.cast(1, lw.float32), "lw.f32"),
]


@pytest.mark.parametrize(("body", "fix"), HABITS, ids=range(len(HABITS)))
def test_in_a_body(body, fix):
    with pytest.raises(lw.KernelError, match=fix) as caught:
        kernel(torch.ones(2, 3), torch.ones(2, 3), body)
    assert caught.value.location == (__file__, body.__code__.co_firstlineno)


def test_around_a_kernel():
    x = torch.ones(2, 3)
    with pytest.raises(lw.KernelError, match=r"no grid: call kernel\(...\)"):
        kernel[(2,)](x, x, None)
    for option in ("num_warps", "BLOCK_SIZE"):
        with pytest.raises(lw.KernelError, match=r"kernel\.tuned"):
            kernel(x, x, None, **{option: 4})
    for name, fix in (("constexpr", "lw.Const"), ("other", "'other'$")):
        with pytest.raises(AttributeError, match=fix):
            getattr(lw, name)
