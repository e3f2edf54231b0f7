"""Where tiles are few, attention cuts its long loop into parts: the keys, or a group's heads."""

import math
import re

import pytest
import torch
from conftest import places
from operator_cases import (
    BF16,
    F32,
    assert_matches,
    broadly,
    full,
    gradients,
    heads,
    leaves,
    soft_cap,
)

import lorawave as lw
from lorawave import ops
from lorawave.kernels import tuning
from lorawave.ops import attention_gradients

HOPPER = "cuda" if "cuda" in places() else "sm_90a"


@pytest.fixture
def short_loops(monkeypatch):
    monkeypatch.setattr(tuning, "LONG_LOOP", 0)
    monkeypatch.setattr(tuning, "FIXED_ROWS", 0)
    monkeypatch.setattr(attention_gradients, "machine", lambda _: (True, 128))


def kernels_for(batch, count, kv_heads, queries, keys):
    inputs = leaves(heads(batch, count, queries, keys, 1, kv_heads=kv_heads), "cpu")
    names = set()
    with lw.emulate("sm_90a"), lw.jit.intercepted(lambda kernel, _: names.add(kernel.__name__)):
        ops.attention(**inputs, causal=True, query_offset=keys - queries).sum().backward()
    return names


def test_only_few_long_loops_are_cut():
    assert "merge_parts" in kernels_for(1, 32, 8, 1, 32768)
    assert "add_parts" in kernels_for(4, 14, 2, 1024, 1024)
    assert "add_parts" in kernels_for(1, 45, 3, 256, 256)
    for sizes in [(1, 32, 8, 1, 500), (32, 32, 8, 1, 8192), (1, 4, 2, 128, 128)]:
        assert not kernels_for(*sizes) & {"merge_parts", "add_parts"}
    assert "add_parts" not in kernels_for(4, 32, 8, 2048, 2048)


def test_a_part_visits_only_its_own_keys():
    with lw.emulate("cpu") as launched:
        ops.attention(*heads(1, 6, 1, 9001, 64, BF16, 2).values(), causal=True, query_offset=9000)
    assert not [remark for remark in launched[0].remarks if "skipping" in remark]


@pytest.mark.parametrize("keys", [full(4096), 9001])
def test_decoding_with_a_long_cache(place, keys):
    def call(library, **x):
        return library.attention(**x, causal=True, query_offset=keys - 1, return_lse=True)

    assert_matches(call, heads(1, 6, 1, keys, 64, BF16, kv_heads=2), place, frozen=("q", "k", "v"))


OPTIONS = {
    "table": lambda x: {"bias": ops.T5Bias(x), "causal": True},
    "parts without a visible key": lambda _: {"window": (300, 0)},
    "no visible key": lambda x: {"key_mask": x.new_zeros(2, 1100, dtype=torch.bool)},
    "sinks": lambda x: {"sinks": x[0] + 6},
    "dropout": lambda _: {"dropout_p": 0.3, "seed": 1, "score_mod": soft_cap},
}


@broadly
@pytest.mark.parametrize("queries", [1, full(5)])
@pytest.mark.parametrize("name", OPTIONS)
def test_parts_of_the_keys_take_every_option(place, short_loops, name, queries):
    def call(library, table, **x):
        return library.attention(**x, **OPTIONS[name](table), query_offset=1090, return_lse=True)

    inputs = heads(2, 2, queries, 1100, 16, kv_heads=1) | {"table": torch.randn(32, 2)}
    assert_matches(call, inputs, place, frozen=() if name in ("table", "sinks") else ("table",))


def test_a_negation_never_reaches_a_maximum_that_ptxas_might_fuse(short_loops):
    """On a GPU, that made "parts without a visible key" wrong for one query."""
    calls, inputs = [], heads(2, 2, 1, 1100, 16, kv_heads=1)
    with lw.jit.intercepted(lambda *call: calls.append(call)):
        ops.attention(**inputs, window=(300, 0), query_offset=1090)
    ptx = lw.compile(calls[0][0], *calls[0][1], target="sm_90a").stages["asm"]
    compared = set(re.findall(r"%r\d+", " ".join(re.findall(r"(?:min|max)\.s32[^;]*", ptx))))
    assert compared & set(re.findall(r"not\.b32 (%r\d+)", ptx))
    assert not compared & set(re.findall(r"neg\.s32\s+(%r\d+)", ptx))


