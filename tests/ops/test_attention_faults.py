"""Inputs on which other attention libraries have failed, and arguments that must be refused."""

import math

import pytest
import torch
from operator_cases import (
    BF16,
    F16,
    assert_matches,
    broadly,
    gradients,
    heads,
    leaves,
    needs_gpu,
)

import lorawave as lw
from lorawave import ops, reference

LOWEST = torch.finfo(torch.float32).min


def plain(library, **x):
    return library.attention(**x)


@broadly
def test_a_row_with_no_visible_key(place):
    hidden = torch.ones(6, 10, dtype=torch.bool).triu(1)
    hidden[-1] = True
    inputs = heads(1, 2, 6, 10, 8) | {"bias": torch.zeros(6, 10).masked_fill(hidden, -math.inf)}
    assert_matches(plain, inputs, place)
    inputs = leaves(inputs, place.device)
    out, lse = ops.attention(**inputs, return_lse=True)
    assert (lse[:, :, -1] == -math.inf).all()
    assert not out[:, :, -1].any() and not gradients(out, inputs)[0][:, :, -1].any()


@broadly
def test_a_row_of_sentinels_is_the_mean(place):
    inputs = heads(1, 1, 3, 3, 8) | {"bias": torch.zeros(3, 3)}
    inputs["bias"][0] = LOWEST
    assert_matches(plain, inputs, place)
    out = ops.attention(**leaves(inputs, place.device))
    torch.testing.assert_close(out[0, 0, 0].cpu(), inputs["v"][0, 0].mean(0))


@broadly
@pytest.mark.parametrize("fill", [LOWEST, -math.inf])
def test_whole_tiles_of_hidden_keys_come_first(place, fill):
    inputs = heads(1, 2, 200, 441, 64) | {"bias": torch.zeros(441)}
    inputs["bias"][:128] = fill
    assert_matches(plain, inputs, place)
    inputs = leaves(inputs, place.device)
    _, dk, dv, _ = gradients(ops.attention(**inputs), inputs)
    assert not dk[:, :, :128].any() and not dv[:, :, :128].any()


@broadly
def test_nan_in_a_masked_key_does_not_reach_the_output(place):
    q, k, v = (x.to(place.device) for x in heads(1, 1, 2, 2, 4).values())
    k[0, 0, 1, 0] = math.nan
    out = ops.attention(q, k, v, key_mask=torch.tensor([[True, False]], device=place.device))
    torch.testing.assert_close(out, v[:, :, :1].expand_as(out))


@broadly
@pytest.mark.parametrize("p", [0.1, 1e-9, 1.0])
def test_dropout(place, p):
    def call(library, **x):
        return library.attention(**x, scale=0.015, dropout_p=p, seed=3)

    assert_matches(call, heads(1, 2, 300, 300, 64, BF16), place)


@broadly
def test_dropout_of_a_lone_key(place):
    inputs = leaves(heads(1, 2, 100, 1, 64, BF16), place.device)
    out = ops.attention(**inputs, scale=1, dropout_p=0.25, seed=3)
    assert not any(x.any() for x in torch.autograd.grad(out.sum(), [inputs["q"], inputs["k"]]))


@broadly
def test_dropout_uses_the_published_mask(place):
    q, v = torch.zeros(2, 3, 50, 8, device=place.device), torch.eye(8, device=place.device)
    out = ops.attention(q, q[:, :, :8], v.expand(2, 3, 8, 8), dropout_p=0.5, seed=9)
    assert torch.equal(out.cpu() > 0, reference.dropout_mask((2, 3, 50, 8), 0.5, 9))


@broadly
def test_views_after_a_call_on_the_whole(place):
    def call(library, q, k, v):
        library.attention(q, k, v)
        return library.attention(q, k[:, :, :-128], v[:, :, :-128])

    assert_matches(call, heads(1, 2, 64, 256, 64), place)


