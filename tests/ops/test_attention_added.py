"""The backward pass of five products, in which `attention_dkv` adds to the gradient of q."""

import math

import pytest
import torch
from conftest import places
from operator_cases import BF16, F16, assert_matches, full, heads, leaves, soft_cap
from test_layer import Parts

import lorawave as lw
from lorawave import jit, ops
from lorawave.kernels import starts, tuning
from lorawave.kernels.scores import M
from lorawave.ops import attention_added, attention_gradients

HOPPER = "cuda" if "cuda" in places() else "sm_90a"
everywhere = pytest.mark.parametrize("place", ["interpreter", full(HOPPER)], indirect=True)


@pytest.fixture
def added(monkeypatch):
    """Takes that route on any target and at any length, and checks that it was taken."""
    calls, round_dq = [], attention_added.round_dq
    monkeypatch.setattr(attention_gradients, "_is_on_hopper", lambda x: True)
    monkeypatch.setattr(tuning, "ADDED_KEYS", dict.fromkeys(tuning.ADDED_KEYS, 1))
    monkeypatch.setattr(attention_added, "round_dq", lambda *x: calls.append(round_dq(*x)))
    yield
    assert calls


OPTIONS = {
    "causal": lambda x: {"causal": True},
    "window": lambda x: {"window": (70, 9), "return_lse": True},
    "dropout": lambda x: {"dropout_p": 0.2, "seed": 3},
    "sinks": lambda x: {"sinks": x.pop("sinks")},
    "frozen table": lambda x: {"bias": ops.T5Bias(x.pop("table")), "causal": True},
    "score_mod": lambda x: {"score_mod": soft_cap},
    "no scale": lambda x: {"scale": 0.0},
    "large scores": lambda x: {"scale": 30.0},
}


@everywhere
@pytest.mark.parametrize("name", OPTIONS)
def test_options(place, added, name):
    def call(library, **x):
        options = OPTIONS[name](x)
        return library.attention(**x, **options)

    more = {"sinks": torch.randn(2)} if name == "sinks" else {}
    more |= {"table": torch.randn(32, 2)} if "table" in name else {}
    assert_matches(call, heads(1, 2, 270, 270, 128, BF16, kv_heads=1) | more, place, ["table"])


@everywhere
@pytest.mark.parametrize(
    ("size", "value_size"),
    [(104, 128), (120, 104), (96, 96), (80, 96), (72, 72), (32, 32), (24, 32), (64, 40)],
)
def test_head_sizes(place, added, size, value_size):
    inputs = heads(2, 1, 70, 200, size, F16, value_size=value_size)
    assert_matches(lambda library, **x: library.attention(**x), inputs, place)


@everywhere
@pytest.mark.parametrize("size", [32, 64, 96])
@pytest.mark.parametrize("name", ["causal", "window", "dropout", "large scores"])
def test_narrow_heads(place, added, size, name):
    def call(library, **x):
        return library.attention(**x, **OPTIONS[name](x))

    assert_matches(call, heads(1, 2, 400, 400, size, BF16, kv_heads=1), place)


@pytest.mark.parametrize("scale", [0.125, 1e-30, 0.0])
def test_pieces_add_up_to_their_numbers_exactly(scale):
    @lw.kernel([lw.WorkgroupConstraint(M)])
    def split(
        shift: lw.Memory[M], delta: lw.Memory[M], pieces: lw.Memory[M, starts.Z], scale: float
    ):
        lw.write(starts.in_pieces(lw.read(shift), lw.read(delta), scale), pieces)

    shift, delta = 50 * torch.randn(100), torch.randn(100) * torch.logspace(-20, 20, 100)
    shift[0] = 3e38
    with lw.emulate("interpreter"):
        split(shift, delta, pieces := torch.empty(100, starts.WIDTH, dtype=BF16), scale)
    sums = pieces.double().unflatten(1, (2, -1)).sum(2)
    assert sums[0, 0] == 0 and torch.equal(sums[:, 1], -delta.double())
    assert torch.equal(sums[1:, 0], -shift[1:].double() / max(scale, 2.0**-80))


@everywhere
@pytest.mark.parametrize("size", [96, 128])
def test_hidden_keys_and_padding_add_nothing(place, added, size):
    """They score 0, and beside scores of -100 that would be a weight of infinity."""
    inputs = heads(1, 1, 70, 150, size, BF16)
    inputs["q"][..., 0], inputs["k"][..., 0] = 34, -34
    real = torch.arange(150) % 5 > 0

    def call(library, q, k, v):
        mask = real.to(q.device)
        k, v = (x.masked_fill(~mask[:, None], math.nan if library is ops else 0) for x in (k, v))
        return library.attention(q, k, v, key_mask=mask[None])

    assert_matches(call, inputs, place)


