"""The halves of a layer, forward and backward, under the tolerance rule."""

import random

import pytest
import torch
from conftest import Place
from operator_cases import (
    BF16,
    F16,
    F32,
    assert_matches,
    broadly,
    full,
    interpreted,
    leaves,
    opchecked,
)

import lorawave as lw
from lorawave import ops
from lorawave.ops import layer
from lorawave.ops.layer import Dropout, Heads, Hidden, Linear, Norm, Output
from lorawave.reference import layer as twins


class Parts:
    """Makes a layer's tensors by name, and then its records from those."""

    def __init__(self, dtype=BF16, tokens=(2, 45), width=96, p=0.0, centred=False):
        self.dtype, self.width, self.p, self.centred = dtype, width, p, centred
        self.inputs = {"x": torch.randn(*tokens, width).to(dtype), "seed": torch.tensor(5)}

    def linear(self, name, outputs, features, rank=8, bias=False):
        made = {"weight": (torch.randn(outputs, features) / features**0.5).to(self.dtype)}
        if rank is not None:
            made["a"] = torch.randn(rank, features) / features**0.5
            made["b"] = torch.randn(outputs, rank) / max(rank, 1) ** 0.5
        if bias:
            made["bias"] = torch.randn(outputs).to(self.dtype)
        self.inputs |= {f"{name}_{key}": x for key, x in made.items()}

    def norm(self, name, size):
        self.inputs[f"{name}_gain"] = (0.3 * torch.randn(size)).to(self.dtype)
        if self.centred:
            self.inputs[f"{name}_shift"] = torch.randn(size).to(self.dtype)

    def mlp(self, inner=200, ranks=(8, 8, 8), gated=True, bias=False):
        self.linear("up", inner, self.width, ranks[0], bias)
        self.linear("out", self.width, inner, ranks[1], bias)
        if gated:
            self.linear("gate", inner, self.width, ranks[2], bias)
        return self

    def attention(self, counts=(4, 2), size=16, ranks=(8,) * 4, bias=False, turned=16, batch=1):
        self.size = size
        for name, count, rank in zip("qkv", (*counts, counts[1]), ranks):
            self.linear(name, count * size, self.width, rank, bias)
        self.linear("out", self.width, counts[0] * size, ranks[3], bias)
        if turned:
            angles = torch.randn(2, batch, self.inputs["x"].shape[1], turned)
            self.inputs |= {"cos": angles[0].cos(), "sin": angles[1].sin()}
        return self

    def dora(self, *names):
        for name in names:
            self.inputs[f"{name}_magnitude"] = torch.rand(len(self.inputs[f"{name}_b"])) + 0.5
        return self

    def normed(self, **sizes):
        for name, size in (sizes or {"pre": self.width}).items():
            self.norm(name, size)
        return self

    @property
    def base(self):
        """What LoRA leaves frozen."""
        return tuple(
            k for k in self.inputs if k != "x" and not k.endswith(("_a", "_b", "_magnitude"))
        )

    def dropout(self, x, stream):
        return Dropout(x["seed"], stream, self.p) if self.p else Dropout()

    def linear_of(self, x, name, stream):
        tensors = (x.get(f"{name}_{key}") for key in ("weight", "bias", "a", "b"))
        magnitude = x.get(f"{name}_magnitude")
        return Linear(*tensors, 0.5 + stream / 4, self.dropout(x, stream), magnitude)

    def norm_of(self, x, name):
        return Norm(x.get(f"{name}_gain"), x.get(f"{name}_shift"), 1e-3, 1.0, self.centred)

    def output(self, x, scale=1.0):
        return Output(
            self.linear_of(x, "out", 0), self.dropout(x, 1), scale, self.norm_of(x, "post")
        )

    def heads(self, x):
        linears = (self.linear_of(x, name, 2 + n) for n, name in enumerate("qkv"))
        norms = (self.norm_of(x, name) for name in "qk")
        return Heads(
            self.size, self.norm_of(x, "pre"), *linears, *norms, x.get("cos"), x.get("sin")
        )

    def mlp_call(self, activation="silu", scale=1.0):
        def call(library, **x):
            linears = self.linear_of(x, "gate", 2), self.linear_of(x, "up", 3)
            hidden = Hidden(activation, self.norm_of(x, "pre"), *linears, self.dropout(x, 4))
            return halves(library).mlp_half(x["x"], hidden, self.output(x, scale))

        return call

    def attention_call(self, **options):
        def call(library, **x):
            bias = {"bias": ops.T5Bias(x["table"], 32, True)} if "table" in x else {}
            return halves(library).attention_half(
                x["x"],
                self.heads(x),
                self.output(x),
                x.get("source"),
                key_mask=x.get("key_mask"),
                **bias,
                **options,
            )

        return call


