"""4-bit and float8 bases, DoRA and a bias on B, through `patch`, against PEFT's own code."""

import collections
import copy
import pickle

import pytest
import torch
from patch_models import (
    adapter,
    assert_same,
    assert_same_generation,
    assert_same_step,
    base_model,
    batch,
    feed,
    pair,
    peft,
    step,
    transformers,
)
from torch import nn

import lorawave as lw
from lorawave import reference
from lorawave.integrations import transformers_layers
from lorawave.ops.dropout import seed_tensor

bnb = pytest.importorskip("bitsandbytes")

full = pytest.mark.full
pytestmark = pytest.mark.filterwarnings("error:lorawave left", "ignore:.*erge lora module to 4-bit")
F32, BF16 = torch.float32, torch.bfloat16
NF4 = dict(quant_type="nf4", use_double_quant=True)
VARIANTS = {
    "nf4": (NF4, {}),
    "fp4": (dict(quant_type="fp4", quant_storage=BF16), dict(target_modules=["q_proj", "up_proj"])),
    "dora": (None, dict(use_dora=True)),
    "nf4-dora": (NF4, dict(use_dora=True)),
    "nf4-bias": (NF4, dict(lora_bias=True)),
}


def variants(*quick):
    return [name if name in quick else pytest.param(name, marks=full) for name in VARIANTS]


@pytest.fixture
def interpreted():
    with lw.emulate("interpreter") as launched:
        yield launched


@pytest.fixture
def load(tmp_path):
    """Gives a model as transformers loads it, in training mode, and then with adapters."""

    def base(stored, kind="llama", dtype=F32, compute=None, device="cpu"):
        if not (tmp_path / kind).exists():
            sizes = dict(hidden_size=32, intermediate_size=64, head_dim=16, mlp_bias=True)
            base_model(kind, attention_bias=True, **sizes).save_pretrained(tmp_path / kind)
        options = {f"bnb_4bit_{key}": x for key, x in (stored or {}).items()}
        config = stored and transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_compute_dtype=compute, **options
        )
        return transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / kind, dtype=dtype, quantization_config=config, device_map=device
        ).train()

    def adapted(variant, **options):
        stored, settings = VARIANTS[variant]
        model = peft.get_peft_model(base(stored, **options), adapter(**settings)).train()
        for name, parameter in model.named_parameters():
            if "magnitude" in name:
                parameter.data *= torch.rand_like(parameter) + 0.5
        return model

    adapted.base = base
    return adapted


def assert_whole(report):
    assert report.layers.fused and not report.layers.unfused and not report.unfused
    assert all(report.layers.calls.values()) and all(report.calls.values())


def by_modules(model):
    for name, module in model.named_modules():
        if name.endswith((".mlp", ".input_layernorm")):
            module.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize("variant", variants("nf4-dora"))
def test_whole_layers_and_modules(load, variant, interpreted):
    plain, patched, report = pair(load(variant))
    inputs = batch(plain) | {"use_cache": False}
    assert_same_step(plain, patched, inputs)
    assert_whole(report)
    assert ("unpack" in {x.name for x in interpreted}) == (VARIANTS[variant][0] is not None)
    _, patched, report = pair(by_modules(plain))
    assert_same_step(plain, patched, inputs)
    assert not report.layers.fused and set(report.calls.values()) == {1}


@full
@pytest.mark.parametrize("variant", ["nf4", "nf4-dora"])
def test_joined_projections(load, variant, interpreted):
    plain, patched, report = pair(load(variant, kind="phi3"))
    assert_same_step(plain, patched, batch(plain))
    assert_same_generation(plain, patched, batch(plain, "left"))
    assert_whole(report)


def in_float64(model):
    """With each 4-bit weight as bitsandbytes decodes it, unrounded."""
    wide = copy.deepcopy(model)
    for module in wide.modules():
        if isinstance(module, bnb.nn.Linear4bit):
            state = module.weight.quant_state
            state.dtype = F32
            weight = bnb.functional.dequantize_4bit(module.weight.data, state)
            module.__class__, module.weight = nn.Linear, nn.Parameter(weight, False)
    return nn.Module.double(wide)


