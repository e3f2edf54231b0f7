"""A patched model does all that its unpatched copy does, however it is set, observed or shared."""

import copy
import gc
import subprocess
import sys
import weakref

import pytest
import torch
from patch_models import (
    Shapes,
    adapter,
    assert_same,
    assert_same_generation,
    assert_same_step,
    base_model,
    batch,
    families,
    generated,
    pair,
    peft,
    step,
    transformers,
    with_lora,
)
from peft.utils.hotswap import hotswap_adapter, prepare_model_for_compiled_hotswap
from sweep.compare import prepared
from torch import nn

import lorawave as lw

full = pytest.mark.full
pytestmark = pytest.mark.filterwarnings("ignore:lorawave left")


@pytest.fixture(autouse=True)
def launched():
    with lw.emulate("interpreter") as kernels:
        yield kernels


def tensors_and_types(value):
    """All that a hook can see: tensors, and the types of the rest."""
    if isinstance(value, (tuple, list, dict)):
        parts = value.values() if isinstance(value, dict) else value
        return [leaf for part in parts for leaf in tensors_and_types(part)]
    return [value if isinstance(value, torch.Tensor) else type(value).__name__]


def assert_same_sights(found, expected):
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(found, expected):
        if isinstance(theirs, torch.Tensor):
            torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
        else:
            assert ours == theirs


def sights(model, name, run, with_kwargs=True):
    seen = []
    handle = model.get_submodule(name).register_forward_hook(
        lambda _, *passed: seen.extend(tensors_and_types(passed)), with_kwargs=with_kwargs
    )
    run(model)
    handle.remove()
    return seen


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_transformers_sees_no_new_name(implementation):
    model = base_model("llama", implementation)
    config, settings = model.config, copy.deepcopy(vars(model.config))
    lw.patch(model, strict=True)
    assert model.config is config and vars(config) == settings
    for registry in (transformers.AttentionInterface, transformers.AttentionMaskInterface):
        assert not any("lorawave" in name for name in registry())


@pytest.mark.parametrize("kind", families("llama"))
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_hook_anywhere_sees_what_it_sees_unpatched(kind, implementation):
    if implementation == "sdpa" and not base_model(kind)._supports_sdpa:
        pytest.skip("It has no SDPA.")
    plain, patched, report = pair(base_model(kind, implementation), strict=False)
    blind_pads = kind in ("longt5", "modernbert")  # They see no key, so their own results differ.
    inputs, parts = batch(plain, None if blind_pads else "right"), report.fused[-1].split(".")
    names = [".".join(parts[:n]) for n in range(1, len(parts) + 1)]
    names += [name for name, _ in plain.named_modules() if "relative_attention_bias" in name]
    for name in [n for n in names if sights(plain, n, lambda model: model(**inputs))]:
        for with_kwargs in (False, True):
            watch = name, lambda model: model(**inputs), with_kwargs
            assert_same_sights(sights(patched, *watch), sights(plain, *watch))
    assert implementation == "eager" or kind == "gemma2" or report.fused  # It has a soft cap.


@pytest.mark.parametrize("name", ["", "model", "model.layers.1"])
def test_a_hook_during_static_generation(name):
    plain, patched, _ = pair(base_model("llama"))
    inputs = batch(plain, "left")
    watch = name, lambda model: generated(model, inputs, 2, cache_implementation="static")
    assert_same_sights(sights(patched, *watch), sights(plain, *watch))


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_hook_on_every_module(implementation):
    model = with_lora(base_model("t5", implementation), target_modules=["q"])
    inputs, results = batch(model), []
    for each in pair(model, strict=False)[:2]:
        results.append(seen := [])
        hook = lambda _, *passed, seen=seen: seen.extend(tensors_and_types(passed))  # noqa: E731
        with nn.modules.module.register_module_forward_hook(hook):
            each(**inputs)
    assert_same_sights(*results)


def test_a_hook_that_cannot_see_the_mask_leaves_it_unbuilt():
    _, patched, _ = pair(base_model("llama"))
    patched.model.layers[0].register_forward_hook(lambda *_: None)
    with Shapes() as shapes:
        patched(**batch(patched), output_hidden_states=True)
    assert not shapes.ending_in((13, 13))


def test_no_mask_is_built_under_pefts_direct_call_or_for_a_static_cache():
    bare = base_model("llama").model
    bare = peft.get_peft_model(bare, adapter(task_type="FEATURE_EXTRACTION"))
    whole = with_lora(base_model("llama"), task_type="CAUSAL_LM", target_modules=["q_proj"])
    lw.patch(bare, strict=True), lw.patch(whole, strict=True)
    inputs = batch(whole, "left")
    with Shapes() as shapes:
        bare(inputs["input_ids"], inputs["attention_mask"])
        generated(whole, inputs, tokens=2, cache_implementation="static")
    assert not shapes.ending_in((13, 13), (13, 14), (13, 15))


