"""Large scores, garbage in hidden keys, far offsets, and values beyond float16's range."""

import math

import pytest
import torch
from conftest import places
from operator_cases import BF16, F16, F32, assert_matches, broadly, full, heads, layer, leaves
from tensors import assert_equal

import lorawave as lw
from lorawave import ops, reference
from lorawave.dsl.errors import ResourceError

BIASES = {
    "none": lambda device: {},
    "t5": lambda device: {"bias": ops.T5Bias(torch.randn(32, 1, device=device)), "causal": True},
    "table": lambda device: {"bias": ops.RelativeBias(torch.randn(9, device=device), -4, "zero")},
    "alibi": lambda device: {"bias": ops.Alibi()},
    "dense": lambda device: {"bias": torch.randn(1, device=device).expand(1, 1, 1, 1)},
    "mod": lambda device: {"score_mod": lambda s, b, h, i, j: (s * 1.3 + j) * 0.7},
}
BRIEF = [("none", F32), ("none", BF16)]
EVERY = [(name, dtype) for name in BIASES for dtype in (F32, BF16, F16)]


@pytest.mark.parametrize(("name", "dtype"), [x if x in BRIEF else full(*x) for x in EVERY])
def test_large_scores_have_the_same_weights_in_both_passes(place, name, dtype):
    """Each row is one-hot, so dv counts rows. At the end, equal keys share each row."""
    options = BIASES[name](place.device)
    for length, size in [(8, 3000), (8, 10000 if dtype == F16 else 30000), (600, 3000)]:
        q, k, v = heads(1, 1, length, length, 32).values()
        if length > 8:  # Among so many keys, two would score alike. Each query gets an earlier one.
            k = torch.nn.functional.normalize(k, dim=-1) * 4
            q = k[:, :, (torch.rand(length) * torch.arange(length)).long()]
        x = leaves(
            {"q": (q * size).to(dtype), "k": (k * size).to(dtype), "v": v.to(dtype)}, place.device
        )
        out = ops.attention(**x, **options)
        dq, dk, dv = torch.autograd.grad(out, list(x.values()), torch.ones_like(out))
        wide = leaves({key: t.detach().double() for key, t in x.items()}, place.device)
        exact = reference.attention(**wide, **options)
        assert_equal(out.double(), exact)
        assert_equal(dv.double(), torch.autograd.grad(exact.sum(), wide["v"])[0])
        assert not dq.any() and not dk.any()
    if name == "none":
        out = ops.attention(x["q"][:, :, :8], x["k"][:, :, :1].repeat(1, 1, 8, 1), x["v"][:, :, :8])
        assert_equal(torch.autograd.grad(out.sum(), x["v"])[0][:, :, :8], torch.ones_like(out))


def test_a_kernels_own_softmax_takes_large_scores(place):
    M, N, D = lw.symbols("M N D")

    @lw.kernel([lw.WorkgroupConstraint(M)])
    def weights(q: lw.Memory[M, D], k: lw.Memory[N, D], out: lw.Memory[M, N]):
        score = lw.mma(lw.read(q), lw.read(k), lw.Register[M, N](0)) * 0.17
        lw.write(lw.exp(score - lw.max(score, N)), out)

    q, k = (torch.randn(2, 32, 32, device=place.device) * 1e5).bfloat16()
    weights(q, k, out := torch.empty(32, 32, device=place.device))
    assert out.sum(1).eq(1).all()


KEYS = 150


def hiding(name, queries, device):
    """Options under which nobody sees the keys that come with them."""
    key, last = torch.arange(KEYS, device=device), torch.tensor(99 - queries, device=device)
    holes = (key % 7 == 3) | (key > 140)
    dense = torch.zeros(KEYS, device=device).masked_fill(holes, -math.inf)
    ids = torch.zeros(2, queries, dtype=torch.int32, device=device), holes.int().expand(2, -1)
    return {
        "key_mask": ({"key_mask": ~holes.expand(2, -1)}, holes),
        "cache": ({"causal": True, "query_offset": 99 - queries}, key >= 99),
        "static cache": ({"causal": True, "query_offset": last}, key >= 99),
        "window": ({"window": (9, None), "query_offset": 60}, key < 51),
        "segments": ({"segment_ids": ids}, holes),
        "dense": ({"bias": dense.repeat(queries, 1)}, holes),
        "dense by head": ({"bias": dense.repeat(4, queries, 1)}, holes),
        "score_mod": (
            {"score_mod": lambda s, b, h, i, j: lw.select(j < 99, s, -math.inf)},
            key >= 99,
        ),
    }[name]


def with_gradients(inputs, device, **options):
    inputs = leaves(inputs, device)
    out = ops.attention(**inputs, **options)
    return [out, *torch.autograd.grad(out, list(inputs.values()), out.detach().cos())]


@broadly
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize(
    "name",
    [
        "key_mask",
        "cache",
        "static cache",
        "window",
        "segments",
        "dense",
        "dense by head",
        "score_mod",
    ],
)
def test_keys_that_no_query_sees_may_hold_anything(place, name, queries):
    options, unseen = hiding(name, queries, place.device)
    clean = heads(2, 4, queries, KEYS, 32, BF16, kv_heads=2)
    garbage = torch.tensor([math.nan, math.inf, -math.inf, 3e38, -3e38, 1.0]).bfloat16()
    dirty = dict(clean)
    for key in "kv":
        noise = garbage[torch.randint(6, clean[key].shape)]
        dirty[key] = torch.where(unseen.cpu()[:, None], noise, clean[key])
    expected = with_gradients(clean, place.device, **options)
    assert all(x.isfinite().all() for x in expected)
    assert_equal(with_gradients(dirty, place.device, **options), expected)
    assert_matches(lambda library, **x: library.attention(**x, **options), clean, place)


