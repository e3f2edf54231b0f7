"""The operators as part of torch: opcheck, autocast, checkpointing, compiling and CUDA graphs."""

import inspect

import pytest
import torch
from operator_cases import (
    BF16,
    broadly,
    full,
    gradients,
    heads,
    interpreted,
    layer,
    leaves,
    needs_gpu,
    opchecked,
    soft_cap,
)
from tensors import assert_equal
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import lorawave as lw
from lorawave import check, ops, reference


def lora(x, weight, lora_a, lora_b, seed=None):
    return ops.lora_linear(x, weight, lora_a, lora_b, scaling=2.0, dropout_p=0.1, seed=seed)


def attention(q, k, v, table, seed=None):
    return ops.attention(q, k, v, ops.T5Bias(table), causal=True, dropout_p=0.1, seed=seed)


def inputs_of(function, device, length=20, dtype=torch.float32):
    if function is lora:
        return leaves(layer((2, length), 24, 16, 4, dtype), device)
    return leaves(heads(2, 4, length, length, 16, dtype, 2) | {"table": torch.randn(32, 4)}, device)


def results(function, inputs, **options):
    out = function(**inputs, **options)
    return [out, *gradients(out, inputs)]


both = pytest.mark.parametrize("function", [lora, attention])


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def test_the_public_names():
    assert lw.ops is ops and lw.reference is reference
    for name in reference.__all__:
        assert inspect.signature(getattr(ops, name)) == inspect.signature(getattr(reference, name))
    assert set(reference.__all__) == {name for name in ops.__all__ if name.islower()}


@pytest.mark.parametrize(
    "case",
    [full(x) if x.name.startswith(("DoRA", "experts")) else x for x in check.cases()],
    ids=lambda case: case.name,
)
def test_the_cases_of_the_check_command(place, case):
    assert [row for row in check.run(case, place.device) if not row.passed] == []


@pytest.mark.parametrize("fault", [lambda y: y * 1.001, lambda y: y * torch.nan, lambda y: y[:1]])
def test_the_check_notices_a_wrong_result(fault):
    def call(library, **x):
        y = reference.lora_linear(**x)
        return fault(y) if library is ops else y

    rows = check.run(check.Case("wrong", lambda: layer(4, 8, 8, 2), call), "cpu")
    assert not rows[0].passed


def masked(q, k, v, table):
    ids = torch.arange(20, device=q.device).expand(2, 20) // 8
    out, lse = ops.attention(
        *(x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v)),
        table[:20, 0].contiguous(),
        window=(5, 2),
        query_offset=ids[0, 9],
        key_mask=ids < 2,
        segment_ids=ids,
        score_mod=soft_cap,
        return_lse=True,
    )
    return out + lse[..., None].clamp(min=-9) * ops.dropout_mask(out.shape, 0.5, ids[0, 9])


@broadly
@pytest.mark.parametrize("function", [lora, attention, masked])
def test_opcheck(place, function):
    assert opchecked(lambda: results(function, inputs_of(function, place.device))) >= 2


@broadly
@both
def test_autocast(place, function):
    inputs = inputs_of(function, place.device)
    with torch.autocast(place.device, BF16):
        found = results(function, inputs, seed=1)
    narrow = ("x", "weight", "q", "k", "v")
    out = function(**{k: x.to(BF16) if k in narrow else x for k, x in inputs.items()}, seed=1)
    assert_equal(found, [out, *gradients(out, inputs)], rtol=1e-5, atol=1e-5)
    assert found[0].dtype == BF16


@interpreted
def test_autocast_unifies_mixed_heads(place):
    q, k, v = heads(1, 1, 4, 4, 8).values()
    with torch.autocast("cpu", BF16):
        assert ops.attention(q, k, v.to(BF16)).dtype == BF16


@interpreted
@both
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(place, function, mode):
    inputs = inputs_of(function, "cpu")
    with mode():
        found = function(**inputs, seed=1)
    assert not found.requires_grad
    assert_equal(found, function(**inputs, seed=torch.tensor([1])))


@both
def test_meta_tensors(function):
    assert all(x.is_meta for x in results(function, inputs_of(function, "meta")))


@interpreted
@both
def test_the_result_can_be_changed_in_place(place, function):
    function(**inputs_of(function, "cpu")).add_(1)


@broadly
@both
def test_seeds_follow_torchs_generator(place, function):
    inputs, found = inputs_of(function, place.device), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        found.append(function(**inputs))
    assert torch.equal(found[0], found[1])
    assert not torch.equal(found[0], found[2]) and not torch.equal(found[2], function(**inputs))


