"""Models that a `device_map` has spread out, whose modules carry accelerate's hooks."""

import copy

import pytest
from patch_models import (
    assert_same,
    assert_same_generation,
    assert_same_step,
    base_model,
    batch,
    step,
    with_lora,
)

import lorawave as lw

accelerate = pytest.importorskip("accelerate")

full = pytest.mark.full
pytestmark = pytest.mark.filterwarnings("error:lorawave left")


@pytest.fixture(autouse=True)
def _interpreted():
    with lw.emulate("interpreter"):
        yield


def spread(model, folder=None):
    """With a folder, the second layer's frozen weights lie on disk."""
    inner = model.base_model.model
    places = {f"model.{name}": "cpu" for name in ("embed_tokens", "layers.0", "norm", "rotary_emb")}
    places |= {"lm_head": "cpu", "model.layers.1": "disk" if folder else "cpu"}
    accelerate.dispatch_model(inner, places, offload_dir=folder, force_hooks=True)
    if folder is None:  # A map with one device hooks the blocks alone.
        accelerate.hooks.attach_execution_device_hook(inner, "cpu")
    assert hasattr(inner.model.layers[1].mlp.up_proj.base_layer, "_hf_hook")
    return model


def assert_all_fused(report):
    for part in (report, report.layers, report.norms, report.loss):
        assert part.fused and not part.unfused and all(part.calls.values()), report


@pytest.mark.parametrize("first", ["spread", pytest.param("patch", marks=full)])
def test_hooks_that_only_place_are_no_obstacle(first):
    plain = with_lora(base_model("llama"))
    patched, inputs = copy.deepcopy(plain), batch(plain)
    report = lw.patch(spread(patched) if first == "spread" else patched, strict=True)
    if first == "patch":
        spread(patched)
    assert_same_step(plain, patched, inputs)
    assert_all_fused(report)
    calls = report.calls
    assert_same_step(plain, copy.deepcopy(patched), inputs)
    lw.unpatch(patched)
    assert_same_step(plain, patched, inputs)
    assert report.calls == calls
    accelerate.hooks.remove_hook_from_submodules(patched.base_model.model)
    report = lw.patch(patched, strict=True)
    step(patched, inputs)
    assert_all_fused(report)


@pytest.mark.parametrize("whole", [True, pytest.param(False, marks=full)])
def test_offloaded_weights_are_fetched_and_let_go(tmp_path, whole):
    plain = with_lora(base_model("llama", mlp_bias=True, attention_bias=True), lora_bias=True)
    patched = spread(copy.deepcopy(plain), tmp_path)
    layer = patched.base_model.model.model.layers[1]
    if not whole:
        layer.mlp.register_forward_hook(lambda *_: None)
    report = lw.patch(patched, strict=True)
    assert_same_generation(plain, patched, batch(plain, "left"))
    assert not report.unfused and all(report.calls.values())
    assert len(report.layers.fused) == 1 + whole
    assert all(x.is_meta for x in layer.parameters())
    found, expected = (
        step(model, inputs) for inputs in [batch(plain)] for model in (patched, plain)
    )
    assert_same(found, {name: expected[name] for name in expected if ".layers.1." not in name})


def test_another_hook_of_accelerate_is_respected():
    class Doubles(accelerate.hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    models = [with_lora(base_model("llama"))]
    models.append(copy.deepcopy(models[0]))
    for model in models:
        base = spread(model).base_model.model.model.layers[0].mlp.up_proj.base_layer
        accelerate.hooks.add_hook_to_module(base, Doubles(), append=True)
    report = lw.patch(models[1])
    assert_same_step(*models, batch(models[0]))
    assert ["hooks" in reason for reason in report.unfused.values()] == [True]
    assert len(report.layers.unfused) == 1