def halves(library):
    return layer if library is ops else twins


TABLES = "cos", "sin"


@pytest.mark.parametrize("p", [0.0, full(0.1)])
def test_a_llama_mlp(place, p):
    parts = Parts(tokens=(2, 75), p=p).mlp(inner=600).normed()
    assert_matches(parts.mlp_call(), parts.inputs, place, parts.base)


@pytest.mark.parametrize("p", [0.0, full(0.1)])
def test_a_llama_attention(place, p):
    parts = Parts(p=p).attention().normed()
    assert_matches(parts.attention_call(causal=True), parts.inputs, place, parts.base)


@pytest.mark.parametrize("p", [0.0, full(0.1)])
def test_layers_on_one_input_with_their_contractions_cut(monkeypatch, p):
    """As on a GPU with few tokens. The adapters are rounded beforehand, as for a high rank."""
    monkeypatch.setattr(layer.products, "_processors", lambda x: 132)
    for name in ("ROUNDED_RANK", "ROUNDED_TOKENS", "WIDE_CUT"):
        monkeypatch.setattr(layer.products.tuning, name, 0)
    parts = Parts(tokens=(1, 20), width=1030, p=p).attention((66, 22), bias=True).normed()
    with lw.emulate("interpreter") as launched:
        assert_matches(parts.attention_call(causal=True), parts.inputs, Place("cpu"), parts.base)
    names = {kernel.name for kernel in launched}
    assert {"slab_down", "slab_up", "lora_ddowns", "lora_gradients"} <= names


@pytest.mark.full
@pytest.mark.parametrize("place", ["sm_90a", "sm_80", "gfx942"], indirect=True)
@pytest.mark.parametrize(("rank", "p"), [(8, 0.1), (36, 0.0)])
def test_q_k_and_v_share_their_thin_launches(place, monkeypatch, rank, p):
    monkeypatch.setattr(layer.products.tuning, "ROUNDED_TOKENS", 0)
    parts = Parts(tokens=(1, 70), width=136, p=p).attention((6, 3), ranks=(rank,) * 4)
    assert_matches(parts.attention_call(causal=True), parts.inputs, place, parts.base)
    inputs = leaves({k: x for k, x in parts.inputs.items() if k not in parts.base}, "cpu")
    with lw.emulate(place.name) as launched:
        parts.attention_call(causal=True)(ops, **parts.inputs | inputs).sum().backward()
    names = [kernel.name for kernel in launched]
    assert (names.count("lora_ddowns"), names.count("lora_gradients")) == (1, 2)
    assert "lora_gradient" not in names


@broadly
@pytest.mark.parametrize("p", [0.0, 0.1])
def test_dora_in_both_halves(place, p):
    parts = Parts(p=p).mlp(bias=True).normed().dora("gate", "up", "out")
    assert_matches(parts.mlp_call(), parts.inputs, place, parts.base)
    parts = Parts(F32, p=p).attention(ranks=(8, 4, 8, 8)).normed(post=96).dora("q", "k", "out")
    assert_matches(parts.attention_call(causal=True), parts.inputs, place, TABLES)


@broadly
@pytest.mark.parametrize("names", [("gate", "up", "out"), full(("up",))])
def test_gains_that_wait_for_the_activation(place, names):
    parts, saved = Parts().mlp(gated="gate" in names).dora(*names), []
    parts.inputs["up_magnitude"][0] = 0
    assert_matches(parts.mlp_call(), parts.inputs, place, parts.base)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        parts.mlp_call()(ops, **leaves(parts.inputs, place.device))
    assert sum(x is not None and x.shape == (90, 200) for x in saved) == 1 + ("gate" in names)