@full
@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("precision", ["bfloat16", "float32 around bfloat16", "autocast"])
@pytest.mark.parametrize("variant", ["nf4", "dora", "nf4-dora", "nf4-bias"])
def test_loss_and_every_gradient_are_as_accurate_as_peft(load, place, variant, precision, whole):
    """The last two are what `prepare_model_for_kbit_training` leads to."""
    dtype = BF16 if precision == "bfloat16" else F32
    if variant == "dora" and precision == "float32 around bfloat16":
        pytest.skip("It takes a quantised weight.")
    model = load(variant, dtype=dtype, compute=BF16, device=place.device)
    plain, patched, report = pair(model if whole else by_modules(model))
    wide, ours, theirs = in_float64(plain), collections.Counter(), collections.Counter()
    for _ in range(80):  # The loss is one number, so the ratio of its errors is slow to settle.
        exact = step(wide, inputs := batch(plain) | {"use_cache": False})
        for model, errors in ((patched, ours), (plain, theirs)):
            with torch.autocast(place.device, BF16, enabled=precision == "autocast"):
                found = step(model, inputs)
            errors.update({name: (found[name] - exact[name]).norm().item() for name in exact})
    assert {name: ours[name] / theirs[name] for name in ours if ours[name] > 2 * theirs[name]} == {}
    assert not report.unfused and bool(report.layers.fused) == whole


@pytest.mark.parametrize("transposed", [False, True])
def test_dora_drops_out_as_peft_does(transposed, interpreted):
    base = transformers.pytorch_utils.Conv1D(6, 8) if transposed else nn.Linear(8, 6)
    config = adapter(
        target_modules=["0"], use_dora=True, lora_dropout=0.25, fan_in_fan_out=transposed
    )
    model = peft.get_peft_model(nn.Sequential(base), config).requires_grad_()
    base.weight.requires_grad_(not transposed)  # PEFT's transpose would cut its gradient off.
    model.base_model.model[0].lora_magnitude_vector["default"].weight.data *= 1.5
    (plain, patched, _), x, found = pair(model), torch.randn(9, 8), []
    plain.base_model.model[0].lora_dropout["default"].forward = lambda x: reference.dropout.dropout(
        x, 0.25, seed_tensor(None, x.device)
    )
    for each in (patched, plain):
        torch.manual_seed(1)
        (y := each(given := x.clone().requires_grad_())).square().sum().backward()
        grads = {name: p.grad for name, p in each.named_parameters() if p.requires_grad}
        found.append({"y": y, "x": given.grad} | grads)
    assert_same(*found)


@full
@pytest.mark.parametrize("variant", ["nf4", "dora", "nf4-dora"])
def test_peft_keeps_working(load, variant, tmp_path, interpreted):
    plain, patched, report = pair(load(variant))
    inputs = batch(plain) | {"use_cache": False}
    expected = step(plain, inputs)

    def assert_same_logits(ours=patched):
        found, wanted = (model(**inputs).logits for model in (ours, plain))
        assert (found - wanted).norm() <= 1e-4 * wanted.norm()

    assert_same(step(copy.deepcopy(patched), inputs), expected)
    assert_same(step(pickle.loads(pickle.dumps(patched)), inputs), expected)
    assert_same_generation(plain, patched, batch(plain, "left"))
    patched.save_pretrained(tmp_path / "adapter")
    base = load.base(VARIANTS[variant][0])
    assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter").train())
    for reentrant in (False, True):
        patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_same(step(patched, inputs), expected)
    with plain.disable_adapter(), patched.disable_adapter():
        assert_same_logits()
    for change in ("merge_adapter", "unmerge_adapter"):
        for model in (plain, patched):
            getattr(model, change)()
        assert_same_logits()
    assert_whole(report)
    lw.unpatch(patched)
    assert "lorawave" not in str([(type(m), *vars(m)) for m in patched.modules()])
    assert_same_logits()


@full
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("variant", ["fp4", "nf4-dora"])
def test_torch_compile(load, variant, whole, dynamic, interpreted):
    torch.compiler.reset()
    plain, patched, report = pair(load(variant))
    if not whole:
        plain, patched = (
            m.base_model.model.model.layers[0].self_attn.q_proj for m in (plain, patched)
        )
        x = torch.randn(2, 9, 32)
        found = torch.compile(patched, backend="aot_eager", fullgraph=True, dynamic=dynamic)(x)
        torch.testing.assert_close(found, plain(x))
    else:
        patched.compile(backend="aot_eager", fullgraph=True, dynamic=dynamic)
        assert_same_step(plain, patched, batch(plain) | {"use_cache": False})
    assert "unpack" in {x.name for x in interpreted}
    assert not report.unfused and not report.layers.unfused


