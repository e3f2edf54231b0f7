"""Sinks: one more logit in each row's softmax, with no value."""

import math

import pytest
import torch
from operator_cases import BF16, F32, assert_matches, broadly, heads, interpreted

from lorawave import ops, reference


def test_the_reference_takes_a_sink_for_a_key_without_a_value():
    (q, k, v), sinks = heads(1, 2, 5, 7, 8).values(), torch.randn(2)
    k0, v0 = (torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
    bias = torch.nn.functional.pad(sinks.view(2, 1, 1), (7, 0))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k0, v0, bias)
    torch.testing.assert_close(reference.attention(q, k, v, sinks=sinks), expected)


def test_a_sliding_window_over_grouped_heads(place):
    def call(library, **x):
        return library.attention(**x, causal=True, window=(127, 0))

    inputs = heads(2, 4, 300, 300, 64, BF16, kv_heads=2) | {"sinks": (3 * torch.randn(4)).to(BF16)}
    assert_matches(call, inputs, place)


@broadly
@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_extreme_sinks_and_rows_without_keys(place, dtype, queries):
    def call(library, **x):
        return library.attention(**x, key_mask=mask, return_lse=True)

    mask = torch.arange(30, device=place.device) < torch.tensor([[25], [0]], device=place.device)
    sinks = torch.tensor([-math.inf, -1e4, 0.5, 300.0])
    assert_matches(call, heads(2, 4, queries, 30, 8, dtype, kv_heads=2) | {"sinks": sinks}, place)


@interpreted
@pytest.mark.parametrize("shape", [(), (20, 1), None], ids=str)
def test_a_bias_for_all_keys_trades_with_the_sink(place, shape):
    """So does the far end of a table."""

    def call(library, table, **x):
        return library.attention(
            **x, bias=ops.RelativeBias(table, -900) if shape is None else table
        )

    inputs = {"table": torch.randn((3,) if shape is None else shape), "sinks": torch.randn(2) + 3}
    assert_matches(call, heads(1, 2, 20, 20, 16) | inputs, place)


@interpreted
@pytest.mark.parametrize("sizes", [(1, 2, 9, 9), (1, 2, 0, 9), (1, 2, 9, 0), (0, 2, 9, 9)], ids=str)
def test_sinks_alone_may_be_trained(place, sizes):
    inputs = heads(*sizes, 16) | {"sinks": torch.randn(2)}
    assert_matches(lambda library, **x: library.attention(**x), inputs, place, tuple("qkv"))
