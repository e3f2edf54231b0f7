"""TRL's trainers, with their defaults, and transformers' own, on patched models."""

import copy
import random
import runpy
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile

import lorawave as lw
from lorawave.ops import layer
from tests.patch_models import VOCABULARY, adapter, base_model, pair, transformers, with_lora

trl = pytest.importorskip("trl", "1.20")
datasets = pytest.importorskip("datasets")
tokenizers = pytest.importorskip("tokenizers")

full = pytest.mark.full
ON_GPU = torch.cuda.is_available()
WORDS = ["<pad>", "<end>", *(f"w{n}" for n in range(2, VOCABULARY))]
STEPS = 4


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def tokenizer():
    words = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>")
    made = tokenizers.Tokenizer(words)
    made.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, pad_token="<pad>", eos_token="<end>"
    )


def texts(*columns):
    draw = random.Random(0)

    def text():
        return "".join(f" {word}" for word in draw.choices(WORDS[2:], k=draw.randint(3, 12)))

    return datasets.Dataset.from_dict({name: [text() for _ in range(24)] for name in columns})


def settings(folder, bf16, **more):
    """Plain SGD keeps a difference of rounding small, where Adam could make a whole step of it."""
    quiet = dict(logging_steps=1, save_strategy="no", report_to="none", disable_tqdm=True)
    steps = dict(max_steps=STEPS, per_device_train_batch_size=4, optim="sgd", learning_rate=0.1)
    return dict(output_dir=folder, bf16=bf16, use_cpu=not ON_GPU, **quiet | steps | more)


def sft(model, given, **options):
    return trl.SFTTrainer(
        model, args=trl.SFTConfig(**given), train_dataset=texts("text"), **options
    )


def dpo(model, given, **options):
    pairs = texts("prompt", "chosen", "rejected")
    return trl.DPOTrainer(model, args=trl.DPOConfig(**given), train_dataset=pairs, **options)


def grpo(model, given, **options):
    def reward(completion_ids, **_):
        return [sum(ids) / len(ids) / VOCABULARY for ids in completion_ids]

    given = trl.GRPOConfig(**given, num_generations=2, max_completion_length=6)
    return trl.GRPOTrainer(model, reward, given, train_dataset=texts("prompt"), **options)


def trainable(model):
    return torch.cat([p.detach().double().flatten() for p in model.parameters() if p.requires_grad])


def trained(trainer):
    """Each step's loss, and how far the weights have moved."""
    start = trainable(trainer.model)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert len(losses) == STEPS
    return torch.tensor(losses, dtype=torch.float64), trainable(trainer.model) - start


@pytest.fixture
def ran(monkeypatch):
    """Counts the calls of the fused MLP, and those of torch's linear by weight."""
    counts, mlp_half, linear = Counter(), layer.mlp_half, functional.linear

    def counted_mlp(*args):
        counts["mlp_half"] += 1
        return mlp_half(*args)

    def counted_linear(x, weight, bias=None):
        counts[id(weight)] += 1
        return linear(x, weight, bias)

    monkeypatch.setattr(layer, "mlp_half", counted_mlp)
    monkeypatch.setattr(functional, "linear", counted_linear)
    return counts


def assert_layers_ran_whole(model, report, ran):
    assert not report.unfused | report.layers.unfused
    assert min(report.calls.values()) >= STEPS
    layers = report.layers.calls.values()
    assert len(layers) == 2
    assert min(layers) >= STEPS
    assert ran["mlp_half"] >= sum(layers)
    assert not [name for name, p in model.named_parameters() if "layers" in name and ran[id(p)]]


@pytest.fixture
def run(tmp_path, ran):
    """Trains a tiny model. `patch` is "before" or "after" the trainer adds adapters, or None."""

    def run(make, patch, kind="llama", bf16=False, lora=True, **more):
        transformers.set_seed(0)
        model = base_model(kind, **dict(sliding_window=5) if kind == "gemma2" else {})
        options = dict(peft_config=adapter()) if lora else {}
        if make is dpo and not lora:
            options = dict(ref_model=copy.deepcopy(model))
        if patch == "before":
            report = lw.patch(model, strict=True)
        transformers.set_seed(0)
        given = settings(tmp_path, bf16, **more)
        trainer = make(model, given, processing_class=tokenizer(), **options)
        assert trainer.args.gradient_checkpointing
        if patch == "after":
            report = lw.patch(trainer.model, strict=True)
        ran.clear()
        found = trained(trainer)
        if patch:
            assert_layers_ran_whole(trainer.model, report, ran)
        return found

    return run


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def assert_follows(found, expected):
    assert torch.allclose(found[0], expected[0], rtol=1e-4, atol=1e-5)
    assert error(found[1], expected[1]) <= 1e-4


