"""Fine-tunes SmolLM2 on Python's manual with TRL, patched and not, and compares the loss curves.

python playground/finetune_trl.py [STEPS]
"""

import sys
import tempfile
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, PrinterCallback, set_seed
from trl import SFTConfig, SFTTrainer

import lorawave

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_GPU = torch.cuda.is_available()


def fine_tune(steps, patched, **loading):
    """Each step's loss."""
    set_seed(0)
    dtype = "bfloat16" if ON_GPU else "float32"
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype, **loading)
    paragraphs = {" ".join(text.split()) for text in "\n\n".join(topics.values()).split("\n\n")}
    with tempfile.TemporaryDirectory() as folder:
        settings = SFTConfig(
            folder,
            max_steps=steps,
            per_device_train_batch_size=8 if ON_GPU else 1,
            max_length=64,
            pad_to_multiple_of=64,
            packing=True,
            learning_rate=5e-4,
            bf16=ON_GPU,
            logging_steps=1,
            disable_tqdm=True,
            save_strategy="no",
            report_to="none",
        )
        trainer = SFTTrainer(
            model,
            settings,
            train_dataset=Dataset.from_dict({"text": sorted(p for p in paragraphs if len(p) > 60)}),
            peft_config=LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"),
        )
        trainer.remove_callback(PrinterCallback)
        if patched:
            report = lorawave.patch(trainer.model, strict=True)
        trainer.train()
    if patched:
        print(report)
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def compare(ours, theirs):
    print("Mean loss of steps   patched  unpatched")
    for steps in torch.arange(len(ours)).chunk(5):
        span = f"{steps[0] + 1} to {steps[-1] + 1}"
        print(f"{span:>18} {ours[steps].mean():9.4f} {theirs[steps].mean():10.4f}")
    print(f"The largest difference in one step is {(ours - theirs).abs().max():.1e}.")
    assert torch.allclose(ours, theirs, rtol=2e-2 if ON_GPU else 1e-3)


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    compare(fine_tune(steps, patched=True), fine_tune(steps, patched=False))
