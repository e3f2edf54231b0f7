"""Patched models on compiled kernels: tiny random ones, and real ones where they download."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
from patch_models import (
    assert_same,
    assert_same_generation,
    assert_same_step,
    base_model,
    batch,
    distance,
    generated,
    pair,
    step,
    transformers,
    with_lora,
)

import lorawave as lw

full = pytest.mark.full
T5, SMOL = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = {
    "translate English to German: The house is wonderful.": "Das Haus ist wunderbar.",
    "translate English to German: My sister reads a book in the garden every morning.": (
        "Meine Schwester liest jeden Morgen ein Buch im Garten."
    ),
}


def downloaded(name):
    auto = transformers.AutoModelForSeq2SeqLM if name == T5 else transformers.AutoModelForCausalLM
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        return tokenizer, auto.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


@pytest.mark.parametrize("kind", ["llama", *(pytest.param(k, marks=full) for k in ("t5", "gpt2"))])
def test_step(place, kind):
    lora = {"target_modules": ["c_attn"], "fan_in_fan_out": True} if kind == "gpt2" else {}
    lora = lora or {"target_modules": ["q", "q_proj"]}
    plain, patched, _ = pair(with_lora(base_model(kind), **lora).to(place.device))
    assert_same_step(plain, patched, batch(plain))


@full
@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_bfloat16_step(place, kind):
    plain, patched, _ = pair(with_lora(base_model(kind).bfloat16()).to(place.device))
    wide, ours, theirs = copy.deepcopy(plain).double(), 0.0, 0.0
    for _ in range(12):  # In one batch, a single ReLU that flips can triple either error.
        exact = step(wide, inputs := batch(plain))
        ours += distance(step(patched, inputs), exact)
        theirs += distance(step(plain, inputs), exact)
    assert ours <= 2 * theirs


@full
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_generate_compiles_nothing_per_token(place, kind, cache):
    plain, patched, _ = pair(with_lora(base_model(kind)).to(place.device))
    inputs, target = batch(plain, "left"), place.name.removeprefix("cuda").removeprefix(":")
    assert_same_generation(plain, patched, inputs, cache_implementation=cache)
    if place.name == "cuda":
        target = "sm_90a" if torch.cuda.get_device_capability()[0] == 9 else "sm_80"
    with lw.emulate(target) as launched:
        generated(patched, inputs, tokens=40, cache_implementation=cache)
    # Half-way, the cache's length has had every alignment.
    assert launched and set(launched) == set(launched[: len(launched) // 2])


@full
@pytest.mark.parametrize("kind", ["t5", "llama", "mistral"])
def test_torch_compile(place, kind):
    settings = {"sliding_window": 4} if kind == "mistral" else {}
    settings |= {} if kind == "t5" else {"num_hidden_layers": 1}
    model = with_lora(base_model(kind, **settings), target_modules=["q", "q_proj"])
    plain, patched, report = pair(model.to(place.device))
    torch.compiler.reset()
    graphs, backend = [], torch._dynamo.lookup_backend("aot_eager")
    patched.compile(backend=lambda *x: graphs.append(x[0]) or backend(*x), fullgraph=True)
    inputs = batch(plain) | {"use_cache": False}
    assert_same_step(plain, patched, inputs)
    assert "lorawave.mlp_half" in graphs[0].code and not report.layers.unfused
    with torch.compiler.set_stance("fail_on_recompile"):
        step(patched, inputs)
    del inputs["attention_mask"]
    assert_same_step(plain, patched, inputs)


@full
@pytest.mark.parametrize("kind", ["mistral", "mixtral", "gpt_oss", "modernbert"])
def test_windows_and_packing_stay_compact_under_torch_compile(kind):
    settings = {} if kind == "modernbert" else {"sliding_window": 4}
    plain, patched, _ = pair(base_model(kind, **settings))
    torch.compiler.reset()
    shapes = set()

    def backend(graph, _):
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        shapes.update(tuple(x.shape[-2:]) for x in values if isinstance(x, torch.Tensor))
        return graph

    patched.compile(backend=backend, fullgraph=True, dynamic=False)
    inputs = batch(plain) | {"use_cache": False}
    positions = torch.tensor([[*range(6), *range(7)], [*range(2), *range(11)]])
    with lw.emulate("interpreter"):
        assert_same_step(plain, patched, inputs)
        assert_same_step(plain, patched, inputs | dict(attention_mask=None, position_ids=positions))
    assert (13, 16) in shapes and (13, 13) not in shapes


@full
@pytest.mark.parametrize("kind", ["umt5", "llama"])
def test_compiled_layers_under_checkpointing(place, kind):
    model = with_lora(base_model(kind), target_modules=["q", "q_proj"], r=5)
    plain, patched, report = pair(model.to(place.device).train())
    torch.compiler.reset()
    for name, module in patched.named_modules():
        if name.endswith(("self_attn", "SelfAttention")):
            module.compile(backend="aot_eager", fullgraph=True)
    patched.gradient_checkpointing_enable()
    assert_same_step(plain, patched, batch(plain) | {"use_cache": False})
    assert not report.unfused


@full
def test_layers_that_are_compiled_one_by_one_share_their_graphs():
    plain, patched, report = pair(with_lora(base_model("llama", num_hidden_layers=4)))
    torch.compiler.reset()
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for layer in patched.get_base_model().model.layers:
        layer.compile(backend=backend, fullgraph=True)
    with lw.emulate("interpreter"):
        assert_same_step(plain, patched, batch(plain) | {"use_cache": False})
    assert len(graphs) <= 2  # The first layer's input needs no gradient.
    assert "lorawave.mlp_half" in graphs[-1].code and not report.layers.unfused


@full
def test_patching_and_unpatching_a_compiled_model():
    """Run alone, it is compiled before lorawave has touched transformers."""
    plain = base_model("llama", num_hidden_layers=1)
    model, inputs = copy.deepcopy(plain), batch(plain) | {"use_cache": False}
    torch.compiler.reset()
    model.compile(backend="aot_eager", fullgraph=True)
    for change in (id, lw.patch, lw.unpatch):
        change(model)
        with lw.emulate("interpreter") as launched:
            assert_same_step(plain, model, inputs)
        assert bool(launched) == (change is lw.patch)


@full
@pytest.mark.parametrize("strict", [False, True])
def test_torch_export(strict):
    plain, patched, _ = pair(with_lora(base_model("llama", num_hidden_layers=1)))
    inputs = batch(plain) | {"use_cache": False, "return_dict": False}
    program = torch.export.export(patched, (), inputs, strict=strict)
    assert "lorawave.attention" in str(program.graph)
    with lw.emulate("interpreter"):
        torch.testing.assert_close(program.module()(**inputs)[0], plain(**inputs)[0])


@full
@pytest.mark.parametrize("kind", ["t5", "llama", "bloom", "falcon", "gpt_oss"])
def test_generate_under_torch_compile(place, kind):
    """On a GPU, transformers compiles the decoding step of a static cache without being asked."""
    plain, patched, _ = pair(base_model(kind).to(place.device))
    inputs, settings = batch(plain, "left"), transformers.CompileConfig()
    if place.device == "cpu":
        settings = transformers.CompileConfig(backend="aot_eager", mode=None)
        settings._compile_all_devices = True
    torch.compiler.reset()
    options = dict(cache_implementation="static", disable_compile=False, compile_config=settings)
    found = generated(patched, inputs, tokens=12, **options).sequences
    assert torch.equal(found, generated(plain, inputs, tokens=12).sequences)


def in_float64(model):
    """Over a real vocabulary, torch's float32 softmax alone moves gradients by 1e-4 on the CPU."""

    def causal_loss(logits, labels, **_):
        return torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])

    exact = copy.deepcopy(model).double()
    exact.get_base_model().loss_function = causal_loss  # Its own would cast the logits.
    return exact