@broadly
def test_heads_split_from_one_sequence_first_tensor(place):
    def call(library, packed):
        q, k, v = packed.permute(1, 2, 0, 3).split([16, 1, 1], dim=1)
        return library.attention(q, k, v, causal=True, scale=1)

    assert_matches(call, {"packed": torch.randn(100, 1, 18, 64).to(F16)}, place)


@broadly
def test_an_unaligned_bias(place):
    inputs = heads(1, 16, 1, 43, 64, F16) | {"bias": torch.randn(1, 16, 1, 43).to(F16)}
    assert_matches(plain, inputs, place)


@broadly
@pytest.mark.parametrize(("offset", "expected"), [(3, [1.5, 2]), (0, [0, 0.5]), (-1, [0, 0])])
def test_the_causal_offset(place, offset, expected):
    v = torch.arange(5.0, device=place.device).view(1, 1, 5, 1).repeat(1, 1, 1, 8)
    out = ops.attention(torch.zeros_like(v[:, :, :2]), v, v, causal=True, query_offset=offset)
    assert out[0, 0, :, 0].tolist() == pytest.approx(expected)


@broadly
@pytest.mark.parametrize("offset", [1 << 31, -(1 << 40)])
def test_offsets_and_windows_past_32_bits(place, offset):
    def call(library, table, **x):
        bias = ops.RelativeBias(table, offset - 4)
        return library.attention(**x, bias=bias, query_offset=offset, window=(1 << 41, 2**63 - 1))

    assert_matches(call, heads(1, 1, 20, 30, 8) | {"table": torch.randn(9)}, place)


@broadly
@pytest.mark.parametrize(("count", "kv_heads"), [(12, 2), (9, 3)])
def test_grouped_heads_when_decoding(place, count, kv_heads):
    assert_matches(plain, heads(1, count, 1, 500, 16, kv_heads=kv_heads), place)


@broadly
def test_a_learned_scale(place):
    assert_matches(plain, heads(1, 1, 128, 128, 64, F16) | {"scale": torch.tensor(0.1)}, place)


def test_windows_and_decoding_take_one_variant_each():
    k = torch.randn(1, 1, 300, 8)
    with lw.emulate("interpreter") as launched:
        for n in range(100, 141, 8):
            ops.attention(*[k[:, :, :n]] * 3, causal=True, window=(64, 0))
        for n in range(1, 301, 23):
            ops.attention(k[:, :, :1], *[k[:, :, :n]] * 2, window=(64, 0), query_offset=n - 1)
    assert len(set(launched)) == 2


@needs_gpu
def test_more_batches_than_a_grid_dimension_holds():
    q = torch.zeros(65536 + 1, 1, 16, 80, device="cuda")
    assert not ops.attention(q, q, q).any()


@needs_gpu
@pytest.mark.full
def test_a_bias_with_offsets_past_32_bits():
    """Only its last head, which starts at element 2^31, is compared."""
    inputs = leaves(heads(1, 33, 8192, 8192, 64, BF16), "cuda")
    inputs["bias"] = torch.randn(1, 33, 8192, 8192, device="cuda", dtype=BF16, requires_grad=True)

    def call(library, **last):
        if library is reference:
            return library.attention(**last)
        whole = {name: torch.cat([x.detach()[:, :-1], last[name]], 1) for name, x in inputs.items()}
        return library.attention(**whole)[:, -1:]

    last = {name: x.detach()[:, -1:] for name, x in inputs.items()}
    assert_matches(call, last, inputs["q"])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    assert_matches(plain, heads(1, 2, 64, 64, 64, BF16), torch.empty(0, device="cuda:1"))


