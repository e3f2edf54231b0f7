"""Counts the work of one layer's experts, forward and backward, beside transformers' grouped_mm.

python benchmarks/experts_counts.py

It needs no GPU: tensors are on the meta device. The sizes are those of training.py's job "moe". A
launch is taken to move each of its tensors once, and one of torch's operators to be one launch. The
second row for lorawave takes every block as full, which no routing reaches.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from training_jobs import JOBS
from transformers import AutoConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from lorawave import jit, ops
from lorawave.kernels import grouped, tuning

JOB = JOBS["moe"]
TOKENS, CHOICES, COUNT = JOB.batch * JOB.length, JOB.config["num_experts_per_tok"], 128
WEIGHTS = ["gate_up_proj", "down_proj"]


def stored(x: Tensor) -> int:
    return min(x.numel() * x.itemsize, x.untyped_storage().nbytes())


class TorchWork(TorchDispatchMode):
    def __init__(self, work: Counter[str]) -> None:
        super().__init__()
        self.work = work

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **kwargs or {}), op.name()
        if not op.is_view and "empty" not in name and "view" not in name:
            tensors = [x for x in tree_leaves((args, result)) if isinstance(x, Tensor)]
            self.work.update(launches=1, bytes=sum(map(stored, tensors)))
            if "mm" in name:
                a, b = args[1:3] if "badd" in name else args[:2]
                self.work.update(flops=2 * a.numel() * b.shape[-1])
        return result


def counted(call: Callable[..., Tensor], full: bool = False) -> Counter[str]:
    def launch(kernel: Any, values: Any) -> None:
        tensors = [x for x in tree_leaves(values) if isinstance(x, Tensor)]
        share = 1 if full else TOKENS * CHOICES / (blocks * rows)
        by_row = [x.shape[:2] == (blocks, rows) or len(x) == blocks * rows for x in tensors]
        work.update(launches=1, bytes=sum(stored(x) * share**n for x, n in zip(tensors, by_row)))
        if kernel in (grouped.grouped_product, grouped.grouped_gradient):
            matrices = [x for x in tensors if x.dim() == 3 and len(x) == COUNT]
            work.update(flops=sum(2 * blocks * rows * share * x[0].numel() for x in matrices))

    work, rows = Counter[str](), tuning.BLOCK_ROWS[False]
    blocks = (COUNT + (TOKENS * CHOICES - COUNT) // rows + 3) // 4 * 4
    x = torch.empty(TOKENS, JOB.config["hidden_size"], dtype=torch.bfloat16, requires_grad=True)
    ids = torch.empty(TOKENS, CHOICES, dtype=torch.int64)
    weights = torch.empty(ids.shape, dtype=x.dtype, requires_grad=True)
    with jit.intercepted(launch), TorchWork(work), mock.patch("torch.autocast"):  # Meta has none.
        call(x, ids, weights).backward(x.detach())
    return work


def main() -> None:
    torch.set_default_device("meta")
    tuning.BLOCK_ROWS[False] = tuning.BLOCK_ROWS[True]
    config = AutoConfig.for_model(**JOB.config, experts_implementation="grouped_mm")
    print("| Experts | Code | Launches | GB | GFLOP |\n|---|---|---|---|---|")
    for title in ("Frozen", "With adapters"):
        model: Any = nn.ModuleDict({"experts": Qwen3MoeExperts(config).bfloat16()})
        layers = [ops.Experts(getattr(model.experts.requires_grad_(False), x)) for x in WEIGHTS]
        if title != "Frozen":
            get_peft_model(model, LoraConfig(r=16, target_modules=[], target_parameters=WEIGHTS))
            for n, (count, outputs, inputs) in enumerate(x.weight.shape for x in [*layers]):
                a = torch.empty(count, 16, inputs, requires_grad=True)
                b = torch.empty(outputs, 16, count).permute(2, 0, 1).requires_grad_()
                layers[n] = layers[n]._replace(a=a, b=b)

        def ours(*given: Tensor, layers: Any = layers) -> Tensor:
            for x in (x for layer in layers for x in (layer.a, layer.b) if x is not None):
                x.grad = None
            return ops.routed_experts(*given, *layers)

        rows = {"transformers": counted(model.experts), "lorawave": counted(ours)}
        for code, x in (rows | {"lorawave, full blocks": counted(ours, True)}).items():
            figures = f"{x['launches']} | {x['bytes'] / 1e9:.1f} | {x['flops'] / 1e9:.0f}"
            print(f"| {title} | {code} | {figures} |")


if __name__ == "__main__":
    main()
