"""Devices, kernels and versions of transformers under which a module must keep its own code."""

import copy
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from patch_models import (
    assert_same,
    assert_same_step,
    base_model,
    batch,
    pair,
    refuse,
    step,
    with_lora,
)

import lorawave as lw
from lorawave import ops
from lorawave.integrations import verdicts
from lorawave.integrations.transformers_models import SUPPORTED
from lorawave.ops import layer

full = pytest.mark.full
pytestmark = pytest.mark.filterwarnings("ignore:lorawave left")


@pytest.fixture(autouse=True)
def launched():
    verdicts._outcome.cache_clear()
    with lw.emulate("interpreter") as kernels:
        yield kernels
    verdicts._outcome.cache_clear()


@pytest.fixture
def by_modules(monkeypatch):
    refuse(monkeypatch, layer, "mlp_half", "No layer fits.")


def adapted(kind, **settings):
    return with_lora(base_model(kind, **settings), target_modules=["q", "q_proj"], lora_dropout=0.3)


@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_a_device_without_a_target(kind, monkeypatch, launched):
    asked = refuse(monkeypatch, verdicts.launch, "target_of", "This card is too old.")
    with pytest.raises(lw.KernelError, match="too old"):
        lw.patch(adapted(kind), strict=True)
    plain, patched, report = pair(adapted(kind), strict=False)
    assert not report.fused and set(report.unfused.values()) == {"This card is too old"}
    inputs = batch(plain)
    expected, found = step(plain, inputs), step(patched, inputs)
    assert all(torch.equal(found[name], expected[name]) for name in expected)
    asked.clear()
    step(patched, inputs)
    assert not asked and not launched and not report.fused


@pytest.mark.parametrize("kind", [pytest.param("t5", marks=full), "llama"])
def test_large_products_stay_with_the_model_where_its_own_are_faster(kind, monkeypatch, launched):
    monkeypatch.setattr(verdicts.launch, "target_of", lambda _: "sm_100")
    plain, patched, report = pair(adapted(kind), strict=False)
    inputs = batch(plain)
    torch.testing.assert_close(step(patched, inputs), step(plain, inputs))
    assert not any(" mma(" in kernel.stages["graph"] for kernel in launched)
    for part in (report, report.layers, report.loss):
        assert not part.fused and "on sm_100 the model's own products" in str(part)
    assert not report.norms.unfused


@full
@pytest.mark.parametrize("kind", ["llama", "t5", "mistral", "qwen3_moe"])
@pytest.mark.parametrize("side", [None, "right"])
def test_there_torch_multiplies_as_it_does_for_the_plain_model(kind, side, monkeypatch):
    """A mask that the model would have left out, for one, takes SDPA off its fastest kernel."""
    monkeypatch.setattr(verdicts.launch, "target_of", lambda _: "sm_100")
    plain, patched, _ = pair(adapted(kind), strict=False)
    inputs = batch(plain, side)

    def products(model):
        with torch.profiler.profile(record_shapes=True) as profile:
            step(model, inputs)
        large = (x for x in profile.events() if re.match("aten::.*(mm|attention|softmax)", x.name))
        return sorted((x.name, x.input_shapes) for x in large)

    assert products(patched) == products(plain) != []


@pytest.mark.parametrize("kind", [pytest.param("t5", marks=full), "llama"])
def test_moving_to_the_meta_device_and_back(kind):
    plain, patched, report = pair(adapted(kind), strict=False)
    inputs = batch(plain, None)
    ids = inputs["input_ids"].to("meta")
    with pytest.warns(UserWarning, match="meta"):
        patched.to("meta")(input_ids=ids, labels=ids)
    assert not report.fused and "meta" in str(report)

    report = lw.patch(patched)
    assert not report.fused and "meta" in str(report)
    patched.to_empty(device="cpu").load_state_dict(plain.state_dict())
    for ours, theirs in zip(patched.buffers(), plain.buffers()):
        ours.copy_(theirs)
    assert_same_step(plain, patched, inputs)
    assert all(report.calls.values()) and not report.unfused


