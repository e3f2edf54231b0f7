"""Runs the operators against torch: the cases behind `lorawave check`, and the rule that judges.

Against the float64 twin, an operator's error may be twice that of the twin at the operator's own
precision, plus a floor for results that torch happens to get exactly.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import lorawave as lw
from lorawave import ops, reference
from lorawave.dispatch import poisoned
from lorawave.ops.packed import Packing

# Times the result's largest magnitude. For 16 bits it is one rounding; in float32 the order of a
# sum and a GPU's exponential are worth a few.
_FLOORS = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11, torch.float32: 2.0**-20}


@dataclass(frozen=True)
class Case:
    """`call(library, **inputs())` runs with `ops` and with `reference` as the library.

    `inputs` gives CPU tensors. The first sets the precision, and floats not named in `frozen` get
    a gradient. `deterministic` asks torch for that mode, in which sums take other kernels.
    """

    name: str
    inputs: Callable[[], Mapping[str, Tensor]]
    call: Callable[..., Any]
    frozen: tuple[str, ...] = ()
    deterministic: bool = False


@dataclass(frozen=True)
class Row:
    """The largest error in one output or gradient, and the most that it may be."""

    name: str
    error: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed


def run(case: Case, device: torch.device | str) -> list[Row]:
    """One row for each output and each gradient."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        inputs = {name: tensor.to(device) for name, tensor in case.inputs().items()}
    precision = next(iter(inputs.values())).dtype
    with deterministic(case.deterministic), poisoned():
        found = _results(case, ops, inputs, precision)
    plain = _results(case, reference, inputs, precision)
    doubles = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    rows = []
    for name, exact in _results(case, reference, doubles, precision).items():
        floor = _FLOORS.get(precision, 0.0) * _largest(exact[exact.abs() < 1e30])
        alike = (found[name].shape, found[name].dtype) == (exact.shape, plain[name].dtype)
        error = _error(found[name], exact) if alike else math.inf
        allowed = 2 * _error(plain[name], exact) + floor
        rows.append(Row(name, error, allowed if math.isfinite(allowed) else floor))
    return rows


@contextlib.contextmanager
def deterministic(enabled: bool = True) -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(enabled)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before, warn_only=warn_only)


def _results(
    case: Case, library: ModuleType, inputs: Mapping[str, Tensor], precision: torch.dtype
) -> dict[str, Tensor]:
    trained = {
        name: x.detach().requires_grad_()
        for name, x in inputs.items()
        if x.is_floating_point() and name not in case.frozen
    }
    with torch.enable_grad():
        result = case.call(library, **{**inputs, **trained})
    outputs = result if isinstance(result, tuple) else (result,)
    found = dict(zip(("output", "lse"), outputs))
    if trained:
        generator = torch.Generator().manual_seed(1)
        seeds = [torch.randn(y.shape, generator=generator).to(precision).to(y) for y in outputs]
        grads = torch.autograd.grad(outputs, list(trained.values()), seeds, materialize_grads=True)
        found |= {f"{name}.grad": grad for name, grad in zip(trained, grads)}
    return {name: x.detach() for name, x in found.items()}


def _largest(x: Tensor) -> float:
    return x.double().abs().max().item() if x.numel() else 0.0


def _error(found: Tensor, exact: Tensor) -> float:
    """Equal infinities agree. A NaN gives NaN, which passes no comparison."""
    return _largest(torch.where(found == exact, 0, found.double() - exact.double()))


def _lora(
    tokens: tuple[int, ...], features: int, outputs: int, rank: int, dtype: torch.dtype
) -> dict[str, Tensor]:
    return {
        "x": torch.randn(*tokens, features).to(dtype),
        "weight": (torch.randn(outputs, features) / features**0.5).to(dtype),
        "lora_a": torch.randn(rank, features) / features**0.5,
        "lora_b": torch.randn(outputs, rank) / rank**0.5,
    }


def _heads(
    heads: tuple[int, int], lengths: tuple[int, int], size: int, dtype: torch.dtype, batch: int = 1
) -> dict[str, Tensor]:
    return {
        "q": torch.randn(batch, heads[0], lengths[0], size).to(dtype),
        "k": torch.randn(batch, heads[1], lengths[1], size).to(dtype),
        "v": torch.randn(batch, heads[1], lengths[1], size).to(dtype),
    }


def _adapted_weight(rows: int, columns: int) -> dict[str, Tensor]:
    """W + B A fits bf16 exactly, so that the float64 twin chooses the same levels."""
    return {
        "input_": (torch.randint(-96, 97, (rows, columns)) / 64).bfloat16(),
        "A": (torch.randint(-2, 3, (16, columns)) / 8).bfloat16(),
        "B": (torch.randint(-2, 3, (rows, 16)) / 8).bfloat16(),
    }


def _qkv(library: ModuleType, x: Tensor, weight: Tensor, bias: Tensor, **lora: Tensor) -> Tensor:
    a, b = lora["lora_a"], lora["lora_b"]
    adapters = ops.Lora(a, b[:96], 2.0, 0.1, 7), None, ops.Lora(a[:8], b[144:, :8], 0.5, 0.2, 8)
    return torch.cat(library.fused_qkv_projection(x, weight, bias, 2, 1, 48, lora=adapters), 1)


def _mixture(tokens: int, count: int, width: int, inner: int) -> dict[str, Tensor]:
    shares, ids = torch.randn(tokens, count).softmax(1).topk(2)
    found = {"x": torch.randn(tokens, width).bfloat16(), "ids": ids, "shares": shares}
    for name, (outputs, features) in (("first", (2 * inner, width)), ("last", (width, inner))):
        found[name] = (torch.randn(count, outputs, features) / features**0.5).bfloat16()
    return found | {"a": torch.randn(count, 8, inner) / 6, "b": torch.randn(count, width, 8) / 3}


