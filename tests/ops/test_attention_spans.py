"""Segments and the key mask skip the tiles that they hide, and are right in any order."""

import math

import pytest
import torch
from conftest import places
from operator_cases import BF16, assert_matches, broadly, full, gradients, heads, leaves, needs_gpu

import lorawave as lw
from lorawave import ops
from lorawave.kernels.spans import find_ranges, find_spans

# The interpreter skips nothing, so these need compiled code.
compiled = pytest.mark.parametrize("place", [*places(), full("sm_90a")], indirect=True)


def runs(*lengths, ids=None):
    ids = torch.tensor(ids or range(len(lengths)))
    return ids.repeat_interleave(torch.tensor(lengths))


LENGTH = 600
IDS = {
    "packed": runs(70, 400, 1, 129),
    "one document": runs(LENGTH),
    "on the tiles' edges": runs(128, 384, 88),
    "unsorted, then padding": runs(290, 10, 270, 30, ids=[7, -3, 2, 0]),
    "a document in two pieces": runs(260, 70, 270, ids=[1, 2, 1]),
    "interleaved": torch.arange(LENGTH) % 5,
    "alike in 32 bits": runs(
        200, 130, 100, 70, 100, ids=[5, 5 + 2**32, 2**30, -(2**63), 5 + 2**32]
    ),
}


@compiled
@pytest.mark.parametrize("name", IDS)
def test_ids_in_any_order(place, name):
    def call(library, **x):
        return library.attention(**x, causal=True, segment_ids=ids)

    ids = torch.stack([IDS[name], IDS["packed"].flip(0)]).to(place.device)
    assert_matches(call, heads(2, 2, LENGTH, LENGTH, 64, BF16, kv_heads=1), place)


MASKS = {
    "padded on the right": runs(270, 330) == 0,
    "padded on the left": runs(300, 300) == 1,
    "with a hole": runs(200, 1, 399) != 1,
    "empty": runs(LENGTH) == 1,
}


@compiled
@pytest.mark.parametrize("name", MASKS)
def test_any_key_mask(place, name):
    def call(library, **x):
        return library.attention(**x, key_mask=mask)

    mask = torch.stack([MASKS[name], runs(LENGTH) == 0]).to(place.device)
    assert_matches(call, heads(2, 1, 130, LENGTH, 64, BF16), place)


@pytest.mark.full
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32], ids=str)
def test_segments_with_a_key_mask_and_a_table(place, dtype, shared):
    ids = IDS["packed"][None].to(place.device, dtype)
    options = {"key_mask": MASKS["padded on the right"][None].to(place.device)}
    options["segment_ids"] = ids if shared else (ids.roll(50), ids.long())

    def call(library, table, **x):
        return library.attention(**x, bias=ops.T5Bias(table, 20, bidirectional=True), **options)

    inputs = heads(1, 2, LENGTH, LENGTH, 64, BF16) | {"table": torch.randn(32, 2)}
    assert_matches(call, inputs, place)


@compiled
def test_hidden_tiles_are_not_visited(place):
    """A visit would multiply the other document's NaN by a weight of 0."""
    ids = torch.stack([runs(256, 344)] * 2).to(place.device)
    inputs = heads(2, 2, LENGTH, LENGTH, 64, BF16, kv_heads=1)
    for x in inputs.values():
        x[0, :, :256] = x[1, :, 256:] = math.nan
    inputs = leaves(inputs, place.device)
    out = ops.attention(**inputs, causal=True, segment_ids=ids)
    for x in (out, *gradients(out, inputs)):
        assert x[0, :, 256:].isfinite().all() and x[1, :, :256].isfinite().all()


@broadly
def test_a_packed_batch_has_exact_spans(place):
    ids = runs(130, 100, 26, ids=[4, 9, 0])[None].to(place.device)
    spans = torch.empty(1, 4, 256, dtype=torch.int32, device=place.device)
    find_spans(ids, ids, None, spans, ids)
    assert spans[0, :3, ::64].tolist() == [[0, 0, 0, 130], [130, 130, 230, 256], [130, 130, 0, 0]]


@broadly
@pytest.mark.parametrize("order", [range(6), [3, -1, 9, 0, 3, 5]], ids=["sorted", "unsorted"])
def test_ranges_of_ids_leave_the_spans_as_they_were(place, order):
    ids = runs(700, 1348, 5, 1000, 19, 100, ids=list(order))[None].to(place.device)
    spans = torch.empty(2, 1, 4, ids.shape[1], dtype=torch.int32, device=place.device)
    find_ranges(ids, ranges := ids.new_empty(1, 2, 4))
    assert ranges[0].T.tolist() == [[x.min(), x.max()] for x in ids[0].split(1024)]
    for found, given in zip(spans, (None, ranges)):
        find_spans(ids, ids, None, found, ids, given)
    assert torch.equal(*spans)


def test_a_packed_step_takes_one_more_launch():
    inputs = leaves(heads(1, 1, 9, 9, 8), "cpu")
    with lw.emulate("interpreter") as launched:
        ops.attention(**inputs, causal=True, segment_ids=runs(4, 5)[None]).sum().backward()
    names = [kernel.name for kernel in launched]
    assert names == ["find_spans", "attention", "attention_dq", "attention_dkv"]


@needs_gpu
def test_tiles_are_claimed_on_several_streams_and_in_a_graph():
    inputs = leaves(heads(2, 16, 4096, 4096, 64, BF16, kv_heads=4), "cuda")
    ids = torch.rand(2, 4096, device="cuda").lt(0.003).cumsum(1)

    def step():
        own = {name: x.detach().requires_grad_() for name, x in inputs.items()}
        out = ops.attention(**own, causal=True, segment_ids=ids)
        return [out.detach(), *gradients(out, own)]

    expected, found, streams = step(), [], [torch.cuda.Stream() for _ in range(3)]
    torch.cuda.synchronize()
    for stream in [*streams, torch.cuda.default_stream()] * 3:
        with torch.cuda.stream(stream):
            found += step()
    torch.cuda.synchronize()
    assert all(map(torch.equal, found, expected * 12))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    for _ in range(3):
        ids.copy_(ids.roll(777, 1))
        graph.replay()
        assert all(map(torch.equal, replayed, step()))
