"""`patch` and `unpatch` themselves, and PEFT's LoRA layers."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from patch_models import (
    adapter,
    assert_same,
    assert_same_step,
    base_model,
    batch,
    pair,
    peft,
    transformers,
    with_lora,
    with_variant,
)
from torch import nn

import lorawave as lw
from lorawave import ops

LAYER = "base_model.model.0"


@pytest.fixture(autouse=True)
def launched():
    with lw.emulate("interpreter") as kernels:
        yield kernels


def one_layer(base=None, **settings):
    base = nn.Sequential(base or nn.Linear(8, 6))
    return peft.get_peft_model(base, adapter(target_modules=["0"], **settings)).eval()


def assert_same_call(plain, patched):
    x = torch.randn(3, 5, 8, dtype=next(plain.parameters()).dtype, requires_grad=True)
    results = []
    for model in (patched, plain):
        leaves = {"x": x} | {n: p for n, p in model.named_parameters() if p.requires_grad}
        y = model(x)
        grads = torch.autograd.grad(y.square().sum(), [*leaves.values()], materialize_grads=True)
        results.append({"y": y, **dict(zip(leaves, grads))})
    assert_same(*results)


def test_importing_needs_no_model_library():
    script = (
        "import sys, torch, lorawave\n"
        "assert 'found no' in str(lorawave.patch(torch.nn.Linear(1, 1)))\n"
        "assert not {'transformers', 'peft', 'nncf'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_bad_arguments():
    for call in (lw.patch, lw.unpatch):
        with pytest.raises(TypeError, match="'model' must be a torch"):
            call("google-t5/t5-small")
    with pytest.raises(lw.KernelError, match="found no"):
        lw.patch(nn.Linear(1, 1), strict=True)


@pytest.mark.parametrize("kind", ["t5", "umt5", "llama"])
def test_patch_is_repeatable_and_undone(kind, launched):
    def state():
        return [(type(m), sorted(vars(m)), len(m._forward_pre_hooks)) for m in model.modules()]

    model = with_lora(base_model(kind), target_modules=["q", "q_proj"])
    inputs = batch(model)
    loss = model(**inputs).loss
    before, parameters, keys = state(), [*model.parameters()], [*model.state_dict()]
    first, once = lw.patch(model, strict=True), state()
    second = lw.patch(model, strict=True)
    assert (first.fused, once) == (second.fused, state())
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert [*model.state_dict()] == keys
    torch.testing.assert_close(model(**inputs).loss, loss)
    assert set(second.calls.values()) == {1}

    lw.unpatch(model)
    lw.unpatch(model)
    launched.clear()
    assert state() == before
    assert model.config._attn_implementation == ("eager" if kind == "umt5" else "sdpa")
    assert model(**inputs).loss == loss
    assert not launched


def test_other_models_of_one_config_are_untouched(launched):
    model = base_model("llama")
    sibling = transformers.LlamaForCausalLM(model.config)
    lw.patch(model)
    sibling(**batch(sibling))
    assert sibling.config._attn_implementation == "sdpa"
    assert not launched
    assert model.model.layers[0].self_attn.config is model.config


def test_a_block_alone_is_not_patched():
    assert "patch the whole model" in str(lw.patch(base_model("t5").encoder.block[0]))


def test_patching_again_finds_later_layers():
    model = base_model("llama")
    assert len(lw.patch(model).fused) == 2
    assert len(lw.patch(with_lora(model, target_modules=["q_proj"])).fused) == 4


@pytest.mark.parametrize("kind", ["t5", "umt5"])
def test_copies_are_patched_and_independent(kind, launched):
    plain, patched, report = pair(with_lora(base_model(kind), target_modules=["q"]))
    torch.save(patched, saved := io.BytesIO())
    saved.seek(0)
    copies = copy.deepcopy(patched), torch.load(saved, weights_only=False)
    lw.unpatch(patched)
    inputs = batch(plain)
    for model in copies:
        launched.clear()
        torch.testing.assert_close(model(**inputs).loss, plain(**inputs).loss)
        assert launched
    assert not any(report.calls.values())


def test_saved_model_and_adapter_load_without_us(tmp_path):
    base = base_model("t5")
    lw.patch(base)
    base.save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, adapter(target_modules=["q", "wo"])).eval()
    lw.patch(model, strict=True)
    model.save_pretrained(tmp_path / "adapter")
    assert not any("lorawave" in file.read_text() for file in tmp_path.rglob("*.json"))
    loaded = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "base")
    loaded = peft.PeftModel.from_pretrained(loaded, tmp_path / "adapter")
    inputs = batch(model)
    expected = loaded(**inputs).loss
    torch.testing.assert_close(model(**inputs).loss, expected)
    torch.testing.assert_close(model.merge_and_unload()(**inputs).loss, expected)


@pytest.mark.parametrize(
    "settings", [{}, {"use_rslora": True}, {"lora_bias": True}, {"bias": "all"}], ids=str
)
@pytest.mark.parametrize("conv", [False, True])
def test_lora_layer(conv, settings):
    base = transformers.Conv1D(6, 8) if conv else nn.Linear(8, 6)
    nn.init.normal_(base.bias)
    model = one_layer(base, fan_in_fan_out=conv, **settings)
    base.weight.requires_grad_()
    plain, patched, report = pair(model)
    assert_same_call(plain, patched)
    assert report.calls == {LAYER: 1}


def test_lora_dropout():
    plain, patched, _ = pair(one_layer(lora_dropout=0.5))
    assert_same_call(plain, patched)
    x, layer = torch.randn(40, 8), plain.get_submodule(LAYER)
    torch.manual_seed(1)
    kept = x * ops.dropout_mask(x.shape, 0.5, None) * 2
    expected = layer.base_layer(x) + 1.5 * layer.lora_B["default"](layer.lora_A["default"](kept))
    torch.manual_seed(1)
    torch.testing.assert_close(patched.train()(x), expected)


def test_adapters_are_switched_disabled_and_merged():
    plain, patched, report = pair(one_layer())
    for model in (plain, patched):
        torch.manual_seed(1)
        model.add_adapter("other", adapter(target_modules=["0"], r=3, lora_bias=True))
    for change, fused in (
        (lambda model: model.set_adapter("other"), True),
        (lambda model: model.base_model.set_adapter(["default", "other"]), True),
        (lambda model: model.get_submodule(LAYER).scale_layer(0.5), True),
        (lambda model: model.merge_adapter(), False),
        (lambda model: model.unmerge_adapter(), True),
        (lambda model: model.merge_adapter(), False),
        (lambda model: model.base_model.disable_adapter_layers(), False),
        (lambda model: model.base_model.enable_adapter_layers(), True),
        (lambda model: model.delete_adapter("default"), True),
    ):
        change(plain), change(patched)
        calls = report.calls[LAYER]
        assert_same_call(plain, patched)
        assert report.calls[LAYER] == calls + fused


def test_merging_one_of_two_adapters_does_what_peft_does():
    plain, patched, _ = pair(one_layer(nn.Linear(8, 8)))
    x = torch.randn(2, 8)
    for model in (plain, patched):
        torch.manual_seed(1)
        model.add_adapter("other", adapter(target_modules=["0"]))
        model.base_model.set_adapter(["default", "other"])
    before = patched(x)
    for model in (plain, patched):
        model.merge_adapter(["default"])
    with pytest.warns(UserWarning, match="'other' is active but not merged"):
        torch.testing.assert_close(patched(x), plain(x))
    patched.merge_adapter(["other"])
    torch.testing.assert_close(patched(x), before)


def test_projections_with_dropout_and_a_bias_are_fused():
    base = base_model("llama", attention_bias=True)
    names = ["q_proj", "k_proj", "v_proj", "o_proj"]
    model = with_lora(base, target_modules=names, lora_dropout=0.05).train()
    report = lw.patch(model, strict=True)
    model(**batch(model))
    assert [*report.calls.values()] == [1] * 2 * (len(names) + 1)


class Rounded(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, (self.weight * 8).round() / 8, self.bias)


def hooked():
    model = one_layer()
    model.get_submodule(LAYER).lora_A["default"].register_forward_hook(lambda _, x, y: y * 2)
    return model


def ia3():
    config = peft.IA3Config(target_modules=["0"], feedforward_modules=[], init_ia3_weights=False)
    return peft.get_peft_model(nn.Sequential(nn.Linear(8, 6)), config)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: with_variant(one_layer(use_dora=True)), "variant Novel"),
        (lambda: one_layer(Rounded(8, 6)), "Rounded, which may be quantised"),
        (lambda: one_layer().double(), "float64"),
        (hooked, "hooks"),
        (ia3, "not PEFT's plain or 4-bit LoRA linear"),
    ],
)
def test_what_cannot_be_fused_keeps_its_code(make, reason, launched):
    model = make()
    with pytest.raises(lw.KernelError, match=reason):
        lw.patch(model, strict=True)
    plain, patched, report = pair(model, strict=False)
    assert_same_call(plain, patched)
    assert reason in report.unfused[LAYER]
    assert all(text in str(report) for text in (reason, LAYER, "fused 0 of 1"))
    assert not launched


def test_a_refused_strict_patch_changes_nothing(launched):
    model = with_variant(with_lora(base_model("llama"), use_dora=True))
    with pytest.raises(lw.KernelError, match="variant Novel"):
        lw.patch(model, strict=True)
    model(**batch(model))
    assert not launched
    plain, patched, report = pair(model, strict=False)
    assert len(report.fused) == 2
    assert_same_step(plain, patched, batch(plain))


def test_obstacles_that_arise_later():
    plain, patched, report = pair(one_layer(lora_bias=True), strict=False)
    x, names = torch.randn(2, 8), ["default", "__base__"]
    with pytest.warns(UserWarning, match="bias on lora_B"):
        assert torch.equal(patched(x, adapter_names=names), plain(x, adapter_names=names))
    assert "bias on lora_B" in report.unfused[LAYER]

    lw.patch(patched, strict=True)
    patched.add_adapter("other", adapter(target_modules=["0"], use_dora=True))
    patched.base_model.set_adapter(["default", "other"])
    with pytest.raises(lw.KernelError, match="DoRA beside"):
        patched.train()(x)
