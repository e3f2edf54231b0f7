"""Fine-tunes SmolLM2 in 4 bits with TRL, patched and not, and compares the loss curves.

python playground/finetune_qlora.py [STEPS]
"""

import sys

import torch
from finetune_trl import ON_GPU, compare, fine_tune
from transformers import BitsAndBytesConfig

NF4 = BitsAndBytesConfig(
    load_in_4bit=True,
    bnb_4bit_quant_type="nf4",
    bnb_4bit_use_double_quant=True,
    bnb_4bit_compute_dtype=torch.bfloat16 if ON_GPU else torch.float32,
)

if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    ours, theirs = (fine_tune(steps, patched, quantization_config=NF4) for patched in (True, False))
    compare(ours, theirs)
