"""Whole layers against the unpatched model: every family, and all that adapters can be."""

import collections
import copy
import sys

import pytest
import torch
from patch_models import (
    adapter,
    assert_same,
    assert_same_generation,
    assert_same_step,
    base_model,
    batch,
    pair,
    peft,
    step,
    trainable,
    with_lora,
)
from sweep.compare import prepared
from torch.utils.checkpoint import checkpoint

import lorawave as lw
from lorawave.ops import layer as operators

full = pytest.mark.full
pytestmark = pytest.mark.filterwarnings("error:lorawave left")

FAMILIES = {
    "llama": dict(attention_bias=True, mlp_bias=True),
    "mistral": dict(sliding_window=5),
    "qwen2": {},
    "qwen3": {},
    "gemma": {},
    "gemma2": dict(sliding_window=5, attn_logit_softcapping=2.0, implementation="eager"),
    "gemma3_text": dict(sliding_window=5, layer_types=["sliding_attention", "full_attention"]),
    "phi3": dict(partial_rotary_factor=0.5),
    "granite": dict(residual_multiplier=0.7, attention_multiplier=0.2),
    "olmo2": {},
    "smollm3": dict(no_rope_layers=[1, 0]),
    "t5": {},
    "mt5": dict(feed_forward_proj="gated-gelu"),
    "umt5": {},
}


def sample(*quick):
    return [kind if kind in quick else pytest.param(kind, marks=full) for kind in FAMILIES]


def model_of(kind, **settings):
    """A norm's weights are not all alike."""
    model = base_model(kind, **FAMILIES[kind] | settings)
    for name, parameter in model.named_parameters():
        if "norm" in name or name.endswith(".bias"):
            parameter.data += torch.randn_like(parameter) / 4
    return model


@pytest.fixture
def calls(monkeypatch):
    """Runs the kernels in the interpreter, and counts the calls of each operator of a layer."""
    counts = collections.Counter()
    for name in ("project_heads", "project_output", "attention_half", "mlp_half"):

        def counted(*args, name=name, operator=getattr(operators, name), **options):  # noqa: B008
            counts[name] += 1
            return operator(*args, **options)

        monkeypatch.setattr(operators, name, counted)
    with lw.emulate("interpreter"):
        yield counts


def assert_whole(report):
    assert report.layers.fused and not report.layers.unfused and not report.unfused
    assert all(report.layers.calls.values()) and all(report.calls.values())
    assert report.norms.fused and not report.norms.unfused and all(report.norms.calls.values())


@pytest.mark.parametrize("kind", sample("gemma2", "phi3"))
def test_family(kind, calls):
    plain, patched, report = pair(trainable(with_lora(model_of(kind))))
    inputs = batch(plain)
    assert_same_step(plain, patched, inputs | {"use_cache": False})
    assert calls.keys() == {"attention_half", "mlp_half"}
    assert set(report.calls.values()) == {1}
    assert_same_step(plain, patched, inputs | {"use_cache": True})
    assert calls["project_heads"] and calls["project_output"]
    assert set(report.calls.values()) == set(report.layers.calls.values()) == {2}
    assert_whole(report)


@full
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_generation(kind, cache, calls):
    plain, patched, report = pair(with_lora(model_of(kind)))
    assert_same_generation(plain, patched, batch(plain, "left"), cache_implementation=cache)
    assert_whole(report)