@pytest.mark.parametrize(
    "place", ["sm_90a", *map(full, ["sm_80", "gfx942", "gfx1201"])], indirect=True
)
@pytest.mark.parametrize("gated", [True, full(False)])
def test_one_pass_over_the_hidden_layer(place, gated):
    parts = Parts(tokens=(70,), width=32, p=0.1 * (not gated)).mlp(328, gated=gated)
    assert_matches(parts.mlp_call(), parts.inputs, place, parts.base)
    inputs = leaves({k: x for k, x in parts.inputs.items() if k not in parts.base}, "cpu")
    with lw.emulate(place.name) as launched:
        parts.mlp_call()(ops, **parts.inputs | inputs).sum().backward()
    assert "activate_thin_backward" in [kernel.name for kernel in launched]


@broadly
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu"])
@pytest.mark.parametrize("gated", [True, False])
def test_activations(place, activation, gated):
    parts = Parts(F32).mlp(gated=gated).normed()
    assert_matches(parts.mlp_call(activation), parts.inputs, place, parts.base)


@broadly
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_saturated_activations(place, activation):
    parts = Parts(F32).mlp(gated=False)
    parts.inputs["up_weight"] *= 1e15
    assert_matches(parts.mlp_call(activation), parts.inputs, place, parts.base)


def _random_parts(rng):
    tokens, width = (rng.randint(1, 3), rng.randint(2, 50)), rng.choice([24, 40, 64, 100])
    dtype = rng.choice([F32, F16, BF16, BF16])
    parts = Parts(dtype, tokens, width, rng.choice([0, 0, 0.3]), rng.random() < 0.3)
    for name in ("pre", "post"):
        if rng.random() < 0.6:
            parts.norm(name, width)
    choices = rng.choice([[8], [None, 4, 4], [None, 3, 16, 40]])
    return parts, [rng.choice(choices) for _ in range(4)]


def _frozen(parts, rng):
    share = rng.choice([0, 0.3, 0.8, None])
    return (
        parts.base
        if share is None
        else (*(k for k in parts.inputs if rng.random() < share), *TABLES)
    )


@broadly
@pytest.mark.parametrize("seed", range(12))
def test_random_mlps(place, seed):
    parts, ranks = _random_parts(rng := random.Random(seed))
    parts.mlp(rng.choice([30, 72, 530]), ranks, rng.random() < 0.7, rng.random() < 0.4)
    call = parts.mlp_call(rng.choice(["silu", "gelu", "gelu_tanh"]), rng.choice([1.0, 0.22]))
    assert_matches(call, parts.inputs, place, _frozen(parts, rng), rng.random() < 0.2)


@broadly
@pytest.mark.parametrize("seed", range(12))
def test_random_attentions(place, seed):
    parts, ranks = _random_parts(rng := random.Random(seed))
    counts, size = rng.choice([(1, 1), (4, 2), (3, 1)]), rng.choice([16, 24])
    turned, batch = rng.choice([0, 8, size]), rng.choice([1, len(parts.inputs["x"])])
    parts.attention(counts, size, ranks, rng.random() < 0.4, turned, batch)
    if rng.random() < 0.5:
        whole = rng.random() < 0.5
        parts.normed(q=size * counts[0] ** whole, k=size * counts[1] ** whole)
    call = parts.attention_call(causal=rng.random() < 0.5)
    assert_matches(call, parts.inputs, place, _frozen(parts, rng), rng.random() < 0.2)


@broadly
@pytest.mark.parametrize("crosses", [False, True])
def test_a_t5_attention(place, crosses):
    parts = Parts(p=0.1).attention((3, 3), turned=0).normed()
    keys = 70 if crosses else 45
    parts.inputs["key_mask"] = torch.arange(keys) < torch.tensor([[keys], [20]])
    frozen = parts.base
    if crosses:
        parts.inputs["source"] = torch.randn(2, keys, parts.width).to(BF16)
    else:
        parts.inputs["table"] = torch.randn(16, 3)
    assert_matches(parts.attention_call(dropout_p=0.1, seed=3), parts.inputs, place, frozen)


