"""Several adapters on a layer: active together with dropout, and one for each row of a batch."""

import collections
import copy
import warnings

import pytest
import torch
from operator_cases import BF16, F16, F32, assert_matches, broadly, full, leaves
from patch_models import (
    adapter,
    assert_same,
    assert_same_generation,
    assert_same_step,
    base_model,
    batch,
    pair,
    step,
    with_lora,
)
from torch import nn

import lorawave as lw
from lorawave import ops
from lorawave.ops.layer import Dropout, Linear, Several
from lorawave.ops.layer.records import STREAMS
from lorawave.ops.lora import apply
from lorawave.reference import layer as twins

pytestmark = pytest.mark.filterwarnings("error:lorawave left")

ROWS = ["second", "__base__", "default", "third", "second"]


def with_three(base, p=0.0, **settings):
    """Their ranks, scalings and dropouts differ, and the third is on some layers only."""
    model = with_lora(base, lora_dropout=p, **settings)
    model.add_adapter("second", adapter(r=8, lora_alpha=3, lora_dropout=2 * p, **settings))
    model.add_adapter("third", adapter(r=3, target_modules=r"0|.*\.(v|v_proj|down_proj|c_fc)"))
    return model.eval()


def single(**settings):
    return with_three(nn.Sequential(nn.Linear(24, 16)), target_modules=["0"], **settings)


def assert_close(found, expected):
    assert (found - expected).norm() <= 1e-5 * expected.norm()


@pytest.fixture
def interpreter():
    with lw.emulate("interpreter") as launched:
        yield launched


def side_by_side(ranks, dtype, tokens, features=40):
    return {
        "x": torch.randn(*tokens, features).to(dtype),
        "weight": (torch.randn(72, features) / 6).to(dtype),
        "a": torch.randn(sum(ranks), features) / 6,
        "b": torch.randn(72, sum(ranks)) / 3,
    }


def through(library, x, weight, a, b, **fields):
    linear = Linear(weight, None, a, b, 0.5, **fields)
    return apply(x, linear) if library is ops else twins.project(x, linear)


def dropping(ranks):
    def call(library, x, **rest):
        how = Dropout(torch.tensor(7, device=x.device), 2, 0.5)
        several = Several(ranks, (0.1, 0.0, 0.5, 0.3, 1.0)[: len(ranks)])
        return through(library, x, **rest, dropout=how, several=several)

    return call


def spanning(library, x, **rest):
    spans = torch.tensor([[70, 100], [100, 0], [0, 3], [3, 70]], dtype=torch.int32)
    return through(library, x, **rest, several=Several(spans=spans.to(x.device)))


@broadly
@pytest.mark.parametrize("ranks", [(8,) * 5, full((4, 16, 3))])
@pytest.mark.parametrize("dtype", [BF16, full(F16), full(F32)])
def test_each_adapter_has_its_own_mask(place, ranks, dtype):
    assert_matches(dropping(ranks), side_by_side(ranks, dtype, (2, 35)), place, ("weight",))


@broadly
@pytest.mark.parametrize("length", [1, 150])
@pytest.mark.parametrize("dtype", [BF16, full(F16), full(F32)])
def test_each_sequence_has_its_own_span(place, length, dtype):
    assert_matches(spanning, side_by_side([100], dtype, (4, length)), place, ("weight",))


@pytest.mark.full
@pytest.mark.parametrize("place", ["sm_90a", "sm_80", "gfx942"], indirect=True)
def test_on_emulated_gpus(place):
    assert_matches(spanning, side_by_side([104], BF16, (4, 130)), place, ("weight",))
    assert_faults_stay_apart(place.device, 5, BF16)
    for ranks in ((8, 8), (4, 16, 3)):
        assert_matches(dropping(ranks), side_by_side(ranks, BF16, (2, 35)), place, ("weight",))


def assert_faults_stay_apart(device, length, dtype):
    """The last sequence's adapter gets them. Its results are spoilt where its twin's are."""

    def results(library):
        given = leaves(inputs, device)
        y = spanning(library, **given)
        return y, *torch.autograd.grad(y, [given[name] for name in "xab"], y.detach())

    inputs = side_by_side([104], dtype, (4, length))
    sound = results(ops)
    for name, fault in (("b", torch.inf), ("b", torch.nan), ("a", torch.nan)):
        inputs[name].data[5, 5] = fault
        for found, twin, before in zip(results(ops), results(twins), sound):
            finite = found.isfinite()
            assert torch.equal(finite, twin.isfinite()) and not finite.all()
            torch.testing.assert_close(found[finite], before[finite], rtol=0, atol=0)


@broadly
@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize("dtype", [BF16, full(F16), full(F32)])
def test_a_fault_in_one_adapter_reaches_no_other(place, length, dtype):
    assert_faults_stay_apart(place.device, length, dtype)


def test_a_module_with_an_adapter_for_each_row(interpreter):
    plain, patched, report = pair(single())
    x = torch.randn(5, 3, 24)
    for names in (ROWS, ["third"] * 5, ["__base__"] * 5):
        assert_close(patched(x, adapter_names=names), plain(x, adapter_names=names))
    with plain.disable_adapter(), patched.disable_adapter():
        assert_close(patched(x, adapter_names=ROWS), plain(x, adapter_names=ROWS))
    assert [*report.calls.values()] == [2]


