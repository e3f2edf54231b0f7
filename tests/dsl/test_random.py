"""`random_bits` is the same everywhere, and passes simple statistical tests.

Every statistic is a z-score, and the seeds are fixed. Chance alone exceeds 5 once in 1.7 million.
"""

import pytest
import torch
from tensors import assert_equal, poisoned

import lorawave as lw

M, N = lw.symbols("M N")
LIMIT = 5


@lw.kernel([lw.WorkgroupConstraint(M)])
def draw(
    seeds: lw.Memory[M, N], rows: lw.Memory[M, N], columns: lw.Memory[M, N], out: lw.Memory[M, N]
):
    lw.write(lw.random_bits(lw.read(seeds), lw.read(rows), lw.read(columns)), out)


def words(*inputs):
    """`random_bits(seed, row, column)` for tensors that broadcast to two dimensions."""
    inputs = torch.broadcast_tensors(*map(torch.as_tensor, inputs))
    out = torch.empty(inputs[0].shape, dtype=lw.i32)
    with lw.emulate("interpreter"):
        draw.tuned({M: 512})(*inputs, out)
    return out


def grid(seed, size=512):
    return words(seed, torch.arange(size)[:, None], torch.arange(size))


def signs(values):
    """Each word's 32 bits, as +1 and -1."""
    return (values.reshape(-1, 1) >> torch.arange(32, dtype=lw.i32) & 1).float() * 2 - 1


def worst_bias(values):
    return signs(values).sum(0).abs().max() / values.numel() ** 0.5


def chi_square(values, bins):
    expected = values.numel() / bins
    statistic = ((values.flatten().bincount(minlength=bins) - expected) ** 2).sum() / expected
    return abs(statistic - (bins - 1)) / (2 * (bins - 1)) ** 0.5


def test_bits_depend_on_the_seed_and_the_indices_alone(place):
    @lw.kernel([lw.WorkgroupConstraint(M, 7), lw.WorkgroupConstraint(N)])
    def fill(out: lw.Memory[N, M], seed: int):
        row = lw.cast(lw.self_index(M), lw.i32)
        lw.write(lw.random_bits(seed, row, lw.self_index(N)), out)

    for seed in (3, -(2**40) - 1):
        out = poisoned((90, 90), lw.i32, place)
        fill(out, seed)
        assert_equal(out.T, grid(seed, 90))


@pytest.mark.parametrize("seed", [0, 1, -1, 2**32])
def test_bits_are_fair_and_bytes_are_uniform(seed):
    values = grid(seed)
    assert worst_bias(values) < LIMIT
    assert max(chi_square(values >> shift & 0xFFF, 4096) for shift in (0, 10, 20)) < LIMIT
    high = values >> 26 & 63
    assert chi_square(high[:, ::2] * 64 + high[:, 1::2], 4096) < LIMIT
    assert chi_square(high[::2] * 64 + high[1::2], 4096) < LIMIT


@pytest.mark.parametrize("changed", range(3), ids=["seed", "row", "column"])
@pytest.mark.parametrize("limit", [2**12, 2**62], ids=["small", "large"])
def test_each_input_bit_flips_each_output_bit_half_the_time(changed, limit):
    inputs = list(torch.randint(limit, (3, 1, 4096)))
    inputs[(changed + 1) % 3] = torch.arange(4096)[None]  # No sample then occurs twice.
    before = words(*inputs)
    inputs[changed] = inputs[changed] ^ (1 << torch.arange(64))[:, None]
    assert max(map(worst_bias, words(*inputs) ^ before)) < LIMIT


def test_neighbours_rows_and_seeds_are_uncorrelated():
    values = grid(5, 256)
    pairs = [(values, grid(seed, 256)) for seed in (4, 6, 5 + 2**32)]
    pairs += [(values[:, :-n], values[:, n:]) for n in (1, 2, 16, 128)]
    pairs += [(values[:-n], values[n:]) for n in (1, 2, 16, 128)]
    above = torch.ones(256, 256, dtype=torch.bool).triu(1)
    for a, b in [*pairs, (values[above], values.T[above])]:
        assert (signs(a).T @ signs(b)).abs().max() / a.numel() ** 0.5 < LIMIT


def test_no_row_repeats_another_with_a_shift():
    values = words(9, torch.arange(1024)[:, None], torch.arange(1024))
    repeats = values.numel() - len(values.unique())
    expected = values.numel() ** 2 / 2 / 2**32
    assert abs(repeats - expected) / expected**0.5 < LIMIT
