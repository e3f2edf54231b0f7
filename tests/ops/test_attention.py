"""Attention's sizes, strides and biases, forward and backward, under the tolerance rule."""

import pytest
import torch
from operator_cases import (
    BF16,
    F16,
    F32,
    assert_matches,
    broadly,
    full,
    heads,
    interpreted,
    leaves,
    soft_cap,
)

import lorawave as lw
from lorawave import ops, reference
from lorawave.compiled import emulation
from lorawave.ops.attend import checked
from lorawave.ops.attention_op import Shard, attend
from lorawave.ops.bias import t5_buckets
from lorawave.runtime.launch import target_of


def causal_t5(library, table, **x):
    offset = x["k"].shape[2] - x["q"].shape[2]
    return library.attention(**x, bias=ops.T5Bias(table), causal=True, query_offset=offset)


@pytest.mark.parametrize(
    ("queries", "keys"),
    [(0, 0), (0, 5), (5, 0), (1, 1), (127, 127), (128, 128), (129, 129), (1, 1000), (1000, 1000)],
)
def test_lengths(place, queries, keys):
    inputs = heads(1, 2, queries, keys, 64, BF16, kv_heads=1) | {"table": torch.randn(32, 2)}
    assert_matches(causal_t5, inputs, place)


def test_empty_batch(place):
    assert_matches(causal_t5, heads(0, 2, 9, 9, 64, BF16) | {"table": torch.randn(32, 2)}, place)


@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        (128, BF16),
        *(full(size, BF16) for size in (16, 40, 64, 80, 256)),
        *(full(size, F32) for size in (1, 40, 128, 256)),
        *(full(size, F16) for size in (7, 128)),
    ],
    ids=str,
)
def test_head_sizes(place, size, dtype):
    inputs = heads(2, 2, 300, 300, size, dtype) | {"table": torch.randn(32, 2)}
    assert_matches(causal_t5, inputs, place)


VIEWS = {
    "tokens first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "features first": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: torch.cat([x, x, x], 2)[:, :, 1 : 1 + 2 * x.shape[2] : 2],
    "unaligned": lambda x: torch.cat([x, x[..., :3]], 3)[..., 1:-2],
    "strided features": lambda x: torch.cat([x, x], 3)[..., ::2],
    "broadcast": lambda x: x[:1, :1].expand(x.shape),
}


@pytest.mark.parametrize(
    "view", [full(name) if "features" in name or name == "unaligned" else name for name in VIEWS]
)
def test_strides(place, view):
    def call(library, table, **x):
        return causal_t5(library, table, **{name: VIEWS[view](t) for name, t in x.items()})

    assert_matches(call, heads(2, 2, 70, 70, 64, BF16) | {"table": torch.randn(32, 2)}, place)


@interpreted
def test_results_follow_a_tokens_first_layout(place):
    q = torch.randn(2, 9, 3, 8, requires_grad=True).transpose(1, 2)
    out = ops.attention(q, q.detach(), q.detach())
    assert out.transpose(1, 2).is_contiguous()
    assert torch.autograd.grad(out.sum(), q)[0].transpose(1, 2).is_contiguous()
    assert ops.attention(*[q.contiguous()] * 3).is_contiguous()


def test_forty_lengths_take_few_compiles(place):
    table = torch.randn(32, 2, device=place.device, requires_grad=True)
    with lw.emulate(emulation.target or target_of(table.device)) as launched:
        for length in range(1, 41):
            inputs = leaves(heads(1 + length % 2, 2, length, length, 64, BF16), place.device)
            causal_t5(ops, table, **inputs).sum().backward()
    names = [kernel.name for kernel in set(launched)]
    assert "attention_dkv" in names
    assert max(map(names.count, names)) <= 4


@broadly
@pytest.mark.parametrize(
    ("shape", "score_mod"),
    [
        *((shape, None) for shape in [(), (50, 1), (61,), (50, 61), (2, 1, 1, 61), (1, 3, 50, 61)]),
        *((shape, soft_cap) for shape in [(2, 3, 50, 1), (2, 3, 1, 1)]),
    ],
)
def test_dense_bias_of_any_shape_that_broadcasts(place, shape, score_mod):
    def call(library, **x):  # Without the cap, a bias that is the same for all keys moves the lse.
        options = {"window": (20, 5), "query_offset": -9, "score_mod": score_mod}
        return library.attention(**x, **options, return_lse=True)

    assert_matches(call, heads(2, 3, 50, 61, 16) | {"bias": torch.randn(shape)}, place)


@broadly
@pytest.mark.parametrize("outside", ["clamp", "zero"])
@pytest.mark.parametrize(
    ("entries", "first"), [(1, 0), (2, -1), (3, 0), (9, 200), (9, -200), (400, -200)]
)
@pytest.mark.parametrize("leading", [(), (2, 2, 100)], ids=["shared", "per query"])
def test_tables_shorter_and_longer_than_the_distances(place, leading, entries, first, outside):
    def call(library, table, **x):
        return library.attention(**x, bias=ops.RelativeBias(table, first, outside), return_lse=True)

    inputs = heads(2, 2, 100, 100, 16) | {"table": torch.randn(*leading, entries)}
    assert_matches(call, inputs, place, deterministic=True)


@broadly
@pytest.mark.parametrize("first", [-1, -900, 900])
def test_the_rounded_output_does_not_spoil_a_tables_ends(place, first):
    """They take nearly all the weight, and their gradients nearly cancel."""

    def call(library, table, **x):
        return library.attention(**x, bias=ops.RelativeBias(table, first))

    inputs = heads(1, 1, 400, 400, 64, BF16) | {"table": torch.randn(3)}
    assert_matches(call, inputs, place, frozen=("q", "k", "v"))


