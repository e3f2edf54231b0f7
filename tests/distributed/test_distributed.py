"""Context parallelism equals one process. Each group of processes starts once, for all its cases.

The processes run `check.run` with the library swapped for one that shards its inputs, so results
and gradients are held to the same tolerance rule as `ops.attention`.
"""

import contextlib
import datetime
import functools
import itertools
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from operator_cases import BF16, F16, F32, heads, needs_gpu, soft_cap
from torch.utils.checkpoint import checkpoint

import lorawave as lw
from lorawave import check, distributed, ops
from lorawave.distributed import context_parallel_attention
from lorawave.ops import attention_op

MODES = ("ring", "all_to_all")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
B, S, D = 2, 24, 8  # 24 positions make whole chunks for 1 to 4 ranks.


class Summed(torch.autograd.Function):
    """A replicated tensor: its gradient is the sum of the ranks' shares."""

    @staticmethod
    def forward(ctx, tensor):
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx, share):
        total = share.to(F32, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total


def sharded_attention(mode, q, k, v, bias=None, *, local_masks=False, **options):
    """`ops.attention` on whole tensors, by way of their shards."""

    def rows(x):
        return distributed.shard(x, 2) if x.dim() == 4 and x.shape[2] > 1 else x

    if isinstance(bias, torch.Tensor):
        bias = rows(bias)
    elif isinstance(bias, ops.RelativeBias):
        bias = ops.RelativeBias(rows(bias.table), bias.min_distance, bias.outside)
    for name in {"key_mask", "segment_ids"} & set(options) if local_masks else ():
        options[name] = distributed.shard(options[name], 1)
    found = context_parallel_attention(rows(q), rows(k), rows(v), bias, mode=mode, **options)
    if options.get("return_lse"):
        return tuple(distributed.unshard(x, 2) for x in found)
    return distributed.unshard(found, 2)


def matches(extra=None, make=None, *, dtype=F32, frozen=(), sizes=(), local=False, **options):
    """A case. `extra(H)` gives more tensors, and `make` turns the one named table into a bias."""

    def case(mode, device):
        count = 6 if dist.get_world_size() == 3 else 4
        shape = {"batch": B, "count": count, "queries": S, "keys": S, "size": D, **dict(sizes)}

        def call(library, table=None, **x):
            if library is not ops:
                return library.attention(**x, **options, **({"bias": make(table)} if make else {}))
            x = {name: Summed.apply(t) if t.requires_grad else t for name, t in x.items()}
            if make:
                x["bias"] = make(table if table is None else Summed.apply(table))
            return sharded_attention(mode, **x, **options, local_masks=local)

        def inputs():
            return heads(**shape, dtype=dtype) | (extra(count) if extra else {})

        rows = check.run(check.Case("", inputs, call, frozen), device)
        assert all(row.passed for row in rows), rows

    return case


def dense(shape):
    def extra(count):
        return {"bias": torch.randn([{"b": B, "h": count, "s": S, "1": 1}[n] for n in shape])}

    return extra


def t5_table(count):
    return {"table": torch.randn(8, count)}


def padding(count):
    """The first sequence has no key in the first rank's chunks, and the second none at all."""
    mask = torch.rand(B, S) < 0.8
    mask[0, :6] = mask[0, -6:] = mask[1] = False
    return {"key_mask": mask}


def packed(count):
    return {"segment_ids": torch.rand(B, S).lt(0.2).cumsum(1), "key_mask": torch.rand(B, S) < 0.8}


def sentinels(count):
    bias = torch.randn(1, 1, S, S)
    bias[..., 3, :] = bias[..., 5, :9] = torch.finfo(F32).min
    bias[..., 7, :] = bias[..., 8, 2:] = -math.inf
    return {"bias": bias}


def t5(table):
    return ops.T5Bias(table, max_distance=16, bidirectional=True)


def everything(dtype, length, size):
    def extra(count):
        return t5_table(count) | {"key_mask": torch.rand(B, length) < 0.9}

    sizes = {"kv_heads": 2, "queries": length, "keys": length, "size": size}
    window = (length // 2, 0)
    return matches(extra, t5, dtype=dtype, sizes=sizes, window=window, dropout_p=0.1, seed=5)


def own(batch, queries, keys, dtype=F32):
    """A rank's q, k and v, with a head for each rank."""
    inputs = heads(batch, dist.get_world_size(), queries, keys, D, dtype)
    return [x.requires_grad_() for x in inputs.values()]


def inference(mode, device):
    x = heads(B, dist.get_world_size(), S, S, D) | {"bias": torch.randn(1, 1, 1, S)}
    with torch.inference_mode():
        found = sharded_attention(mode, **x, causal=True)
        torch.testing.assert_close(found, ops.attention(**x, causal=True))


def drawn_seed(mode, device):
    """Ranks whose generators differ share one mask, and a checkpoint draws it again."""
    q, k, v = own(1, S, S)
    torch.manual_seed(0)
    expected = ops.attention(q, k, v, dropout_p=0.5)
    torch.manual_seed(dist.get_rank())
    attend = functools.partial(sharded_attention, mode, dropout_p=0.5)
    found = checkpoint(attend, q, k, Summed.apply(v), use_reentrant=False)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), v) for x in (found, expected)))


