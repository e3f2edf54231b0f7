"""Elementwise ops that are made of other ops, and so need nothing from a back end.

Each is one node of the traced graph, which the interpreter runs with torch and `derivative` knows
by its slope. `lower_tiles` replaces it with the body here, which takes and gives f32. The bodies
hold whether or not a product fuses with a sum.
"""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from lorawave.dsl import graph as g
from lorawave.dsl import language as lw
from lorawave.dsl import ops
from lorawave.dsl.tracing import building
from lorawave.dsl.types import f32, i32, i64
from lorawave.dsl.values import Value, arithmetic


def composite(
    meaning: Callable[..., Tensor], slopes: Callable[..., tuple[Any, ...]]
) -> Callable[[Callable[..., Value]], ops.Elementwise]:
    """Defines an op with the name and the docstring of the body that it decorates."""

    def define(body: Callable[..., Value]) -> ops.Elementwise:
        def expansion(builder: g.Builder, *operands: fx.Node) -> Any:
            with building(builder):
                return body(*map(Value, operands))._traced

        def rounded_once(*operands: Tensor) -> Tensor:
            return meaning(*(x.double() for x in operands)).to(operands[0].dtype)

        return ops.elementwise(
            body.__name__,
            rounded_once,
            ops.FLOATS,
            slopes=slopes,
            doc=body.__doc__,
            arity=len(inspect.signature(body).parameters),
            expansion=expansion,
        )

    return define


def _polynomial(x: Value, terms: Sequence[float]) -> Value:
    """`terms` start with the constant."""
    total = x * terms[-1] + terms[-2]
    for term in reversed(terms[:-2]):
        total = total * x + term
    return total


def _with_sign(size: Value, word: Value) -> Value:
    """Negated where the top bit of `word` is set."""
    return lw.bitcast(lw.bitcast(size, i32) ^ (word & -(1 << 31)), f32)


def _power_of_two(exponent: Value) -> Value:
    """For an i32 from -126 to 127."""
    return lw.bitcast((exponent + 127) << 23, f32)


# Exponentials and logarithms

_LN2_HIGH = 0.693359375  # Its product with an exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # Adding it rounds to an integer, and leaves that in the low bits.
_TINY = 2.0**-25  # Below it, log1p and expm1 round to their argument.


def _exponential(x: Value) -> tuple[Value, Value]:
    """`k` and `p`, for exp(x) = 2^k (1 + p). On a GPU, `lw.exp` is less exact as x grows."""
    rounded = x * math.log2(math.e) + _ROUNDER
    whole = rounded - _ROUNDER
    rest = x - whole * _LN2_HIGH - whole * _LN2_LOW
    series = _polynomial(rest, [1 / math.factorial(n) for n in range(2, 8)])
    return lw.bitcast(rounded, i32) - lw.bitcast(_ROUNDER, i32), rest * rest * series + rest


@composite(torch.sigmoid, lambda lw, y, x: (y * (1 - y),))
def sigmoid(x: Value) -> Value:
    """1 / (1 + exp(-x))."""
    k, p = _exponential(lw.clamp(-abs(x), -110.0, None))
    small = (1.0 + p) * _power_of_two(k + 64) * 2.0**-64
    return lw.select(x < 0.0, small, 1.0) / (1.0 + small)


@composite(torch.expm1, lambda lw, y, x: (lw.exp(x),))
def expm1(x: Value) -> Value:
    """exp(x) - 1, without losing a small x."""
    k, p = _exponential(lw.clamp(x, -20.0, 89.0))
    half = _power_of_two(k - 1)  # 2^128 is no float.
    return lw.select(abs(x) < _TINY, x, (half * p + (half - 0.5)) * 2.0)


