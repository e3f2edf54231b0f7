"""Each elementwise op against its own record. A new op is covered without a line here."""

import math

import pytest
import sympy
import torch
from tensors import assert_equal, poisoned

import lorawave as lw
from lorawave.dsl.derivative import derivative
from lorawave.dsl.ops import ELEMENTWISE

F, M = lw.symbols("F M")
PUBLIC = [op for op in ELEMENTWISE.values() if op.doc]
COMPOSITES = [op for op in PUBLIC if op.expansion]


@lw.kernel([lw.WorkgroupConstraint(M)])
def table(x: lw.Memory[M], out: lw.Memory[F, M], functions: lw.Const):
    for row, function in enumerate(functions):
        lw.write(function(lw.read(x)), out, {F: row})


def results(place, functions, x, dtype):
    out = poisoned((len(functions), len(x)), dtype, place)
    table(x.to(place.device), out, tuple(functions))
    return out.cpu()


def hard_floats(count):
    """Every exponent, the neighbours of zeros, poles and edges, and the worst case for a sine."""
    edges = [0, 2**-149, 2**-126, 2**-25, 0.5, 1, 4, 20, 87.4, 88.72284, 103.9, 3.4028235e38]
    edges += [16367173 * 2.0**72, math.inf, math.nan, *(n * math.pi / 2 for n in range(1, 40))]
    near = torch.tensor(edges).view(lw.i32)[:, None] + torch.arange(-2, 3, dtype=lw.i32)
    anywhere = torch.randint(0, 255 << 23, [count], dtype=lw.i32)
    x = torch.cat([near.flatten().view(lw.f32), anywhere.view(lw.f32), torch.rand(count)])
    x = torch.cat([x, torch.rand(count) * 5, torch.rand(count) * 105])
    return torch.cat([x, -x])


def errors_in_ulp(found, exact):
    spacing = (exact.abs().clamp(min=2**-126).log2().floor() - 23).exp2()
    return ((found - exact).abs() / spacing)[exact.float().isfinite()]


def test_composites_are_accurate_everywhere(place):
    x = hard_floats(500)
    for op, found in zip(
        COMPOSITES, results(place, [vars(lw)[op.name] for op in COMPOSITES], x, lw.f32)
    ):
        exact = op.meaning(x.double())
        assert errors_in_ulp(found, exact).max() <= 4, op
        special = ~exact.float().isfinite() | ~x.isfinite() | (x == 0)
        assert_equal(found[special], exact.float()[special])
        assert (found.signbit() == exact.signbit())[~exact.isnan()].all(), op


@pytest.mark.parametrize("op", PUBLIC, ids=str)
def test_slopes_are_autograds(op):
    def applied(function, x):
        return function(*(x, 1.3 - x)[: op.arity])

    x = (torch.rand(50) * 3 + 0.1).requires_grad_()
    (expected,) = torch.autograd.grad(applied(op.meaning, x).sum(), x)
    out = torch.empty(1, 50)
    with lw.emulate("interpreter"):
        table(x, out, (lambda x: derivative(applied(vars(lw)[op.name], x), x),))
    assert_equal(out[0], expected, rtol=1e-5, atol=1e-6)


def test_functions_promote_and_take_sizes_and_sympy(place):
    functions = [lw.sin, lambda x: lw.sigmoid(lw.cast(x, lw.bf16)), lambda x: x * lw.log1p(M)]
    functions += [lambda x: lw.apply_expr(x, sympy.erf) + lw.expm1(0.5)]
    x = torch.arange(-3, 4)
    expected = [x.sin(), x.bfloat16().sigmoid().float(), x * math.log(8), x.erf() + math.expm1(0.5)]
    assert_equal(list(results(place, functions, x, lw.f32)), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("word", "others"), [(lw.i32, [lw.f32]), (lw.i16, [lw.f16, lw.bf16])], ids=["32", "16"]
)
def test_bitcast(place, word, others):
    limits = torch.iinfo(word)
    x = torch.randint(limits.min, limits.max, [300], dtype=word)
    x[:3] = torch.tensor([-1, limits.min, 1])
    functions, expected = [], []
    for a in others:
        functions += [lambda x, a=a: lw.bitcast(lw.bitcast(lw.bitcast(x, a), others[0]), word)]
        functions += [lambda x, a=a: lw.bitcast(x, a) < 0.5]
        functions += [lambda x, a=a: lw.bitcast(lw.cast(x >> 3, a), word)]
        functions += [lambda x, a=a: lw.bitcast(lw.cast(-7, word), a) != 1]
        expected += [x, x.view(a) < 0.5, (x >> 3).to(a).view(word), torch.ones(300)]
    functions += [lambda x: lw.bitcast(lw.cast(x, lw.i8), lw.u8)]
    expected += [x.to(lw.i8).view(lw.u8)]
    assert_equal(list(results(place, functions, x, word)), [y.to(word) for y in expected])