@full
def test_dora_on_the_head(interpreted):
    model = peft.get_peft_model(
        base_model("llama"), adapter(use_dora=True, target_modules=["lm_head"])
    )
    plain, patched, report = pair(model)
    assert_same_step(plain, patched, batch(plain))
    assert not report.unfused and "DoRA" in str(report.loss)


def test_a_weight_that_is_not_ready_is_reported():
    layer = bnb.nn.Linear4bit(64, 32)
    model = nn.Sequential(layer)
    model.is_loaded_in_4bit = True
    model = peft.get_peft_model(model, adapter(target_modules=["0"]))
    assert "not quantised yet" in str(lw.patch(model))
    model.to("cpu")
    layer.weight.quant_state.packing_format_for_cpu = True
    assert "repacked" in str(lw.patch(model))


def with_other_state(weight):
    weight.quant_state = copy.deepcopy(weight.quant_state)
    weight.quant_state.offset.mul_(3)


PACKED_CHANGES = {
    "codes": lambda x: setattr(x, "data", 255 - x.data),
    "state": with_other_state,
    "scales": lambda x: setattr(x.quant_state, "absmax", 255 - x.quant_state.absmax),
    "nested": lambda x: setattr(inner := x.quant_state.state2, "absmax", 3 * inner.absmax),
}


@pytest.mark.parametrize("change", PACKED_CHANGES)
def test_a_four_bit_weight_changes_between_two_tokens(load, interpreted, change):
    """In `eval` mode, bitsandbytes would repack the twin's weights on some CPUs."""

    def scenario(model):
        feed(model, cache := transformers.DynamicCache(), 2, 3)
        PACKED_CHANGES[change](model.get_decoder().layers[0].mlp.up_proj.base_layer.weight)
        return feed(model, cache, 4)

    expected, found = map(scenario, pair(load("nf4"))[:2])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@full
@pytest.mark.parametrize("variant", ["nf4", "fp4", "nf4-dora"])
def test_four_bit_weights_give_each_token_the_logits_of_peft(load, place, variant):
    plain, patched, report = pair(load(variant, device=place.device))
    expected, found = (feed(x, transformers.DynamicCache(), *range(2, 9)) for x in (plain, patched))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert_whole(report)


def test_a_four_bit_layer_is_read_again_only_for_another_dtype(load, interpreted, monkeypatch):
    lw.patch(model := load("nf4"), strict=True)
    feed(model, cache := transformers.DynamicCache(), 2, 3)
    dtypes, read = [], transformers_layers._read
    monkeypatch.setattr(transformers_layers, "_read", lambda *x: dtypes.append(x[2]) or read(*x))
    feed(model, cache, 4)
    assert not dtypes
    with torch.autocast("cpu", BF16):
        feed(model, cache, 5)
    assert set(dtypes) == {BF16}


def test_float8_layers_of_transformers(interpreted):
    """Their own code needs a GPU, so the twin has the decoded weights."""
    from transformers.integrations.finegrained_fp8 import FP8Linear

    plain = peft.get_peft_model(base_model("llama"), adapter(target_modules=["q_proj", "up_proj"]))
    patched = copy.deepcopy(plain)
    for (name, own), other in zip(plain.named_modules(), [*patched.modules()]):
        if type(own) is nn.Linear and name.endswith(("_proj", "base_layer")):
            made = FP8Linear(own.in_features, own.out_features, (8, 8))
            scales = made.weight_scale_inv.data.uniform_(0.01, 0.02)
            spread = scales.repeat_interleave(8, 0).repeat_interleave(8, 1)
            made.weight.data.copy_(own.weight / spread)
            own.weight.data = made.weight.data.float() * spread
            other.__class__, other.__dict__ = FP8Linear, vars(made.requires_grad_(False))
    report = lw.patch(patched, strict=True)
    assert_same_step(plain, patched, batch(plain))
    assert_whole(report)

    def scenario(model, name):
        feed(model, cache := transformers.DynamicCache(), 2, 3)
        changed = getattr(model.get_decoder().layers[0].mlp.down_proj, name)
        changed.data = 2 * changed.data
        return feed(model, cache, 4)

    found, expected = scenario(patched, "weight_scale_inv"), scenario(plain, "weight")
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
