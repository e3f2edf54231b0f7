"""Every call of an operator follows a plan, which must give what its Python gives."""

import subprocess
import sys
import weakref
from typing import NamedTuple

import pytest
import torch
from tensors import assert_equal
from torch import Tensor

import lorawave as lw
from lorawave import ops
from lorawave.dispatch import operator, poisoned
from lorawave.dsl.errors import ArgumentError, TraceError
from lorawave.runtime import private

M = lw.symbols("M")


@lw.kernel([lw.WorkgroupConstraint(M)])
def subtract(a: lw.Memory[M], b: lw.Memory[M], out: lw.Memory[M], times: int):
    lw.atomic_add(lw.read(a) - times * lw.read(b), out)


def difference(a, b, times):
    out = a.new_zeros((1, *a.shape))
    subtract(a.reshape(-1), b.reshape(-1), out.view(-1), times)
    return out[0]


def assigned(a, b, times):
    out = torch.empty_like(a)
    out[:1], out[1:] = b[:1], difference(a, b, times)[1:]
    out += 1
    return out


def chain(a, b, times):
    for out in [a.new_zeros(a.numel()) for _ in range(4)]:
        subtract(a.view(-1), b.view(-1), a := out, times)
    return a.view(b.shape)


@lw.kernel([lw.WorkgroupConstraint(M)])
def less(a: lw.Memory[M], b: lw.Memory[M], out: lw.Memory[M]):
    lw.write(lw.read(a) - lw.read(b), out)


def relay(a, b, times):
    """Only kernels see its temporaries, of which they leave `times` elements unwritten."""
    found = [a.view(-1)]
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        found.append(a.new_empty(a.numel() + 3, dtype=dtype)[3:])
        less(found[-2][times:], b.view(-1)[times:], found[-1][times:])
    less(found[1], found[3], (out := torch.empty_like(a)).view(-1))
    return out


BODIES = {
    "plain": difference,
    "product": lambda a, b, n: difference(a * 2, b, n),
    "slices": lambda a, b, n: difference(a[1:], b[1:], n),
    "in place": lambda a, b, n: difference(a, b, n).neg_(),
    "part": lambda a, b, n: difference(a, b, n)[1:],
    "copies": lambda a, b, n: difference(a.T, b.T, n),
    "pieces": lambda a, b, n: difference(torch.cat([b, a.split(1)[2]]), a.new_ones(4, 4), n),
    "assigned": assigned,
    "chain": chain,
    "turned": lambda a, b, n: difference(a, b, n).T,
    "out": lambda a, b, n: torch.neg(difference(a, b, n), out=torch.empty_like(a)),
    "unwritten": lambda a, b, n: torch.empty_like(a),
    "relay": relay,
    "reads": lambda a, b, n: difference(a, b, int(b[0, 0] > 0)),
}
runs = []


class Inputs(NamedTuple):
    a: Tensor
    b: Tensor
    times: int = 2
    body: str = "plain"


class Results(NamedTuple):
    out: Tensor


@operator("test_difference", outputs=["out"], unsaved=["out", "a", "b"])
def operate(x: Inputs) -> Results:
    runs.append("forward")
    return Results(BODIES[x.body](x.a, x.b, x.times))


@operate.backward
def _(x, results, grads, wanted):
    runs.append("backward")
    zeros = torch.zeros_like(grads.out)
    return {"a": difference(grads.out, zeros, 0), "b": difference(zeros, grads.out, x.times)}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_body_runs_once_and_each_call_has_its_own_tensors(mode):
    with mode():
        same = torch.randn(3, 4)
        operate(Inputs(same, same))
        runs.clear()
        pairs = [torch.randn(4, 3, 4)[2:] for _ in range(70)]
        found = [operate(Inputs(a, b)).out for a, b in pairs]
    assert not runs
    assert_equal(found, [a - 2 * b for a, b in pairs])


def test_the_backward_pass_is_planned_with_the_forward():
    a, b = (torch.randn(5, 4, requires_grad=True) for _ in range(2))
    runs.clear()
    with torch.autocast("cpu"):
        out = operate(Inputs(a, b, 3)).out
    assert runs == ["forward", "backward"]
    assert not any(map(torch.is_tensor, out.grad_fn.saved_tensors))
    out.backward(grad := torch.randn(5, 4))
    assert len(runs) == 2
    assert_equal([a.grad, b.grad], [grad, -3 * grad])


def test_a_call_that_differs_has_another_plan():
    a, b = torch.randn(3, 4), torch.randn(3, 4)
    for other, times in [(b, 2), (b, 4), (b.T.contiguous().T, 2), (b.bfloat16(), 2)] * 2:
        assert_equal(operate(Inputs(a, other, times)).out, a - times * other)
    assert_equal(operate(Inputs(a, b._neg_view())).out, a + 2 * b)


