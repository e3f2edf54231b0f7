"""Mixtures of experts against the unpatched model, with PEFT's adapters on their parameters."""

import collections
import copy
import pickle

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
    pair,
    peft,
    step,
    trainable,
    with_lora,
)

import lorawave as lw

full = pytest.mark.full
pytestmark = pytest.mark.filterwarnings("error:lorawave left")

COUNT, WIDTH, INNER = 3, 16, 24
FAMILIES = {
    "qwen3_moe": dict(moe_intermediate_size=INNER, norm_topk_prob=True),
    "mixtral": dict(sliding_window=5),
    "gpt_oss": dict(sliding_window=5, swiglu_limit=1.5),
}
ON_EXPERTS = dict(
    target_modules=["q_proj", "v_proj"],
    target_parameters=["experts.gate_up_proj", "experts.down_proj"],
)
every_family = pytest.mark.parametrize("kind", FAMILIES)


def mixture(kind="qwen3_moe", **settings):
    sizes = dict(num_local_experts=COUNT, num_experts=COUNT, num_experts_per_tok=2)
    losses = dict(output_router_logits=True, router_aux_loss_coef=0.5)
    model = base_model(kind, **sizes | losses | FAMILIES.get(kind, {}) | settings)
    for name, parameter in model.named_parameters():
        if "norm" in name or name.endswith("bias"):
            parameter.data += torch.randn_like(parameter) / 4
    return model


def adapted(kind="qwen3_moe", **settings):
    """The routers are trained too."""
    model = with_lora(mixture(kind, **settings), **ON_EXPERTS)
    for name, parameter in model.named_parameters():
        if ".gate." in name or ".router." in name:
            parameter.requires_grad_()
    return model


def small():
    return adapted(num_hidden_layers=1, output_router_logits=False)  # Its hooks do not pickle.


def experts_of(model):
    return next(x for name, x in model.named_modules() if name.endswith("mlp.experts"))


def assert_fused(report):
    for part in (report, report.experts, report.layers):
        assert part.fused and not part.unfused and all(part.calls.values())


@pytest.fixture
def interpreter():
    with lw.emulate("interpreter") as launched:
        yield launched


@pytest.mark.parametrize("kind", [pytest.param("qwen3_moe", marks=full), "gpt_oss"])
def test_a_step_with_adapters_on_the_experts(kind, interpreter):
    plain, patched, report = pair(adapted(kind, num_hidden_layers=1))
    assert_same_step(plain, patched, batch(plain) | {"use_cache": False})
    assert_fused(report)


@full
@every_family
def test_nothing_of_the_experts_size_is_made(kind, place):
    plain, patched, _ = pair(adapted(kind).to(place.device))
    stacks = {tuple(x.shape) for x in plain.parameters() if x.dim() == 3}
    for model in (plain, patched):
        made = set()

        class Made(Shapes):
            def __torch_dispatch__(self, operator, types, args=(), kwargs=None, made=made):
                result = operator(*args, **kwargs or {})
                if isinstance(result, torch.Tensor) and not operator.is_view:
                    made.add(tuple(result.shape))
                return result

        with Made():
            step(model, batch(model))
        assert bool(made & stacks) == (model is plain)


@full
@every_family
@pytest.mark.parametrize("what", ["frozen experts", "everything", "one parameter"])
def test_other_things_to_train(kind, what, interpreter):
    only = dict(target_parameters=["experts.down_proj"]) if what == "one parameter" else {}
    model = with_lora(mixture(kind), target_modules=["q_proj"], **only)
    plain, patched, report = pair(trainable(model) if what == "everything" else model)
    assert_same_step(plain, patched, batch(plain))
    assert_fused(report)


@full
@every_family
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
def test_loss_and_every_gradient_are_as_accurate_as_unpatched(place, kind, precision):
    """In 16 bits every expert is chosen, since rounding would otherwise change the choice."""
    model = adapted(kind, num_experts_per_tok=2 if precision == "float32" else COUNT)
    if precision != "float32":
        for name, parameter in model.named_parameters():
            parameter.data = parameter.data if "lora_" in name else parameter.data.bfloat16()
    plain, patched, report = pair(model.to(place.device))
    wide, ours, theirs = copy.deepcopy(plain).double(), collections.Counter(), collections.Counter()
    wide.set_experts_implementation("eager")
    for _ in range(16):
        exact = step(wide, inputs := batch(plain) | {"use_cache": False})
        for model, errors in ((patched, ours), (plain, theirs)):
            with torch.autocast(place.device, torch.bfloat16, enabled=precision == "autocast"):
                found = step(model, inputs)
            errors.update({name: (found[name] - exact[name]).norm().item() for name in exact})
    assert {name: ours[name] / theirs[name] for name in ours if ours[name] > 2 * theirs[name]} == {}
    assert_fused(report)


