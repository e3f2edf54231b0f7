"""Frequent calls follow a script, which must give what the operator's own code gives."""

import pytest
import torch
from tensors import assert_equal, whole

import lorawave as lw
from lorawave import ops
from lorawave.dsl.errors import ArgumentError
from lorawave.ops import eager, replay

M = lw.symbols("M")


@pytest.fixture(autouse=True)
def _soon(monkeypatch):
    monkeypatch.setattr(replay, "FREQUENT", 2)


@lw.kernel([lw.WorkgroupConstraint(M)])
def subtract(a: lw.Memory[M], b: lw.Memory[M], out: lw.Memory[M], times: int):
    lw.atomic_add(lw.read(a) - times * lw.read(b), out)


def counted(body):
    runs = []
    return replay.replayed(lambda *arguments: runs.append(1) or body(*arguments)), runs


def difference(a, b, times):
    out = a.new_zeros((1, *a.shape))
    subtract(a.reshape(-1), b.reshape(-1), out.view(-1), times)
    return [out[0]]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_script_takes_each_calls_own_tensors(mode):
    call, runs = counted(difference)
    with mode():
        same = torch.randn(3, 4)
        for _ in range(2):
            call(same, same, 2)
        rehearsed, pairs = len(runs), [(torch.randn(3, 4), torch.randn(3, 4)) for _ in range(3)]
        found = [call(a, b, 2) for a, b in pairs]
    assert len(runs) == rehearsed
    assert_equal(found, [[a - 2 * b] for a, b in pairs])


def test_a_call_that_differs_does_not_follow_the_script():
    @torch.library.custom_op("lorawave_tests::difference", mutates_args=())
    def op(a: torch.Tensor, b: torch.Tensor, times: int) -> list[torch.Tensor]:
        return difference(a, b, times)

    checked = []
    call = eager.shortcut(op, check=lambda *arguments: checked.append(arguments))
    a, b = torch.randn(3, 4), torch.randn(3, 4)
    others = [(b, 2), (b, 4), (b.T.contiguous().T, 2), (b.bfloat16(), 2)]
    for other in others:
        for _ in range(3):
            assert_equal(call(a, *other), [a - other[1] * other[0]])
    assert len(checked) == len(others)
    assert_equal(call(a, b._neg_view(), 2), [a + 2 * b])


def test_a_wrong_call_is_refused_after_many_right_ones():
    x, weight, a, b = (torch.randn(shape) for shape in [(5, 8), (6, 8), (2, 8), (6, 2)])
    for _ in range(3):
        ops.lora_linear(x, weight, a, b)
    for wrong in (weight.T, weight.half(), weight.to("meta"), weight.to_sparse(), None, 1.0):
        for _ in range(2):
            with pytest.raises(ArgumentError, match="'weight'"):
                ops.lora_linear(x, wrong, a, b)


def test_a_tensor_that_outlived_its_transform_is_taken():
    x, weight, a, b = (torch.randn(shape) for shape in [(5, 8), (6, 8), (2, 8), (6, 2)])
    kept = []
    torch.func.grad(lambda x: kept.append(x * 1) or x.sum())(x)
    assert_equal(ops.lora_linear(kept[0], weight, a, b), ops.lora_linear(x, weight, a, b))


@pytest.mark.parametrize(
    "body",
    [
        lambda a, b: difference(a * 2, b, 1),
        lambda a, b: difference(a[1:], b[1:], 1),
        lambda a, b: difference(a, b, int(b[0, 0] > 0)),
        lambda a, b: [difference(a, b, 1)[0].neg_()],
        lambda a, b: [difference(a, b, 1)[0][1:]],
        lambda a, b: difference(a.T, b.T, 1),
    ],
)
def test_work_that_torch_does_is_never_skipped(body):
    call, _ = counted(body)
    for _ in range(8):
        a, b = torch.randn(3, 4), torch.randn(3, 4)
        assert_equal(call(a, b), body(a, b))


def lora(x, weight, a, b):
    return ops.lora_linear(x, weight, a, b, dropout_p=0.5, seed=3)


def attention(q, k, v, table):
    return ops.attention(q, k, v, ops.T5Bias(table), causal=True)


@pytest.mark.parametrize(
    ("operator", "shapes"),
    [
        (lora, [(2, 300, 24), (40, 24), (8, 24), (40, 8)]),
        (attention, [*[(1, 2, 20, 16)] * 3, (32, 2)]),
    ],
)
def test_replayed_operators_give_the_same_results(place, operator, shapes, monkeypatch):
    scripts, write = [], replay._script
    monkeypatch.setattr(replay, "_script", lambda *x: scripts.append(write(*x)) or scripts[-1])

    def results(inputs):
        out = operator(*inputs)
        return [out, *torch.autograd.grad(out, inputs, out.detach())]

    first, second = ([whole(x, lw.f32, place).requires_grad_() for x in shapes] for _ in range(2))
    expected = results(first)
    results(second)
    assert len(scripts) == (2 if place.name in ("cpu", "cuda") else 0)
    assert_equal(results(first), expected, rtol=1e-5, atol=1e-5)
