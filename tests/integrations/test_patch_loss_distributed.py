"""Lazy logits under DDP and FSDP2 on two gloo processes, against the same setup unpatched."""

import copy
import datetime
from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
from patch_models import assert_same, base_model, batch, with_lora
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import lorawave as lw
from lorawave.integrations import logits_recipe

RANKS = 2


def shard(model, head=False, **options):
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in [model.get_output_embeddings()] * head + [model]:
        fully_shard(module, mesh=mesh, **options)
    return model


WRAPPERS = (
    DistributedDataParallel,
    partial(DistributedDataParallel, find_unused_parameters=True),
    partial(DistributedDataParallel, static_graph=True),
    shard,
    partial(shard, head=True, reshard_after_forward=True),
)


def trained(model, inputs, reads):
    """The second step's gradients, and its logits, which are read after the optimizer's step."""
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.SGD(parameters.values(), lr=0.05)
    for _ in range(2):
        optimizer.zero_grad()
        outputs = model(**inputs, use_cache=False)
        (outputs.loss + outputs.logits.square().mean() if reads else outputs.loss).backward()
        optimizer.step()
    grads = {name: p.grad for name, p in parameters.items()}
    whole = {name: g.full_tensor() if hasattr(g, "full_tensor") else g for name, g in grads.items()}
    return whole, outputs.logits


def worker(rank, store):
    torch.set_num_threads(1)
    patience = datetime.timedelta(minutes=3)
    dist.init_process_group("gloo", f"file://{store}", patience, RANKS, rank)
    for wrap, frozen, reads in product(WRAPPERS, (True, False), (False, True)):
        torch.manual_seed(0)
        plain = base_model("granite", num_hidden_layers=1, logits_scaling=2.0).train()
        plain = with_lora(plain, target_modules=["q_proj"]) if frozen else plain
        inputs, patched = [batch(plain) for _ in range(RANKS)][rank], copy.deepcopy(plain)
        report = lw.patch(patched)
        expected, expected_logits = trained(wrap(plain), inputs, reads)
        spy = mock.patch.object(logits_recipe, "values", wraps=logits_recipe.values)
        with lw.emulate("interpreter"), spy as values:
            found, logits = trained(wrap(patched), inputs, reads)
        assert (sum(report.loss.calls.values()), values.call_count) == (2, 2 * reads), wrap
        assert_same(found | {"logits": logits}, expected | {"logits": expected_logits})
    dist.destroy_process_group()


@pytest.mark.full
def test_ddp_and_fsdp2(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), nprocs=RANKS)