@composite(torch.log1p, lambda lw, y, x: (1 / (1 + x),))
def log1p(x: Value) -> Value:
    """log(1 + x), without losing a small x."""
    k = (lw.bitcast(1.0 + x, i32) - lw.bitcast(math.sqrt(0.5), i32)) >> 23
    scale = _power_of_two(2 - k)  # 2^-128 is no normal float.
    f = x * 0.25 * scale + (scale * 0.25 - 1.0)  # 1 + x = 2^k (1 + f)
    s = f / (2.0 + f)  # log(1 + f) = 2 atanh(s), and 2 s = f - s f
    rest = f - s * (f - s * s * _polynomial(s * s, [2 / n for n in (3, 5, 7, 9)]))
    whole = lw.cast(k, f32)
    result = whole * _LN2_HIGH + (whole * _LN2_LOW + rest)
    result = lw.select(x > -1.0, result, lw.select(x == -1.0, -math.inf, math.nan))
    return lw.select((abs(x) < _TINY) | (x == math.inf), x, result)


# Least-squares fits: erf(x) / x in x^2 up to 1, and log2(1 - erf(x)) in x - 1 from there to 4.
_ERF = (
    1.12837917,
    -0.376126269,
    0.112835975,
    -0.0268543288,
    5.18931194e-3,
    -8.018855e-4,
    7.882497e-5,
)
_ERF_TAIL = (-2.66841684, -3.80721256, -1.21651721, -0.0591959789, 0.0130328891, -0.00166456985)


@composite(torch.erf, lambda lw, y, x: (2 / math.sqrt(math.pi) * lw.exp(-x * x),))
def erf(x: Value) -> Value:
    """The error function."""
    tail = arithmetic(ops.exp2, _polynomial(lw.clamp(abs(x), None, 4.0) - 1.0, _ERF_TAIL))
    far = _with_sign(1.0 - tail, lw.bitcast(x, i32))
    return lw.select(abs(x) < 1.0, x * _polynomial(x * x, _ERF), far)


# Sine and cosine

_TWO_OVER_PI = int(sympy.N(2**200 / sympy.pi, 80))  # Times 2^199, which fills seven words.


def _quarter_turns(x: Value) -> Value:
    """|x| / (pi / 2) modulo 4, as an i64 in units of 2^-62. It holds for |x| >= 1.

    This is Payne and Hanek's reduction: the exponent picks the 96 bits of 2 / pi that matter.
    """
    bits = lw.bitcast(x, i32)
    skipped = (bits >> 23) - 127
    words = [lw.cast(_TWO_OVER_PI >> 32 * n & 0xFFFFFFFF, i32) for n in reversed(range(7))]
    for count in (2, 1):
        words = [lw.select(skipped & 32 * count != 0, b, a) for a, b in zip(words, words[count:])]
    shift = skipped & 31
    high, middle, low = (
        a << shift | (b >> 1 & 0x7FFFFFFF) >> 31 - shift for a, b in itertools.pairwise(words)
    )
    mantissa = bits & 0x7FFFFF | 0x800000
    middle, low = ((lw.cast(w, i64) & 0xFFFFFFFF) * lw.cast(mantissa, i64) for w in (middle, low))
    return (lw.cast(high * mantissa, i64) << 32) + middle + (low >> 32)


def _sine(x: Value, ahead: int) -> Value:
    """The sine of |x| and `ahead` more quarter turns."""
    turns, near = _quarter_turns(x), abs(x) < 1.0
    quadrant = lw.select(near, 0, lw.cast(turns + (1 << 61) >> 62, i32)) + ahead
    rest = lw.select(near, abs(x), lw.cast(turns << 2, f32) * (math.pi / 2 * 2.0**-64))
    square, terms = rest * rest, [(-1) ** (n // 2) / math.factorial(n) for n in range(12)]
    odd = rest * square * _polynomial(square, terms[3::2]) + rest
    size = lw.select(quadrant & 1 == 0, odd, _polynomial(square, terms[::2]))
    return lw.select(abs(x) < math.inf, _with_sign(size, quadrant << 30), math.nan)


@composite(torch.sin, lambda lw, y, x: (lw.cos(x),))
def sin(x: Value) -> Value:
    """The sine."""
    return _with_sign(_sine(x, 0), lw.bitcast(x, i32))


@composite(torch.cos, lambda lw, y, x: (-lw.sin(x),))
def cos(x: Value) -> Value:
    """The cosine."""
    return _sine(x, 1)


FUNCTIONS = {name: lw.exported(op) for name, op in ops.ELEMENTWISE.items() if op.doc}
"""What kernels call as `lw.name`. It is made here, once every op has its record."""
