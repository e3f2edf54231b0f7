"""What is measured. A workload gives lorawave's call, its yardstick, and other peers."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import lorawave as lw
from lorawave import ops, reference


class Workload(NamedTuple):
    """`calls` starts with lorawave's and then the yardstick. `check` gives (found, expected)."""

    calls: dict[str, Callable[[], object]]
    check: Callable[[], tuple[Tensor, Tensor]]


def _dtype(device: str) -> torch.dtype:
    return torch.bfloat16 if device == "cuda" else torch.float32


def _step(
    forward: Callable[[], Tensor], leaves: list[Tensor], backward: bool
) -> Callable[[], object]:
    if not backward:
        return torch.no_grad()(forward)
    grad = torch.randn_like(forward())
    return lambda: torch.autograd.grad(forward(), leaves, grad)


def attention(
    device: str,
    shape: tuple[int, ...],
    backward: bool,
    target: str | None = None,
    dropout: float = 0.0,
) -> Workload:
    """Causal, with a learned T5 table. With `target`, that target's code beside FlashAttention 2."""
    q, k, v = (
        torch.randn(shape, device=device, dtype=_dtype(device), requires_grad=True) for _ in "qkv"
    )
    table = torch.randn(32, shape[1], device=device, requires_grad=True)

    def ours(p: float = dropout) -> Tensor:
        return ops.attention(q, k, v, ops.T5Bias(table), causal=True, dropout_p=p)

    def through(backend: SDPBackend) -> Callable[[], object]:
        return _step(
            sdpa_kernel(backend)(lambda: sdpa(q, k, v, is_causal=True, dropout_p=dropout)),
            [q, k, v],
            backward,
        )

    def check() -> tuple[Tensor, Tensor]:
        last = [x[-1:, -1:].float() for x in (q, k, v)]
        return ours(0.0)[-1:, -1:], reference.attention(
            *last, ops.T5Bias(table[:, -1:]), causal=True
        )

    step = _step(ours, [q, k, v, table], backward)
    if target:
        calls = {
            "lorawave": lw.emulate(target)(step),
            "FlashAttention 2, no bias": through(SDPBackend.FLASH_ATTENTION),
        }
        return Workload(calls, lw.emulate(target)(check))
    if device == "cuda":
        return Workload(
            {"lorawave": step, "cuDNN, no bias": through(SDPBackend.CUDNN_ATTENTION)}, check
        )
    hidden = torch.full((shape[2],) * 2, -math.inf).triu(1)
    dense = (torch.randn(1, shape[1], *hidden.shape) + hidden).requires_grad_(backward)
    peer = _step(lambda: sdpa(q, k, v, dense), [q, k, v, dense], backward)
    return Workload({"lorawave": step, "SDPA, ready dense bias": peer}, check)


def lora(
    device: str, shape: tuple[int, int, int], backward: bool, dropout: float = 0.0
) -> Workload:
    """Rank 16 with float32 adapters. The yardstick is the frozen linear on a GPU, and else PEFT."""
    from peft import LoraConfig, get_peft_model

    tokens, features, outputs = shape
    base = torch.nn.Linear(features, outputs, bias=False, device=device, dtype=_dtype(device))
    config = LoraConfig(
        r=16, lora_alpha=16, lora_dropout=dropout, target_modules=["0"], init_lora_weights=False
    )
    model = get_peft_model(torch.nn.Sequential(base), config).train()
    a, b = (p for p in model.parameters() if p.requires_grad)
    x = torch.randn(tokens, features, device=device, dtype=_dtype(device), requires_grad=True)
    arguments = x, base.weight, a, b
    peers = {
        "frozen linear": _step(lambda: x @ base.weight.T, [x], backward),
        "PEFT": _step(lambda: model(x), [x, a, b], backward),
    }
    ours = _step(lambda: ops.lora_linear(*arguments, dropout_p=dropout), [x, a, b], backward)
    return Workload(
        {"lorawave": ours, **dict(peers.items() if device == "cuda" else reversed(peers.items()))},
        lambda: (
            ops.lora_linear(*arguments),
            reference.lora_linear(*(t.float() for t in arguments)),
        ),
    )


M, N, K = lw.symbols("M N K")


@lw.kernel([lw.WorkgroupConstraint(M), lw.WorkgroupConstraint(N), lw.TilingConstraint(K)])
def _gemm(a: lw.Memory[M, K], b: lw.Memory[N, K], c: lw.Memory[M, N]) -> None:
    @lw.iterate(K, init_args=[lw.Register[M, N, lw.f32](0.0)])
    def total(acc):
        return lw.mma(lw.read(a), lw.read(b), acc)

    lw.write(total, c)


def gemm(device: str, size: int) -> Workload:
    a, b, c = (torch.randn(size, size, device=device, dtype=_dtype(device)) for _ in "abc")

    def ours() -> Tensor:
        _gemm(a, b, c)
        return c

    return Workload({"lorawave": ours, "torch": lambda: a @ b.T}, lambda: (ours(), a @ b.T))