@full
@every_family
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(kind, cache, interpreter):
    plain, patched, report = pair(adapted(kind, output_router_logits=False))
    assert_same_generation(plain, patched, batch(plain, "left"), cache_implementation=cache)
    assert_fused(report)


@full
def test_dense_layers_among_sparse_ones(interpreter):
    plain, patched, report = pair(adapted(mlp_only_layers=[0]))
    assert_same_step(plain, patched, batch(plain))
    assert len(report.layers.fused) == 2 and len(report.experts.fused) == 1
    assert_fused(report)


@full
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_the_routers_jitter(reentrant, interpreter):
    model = adapted("mixtral", router_jitter_noise=0.1, output_router_logits=not reentrant)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    plain, patched, report = pair(model.train())
    inputs, found = batch(plain) | {"use_cache": False}, []
    for each in (patched, plain):
        torch.manual_seed(1)
        found.append(step(each, inputs))
    assert_same(*found)
    assert_fused(report)


def assert_same_logits(found, expected, inputs):
    with torch.no_grad():
        found, expected = (model(inputs["input_ids"]).logits for model in (found, expected))
    assert (found - expected).norm() <= 1e-4 * expected.norm()


@full
def test_pefts_methods_and_copies(interpreter, tmp_path):
    plain, patched, report = pair(small())
    inputs = batch(plain)
    with plain.disable_adapter(), patched.disable_adapter():
        assert_same_logits(patched, plain, inputs)
    patched.merge_adapter()
    assert_same_logits(patched, plain, inputs)
    with plain.disable_adapter(), patched.disable_adapter():
        assert_same_logits(patched, plain, inputs)
    assert_same_logits(patched, plain, inputs)
    assert_fused(report)
    for twin in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        interpreter.clear()
        assert_same_logits(twin, plain, inputs)
        assert "rearrange" in {kernel.name for kernel in interpreter}

    patched.save_pretrained(tmp_path)
    assert patched.state_dict().keys() == plain.state_dict().keys()
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(plain).unload(), tmp_path)
    assert_same_logits(loaded, plain, inputs)
    assert_same_logits(copy.deepcopy(patched).merge_and_unload(), plain, inputs)
    lw.unpatch(patched)
    assert [type(x) for x in patched.modules()] == [type(x) for x in plain.modules()]


@full
def test_two_adapters_and_one_that_comes_after_the_patch(interpreter):
    base = mixture(num_hidden_layers=1)
    report, models = lw.patch(patched := copy.deepcopy(base)), []
    for model in (base, patched):
        torch.manual_seed(1)
        model = with_lora(model, **ON_EXPERTS)
        model.add_adapter("other", adapter(r=3, lora_alpha=1, **ON_EXPERTS))
        model.base_model.set_adapter(["default", "other"])
        models.append(model)
    assert_same_step(*models, batch(base))
    assert_fused(report)
    assert any(name.endswith("experts") for name in report.fused)


@full
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_compiled_in_one_graph(kind, place):
    torch._dynamo.reset()
    model = adapted(kind, num_hidden_layers=1, output_router_logits=False)
    plain, patched, report = pair(model.to(place.device))
    patched.base_model.model.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    assert_same_step(plain, patched, batch(plain) | {"use_cache": False})
    assert not (report.unfused or report.experts.unfused or report.layers.unfused)