@pytest.mark.parametrize("operator", ["attention", "lora_linear"])
@pytest.mark.parametrize("kind", [pytest.param("t5", marks=full), "llama"])
def test_a_kernel_that_does_not_fit(kind, operator, monkeypatch, by_modules):
    plain, patched, report = pair(adapted(kind), strict=False)
    refused = refuse(monkeypatch, ops, operator, "It does not fit.")
    for length in (13, 9):
        refused.clear()
        for side in ("right", None):
            assert_same_step(plain, patched, batch(plain, side, length))
        assert bool(refused) == (length == 13)
    assert set(report.unfused.values()) == {"It does not fit"}
    assert report.fused and all(report.calls[name] for name in report.fused)
    lw.patch(patched, strict=True)
    with pytest.raises(lw.KernelError, match="does not fit"):
        patched(**batch(plain))


def test_a_refusal_leaves_dropout_as_a_checkpoint_replays_it(monkeypatch, by_modules):
    plain, patched, _ = pair(adapted("llama", attention_dropout=0.3).train(), strict=False)
    for operator in ("attention", "lora_linear"):
        refuse(monkeypatch, ops, operator, "It does not fit.")
    inputs, results = batch(plain) | {"use_cache": False}, []
    for model in (patched, plain):
        model.gradient_checkpointing_enable()
        torch.manual_seed(1)
        results.append(step(model, inputs))
    assert_same(*results)


@full
@pytest.mark.parametrize("refuser", ["target_of", "attention", "lora_linear"])
def test_refusals_under_torch_compile(refuser, monkeypatch, by_modules):
    plain, patched, report = pair(adapted("llama", num_hidden_layers=1), strict=False)
    refuse(monkeypatch, verdicts.launch if refuser == "target_of" else ops, refuser, "Not here.")
    torch.compiler.reset()
    patched.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same_step(plain, patched, batch(plain) | {"use_cache": False})
    assert set(report.unfused.values()) == {"Not here"}
    assert len(report.fused) == (refuser != "target_of")


@full
@pytest.mark.parametrize("compiled", [False, True])
def test_a_head_whose_backward_kernel_does_not_fit(compiled):
    plain, patched, report = pair(base_model("llama", head_dim=1024), strict=False)
    if compiled:
        torch.compiler.reset()
        patched.compile(backend="aot_eager", fullgraph=True)
    with lw.emulate("sm_80") as launched:
        assert_same_step(plain, patched, batch(plain) | {"use_cache": False})
    assert not any("attention" in kernel.name for kernel in launched)
    assert not report.fused and "head size" in str(report)


def test_a_head_that_no_kernel_takes():
    plain, patched, report = pair(base_model("llama", head_dim=1026), strict=False)
    assert_same_step(plain, patched, batch(plain))
    assert not report.fused and "head size" in str(report)


def test_a_copy_forgets_what_was_refused(monkeypatch, launched):
    with monkeypatch.context() as elsewhere:
        refuse(elsewhere, verdicts.launch, "target_of", "This card is too old.")
        _, patched, _ = pair(adapted("llama"), strict=False)
        patched(**batch(patched))
    copy.deepcopy(patched)(**batch(patched))
    assert launched


@pytest.mark.parametrize("version", ["4.57.6", "5.2.0", pytest.param("6.0.0.dev0", marks=full)])
def test_another_transformers_fuses_lora_alone(version, monkeypatch):
    model = adapted("llama")
    monkeypatch.setattr(
        "lorawave.integrations.transformers_models.transformers.__version__", version
    )
    plain, patched, report = pair(model, strict=False)
    assert_same_step(plain, patched, batch(plain))
    assert [name.rpartition(".")[2] for name in report.fused] == ["q_proj"] * 2
    assert [SUPPORTED in why and version in why for why in report.unfused.values()] == [True] * 2


@full
def test_another_transformers_has_none_of_its_insides_imported():
    script = (
        "import sys, peft, transformers, lorawave\n"
        "config = transformers.GPT2Config(n_embd=8, n_head=1, n_layer=1)\n"
        "model = peft.get_peft_model(transformers.GPT2Model(config), peft.LoraConfig())\n"
        "sys.modules['transformers'].__version__ = '4.57.6'\n"
        "assert len(lorawave.patch(model).fused) == 1\n"
        "lorawave.unpatch(model)\n"
        "ours = [n for n in sys.modules if n.startswith('lorawave.integrations.transformers')]\n"
        "assert sorted(n.rpartition('_')[2] for n in ours) == ['loss', 'models'], ours"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_supported_range_is_the_declared_one():
    root = Path(__file__).parents[2]
    extras = tomllib.loads((root / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert f"transformers{SUPPORTED}" in extras["models"]
    assert f"transformers{SUPPORTED}" in (root / "docs/models.md").read_text()
