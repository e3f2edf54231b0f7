"""Forward and backward through `lw.function`, for the kernels in playground/derived."""

import importlib
import runpy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from measure import Row
from torch import Tensor
from workloads import PLAYGROUND, Workload, _dtype, _flex, _heads, _step

import lorawave as lw
from lorawave import ops

WIDTHS = 1024, 4096, 5001, 16384, 50257, 131072
_ELEMENTS = 1 << 26  # In bfloat16, a tensor is then over twice an H100's L2.


def _script(name: str) -> Any:
    if (folder := str(PLAYGROUND / "derived")) not in sys.path:
        sys.path.append(folder)
    return importlib.import_module(name)


def _workload(
    ours: Callable[..., Tensor], inputs: list[Any], peer: str, theirs: Callable[..., Tensor]
) -> Workload:
    """The peer is also the check, in float32 on copies."""
    leaves = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]

    def gradients() -> dict[str, tuple[Tensor, Tensor]]:
        wide = {id(x): x.detach().float().requires_grad_() for x in leaves}
        found, right = ours(*inputs), theirs(*(wide.get(id(x), x) for x in inputs))
        grad = torch.randn_like(found)
        pairs = zip(
            (found, *torch.autograd.grad(found, leaves, grad)),
            (right, *torch.autograd.grad(right, list(wide.values()), grad.float())),
        )
        return dict(zip(["result", *(f"gradient {n}" for n in range(len(leaves)))], pairs))

    timed = torch.compile(theirs, dynamic=False) if peer == "torch.compile" else theirs
    calls = {"lorawave": ours, peer: timed}
    steps = {name: _step(partial(call, *inputs), leaves, True) for name, call in calls.items()}
    return Workload(steps, None, gradients)


def _random(device: str, *shape: int) -> Tensor:
    return torch.randn(shape, device=device, dtype=_dtype(device), requires_grad=True)


def gemm(device: str) -> Workload:
    m, n, k = (8192, 4096, 4096) if device == "cuda" else (24, 32, 16)
    product = lw.function(runpy.run_path(str(PLAYGROUND / "gemm.py"))["gemm"], {"c": "a"})
    inputs = [_random(device, m, k), _random(device, n, k)]
    return _workload(lambda a, b: product(a, b, 1.0), inputs, "cuBLAS", lambda a, b: a @ b.T)


def by_rows(device: str, name: str, width: int) -> Workload:
    rows, width = (_ELEMENTS // width, width) if device == "cuda" else (3, width % 97)
    others = {
        "layer_norm": [_random(device, width), _random(device, width), 1e-5],
        "cross_entropy": [torch.randint(width, (rows,), device=device)],
    }
    inputs, script = [_random(device, rows, width), *others.get(name, [])], _script(name)
    torch.compiler.reset()  # Or it would reach its limit of shapes, and run eagerly.
    peer = "torch.compile" if device == "cuda" else "torch"
    return _workload(script.function, inputs, peer, script.twin)


def attention(device: str) -> Workload:
    qkv = _heads(device, (4, 16, 4096, 128) if device == "cuda" else (1, 2, 40, 16))
    table = torch.randn(qkv[0].shape[1], 128, device=device, requires_grad=True)

    def library(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
        return ops.attention(q, k, v, ops.RelativeBias(table), causal=True)

    ours = _script("relative_attention").function
    found = _workload(ours, [*qkv, table], "ops.attention", library)
    if device == "cuda":
        found.calls["FlexAttention, learned table"] = _flex(qkv, table[:, :32].T)
    return found


ROWS = [
    Row("cuda", "derived: GEMM 8192x4096x4096", 1.05, gemm),
    *(
        Row("cuda", f"derived: {name}, width {n}", 1.0, partial(by_rows, name=name, width=n))
        for name in ("layer_norm", "softmax", "cross_entropy")
        for n in WIDTHS
    ),
    Row("cuda", "derived: attention 4x16x4096x128, learned table", 1.3, attention),
]
