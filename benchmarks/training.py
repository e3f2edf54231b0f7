"""Measures a PEFT training step, patched beside unpatched, by wall time and peak memory.

python benchmarks/training.py [--kernels] [--tiny] [WORD ...]

A step is the forward and backward pass of 4 x 2048 tokens through random bf16 weights, with float32
rank-16 adapters and dropout 0.1 on all linears. Words select the models whose names contain one.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from peft import LoraConfig, get_peft_model
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import lorawave

ROUNDS, STEPS = 3, 3


class Row(NamedTuple):
    """`goal` is the least that the unpatched time should be, over the patched."""

    name: str
    goal: float
    kind: str
    settings: dict[str, object]


T5 = dict(d_model=768, d_ff=2048, num_layers=12, num_heads=12, feed_forward_proj="gated-gelu")
LLAMA = dict(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, vocab_size=32000)
ROWS = [
    Row("T5-base shape", 3.0, "t5", T5 | dict(decoder_start_token_id=0)),
    Row(
        "Llama-1B shape", 1.5, "llama", LLAMA | dict(num_attention_heads=32, num_key_value_heads=8)
    ),
]
TINY = {
    "t5": dict(d_model=64, d_ff=128, num_layers=1, num_heads=1),
    "llama": dict(hidden_size=256, intermediate_size=128, num_hidden_layers=1),
}


def build(row: Row, device: str, tiny: bool) -> torch.nn.Module:
    config = AutoConfig.for_model(row.kind, **row.settings | (TINY[row.kind] if tiny else {}))
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    with torch.device(device):
        base = auto.from_config(config, dtype=torch.bfloat16 if device == "cuda" else torch.float32)
    model = get_peft_model(base, LoraConfig(r=16, lora_dropout=0.1, target_modules="all-linear"))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # Zeros would hide a wrong adapter from the check.
            torch.nn.init.normal_(parameter, std=0.01)
    return model


def timed(step: Callable[[], object], device: str) -> tuple[float, float]:
    """Milliseconds, and the MiB that the step takes beyond the weights, which is 0 on the CPU."""
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated() if device == "cuda" else 0, time.perf_counter()
    step()
    if device == "cuda":
        torch.cuda.synchronize()
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else 0
    return 1e3 * (time.perf_counter() - start), (peak - before) / 2**20


def show_kernels(step: Callable[[], object]) -> None:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    events = [event for event in profiler.key_averages() if event.self_device_time_total]
    events.sort(key=lambda event: -event.self_device_time_total)
    total = sum(event.self_device_time_total for event in events) / 1e3
    print(f"    {total:7.2f} ms in {sum(event.count for event in events)} kernels, of which")
    for event in events[:15]:
        name = event.key.replace("at::native::", "").replace("(anonymous namespace)::", "")
        print(f"    {event.self_device_time_total / 1e3:7.2f} ms {event.count:5} x {name[:130]}")


def measure(row: Row, device: str, options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model = build(row, device, options.tiny)
    ids = torch.randint(2, 32000, (2, 32) if options.tiny else (4, 2048), device=device)
    leaves = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def step() -> object:
        return torch.autograd.grad(model(input_ids=ids, labels=ids, use_cache=False).loss, leaves)

    @torch.no_grad()
    def logits() -> torch.Tensor:
        return model.eval()(input_ids=ids[:1], labels=ids[:1], use_cache=False).logits.float()

    # Against float32, the patched model's error must be at most twice the unpatched one's.
    plain, weights = logits(), [parameter.data for parameter in model.parameters()]
    for parameter in model.parameters():
        parameter.data = parameter.data.float()
    exact = logits()
    for parameter, weight in zip(model.parameters(), weights):
        parameter.data = weight
    lorawave.patch(model, strict=True)
    theirs, ours = (((x - exact).norm() / exact.norm()).item() for x in (plain, logits()))
    if not ours <= 2 * theirs + 1e-5:
        raise SystemExit(f"{row.name}: the logits' error is {ours:.1e}; unpatched {theirs:.1e}")
    del plain, exact

    samples = defaultdict(list)
    model.train()
    for patched in (False, True) * ROUNDS:
        lorawave.patch(model, strict=True) if patched else lorawave.unpatch(model)
        step()
        samples[patched] += [timed(step, device) for _ in range(STEPS)]
    (fast, small), (slow, large) = (map(statistics.median, zip(*samples[p])) for p in (True, False))
    memory = f"{small:,.0f} | {large:,.0f} | {small / large:.2f}" if large else "- | - | -"
    times = f"{fast:.1f} | {slow:.1f} | {slow / fast:.2f} | {row.goal}"
    print(f"| {row.name} | {times} | {memory} |", flush=True)
    if options.kernels:
        show_kernels(step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--kernels", action="store_true", help="show the patched step's kernels")
    parser.add_argument("--tiny", action="store_true", help="small models, to try the script out")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and (options.kernels or not options.tiny):
        parser.error("without a GPU, only --tiny runs, and without --kernels")
    machine = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{machine}, torch {torch.__version__}{', tiny models' if options.tiny else ''}\n")
    print("| Training step | Patched, ms | Unpatched, ms | Speed-up | Goal ", end="")
    print("| Patched, MiB | Unpatched, MiB | Ratio |\n" + "|---" * 8 + "|")
    for row in ROWS:
        if any(word in row.name for word in options.words or [""]):
            measure(row, device, options)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
