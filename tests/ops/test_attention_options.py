"""Attention's options in combination: every pair of values, and a seeded draw of sizes."""

import itertools
import random

import pytest
import torch
from operator_cases import BF16, F16, F32, assert_matches, broadly, heads, soft_cap

from lorawave import ops

# A bias's tensor shape, in letters for the sizes, and how to wrap that tensor.
BIASES = {
    "none": (None, None),
    "t5": ("CH", ops.T5Bias),
    "t5 both ways": ("CH", lambda table: ops.T5Bias(table, 40, bidirectional=True)),
    "shared table": ("R", lambda table: ops.RelativeBias(table, -3)),
    "table, zero": ("HR", lambda table: ops.RelativeBias(table, 0, "zero")),
    "query table": ("BHMR", lambda table: ops.RelativeBias(table, -6)),
    "query table, zero": ("BHMR", lambda table: ops.RelativeBias(table, -6, "zero")),
    "alibi": ("H", lambda slopes: ops.Alibi(slopes.abs() / 16)),
    **{name: (name, lambda dense: dense) for name in ("1HMN", "11MN", "B1MN", "BHMN", "111N")},
}
CHOICES = {
    "bias": list(BIASES),
    "mask": ["none", "causal", "window"],
    "dtype": [F32, BF16, F16],
    "lengths": [(70, 70), (50, 131), (131, 50)],
    "group": [1, 3],
    "wide_values": [False, True],
    "stored_offset": [False, True],
    "key_mask": [False, True],
    "segments": [False, True],
    "dropout": [False, True],
    "score_mod": [False, True],
    "lse": [False, True],
    "sinks": [False, True],
}


def pairwise(choices):
    """A few combinations that hold every pair of values, found greedily."""
    rng, found = random.Random(0), []
    sizes = [len(values) for values in choices.values()]

    def pairs(row):
        return set(itertools.combinations(enumerate(row), 2))

    cells = [(n, value) for n, size in enumerate(sizes) for value in range(size)]
    missing = {(a, b) for a, b in itertools.combinations(cells, 2) if a[0] != b[0]}
    while missing:
        fixed = dict(min(missing))
        rows = [[fixed.get(n, rng.randrange(k)) for n, k in enumerate(sizes)] for _ in range(40)]
        best = max(rows, key=lambda row: len(pairs(row) & missing))
        missing -= pairs(best)
        found.append({name: choices[name][value] for name, value in zip(choices, best)})
    return found


def check_combination(place, o, batch=2, kv_heads=2, size=16, view=lambda x: x):
    (queries, keys), count = o["lengths"], kv_heads * o["group"]
    value_size = size + 8 * o["wide_values"]
    inputs = heads(batch, count, queries, keys, size, o["dtype"], kv_heads, value_size)
    letters, wrap = BIASES[o["bias"]]
    sizes = {"B": batch, "H": count, "M": queries, "N": keys, "R": 13, "C": 32, "1": 1}
    if letters:
        inputs["table"] = torch.randn([sizes[letter] for letter in letters])
    if o["sinks"]:
        inputs["sinks"] = torch.randn(count) + 2
    options = {
        "causal": o["mask"] == "causal",
        "window": (33, 6) if o["mask"] == "window" else None,
        "query_offset": keys - queries,
        "dropout_p": 0.25 * o["dropout"],
        "seed": 11,
        "score_mod": soft_cap if o["score_mod"] else None,
        "return_lse": o["lse"],
    }
    if o["stored_offset"]:
        options["query_offset"] = torch.tensor(keys - queries, device=place.device)
    if o["key_mask"]:
        options["key_mask"] = (torch.rand(batch, keys) < 0.7).to(place.device)
    if o["segments"]:
        ids = [torch.randint(3, (batch, n)).sort().values.to(place.device) for n in o["lengths"]]
        options["segment_ids"] = ids[0] if queries == keys else tuple(ids)

    def call(library, q, k, v, table=None, sinks=None):
        bias = wrap and wrap(table)
        return library.attention(view(q), view(k), view(v), bias, sinks=sinks, **options)

    assert_matches(call, inputs, place)


@broadly
@pytest.mark.parametrize("options", pairwise(CHOICES), ids=lambda o: f"{o['bias']}, {o['mask']}")
def test_every_pair(place, options):
    check_combination(place, options)


@broadly
@pytest.mark.parametrize("seed", range(12))
def test_random_problems(place, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    options = {name: rng.choice(values) for name, values in CHOICES.items()}
    options["lengths"] = tuple(rng.choice([1, 2, rng.randrange(3, 270)]) for _ in "qk")
    options["group"] = rng.randint(1, 4)
    order = rng.sample(range(4), 4)
    margin = rng.choice([0, 1, 8])

    def view(x):
        stored = torch.nn.functional.pad(x.permute(order), (margin, margin)).contiguous()
        inside = stored[..., margin : stored.shape[-1] - margin]
        return inside.permute([order.index(dim) for dim in range(4)])

    sizes = rng.randint(1, 2), rng.randint(1, 2), rng.choice([3, 8, 24, 64, 72])
    check_combination(place, options, *sizes, view)
