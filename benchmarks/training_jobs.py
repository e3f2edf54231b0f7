"""What `training.py` measures, and the goals that it holds lorawave to."""

from typing import Any, NamedTuple

SETUPS = {
    "floor": "Floor",
    "peft": "PEFT",
    "liger": "Liger + compile",
    "unsloth": "Unsloth",
    "lorawave": "lorawave",
}
PEERS = ("peft", "liger", "unsloth")


def _decoder(kind: str, *sizes: int, tied: bool = True) -> dict[str, Any]:
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
    named = dict(zip([*names.split(), "num_key_value_heads"], sizes))
    return dict(model_type=kind, tie_word_embeddings=tied, max_position_embeddings=16384, **named)


LLAMA_1B = _decoder("llama", 128256, 2048, 8192, 16, 32, 8)
LLAMA_8B = _decoder("llama", 128256, 4096, 14336, 32, 32, 8, tied=False)
QWEN = _decoder("qwen2", 151936, 896, 4864, 24, 14, 2)
MOE = _decoder("qwen3_moe", 151936, 2048, 6144, 6, 32, 4, tied=False)
MOE |= dict(head_dim=128, moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8)
T5 = dict(
    model_type="t5", d_model=768, d_ff=3072, num_layers=12, num_heads=12, decoder_start_token_id=0
)


class Job(NamedTuple):
    """`gib` is about what PEFT and the others take. It only decides what may run side by side."""

    title: str
    config: dict[str, Any]
    batch: int
    length: int
    gib: tuple[int, int]
    dropout: float = 0.0
    checkpointing: bool = False
    packed: bool = False
    nf4: bool = False
    dora: bool = False
    new_tokens: int = 0  # If so, it generates them in place of a training step.

    @property
    def is_t5(self) -> bool:
        return self.config["model_type"] == "t5"

    @property
    def has_experts(self) -> bool:
        return "num_experts" in self.config

    @property
    def is_variant(self) -> bool:
        return bool(self.dropout or self.checkpointing or self.nf4 or self.dora or self.new_tokens)

    def suits(self, setup: str) -> bool:
        if setup == "floor":
            return not (self.is_t5 or self.has_experts or self.is_variant)
        if setup == "liger":  # Its layers would compile again for every token.
            return not self.new_tokens
        return not (setup == "unsloth" and self.is_t5)

    def memory(self, setup: str) -> int:
        if setup == "floor":
            return 5
        if setup == "liger" and self.is_t5:  # Compiled attention still holds its scores.
            return self.gib[0] * 2 // 3
        return self.gib[setup != "peft"]

    def tiny(self) -> "Job":
        sizes = _decoder(self.config["model_type"], 500, 128, 192, 2, 2, 1)
        if self.is_t5:
            sizes = dict(vocab_size=500, d_model=64, d_ff=128, num_layers=1, num_heads=1)
            sizes["dropout_rate"] = 0.0
        if self.has_experts:
            sizes |= dict(head_dim=64, moe_intermediate_size=32, num_experts=16)
        lengths = dict(length=self.length // 32, new_tokens=self.new_tokens // 16)
        return self._replace(config=self.config | sizes, **lengths)


JOBS = {
    "1b": Job("Llama-1B, 4 x 2048", LLAMA_1B, 4, 2048, (32, 14)),
    "8b": Job("Llama-8B, 2 x 2048", LLAMA_8B, 2, 2048, (51, 35)),
    "1b-short": Job("Llama-1B, 2 x 512", LLAMA_1B, 2, 512, (7, 5)),
    "qwen": Job("Qwen2-0.5B, 4 x 1024", QWEN, 4, 1024, (16, 7)),
    "t5": Job("T5-base, 4 x 2048", T5, 4, 2048, (57, 13)),
    "t5-short": Job("T5-base, 16 x 512", T5, 16, 512, (26, 13)),
    "moe": Job("Qwen3-MoE, 6 layers, 2 x 2048", MOE, 2, 2048, (30, 15)),
    "1b-dropout": Job("Llama-1B, 4 x 2048, dropout", LLAMA_1B, 4, 2048, (36, 17), dropout=0.05),
    "8b-nf4": Job("Llama-8B in NF4, 2 x 2048", LLAMA_8B, 2, 2048, (45, 27), nf4=True),
    "1b-dora": Job("Llama-1B, 4 x 2048, DoRA", LLAMA_1B, 4, 2048, (44, 24), dora=True),
    "1b-generate": Job(
        "Llama-1B, 8 x 1024, 64 new tokens", LLAMA_1B, 8, 1024, (8, 8), new_tokens=64
    ),
    "1b-checkpoint": Job(
        "Llama-1B, 4 x 2048, checkpointing", LLAMA_1B, 4, 2048, (19, 7), checkpointing=True
    ),
    "1b-packed": Job(
        "Llama-1B, 1 x 16384, packed", LLAMA_1B, 1, 16384, (33, 9), checkpointing=True, packed=True
    ),
}


class Goal(NamedTuple):
    """lorawave's figure for `job` is at most `factor` times the least of the `others`'."""

    job: str
    figure: str
    factor: float
    others: tuple[str, ...]
    others_job: str = ""


GOALS = [
    Goal("1b", "ms", 1.2, ("floor",)),
    Goal("8b", "ms", 1.15, ("floor",)),
    Goal("1b-short", "ms", 0.4, ("unsloth",)),
    *(Goal(job, "gib", 1, ("unsloth",)) for job in ("1b", "8b", "1b-short")),
    Goal("qwen", "ms", 0.5, PEERS),
    Goal("t5", "ms", 0.33, ("peft", "liger")),
    Goal("t5-short", "ms", 0.35, ("peft",)),
    Goal("moe", "ms", 0.85, PEERS),
    Goal("moe", "gib", 1, ("unsloth",)),
    Goal("8b-nf4", "ms", 0.85, ("unsloth",)),
    Goal("1b-dora", "ms", 0.8, PEERS),
    Goal("1b-generate", "ms", 0.6, ("peft", "unsloth")),
    *(Goal(job, "gib", 1, ("unsloth",)) for job in ("8b-nf4", "1b-dora", "1b-generate")),
    Goal("1b-packed", "ms", 0.5, PEERS),
    Goal("1b-dropout", "ms", 1.05, ("lorawave",), "1b"),
    Goal("1b-checkpoint", "ms", 1, ("unsloth",)),
]
