"""The `sm_80` code, on any card that runs it, beside peers that use the same instructions."""

import os
from functools import partial
from unittest import mock

import shapes
import torch
from measure import Row
from workloads import Workload, _step, lora

import lorawave as lw

TRITON = "frozen linear, Triton on mma.sync"


def _as_sm_80(workload: Workload) -> Workload:
    def emulated(call):
        return call and lw.emulate("sm_80")(call)

    return workload._replace(
        calls=workload.calls | {"lorawave": emulated(workload.calls["lorawave"])},
        check=emulated(workload.check),
        gradients=emulated(workload.gradients),
    )


def _attention(device: str, case: shapes.Case) -> Workload:
    return _as_sm_80(shapes.workload(device, case, [shapes.FA2]))


def _lora(device: str, shape: tuple[int, int, int]) -> Workload:
    tokens, features, outputs = shape
    x = torch.randn(tokens, features, device=device, dtype=torch.bfloat16, requires_grad=True)
    weight = x.new_empty(outputs, features).normal_()
    options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
    options |= {"compile_threads": 1}  # Inductor's workers and caches would not see the variable.
    step = _step(partial(torch.compile(lambda x: x @ weight.T, options=options), x), [x], True)
    uncached = torch.compiler.config.patch(force_disable_caches=True)
    with uncached, mock.patch.dict(os.environ, DISABLE_MMA_V3="1"):
        step()
    ours = _as_sm_80(lora(device, shape, backward=True, dropout=0.1))
    return ours._replace(calls={"lorawave": ours.calls["lorawave"], TRITON: step})


ROWS = [
    *(
        Row("cuda", f"sm_80 attention {name}: {case}", 1.05, partial(_attention, case=case))
        for name, case in (("llama-8b", shapes.LLAMA_8B), ("llama-1b", shapes.LLAMA_1B))
    ),
    Row(
        "cuda",
        "sm_80 LoRA 8192x4096x4096, dropout 0.1, with backward",
        1.2,
        partial(_lora, shape=(8192, 4096, 4096)),
    ),
]