def test_a_masked_nan_stays_hidden_and_a_visible_one_shows(place):
    q, k, v = (x.to(place.device) for x in heads(1, 1, 2, 2, 4).values())
    k[0, 0, 1, 0] = v[0, 0, 1, 1] = math.nan
    bias = torch.tensor([[0, -math.inf]] * 2, device=place.device)
    assert_equal(ops.attention(q, k, v, bias), v[:, :, [0, 0]])
    bias[1, 1] = 0
    assert ops.attention(q, k, v, bias)[0, 0, 1].isnan().all()


FAR = {
    "window": lambda at, x: {"window": (at - 3, None)},
    "causal": lambda at, x: {"causal": True, "window": (at + 2, None)},
    "table": lambda at, x: {"bias": ops.RelativeBias(x, at - 4, "zero")},
    "score_mod": lambda at, x: {"score_mod": lambda s, b, h, i, j: s + (i - j) % 7},
}


@broadly
@pytest.mark.parametrize("name", FAR)
def test_an_offset_in_a_tensor_may_be_any_number(place, name):
    inputs = heads(1, 2, 20, 30, 16) | {"table": torch.randn(9)}
    for offset in (2**28 + 5, 2**40 + 1, -(2**33)):
        stored = torch.tensor(offset, device=place.device)

        def call(library, table, stored=stored, at=offset, **x):
            return library.attention(**x, query_offset=stored, **FAR[name](abs(at), table))

        assert_matches(call, inputs, place)


def as_peft(x, weight, a, b, scaling):
    """Float32 adapters beside a float16 layer."""
    return (x @ weight.T + scaling * (x.float() @ a.T @ b.T)).to(x.dtype)


def through_qkv(x, weight, a, b, scaling):
    adapters = [ops.Lora(a, part, scaling) for part in b.split(16)]
    return torch.cat(ops.fused_qkv_projection(x, weight, None, 1, 1, 16, lora=adapters), -1)[:, 0]


def through_output(x, weight, a, b, scaling):
    zeros, adapter = x.new_zeros(1, 40, 48), ops.Lora(a, b, scaling)
    return ops.fused_output_projection_residual(x, weight, None, zeros, lora=adapter)


def through_lora(x, weight, a, b, scaling):
    return ops.lora_linear(x, weight, a, b, scaling=scaling)


@broadly
@pytest.mark.parametrize("call", [through_lora, through_qkv, through_output])
@pytest.mark.parametrize(
    ("x", "a", "b", "grad"), [(1e3, 100, 1e-5, 1e-2), (1e-2, 1e-5, 100, 1e3)], ids=["U", "dU"]
)
def test_thin_activations_may_outgrow_float16(place, call, x, a, b, grad):
    found = []
    given = layer((1, 40), 64, 48, 8)
    given = {
        "x": (given["x"] * x).half(),
        "weight": given["weight"].half(),
        "a": (given["lora_a"] * a).half().float(),
        "b": (given["lora_b"] * b).half().float(),
    }
    seed = (torch.randn(1, 40, 48) * grad).half().to(place.device)
    for function in (call, as_peft):
        inputs = leaves(given, place.device)
        y = function(**inputs, scaling=16.0)
        found.append([y, *torch.autograd.grad(y, [inputs[key] for key in "xab"], seed)])
    for ours, plain in zip(*found):
        assert plain.isfinite().all()
        assert_equal(ours, plain, atol=2**-9 * plain.abs().max().item())


@pytest.mark.parametrize("features", [512, 4096])
def test_float32_lora_has_at_most_twice_torchs_error(place, features):
    """With no floor."""
    x = [t.to(place.device) for t in layer(300, features, 384, 16).values()]
    exact = reference.lora_linear(*(t.double() for t in x), scaling=2.0)
    ours, plain = ((f.lora_linear(*x, scaling=2.0) - exact).abs().max() for f in (ops, reference))
    assert ours <= 2 * plain


@pytest.mark.parametrize("place", [x for x in places() if x == "cpu"], indirect=True)
def test_a_head_size_that_does_not_fit_is_refused_at_the_call(place):
    inputs = leaves(heads(1, 1, 16, 16, 1024), "cpu")
    refusal = "head size 1024 in torch.float32 does not fit sm_80.*fits is 512.*backward pass"
    with lw.emulate("sm_80") as launched, pytest.raises(ResourceError, match=refusal) as caught:
        ops.attention(**inputs)
    assert not launched and caught.value.location.file == __file__


@pytest.mark.parametrize("place", [full("sm_90a"), *places()], indirect=True)
def test_one_large_row_among_ordinary_ones(place):
    """Its head leaves the quick path, and the other head keeps it."""
    inputs = heads(1, 2, 260, 260, 32, BF16)
    inputs["q"][0, 1, 200] *= 1e9

    def call(library, **x):
        return library.attention(**x, causal=True)

    assert_matches(call, inputs, place)
