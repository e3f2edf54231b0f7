"""Layers that must not run whole: they equal the unpatched ones, and the report says why."""

import functools

import pytest
import torch
from patch_models import (
    assert_same,
    assert_same_generation,
    assert_same_step,
    base_model,
    batch,
    pair,
    refuse,
    step,
    transformers,
    with_lora,
    with_variant,
)
from torch import nn
from transformers.models.gemma import modeling_gemma as gemma
from transformers.models.llama import modeling_llama as llama

import lorawave as lw
from lorawave.dsl.errors import TargetError
from lorawave.integrations import families, layer_probe
from lorawave.ops import layer as operators

full = pytest.mark.full
pytestmark = pytest.mark.filterwarnings("ignore:lorawave left")


@pytest.fixture(autouse=True)
def _interpreted():
    with lw.emulate("interpreter"):
        yield


def assert_left_to_its_modules(plain, patched, report, reason):
    assert_same_step(plain, patched, batch(plain))
    name = next(iter(report.layers.calls))
    assert reason in report.layers.unfused[name] and reason in str(report)
    assert report.fused and all(report.calls[name] for name in report.fused)


class Doubled(llama.LlamaDecoderLayer):
    def forward(self, *args, **kwargs):
        return 2 * super().forward(*args, **kwargs)


class Centred(gemma.GemmaRMSNorm):
    def _norm(self, x):
        return super()._norm(x - x.mean(-1, keepdim=True))


class Halved(nn.Linear):
    def forward(self, x):
        return super().forward(x) / 2


def doubling(module):
    module.forward = functools.partial(lambda self, x: 2 * type(self).forward(self, x), module)


CHANGES = {
    "is from test_patch_layers_declined": lambda x: setattr(x, "__class__", Doubled),
    "does not compute": lambda x: setattr(x.input_layernorm, "__class__", Centred),
    "neither nn.Linear": lambda x: setattr(x.mlp.up_proj, "__class__", Halved),
    "activation is a Tanh": lambda x: setattr(x.mlp, "act_fn", nn.Tanh()),
    "skip the hooks": lambda x: x.mlp.register_forward_hook(lambda *passed: 2 * passed[2]),
    "forward that one was given": lambda x: doubling(x.mlp.down_proj),
}


@pytest.mark.parametrize(
    ("reason", "when"),
    [
        *((reason, "before") for reason in CHANGES),
        *(pytest.param(reason, "after", marks=full) for reason in [*CHANGES][1:]),
    ],
)
def test_a_layer_that_was_changed(reason, when):
    model = base_model("gemma" if "compute" in reason else "llama", num_hidden_layers=1)
    if when == "before":
        CHANGES[reason](model.model.layers[0])
    plain, patched, report = pair(model)
    if when == "after":
        patched(**batch(patched))
        for each in (plain, patched):
            CHANGES[reason](each.model.layers[0])
    assert bool(report.layers.unfused) == (when == "before")
    assert_left_to_its_modules(plain, patched, report, reason)


@pytest.mark.parametrize("name", ["rotate_half", "forward"])
def test_a_monkeypatch_after_the_first_call(name, monkeypatch):
    plain, patched, report = pair(base_model("llama", num_hidden_layers=1))
    patched(**batch(patched))
    owner = llama if name == "rotate_half" else llama.LlamaMLP
    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(stock)(lambda *args: -stock(*args)))
    with pytest.warns(UserWarning, match="left a layer to its modules"):
        reason = "does not compute" if owner is llama else "LlamaMLP is from"
        assert_left_to_its_modules(plain, patched, report, reason)


@pytest.mark.parametrize(
    ("kind", "mistaken"),
    [("granite", "llama"), ("qwen3", "qwen2"), ("smollm3", "qwen2"), ("mistral", "llama")],
)
def test_a_release_that_computes_something_else(kind, mistaken, monkeypatch):
    """A family under another's description stands for one that transformers has changed."""
    settings = dict(residual_multiplier=0.99, no_rope_layers=[0], num_hidden_layers=1)
    model = base_model(kind, **settings)
    wrong = families.family_of(base_model(mistaken).model.layers[0])
    monkeypatch.setitem(families.FAMILIES, type(model.model.layers[0]).__name__, wrong)
    assert "does not compute" in str(lw.patch(model).layers)


