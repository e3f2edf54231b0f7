"""Trains causal attention with LoRA and a T5 bias on a sequence that several processes share.

    torchrun --nproc-per-node 2 playground/context_parallel.py [ring | all_to_all]

It uses NCCL if every process has a GPU, and gloo on the CPU otherwise.
"""

import functools
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

from lorawave import distributed, ops, reference

HEADS, SIZE, RANK = 12, 16, 4
WIDTH = HEADS * SIZE


class Layer(nn.Module):
    def __init__(self, library, attention):
        super().__init__()
        torch.manual_seed(0)
        self.lora_linear, self.attention = library.lora_linear, attention
        self.register_buffer("weight", torch.randn(3 * WIDTH, WIDTH) / WIDTH**0.5)
        self.a = nn.Parameter(torch.randn(RANK, WIDTH) / WIDTH**0.5)
        self.b = nn.Parameter(torch.zeros(3 * WIDTH, RANK))
        self.table = nn.Parameter(torch.zeros(32, HEADS))

    def forward(self, x):
        qkv = self.lora_linear(x, self.weight, self.a, self.b).unflatten(-1, (3, HEADS, SIZE))
        heads = self.attention(*qkv.permute(2, 0, 3, 1, 4), ops.T5Bias(self.table), causal=True)
        return heads.transpose(1, 2).flatten(2)


def train(model, x, target):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=20.0), []
    for _ in range(5):
        loss = nn.functional.mse_loss(model(x), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


if __name__ == "__main__":
    mode = sys.argv[1] if sys.argv[1:] else "ring"
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    ranks = dist.get_world_size()

    torch.manual_seed(1)
    x = torch.randn(1, 64 * ranks, WIDTH).to(device)
    whole = Layer(reference, reference.attention).to(device)
    target = torch.zeros_like(x)

    # Each rank's loss is the mean over its own tokens, and DDP averages the ranks' gradients.
    layer = Layer(ops, functools.partial(distributed.context_parallel_attention, mode=mode))
    model = nn.parallel.DistributedDataParallel(layer.to(device))
    losses = train(model, distributed.shard(x, 1), distributed.shard(target, 1)) / ranks
    dist.all_reduce(losses)

    assert torch.allclose(losses, train(whole, x, target), rtol=1e-4)
    assert all(torch.allclose(*p, atol=1e-5) for p in zip(layer.parameters(), whole.parameters()))
    if dist.get_rank() == 0:
        print("loss:", *(f"{loss:.4f}" for loss in losses.tolist()))
        print(f"{ranks} ranks in {mode} mode on {device.type} match torch in one process")
    dist.destroy_process_group()