@broadly
@pytest.mark.parametrize("score_mod", [None, soft_cap])
def test_nor_the_slopes_of_keys_that_are_all_far_away(place, score_mod):
    def call(library, slopes, **x):
        return library.attention(**x, bias=ops.Alibi(slopes), query_offset=900, score_mod=score_mod)

    inputs = heads(1, 2, 40, 9, 64, BF16) | {"slopes": torch.tensor([0.001, 0.004])}
    assert_matches(call, inputs, place, frozen=("q", "k", "v"))


@broadly
@pytest.mark.parametrize("shape", [(1, 9), (1, 2, 30, 9), (2, 1, 1, 9)], ids=str)
def test_tables_broadcast(place, shape):
    def call(library, table, **x):
        return library.attention(**x, bias=ops.RelativeBias(table, -4))

    assert_matches(call, heads(2, 2, 30, 30, 16) | {"table": torch.randn(shape)}, place)


@broadly
@pytest.mark.parametrize("kind", [ops.T5Bias, ops.RelativeBias])
def test_sixteen_bit_tables(place, kind):
    def call(library, table, **x):
        return library.attention(**x, bias=kind(table if kind is ops.T5Bias else table.T))

    inputs = heads(2, 2, 90, 90, 16, BF16) | {"table": torch.randn(32, 2).to(BF16)}
    assert_matches(call, inputs, place)


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize(("count", "limit"), [(32, 128), (48, 81), (4, 3), (33, 20), (320, 800)])
def test_t5_buckets_are_those_of_transformers(count, limit, bidirectional):
    modeling = pytest.importorskip("transformers.models.t5.modeling_t5")
    distance = torch.arange(-2 * limit, 2 * limit)
    expected = modeling.T5Attention._relative_position_bucket(
        -distance, bidirectional, count, limit
    )
    buckets = t5_buckets(count, limit, bidirectional)
    entry = (distance - buckets.min_distance).clamp(0, buckets.entries - 1)
    starts, numbers = torch.tensor(buckets.runs).T.contiguous()
    assert torch.equal(numbers[torch.bucketize(entry, starts, right=True) - 1], expected)


@interpreted
@pytest.mark.parametrize("count", [1, 3, 8, 12])
def test_default_alibi_slopes(place, count):
    def call(library, **x):
        return library.attention(**x, bias=ops.Alibi(), return_lse=True)

    assert_matches(call, heads(1, count, 20, 20, 8), place)


@broadly
@pytest.mark.parametrize("scale", [-0.3, 0.0, 1])
def test_any_scale(place, scale):
    def call(library, **x):
        return library.attention(**x, scale=scale, causal=True)

    assert_matches(call, heads(1, 2, 140, 140, 16, BF16), place)


@broadly
def test_gradient_through_the_lse_alone(place):
    def call(library, **x):
        return library.attention(**x, return_lse=True)[1]

    assert_matches(call, heads(1, 2, 60, 70, 16), place)


@broadly
@pytest.mark.parametrize("trained", ["q", "k", "v", "table"])
def test_one_gradient_alone(place, trained):
    inputs = heads(1, 2, 60, 60, 16) | {"table": torch.randn(32, 2)}
    assert_matches(causal_t5, inputs, place, frozen=tuple(set(inputs) - {trained}))


def test_only_the_gradients_asked_for_are_computed():
    q, k, v = heads(1, 1, 9, 9, 8).values()
    with lw.emulate("interpreter") as launched:
        ops.attention(q.requires_grad_(), k, v, torch.zeros(9, 9)).sum().backward()
    assert [kernel.name for kernel in launched] == ["tame_unseen", "attention", "attention_dq"]


def test_options_that_are_off_leave_no_trace():
    with lw.emulate("interpreter") as launched:
        ops.attention(*heads(1, 1, 9, 9, 8).values(), window=(-1, None), seed=3)
    graph = launched[0].stages["graph"]
    assert graph.count("read(") == 3
    assert not any(op in graph for op in ("matters(", " le(", " lt(", "xor("))


@interpreted
def test_what_is_saved_is_linear_in_the_length(place):
    inputs = leaves(heads(1, 2, 100, 100, 8) | {"table": torch.randn(32, 2)}, "cpu")
    table = inputs.pop("table")
    out = ops.attention(**inputs, bias=ops.T5Bias(table), causal=True, dropout_p=0.1)
    saved = [x for x in out.grad_fn.saved_tensors if x is not None]
    assert max(x.numel() for x in saved) == out.numel()


@broadly
def test_shards_see_the_whole_problem(place):
    """Two blocks of keys, for some heads and queries, merge into their part of the whole."""
    options = {"causal": True, "query_offset": 7, "dropout_p": 0.3, "seed": 5}
    options["score_mod"] = lambda s, b, h, i, j: s + (h + 2 * i + 3 * j) % 5

    def call(library, q, k, v, table):
        if library is reference:
            return library.attention(q, k, v, ops.T5Bias(table), **options)[:, 2:, 30:80]
        blocks = [
            attend(
                checked(
                    q[:, 2:, 30:80],
                    k[:, 2:, keys],
                    v[:, 2:, keys],
                    ops.T5Bias(table[:, 2:]),
                    return_lse=True,
                    **options,
                )._replace(shard=(*Shard(2, 30, keys.start, all_heads=4, all_queries=90),))
            )[:2]
            for keys in (slice(0, 33), slice(33, 97))
        ]
        outs, lses = map(torch.stack, zip(*blocks))
        return (outs * lses.softmax(0)[..., None]).sum(0)

    assert_matches(call, heads(2, 4, 90, 97, 16) | {"table": torch.randn(32, 4)}, place)
