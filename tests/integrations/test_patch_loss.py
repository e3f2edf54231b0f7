"""A patched model's loss, and its logits, which are computed only for whoever reads them."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from operator_cases import full
from patch_models import (
    VOCABULARY,
    assert_same,
    assert_same_step,
    base_model,
    batch,
    distance,
    pair,
    refuse,
    step,
    transformers,
    with_lora,
)
from torch import nn
from torch.nn import functional

import lorawave as lw
from lorawave import jit
from lorawave.dispatch.plan import Rehearsal
from lorawave.integrations import lazy_logits, logits_recipe, lookahead
from lorawave.integrations.lazy_logits import StaleLogitsError

SMALL = dict(num_hidden_layers=1, num_layers=1, num_decoder_layers=1)


@pytest.fixture
def device():
    """The GPU if there is one. Otherwise the interpreter, on which a variant costs no compile."""
    if torch.cuda.is_available():
        yield "cuda"
    else:
        with lw.emulate("interpreter"):
            yield "cpu"


@pytest.fixture
def reads(monkeypatch):
    """An entry for each time that all the logits were computed."""
    found, values = [], logits_recipe.values
    monkeypatch.setattr(logits_recipe, "values", lambda *x: found.append(1) or values(*x))
    return found


def models(device, kind="llama", lora=None, **settings):
    """A model, its patched copy, that copy's report on its loss, and a batch."""
    model = base_model(kind, **SMALL | settings)
    model = model if lora is False else with_lora(model, **lora or {})
    plain, patched, report = pair(model.to(device), strict=False)
    return plain, patched, report.loss, batch(plain)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def calls(report):
    return sum(report.calls.values())


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("t5", {}),
        ("gemma2", dict(final_logit_softcapping=2.0, attn_logit_softcapping=None)),
        ("granite", dict(logits_scaling=3.0)),
        full("cohere", dict(logit_scale=0.3)),
        *(full(kind, {}) for kind in ("mistral", "qwen2", "qwen3", "gemma3_text", "phi3", "phi")),
        *(full(kind, {}) for kind in ("olmo2", "smollm3", "gpt2", "opt", "mt5", "umt5", "bert")),
        full("mixtral", dict(output_router_logits=True)),
    ],
)
def test_families(device, reads, kind, settings):
    plain, patched, report, inputs = models(device, kind, **settings)
    assert_same_step(plain, patched, inputs)
    assert (calls(report), report.unfused, reads) == (1, {}, [])
    assert_close(patched(**inputs).logits, plain(**inputs).logits)


@pytest.mark.full
def test_a_vision_language_model(device, reads):
    sizes = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.Gemma3Config(
        text_config=sizes | dict(vocab_size=VOCABULARY, num_key_value_heads=1, head_dim=8),
        vision_config=sizes | dict(image_size=8, patch_size=4),
        mm_tokens_per_image=4,
    )
    model = transformers.Gemma3ForConditionalGeneration(config).to(device)
    plain, patched, report = pair(with_lora(model, target_modules=["q_proj"]), strict=False)
    assert_same_step(plain, patched, batch(plain))
    assert (calls(report.loss), reads) == (1, [])


@pytest.mark.parametrize(
    ("kind", "lora", "settings"),
    [
        ("llama", False, dict(tie_word_embeddings=True)),
        ("llama", dict(target_modules=["q_proj", "lm_head"]), {}),
        full("llama", dict(modules_to_save=["lm_head"]), {}),
        full("phi", False, {}),
        full("phi", dict(target_modules=["lm_head"], lora_bias=True), {}),
    ],
    ids=["tied", "adapted", "saved", "biased", "adapted with biases"],
)
def test_heads(device, reads, kind, lora, settings):
    plain, patched, report, inputs = models(device, kind, lora, **settings)
    assert_same_step(plain, patched, inputs)
    assert (calls(report), report.unfused, reads) == (1, {}, [])
    for model in (plain, patched):
        model.zero_grad()
        outputs = model(**inputs)
        (outputs.loss + outputs.logits.logsumexp(-1).square().mean()).backward()
    assert_same(gradients(patched), gradients(plain))


def test_an_adapter_on_the_head_that_comes_after_the_patch(device, reads):
    plain, patched, report, inputs = models(device, lora=False)
    plain, patched = (
        torch.manual_seed(1) and with_lora(x, target_modules=["lm_head"]) for x in (plain, patched)
    )
    assert_same_step(plain, patched, inputs)
    assert (calls(report), reads) == (1, [])


def test_the_losses_keywords(device, reads):
    plain, patched, report, inputs = models(device)
    assert_same_step(plain, patched, inputs | dict(num_items_in_batch=torch.tensor(7)))
    last = dict(logits_to_keep=4, shift_labels=inputs["labels"][:, :4].contiguous())
    assert_same_step(plain, patched, inputs | last)
    assert (calls(report), reads) == (2, [])