def _experts(library: ModuleType, first: Tensor, last: Tensor, **x: Tensor) -> Tensor:
    layers = ops.Experts(first), ops.Experts(last, a=x["a"], b=x["b"], scaling=2.0)
    return library.routed_experts(x["x"], x["ids"], x["shares"], *layers)


def _four_bit(library: ModuleType, codes: Tensor, scales: Tensor, **x: Tensor) -> Tensor:
    shape, table = x.pop("weight").shape, x.pop("table")
    weight = ops.PackedWeight(codes, Packing("four_bit", tuple(shape), (64,), scales, table))
    return library.lora_linear(weight=weight, **x)


def _soft_cap(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
    return 5 * lw.tanh(score / 5)


def cases() -> list[Case]:
    """Ragged sizes, and few enough variants that an emulated target gets through in minutes."""
    return [
        Case(
            "LoRA, bf16, rank 16, dropout",
            lambda: _lora((3, 99), 200, 136, 16, torch.bfloat16),
            lambda library, **x: library.lora_linear(**x, scaling=2.0, dropout_p=0.1, seed=7),
            frozen=("weight",),
        ),
        Case(
            "LoRA, f32, rank 3, trained base",
            lambda: _lora((33,), 70, 65, 3, torch.float32) | {"bias": torch.randn(65)},
            lambda library, **x: library.lora_linear(**x, scaling=0.5),
            frozen=("lora_a", "lora_b"),
        ),
        Case(
            "attention, bf16, causal, T5 bias",
            lambda: _heads((2, 1), (300, 300), 64, torch.bfloat16) | {"table": torch.randn(32, 2)},
            lambda library, table, **x: library.attention(**x, bias=ops.T5Bias(table), causal=True),
        ),
        Case(
            "attention, f16, dense bias, padding, dropout",
            lambda: (
                _heads((2, 2), (70, 133), 40, torch.float16, batch=2)
                | {"bias": torch.randn(1, 2, 70, 133), "key_mask": torch.rand(2, 133) < 0.8}
            ),
            lambda library, **x: library.attention(**x, dropout_p=0.2, seed=7),
        ),
        Case(
            "attention, f32, window, relative bias, soft cap",
            lambda: _heads((2, 2), (45, 150), 16, torch.float32) | {"table": torch.randn(2, 21)},
            lambda library, table, **x: library.attention(
                **x,
                bias=ops.RelativeBias(table, min_distance=-5),
                window=(40, 9),
                query_offset=100,
                score_mod=_soft_cap,
                return_lse=True,
            ),
            deterministic=True,
        ),
        Case(
            "symmetric int4, bf16, groups of 64",
            lambda: _adapted_weight(70, 192) | {"scale": torch.randn(70, 3, 1)},
            lambda library, **x: library.symmetric_quantize_lora(
                **x, input_shape=(70, 3, 64), level_low=-8, level_high=7, levels=16, eps=1e-16
            ),
            frozen=("A", "B"),
        ),
        Case(
            "asymmetric int8, bf16, by row",
            lambda: (
                _adapted_weight(33, 70) | {"low": -torch.rand(33, 1), "span": 1 + torch.rand(33, 1)}
            ),
            lambda library, input_, **x: library.asymmetric_quantize_lora(
                input_, (33, 70), *x.values(), 0, 255, 256, 1e-16
            ),
            frozen=("input_", "A", "B", "low", "span"),
        ),
        Case(
            "QKV projection, bf16, two adapters, dropout",
            lambda: _lora((2, 75), 72, 192, 16, torch.bfloat16) | {"bias": torch.randn(192)},
            _qkv,
            frozen=("weight", "bias", "lora_a", "lora_b"),
        ),
        Case(
            "output projection, f16, from heads",
            lambda: {
                "attn_out": torch.randn(2, 3, 75, 40).half(),
                "weight": (torch.randn(136, 120) / 11).half(),
                "bias": torch.randn(136).half(),
                "residual": torch.randn(2, 75, 136).half(),
            },
            lambda library, **x: library.fused_output_projection_residual(**x),
            frozen=("attn_out", "bias"),
        ),
        Case(
            "cross entropy, bf16, ignored tokens",
            lambda: {
                "x": (torch.randn(2, 75, 72) * torch.logspace(0, 1, 75)[:, None]).bfloat16(),
                "weight": (torch.randn(300, 72) / 8).bfloat16(),
                "target": torch.randint(300, (2, 75)).masked_fill(torch.rand(2, 75) < 0.1, -100),
            },
            lambda library, **x: library.linear_cross_entropy(**x),
            frozen=("weight",),
        ),
        Case(
            "DoRA, bf16, 4-bit base",
            lambda: (
                _lora((75,), 96, 72, 8, torch.bfloat16)
                | {"codes": torch.randint(256, (72 * 48,), dtype=torch.uint8)}
                | {"scales": torch.rand(108) / 5, "table": torch.randn(16)}
                | {"magnitude": torch.randn(72)}
            ),
            _four_bit,
            frozen=("weight", "scales", "table"),
        ),
        Case(
            "experts, bf16, 2 of 3, an adapter",
            lambda: _mixture(75, 3, 72, 40),
            _experts,
            frozen=("first", "last"),
        ),
        Case(
            "dropout mask",
            lambda: {"seed": torch.tensor(-(7 << 40))},
            lambda library, seed: library.dropout_mask((3, 37, 131), 0.3, seed).float(),
        ),
    ]