@broadly
def test_a_part_of_a_cache_may_hold_nan(place, short_loops):
    q, k, v = (x.to(place.device) for x in heads(1, 2, 1, 1600, 16, kv_heads=1).values())
    expected = ops.attention(q, k[:, :, :700], v[:, :, :700])
    k[:, :, 700:] = v[:, :, 700:] = math.nan
    offset = torch.tensor(699, device=place.device)
    torch.testing.assert_close(ops.attention(q, k, v, causal=True, query_offset=offset), expected)


@pytest.mark.parametrize("workgroups", [12, full(128)], ids=["uneven", "all"])
def test_parts_of_a_group(place, short_loops, monkeypatch, workgroups):
    def call(library, **x):
        return library.attention(**x, causal=True)

    monkeypatch.setattr(attention_gradients, "machine", lambda _: (True, workgroups))
    length = 150 + (workgroups == 12)  # A plan is kept for each signature.
    assert_matches(call, heads(2, 14, length, length, 64, BF16, kv_heads=2), place)


@broadly
@pytest.mark.parametrize("trained", ["k", "v"])
def test_one_gradient_in_parts(place, short_loops, trained):
    def call(library, **x):
        return library.attention(**x, dropout_p=0.2, seed=3)

    inputs = heads(1, 3, 41, 53, 16, F32, kv_heads=1, value_size=24)
    assert_matches(call, inputs, place, frozen=tuple(set(inputs) - {trained}))


@pytest.mark.full
@pytest.mark.parametrize(("size", "value_size"), [(192, 192), (192, 128)])
def test_the_sums_of_wide_heads_are_found_apart(place, short_loops, monkeypatch, size, value_size):
    monkeypatch.setattr(attention_gradients, "shares_a_launch", lambda *_: False)

    def call(library, **x):
        return library.attention(**x, causal=True)

    assert_matches(call, heads(1, 2, 150, 150, size, BF16, 1, value_size=value_size), place)


def test_parts_repeat_exactly(place, short_loops):
    inputs = leaves(heads(2, 14, 150, 150, 64, BF16, kv_heads=2), place.device)
    first, second = (gradients(ops.attention(**inputs, causal=True), inputs) for _ in range(2))
    assert all(map(torch.equal, first, second))


WIDE = {
    "causal": lambda device: {"causal": True},
    "dropout": lambda device: {"dropout_p": 0.2, "seed": 3, "window": (70, 9)},
    "padded": lambda device: {"key_mask": (torch.arange(200, device=device) % 150 > 9)[None]},
    "packed": lambda device: {"segment_ids": torch.arange(200, device=device)[None] // 70},
}


@pytest.mark.parametrize("place", ["interpreter", full(HOPPER)], indirect=True)
@pytest.mark.parametrize(
    ("name", "size", "value_size"),
    [
        *((name, 192, 192) for name in WIDE),
        ("causal", 136, 192),
        ("padded", 160, 128),
        ("causal", 256, 256),
    ],
)
def test_both_gradients_of_wide_heads_in_one_launch(place, monkeypatch, name, size, value_size):
    calls, kernel = [], attention_gradients.attention_dk_or_dv
    monkeypatch.setattr(attention_gradients, "machine", lambda _: (True, 128))
    monkeypatch.setattr(attention_gradients, "_is_on_hopper", lambda x: True)
    monkeypatch.setattr(attention_gradients, "keeps_both_sums", lambda *_: False)
    monkeypatch.setattr(
        attention_gradients, "attention_dk_or_dv", lambda *x: calls.append(kernel(*x))
    )

    def call(library, **x):
        return library.attention(**x, **WIDE[name](x["q"].device))

    assert_matches(call, heads(1, 2, 200, 200, size, BF16, 1, value_size=value_size), place)
    assert calls