def autocast(mode, device):
    q, k, v = own(1, 4, 4)
    with torch.autocast("cpu", BF16):
        found = context_parallel_attention(q, k, v, mode=mode)
    expected = context_parallel_attention(*(x.to(BF16) for x in (q, k, v)), mode=mode)
    assert found.dtype == BF16 and torch.equal(found, expected)
    assert torch.autograd.grad(found.sum(), k)[0].dtype == F32


def subgroup(mode, device):
    """Of the last two ranks, whose numbers in it are not their own."""
    members = list(range(dist.get_world_size()))[-2:]
    group, x = dist.new_group(members), heads(1, 2, 8, 8, D)
    if dist.get_rank() not in members:
        with pytest.raises(ValueError, match="does not include this process"):
            distributed.shard(x["q"], 2, group)
        return
    local, options = (distributed.shard(t, 2, group) for t in x.values()), {"dropout_p": 0.2}
    found = context_parallel_attention(*local, group=group, mode=mode, seed=1, **options)
    expected = ops.attention(**x, seed=1, **options)
    torch.testing.assert_close(distributed.unshard(found, 2, group), expected)


def mistakes(mode, device):
    """Only the last rank errs, yet all raise, and the group still works afterwards."""
    last = dist.get_rank() == dist.get_world_size() - 1
    right = dict(zip("qkv", own(1, 4, 4))) | {"mode": mode}
    for wrong, message in [
        (dict(zip("qkv", own(1, 6, 6))), r"disagree on 'q'.*4, 8\].*6, 8\]"),
        (dict(zip("qkv", own(1, 5, 5))), "odd length 5"),
        (dict(zip("qkv", own(1, 4, 4, dtype=F16))), "disagree on 'q'.*float16"),
        ({"k": right["k"].detach()}, "disagree on 'k'.*with a gradient"),
        ({"v": None}, "'v' must be a torch.Tensor"),
        ({"causal": True}, "disagree on 'causal'"),
        ({"window": (-1, -3)}, "'window'"),
        ({"bias": torch.zeros(1, 1, 4, 4)}, "'bias' has shape"),
        ({"key_mask": torch.ones(1, 3, dtype=torch.bool)}, "'key_mask' has shape"),
        ({"mode": MODES[mode == "ring"]}, "disagree on 'mode'"),
        ({"mode": "p2p"}, "'ring' or 'all_to_all'"),
        ({"casual": True}, "casual"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            context_parallel_attention(**right | (wrong if last else {}))
    with pytest.raises(ValueError, match=r"'query_offset' is needed"):
        context_parallel_attention(*own(1, 4, 6), causal=True, mode=mode)
    context_parallel_attention(**right).sum().backward()


def head_counts(mode, device):
    case = matches(sizes={"count": 5, "batch": 1}, causal=True)
    refusal = pytest.raises(ValueError, match=r"5 heads.*mode='ring'")
    with refusal if mode == "all_to_all" else contextlib.nullcontext():
        case(mode, device)


def empty(mode, device):
    for batch, queries, keys in [(0, 4, 4), (1, 0, 4), (1, 4, 0)]:
        inputs = own(batch, queries, keys)
        out = context_parallel_attention(*inputs, mode=mode)
        assert out.shape == inputs[0].shape and not out.any()
        assert not any(x.any() for x in torch.autograd.grad(out.sum(), inputs))


def order(mode, device):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for dtype in (torch.int16, torch.int64, BF16):
        whole = torch.arange(2 * ranks).repeat_interleave(3).expand(2, -1).to(dtype)
        local = distributed.shard(whole, -1)
        assert local[0].tolist() == [rank] * 3 + [2 * ranks - 1 - rank] * 3
        assert torch.equal(distributed.unshard(local, 1), whole)
    with pytest.raises(ValueError, match=f"length 25 .* multiple of {2 * ranks}"):
        distributed.shard(torch.zeros(25), 0)
    with pytest.raises(ValueError, match="'dim' is 1"):
        distributed.shard(torch.zeros(24), 1)
    with pytest.raises(ValueError, match="disagree on 'local'"):
        distributed.unshard(torch.zeros(2 + 2 * rank), 0)


def overlap(mode, device):
    """A step's transfer starts before its blocks and ends after them. Hidden blocks never run."""
    events, ranks, transfer = [], dist.get_world_size(), dist.batch_isend_irecv

    def logged(letter, function):
        return lambda *arguments: (events.append(letter), function(*arguments))[1]

    def start(operations):
        return [mock.Mock(wait=logged("w", request.wait)) for request in transfer(operations)]

    with (
        mock.patch.object(dist, "batch_isend_irecv", logged("s", start)),
        mock.patch.object(attention_op, "attend", logged("b", attention_op.attend)),
    ):
        context_parallel_attention(*own(1, 4, 4), causal=True)
    assert "".join(letter for letter, _ in itertools.groupby(events)) == "sbw" * (ranks - 1) + "b"
    assert events.count("b") == 2 * ranks + 1


CASES = {
    "plain": matches(return_lse=True),
    "causal t5": matches(t5_table, ops.T5Bias, causal=True, scale=1.0),
    "causal t5 bf16": matches(t5_table, ops.T5Bias, causal=True, dtype=BF16),
    "causal bf16": matches(causal=True, dtype=BF16),
    "shared table": matches(
        lambda count: {"table": torch.randn(9)}, lambda x: ops.RelativeBias(x, -4), window=(7, 2)
    ),
    "table per head": matches(
        lambda count: {"table": torch.randn(count, 9)}, lambda x: ops.RelativeBias(x, 0, "zero")
    ),
    "table per query": matches(
        lambda count: {"table": torch.randn(B, count, S, 7)}, lambda x: ops.RelativeBias(x, -3)
    ),
    "alibi": matches(make=ops.Alibi, causal=True),
    "trained slopes": matches(lambda count: {"table": torch.rand(count)}, ops.Alibi),
    **{name: matches(dense(name), causal=True) for name in ("1hss", "b1ss", "111s")},
    **{name: matches(dense(name), window=(5, 3)) for name in ("11ss", "bhss")},
    **{name: matches(dense(name)) for name in ("bh1s", "1hs1", "s")},
    "sentinels": matches(sentinels),
    "one key head": matches(
        t5_table, t5, sizes={"batch": 1, "kv_heads": 1, "value_size": 4}, causal=True
    ),
    "empty rows": matches(padding, causal=True),
    "sinks": matches(lambda count: padding(count) | {"sinks": torch.randn(count)}, return_lse=True),
    "local masks": matches(packed, local=True),
    "whole masks": matches(packed),
    "offset": matches(t5_table, t5, sizes={"keys": 48}, query_offset=24, window=(9, 0)),
    "stored offset": matches(lambda count: {"query_offset": torch.tensor(5)}, causal=True),
    "score_mod": matches(
        score_mod=lambda s, b, h, i, j: soft_cap(s + (h + 1) * (i - 2 * j) / 50, b, h, i, j)
    ),
    "trained scale": matches(lambda count: {"scale": torch.tensor(-0.4)}),
    "frozen keys": matches(dense("11ss"), frozen=("q", "k")),
    "only the bias": matches(t5_table, t5, frozen=("q", "k", "v")),
    "everything": everything(F32, S, D),
    "everything compiled": everything(BF16, 264, 64),
    **{f.__name__: f for f in (inference, drawn_seed, autocast, subgroup, mistakes, head_counts)},
    **{f.__name__: f for f in (empty, order, overlap)},
}
COMPILED = ["everything compiled"]
RING_ONLY = ["order", "overlap"]
BRIEF = {
    2: ["everything", "b1ss", "111s", "empty rows", "inference", "mistakes", "order"],
    3: ["1hss", "table per query", "overlap", "subgroup", "mistakes"],
    4: ["one key head"],
}


def work(rank, ranks, folder, names, place):
    device = torch.device("cuda", rank) if place == "cuda" else torch.device("cpu")
    if place == "cuda":
        torch.cuda.set_device(device)
    torch.set_num_threads(1)
    os.environ.update(LOOPBACK)
    dist.init_process_group(
        "nccl" if place == "cuda" else "gloo",
        store=dist.FileStore(f"{folder}/store", ranks),
        rank=rank,
        world_size=ranks,
        timeout=datetime.timedelta(minutes=5),
    )
    for name in names:
        for mode in MODES[:1] if name in RING_ONLY else MODES:
            torch.manual_seed(0)
            try:
                with lw.emulate(place) if place == "interpreter" else contextlib.nullcontext():
                    CASES[name](mode, device)
            except BaseException:  # Which includes pytest's own failures.
                raise AssertionError(f"{name}, {mode}:\n{traceback.format_exc()}") from None
    dist.destroy_process_group()


def run(ranks, names, place):
    """Ranks are forked from a server that has imported torch, which saves each some seconds."""
    multiprocessing.set_forkserver_preload(["torch._dynamo", "lorawave.check", "pytest"])
    with tempfile.TemporaryDirectory() as folder:
        arguments = ranks, folder, names, place
        torch.multiprocessing.start_processes(work, arguments, ranks, start_method="forkserver")


@pytest.mark.parametrize("ranks", BRIEF)
def test_ranks_equal_one_process(ranks):
    run(ranks, BRIEF[ranks], "interpreter")


@pytest.mark.full
@pytest.mark.parametrize("ranks", BRIEF)
def test_remaining_cases(ranks):
    run(ranks, [name for name in CASES if name not in BRIEF[ranks] + COMPILED], "interpreter")


@pytest.mark.full
def test_one_rank():
    run(1, ["everything", "bhss"], "interpreter")


@pytest.mark.full
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_compiled_kernels(ranks):
    run(ranks, COMPILED, "cpu")


@needs_gpu
def test_nccl():
    run(min(torch.cuda.device_count(), 4), COMPILED, "cuda")


def test_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        context_parallel_attention(**heads(1, 1, 4, 4, D))


@pytest.mark.full
@pytest.mark.parametrize("mode", MODES)
def test_torchrun_example(mode):
    script = Path(__file__).parents[2] / "playground" / "context_parallel.py"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    out = subprocess.check_output([*command, script, mode], env=os.environ | LOOPBACK, text=True)
    losses = [float(x) for x in out.partition("loss:")[2].splitlines()[0].split()]
    assert losses[-1] < losses[0] and f"2 ranks in {mode} mode" in out