@pytest.mark.parametrize("fault", ["Length", "merged", "DoRA"])
@pytest.mark.parametrize("whole", [False, full(True)])
def test_pefts_own_errors_stay(fault, whole, interpreter):
    options = dict(use_dora=fault == "DoRA")
    model = with_three(base_model("llama"), **options) if whole else single(**options)
    lw.patch(model)
    if fault == "merged":
        model.merge_adapter()
    x = torch.ones(2, 3, dtype=torch.int64) if whole else torch.randn(2, 3, 24)
    with warnings.catch_warnings(), pytest.raises(ValueError, match=fault):
        warnings.simplefilter("ignore")
        model(x, adapter_names=["default"] * (2 + (fault == "Length")))


def five_rows(model):
    inputs = batch(model, "left")
    return {name: x[[0, 1, 0, 1, 1]] for name, x in inputs.items()}


def assert_whole(report):
    assert not report.unfused and not report.layers.unfused and all(report.layers.calls.values())


@pytest.mark.parametrize("kind", ["llama", full("phi3"), full("t5")])
def test_whole_layers_with_an_adapter_for_each_row(kind, interpreter):
    model = with_three(base_model(kind, num_hidden_layers=1))
    model.base_model.set_adapter(["default", "second", "third"])
    plain, patched, report = pair(model)
    assert_same_step(plain, patched, five_rows(plain) | {"adapter_names": ROWS})
    assert_whole(report)


@pytest.mark.full
@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("kind", ["llama", "t5", "gpt2"])
def test_generation_with_an_adapter_for_each_row(place, kind, beams):
    plain, patched, report = pair(with_three(base_model(kind)).to(place.device))
    for names in (ROWS, ROWS[::-1]):
        inputs = five_rows(plain)
        assert_same_generation(plain, patched, inputs, adapter_names=names, num_beams=beams)
        for model in (plain, patched):  # The next call must not use the last one's copies.
            for name, parameter in model.named_parameters():
                parameter.data *= 1.5 if "lora_B" in name else 1
    assert not report.unfused and (kind == "gpt2" or not report.layers.unfused)


@pytest.mark.full
@pytest.mark.parametrize("how", ["rows", "together"])
def test_loss_and_every_gradient_are_as_accurate_as_unpatched(place, how):
    model = with_three(base_model("llama").bfloat16())
    model.base_model.set_adapter(["default", "second", "third"])
    plain, patched, report = pair(model.to(place.device))
    wide, ours, theirs = copy.deepcopy(plain).double(), collections.Counter(), collections.Counter()
    for _ in range(16):
        inputs = five_rows(plain) | ({"adapter_names": ROWS} if how == "rows" else {})
        exact = step(wide, inputs)
        for model, errors in ((patched, ours), (plain, theirs)):
            found = step(model, inputs)
            errors.update({name: (found[name] - exact[name]).norm().item() for name in exact})
    assert {name: ours[name] / theirs[name] for name in ours if ours[name] > 2 * theirs[name]} == {}
    assert_whole(report)


def training(model):
    model.base_model.set_adapter(["default", "second", "third"])
    return model.train()


def test_a_module_drops_as_peft_does_with_the_same_masks(interpreter):
    plain, patched, report = pair(training(single(p=0.2)))
    x = torch.randn(6, 24)
    torch.manual_seed(1)
    seed = ops.dropout.seed_tensor(None, x.device)
    for n, module in enumerate([*plain.base_model.model[0].lora_dropout.values()][:2]):
        keeps = ops.dropout_mask(x.shape, module.p, seed + STREAMS * n) / (1 - module.p)
        module.forward = keeps.mul
    found = []
    for model in (patched, plain):
        torch.manual_seed(1)
        (loss := model(x).square().sum()).backward()
        trained = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
        found.append({"loss": loss.detach(), **trained})
    assert_same(*found)
    assert [*report.calls.values()] == [1]


@pytest.mark.full
@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_whole_layers_drop_as_their_twins_do(kind, interpreter, monkeypatch):
    from lorawave.integrations import transformers_layers

    model = training(with_three(base_model(kind), p=0.2))
    report, inputs, found = lw.patch(model), batch(model) | {"use_cache": False}, []
    for way in ("plain", "checkpointed", "twins"):
        if way == "checkpointed":
            model.gradient_checkpointing_enable()
        if way == "twins":
            monkeypatch.setattr(transformers_layers, "operators", twins)
        torch.manual_seed(1)
        found.append(step(model, inputs))
    assert_same(found[0], found[2])
    assert_same(found[1], found[2])
    assert_whole(report)


@pytest.mark.full
@pytest.mark.parametrize("how", ["rows", "together"])
def test_compiled_in_one_graph(place, how):
    torch._dynamo.reset()
    model = (single() if how == "rows" else training(single(p=0.2))).to(place.device)
    lw.patch(model, strict=True)
    layer, x = model.base_model.model[0], torch.randn(5, 3, 24, device=place.device)
    options, found = {"adapter_names": ROWS} if how == "rows" else {}, []
    for function in (torch.compile(layer, backend="aot_eager", fullgraph=True), layer):
        torch.manual_seed(1)
        found.append(function(x, **options))
    assert_close(*found)
