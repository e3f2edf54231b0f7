"""`score_mod`: its derivative against autograd's, its caching, and its errors."""

import math
import operator

import pytest
import sympy
import torch
from operator_cases import assert_matches, broadly, heads, interpreted

import lorawave as lw
from lorawave import ops
from lorawave.check import deterministic
from lorawave.dsl.derivative import derivative
from lorawave.dsl.errors import DerivativeError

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


def captured_inputs(dtype):
    shapes = {"table": (2, 8), "dense": (2, 2, 20, 33), "slopes": (2,), "factor": ()}
    found = {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}
    return heads(2, 2, 20, 33, 8, dtype=dtype) | found | {"ids": torch.randint(8, (2, 33))}


def captured(kind, table, dense, slopes, factor, ids):
    return {
        "by distance": lambda s, b, h, i, j: s + table[h, lw.clamp(i - j, 0, 7)] + table[1][j - i],
        "several": lambda s, b, h, i, j: lw.tanh(factor * s) * slopes[h] + dense[b][h][i, j],
        "twice, by ids": lambda s, b, h, i, j: s * table[h, ids[b, j]] + table[h, ids[b, j]] ** 2,
    }[kind]


def with_captures(kind):
    def call(library, q, k, v, **tensors):
        out = library.attention(q, k, v, score_mod=captured(kind, **tensors))
        return out + sum(0 * x.sum() for x in tensors.values()).to(out.dtype)

    return call


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("by distance", lw.f32),
        pytest.param("several", lw.f32, marks=pytest.mark.full),
        pytest.param("twice, by ids", lw.f32, marks=pytest.mark.full),
        pytest.param("by distance", lw.bf16, marks=pytest.mark.full),
        pytest.param("several", lw.bf16, marks=pytest.mark.full),
    ],
)
def test_captured_tensors_get_gradients(place, kind, dtype):
    assert_matches(with_captures(kind), captured_inputs(dtype), place)


@interpreted
@pytest.mark.parametrize("compiled", [False, True])
def test_captured_tensors_are_read_as_torch_reads_them(place, compiled):
    q, k, v = heads(1, 2, 5, 5, 8).values()
    factor, index = torch.tensor(2.0, requires_grad=True), torch.arange(5)

    def attend(table):
        return ops.attention(q, k, v, score_mod=lambda s, b, h, i, j: factor * s + table[h][i - j])

    attend = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    for entries in (9, 12):
        table = torch.randn(2, entries, requires_grad=True)
        right = (factor * q @ k.mT / 8**0.5 + table[:, index[:, None] - index]).softmax(-1) @ v
        results = [
            [x, *torch.autograd.grad(x.square().sum(), [table, factor])]
            for x in (attend(table), right)
        ]
        torch.testing.assert_close(*results)


@interpreted
@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "pow", "lt", "le", "gt", "ge", "ne"]
)
def test_a_tensor_on_the_left(place, name):
    q, k, v = heads(1, 1, 4, 4, 8).values()
    two, op = torch.tensor(2.0), getattr(operator, name)
    found = ops.attention(q, k, v, score_mod=lambda s, b, h, i, j: s + op(two, j + 1))
    torch.testing.assert_close(found, ops.attention(q, k, v, op(two, torch.arange(1, 5)).float()))


@interpreted
def test_a_captured_mask_hides_what_a_key_holds(place):
    q, k, v = heads(1, 1, 4, 4, 8).values()
    mask, right = torch.tensor([0, 0, 0, -math.inf]), ops.attention(q, k[:, :, :3], v[:, :, :3])
    k[:, :, 3] = v[:, :, 3] = math.nan
    found = ops.attention(q, k, v, score_mod=lambda s, b, h, i, j: s + mask[j])
    torch.testing.assert_close(found, right)


@interpreted
def test_deterministic_mode_refuses_a_captured_tensors_gradient(place):
    q, table = torch.randn(1, 1, 4, 8), torch.randn(4, requires_grad=True)
    with deterministic(), pytest.raises(DerivativeError, match="in no fixed order"):
        ops.attention(q, q, q, score_mod=lambda s, b, h, i, j: s + table[j])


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
        (lambda s, b, h, i, j: s * torch.ones(3), r"shape \[3\] with one integer for each"),
        (lambda s, b, h, i, j: s * torch.ones(3, 3)[i], "one integer for each"),
        (lambda s, b, h, i, j: s * torch.ones(3, 3)[i, :], "one integer for each"),
        (lambda s, b, h, i, j: s * torch.ones(3)[s], "one integer for each"),
        (lambda s, b, h, i, j: s * torch.ones(3).double()[i], "dtype torch.float64"),
        (lambda s, b, h, i, j: s * torch.ones(3, device="meta")[i], "a tensor on meta"),
        (lambda s, b, h, i, j: sum(torch.ones(3)[i] for _ in range(5)), "up to 4 tensors"),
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
