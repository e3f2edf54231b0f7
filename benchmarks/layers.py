"""More workloads: the fake quantisers beside NNCF, and the projections beside torch and PEFT."""

import os
from collections.abc import Callable
from functools import partial
from types import ModuleType

import checks
import torch
from torch import Tensor
from torch.nn import Linear, ModuleDict
from workloads import Workload, _dtype, _step

from lorawave import ops, reference

os.environ["NNCF_CI"] = "1"  # Turns NNCF's telemetry off.

GROUP, RANK, DROPOUT = 64, 16, 0.1


def _gradients(
    ours: Callable[[], Tensor], twin: Callable[[], Tensor], leaves: list[Tensor]
) -> checks.Pairs:
    found, expected = ours(), twin()
    grad = torch.randn_like(found)
    pairs = zip(*(torch.autograd.grad(y, leaves, grad.to(y.dtype)) for y in (found, expected)))
    return {f"gradient {n}": pair for n, pair in enumerate(pairs)}


def _workload(
    calls: dict[str, Callable[[], object]],
    ours: Callable[[], Tensor],
    twin: Callable[[], Tensor],
    leaves: list[Tensor],
) -> Workload:
    return Workload(calls, lambda: (ours(), twin()), partial(_gradients, ours, twin, leaves))


def int4(device: str, shape: tuple[int, int, int], backward: bool, symmetric: bool) -> Workload:
    """Groups of 64, with bf16 adapters and a frozen weight. The yardstick is NNCF compiled."""
    from nncf.torch.quantization import quantize_functions as nncf

    rows, columns, rank = shape
    weight, a, b = (
        (torch.randn(size, device=device) * 0.02).bfloat16()
        for size in ((rows, columns), (rank, columns), (rows, rank))
    )
    grouped = weight.float().view(rows, -1, GROUP)
    low, high = grouped.aminmax(dim=2, keepdim=True)
    ranges = [torch.where(high > -low, -high, -low)] if symmetric else [low, high - low]
    leaves = [x.requires_grad_() for x in (a, b, *ranges)]
    levels = (-8, 7, 16) if symmetric else (0, 15, 16)

    name = "symmetric_quantize_lora" if symmetric else "asymmetric_quantize_lora"
    arguments = weight, grouped.shape, *leaves, *levels, 1e-16
    ours, twin, theirs = (getattr(library, name) for library in (ops, reference, nncf))
    torch.compiler.reset()  # Each shape gets NNCF's static kernels, not its dynamic ones.
    peers = {"NNCF compiled": torch.compile(theirs, dynamic=False), "NNCF": theirs}
    calls = {
        label: _step(partial(function, *arguments), leaves, backward)
        for label, function in {"lorawave": ours, **peers}.items()
    }
    return _workload(calls, partial(ours, *arguments), partial(twin, *arguments), leaves)


def _layers(
    device: str, width: int, outputs: dict[str, int], adapted: bool
) -> tuple[ModuleDict, Tensor, list[ops.Lora]]:
    """Frozen layers, as PEFT adapts them or plain, their joined weight, and their adapters."""
    from peft import LoraConfig, inject_adapter_in_model

    options = {"bias": False, "device": device, "dtype": _dtype(device)}
    layers = ModuleDict({name: Linear(width, n, **options) for name, n in outputs.items()})
    weight = torch.cat([layer.weight.detach() for layer in layers.values()])
    if not adapted:
        return layers, weight, []
    config = LoraConfig(
        r=RANK,
        lora_alpha=RANK,
        lora_dropout=DROPOUT,
        target_modules=list(outputs),
        init_lora_weights=False,
    )
    inject_adapter_in_model(config, layers)
    pairs = [(x.lora_A["default"].float(), x.lora_B["default"].float()) for x in layers.values()]
    return layers, weight, [ops.Lora(a.weight, b.weight, 1.0, DROPOUT) for a, b in pairs]


def _seeded(loras: list[ops.Lora]) -> list[ops.Lora]:
    return [ops.Lora(x.a, x.b, x.scaling, x.dropout_p, seed) for seed, x in enumerate(loras)]


def _steps(
    calls: dict[str, Callable[[], tuple[Tensor, ...]]], leaves: list[Tensor], backward: bool
) -> dict[str, Callable[[], object]]:
    def step(forward: Callable[[], tuple[Tensor, ...]]) -> Callable[[], object]:
        grads = [torch.randn_like(y) for y in forward()]
        return lambda: torch.autograd.grad(forward(), leaves, grads, allow_unused=True)

    return {name: step(f) if backward else torch.no_grad()(f) for name, f in calls.items()}


def qkv(device: str, shape: tuple[int, ...], backward: bool, adapted: bool) -> Workload:
    """The yardstick is one plain linear, which splits no heads, or with adapters PEFT."""
    batch, length, width, *sizes = shape
    heads, kv_heads, size = sizes
    outputs = {"q": heads * size, "k": kv_heads * size, "v": kv_heads * size}
    layers, weight, loras = _layers(device, width, outputs, adapted)
    x = torch.randn(batch, length, width, device=device, dtype=weight.dtype, requires_grad=True)
    calls = {
        "lorawave": lambda: ops.fused_qkv_projection(x, weight, None, *sizes, lora=loras or None)
    }
    if adapted:
        calls["PEFT"] = lambda: tuple(layer(x) for layer in layers.values())
    calls["frozen linear"] = lambda: (x @ weight.T,)

    def result(library: ModuleType, *tensors: Tensor) -> Tensor:
        parts = library.fused_qkv_projection(*tensors, None, *sizes, lora=_seeded(loras) or None)
        return torch.cat(parts, 1)

    leaves = [x, *(matrix for each in loras for matrix in (each.a, each.b))]
    return _workload(
        _steps(calls, leaves, backward),
        lambda: result(ops, x, weight),
        lambda: result(reference, x.float(), weight.float()),
        leaves,
    )


def output(device: str, shape: tuple[int, ...], backward: bool, adapted: bool) -> Workload:
    """From contiguous heads. The peers merge them and add the residual, as a model does."""
    batch, heads, length, size = shape
    layers, weight, loras = _layers(device, heads * size, {"o": heads * size}, adapted)
    x = torch.randn(shape, device=device, dtype=weight.dtype, requires_grad=True)
    residual = torch.randn(batch, length, heads * size, device=device, dtype=weight.dtype)

    def result(library: ModuleType, x: Tensor, weight: Tensor, given: list[ops.Lora]) -> Tensor:
        lora = given[0] if given else None
        return library.fused_output_projection_residual(x, weight, None, residual, lora=lora)

    calls = {"lorawave": lambda: (result(ops, x, weight, loras),)}
    if adapted:
        calls["PEFT"] = lambda: (layers["o"](x.transpose(1, 2).flatten(2)) + residual,)
    calls["torch"] = lambda: (x.transpose(1, 2).flatten(2) @ weight.T + residual,)
    leaves = [x, *(matrix for each in loras for matrix in (each.a, each.b))]
    return _workload(
        _steps(calls, leaves, backward),
        lambda: result(ops, x, weight, _seeded(loras)),
        lambda: result(reference, x.float(), weight.float(), _seeded(loras)),
        leaves,
    )
