"""A patched model under DDP and FSDP2 on two gloo processes, against one unpatched process."""

import copy
import datetime

import pytest
import torch
from patch_models import Shapes, assert_same, base_model, batch, with_lora
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import lorawave as lw

RANKS = 2


def ddp(model):
    return DistributedDataParallel(model), lw.patch(model, strict=True)


def shard(model):
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in model.modules():
        if type(module).__name__ in ("T5Block", "LlamaDecoderLayer"):
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def patch_then_shard(model):
    report = lw.patch(model, strict=True)
    return shard(model), report


def shard_then_patch(model):
    return shard(model), lw.patch(model, strict=True)


def trained(model, batches):
    """The gradients of the second step, which depend on the first."""
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.SGD(parameters.values(), lr=0.05)
    for _ in range(2):
        optimizer.zero_grad()
        for inputs in batches:
            (model(**inputs, use_cache=False).loss / len(batches)).backward()
        optimizer.step()
    grads = {name.removeprefix("module."): p.grad for name, p in parameters.items()}
    return {name: g.full_tensor() if hasattr(g, "full_tensor") else g for name, g in grads.items()}


def worker(rank, store):
    torch.set_num_threads(1)
    patience = datetime.timedelta(minutes=3)
    dist.init_process_group("gloo", f"file://{store}", patience, RANKS, rank)
    for kind in ("t5", "llama"):
        torch.manual_seed(0)
        plain = with_lora(base_model(kind), target_modules=["q", "v", "q_proj", "v_proj"]).train()
        batches = [batch(plain) for _ in range(RANKS)]
        expected = trained(copy.deepcopy(plain), batches)
        for prepare in (ddp, patch_then_shard, shard_then_patch):
            model = copy.deepcopy(plain)
            if prepare is shard_then_patch:
                model.gradient_checkpointing_enable()
            model, report = prepare(model)
            with lw.emulate("interpreter"):
                with Shapes() as shapes, torch.no_grad():
                    model(**batches[rank])
                assert not shapes.ending_in((13, 13), (11, 11), (11, 13))
                assert_same(trained(model, batches[rank : rank + 1]), expected)
            assert all(report.calls.values())
            assert all(report.layers.calls.values()) and not report.layers.unfused
    dist.destroy_process_group()


@pytest.mark.full
def test_ddp_and_fsdp2(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), nprocs=RANKS)
