"""`generate` on the CPU, patched beside unpatched: the prompt's time, and that of each later token.

The model has Llama's proportions, few layers and words, and an adapter on every linear layer.
"""

import argparse
import copy
import itertools
import tempfile
import time
from collections.abc import Callable

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn

import lorawave

WEIGHTS = ["float32", "bfloat16", "nf4-bfloat16", "nf4-float32"]
WORDS, NEW_TOKENS = 1024, 5


def adapted(weights: str, width: int, layers: int) -> nn.Module:
    stored, _, name = weights.rpartition("-")
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=width,
        intermediate_size=width * 7 // 128 * 64,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=next(
            n for n in range(max(width // 256, 1), width) if width // 64 % n == 0
        ),
    )
    auto, dtype = transformers.AutoModelForCausalLM, getattr(torch, name)
    base = auto.from_config(config, dtype=dtype)
    if stored:
        options = dict(quant_type=stored, use_double_quant=True, compute_dtype=dtype)
        options = {f"bnb_4bit_{key}": x for key, x in options.items()}
        bits = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
        with tempfile.TemporaryDirectory() as folder:
            base.save_pretrained(folder)
            base = auto.from_pretrained(
                folder, dtype=dtype, device_map="cpu", quantization_config=bits
            )
    return get_peft_model(base, LoraConfig(r=16, target_modules="all-linear")).eval()


def times(model: nn.Module, ids: Tensor, clock: Callable[[], float]) -> Tensor:
    """The milliseconds of the prompt, and of the quickest token after it."""
    stamps = [clock()]

    def stamp(_: Tensor, scores: Tensor) -> Tensor:
        stamps.append(clock())
        return scores

    lengths = dict(min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, pad_token_id=0)
    prompt = dict(input_ids=ids, attention_mask=torch.ones_like(ids))
    model.generate(**prompt, **lengths, do_sample=False, logits_processor=[stamp])
    first, *later = (1e3 * (b - a) for a, b in itertools.pairwise(stamps))
    return torch.tensor([first, min(later)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", nargs="+", default=WEIGHTS)
    parser.add_argument("--widths", nargs="+", type=int, default=[576, 2048])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8, 16])
    parser.add_argument("--prompt", type=int, default=32, help="tokens in each sequence")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1, help="one is timed by its CPU time")
    given = parser.parse_args()
    torch.set_num_threads(given.threads)
    transformers.logging.disable_progress_bar()
    clock = time.thread_time if given.threads == 1 else time.perf_counter
    columns = (f"{part}, ms | Unpatched | Ratio" for part in ("Prompt", "Token"))
    print(f"| Weights | Width | Batch | {' | '.join(columns)} |")
    print("|---" * 9 + "|")
    for weights, width in itertools.product(given.weights, given.widths):
        patched = copy.deepcopy(plain := adapted(weights, width, given.layers))
        lorawave.patch(patched)
        for batch in given.batches:
            ids = torch.randint(2, WORDS, (batch, given.prompt))
            runs = [times(x, ids, clock) for x in [patched, plain] * (given.repeats + 1)]
            best = torch.stack(runs[2:]).view(-1, 2, 2).amin(0).T.tolist()
            cells = (f"{ours:.1f} | {theirs:.1f} | {ours / theirs:.2f}" for ours, theirs in best)
            print(f"| {weights} | {width} | {batch} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