@broadly
@pytest.mark.parametrize("used", ["qkv", "k", "qv"])
def test_the_parts_around_a_cache(place, used):
    parts = Parts().attention().normed(pre=96, q=16, k=16)

    def call(library, **x):
        made = zip("qkv", halves(library).project_heads(x["x"], parts.heads(x)))
        mixed = sum(y.repeat(1, 4 // y.shape[1], 1, 1) for name, y in made if name in used)
        return halves(library).project_output(mixed.contiguous(), parts.output(x), x["x"])

    assert_matches(call, parts.inputs, place, TABLES)


@pytest.mark.parametrize(("width", "centred"), [(896, False), full(5120, True), full(16384, False)])
def test_a_norm_alone(place, width, centred):
    parts = Parts(tokens=(3, 7), width=width, centred=centred).normed()

    def call(library, **x):
        return halves(library).normalize(x["x"][:, 2:], parts.norm_of(x, "pre"))

    assert_matches(call, parts.inputs, place)


@interpreted
@pytest.mark.parametrize("tokens", [(0, 5), (2, 0)])
def test_no_tokens(place, tokens):
    parts = Parts(tokens=tokens).mlp().normed()
    assert_matches(parts.mlp_call(), parts.inputs, place)
    parts = Parts(tokens=tokens).attention().normed()
    assert_matches(parts.attention_call(), parts.inputs, place, TABLES)


@broadly
@pytest.mark.parametrize("normed", [True, False])
def test_autocast_keeps_a_float32_residual(place, normed):
    parts = Parts(F32).mlp()
    inner = (parts.normed() if normed else parts).mlp_call()

    def call(library, **x):
        with torch.autocast(place.device, BF16, enabled=x["x"].dtype == F32):
            return inner(library, **x)

    assert_matches(call, parts.inputs, place, parts.base)


@broadly
def test_a_last_layer_kept_in_float32(place):
    parts = Parts(F16).mlp().normed()
    parts.inputs["out_weight"] = parts.inputs["out_weight"].float()
    assert_matches(parts.mlp_call(), parts.inputs, place, parts.base)


@interpreted
def test_the_hidden_layer_and_the_norm_are_not_saved(place):
    parts, saved = Parts().mlp().normed(), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        parts.mlp_call()(ops, **leaves(parts.inputs, "cpu"))
    by_token = [x.shape[-1] for x in saved if x is not None and x.shape[:-1].numel() == 90]
    assert sorted(by_token) == [8, 8, 8, 96, 200, 200]


@interpreted
@pytest.mark.parametrize("half", ["mlp", full("attention")])
def test_torch_accepts_the_operators(place, half):
    parts = getattr(Parts(F32, (2, 5), 16), half)().normed()
    inputs = leaves({k: x for k, x in parts.inputs.items() if k not in TABLES}, "cpu")
    call = getattr(parts, f"{half}_call")()
    assert opchecked(lambda: call(ops, **parts.inputs | inputs).sum().backward()) == 2


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("k_weight", (32, 95), r"'heads.k.weight' has shape \[32, 95\]"),
        ("v_weight", (48, 96), r"'heads.v.weight' has shape \[48, 96\], but must be \[N=32"),
        ("q_b", (64, 7), r"'heads.q.b' has shape \[64, 7\], but must be \[N=64, r=8\]"),
        ("pre_gain", (95,), "'heads.norm.weight' has 95 elements, which must divide 96"),
        ("cos", (3, 45, 16), r"'heads.cos' has shape \[3, 45, 16\], but must be \[1 or 2, 45"),
        ("out_weight", (96, 60), r"'output.linear.weight' has shape \[96, 60\]"),
        ("source", (3, 4, 96), "'source' has 3 sequences, but 'x' has 2"),
    ],
)
def test_parts_that_do_not_fit_are_named(name, shape, message):
    parts = Parts().attention().normed()
    with pytest.raises(lw.KernelError, match=message):
        parts.attention_call()(ops, **parts.inputs | {name: torch.zeros(shape, dtype=BF16)})


def test_a_trained_rotary_embedding_is_refused():
    parts = Parts().attention()
    parts.inputs["sin"].requires_grad_()
    with pytest.raises(lw.KernelError, match=r"'heads\.sin' requires a gradient"):
        parts.attention_call()(ops, **parts.inputs)