@everywhere
def test_a_value_that_is_not_finite_spoils_the_gradients_that_it_should(place, added):
    inputs = heads(1, 1, 70, 150, 64, BF16)
    inputs["v"][0, 0, 3, 0] = math.inf
    given = leaves(inputs, place.device)
    out = ops.attention(**given)
    dq, dk, dv = torch.autograd.grad(out, list(given.values()), torch.ones_like(out))
    assert dv.isfinite().all() and not dq.isfinite().any() and not dk[0, 0, 3].isfinite().any()


@everywhere
def test_each_head_of_a_group_takes_the_loop_that_its_own_scores_need(place, added):
    inputs = heads(1, 4, 150, 150, 64, BF16, kv_heads=2)
    inputs["q"][:, [1, 2]] *= 1000
    assert_matches(lambda library, **x: library.attention(**x), inputs, place)


@everywhere
def test_in_a_layer(place, added):
    parts = Parts(tokens=(1, 150)).attention((2, 1), size=128, turned=128).normed()
    assert_matches(parts.attention_call(causal=True), parts.inputs, place, parts.base)


def launched(size=128, length=8192, target="sm_90a", count=1, **options):
    names, inputs = [], leaves(heads(1, count, length, length, size, BF16, kv_heads=1), "cpu")
    with lw.emulate(target), jit.intercepted(lambda kernel, _: names.append(kernel.__name__)):
        out = ops.attention(**inputs, **options)
        out.backward(torch.empty_like(out))
    return names


def test_it_is_taken_where_it_pays():
    assert launched(causal=True) == ["attention", "find_delta", "attention_dkv", "round_dq"]
    assert "round_dq" in launched(size=64, length=1024) and "round_dq" in launched(32, 512)
    for other in ({"size": 192}, {"length": 1000}, {"window": (63, 0)}, {"target": "sm_80"}):
        assert "attention_dq" in launched(**other)
    assert "attention_dq" in launched(size=64, score_mod=soft_cap)


def test_narrow_heads_take_it_sooner_in_small_calls_and_wide_ones_later_in_groups():
    assert "round_dq" in launched(64, 512, count=8) and "round_dq" in launched(96, 3072)
    assert "attention_dq" in launched(64, 512, count=256)
    assert "round_dq" in launched(128, 1024) and "attention_dq" in launched(128, 1024, count=2)


def test_a_learned_table_takes_it_unless_rows_see_its_low_end():
    table = torch.zeros(32, 1, requires_grad=True)
    assert "fold_band" in launched(bias=ops.T5Bias(table), causal=True)
    assert "attention_dq" in launched(bias=ops.T5Bias(table, bidirectional=True))
    assert "attention_dq" in launched(64, bias=ops.T5Bias(table), causal=True)
    long = ops.RelativeBias(torch.zeros(1, 513, requires_grad=True))
    assert "attention_dq" in launched(bias=long, causal=True)


def test_deterministic_mode_keeps_to_two_kernels():
    torch.use_deterministic_algorithms(True)
    try:
        assert "attention_dq" in launched()
    finally:
        torch.use_deterministic_algorithms(False)


TABLES = {
    "T5": (32, lambda t: ops.T5Bias(t), {"causal": True}),
    "an offset": (32, lambda t: ops.T5Bias(t), {"causal": True, "query_offset": 77}),
    "a negative offset": (32, lambda t: ops.T5Bias(t), {"causal": True, "query_offset": -130}),
    "an lse": (129, lambda t: ops.RelativeBias(t.T), {"causal": True, "return_lse": True}),
    "one for all heads": (200, lambda t: ops.RelativeBias(t[:, 0], -9), {"window": (300, 5)}),
    "zero outside": (90, lambda t: ops.RelativeBias(t.T, -40, "zero"), {}),
    "dropout": (32, lambda t: ops.T5Bias(t), {"causal": True, "dropout_p": 0.2, "seed": 3}),
    "score_mod": (32, lambda t: ops.T5Bias(t), {"causal": True, "score_mod": soft_cap}),
}


@everywhere
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", TABLES)
def test_a_learned_table(place, added, name, padded):
    entries, bias, options = TABLES[name]
    real = (torch.arange(2 * 410) % 7 != 3).view(2, 410)

    def call(library, table, **x):
        mask = {"key_mask": real.to(table.device)} if padded else {}
        return library.attention(**x, bias=bias(table), **{"query_offset": 0} | options | mask)

    inputs = heads(2, 2, 470, 410, 128, BF16, kv_heads=1) | {"table": torch.randn(entries, 2)}
    assert_matches(call, inputs, place)
