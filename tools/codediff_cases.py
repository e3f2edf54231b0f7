"""The kernels that codediff.py compares. It runs this file in each tree, to write their code.

No kernel runs. A case is left out at a commit that lacks its operator.
"""

import json
import re
import runpy
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import lorawave as lw
from lorawave import ops
from lorawave.codegen import targets
from lorawave.codegen.mlir import toolchain

Case = Callable[[], object]
BF16, F32 = torch.bfloat16, torch.float32


def leaf(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def frozen(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
    return torch.empty(shape, dtype=dtype)


def step(backward: bool, operator: Callable[..., Any], *args: Any, **options: Any) -> None:
    with torch.set_grad_enabled(backward):
        results = operator(*args, **options)
    if backward:
        results = results if isinstance(results, tuple) else (results,)
        torch.autograd.backward(results, [torch.empty(x.shape, dtype=x.dtype) for x in results])


def attention(
    shape: tuple[int, ...], backward: bool = True, dtype: torch.dtype = BF16, **options: Any
) -> None:
    options = {"bias": ops.T5Bias(leaf(32, shape[1], dtype=F32)), "causal": True} | options
    step(backward, ops.attention, *(leaf(*shape, dtype=dtype) for _ in "qkv"), **options)


def decoding() -> None:
    q, k, v = frozen(8, 32, 1, 128), frozen(8, 8, 8192, 128), frozen(8, 8, 8192, 128)
    ops.attention(q, k, v, ops.T5Bias(frozen(32, 32, dtype=F32)), causal=True, query_offset=8191)


def lora(tokens: int, width: int, backward: bool = True, dtype: torch.dtype = BF16) -> None:
    x, weight = leaf(tokens, width, dtype=dtype), frozen(width, width, dtype=dtype)
    a, b = leaf(16, width, dtype=F32), leaf(width, 16, dtype=F32)
    step(backward, ops.lora_linear, x, weight, a, b, dropout_p=0.1 * backward)


def int4(rows: int, columns: int, rank: int, symmetric: bool = False) -> None:
    ranges = [leaf(rows, columns // 64, 1, dtype=F32) for _ in range(2 - symmetric)]
    operator = ops.symmetric_quantize_lora if symmetric else ops.asymmetric_quantize_lora
    levels = (-8, 7, 16) if symmetric else (0, 15, 16)
    tensors = leaf(rank, columns), leaf(rows, rank), *ranges
    step(True, operator, frozen(rows, columns), (rows, columns // 64, 64), *tensors, *levels, 1e-16)


def adapter(width: int, outputs: int) -> Any:
    return ops.Lora(leaf(16, width, dtype=F32), leaf(outputs, 16, dtype=F32), 1.0, 0.1)


def qkv(adapted: bool) -> None:
    loras = [adapter(4096, n) for n in (4096, 1024, 1024)] if adapted else None
    x, weight = leaf(4, 2048, 4096), frozen(6144, 4096)
    step(True, ops.fused_qkv_projection, x, weight, None, 32, 8, 128, lora=loras)


def output(adapted: bool) -> None:
    tensors = leaf(4, 32, 2048, 128), frozen(4096, 4096), None, frozen(4, 2048, 4096)
    lora = adapter(4096, 4096) if adapted else None
    step(True, ops.fused_output_projection_residual, *tensors, lora=lora)


def half(kind: str, tokens: tuple[int, int], width: int, inner: int, p: float = 0.0) -> None:
    """Of a Llama layer with adapters."""
    from lorawave.ops import layer

    def linear(features: int, outputs: int) -> Any:
        lora, seed = adapter(features, outputs), torch.tensor(1) if p else None
        return layer.Linear(
            frozen(outputs, features), None, lora.a, lora.b, 2.0, layer.Dropout(seed, 0, p)
        )

    x, norm = leaf(*tokens, width), layer.Norm(frozen(width), eps=1e-5)
    if kind == "mlp":
        hidden = layer.Hidden("silu", norm, linear(width, inner), linear(width, inner))
        return step(True, layer.mlp_half, x, hidden, layer.Output(linear(inner, width)))
    three, (cos, sin) = (
        [linear(width, n) for n in (width, inner, inner)],
        frozen(2, 1, tokens[1], 64),
    )
    heads = layer.Heads(64, norm, *three, cos=cos, sin=sin)
    step(True, layer.attention_half, x, heads, layer.Output(linear(width, width)), causal=True)


def loss(tokens: int, width: int, vocabulary: int) -> None:
    target = torch.zeros(tokens, dtype=torch.int64)
    step(True, ops.linear_cross_entropy, leaf(tokens, width), frozen(vocabulary, width), target)


def playground(file: str, kernel: str, *args: Any) -> Case:
    """A tuple stands for a tensor of that shape."""
    return lambda: runpy.run_path(f"playground/{file}.py")[kernel](
        *(frozen(*x) if isinstance(x, tuple) else x for x in args)
    )


def soft_cap(score: Any, *_: Any) -> Any:
    return 5 * lw.tanh(score / 5)


LONG, SHORT, HEADS = (4, 16, 4096, 128), (16, 12, 1024, 64), (4, 300, 64)

EVERYWHERE: dict[str, Case] = {
    "softmax": playground("first_kernel", "softmax", (300, 200), (200,), (300, 200), 2.0),
    "gemm": playground("gemm", "gemm", (300, 256), (200, 256), (300, 200), 1.0),
    "gemm-unaligned": playground("gemm", "gemm", (33, 70), (65, 70), (33, 65), 1.0),
    "attention": partial(attention, (1, 2, 300, 64)),
    "lora": partial(lora, 300, 200),
    "int4": partial(int4, 128, 192, 16),
    "layer-attention": partial(half, "attention", (1, 300), 256, 128),
    "layer-mlp": partial(half, "mlp", (1, 300), 256, 512, 0.1),
    "loss": partial(loss, 300, 256, 1000),
}

# The cases named "bench" have the shapes of benchmarks/run.py.
ONLY: dict[str, dict[str, Case]] = {
    "sm_90a": {
        "bench-attention-forward": partial(attention, LONG, False),
        "bench-attention": partial(attention, LONG),
        "bench-attention-16k": partial(attention, (1, 16, 16384, 128)),
        "bench-attention-no-bias": partial(attention, LONG, bias=None),
        "bench-attention-no-bias-64": partial(attention, (4, 32, 2048, 64), bias=None),
        "bench-attention-short": partial(attention, SHORT),
        "bench-attention-dropout": partial(attention, SHORT, dropout_p=0.1),
        "bench-attention-dense": lambda: attention(LONG, bias=leaf(1, 16, 4096, 4096)),
        "bench-decoding": decoding,
        "bench-lora-forward": partial(lora, 8192, 4096, False),
        "bench-lora": partial(lora, 8192, 4096),
        "bench-lora-1024": partial(lora, 16384, 1024),
        "bench-lora-576": partial(lora, 8192, 576),
        "bench-int4": partial(int4, 4096, 4096, 32),
        "bench-int4-symmetric": partial(int4, 4096, 4096, 32, True),
        "bench-int4-rank-256": partial(int4, 14336, 4096, 256),
        "bench-qkv": partial(qkv, False),
        "bench-qkv-adapters": partial(qkv, True),
        "bench-output": partial(output, False),
        "bench-output-adapters": partial(output, True),
        "bench-layer-attention": partial(half, "attention", (4, 2048), 2048, 512),
        "bench-layer-mlp": partial(half, "mlp", (4, 2048), 2048, 8192),
        "bench-loss": partial(loss, 8192, 2048, 128256),
        "bench-gemm": playground("gemm", "gemm", *[(8192, 8192)] * 3, 1.0),
        "attention-options": lambda: attention(
            SHORT,
            bias=None,
            causal=False,
            window=(200, 9),
            key_mask=torch.ones(16, 1024, dtype=torch.bool),
            score_mod=soft_cap,
        ),
        "user-attention": playground("attention", "attention", *[HEADS] * 4),
        "user-causal": playground("causal_attention", "attention", *[HEADS] * 4),
        "user-bias": playground("relative_bias", "attention", *[HEADS] * 3, (4, 32), HEADS),
        "user-lora": playground(
            "lora", "lora", (300, 256), (200, 256), (16, 256), (200, 16), (300, 200), 2.0
        ),
    },
    "sm_80": {"bench-attention-forward": partial(attention, LONG, False)},
    "cpu": {
        "bench-attention": partial(attention, (1, 8, 2048, 64), dtype=F32),
        "bench-lora": partial(lora, 1024, 1024, dtype=F32),
    },
}


def selected(names: list[str], words: list[str]) -> Iterator[tuple[str, str, Case]]:
    for target in map(targets.checked, names or targets.NAMES):
        for name, case in (EVERYWHERE | ONLY.get(target, {})).items():
            new = "layer" in name or "loss" in name
            known = not new or hasattr(ops, "linear_cross_entropy")
            if known and any(word in name for word in words or [""]):
                yield target, name, case


def code_of(compiled: lw.CompiledKernel, asm: bool) -> str:
    """Without source locations. MLIR's printer has numbered the values anew."""
    stages = compiled.stages
    if "nki" in stages:
        return re.sub(r"\s*#.*", "", stages["nki"])
    if asm:
        return re.sub(r"(?m)^\s*\.(loc|file)\b.*\n|\s*//.*", "", stages["asm"])
    return re.sub(r"(?m)^#loc.*\n?| loc\((#loc\d*|unknown|\".*?\":\d+:\d+)\)", "", stages["mlir"])


def main(kept: str, names: list[str], words: list[str], asm: bool) -> None:
    # The private names that this file relies on.
    idle = SimpleNamespace(prepare=lambda *_: lambda *_: None)
    lw.CompiledKernel._launcher = lambda *_: idle
    if not asm and hasattr(toolchain, "_steps"):
        toolchain._steps = lambda *_: []
    elif not asm:
        toolchain.compile_module = lambda *_, **__: toolchain.Output(b"", {}, {})

    if not (cases := list(selected(names, words))):
        sys.exit(f"No case has {' or '.join(words)} in its name.")
    for target, name, case in cases:
        if not (folder := Path(kept, target, name)).exists():
            print(f"Compiling {name} for {target}", file=sys.stderr)
            with lw.emulate(target) as launched:
                case()
            assert launched, f"{name} launched no kernel"
            folder.parent.mkdir(parents=True, exist_ok=True)
            partly, seen = Path(tempfile.mkdtemp(dir=folder.parent)), []
            for compiled in dict.fromkeys(launched):
                seen.append(compiled.name)
                file = partly / f"{compiled.name}.{seen.count(compiled.name)}"
                file.write_text(code_of(compiled, asm))
            if not folder.exists():  # Another run may have got there first.
                partly.rename(folder)
        print(f"{target}/{name}")


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