@pytest.mark.parametrize("prompts", [1, 2])
def test_a_frozen_head_takes_the_last_tokens_in_a_plain_product(prompts):
    plain, patched, _ = pair(base_model("llama", **SMALL).requires_grad_(False))
    x = torch.randn(prompts, 5, plain.config.hidden_size)[:, -1:]
    with torch.profiler.profile() as profile:
        logits = patched.lm_head(x)
    assert {x.name for x in profile.events() if x.name.endswith("mm")} == {"aten::mm"}
    torch.testing.assert_close(logits, plain.lm_head(x))


@pytest.mark.parametrize("kind", ["llama", full("t5")])
@pytest.mark.parametrize("autocast", [True, full(False)])
def test_16_bits(device, reads, kind, autocast):
    plain, patched, _, inputs = models(device, kind)
    exact = step(copy.deepcopy(plain).double(), inputs)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        both = [x if autocast else x.bfloat16() for x in (plain, patched)]
        expected, found = (step(x, inputs) for x in both)
        assert not reads
        outputs = [x(**inputs) for x in both]
    assert found["loss"].dtype == expected["loss"].dtype
    assert distance(found, exact) <= 2 * distance(expected, exact)
    assert outputs[1].logits.detach().dtype == outputs[1].logits.dtype == outputs[0].logits.dtype


def saved_and_loaded(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def edited(logits):
    wide, rows = logits * 2, logits.view(-1, VOCABULARY)
    logits[:, :, 3] = 0
    return torch.stack([wide, rows.view_as(logits), logits])


READERS = {
    "detach": lambda x: x.detach(),
    "data": lambda x: x.data + 0,
    "numpy": lambda x: torch.from_numpy(x.detach().cpu().numpy()),
    "list": lambda x: torch.tensor(x.tolist()),
    "shape of repr": lambda x: torch.tensor(repr(x).count("[")),
    "save": saved_and_loaded,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "slices": lambda x: x[..., :-1, :].contiguous().float()[1:, :, 5:9],
    "mask": lambda x: x[torch.arange(26, device=x.device).view(2, 13) % 3 == 0],
    "cat": lambda x: torch.cat([x, x.double().float()]),
    "transpose in place": lambda x: x.transpose_(0, 1).unsqueeze_(0),
    "edit": edited,
    "inference": torch.inference_mode()(lambda x: x.float()[0].argmax(-1)),
    "operator": lambda x: lw.ops.lora_linear(
        x, *(x.new_ones(n) for n in ((2, 50), (1, 50), (2, 1)))
    ),
}


def test_readers_get_the_logits(device):
    plain, patched, _, inputs = models(device)
    for name, reader in READERS.items():
        expected, found = (reader(model(**inputs).logits) for model in (plain, patched))
        assert (found.shape, found.requires_grad) == (expected.shape, expected.requires_grad), name
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3, msg=name)


def retained(outputs):
    outputs.logits.retain_grad()
    outputs.loss.backward()
    return outputs.logits.grad


def hooked(outputs):
    seen = []
    outputs.logits.register_hook(lambda grad: seen.append(grad) or 2 * grad)
    outputs.loss.backward()
    return seen[0]


def asked(outputs):
    (grad,) = torch.autograd.grad(outputs.loss, outputs.logits, retain_graph=True)
    outputs.loss.backward()
    return grad


def edited_first(outputs):
    (outputs.loss + outputs.logits.mul_(2).square().mean()).backward()
    return outputs.logits


@pytest.mark.parametrize("use", [retained, hooked, asked, edited_first])
def test_the_logits_own_gradient(device, use):
    plain, patched, _, inputs = models(device, "gemma2", attn_logit_softcapping=None)
    assert_close(use(patched(**inputs)), use(plain(**inputs)))
    assert_same(gradients(patched), gradients(plain))


def test_logits_that_are_read_after_the_head_has_trained(device):
    plain, patched, _, inputs = models(device, lora=False)
    found = []
    for model in (plain, patched):
        found.append(outputs := model(**inputs))
        outputs.loss.backward()
        for parameter in model.parameters():
            parameter.data -= parameter.grad
    assert_close(found[1].logits, found[0].logits)


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w[3, 5].add_(1),
        lambda w: w.data[3, 5].add_(1),
        lambda w: w.data[:, 4:].copy_(w.data[:, 4:].roll(4, 1)),
    ],
)
def test_logits_of_a_frozen_head_that_has_changed_are_refused(device, change):
    _, patched, _, inputs = models(device)
    logits = patched(**inputs).logits
    change(patched.get_output_embeddings().weight)
    with pytest.raises(StaleLogitsError, match="changed since the forward pass"):
        logits.sum()


def test_a_kept_loss_holds_no_hidden_state(device):
    _, patched, _, inputs = models(device, "gemma2")
    seen = []
    head = patched.get_output_embeddings()
    head.register_forward_pre_hook(lambda _, x: seen.append(weakref.ref(x[0].untyped_storage())))
    patched(**inputs).loss.backward()
    gc.disable()
    try:
        (loss := patched(**inputs).loss).backward()
        assert loss.isfinite()
        assert seen[-1]() is None
    finally:
        gc.enable()


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x)
    backward = staticmethod(lambda _, grad: -grad)


