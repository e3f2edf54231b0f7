"""`routed_experts` against its twin, and the sort that it stands on."""

import math
from functools import partial

import pytest
import torch
from operator_cases import BF16, F16, F32, assert_matches, broadly, full, interpreted, opchecked
from tensors import assert_equal

from lorawave import check, ops
from lorawave.dsl.errors import ArgumentError
from lorawave.kernels import tuning
from lorawave.ops.grouped import Routes

WEIGHTS = "first", "last"
CLAMPED = ops.Gate("silu", True, 1.5, 1.702, 1.0)


def mixture(tokens, count=5, choices=2, width=24, inner=16, rank=4, dtype=F32, bias=False):
    """B has the experts innermost, as PEFT stores it."""
    tokens = (tokens,) if isinstance(tokens, int) else tokens
    shares, ids = torch.randn(*tokens, count).softmax(-1).topk(choices)
    found = {"x": torch.randn(*tokens, width).to(dtype), "ids": ids, "shares": shares.to(dtype)}
    for name, (n, k) in zip(WEIGHTS, ((2 * inner, width), (width, inner))):
        found[name] = (torch.randn(count, n, k) / k**0.5).to(dtype)
        if bias:
            found[f"{name}_bias"] = torch.randn(count, n).to(dtype)
        if rank:
            found[f"{name}_a"] = torch.randn(count, rank, k) / k**0.5
            found[f"{name}_b"] = (torch.randn(n, rank, count) / rank**0.5).permute(2, 0, 1)
    return found


def transposed(inputs):
    return inputs | {name: inputs[name].mT.contiguous().mT for name in WEIGHTS}


def call(library, x, ids, shares, gate=ops.Gate(), **rest):  # noqa: B008
    layers = (
        ops.Experts(rest[name], *(rest.get(f"{name}_{part}") for part in ("bias", "a", "b")), 0.5)
        for name in WEIGHTS
    )
    return library.routed_experts(x, ids, shares, *layers, gate=gate)


def clamped(library, **inputs):
    return call(library, gate=CLAMPED, **inputs)


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr(tuning, "BLOCK_ROWS", {True: 8, False: 8})


def test_adapters_on_frozen_experts(place):
    assert_matches(call, mixture((2, 150), 3, width=40, inner=24, dtype=BF16), place, WEIGHTS)


@pytest.mark.full
@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_few_tokens(place, dtype):
    inputs = mixture(3, 8, width=1100, dtype=dtype, bias=True)
    assert_matches(call, inputs, place, tuple(inputs.keys() - {"x", "ids"}))


@broadly
@pytest.mark.parametrize("dtype", [F32, BF16, full(F16)])
def test_trained_experts_with_biases_and_a_clamped_gate(place, dtype, short_blocks):
    assert_matches(clamped, transposed(mixture(21, 3, rank=3, dtype=dtype, bias=True)), place)


@pytest.mark.full
@pytest.mark.parametrize("place", ["sm_90a", "sm_80", "gfx942"], indirect=True)
@pytest.mark.parametrize("kind", ["qwen", "gpt-oss"])
def test_on_emulated_gpus(place, kind):
    inputs = mixture(150, 3, width=72, inner=40, rank=16, dtype=BF16, bias=kind == "gpt-oss")
    inputs["ids"][:, 0], inputs["ids"][:, 1] = 2, torch.arange(150) % 5 // 4 * 7  # 1 is empty.
    if kind == "qwen":
        assert_matches(call, inputs, place, WEIGHTS)
    else:
        assert_matches(clamped, transposed(inputs), place)


@broadly
@pytest.mark.parametrize("routing", ["one expert", "the last expert", "strays", "no tokens", "one"])
def test_extreme_routings(place, routing, short_blocks):
    inputs = mixture({"no tokens": 0, "one": 1}.get(routing, 11), 4, bias=True)
    if routing == "strays":
        inputs["ids"][::3] = torch.tensor([4, -1])
        inputs["ids"][1, 0] = 1 << 32
    elif "expert" in routing:
        inputs["ids"][:] = 3 if "last" in routing else 0
    assert_matches(call, inputs, place)


@interpreted
@pytest.mark.parametrize("wanted", ["x", "shares", "first_a", "last_b", "last", "last_bias"])
def test_each_gradient_alone(place, wanted):
    inputs = mixture(7, 2, bias=True)
    assert_matches(call, inputs, place, tuple(inputs.keys() - {wanted}))


@interpreted
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "relu"])
def test_other_activations_without_adapters(place, activation):
    def gated(library, **inputs):
        return call(library, gate=ops.Gate(activation), **inputs)

    assert_matches(gated, mixture(7, 2, rank=0), place, WEIGHTS)