@pytest.mark.parametrize("reason", ["does not compute", "differ in dtype"])
def test_a_final_norm_that_keeps_its_code(reason):
    model = base_model("gemma", num_hidden_layers=1)
    if reason == "does not compute":
        model.model.norm.__class__ = Centred
    else:
        model.model.norm.double()
    plain, patched, report = pair(model)
    assert_same_step(plain, patched, batch(plain))
    assert reason in report.norms.unfused["model.norm"] and not report.layers.unfused


def test_equal_layers_are_probed_once(monkeypatch):
    probed, outcome = [], layer_probe.outcome
    monkeypatch.setattr(layer_probe, "outcome", lambda *x: probed.append(x) or outcome(*x))
    _, patched, report = pair(with_lora(base_model("llama", num_hidden_layers=3)))
    patched(**batch(patched))
    assert [x[0].__name__ for x in probed].count("LlamaDecoderLayer") == 1
    assert len(report.layers.fused) == 3


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: base_model("gpt_neox"), "GPTNeoXLayer is not of a family"),
        (lambda: with_variant(with_lora(base_model("llama"), use_dora=True)), "variant Novel"),
    ],
)
def test_what_is_not_described(make, reason):
    assert_left_to_its_modules(*pair(make(), strict=False), reason)


def test_a_cache_of_the_users():
    class Rounding(transformers.DynamicCache):
        def update(self, keys, *args, **kwargs):
            return super().update(keys.round(), *args, **kwargs)

    plain, patched, report = pair(base_model("llama"))
    ids = batch(plain)["input_ids"]
    ours, theirs = (model(ids, past_key_values=Rounding()).logits for model in (patched, plain))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert "its cache is a Rounding" in str(report)


@pytest.mark.parametrize("kind", ["llama", pytest.param("t5", marks=full)])
def test_hidden_states_and_a_hook_on_the_layer_leave_it_whole(kind):
    plain, patched, report = pair(base_model(kind))
    seen, inputs = [], batch(plain) | {"output_hidden_states": True}
    if kind == "llama":
        patched.model.layers[0].register_forward_hook(lambda *passed: seen.append(passed[2]))
    name = "hidden_states" if kind == "llama" else "decoder_hidden_states"
    ours, theirs = (model(**inputs)[name] for model in (patched, plain))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert not report.layers.unfused and all(report.layers.calls.values())
    assert kind == "t5" or seen[0] is ours[1]


def test_a_hook_that_is_gone_when_a_checkpoint_runs_again():
    plain, patched, _ = pair(base_model("llama").train())
    inputs, results = batch(plain), []
    for model in (patched, plain):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        with model.model.layers[1].mlp.register_forward_hook(lambda *_: None):
            loss = model(**inputs).loss
        loss.backward()
        results.append({name: x.grad for name, x in model.named_parameters()})
    assert_same(*results)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("kind", ["llama", pytest.param("t5", marks=full)])
def test_a_refusal_in_the_middle_of_a_layer(kind, cached, monkeypatch):
    plain, patched, report = pair(with_lora(base_model(kind), target_modules=["q", "q_proj"]))
    refused = refuse(monkeypatch, operators, "mlp_half", "It does not fit.")
    if cached:
        assert_same_generation(plain, patched, batch(plain, "left"), tokens=3)
    else:
        assert_same_step(plain, patched, batch(plain) | {"use_cache": False})
    assert len(refused) == (2 if kind == "t5" else 1)  # One for each stack.
    assert set(report.layers.unfused.values()) == {"It does not fit"}
    assert not any(report.layers.calls.values()) and all(report.calls.values())


def test_a_refusal_once_the_cache_has_the_keys(monkeypatch):
    def choosy(x, *parts, mlp_half=operators.mlp_half):
        if x.shape[1] == 1:
            raise TargetError("One token does not fit.")
        return mlp_half(x, *parts)

    plain, patched, report = pair(base_model("llama"))
    monkeypatch.setattr(operators, "mlp_half", choosy)
    assert_same_generation(plain, patched, batch(plain, "left"), tokens=3)
    assert set(report.layers.unfused.values()) == {"One token does not fit"}


def test_a_refusal_leaves_dropout_as_a_checkpoint_replays_it(monkeypatch):
    refuse(monkeypatch, operators, "mlp_half", "It does not fit.")
    model = with_lora(base_model("llama"), target_modules=["q_proj"], lora_dropout=0.3).train()
    inputs, results = batch(model) | {"use_cache": False}, []
    lw.patch(model)
    model.gradient_checkpointing_enable()
    for _ in range(2):
        torch.manual_seed(1)
        results.append(step(model, inputs))
    assert_same(*results)
