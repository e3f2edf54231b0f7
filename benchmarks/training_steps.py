"""Builds one set-up's training step for one of `training.py`'s jobs, and measures it."""

import json
import shutil
import statistics
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile
from training_jobs import Job
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, BitsAndBytesConfig

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
LINEARS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
SECONDS = 1.2  # Long enough for the GPU's clock to settle under the load.


def _base(job: Job, device: str) -> nn.Module:
    auto = AutoModelForSeq2SeqLM if job.is_t5 else AutoModelForCausalLM
    with torch.device(device):
        return auto.from_config(AutoConfig.for_model(**job.config), dtype=DTYPE)


@torch.no_grad()
def _randomise(named: Iterable[tuple[str, nn.Parameter]]) -> None:
    """Values follow from the names, so that all set-ups should get the same loss and gradients."""
    for name, parameter in named:
        random = torch.Generator(parameter.device).manual_seed(zlib.crc32(name.encode()))
        if (state := getattr(parameter, "quant_state", None)) is None:
            parameter.normal_(float("norm" in name or "magnitude" in name), 0.02, generator=random)
            continue
        from bitsandbytes.functional import quantize_4bit

        weight = torch.empty(state.shape, dtype=DTYPE, device=parameter.device)
        weight.normal_(0, 0.02, generator=random)
        codes, found = quantize_4bit(weight, compress_statistics=True, quant_type="nf4")
        parameter.data.copy_(codes)
        vars(state).update(vars(found))


def _save_blank(job: Job, folder: Path) -> None:
    """A checkpoint of zeros, as a sparse file: writing real weights would take longest of all."""
    base, header, size = _base(job, "meta"), {"__metadata__": {"format": "pt"}}, 0
    for name, parameter in base.named_parameters():
        span = [size, size := size + 2 * parameter.numel()]
        header[name] = dict(dtype="BF16", shape=list(parameter.shape), data_offsets=span)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    base.config.architectures = [type(base).__name__]
    base.config.save_pretrained(folder)
    base.generation_config.save_pretrained(folder)
    with open(folder / "model.safetensors", "wb") as file:
        file.truncate(file.write(len(text).to_bytes(8, "little") + text) + size)


def _adapter(job: Job) -> dict[str, Any]:
    return dict(r=16, lora_alpha=16, lora_dropout=job.dropout, use_dora=job.dora)


def _in_four_bits(job: Job) -> nn.Module:
    _save_blank(job, folder := Path("model").absolute())
    options = dict(quant_type="nf4", use_double_quant=True, compute_dtype=DTYPE)
    bits = BitsAndBytesConfig(load_in_4bit=True, **{f"bnb_4bit_{k}": x for k, x in options.items()})
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=DTYPE, device_map=DEVICE, quantization_config=bits
    )


def _unsloth(job: Job, folder: Path) -> nn.Module:
    from unsloth import FastLanguageModel

    checkpointing = dict(use_gradient_checkpointing=job.checkpointing)
    base, _ = FastLanguageModel.from_pretrained(
        str(folder), max_seq_length=job.length, dtype=DTYPE, load_in_4bit=job.nf4, **checkpointing
    )
    _randomise(base.named_parameters())
    model = FastLanguageModel.get_peft_model(
        base, target_modules=LINEARS, **_adapter(job), **checkpointing
    )
    if job.new_tokens:
        FastLanguageModel.for_inference(model)
    else:
        FastLanguageModel.for_training(model, **checkpointing)
    return model


def _peft(job: Job, compiled: bool) -> nn.Module:
    base = _in_four_bits(job) if job.nf4 else _base(job, DEVICE)
    _randomise(base.named_parameters())
    if job.checkpointing:
        base.gradient_checkpointing_enable({"use_reentrant": False})
    if compiled and not job.is_t5:  # Liger gives the loss, and Inductor does the rest.
        from liger_kernel import transformers as liger

        apply = getattr(liger, f"apply_liger_kernel_to_{base.config.model_type}")
        apply(model=base, rope=False, rms_norm=False, swiglu=False)
    targets = "all-linear" if job.is_t5 else LINEARS
    config = LoraConfig(target_modules=targets, **_adapter(job))
    if job.has_experts:
        config.target_modules = set(LINEARS[:4])
        config.target_parameters = ["experts.gate_up_proj", "experts.down_proj"]
    model = get_peft_model(base, config).train()
    if compiled:
        layers = [*base.encoder.block, *base.decoder.block] if job.is_t5 else base.model.layers
        for layer in layers:
            layer.compile(dynamic=False)
    return model