@full
def test_no_mask_is_built_for_multimodal_gemma_3():
    model, _ = prepared("gemma3")
    lw.patch(model)
    inputs = batch(model, "left")
    with Shapes() as shapes:
        model(**inputs)
        generated(model, inputs, tokens=2, cache_implementation="static")
    assert not shapes.ending_in((13, 13), (13, 14), (13, 15))


@full
@pytest.mark.parametrize("kind", ["t5", "umt5"])
def test_t5_keeps_its_table_with_a_static_cache(kind, monkeypatch):
    _, patched, _ = pair(base_model(kind))
    generated(patched, batch(patched), tokens=1, cache_implementation="static")  # It rehearses.
    biases, attention = [], lw.ops.attention
    monkeypatch.setattr(
        lw.ops, "attention", lambda *x, **k: biases.append(x[3]) or attention(*x, **k)
    )
    generated(patched, batch(patched), tokens=3, cache_implementation="static")
    assert sum(isinstance(bias, lw.ops.T5Bias) for bias in biases) == 3 * 2


class Reader(nn.Module):
    """A user's layer, which takes the mask for a tensor."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, attention_mask, **kwargs):
        return self.inner(*args, attention_mask=attention_mask.clone(), **kwargs)


def test_a_layer_of_the_users_gets_a_tensor():
    plain, patched, report = pair(base_model("llama"))
    for model in (plain, patched):
        model.model.layers[1].self_attn = Reader(model.model.layers[1].self_attn)
    assert_same_step(plain, patched, batch(plain))
    assert all(report.calls.values())


def test_a_module_that_is_told_not_to_be_causal():
    model = base_model("llama")
    model.model.layers[0].self_attn.is_causal = False
    plain, patched, _ = pair(model)
    assert_same_step(plain, patched, batch(plain, None))


def test_umt5s_bias_can_still_be_asked_for():
    plain, patched, _ = pair(base_model("umt5"))
    patched(**batch(patched))
    biases = [
        m.encoder.block[1].layer[0].SelfAttention.compute_bias(3, 4) for m in (plain, patched)
    ]
    assert torch.equal(*biases)


@pytest.mark.parametrize("kind", ["t5", "llama", "gpt2"])
@pytest.mark.parametrize("where", ["config", "call"])
def test_outputs_asked_for_after_patching(kind, where):
    """Under checkpointing, whose second run must take the first one's path."""
    plain, patched, report = pair(base_model(kind, "eager"), strict=False)
    inputs, results = batch(plain) | {"use_cache": False}, []
    wanted = dict(output_attentions=True, output_hidden_states=True)
    for model in (patched, plain):
        for part in model.modules():
            if where == "config" and isinstance(part, transformers.PreTrainedModel):
                part.config.update(wanted)
        model.train().gradient_checkpointing_enable()
        torch.manual_seed(1)
        results.append(model(**inputs, **wanted if where == "call" else {}))
        results[-1].loss.backward()
    assert any("attentions" in name for name in results[0])
    assert_same_sights(*map(tensors_and_types, results))
    assert not report.fused and "output_attentions" in str(report)


def test_the_report_follows_the_implementation():
    plain, patched, report = pair(base_model("llama", "flex_attention"), strict=False)
    assert "flex_attention" in str(report)
    for model in (plain, patched):
        model.set_attn_implementation("sdpa")
    assert_same_step(plain, patched, batch(plain))
    assert all(report.calls.values()) and not report.unfused

    def halved(*args, **kwargs):
        assert args[4].dtype == torch.bool
        return transformers.AttentionInterface()["sdpa"](*args, **kwargs)[0] / 2, None

    with pytest.MonkeyPatch.context() as patcher:
        patcher.setitem(transformers.AttentionInterface._global_mapping, "halved", halved)
        masks = transformers.AttentionMaskInterface._global_mapping
        patcher.setitem(masks, "halved", masks["sdpa"])
        for model in (plain, patched):
            model.set_attn_implementation("halved")
        assert_same_step(plain, patched, batch(plain))
    assert not report.fused and "halved" in str(report)


def test_gpt2s_own_upcast_attention():
    plain, patched, report = pair(base_model("gpt2", "eager", reorder_and_upcast_attn=True), False)
    assert_same_step(plain, patched, batch(plain))
    assert not report.fused and "reorder_and_upcast_attn" in str(report)


def test_generate_batch(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # It seeks hub kernels.
    plain, patched, report = pair(base_model("llama"), strict=False)
    settings = transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1)
    paging = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    prompts, results = [[5, 6, 7, 8], [9, 10]], []
    for model in (patched, plain):
        found = model.generate_batch(prompts, settings, paging, progress_bar=False)
        results.append([output.generated_tokens for output in found.values()])
    assert results[0] == results[1] and [*map(len, results[0])] == [3, 3]
    assert all(report.calls[name] for name in report.fused)
    before = report.calls
    assert_same_step(plain, patched, batch(plain))
    assert all(report.calls[name] > calls for name, calls in before.items())


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=full)])
def test_hot_swap(tmp_path, compiled):
    base = base_model("llama", num_hidden_layers=1)
    other = with_lora(copy.deepcopy(base), target_modules=["q_proj"], r=2, lora_alpha=10)
    other.save_pretrained(tmp_path)
    plain, patched, report = pair(with_lora(base, target_modules=["q_proj"]))
    for model in (plain, patched):
        prepare_model_for_compiled_hotswap(model, target_rank=8)
    if compiled:
        torch.compiler.reset()
        patched.compile(backend="aot_eager", fullgraph=True)
    inputs = batch(plain) | {"use_cache": False}
    assert_same_step(plain, patched, inputs)
    for model in (plain, patched):
        hotswap_adapter(model, tmp_path, "default", torch_device="cpu")
    with torch.compiler.set_stance("fail_on_recompile"):
        found = step(patched, inputs)
    assert_same(found, step(plain, inputs))
    torch.testing.assert_close(found["loss"], other(**inputs).loss)
    assert not report.unfused


