"""What a user waits for besides the kernels: launching them, and compiling them."""

import contextlib
import multiprocessing
import os
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from workloads import Workload

import lorawave as lw
from lorawave import jit, ops, reference


def attention_launch(device: str) -> Workload:
    """The library's kernel with the most arguments, called as its operator calls it."""
    q = torch.randn(1, 1, 128, 64, device=device, dtype=torch.bfloat16)
    launches: list[tuple[lw.Kernel, Sequence[Any]]] = []
    token = jit.interceptor.set(lambda *launch: launches.append(launch))
    try:
        out = ops.attention(q, q, q, causal=True)
    finally:
        jit.interceptor.reset(token)

    def ours() -> torch.Tensor:
        for kernel, values in launches:
            kernel(*values)
        return out

    wide = [q.float()] * 3
    return Workload({"lorawave": ours}, lambda: (ours(), reference.attention(*wide, causal=True)))


def _compile_seconds(work: str, target: str) -> dict[str, float]:
    """Each forward kernel's time from tracing to code. A GPU's driver then assembles that code."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    seconds: dict[str, float] = {}

    def compile_only(kernel: lw.Kernel, values: Sequence[Any]) -> None:
        start = time.perf_counter()
        name = lw.compile(kernel, *values, target=target).name
        seconds[name] = time.perf_counter() - start

    jit.interceptor.set(compile_only)
    empty = partial(torch.empty, dtype=torch.float32 if target == "cpu" else torch.bfloat16)
    route = contextlib.nullcontext() if target == "cpu" else lw.emulate(target)
    with route, tempfile.TemporaryDirectory() as os.environ["LORAWAVE_CACHE_DIR"]:
        if work == "attention":
            q = empty(1, 8, 2048, 64) if target == "cpu" else empty(4, 16, 4096, 128)
            ops.attention(q, q, q, ops.T5Bias(torch.empty(32, q.shape[1])), causal=True)
        else:
            x = empty(1024, 1024)
            ops.lora_linear(x, x, torch.empty(16, 1024), torch.empty(1024, 16))
    return seconds


def cold_compile(device: str, work: str, target: str) -> Workload:
    """Its call gives seconds by kernel, from a fresh process on two cores with an empty cache."""

    def ours() -> dict[str, float]:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "torch._dynamo"])  # Imported once for all rows.
        with ProcessPoolExecutor(1, context) as pool:
            return pool.submit(_compile_seconds, work, target).result()

    return Workload({"lorawave": ours}, None)
