"""What is measured. A workload gives lorawave's call, its yardstick, and other peers."""

import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import checks
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import lorawave as lw
from lorawave import ops, reference

PLAYGROUND = Path(__file__).resolve().parent.parent / "playground"
DENSE = "memory-efficient SDPA, dense bias"
DENSE_ENTRIES = 1 << 31  # A bias with more entries than this is left out. It is over 4 GiB.


class Workload(NamedTuple):
    """`calls` starts with lorawave's and then the yardstick. `check` gives (found, expected).

    With `fastest`, the yardstick is the fastest peer, and one that cannot run is no failure.
    """

    calls: dict[str, Callable[[], object]]
    check: Callable[[], tuple[Tensor, Tensor]] | None
    gradients: Callable[[], checks.Pairs] | None = None
    fastest: bool = False


def _dtype(device: str) -> torch.dtype:
    return torch.bfloat16 if device == "cuda" else torch.float32


def _step(
    forward: Callable[[], Tensor], leaves: list[Tensor], backward: bool
) -> Callable[[], object]:
    if not backward:
        return torch.no_grad()(forward)
    grad: list[Tensor] = []  # Made by the first call, so that a peer that fails does so there.

    def both() -> object:
        out = forward()
        if not grad:
            grad.append(torch.randn_like(out))
        return torch.autograd.grad(out, leaves, grad[0])

    return both


def _heads(device: str, shape: tuple[int, ...]) -> list[Tensor]:
    return [
        torch.randn(shape, device=device, dtype=_dtype(device), requires_grad=True) for _ in "qkv"
    ]


def _dense_sdpa(qkv: list[Tensor], dense: Tensor, backward: bool) -> Callable[[], object]:
    """The bias is ready, and holds the mask."""
    forward = partial(sdpa, *qkv, dense)
    chosen = sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION)(forward) if dense.is_cuda else forward
    return _step(chosen, [*qkv, dense], backward)


def _flex(qkv: list[Tensor], table: Tensor) -> Callable[[], object]:
    """Its best set-up for a learned table: static shapes, an entry for each distance, small tiles.

    A clamped index is a hundred times slower, and the default tiles exceed shared memory.
    """
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    length = qkv[0].shape[2]
    entries = torch.nn.functional.pad(checks.t5_by_distance(table.detach(), length), (length, 0))
    entries = entries.contiguous().requires_grad_()
    visible = create_block_mask(lambda b, h, i, j: j <= i, None, None, length, length, table.device)
    tiles = {f"BLOCK_{side}": 64 for side in ("N", "M1", "N1", "M2", "N2")}
    forward = partial(
        torch.compile(flex_attention, dynamic=False),
        *qkv,
        lambda score, b, h, i, j: score + entries[h, i - j + length],
        visible,
        kernel_options=tiles | {"BLOCK_M": 128, "num_stages": 2},
    )
    return _step(forward, [*qkv, entries], True)


def attention(
    device: str,
    shape: tuple[int, ...],
    backward: bool,
    target: str | None = None,
    dropout: float = 0.0,
    dense: bool = False,
    flex: bool = False,
) -> Workload:
    """Causal, with a learned T5 table. With `target`, that target's code beside FlashAttention 2.

    `dense` and `flex` add the peers that can learn the bias too.
    """
    q, k, v = qkv = _heads(device, shape)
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
    gradients = partial(checks.attention, *qkv, table, dropout) if backward else None
    if target:
        calls = {
            "lorawave": lw.emulate(target)(step),
            "FlashAttention 2, no bias": through(SDPBackend.FLASH_ATTENTION),
        }
        emulated = gradients and lw.emulate(target)(gradients)
        return Workload(calls, lw.emulate(target)(check), emulated)
    calls = {"lorawave": step}
    if device == "cuda":
        calls["cuDNN, no bias"] = through(SDPBackend.CUDNN_ATTENTION)
    if flex:
        calls["FlexAttention, learned table"] = _flex(qkv, table)
    if device == "cpu" or (dense and shape[1] * shape[2] ** 2 <= DENSE_ENTRIES):
        ready = checks.t5_dense(table.detach().to(q.dtype), shape[2]).requires_grad_(backward)
        name = DENSE if device == "cuda" else "SDPA, ready dense bias"
        calls[name] = _dense_sdpa(qkv, ready, backward)
    return Workload(calls, check, gradients)


def dense_attention(device: str, shape: tuple[int, ...]) -> Workload:
    """Causal and with backward. The batch shares a learned [1, H, S, S] bias."""
    qkv, (_, heads, length, _) = _heads(device, shape), shape
    hidden = qkv[0].new_full((length, length), -torch.inf).triu(1)
    bias = hidden.new_empty(1, heads, length, length).normal_().add_(hidden).requires_grad_()
    ours = partial(ops.attention, *qkv, bias, causal=True)

    def check() -> tuple[Tensor, Tensor]:
        last = [x[-1:, -1:].float() for x in (*qkv, bias)]
        return ours()[-1:, -1:], reference.attention(*last, causal=True)

    calls = {"lorawave": _step(ours, [*qkv, bias], True), DENSE: _dense_sdpa(qkv, bias, True)}
    return Workload(calls, check, partial(checks.attention, *qkv, bias))