@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_a_model_built_from_a_patched_ones_config(kind, launched):
    model = base_model(kind)
    inputs, state = batch(model), model.state_dict()
    name = "decoder.block.1" if kind == "t5" else "model.layers.1"
    expected = sights(model, name, lambda model: model(**inputs))
    lw.patch(model, strict=True)
    model(**inputs)
    sibling = type(model)(model.config).eval()
    sibling.load_state_dict(state)
    launched.clear()
    found = sights(sibling, name, lambda model: model(**inputs))
    assert all(torch.equal(a, b) if torch.is_tensor(b) else a == b for a, b in zip(found, expected))
    assert not launched


@pytest.mark.parametrize("shared", [0, pytest.param(1, marks=full)])
@pytest.mark.parametrize("kind", ["t5", "llama"])
@pytest.mark.parametrize("owner", ["patched", pytest.param("unpatched", marks=full)])
def test_two_models_that_share_a_layer(owner, kind, shared):
    def layers(model):
        return model.decoder.block if kind == "t5" else model.model.layers

    plain, patched, _ = pair(base_model(kind), strict=False)
    other = copy.deepcopy(plain)
    patched(**batch(plain))
    giver, taker = (patched, other) if owner == "patched" else (other, patched)
    layers(taker)[shared] = layers(giver)[shared]
    for model in (patched, other):
        assert_same_step(plain, model, batch(plain))
        assert_same_generation(
            plain, model, batch(plain, "left"), tokens=3, cache_implementation="static"
        )


@pytest.mark.parametrize(
    ("kind", "part"),
    [
        pytest.param("t5", "decoder", marks=full),
        ("t5", "decoder.block.1"),
        ("llama", "model"),
        ("llama", "model.layers.0"),
    ],
)
def test_patching_and_unpatching_a_part(kind, part):
    plain = base_model(kind)
    patched, inputs = copy.deepcopy(plain), batch(plain)
    report = lw.patch(patched.get_submodule(part))
    assert_same_step(plain, patched, inputs)
    assert [name for name, calls in report.calls.items() if calls] == report.fused
    assert bool(report.fused) != (part == "decoder.block.1")

    report = lw.patch(patched)
    lw.unpatch(patched.get_submodule(part))
    assert_same_step(plain, patched, inputs)
    assert [name for name, calls in report.calls.items() if calls] == report.fused
    assert [*report.unfused] == [name for name in report.calls if name.startswith(part)]


def test_a_part_still_follows_the_whole_models_config():
    model = base_model("llama")
    lw.patch(model.model)
    model.config.output_hidden_states = True
    assert len(model(**batch(model)).hidden_states) == 3


def test_an_earlier_report_follows_a_later_patch():
    model = base_model("llama")
    first, second = lw.patch(model), lw.patch(model.model)
    model(**batch(model))
    assert [*first.calls.values()] == [*second.calls.values()] == [1, 1]
    assert first.fused == [f"model.{name}" for name in second.fused]


def test_an_error_in_a_patched_model_leaves_others_alone():
    model = base_model("llama")
    lw.patch(model)
    with pytest.raises(IndexError):
        model(torch.tensor([[1000]]))
    padding = torch.tensor([[1, 1, 0]])
    create = transformers.masking_utils.create_causal_mask
    assert create(model.config, torch.empty(1, 3, 0), padding, None).shape == (1, 1, 3, 3)
    assert type(create(model.config, torch.empty(1, 3, 0), padding, None)) is torch.Tensor


def test_a_deleted_model_is_freed_at_once():
    model = base_model("t5")
    lw.patch(model)
    weight = weakref.ref(model.decoder.block[0].layer[0].SelfAttention.q.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


@full
def test_a_pickled_model_is_patched_in_a_new_process(tmp_path):
    plain, patched, _ = pair(base_model("stablelm"))
    inputs = batch(plain)
    torch.save((patched, inputs, plain(**inputs).loss), tmp_path / "model.pt")
    script = (
        "import sys, torch, lorawave\n"
        "model, inputs, loss = torch.load(sys.argv[1], weights_only=False)\n"
        "with lorawave.emulate('interpreter') as launched:\n"
        "    torch.testing.assert_close(model(**inputs).loss, loss)\n"
        "assert launched"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.pt"], check=True)