@full
@pytest.mark.parametrize("name", [T5, SMOL])
def test_pretrained_model(place, name):
    tokenizer, base = downloaded(name)
    model = with_lora(base, r=8, init_lora_weights=True).to(place.device)
    for key, parameter in model.named_parameters():
        if "lora_B" in key:
            torch.nn.init.normal_(parameter, std=0.01)
    plain, patched, report = pair(model)

    def encoded(texts, side):
        found = tokenizer(list(texts), padding=True, padding_side=side, return_tensors="pt")
        return dict(found.to(place.device))

    inputs = encoded(TEXTS, "right")
    targets = encoded(TEXTS.values(), "right") if name == T5 else inputs
    labelled = inputs | {
        "labels": targets["input_ids"].masked_fill(targets["attention_mask"] == 0, -100)
    }
    assert_same(step(patched, labelled), step(in_float64(plain), labelled))
    prompts = inputs if name == T5 else encoded(TEXTS, "left")
    for cache in ("dynamic", "static"):
        assert_same_generation(plain, patched, prompts, tokens=8, cache_implementation=cache)
    assert all(report.calls.values())


@full
def test_trainer_lowers_the_loss():
    downloaded(T5)
    runpy.run_path(
        str(Path(__file__).parents[2] / "playground/finetune_t5.py"), run_name="__main__"
    )
