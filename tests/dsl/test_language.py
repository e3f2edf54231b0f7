"""The language's meaning, against torch: elementwise arithmetic, casts and compile-time arguments.

A compile costs far more than a run, so each kernel computes many functions: one for each row.
"""

import math

import pytest
import sympy
import torch
from tensors import assert_equal, poisoned

import lorawave as lw

F, M, N = lw.symbols("F M N")
FLOATS = (lw.f32, lw.f16, lw.bf16)
INTEGERS = (lw.i8, lw.u8, lw.i16, lw.i32, lw.i64)
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.5, 7.0, math.inf, -math.inf, math.nan]


def _table(a: lw.Memory[M], b: lw.Memory[M], out: lw.Memory[F, M], functions: lw.Const):
    x, y = lw.read(a), lw.read(b)
    for row, function in enumerate(functions):
        lw.write(function(lw, x, y), out, {F: row})


table = lw.kernel([lw.WorkgroupConstraint(M)])(_table)
exact_table = lw.kernel([lw.WorkgroupConstraint(M)], exact=True)(_table)


class Torch:
    """torch under the language's names, so that one expression serves both."""

    select, roundeven = staticmethod(torch.where), staticmethod(torch.round)

    def __getattr__(self, name):
        return getattr(torch, name)

    def cast(self, value, dtype):
        return value.to(dtype)


def compare(place, expressions, a, b, dtype, kernel=table, **tolerances):
    """Each expression, in `x`, `y` and the namespace `t`, has torch's values and torch's dtype."""
    functions = [eval(f"lambda t, x, y: {text}") for text in expressions]
    expected = [function(Torch(), a, b) for function in functions]
    traced = []

    def noting(function):
        def noted(*operands):
            traced.append((value := function(*operands)).dtype)
            return value

        return noted

    out = poisoned((len(functions), len(a)), dtype, place)
    kernel(a.to(place.device), b.to(place.device), out, tuple(map(noting, functions)))
    assert dict(zip(expressions, traced)) == {e: x.dtype for e, x in zip(expressions, expected)}
    assert_equal(
        dict(zip(expressions, out)),
        {text: x.to(dtype) for text, x in zip(expressions, expected)},
        **tolerances,
    )


def pairs(values, dtype):
    values = torch.tensor(values).to(dtype)
    return values.repeat_interleave(len(values)), values.repeat(len(values))


COMPARISONS = ["x < y", "x <= y", "x > y", "x >= y", "x == y", "x != y"]
EXTREMES = ["t.maximum(x, y)", "t.minimum(x, y)", "t.clamp(x, 1, 3)", "t.select(x < y, x, y)"]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_arithmetic_rounds_like_torch_and_keeps_nan(place, dtype):
    a, b = (torch.cat([x, torch.randn(200).to(dtype) * 5]) for x in pairs(SPECIAL, dtype))
    expressions = [
        *("x + y", "x - y", "x * y", "x / y", "-x", "+x", "abs(x)", "t.abs(x)", "2 - x", "x * 0.1"),
        *("x * y + x", "t.floor(x)", "t.roundeven(x)", "t.clamp(x, None, 0.5)", "x ** 2"),
        *COMPARISONS,
        *EXTREMES,
    ]
    compare(place, expressions, a, b, dtype, exact_table)


@pytest.mark.parametrize("dtype", [lw.f32, lw.bf16], ids=str)
def test_float_functions(place, dtype):
    ordinary = torch.cat([torch.randn(200) * 4, torch.logspace(-6, 1.8, 50)])
    a = torch.cat([torch.tensor(SPECIAL), ordinary]).to(dtype)
    functions = [f"t.{name}(x)" for name in ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "tanh")]
    expressions = [*functions, "x / y", "1 / y", "y ** 3", "y ** -2", "y ** 0.5", "y ** (y / 2)"]
    b = (torch.rand(len(a)) * 3 + 0.25).to(dtype)
    compare(place, expressions, a, b, dtype, rtol=2e-5 if dtype == lw.f32 else 1e-2, atol=1e-6)


def test_float_floor_division_follows_python(place):
    a, b = pairs([-7.5, -4.0, -0.25, 0.5, 2.0, 3.0, 9.75], lw.f32)
    compare(place, ["x // y", "x % y", "x // 2", "x % -3", "x // 0.5"], a, b, lw.f32)


