"""Patched transformers models against their unpatched copies, through the interpreter."""

import copy

import pytest
import torch
from patch_models import (
    ENCODERS,
    Shapes,
    assert_same,
    assert_same_generation,
    assert_same_step,
    base_model,
    batch,
    distance,
    families,
    pair,
    step,
    transformers,
    with_lora,
)

import lorawave as lw
from lorawave.integrations.transformers_masks import OPAQUE_MASKS

full = pytest.mark.full


@pytest.fixture(autouse=True)
def _interpreted():
    with lw.emulate("interpreter"):
        yield


@pytest.mark.parametrize(
    "kind",
    [
        kind if kind in ("t5", "umt5", "llama", "gpt2", "bert") else pytest.param(kind, marks=full)
        for kind in (*OPAQUE_MASKS, "stablelm")
    ],
)
def test_architecture(kind):
    plain, patched, report = pair(base_model(kind))
    assert_same_step(plain, patched, batch(plain))
    if kind not in ENCODERS:
        assert_same_generation(plain, patched, batch(plain, "left"), tokens=3)
    assert report.fused
    assert all(report.calls[name] for name in report.fused)


@pytest.mark.parametrize("kind", ["llama", "stablelm"])
@pytest.mark.parametrize("side", [None, "left"])
def test_padding(kind, side):
    plain, patched, _ = pair(base_model(kind))
    assert_same_step(plain, patched, batch(plain, side))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["t5", "llama", "mistral", pytest.param("stablelm", marks=full)])
def test_generate(kind, cache):
    window = {"sliding_window": 6} if kind == "mistral" else {}
    plain, patched, _ = pair(base_model(kind, **window))
    inputs = batch(plain, "left", length=5 if window else 13)
    assert_same_generation(plain, patched, inputs, cache_implementation=cache)


@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_several_tokens_after_a_cache(kind):
    def continued(model):
        name = "decoder_input_ids" if kind == "t5" else "input_ids"
        source = {"input_ids": ids} if kind == "t5" else {}
        cache = model(**source, **{name: ids[:, :4]}, use_cache=True).past_key_values
        return model(**source, **{name: ids[:, 4:]}, past_key_values=cache).logits

    plain, patched, _ = pair(base_model(kind))
    ids = batch(plain)["input_ids"]
    torch.testing.assert_close(continued(patched), continued(plain))


@pytest.mark.parametrize("kind", ["mistral", "gemma2"])
def test_window_soft_cap_and_packing(kind):
    cap = {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4} if kind == "gemma2" else {}
    plain, patched, _ = pair(base_model(kind, "eager", sliding_window=4, **cap))
    inputs = batch(plain)
    assert_same_step(plain, patched, inputs)
    positions = torch.tensor([[*range(6), *range(7)], [*range(2), *range(11)]])
    packed = inputs | dict(attention_mask=None, position_ids=positions, use_cache=False)
    with Shapes() as shapes:
        found = step(patched, packed)
    assert_same(found, step(plain, packed))
    assert not shapes.ending_in((13, 13))


def test_sinks_are_trained():
    plain, patched, _ = pair(base_model("gpt_oss"))
    found = step(patched, inputs := batch(plain))
    assert_same(found, step(plain, inputs))
    assert found["model.layers.0.self_attn.sinks"].all()


def test_sinks_that_a_model_would_ignore_are_reported():
    plain, patched, report = pair(base_model("llama"), strict=False)
    with pytest.warns(UserWarning, match="sinks"):
        assert_same_step(plain, patched, batch(plain) | {"s_aux": torch.ones(2)})
    assert not report.fused


@full
def test_modernberts_deterministic_option():
    plain, patched, _ = pair(base_model("modernbert", deterministic_flash_attn=True))
    assert_same_step(plain, patched, batch(plain))


@pytest.mark.parametrize("implementation", [None, pytest.param("eager", marks=full)])
@pytest.mark.parametrize("kind", families("t5", "llama"))
def test_nothing_quadratic_is_built(kind, implementation):
    plain, patched, _ = pair(base_model(kind, implementation), strict=False)
    squares, inputs = {(13, 13), (11, 11), (11, 13)}, batch(plain)
    if kind == "umt5":  # Its cross-attention allocates zeros.
        squares.remove((11, 13))
    for model in (plain, patched):
        with Shapes() as shapes:
            step(model, inputs)
        assert shapes.ending_in(*squares) == (model is plain)


