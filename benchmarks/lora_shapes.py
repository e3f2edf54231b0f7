"""LoRA at the shapes that users bring, and at random ones, beside the same in plain torch."""

import random
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import checks
import torch
from measure import BRIEF_TIME, Result, Row
from workloads import Workload, _step

from lorawave import ops, reference

FROZEN, PLAIN = "frozen linear", "plain torch LoRA"
RANDOM = "random LoRA shapes"
_DECODING = 16  # Up to so many tokens there is no backward pass.


class Case(NamedTuple):
    tokens: int
    features: int
    outputs: int
    rank: int
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        step = "with backward" if self.tokens > _DECODING else "forward"
        return f"{self.tokens}x{self.features}x{self.outputs}, rank {self.rank}, {step}"

    def tiny(self) -> "Case":
        widths = (16 + n // 512 for n in (self.features, self.outputs))
        return Case(min(self.tokens, 40), *widths, min(self.rank, 12), torch.float32)


def workload(device: str, case: Case, peers: Sequence[str]) -> Workload:
    """Adapters are float32, as PEFT keeps them. A CPU runs it tiny."""
    tokens, features, outputs, rank, dtype = case if device == "cuda" else case.tiny()

    def drawn(rows: int, columns: int) -> torch.Tensor:
        return torch.randn(rows, columns, device=device) / columns**0.5

    x, weight = drawn(tokens, features).to(dtype), drawn(outputs, features).to(dtype)
    a, b, backward = drawn(rank, features), drawn(outputs, rank), tokens > _DECODING
    leaves, given = [each.requires_grad_() for each in (x, a, b)], (x, weight, a, b)

    def plain() -> torch.Tensor:
        return torch.addmm(x @ weight.T, x @ a.to(dtype).T, b.to(dtype).T)

    def check() -> tuple[torch.Tensor, torch.Tensor]:
        return ops.lora_linear(*given), reference.lora_linear(*(t.float() for t in given))

    known = {
        FROZEN: _step(lambda: x @ weight.T, [x], backward),
        PLAIN: _step(plain, leaves, backward),
    }
    ours = _step(partial(ops.lora_linear, *given), leaves, backward)
    gradients = partial(checks.lora, *given, 0.0) if backward else None
    return Workload({"lorawave": ours} | {name: known[name] for name in peers}, check, gradients)


def _row(name: str, goal: float, case: Case, peers: Sequence[str] = (FROZEN, PLAIN)) -> Row:
    return Row("cuda", f"lora-{name}: {case}", goal, partial(workload, case=case, peers=peers))


ROWS = [
    _row("decode", 1.4, Case(1, 4096, 4096, 16)),
    _row("256-tokens", 1.35, Case(256, 14336, 4096, 16)),
    _row("1k-tokens", 1.3, Case(1024, 4096, 4096, 16)),
    _row("kv", 1.3, Case(4096, 4096, 1024, 16)),
    _row("r256", 1.35, Case(4096, 4096, 4096, 256)),
    _row("float32", 1.0, Case(4096, 1024, 1024, 16, torch.float32), (PLAIN, FROZEN)),
]


def _drawn(chance: random.Random) -> Case:
    """Sizes are uniform in their logarithm, and half are powers of two. Widths are whole heads."""

    def size(low: int, high: int, unit: int) -> int:
        between = unit * round(2 ** chance.uniform(low, high) / unit)
        return chance.choice([between, 1 << chance.randint(low, high)])

    return Case(size(0, 15, 1), size(9, 14, 64), size(9, 14, 64), size(2, 8, 4))


def random_rows(seed: int, count: int = 100) -> Iterator[Row]:
    chance = random.Random(seed)
    for n in range(count):
        make = partial(workload, case=(case := _drawn(chance)), peers=[PLAIN])
        yield Row("cuda", f"random LoRA {n:02}: {case}", 1.0, make, BRIEF_TIME, RANDOM)


def summary(results: Sequence[Result]) -> str:
    timed = sorted((x for x in results if x.series == RANDOM and x.ratio), key=lambda x: -x.ratio)
    slower = [x for x in timed if x.ratio > 1]
    lines = [f"Slower than {PLAIN} in {len(slower)} of {len(timed)} shapes, at most 0:"]
    return "\n".join(lines + [f"  {x.ratio:.2f}  {x.name}" for x in slower or timed[:1]])
