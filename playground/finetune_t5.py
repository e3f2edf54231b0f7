"""Fine-tunes t5-small with LoRA and the stock `Trainer`. One line of this is lorawave's."""

import tempfile

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
    set_seed,
)

import lorawave

NAME = "google-t5/t5-small"
THINGS = ["the cat", "my old bicycle", "a cup of tea", "her brother"]
PLACES = ["in the garden", "at the station", "behind the red door", "upstairs"]

if __name__ == "__main__":
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    config = LoraConfig(task_type="SEQ_2_SEQ_LM", r=8, lora_alpha=32, lora_dropout=0.1)
    model = get_peft_model(AutoModelForSeq2SeqLM.from_pretrained(NAME), config)

    report = lorawave.patch(model, strict=True)
    print("With a cold cache, the first step waits for its kernels to compile.")

    # The task: turn a statement into the question that it answers.
    examples = [
        tokenizer(f"ask: {thing} is {place}.", text_target=f"Where is {thing}?")
        for thing in THINGS
        for place in PLACES
    ]
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            max_steps=20,
            per_device_train_batch_size=4,
            learning_rate=3e-3,
            logging_steps=5,
            save_strategy="no",
            report_to="none",
        )
        collator = DataCollatorForSeq2Seq(tokenizer, model)
        trainer = Trainer(model, settings, collator, train_dataset=examples)
        trainer.train()

    print(report)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0] / 2
    prompt = tokenizer("ask: the blue kettle is on the table.", return_tensors="pt")
    answer = model.eval().generate(**prompt.to(model.device), max_new_tokens=12)
    print(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f}.")
    print(tokenizer.decode(answer[0], skip_special_tokens=True))