def test_exact_kernels_divide_correctly_and_never_fuse(place):
    a, b = torch.randn(2, 3000) * torch.logspace(-8, 8, 3000)
    compare(place, ["x / y", "x / 3", "x * y - x * x", "x * y + 1"], a, b, lw.f32, exact_table)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_and_divide_like_python(place, dtype):
    limits = torch.iinfo(dtype)
    a, b = pairs([1, 2, 3, 7, -2, -5, -8, 100, limits.max, limits.max - 1, limits.min + 1], dtype)
    expressions = [
        *("x + y", "x - y", "x * y", "x // y", "x % y", "-x", "abs(x)", "x ** 3", "x * 77 + 100"),
        *("x // 4", "x % 8", "x // 3", "x % 5", "100 // y", "t.floor(x)"),
        *(["x // -3", "x % -4", "x // -1"] if limits.min else []),
        *("x & y", "x | y", "x ^ y", "~x", "x << 3", "x >> 2", "x << (y & 7)", "x >> (y & 7)"),
        *COMPARISONS,
        *EXTREMES,
    ]
    compare(place, expressions, a, b, lw.i64)


@pytest.mark.parametrize("dtype", [lw.i32, lw.i64], ids=str)
def test_integer_edge_cases_are_defined(place, dtype):
    low = torch.iinfo(dtype).min
    a = torch.tensor([5, -5, low, 5, -5, 5], dtype=dtype, device=place.device)
    b = torch.tensor([0, 0, -1, 64, 200, -3], dtype=dtype, device=place.device)
    out = poisoned((4, 6), dtype, place)
    functions = (
        lambda t, x, y: x // y,
        lambda t, x, y: x % y,
        lambda t, x, y: x << y,
        lambda t, x, y: x >> y,
    )
    table(a, b, out, functions)
    assert out.tolist() == [
        [0, 0, low, 0, -1, -2],
        [0, 0, 0, 5, 195, -1],
        [5, -5, 0, 0, 0, 0],
        [5, -5, -1, 0, -1, 0],
    ]


def test_booleans(place):
    a, b = pairs([0, 1], lw.i1)
    expressions = ["x & y", "x | y", "x ^ y", "~x", "x + y", "x * y", "x == y", "x < y"]
    compare(place, [*expressions, "t.maximum(x, y)", "t.select(x, y, ~y)"], a, b, lw.i1)


def test_type_promotion(place):
    dtypes = (*FLOATS, *INTEGERS, lw.i1)
    a, b = pairs([0, 1, 3, 100, 127], lw.i32)
    casts = [(f"t.cast(x, {p})", f"t.cast(y, {q})") for p in dtypes for q in dtypes]
    expressions = [f"{p} * {q}" for p, q in casts]
    expressions += [f"t.cast(x, {p}) + {number}" for p in dtypes for number in (True, 100, 0.3)]
    expressions += ["x / (y + 1)", "t.sqrt(x * x)", "t.select(x < y, x, 0.5)", "x < 0.5"]
    compare(place, expressions, a, b, lw.f32, exact_table)


def test_casts_between_all_dtypes(place):
    dtypes = (*FLOATS, *INTEGERS, lw.i1)
    a = torch.tensor([0.0, 0.4, 0.5, 0.99, 1.5, 2.5, 77.7, 126.6, 1 + 2**-8, 1 + 3 * 2**-11])
    b = torch.tensor([0, -1, 129, 255, 256, -32769, 2049, 2**24 + 1, 2**31 + 5, -(2**40) - 3])
    expressions = [f"t.cast(t.cast(x, {p}), {q})" for p in dtypes for q in dtypes]
    expressions += [f"t.cast(-x, {q})" for q in dtypes if q != lw.u8]
    expressions += [f"t.cast(y, {q})" for q in dtypes]
    compare(place, expressions, a, b, lw.f32)


def test_float_to_integer_casts_saturate(place):
    a = torch.tensor([math.nan, math.inf, -math.inf, 3e9, -3e9, 1e30], device=place.device)
    out = poisoned((2, 6), lw.i64, place)
    table(a, a, out, (lambda t, x, y: t.cast(x, t.i32), lambda t, x, y: t.cast(x, t.i64)))
    assert out.tolist() == [
        [0, 2**31 - 1, -(2**31), 2**31 - 1, -(2**31), 2**31 - 1],
        [0, 2**63 - 1, -(2**63), 3 * 10**9, -3 * 10**9, 2**63 - 1],
    ]


