"""What the emitted NKI kernels cost in the simulator, beside the least that each job needs.

    python benchmarks/nki_counts.py [--scale 4]

These are counts, not timings. Each job is a forward and a backward pass in bf16, on two cores
unless NEURON_LOGICAL_NC_CONFIG is 1. Work and traffic are those of both together.
"""

import argparse
from typing import NamedTuple

import torch

import lorawave as lw
from lorawave import jit, ops
from lorawave.dispatch.plan import Rehearsal
from lorawave.emulators.nki import Counts
from lorawave.ops import layer
from lorawave.runtime.nki import counting

ARRAY_FLOPS = 2 * 128 * 128  # In one cycle of the Tensor engine.
REAL_SIZES = (1, 2048, 32), (8, 2048, 32), (1, 32768, 32), (8, 32768, 8)  # batch, tokens, heads


class Job(NamedTuple):
    """`flops` and `bytes` are the least that the job needs."""

    name: str
    flops: int
    bytes: int
    kernels: list[tuple[str, Counts]]

    @property
    def total(self):
        return sum((counts for _, counts in self.kernels), Counts())

    @property
    def work(self):
        return (self.total.matmul_flops + self.total.transpose_flops) / self.flops

    @property
    def cycles(self):
        return self.total.tensor_cycles * ARRAY_FLOPS / self.flops

    @property
    def traffic(self):
        return (self.total.hbm_read_bytes + self.total.hbm_written_bytes) / self.bytes


def train(operator, trained, frozen=()):
    """Gives the kernels that ran, and the bytes that two passes must move.

    The forward reads each input and writes the output. The backward reads the inputs and the
    output's gradient, and writes the gradients.
    """
    with lw.emulate("trn2"), counting() as kernels:
        out = operator(*(x.requires_grad_() for x in trained), *frozen)
        out.backward(torch.randn_like(out))
    moved = 3 * sum(x.nbytes for x in trained) + 2 * sum(x.nbytes for x in (*frozen, out))
    return moved, kernels


def lora(tokens, features, rank=16, dropout_p=0.0):
    """Two products with the frozen weight, and six thin ones."""
    x, weight = torch.randn(tokens, features).bfloat16(), torch.randn(features, features).bfloat16()
    adapters = torch.randn(rank, features), torch.randn(features, rank)
    flops = 2 * tokens * features * (2 * features + 6 * rank)
    return Job(
        f"LoRA {tokens} x {features} x {features}, rank {rank}" + ", dropout" * bool(dropout_p),
        flops,
        *train(
            lambda x, a, b, weight: ops.lora_linear(x, weight, a, b, dropout_p=dropout_p, seed=1),
            (x, *adapters),
            (weight,),
        ),
    )


def attention(length, size=128, t5=False, heads=2):
    """Two products forward and five backward, over the visible scores alone."""
    tensors = [torch.randn(1, heads, length, size).bfloat16() for _ in range(3)]
    return Job(
        f"Causal attention, length {length}, {heads} x {size}" + ", T5 bias" * t5,
        7 * heads * size * length * (length + 1),
        *train(
            lambda q, k, v, *table: ops.attention(q, k, v, *map(ops.T5Bias, table), causal=True),
            tensors + [torch.randn(32, heads)] * t5,
        ),
    )


class Sizes(Rehearsal):
    """Traces each kernel that operators would launch. It runs none, so real sizes cost nothing."""

    def __call__(self, kernel, values):
        if (selection := kernel._select(values, None)) is not None:
            module = selection.compiled._launcher(selection.call)
            self.kernels.append((module.interface.name, module.trace(selection.call)))


def program_sizes(call):
    """The name and the size of each kernel's program, for a forward and a backward pass."""
    with lw.emulate("trn2"), jit.intercepted(sizes := Sizes()):
        call()
    return [(name, counts.program_size) for name, counts in sizes.kernels]


def blank(*shape, trained=True, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, requires_grad=trained)


def real_jobs(batch, tokens, heads):
    """Calls at the sizes of an 8B model, on tensors that are never touched."""
    q, k, v = (blank(batch, n, tokens, 128) for n in (heads, heads // 4, heads // 4))
    x, weight = blank(batch, tokens, 4096), blank(4096, 4096, trained=False)
    adapter, ids = (blank(16, 4096), blank(4096, 16)), torch.zeros(batch, tokens, dtype=torch.int64)
    bias = ops.T5Bias(torch.zeros(32, heads, requires_grad=True))

    def linear(outputs, features=4096):
        weight = blank(outputs, features, trained=False)
        return layer.Linear(weight, None, blank(16, features), blank(outputs, 16))

    norm, wide = layer.Norm(blank(4096, trained=False)), (linear(14336), linear(14336))
    turns = blank(2, 1, tokens, 128, trained=False)
    qkv = (linear(128 * n) for n in (heads, heads // 4, heads // 4))
    projections = layer.Heads(128, norm, *qkv, cos=turns[0], sin=turns[1])
    return {
        "Causal attention": lambda: ops.attention(q, k, v, causal=True),
        "With a T5 bias": lambda: ops.attention(q, k, v, bias, causal=True),
        "Packed, with sinks": lambda: ops.attention(
            q, k, v, causal=True, segment_ids=ids, sinks=blank(heads)
        ),
        "LoRA with dropout": lambda: ops.lora_linear(x, weight, *adapter, dropout_p=0.1, seed=1),
        "The MLP's half of a layer": lambda: layer.mlp_half(
            x, layer.Hidden("silu", norm, *wide), layer.Output(linear(4096, 14336))
        ),
        "Attention's half of a layer": lambda: layer.attention_half(
            x, projections, layer.Output(linear(4096, 128 * heads)), causal=True
        ),
    }


def report(job):
    print(f"\n{job.name}")
    print(
        f"  {'':16}{'GFLOP':>8}{'transposes':>12}{'HBM MB':>9}{'instructions':>14}{'program':>9}"
        f"{'SBUF KiB':>10}"
    )
    for name, counts in [*job.kernels, ("total", job.total)]:
        print(
            f"  {name:16}{counts.matmul_flops / 1e9:8.2f}{counts.transpose_flops / 1e9:12.2f}"
            f"{(counts.hbm_read_bytes + counts.hbm_written_bytes) / 1e6:9.1f}"
            f"{counts.instructions.total():14}{counts.program_size:9}"
            f"{counts.peak_sbuf_bytes // 1024:10}"
        )
    print(f"  {'least':16}{job.flops / 1e9:8.2f}{0:12.2f}{job.bytes / 1e6:9.1f}")
    print(
        f"  Over the least: Tensor engine work {job.work:.2f}, its cycles {job.cycles:.2f}, "
        f"HBM traffic {job.traffic:.2f}",
        flush=True,
    )


def report_sizes():
    for sizes in REAL_SIZES:
        print("\nInstructions in each program at batch {}, {} tokens, {} heads".format(*sizes))
        for name, call in real_jobs(*sizes).items():
            found = program_sizes(call)
            each = ", ".join(f"{kernel} {size}" for kernel, size in found)
            print(f"  {name}: {sum(size for _, size in found)} ({each})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=int, default=1, help="divides the lengths and features")
    scale = parser.parse_args().scale
    report_sizes()
    report(attention(2048 // scale))
    report(attention(2048 // scale, heads=1))
    report(attention(2048 // scale, t5=True))
    report(lora(2048 // scale, 4096 // scale))
    report(lora(2048 // scale, 4096 // scale, dropout_p=0.1))