@full
@pytest.mark.parametrize("precision", ["bfloat16", "autocast"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_loss_and_every_gradient_are_as_accurate_as_unpatched(place, kind, precision):
    """The errors are summed over batches: in one, a ReLU that flips can triple either."""
    model = with_lora(model_of(kind).bfloat16())
    model = trainable(model.float() if precision == "autocast" else model)
    plain, patched, report = pair(model.to(place.device))
    wide, ours, theirs = copy.deepcopy(plain).double(), collections.Counter(), collections.Counter()
    for _ in range(16):
        exact = step(wide, inputs := batch(plain) | {"use_cache": False})
        for model, errors in ((patched, ours), (plain, theirs)):
            with torch.autocast(place.device, torch.bfloat16, enabled=precision == "autocast"):
                found = step(model, inputs)
            errors.update({name: (found[name] - exact[name]).norm().item() for name in exact})
    assert {name: ours[name] / theirs[name] for name in ours if ours[name] > 2 * theirs[name]} == {}
    assert_whole(report)


@full
def test_t5_in_float16(calls):
    """transformers keeps `wo` in float32 then, and clamps what is still in 16 bits."""
    base = model_of("t5").half()
    for name, module in base.named_modules():
        if name.endswith(".wo"):
            module.float()
    plain, patched, _ = pair(with_lora(base))
    inputs = batch(plain)
    exact = copy.deepcopy(plain).double()(**inputs).logits
    ours, theirs = (model(**inputs).logits for model in (patched, plain))
    assert ours.dtype == theirs.dtype
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()


@full
@pytest.mark.parametrize("kind", ["gemma3", "llava", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_the_language_model_of_a_vision_language_model(kind, calls):
    plain, patched, report = pair(prepared(kind)[0], strict=False)
    inputs = batch(plain) | {"use_cache": False}
    layers = [name for name in report.layers.calls if "language_model" in name]
    assert_same_step(plain, patched, inputs)
    if hasattr(sys.modules[type(plain).__module__], "apply_multimodal_rotary_pos_emb"):
        pytest.skip("In this version of transformers, its attention picks from three rotations.")
    assert calls.keys() == {"attention_half", "mlp_half"}
    assert report.layers.fused == layers and all(report.layers.calls[name] for name in layers)


@pytest.mark.parametrize(
    "settings",
    [
        dict(target_modules=["k_proj", "up_proj"], rank_pattern={"up_proj": 3}),
        pytest.param(dict(target_modules=["o_proj", "gate_proj"], lora_bias=True), marks=full),
        pytest.param(dict(layers_to_transform=[1], target_modules=["v_proj"]), marks=full),
        pytest.param(dict(use_rslora=True, bias="all"), marks=full),
    ],
    ids=str,
)
def test_some_linears_have_adapters(settings, calls):
    plain, patched, report = pair(with_lora(model_of("llama"), **settings))
    assert_same_step(plain, patched, batch(plain) | {"use_cache": False})
    assert_whole(report)


@pytest.mark.parametrize("kind", [pytest.param("llama", marks=full), "phi3"])
@pytest.mark.filterwarnings("ignore:.*(already|Already)")
def test_adapters_are_switched_disabled_and_merged(kind, calls):
    plain, patched, report = pair(trainable(with_lora(model_of(kind, num_hidden_layers=1))))
    for model in (plain, patched):
        torch.manual_seed(1)
        model.add_adapter("other", adapter(r=3))
    for change in (
        lambda model: model.set_adapter("other"),
        lambda model: model.base_model.set_adapter(["default", "other"]),
        lambda model: model.merge_adapter(),
        lambda model: model.base_model.disable_adapter_layers(),
        lambda model: model.base_model.enable_adapter_layers(),
        lambda model: model.merge_and_unload(),
    ):
        change(plain), change(patched)
        assert_same_step(plain, patched, batch(plain) | {"use_cache": False})
    assert [*report.layers.calls.values()] == [6]


@pytest.mark.parametrize("kind", ["llama", pytest.param("gpt_neox", marks=full)])
def test_adapters_that_are_added_after_the_patch(kind, calls):
    plain, patched, report = pair(base_model(kind))
    modules, models = len(report.fused), []
    for model in (plain, patched):
        torch.manual_seed(1)
        models.append(with_lora(model))
    assert_same_step(*models, batch(plain))
    adapters = [m for m in patched.modules() if isinstance(m, peft.tuners.lora.Linear)]
    assert len(report.fused) == modules + len(adapters) and set(report.calls.values()) == {1}
    models[1].merge_and_unload()
    assert len(report.fused) == modules

    keys = ["k_proj", "query_key_value"]
    peft.get_peft_model(patched, peft.IA3Config(target_modules=keys, feedforward_modules=[]))
    assert {"ia3" in reason for reason in report.unfused.values()} == {True}
    lw.unpatch(patched)
    assert "lorawave" not in str([(type(m), *vars(m)) for m in patched.modules()])


def dropping(kind):
    settings = dict(dropout_rate=0.2) if kind == "t5" else dict(attention_dropout=0.2)
    settings |= dict(resid_pdrop=0.2) if kind == "phi3" else {}
    model = with_lora(model_of(kind, **settings), lora_dropout=0.2).train()
    model.enable_input_require_grads()
    return model, lw.patch(model, strict=True)


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=full)])
@pytest.mark.parametrize("kind", ["phi3", pytest.param("t5", marks=full)])
def test_checkpoints_repeat_the_masks_of_two_forward_passes(kind, reentrant, calls):
    model, report = dropping(kind)
    batches, results = [batch(model) for _ in range(2)], []
    for checkpointed in (False, True):
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.zero_grad()
        torch.manual_seed(1)
        sum(model(**inputs).loss for inputs in batches).backward()
        results.append({name: x.grad for name, x in model.named_parameters() if x.requires_grad})
    assert_same(*results)
    assert_whole(report)


@full
def test_a_checkpoint_does_not_repeat_a_layers_last_product():
    model, _ = dropping("phi3")
    inputs = batch(model)

    def products():
        loss = model(**inputs, use_cache=False).loss
        with lw.emulate("cpu") as launched:
            loss.backward()
        return sum(x.name == "lora_up" for x in launched)

    backward = products()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    whole = products()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert backward < products() == whole - model.config.num_hidden_layers


@full
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_of_the_users_repeats_the_masks(reentrant, calls):
    model, _ = dropping("llama")
    x, stack, results = torch.randn(2, 9, 16, requires_grad=True), model.get_decoder(), []

    def run(x):
        return stack(inputs_embeds=x, use_cache=False).last_hidden_state

    for call in (run, lambda x: checkpoint(run, x, use_reentrant=reentrant)):
        x.grad = None
        torch.manual_seed(1)
        call(x)[..., 0].sum().backward()
        results.append(x.grad)
    torch.testing.assert_close(*results)


def test_one_draw_gives_every_dropout_its_own_mask(calls, monkeypatch):
    def noting(x, *records, **options):
        parts = [x for record in records if isinstance(record, tuple) for x in record]
        drops = [getattr(part, "dropout", part) for part in parts]
        seeds.extend(int(x.seed + x.stream) for x in drops if getattr(x, "seed", None) is not None)
        seeds.extend([int(options["seed"])] if options else [])
        return x

    model, _ = dropping("t5")
    inputs, seeds, draws, randint = batch(model), [], [], torch.randint
    model(**inputs, use_cache=False)  # The first call is rehearsed.
    monkeypatch.setattr(operators, "attention_half", noting)
    monkeypatch.setattr(operators, "mlp_half", noting)
    monkeypatch.setattr(torch, "randint", lambda *x, **k: draws.append(x) or randint(*x, **k))
    model(**inputs, use_cache=False)
    assert len(draws) == 2  # The encoder's and the decoder's.
    assert len(set(seeds)) == len(seeds) == 6 * (4 + 2) + 4 * (2 + 2)


def test_a_layers_result_can_be_changed_in_place(calls):
    plain, patched, report = pair(model_of("llama", num_hidden_layers=1))
    for model in (plain, patched):
        model.model.layers[0].register_forward_hook(lambda *passed: passed[2].add_(1))
    assert_same_step(plain, patched, batch(plain))
    assert_whole(report)


def test_without_dropout_the_generator_is_left_alone(calls):
    model = with_lora(model_of("llama")).train()
    inputs, state = batch(model), torch.get_rng_state()
    lw.patch(model, strict=True)
    step(model, inputs)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("packed", [False, True])
def test_a_batch_without_padding_never_waits_for_the_device(packed, calls, monkeypatch):
    plain, patched, report = pair(with_lora(model_of("qwen2")).train())
    ids = batch(plain, None)["input_ids"][:1]
    inputs = dict(input_ids=ids, labels=ids, use_cache=False)
    if packed:
        ends = torch.tensor([0, 6, 13], dtype=torch.int32)
        inputs |= dict(position_ids=torch.tensor([[*range(6), *range(7)]]))
        inputs |= dict(cu_seq_lens_q=ends, cu_seq_lens_k=ends, max_length_q=7, max_length_k=7)
    assert_same_step(plain, patched, inputs)
    assert calls.keys() == {"attention_half", "mlp_half"}
    assert_whole(report)

    del inputs["labels"]
    for name in ("attention_half", "mlp_half"):
        monkeypatch.setattr(operators, name, lambda x, *_, **__: x)
    for name in ("__bool__", "item", "tolist"):
        monkeypatch.setattr(torch.Tensor, name, lambda _: pytest.fail("It read a value."))
    patched.get_decoder()(**inputs)