def _training_step(model: nn.Module, job: Job) -> Callable[..., dict[str, float]]:
    _randomise((name, p) for name, p in model.named_parameters() if p.requires_grad)
    random = torch.Generator().manual_seed(0)
    ids = torch.randint(2, model.config.vocab_size, (job.batch, job.length), generator=random)
    inputs = dict(input_ids=ids, labels=ids)
    if job.packed:  # Documents in one row, as TRL packs them.
        sizes = torch.randint(job.length // 256, job.length // 16, (256,), generator=random)
        positions = torch.cat([torch.arange(size) for size in sizes.tolist()])
        inputs["position_ids"] = positions[None, : job.length]
        inputs["labels"] = ids.masked_fill(inputs["position_ids"] == 0, -100)
    inputs = {name: x.to(DEVICE) for name, x in inputs.items()}

    def generation(checked: bool = False) -> dict[str, float]:
        lengths = dict(min_new_tokens=job.new_tokens, max_new_tokens=job.new_tokens)
        prompt = dict(input_ids=(ids := inputs["input_ids"]), attention_mask=torch.ones_like(ids))
        model.generate(**prompt, **lengths, do_sample=False, pad_token_id=0)
        return {}

    if job.new_tokens:
        model.eval()
        return generation

    def step(checked: bool = False) -> dict[str, float]:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU):
            loss = model(**inputs, use_cache=False).loss
        loss.backward()
        found = {}
        if checked:
            grads = [p.grad for p in model.parameters() if p.requires_grad]
            found = dict(loss=loss.item(), gradient=nn.utils.get_total_norm(grads).item())
        model.zero_grad()
        return found

    return step


def _floor_step(job: Job) -> Callable[..., dict[str, float]]:
    """The frozen weights' products, forward and back to their inputs, and causal attention."""
    config = AutoConfig.for_model(**job.config)
    width, inner = config.hidden_size, config.intermediate_size
    heads, shared = config.num_attention_heads, config.num_key_value_heads

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=DEVICE, dtype=DTYPE)

    def linear(inputs: int, outputs: int) -> Callable[[], object]:
        x, weight = random(job.batch * job.length, inputs), random(outputs, inputs)
        return lambda: x @ weight.T @ weight

    qkv = [random(job.batch, n, job.length, width // heads) for n in (heads, shared, shared)]
    qkv = [x.requires_grad_() for x in qkv]

    def attention() -> None:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if ON_GPU else SDPBackend.MATH):
            out = nn.functional.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)
        torch.autograd.grad(out, qkv, out)

    layer = [linear(width, (heads + 2 * shared) * width // heads), linear(width, width)]
    layer += [linear(width, 2 * inner), linear(inner, width), attention]
    parts = [*layer * config.num_hidden_layers, linear(width, config.vocab_size)]

    def step(checked: bool = False) -> dict[str, float]:
        for part in parts:
            part()
        return {}

    return step


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _kernels(step: Callable[[], object]) -> list[tuple[float, int, str]]:
    """Milliseconds, launches and name, longest first. On the CPU these are torch's operators."""
    with profile(activities=[ProfilerActivity.CUDA if ON_GPU else ProfilerActivity.CPU]) as found:
        _seconds(step)
    field = "self_device_time_total" if ON_GPU else "self_cpu_time_total"
    rows = [(getattr(event, field) / 1e3, event.count, event.key) for event in found.key_averages()]
    return sorted((row for row in rows if row[0]), reverse=True)


def measure(
    setup: str,
    job: Job,
    tokenizer: str | None,
    kernels: bool,
    wait: Callable[[], None],
    clock: Callable[[], float],
) -> dict[str, Any]:
    if setup == "unsloth":  # It only loads from files, and wants a tokenizer among them.
        folder = shutil.copytree(tokenizer, Path("model").absolute())
        _save_blank(job, folder)
    elif setup != "floor":
        _base(job, "meta")  # Imports the model's code before memory is set aside.
    if setup == "lorawave":
        import lorawave

    wait()
    if setup == "floor":
        step = _floor_step(job)
    else:
        model = _unsloth(job, folder) if setup == "unsloth" else _peft(job, setup == "liger")
        report = lorawave.patch(model) if setup == "lorawave" else None
        step = _training_step(model, job)
    start, result = clock(), {}
    _seconds(lambda: result.update(step(checked=True)))
    result["first"] = clock() - start
    if setup in ("liger", "unsloth"):
        _seconds(step)  # They may compile again.

    wait()
    times = []
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    while len(times) < 3 or sum(times) < SECONDS:
        times.append(_seconds(step))
    result["ms"] = 1e3 * statistics.median(times[len(times) // 2 :])
    if ON_GPU and setup != "floor":
        result["gib"] = torch.cuda.max_memory_allocated() / 2**30
    if kernels:
        result["kernels"] = _kernels(step)
    if setup == "lorawave" and any(r.unfused for r in (report, report.layers, report.loss)):
        result["note"] = str(report)
    return result