def test_sft_packs_for_a_model_patched_before_its_adapters(run):
    packing = dict(packing=True, max_length=32)
    assert_follows(run(sft, "before", **packing), run(sft, None, **packing))


CASES = {
    "sft": (sft, {}),
    "sft-packed": (sft, dict(packing=True, padding_free=True, max_length=32)),
    "sft-packed-windows": (sft, dict(kind="gemma2", packing=True, max_length=32)),
    "sft-accumulated": (sft, dict(kind="qwen3", gradient_accumulation_steps=2)),
    "sft-smoothed": (sft, dict(label_smoothing_factor=0.1)),
    "sft-all-weights": (sft, dict(lora=False)),
    "dpo": (dpo, {}),
    "dpo-all-weights": (dpo, dict(lora=False)),
    "grpo": (grpo, {}),
    "grpo-with-reference": (grpo, dict(beta=0.1)),
}


@full
@pytest.mark.parametrize("case", CASES)
def test_trainer_follows_the_unpatched_run(run, case):
    make, options = CASES[case]
    expected = run(make, None, **options)
    for patch in ("before", "after"):
        assert_follows(run(make, patch, **options), expected)


@full
@pytest.mark.parametrize("case", ["sft", "sft-packed", "dpo"])
def test_trainer_under_autocast(run, case):
    make, options = CASES[case]
    exact = run(make, None, **options)[1]
    ours, plain = (run(make, patch, bf16=True, **options)[1] for patch in ("before", None))
    assert 1e-4 < error(ours, exact) <= 2 * error(plain, exact)


@full
def test_grpo_under_autocast(run):
    """Rounding changes which tokens are sampled, so there is no run to compare with."""
    losses, moved = run(grpo, "before", bf16=True)
    assert losses.isfinite().all()
    assert 0 < moved.norm() < torch.inf


def stock_trainer(model, folder, bf16=False, **options):
    made = tokenizer()
    rows = [made(text) for text in texts("text")["text"]]
    given = settings(folder, bf16, gradient_accumulation_steps=2, per_device_eval_batch_size=5)
    collator = transformers.DataCollatorForLanguageModeling(made, mlm=False)
    arguments = transformers.TrainingArguments(**given)
    return transformers.Trainer(model, arguments, collator, rows, rows, **options)


@full
@pytest.mark.parametrize("bf16", [False, True])
def test_stock_trainer_never_builds_the_logits(tmp_path, bf16):
    def builds_logits(model):
        with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
            stock_trainer(model, tmp_path, bf16).train()
        products = [e for e in profiler.events() if e.name in ("aten::mm", "aten::addmm")]
        return any(VOCABULARY in shape for event in products for shape in event.input_shapes)

    plain, patched, report = pair(with_lora(base_model("llama"), task_type="CAUSAL_LM"))
    assert builds_logits(plain)
    assert not builds_logits(patched)
    assert list(report.loss.calls.values()) == [2 * STEPS]


@full
def test_stock_trainer_trains_and_evaluates(tmp_path, ran):
    def outcome(model):
        seen = []

        def metrics(prediction):
            seen.append(torch.tensor(prediction.predictions[prediction.label_ids >= 0]))
            return {}

        trainer = stock_trainer(model, tmp_path, compute_metrics=metrics)
        return trained(trainer), trainer.evaluate()["eval_loss"], *seen

    plain, patched, report = pair(with_lora(base_model("llama"), task_type="CAUSAL_LM"))
    found, expected = outcome(patched), outcome(plain)
    assert_layers_ran_whole(patched, report, ran)
    assert_follows(found[0], expected[0])
    assert found[1] == pytest.approx(expected[1], rel=1e-4)
    assert error(found[2], expected[2]) <= 1e-4


@full
@pytest.mark.parametrize("name", ["finetune_trl", "finetune_qlora"])
def test_playground_fine_tune(name, monkeypatch, capsys):
    if name == "finetune_qlora":
        pytest.importorskip("bitsandbytes")
    folder = Path(__file__).parents[2] / "playground"
    model = runpy.run_path(str(folder / "finetune_trl.py"))["NAME"]
    try:
        transformers.AutoModelForCausalLM.from_pretrained(model)
    except OSError as error:
        pytest.skip(f"{model} is not available: {error}")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr("sys.argv", [name, "5"])
    runpy.run_path(str(folder / f"{name}.py"), run_name="__main__")
    assert "fused 30 of 30 layers whole" in capsys.readouterr().out