@pytest.mark.parametrize("body", list(BODIES)[1:-3])
@pytest.mark.parametrize("place", ["cpu", "interpreter"], indirect=True)
def test_work_that_torch_does_is_repeated(place, body):
    for start in range(3):
        a, b = torch.randn(2, 6, 4)[:, start : start + 3]
        assert_equal(operate(Inputs(a, b, 1, body)).out, BODIES[body](a, b, 1))


def test_a_body_cannot_read_values():
    with pytest.raises(TraceError, match="cannot read values"):
        operate(Inputs(torch.ones(3, 4), torch.ones(3, 4), body="reads"))


def test_checks_can_poison_fresh_tensors():
    with poisoned():
        assert operate(Inputs(torch.ones(3), torch.ones(3), body="unwritten")).out.isnan().all()


def test_a_plan_keeps_no_tensor_alive():
    a = torch.randn(7, 4, requires_grad=True)
    storage = torch.multiprocessing.reductions.StorageWeakRef(a.untyped_storage())
    operate(Inputs(a, a))
    del a
    assert storage.expired()


@pytest.fixture
def counts(monkeypatch):
    """How many of a new plan's tensors are alive after each allocation."""
    alive, counts = weakref.WeakSet(), []

    def allocator(like, real=private.allocator):
        def allocate(make=real(like)):  # noqa: B008
            alive.add(tensor := make())
            counts.append(len(alive))
            return tensor

        return allocate

    monkeypatch.setattr(private, "allocator", allocator)
    return counts


def test_a_temporary_lives_from_its_first_use_to_its_last(counts):
    a, b = torch.randn(2, 9, 4)
    assert_equal(operate(Inputs(a, b, 1, "chain")).out, a - b - b - b - b)
    assert counts == [1, 2, 2, 2]


@pytest.mark.parametrize(
    ("rows", "sanitized", "expected"),
    [(5, "", [1, 2]), (1 << 17, "", [1, 2, 3, 3]), (6, "1", [1, 2, 3, 3])],
)
def test_small_temporaries_share_an_allocation(counts, monkeypatch, rows, sanitized, expected):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", sanitized)
    a, b = torch.randint(9, (2, rows, 4)).float()
    assert_equal(operate(Inputs(a, b, 0, "relay")).out, 2 * b)
    assert counts == expected
    with poisoned():
        assert operate(Inputs(a, b, 4, "relay")).out.isnan().sum() == 4


Wide = NamedTuple("Wide", [(f"part{n}", Inputs) for n in range(31)])


@operator("test_wide", outputs=["out"], unsaved=["out"])
def wide(x: Wide, wanted: frozenset[str]) -> Results:
    runs.append(wanted)
    return Results(difference(x[0].a, x[-1].b, x[-1].times))


@wide.backward
def _(x, results, grads, wanted):
    return {"part30.b": difference(torch.zeros_like(grads.out), grads.out, x[-1].times)}


@pytest.mark.parametrize("route", ["eager", "compiled"])
def test_an_operator_has_more_leaves_than_a_schema_has_arguments(route):
    def call(a, b):
        return wide(Wide(*[Inputs(a, a)] * 30, Inputs(a, b, 3))).out

    a, b = torch.randn(3, 4), torch.randn(3, 4, requires_grad=True)
    runs.clear()
    out = (call if route == "eager" else torch.compile(call, backend="aot_eager", fullgraph=True))(
        a, b
    )
    assert_equal([out, *torch.autograd.grad(out, b, a)], [a - 3 * b, -3 * a])
    assert set(runs) == {frozenset(["part30.b"])}


def test_a_wrong_call_is_refused_after_right_ones():
    x, weight, a, b = (torch.randn(shape) for shape in [(5, 8), (6, 8), (2, 8), (6, 2)])
    freed = weight.clone()
    freed.untyped_storage().resize_(0)
    with lw.emulate("interpreter"):
        ops.lora_linear(x, weight, a, b)
        for wrong in (
            weight.T,
            weight.half(),
            weight.to("meta"),
            weight.to_sparse(),
            None,
            1.0,
            freed,
        ):
            for _ in range(2):
                with pytest.raises(ArgumentError, match="'weight'"):
                    ops.lora_linear(x, wrong, a, b)


def test_a_tensor_that_outlived_its_transform_is_taken():
    a, kept = torch.randn(3, 4), []
    torch.func.grad(lambda x: kept.append(x * 1) or x.sum())(a)
    assert_equal(operate(Inputs(kept[0], a)).out, -a)


WITHOUT_PRIVATE_NAMES = """
import os, pkgutil, sys, torch

def missing(path):
    raise AttributeError(path)

pkgutil.resolve_name, resolve = missing, pkgutil.resolve_name
from lorawave.runtime import private
pkgutil.resolve_name = resolve
assert private.watched() and not private.guard([x := torch.ones(1)])(x)

import lorawave as lw
from lorawave import check
with lw.emulate("interpreter"):
    for case in [check.cases()[1]] * 2:
        assert all(row.passed for row in check.run(case, "cpu"))
"""


def test_torchs_private_names_may_all_be_missing():
    done = subprocess.run([sys.executable, "-c", WITHOUT_PRIVATE_NAMES], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
