"""A patched model starts all its compiles at its first call. Here no kernel is emitted or run."""

import collections
from types import SimpleNamespace

import pytest
import torch
from patch_models import base_model, batch, families, with_lora

import lorawave as lw
from lorawave import jit
from lorawave.codegen import jobs
from lorawave.dispatch import routes
from lorawave.dsl.errors import TargetError
from lorawave.integrations import lookahead

QWEN = dict(hidden_size=896, intermediate_size=4864, num_attention_heads=14, head_dim=64)
T5 = dict(d_model=768, d_ff=3072, num_heads=12, d_kv=64, dropout_rate=0.1)
WIDE = {"qwen2": QWEN | dict(num_key_value_heads=2), "t5": T5}


@pytest.fixture
def kernels(monkeypatch):
    """Stand-ins for compiled kernels: all, those made before the first launch, those launched."""
    variants, variant = collections.defaultdict(dict), jit.Kernel._variant
    settings = object(), *routes.settings()

    class Compiled:
        _pending = True
        check = preload = lambda *_: None

        def __init__(self, kernel, program, *_):
            self.name = program.name
            seen.made.append(self)
            seen.early += [] if seen.launched else [self]

        def _launcher(self, call):
            return SimpleNamespace(prepare=lambda call: lambda *_: None)

    def apart(kernel, *args):
        with monkeypatch.context() as patch:
            patch.setattr(kernel, "_variants", variants[kernel])
            return variant(kernel, *args)

    monkeypatch.setattr(jit, "CompiledKernel", Compiled)
    monkeypatch.setattr(jit.Kernel, "_variant", apart)
    monkeypatch.setattr(routes, "settings", lambda: settings)
    monkeypatch.setattr(jobs, "cores", lambda: 16)
    with lw.emulate("sm_90a") as launched:
        yield (seen := SimpleNamespace(made=[], early=[], launched=launched, kind=Compiled))


def patched(kind, adapter=None, **settings):
    model = with_lora(base_model(kind, **settings).bfloat16(), **adapter or {}).train()
    return model, lw.patch(model)


def run(model, side=None):
    inputs = batch(model, side, length=40)
    loss = model(**inputs | dict(labels=inputs["input_ids"]), use_cache=False).loss
    if loss.requires_grad:
        loss.backward()


def names(kernels):
    return sorted(kernel.name for kernel in kernels)


def assert_exact(kernels):
    assert names(set(kernels.launched) - set(kernels.early)) == []
    assert names(set(kernels.early) - set(kernels.launched)) == []


@pytest.mark.filterwarnings("ignore:lorawave left")
@pytest.mark.parametrize("whole", [True, pytest.param(False, marks=pytest.mark.full)])
@pytest.mark.parametrize("side", [None, pytest.param("right", marks=pytest.mark.full)])
@pytest.mark.parametrize("kind", ["qwen2", pytest.param("t5", marks=pytest.mark.full)])
def test_it_starts_exactly_the_kernels_of_the_step(kernels, processors, kind, side, whole):
    processors(None)
    model, _ = patched(kind, dict(r=16), **WIDE[kind])
    if not whole:
        for name, module in model.named_modules():
            if name.endswith(("mlp", "DenseReluDense")):
                module.register_forward_hook(lambda *_: None)
        lw.patch(model)
    with torch.autocast("cpu", torch.bfloat16):
        run(model, side)
    assert_exact(kernels)
    order = [kernel.name for kernel in kernels.early]
    assert whole or "attention" not in order[order.index("attention_dq") :]


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (
            "gemma3_text",
            dict(sliding_window=5, layer_types=["sliding_attention", "full_attention"]),
        ),
        ("smollm3", dict(no_rope_layers=[0, 1])),
        ("umt5", {}),
    ],
)
def test_it_knows_layers_that_differ_from_the_first(kernels, kind, settings):
    run(patched(kind, **settings)[0])
    assert_exact(kernels)


@pytest.mark.full
@pytest.mark.parametrize("parameters", [None, ["experts.gate_up_proj", "experts.down_proj"]])
def test_it_knows_experts(kernels, parameters):
    adapter = dict(target_modules=["q_proj"], target_parameters=parameters)
    sizes = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24)
    run(patched("qwen3_moe", adapter, **sizes)[0])
    assert "grouped_product" in names(kernels.launched)
    assert_exact(kernels)


@pytest.mark.full
def test_it_starts_the_kernels_of_a_step_with_a_cache_and_later_adapters(kernels):
    lw.patch(base := base_model("llama").bfloat16())
    model = with_lora(base).train()
    model(**batch(model, None, length=40), use_cache=True).loss.backward()
    assert_exact(kernels)


@pytest.mark.parametrize("kind", families("t5"))
def test_it_knows_each_familys_attention(kernels, kind):
    if kind in ("longt5", "switch_transformers"):
        pytest.skip("its encoder makes its own masks")
    if kind in ("bloom", "mpt", "mpnet"):
        pytest.skip("its attention compiles at its first call")
    with torch.no_grad():
        run(patched(kind)[0], "right")
    used = [kernel for kernel in kernels.launched if kernel.name == "attention"]
    guessed = {kernel for kernel in kernels.early if kernel.name == "attention"}
    assert used[0] in guessed
    assert guessed <= set(used) or kind == "gemma3_text"  # Its full mask is for the sixth layer.


def test_the_model_and_its_user_notice_nothing(kernels, monkeypatch):
    def observed():
        torch.manual_seed(0)
        (model, report), events = (
            patched("qwen2", dict(lora_dropout=0.1), attention_dropout=0.1),
            [],
        )
        for name, module in model.named_modules():
            if name.endswith("_proj"):
                module.register_forward_hook(lambda *_, name=name: events.append(name))
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                parameter.register_hook(lambda _, name=name: events.append(name))
        kernels.launched.clear()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: events.append(x.shape) or x, lambda x: x
        ):
            run(model)
        return events, report.calls, list(kernels.launched), torch.get_rng_state().tolist()

    ahead = observed()
    assert_exact(kernels)
    monkeypatch.setattr(jobs, "cores", lambda: 2)
    assert observed() == ahead


@pytest.mark.parametrize("cause", ["cached", "two cores"])
def test_it_does_not_look_where_that_cannot_pay(kernels, monkeypatch, cause):
    if cause == "cached":
        kernels.kind._pending = False
    else:
        monkeypatch.setattr(jobs, "cores", lambda: 2)
    run(patched("t5")[0])
    assert "attention" in names(set(kernels.launched) - set(kernels.early))


def test_it_looks_once_and_hides_its_errors(kernels, monkeypatch):
    calls, rehearse = [], lookahead.rehearse

    def failing(*args):
        calls.append(args)
        if len(calls) > 1:
            raise TargetError("a wrong guess")
        return rehearse(*args)

    monkeypatch.setattr(lookahead, "rehearse", failing)
    model, report = patched("t5")
    run(model)
    count = len(calls)
    run(model)
    assert len(calls) == count > 2 and set(report.calls.values()) == {2}
