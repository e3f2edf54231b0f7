"""`score_mod`: its derivative against autograd's, its caching, and its errors."""

import math

import pytest
import sympy
import torch
from operator_cases import assert_matches, broadly, heads, interpreted

import lorawave as lw
from lorawave import ops
from lorawave.dsl.derivative import derivative

FUNCTIONS = {
    "identity": lambda s, b, h, i, j: s,
    "constant": lambda s, b, h, i, j: 1.5,
    "places alone": lambda s, b, h, i, j: (i - j) / 16 + b * h,
    "rational": lambda s, b, h, i, j: (s - 1) * s / (2 + s * s) - (-s),
    "exponentials": lambda s, b, h, i, j: lw.exp(s / 4) - lw.exp2(-s / 4),
    "logarithms": lambda s, b, h, i, j: lw.log(1 + abs(s)) + lw.log2(2 + s**2),
    "roots": lambda s, b, h, i, j: lw.sqrt(1 + s * s) + s * lw.rsqrt(4 + s * s),
    "powers": lambda s, b, h, i, j: (1 + abs(s)) ** 0.7 + 1.5**s + (s / 3) ** 3,
    "kinks": lambda s, b, h, i, j: lw.clamp(s, -1, 0.5) + lw.maximum(s, s),
    "rounding": lambda s, b, h, i, j: s * lw.floor(j / 8) / 4 + lw.roundeven(s / 99) + s // 99,
    "remainder": lambda s, b, h, i, j: (s + 20) % 64 + 100 % (s + 70),
    "select": lambda s, b, h, i, j: lw.select(~((i ^ j) & 1 == 0) | (h > 0), s * 2, -math.inf),
    "casts": lambda s, b, h, i, j: s * lw.cast(i > j, s.dtype) + lw.cast(j >> 3, lw.f32),
    "waves": lambda s, b, h, i, j: lw.sin(s + i) * lw.cos(s * 2) + lw.cos(j),
    "saturating": lambda s, b, h, i, j: lw.erf(s) + lw.sigmoid(s) * s,
    "near zero": lambda s, b, h, i, j: lw.log1p(abs(s)) - lw.expm1(s / 4),
    "bits": lambda s, b, h, i, j: (
        s * lw.bitcast(lw.bitcast(s, lw.i32) & -(2**31) | 127 << 23, lw.f32)
    ),
    "sympy": lambda s, b, h, i, j: s * lw.apply_expr(j, lambda x: sympy.Min(x // 9, 2)) / 2,
}


@broadly
@pytest.mark.parametrize("name", FUNCTIONS)
def test_derivatives(place, name):
    def call(library, **x):
        return library.attention(**x, score_mod=FUNCTIONS[name], return_lse=True)

    assert_matches(call, heads(2, 2, 20, 33, 8) | {"bias": torch.randn(20, 33)}, place)


@interpreted
def test_it_runs_after_the_bias_and_before_the_mask_and_sees_positions(place):
    q, k, v = heads(2, 3, 4, 9, 8).values()
    bias, distance = torch.randn(4, 9), torch.arange(5, 9)[:, None] - torch.arange(9)
    which = torch.arange(2)[:, None, None, None] + 2 * torch.arange(3)[:, None, None]
    score = (q @ k.mT / 8**0.5 + bias).tanh() * which - distance
    found = ops.attention(
        q,
        k,
        v,
        bias,
        causal=True,
        query_offset=5,
        score_mod=lambda s, b, h, i, j: lw.tanh(s) * (b + 2 * h) - (i - j),
    )
    torch.testing.assert_close(found, score.masked_fill(distance < 0, -math.inf).softmax(-1) @ v)


@interpreted
def test_nan_at_hidden_scores_stays_hidden(place):
    inputs = [x.requires_grad_() for x in heads(1, 1, 9, 9, 8).values()]
    out = ops.attention(*inputs, causal=True, score_mod=lambda s, b, h, i, j: s * lw.sqrt(i - j))
    assert all(x.isfinite().all() for x in (out, *torch.autograd.grad(out.sum(), inputs)))


def test_fresh_lambdas_share_a_kernel_until_their_numbers_differ():
    q = torch.randn(1, 1, 4, 8)
    with lw.emulate("interpreter") as launched:
        for cap in (3.0, 3.0, 4.0, 3.0):
            ops.attention(q, q, q, score_mod=lambda s, b, h, i, j, cap=cap: lw.minimum(s, cap))
    assert launched[0] is launched[1] is launched[3] is not launched[2]


@interpreted
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda s, b, h, i, j: s - lw.max(s), "elementwise"),
        (lambda s, b, h, i, j: s if i > j else 0, "lw.select"),
        (lambda s, b, h, i, j: s & 1, "does not take f32"),
        (lambda s, b, h, i, j: s * torch.ones(()), "cannot capture tensors"),
        (lambda s, b, h, i, j: s * lw.sqrt(2.0), "Python's math"),
        (lambda s, b, h, i, j: None, "NoneType"),
        (lambda s, b, h, i, j: torch.tanh(s), "'score_mod' must be .* kernel language"),
        (lambda s: s, r"'score_mod' must be a function of \(score, batch"),
        (3, "'score_mod' must be a function"),
    ],
)
def test_mistakes_name_the_authors_file(place, function, message):
    q = torch.randn(1, 1, 4, 8)
    with pytest.raises(lw.KernelError, match=message) as caught:
        ops.attention(q, q, q, score_mod=function)
    assert caught.value.location.file == __file__


@interpreted
def test_a_reduction_has_no_derivative(place):
    N = lw.symbols("N")

    @lw.kernel()
    def slope(x: lw.Memory[N]):
        value = lw.read(x)
        lw.write(derivative(value / lw.sum(value), value), x)

    with pytest.raises(lw.KernelError, match="Cannot differentiate reduce"):
        slope(torch.ones(4))