@broadly
@both
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_mask(place, function, reentrant):
    found = []
    for run in (function, lambda *x: checkpoint(function, *x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        inputs = inputs_of(function, place.device)
        with check.deterministic():
            run(*inputs.values()).sum().backward()
        found.append([x.grad for x in inputs.values()])
    assert_equal(*found)


@pytest.mark.parametrize("function", [full(lora), full(attention)])
def test_deterministic_mode_repeats_its_bits(place, function):
    inputs = inputs_of(function, place.device, 700, BF16)
    with check.deterministic():
        first = results(function, inputs, seed=1)
        for _ in range(3):
            assert_equal(results(function, inputs, seed=1), first)


def test_a_tables_gradient_repeats_its_bits(place):
    inputs = leaves(heads(2, 2, 300, 300, 64, BF16) | {"table": torch.randn(32, 2)}, place.device)

    def function(table, **x):
        return ops.attention(**x, bias=ops.T5Bias(table), causal=True)

    with check.deterministic():
        assert_equal(results(function, inputs), results(function, inputs))


@broadly
@both
def test_one_graph_serves_every_length(place, function):
    counter = CompileCounterWithBackend("aot_eager")
    inner = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    outer = torch.compile(lambda **x: inner(**x), fullgraph=True, dynamic=True, backend=counter)
    for length in (20, 33, 70):
        inputs = inputs_of(function, place.device, length)
        expected = results(function, inputs, seed=3)
        assert_equal(results(outer, inputs, seed=3), expected, rtol=1e-5, atol=1e-5)
    assert counter.frame_count == 1


@interpreted
@pytest.mark.parametrize(
    "bias",
    [lambda t: t[0, :, None, None], lambda t: ops.RelativeBias(t.T, -3), lambda t: ops.Alibi()],
)
def test_decoding_compiles_once(place, bias):
    def step(q, k, v, table):
        offset, real = k.shape[2] - q.shape[2], k[:, 0, :, 0] < 1
        options = {"window": (9, None), "key_mask": real, "scale": 0.2, "causal": True}
        return ops.attention(q, k, v, bias(table), query_offset=offset, **options)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=counter)
    counts = set()  # A float argument can make the first call compile twice.
    for keys in (11, 12, 50):
        inputs = heads(2, 3, 1, keys, 8) | {"table": torch.randn(7, 3)}
        assert_equal(compiled(**inputs), step(**inputs), rtol=1e-5, atol=1e-5)
        counts.add(counter.frame_count)
    assert len(counts) == 1


@interpreted
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_score_mods_follow_their_closures(place, dynamic):
    def capped(cap):
        return lambda s, b, h, i, j: lw.select(
            (i >= j - 2) & (h != 1) | (b == 0), cap * lw.tanh(s / cap), -(s**2)
        )

    def given(q, score_mod):
        return ops.attention(q, q, q, score_mod=score_mod)

    def made_inside(q, cap):
        return given(q, lambda s, b, h, i, j: lw.clamp(abs(s), -cap, cap) + lw.cast(h, s.dtype))

    q = torch.randn(2, 3, 9, 8)
    for function, make in ((given, capped), (made_inside, float)):
        counter = CompileCounterWithBackend("aot_eager")
        compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend=counter)
        counts = []
        for cap in (2.0, 0.5, 2.0, 0.5):
            assert_equal(compiled(q, make(cap)), function(q, make(cap)))
            counts.append(counter.frame_count)
        assert counts[1] == counts[-1]


@broadly
@pytest.mark.parametrize("backend", ["aot_eager_decomp_partition", full("inductor")])
def test_recomputing_everything_replays_the_mask(place, backend):
    eye = torch.eye(64, device=place.device)

    def drop(x):
        return sum(n * ops.lora_linear(x, 0 * eye, eye, eye, dropout_p=0.5) for n in (1, 2))

    x = torch.ones(64, 64, device=place.device, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=0):
        y = torch.compile(drop, fullgraph=True, backend=backend)(x)
        y.sum().backward()
    assert torch.equal(x.grad, y) and y.unique().tolist() == [0, 2, 4, 6]


@pytest.mark.full
@pytest.mark.parametrize("function", [lora, attention, masked])
def test_inductor(place, function):
    inputs = inputs_of(function, place.device)
    options = {} if function is masked else {"seed": 3}
    found = results(torch.compile(function, fullgraph=True), inputs, **options)
    assert_equal(found, results(function, inputs, **options), rtol=1e-4, atol=1e-4)


@needs_gpu
@pytest.mark.parametrize("kind", ["lora", "attention"])
def test_a_cuda_graph_draws_a_new_mask_for_each_replay(kind):
    """Each operator is set up so that its gradient, transposed, equals its output."""
    eye = torch.eye(64, device="cuda", dtype=torch.float16)
    zeros = torch.zeros_like(eye)

    def step():
        if kind == "lora":
            x = torch.ones_like(eye, requires_grad=True)
            y = ops.lora_linear(x, zeros, eye, eye, dropout_p=0.5)
            return y.detach(), torch.autograd.grad(y.sum(), x)[0]
        v = eye[None, None].clone().requires_grad_()
        y = ops.attention(zeros[None, None], zeros[None, None], v, dropout_p=0.5)
        return y.detach(), torch.autograd.grad(y, v, eye[None, None])[0].mT

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y, grad = step()
    seen = []
    for _ in range(2):
        graph.replay()
        assert torch.equal(y, grad) and 0.4 < (y > 0).float().mean() < 0.6
        seen.append(y.clone())
    assert not torch.equal(*seen)
