"""Models compressed by NNCF with LoRA quantisers, patched beside unpatched."""

import copy
import json
import os

import pytest
import torch
from patch_models import adapter, assert_same, base_model, batch, pair, peft, refuse, step
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import lorawave as lw
from lorawave.runtime import launch

os.environ["NNCF_CI"] = "1"  # No telemetry.
nncf = pytest.importorskip("nncf")
nncf_torch = pytest.importorskip("nncf.torch")
layers = pytest.importorskip("nncf.torch.quantization.layers")


@pytest.fixture(autouse=True)
def _interpreted():
    """NNCF would compile its own functions, which takes long and rounds differently."""
    with lw.emulate("interpreter"), torch.compiler.set_stance("force_eager"):
        yield


def compressed(model, example, mode="INT4_ASYM", form="FQ_LORA"):
    model = nncf.compress_weights(
        model.requires_grad_(False),
        dataset=nncf.Dataset([example]),
        mode=nncf.CompressWeightsMode[mode],
        group_size=8,
        all_layers=True,
        compression_format=nncf.CompressionFormat[form],
        advanced_parameters=nncf.AdvancedCompressionParameters(lora_adapter_rank=4),
    )
    for quantizer in quantizers(model):
        quantizer.float().enable_gradients()
        nn.init.normal_(quantizer.lora_A, std=0.1)
        nn.init.normal_(quantizer.lora_B, std=0.1)
    return model


def quantizers(model):
    return [module for module in model.modules() if isinstance(module, layers.BaseQuantizer)]


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 24), nn.Linear(24, 8)

    def forward(self, x):
        return self.second(self.first(x))


def small(*settings):
    x = torch.randn(3, 16)
    return compressed(TwoLayers(), x, *settings), x


def results(model, x):
    leaves = {name: p for name, p in model.named_parameters() if p.requires_grad}
    y = model(x)
    grads = torch.autograd.grad(y.square().sum(), [*leaves.values()])
    return {"y": y, **dict(zip(leaves, grads))}


@pytest.mark.parametrize("form", ["FQ_LORA", "FQ_LORA_NLS"])
@pytest.mark.parametrize("mode", ["INT4_ASYM", "INT4_SYM"])
def test_quantizers(mode, form):
    model, x = small(mode, form)
    if form == "FQ_LORA_NLS":
        quantizers(model)[0].set_active_rank(2)
    plain, patched, report = pair(model)
    assert_same(results(patched, x), results(plain, x))
    assert list(report.calls.values()) == [1, 1]
    assert list(patched.state_dict()) == list(plain.state_dict())
    assert "lorawave" not in json.dumps(nncf_torch.get_config(patched))
    lw.unpatch(patched)
    assert torch.equal(patched(x), plain(x))
    assert list(report.calls.values()) == [1, 1]
    assert vars(quantizers(patched)[0]).keys() == vars(quantizers(plain)[0]).keys()


@pytest.mark.full
def test_language_model():
    model = base_model("llama")
    inputs = batch(model) | {"use_cache": False}
    plain, patched, report = pair(compressed(model, inputs))
    assert_same(step(patched, inputs), step(plain, inputs))
    assert all(report.calls.values())


def test_stripping_gives_nncfs_own_result():
    pytest.importorskip("torchao")
    model, x = small()
    plain, patched, _ = pair(model)
    for model in (plain, patched):
        nncf.strip(model, do_copy=False, strip_format=nncf.StripFormat.DQ, example_input=x)
    torch.testing.assert_close(patched(x), plain(x))


def test_settings_are_read_only_when_they_change():
    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            assert operator is not torch.ops.aten._local_scalar_dense.default
            return operator(*args, **kwargs or {})

    model, x = small()
    plain, patched, _ = pair(model)
    patched(x)
    with Reads():
        patched(x)
    for model in (plain, patched):
        first, second = quantizers(model)
        first.disable_quantization()
        second.num_bits = 8
    torch.testing.assert_close(patched(x), plain(x))
    torch.testing.assert_close(copy.deepcopy(patched)(x), plain(x))


def test_a_narrow_range_keeps_nncfs_code():
    model, x = small("INT4_SYM")
    quantizers(model)[0].level_low = -7
    plain, patched, report = pair(model, strict=False)
    assert len(report.fused) == 1
    assert "Narrow ranges" in str(report)
    assert_same(results(patched, x), results(plain, x))


@pytest.mark.parametrize("refuser", ["target_of", "asymmetric_quantize_lora"])
def test_a_device_or_a_kernel_that_is_refused_later(refuser, monkeypatch):
    model, x = small()
    plain, patched, report = pair(model, strict=False)
    vars(quantizers(patched)[0])["_lorawave"].verdicts.clear()  # As on another device.
    refused = refuse(
        monkeypatch, launch if refuser == "target_of" else lw.ops, refuser, "Not here."
    )
    with pytest.warns(UserWarning, match="Not here"):
        for _ in range(2):
            assert_same(results(patched, x), results(plain, x))
    assert list(report.unfused.values()) == ["Not here"] * 2
    assert len(refused) == 1


def test_the_meta_device_is_reported():
    report = lw.patch(small()[0].to("meta"))
    assert not report.fused and "meta" in str(report)


def test_lora_over_a_quantised_base_keeps_pefts_code():
    base = nn.Sequential(nn.Linear(16, 8))
    model, x = peft.get_peft_model(base, adapter(target_modules=["0"], r=8)), torch.randn(3, 16)
    plain, patched, report = pair(compressed(model, x), strict=False)
    assert "quantised" in report.unfused["base_model.model.0"]
    torch.testing.assert_close(patched(x), plain(x))


def test_hooks_on_activations_keep_attention_unfused():
    hooks = pytest.importorskip("nncf.torch.function_hook")
    model = hooks.wrap_model(base_model("llama"))
    call = "model/layers/0/self_attn/scaled_dot_product_attention/0"
    hooks.register_pre_function_hook(model, call, 0, nn.Tanh())
    assert "hooks this model's activations" in str(lw.patch(model))
    assert model.config._attn_implementation == "sdpa"