@full
@pytest.mark.parametrize("adapters", [False, True])
def test_offloaded_weights(adapters, interpreter, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    plain = small() if adapters else mixture(num_hidden_layers=1)
    patched = copy.deepcopy(plain)
    places = {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")}
    places |= {"lm_head": "cpu", "model.layers.0": "disk"}
    inner = patched.base_model.model if adapters else patched
    accelerate.dispatch_model(inner, places, offload_dir=tmp_path)
    report = lw.patch(patched)
    for _ in range(2):
        assert_same_logits(patched, plain, batch(plain))
    assert_fused(report)
    assert all(x.is_meta for x in experts_of(patched).parameters())


def in_four_bits(model):
    bits = pytest.importorskip("bitsandbytes.nn.parametrize")
    for module in [x for name, x in model.named_modules() if name.endswith("mlp.experts")]:
        for name in ("gate_up_proj", "down_proj"):
            bits.replace_parameter_4bit(module, name, compress_statistics=True)
    return model


@full
@pytest.mark.parametrize("names", [["gate_up_proj", "down_proj"], []])
def test_four_bit_experts_keep_only_their_codes(place, names):
    """Against their decoded weights: PEFT's own code leaves its proxy on a parametrized one."""
    names = [f"model.layers.0.mlp.experts.{name}" for name in names]
    adapter = dict(target_modules=["q_proj"], target_parameters=names or None)
    plain, saved = mixture(num_hidden_layers=1).to(place.device), []
    patched = in_four_bits(copy.deepcopy(plain))
    for name, weight in experts_of(plain).named_parameters():
        weight.data = getattr(experts_of(patched), name)
    plain, patched = with_lora(plain, **adapter), with_lora(patched, **adapter)
    values = {x.shape: x.data for x in plain.parameters() if x.requires_grad}
    for x in filter(lambda x: x.requires_grad, patched.parameters()):
        x.data = values[x.shape]  # PEFT nests the wrappers in another order.
    report, inputs = lw.patch(patched, strict=True), batch(plain) | {"use_cache": False}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        found = step(patched, inputs)
    steps = found, step(plain, inputs)
    assert_same(*({x.shape: x for x in each.values()} for each in steps))
    assert_fused(report)
    assert len(found) == 3 + 2 * len(names)
    assert not {x.shape for x in saved} & {(COUNT, 2 * INNER, WIDTH), (COUNT, WIDTH, INNER)}


def test_other_quantised_experts_have_a_reason():
    report = lw.patch(in_four_bits(mixture("gpt_oss", num_hidden_layers=1)))
    assert [*report.experts.unfused.values()] == ["its 4-bit weights are stored transposed"]
    experts = experts_of(model := mixture(num_hidden_layers=1))
    torch.nn.utils.parametrize.register_parametrization(experts, "down_proj", torch.nn.Tanh())
    assert "may be quantised" in str(lw.patch(model).experts)


def routed(module):
    weights, ids = torch.randn(5, COUNT).topk(2)
    return module(torch.randn(5, WIDTH), ids, weights)


def assert_same_module(plain, patched):
    torch.manual_seed(1)
    expected = routed(experts_of(plain))
    torch.manual_seed(1)
    assert (routed(experts_of(patched)) - expected).norm() <= 1e-5 * expected.norm()


def test_a_hook_inside_the_wrappers_runs(interpreter):
    plain, patched, report = pair(small(), strict=False)
    for model in (plain, patched):
        experts_of(model).get_base_layer().register_forward_hook(lambda _, __, y: 2 * y)
    with pytest.warns(UserWarning, match="hooks"):
        assert_same_module(plain, patched)
    assert len(report.unfused) == 2 and not report.experts.unfused


def test_a_gate_that_is_exchanged_later_runs(interpreter, monkeypatch):
    plain, patched, report = pair(mixture(num_hidden_layers=1))
    assert_same_module(plain, patched)
    monkeypatch.setattr(type(experts_of(plain)), "_apply_gate", lambda _, x: x[:, :INNER])
    with pytest.warns(UserWarning, match="left experts unfused"):
        assert_same_module(plain, patched)
    assert [*report.experts.unfused.values()] == [f"Qwen3MoeExperts runs code from {__name__}"]


def test_a_wrong_description_fails_the_check(monkeypatch):
    from lorawave.integrations.experts_parts import GATES, Gating

    monkeypatch.setitem(GATES, "GptOssExperts", Gating(None, "alpha", 1.0))
    report = lw.patch(mixture("gpt_oss", num_hidden_layers=1, swiglu_limit=300.0))
    assert "does not compute what lorawave expects" in str(report.experts)


def test_what_is_left_alone_has_a_reason():
    model = with_lora(mixture(), target_modules=["q_proj"], target_parameters=["gate.weight"])
    experts_of(model).double()
    report = lw.patch(model)
    assert "no expert's weight" in str(report) and "dtype torch.float64" in str(report.experts)
    assert len(report.experts.fused) == 1