Q, K = torch.zeros(2, 4, 5, 8), torch.zeros(2, 2, 7, 8)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("q", {"q": Q[0]}),
        ("q", {"q": Q.double()}),
        ("q", {"q": [1.0]}),
        ("k", {"k": K[..., :4]}),
        ("k", {"k": K[:1]}),
        ("k", {"k": K.half()}),
        ("k", {"k": K.to("meta")}),
        ("k", {"q": Q[:, :3]}),
        ("v", {"v": K[:, :, :6]}),
        ("v", {"v": K[..., :0]}),
        ("bias", {"bias": torch.zeros(5, 6)}),
        ("bias", {"bias": torch.zeros(1, 2, 4, 5, 7)}),
        ("bias", {"bias": torch.ones(5, 7, dtype=torch.bool)}),
        ("bias", {"bias": "alibi"}),
        ("bias.table", {"bias": ops.T5Bias(torch.zeros(32, 3))}),
        ("bias.table", {"bias": ops.RelativeBias(torch.zeros(3, 9))}),
        ("bias.table", {"bias": ops.RelativeBias(torch.zeros(2, 4, 7, 9))}),
        ("bias.slopes", {"bias": ops.Alibi(torch.zeros(2))}),
        ("window", {"causal": True, "window": (-1, -3)}),
        ("window", {"window": 4}),
        ("window", {"window": (1.5, 2)}),
        ("query_offset", {"query_offset": 1.0}),
        ("query_offset", {"query_offset": torch.zeros(2, dtype=torch.int64)}),
        ("query_offset", {"query_offset": torch.zeros(())}),
        ("key_mask", {"key_mask": torch.ones(2, 7)}),
        ("key_mask", {"key_mask": torch.ones(2, 5, dtype=torch.bool)}),
        ("segment_ids", {"segment_ids": torch.zeros(2, 5, dtype=torch.int32)}),
        ("segment_ids", {"segment_ids": (torch.zeros(2, 5), torch.zeros(2, 7))}),
        ("sinks", {"sinks": torch.zeros(2)}),
        ("sinks", {"sinks": torch.zeros(4, dtype=torch.int64)}),
        ("sinks", {"sinks": 0.5}),
        ("scale", {"scale": "1"}),
        ("scale", {"scale": torch.ones(4)}),
        ("dropout_p", {"dropout_p": 1.5}),
        ("dropout_p", {"dropout_p": math.nan}),
        ("seed", {"dropout_p": 0.1, "seed": 0.5}),
        ("seed", {"dropout_p": 0.1, "seed": torch.zeros(2, dtype=torch.int64)}),
    ],
)
def test_wrong_arguments_are_named_before_any_launch(name, arguments):
    with lw.emulate("interpreter") as launched, pytest.raises(ValueError, match=f"'{name}'"):
        ops.attention(**{"q": Q, "k": K, "v": K} | arguments)
    assert launched == []


@pytest.mark.parametrize("library", [ops, reference])
@pytest.mark.parametrize("option", [{"causal": True}, {"window": (2, -1)}, {"bias": ops.Alibi()}])
def test_unequal_lengths_need_an_offset_if_positions_matter(library, option):
    with pytest.raises(ValueError, match=r"'query_offset'.*Pass 0.*Sk - Sq = 2"):
        library.attention(Q, K, K, **option)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("table", lambda: ops.RelativeBias(torch.zeros(2, 3, 4))),
        ("table", lambda: ops.RelativeBias(torch.zeros(0))),
        ("outside", lambda: ops.RelativeBias(torch.zeros(3), outside="wrap")),
        ("min_distance", lambda: ops.RelativeBias(torch.zeros(3), 0.5)),
        ("table", lambda: ops.T5Bias(torch.zeros(32))),
        ("table", lambda: ops.T5Bias(torch.zeros(3, 2), bidirectional=True)),
        ("max_distance", lambda: ops.T5Bias(torch.zeros(32, 2), 16)),
        ("slopes", lambda: ops.Alibi([0.5])),
    ],
)
def test_wrong_biases_are_refused_where_they_are_made(name, make):
    with pytest.raises(ValueError, match=f"'{name}'") as caught:
        make()
    assert caught.value.location.file == __file__