def test_the_sort_is_stable_and_fills_its_blocks(place):
    ids = torch.randint(-1, 8, (2500, 2), device=place.device).masked_fill_(
        torch.rand(2500, 2, device=place.device) < 0.5, 3
    )
    ids[ids == 5] = 6
    weights = torch.rand(ids.shape, device=place.device).bfloat16()
    routes, flat = Routes.of(ids, weights, 7), ids.flatten()
    size = routes.slots.shape[1]
    live = torch.arange(size, device=place.device) < routes.filled[:, None]
    real = (flat >= 0) & (flat < 7)
    order = torch.where(real, flat, 7).argsort(stable=True)[: real.sum()]
    assert_equal(routes.slots[live].long(), order)
    assert_equal(routes.owners[:, None].expand(-1, size)[live].long(), flat[order])
    assert_equal(routes.shares[live], weights.flatten()[order].float())
    assert_equal(routes.places.flatten()[order].long(), live.flatten().nonzero()[:, 0])
    assert (routes.places.flatten()[~real] == -1).all()
    assert_equal(routes.counts.long(), flat[real].bincount(minlength=7))
    assert routes.filled.count_nonzero() == sum(math.ceil(n / size) for n in routes.counts.tolist())


def gradients(function, inputs):
    leaves = {k: x.detach().requires_grad_(k not in (*WEIGHTS, "ids")) for k, x in inputs.items()}
    y = function(**leaves)
    return y, *torch.autograd.grad(y, [x for x in leaves.values() if x.requires_grad], y.detach())


def ours(**inputs):
    return call(ops, **inputs)


def usual(place, tokens=(2, 150)):
    inputs = mixture(tokens, 3, width=40, inner=24, dtype=BF16)
    return {name: x.to(place.device) for name, x in inputs.items()}


def test_runs_repeat_bit_for_bit_in_either_mode(place):
    inputs = usual(place)
    with check.deterministic():
        expected = gradients(ours, inputs)
    assert_equal(gradients(ours, inputs), expected)


def test_a_token_that_is_not_finite_spoils_no_other(place):
    inputs = usual(place)
    expected = ours(**inputs)
    inputs["x"][0, 5] = math.nan
    found = ours(**inputs)
    assert found[0, 5].isnan().all()
    found[0, 5] = expected[0, 5]
    assert_equal(found, expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("place", ["cuda"], indirect=True)
def test_a_cuda_graph_follows_new_routings(place):
    inputs, graph = usual(place), torch.cuda.CUDAGraph()
    gradients(ours, inputs)
    with torch.cuda.graph(graph):
        found = gradients(ours, inputs)
    inputs["ids"].copy_(usual(place)["ids"])
    graph.replay()
    assert_equal(found, gradients(ours, inputs))


def test_no_value_is_read_on_the_host():
    """Tensors on the meta device hold none."""
    inputs = {name: x.to("meta") for name, x in mixture(9, bias=True).items()}
    assert [x.shape for x in gradients(ours, inputs)[:3]] == [(9, 24), (9, 24), (9, 2)]


@pytest.mark.full
def test_torch_checks_the_operator(place, monkeypatch):
    """Its check of tracing would compare saved rows that are arbitrary. The next test traces."""
    others = "test_schema", "test_autograd_registration", "test_faketensor"
    monkeypatch.setattr(torch.library, "opcheck", partial(torch.library.opcheck, test_utils=others))
    assert opchecked(lambda: gradients(ours, usual(place))) == 2


@pytest.mark.full
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_graph_serves_every_length(place, backend):
    torch._dynamo.reset()
    compiled = torch.compile(ours, backend=backend, fullgraph=True, dynamic=True)
    for length in (150, 7, 300):
        inputs = usual(place, (2, length))
        with torch.compiler.set_stance("default" if length == 150 else "fail_on_recompile"):
            assert_equal(gradients(compiled, inputs), gradients(ours, inputs))


@interpreted
def test_autocast_multiplies_in_its_dtype_and_keeps_that_of_x(place):
    inputs = mixture(7, 2)
    with torch.autocast("cpu", BF16):
        found = ours(**inputs)
    assert_equal(found, ours(**inputs | {name: inputs[name].bfloat16() for name in WEIGHTS}))
    assert found.dtype == F32


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(ids=torch.zeros(7, 2)), "'expert_ids' has dtype"),
        (dict(ids=torch.zeros(6, 2, dtype=torch.int64)), r"'expert_ids'.*\[7, choices"),
        (dict(shares=torch.zeros(7, 3)), "'routing_weights' must have the shape"),
        (dict(first=torch.zeros(5, 32, 8)), "'gate_up.weight'.*K=24"),
        (dict(last=torch.zeros(4, 24, 16)), "'down.weight'.*E=5"),
        (dict(last=torch.zeros(5, 24, 16).half()), "'down.weight' has dtype"),
        (dict(last_b=None), "'down.b' must be a torch.Tensor"),
        (dict(first_bias=torch.zeros(32)), "'gate_up.bias'"),
        (dict(gate="silu"), "'gate' must be an ops.Gate"),
        (dict(gate=ops.Gate("mish")), "'gate.activation'"),
        (dict(gate=ops.Gate(limit=-1)), "no negative limit"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    with pytest.raises(ArgumentError, match=message):
        ours(**mixture(7) | change)