def decoding(device: str, shape: tuple[int, int, int, int], heads: int) -> Workload:
    """One query on a cache of `shape`. A copy of K moves as many bytes as reading K and V does."""
    k, v, spare = (x.detach() for x in _heads(device, shape))
    q = k.new_empty(shape[0], heads, 1, shape[3]).normal_()
    bias = ops.T5Bias(torch.randn(32, heads, device=device))
    options = {"bias": bias, "causal": True, "query_offset": shape[2] - 1}
    ours = partial(ops.attention, q, k, v, **options)
    return Workload(
        {"lorawave": ours, "a copy of as many bytes": lambda: spare.copy_(k)},
        lambda: (ours()[-1:], reference.attention(*(x[-1:].float() for x in (q, k, v)), **options)),
    )


def lora(
    device: str,
    shape: tuple[int, int, int],
    backward: bool,
    dropout: float = 0.0,
    beside_peft: bool = False,
) -> Workload:
    """Rank 16, float32 adapters. The yardstick is PEFT on a CPU or if asked, else the linear."""
    from peft import LoraConfig, get_peft_model

    tokens, features, outputs = shape
    base = torch.nn.Linear(features, outputs, bias=False, device=device, dtype=_dtype(device))
    config = LoraConfig(
        r=16, lora_alpha=16, lora_dropout=dropout, target_modules=["0"], init_lora_weights=False
    )
    model = get_peft_model(torch.nn.Sequential(base), config).train()
    layer = model.base_model.model[0]  # Without the wrappers that a model pays for only once.
    a, b = (p for p in model.parameters() if p.requires_grad)
    x = torch.randn(tokens, features, device=device, dtype=_dtype(device), requires_grad=True)
    arguments = x, base.weight, a, b
    peers = {
        "frozen linear": _step(lambda: x @ base.weight.T, [x], backward),
        "PEFT": _step(lambda: layer(x), [x, a, b], backward),
    }
    ours = _step(lambda: ops.lora_linear(*arguments, dropout_p=dropout), [x, a, b], backward)
    if beside_peft or device == "cpu":
        peers = dict(reversed(peers.items()))
    return Workload(
        {"lorawave": ours, **peers},
        lambda: (
            ops.lora_linear(*arguments),
            reference.lora_linear(*(t.float() for t in arguments)),
        ),
        partial(checks.lora, *arguments, dropout) if backward else None,
    )


def loss(device: str, shape: tuple[int, int, int]) -> Workload:
    """A frozen head. The yardstick is torch's whole loss on a CPU, else its two products alone."""
    tokens, features, words = shape
    x = torch.randn(tokens, features, device=device, dtype=_dtype(device), requires_grad=True)
    weight = torch.randn(words, features, device=device, dtype=x.dtype) * (2 / features**0.5)
    target = torch.randint(words, (tokens,), device=device)
    ours, plain = (
        _step(partial(library.linear_cross_entropy, x, weight, target), [x], True)
        for library in (ops, reference)
    )
    peers = {"two products": _step(lambda: x @ weight.T @ weight, [], False), "torch": plain}
    if device == "cpu":
        peers = dict(reversed(peers.items()))
    return Workload({"lorawave": ours, **peers}, None, partial(checks.loss, x, weight, target))


def gemm(device: str, size: int, alone: bool = False) -> Workload:
    """The playground's kernel, as a user would write it."""
    kernel = runpy.run_path(str(PLAYGROUND / "gemm.py"))["gemm"]
    a, b, c = (torch.randn(size, size, device=device, dtype=_dtype(device)) for _ in "abc")

    def ours() -> Tensor:
        kernel(a, b, c, 1.0)
        return c

    peers = {} if alone else {"torch": lambda: a @ b.T}
    return Workload({"lorawave": ours, **peers}, lambda: (ours(), a @ b.T))


def odd_rows(device: str, shape: tuple[int, int]) -> Workload:
    """An elementwise kernel on rows of odd length. Its yardstick has them one element shorter."""
    M, N = lw.symbols("M N")

    @lw.kernel([lw.WorkgroupConstraint(N), lw.WorkgroupConstraint(M)])
    def double(x: lw.Memory[M, N], y: lw.Memory[M, N]) -> None:
        lw.write(2 * lw.read(x), y)

    def call(x: Tensor, y: Tensor) -> Tensor:
        double(x, y)
        return y

    x = torch.randn(shape, device=device, dtype=_dtype(device))
    ours, even = (partial(call, z, torch.empty_like(z)) for z in (x, x[:, 1:].contiguous()))
    return Workload({"lorawave": ours, "aligned rows": even}, lambda: (ours(), 2 * x))


def float8_gemm(device: str, size: int) -> Workload:
    """The same kernel on float8 operands."""
    kernel = runpy.run_path(str(PLAYGROUND / "gemm.py"))["gemm"]
    a, b = (torch.randn(size, size, device=device).to(torch.float8_e4m3fn) for _ in "ab")
    c, one = torch.empty_like(a, dtype=torch.bfloat16), torch.ones((), device=device)

    def ours() -> Tensor:
        kernel(a, b, c, 1.0)
        return c

    peer = partial(torch._scaled_mm, a, b.T, one, one, out_dtype=c.dtype)
    return Workload({"lorawave": ours, "torch._scaled_mm": peer}, lambda: (ours(), peer()))