@pytest.mark.parametrize(
    ("hook", "reason"),
    [
        (lambda x: None, None),
        (lambda x: torch.tanh(x * 3) / 2, None),
        (lambda x: x.clone().add_(x.new_tensor(range(VOCABULARY))), "aten.add_.Tensor read"),
        (lambda x: x * -1, "aten.mul.Tensor read"),
        (lambda x: x.tanh().tanh(), "capped twice"),
        (Reversed.apply, "autograd function"),
    ],
)
def test_a_hook_that_changes_the_logits(device, hook, reason):
    plain, patched, report, inputs = models(device)
    for model in (plain, patched):
        model.get_output_embeddings().register_forward_hook(lambda _, __, x: hook(x))
    assert_same_step(plain, patched, inputs)
    assert calls(report) == (reason is None)
    assert [reason in x for x in report.unfused.values()] == [True] * (reason is not None)


def test_a_backward_hook_on_the_head(device):
    plain, patched, report, inputs = models(device)
    seen = []
    for model in (plain, patched):
        model.get_output_embeddings().register_full_backward_hook(lambda *x: seen.append(x[2][0]))
        step(model, inputs)
    assert_close(*seen)
    assert "backward hook" in str(report)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_loss_function_of_ones_own(device, smoothing):
    def loss(logits, labels, **_):
        rows, targets = logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        each = functional.cross_entropy(rows, targets, reduction="none", label_smoothing=smoothing)
        return each.square().sum()

    plain, patched, report, inputs = models(device)
    plain.get_base_model().loss_function = patched.get_base_model().loss_function = loss
    assert_same_step(plain, patched, inputs)
    assert calls(report) == (not smoothing)
    assert ("label smoothing" in str(report)) == bool(smoothing)


def test_evaluation(device, reads):
    plain, patched, report, inputs = models(device)
    with torch.no_grad():
        found, expected = patched(**inputs), plain(**inputs)
    assert (calls(report), reads) == (1, [])
    assert_close([found.loss, found.logits], [expected.loss, expected.logits])
    with torch.inference_mode():
        assert_close(patched(**inputs).loss, expected.loss)
    assert type(patched(inputs["input_ids"]).logits) is torch.Tensor


def test_a_kernel_that_does_not_fit(device, monkeypatch):
    plain, patched, report, inputs = models(device)
    refuse(monkeypatch, lazy_logits, "head_loss", "It is too large.")
    assert_same_step(plain, patched, inputs)
    assert list(report.unfused.values()) == ["It is too large"]


def test_copies_and_unpatch(device):
    plain, patched, report, inputs = models(device, lora=False)
    for twin in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert type(twin(**inputs).logits) is lazy_logits.LazyLogits
    lw.unpatch(patched)
    assert type(patched.lm_head) is nn.Linear
    assert vars(patched.lm_head).keys() == vars(plain.lm_head).keys()
    assert calls(report) == 0


@pytest.mark.full
def test_torch_compile_keeps_the_models_own_loss(device):
    plain, patched, _, inputs = models(device)
    compiled = torch.compile(patched, backend="aot_eager")
    assert_close(compiled(**inputs).loss, plain(**inputs).loss)
    mean = torch.compile(lambda x: x.softmax(-1).square().mean(), backend="aot_eager")
    assert_close(mean(patched(**inputs).logits), mean(plain(**inputs).logits))


@pytest.mark.full
def test_the_stock_trainer_reads_logits_only_for_metrics(device, reads, tmp_path):
    _, patched, report, inputs = models(device)
    rows = [{name: x[n].cpu() for name, x in inputs.items()} for n in range(2)]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, bf16=True, use_cpu=device == "cpu", save_strategy="no", report_to=[]
    )
    trainer = transformers.Trainer(patched, arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    trainer.evaluate()
    assert (calls(report), reads) == (3, [])
    assert trainer.predict(rows).predictions.shape == (2, 13, VOCABULARY)


@pytest.mark.full
def test_the_look_ahead_rehearses_the_loss(monkeypatch):
    rehearsed = set()

    def rehearse(call, backward):
        with torch.set_grad_enabled(backward), jit.intercepted(rehearsal := Rehearsal()):
            call()
        rehearsed.update(rehearsal.kernels)
        return True

    monkeypatch.setattr(lookahead.jobs, "cores", lambda: 16)
    monkeypatch.setattr(lookahead, "rehearse", rehearse)
    _, patched, _, inputs = models("cpu")
    with lw.emulate("interpreter") as launched:
        step(patched, inputs)
    used = {kernel for kernel in launched if kernel.name.startswith("loss_")}
    assert "loss_product" in {kernel.name for kernel in used}
    assert used <= rehearsed
