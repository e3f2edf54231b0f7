"""Measures a patched model's first training step, for which every kernel has to compile.

python benchmarks/first_step.py [WORD ...]

Each model gets a fresh process and empty caches, lorawave's and the driver's. It has random bf16
weights and float32 rank-16 adapters on all linears, and runs under autocast.
"""

import multiprocessing
import os
import sys
import tempfile
import time

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import lorawave

QWEN = dict(hidden_size=896, intermediate_size=4864, num_hidden_layers=24, tie_word_embeddings=True)
T5 = dict(d_model=768, d_ff=3072, num_layers=12, num_heads=12, decoder_start_token_id=0)
MODELS = {
    "Qwen2-0.5B": ("qwen2", QWEN | dict(num_attention_heads=14, num_key_value_heads=2), 1024),
    "T5-base": ("t5", T5, 2048),
}


def measure(name: str) -> None:
    kind, settings, length = MODELS[name]
    config = AutoConfig.for_model(kind, **settings)
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    with torch.device("cuda"):
        base = auto.from_config(config, dtype=torch.bfloat16)
    model = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear")).train()
    lorawave.patch(model, strict=True)
    ids, seconds = torch.randint(2, 32000, (4, length), device="cuda"), []
    for _ in range(2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    print(f"| {name}, 4 x {length} | {seconds[0]:.1f} | {seconds[1]:.2f} |", flush=True)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU")
    print(
        f"{os.cpu_count()} cores\n\n| Model | First step, s | Second, s |\n|---|---|---|",
        flush=True,
    )
    for name in MODELS:
        if any(word in name for word in sys.argv[1:] or [""]):
            with tempfile.TemporaryDirectory() as folder:
                os.environ.update(LORAWAVE_CACHE_DIR=f"{folder}/own", CUDA_CACHE_PATH=folder)
                process = multiprocessing.get_context("spawn").Process(target=measure, args=[name])
                process.start()
                process.join()
            if process.exitcode:
                sys.exit(f"{name} failed")


if __name__ == "__main__":
    main()