@pytest.mark.parametrize("additive", [False, True])
def test_dense_mask(additive):
    plain, patched, _ = pair(base_model("llama"))
    mask = (torch.rand(2, 1, 13, 13) < 0.6) | torch.eye(13, dtype=torch.bool)
    mask = torch.where(mask, 0.0, torch.finfo(torch.float32).min) if additive else mask
    assert_same_step(plain, patched, batch(plain) | {"attention_mask": mask})


def test_unknown_mask_function_becomes_a_dense_mask():
    plain, patched, _ = pair(base_model("llama"))
    expected, found = (
        transformers.masking_utils.create_causal_mask(
            model.config,
            torch.empty(2, 5, 0),
            None,
            None,
            or_mask_function=lambda b, h, i, j: j < 2,
        )
        for model in (plain, patched)
    )
    assert torch.equal(found, expected)


def test_dense_mask_beside_a_table_is_reported():
    plain, patched, report = pair(base_model("t5"), strict=False)
    mask = (torch.rand(2, 1, 11, 11) < 0.6) | torch.eye(11, dtype=torch.bool)
    with pytest.warns(UserWarning, match="dense attention mask"):
        assert_same_step(plain, patched, batch(plain) | {"decoder_attention_mask": mask})
    assert len(report.unfused) == 2


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_unknown_option_runs_own_code(kind, implementation):
    plain, patched, report = pair(base_model(kind, implementation), strict=False)
    inputs = batch(plain) | {"novelty": 1}
    with pytest.warns(UserWarning, match="unknown attention option 'novelty'"):
        assert_same_step(plain, patched, inputs)
    assert not report.fused
    assert "novelty" in str(report)
    lw.patch(patched, strict=True)
    with pytest.raises(lw.KernelError, match="novelty"):
        patched(**inputs)


@pytest.mark.parametrize("kind", ["t5", "llama", "gpt2"])
def test_output_attentions(kind):
    plain, patched, _ = pair(base_model(kind, "eager"), strict=False)
    inputs = batch(plain) | {"output_attentions": True}
    name = "decoder_attentions" if kind == "t5" else "attentions"
    with pytest.warns(UserWarning, match="output_attentions"):
        found = patched(**inputs)[name]
    assert len(found) == 2
    torch.testing.assert_close(found, plain(**inputs)[name])


@pytest.mark.parametrize(
    ("kind", "implementation", "reason"),
    [
        ("xglm", None, "does not use transformers' AttentionInterface"),
        ("llama", "flex_attention", "attn_implementation='flex_attention'"),
        pytest.param("stablelm", "eager", "only in place of SDPA", marks=full),
    ],
)
def test_attention_that_is_left_alone(kind, implementation, reason):
    plain, patched, report = pair(base_model(kind, implementation), strict=False)
    assert not report.fused
    assert reason in str(report)
    assert patched.config._attn_implementation == plain.config._attn_implementation


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=full)])
def test_checkpointing_replays_dropout(reentrant):
    model = with_lora(base_model("t5", dropout_rate=0.2), lora_dropout=0.2, target_modules=["q"])
    lw.patch(model.train(), strict=True)
    inputs, results = batch(model), []
    for seed, checkpointed in ((1, False), (2, False), (1, True)):
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            model.enable_input_require_grads()
        torch.manual_seed(seed)
        results.append(step(model, inputs))
    assert results[0]["loss"] != results[1]["loss"]
    assert sum("relative_attention_bias" in name for name in results[2]) == 2
    assert_same(results[2], results[0])


def test_attention_dropout_follows_training():
    _, model, _ = pair(base_model("llama", attention_dropout=0.5))
    inputs = batch(model)
    assert model(**inputs).loss == model(**inputs).loss
    assert model.train()(**inputs).loss != model(**inputs).loss


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_bfloat16_is_as_accurate_as_unpatched(kind, autocast):
    base = base_model(kind).bfloat16()
    plain, patched, _ = pair(with_lora(base.float() if autocast else base))
    inputs = batch(plain)
    exact = step(copy.deepcopy(plain).double(), inputs)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        theirs, ours = step(plain, inputs), step(patched, inputs)
    assert all(ours[name].dtype == theirs[name].dtype for name in theirs)
    assert distance(ours, exact) <= 2 * distance(theirs, exact)


@pytest.mark.parametrize("kind", ["t5", "umt5"])
def test_choosing_another_implementation_after_patching(kind):
    plain, patched, report = pair(base_model(kind))
    for stack in (patched, patched.encoder, patched.decoder):
        stack.set_attn_implementation("eager")
    assert_same_step(plain, patched, batch(plain))
    assert all(report.calls.values()) and not report.unfused
    lw.unpatch(patched)
    assert patched.encoder.config._attn_implementation == "eager"