def test_apply_expr_indices_and_sizes(place):
    def bucket(d):
        return sympy.Piecewise((sympy.Abs(d), d < 0), (sympy.Min(d, 5) + sympy.floor(d / 3), True))

    functions = (
        lambda t, x, y: t.apply_expr(x, bucket),
        lambda t, x, y: t.apply_expr([x, y], lambda p, q: sympy.ceiling(p / 4) + sympy.Mod(q, 3)),
        lambda t, x, y: t.apply_expr(x, lambda p: sympy.Max(p, 0) * M),
        lambda t, x, y: M - 1 - t.self_index(M),
        lambda t, x, y: x + M // 2 + F,
        lambda t, x, y: t.cast(t.cast(t.self_index(M), t.f32) * 0.75, t.i64),
        lambda t, x, y: t.broadcast(7, M),
    )
    x, i = torch.arange(-70, 79), torch.arange(149)
    out = poisoned((7, 149), lw.i64, place)
    table(x.to(place.device), (-x).to(place.device), out, functions)
    expected = [
        torch.where(x < 0, -x, x.clamp(max=5) + x // 3),
        -(-x // 4) + -x % 3,
        x.clamp(min=0) * 149,
        148 - i,
        x + 74 + 7,
        i * 3 // 4,
        torch.full_like(x, 7),
    ]
    assert_equal(list(out), expected)


SIZES = ["M", "F", "M // 2", "M % 3", "2 * M - 4", "least(M, 9)", "up(M / 3)", "M - M + 4", "M > 2"]


@pytest.mark.parametrize(
    "symbol",
    ["==", "!=", "<", "<=", ">", ">=", "+", "-", "*", "//", "%", "&", "|", "^", "<<", ">>"],
)
def test_sizes_mix_with_numbers_and_values_as_integers_do(symbol):
    sizes = SIZES if symbol in "== != + *" else SIZES[:-1]
    texts = [f"({a}) {symbol} ({b})" for a in sizes for b in (*sizes[:3], "4", "2", "i")]
    texts += [f"{a} {symbol} ({b})" for a in ("4", "2", "i") for b in sizes]
    texts += ["~M", "~(M == F)", "(M != F) & (M == 4)", "lw.select(M == 4, 1.0, 0.0)"]
    names = {"M": M, "F": F, "least": sympy.Min, "up": sympy.ceiling, "lw": lw}
    functions = [lambda t, x, y, text=text: eval(text, names | {"i": x}) for text in texts]
    i, out = torch.arange(1, 5), torch.zeros(len(texts), 4, dtype=lw.i64)
    with lw.emulate("interpreter"):
        table(i, i, out, tuple(functions))
    names = {"M": 4, "F": len(texts), "least": min, "up": math.ceil}
    expected = [[eval(text, names | {"i": n}) for n in range(1, 5)] for text in texts[:-3]]
    wrapped = [[(n + 2**63) % 2**64 - 2**63 for n in row] for row in expected]
    assert dict(zip(texts, out.tolist())) == dict(zip(texts, wrapped + [[1] * 4] * 3))


def test_axes_keep_their_identity_in_python():
    def listed(t, x, y):
        assert M in [F, M] and N not in (M, F, None) and [F, M].index(M) == 1
        assert [axis for axis in (F, M) if axis != M] == [F] and {M: 1, F: 2}[F] == 2
        return t.apply_expr(x, lambda p: sympy.Piecewise((7, p == 1), (p & 2, True)))

    out = torch.zeros(1, 4)
    with lw.emulate("interpreter"):
        table(torch.arange(4), torch.arange(4), out, (listed,))
    assert out.tolist() == [[0, 7, 2, 2]]
    assert (M == 4) is False and sympy.And(M, F) == (M & F)  # sympy is itself again.


def test_scalar_arguments_are_run_time_values(place):
    @lw.kernel([lw.WorkgroupConstraint(M)])
    def affine(a: lw.Memory[M], out: lw.Memory[M], ids: lw.Memory[M], scale: float, shift: int = 4):
        scaled = lw.read(a) * scale
        assert scaled.dtype == a.dtype
        lw.write(scaled, out)
        lw.write(lw.self_index(M) * 3 + shift, ids)

    a = torch.randn(70, device=place.device).bfloat16()
    out, ids = poisoned(70, lw.bf16, place), poisoned(70, lw.i64, place)
    for scale, shift in ((0.3, -9), (2, 2**28 - 1), (-1.5, 2**31 - 5), (0.0, -(2**62))):
        affine(a, out, ids, scale, shift=shift)
        assert_equal([out, ids], [a * scale, torch.arange(70) * 3 + shift])
    affine(a, out, ids, 1.0)
    assert_equal(ids, torch.arange(70) * 3 + 4)


def test_compile_time_arguments_compose_kernels(place):
    @lw.kernel([lw.WorkgroupConstraint(M)])
    def layer(
        a: lw.Memory[M, N, lw.f32],
        bias: lw.Memory[N] | None,
        out: lw.Memory[M, N],
        negate: bool,
        activation: lw.Const,
    ):
        x = lw.read(a) if bias is None else lw.read(a) + lw.read(bias)
        lw.write(activation(-x if negate else x), out)

    a, bias = torch.randn(9, 5, device=place.device), torch.randn(5, device=place.device)
    out = poisoned((9, 5), lw.f32, place)
    layer(a, bias, out, True, lambda x: lw.maximum(x, 0))
    assert_equal(out, (-a - bias).relu())
    layer(a, None, out, False, lw.floor)
    assert_equal(out, a.floor())
