"""What each operator computes, and which instructions may use it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lorawave.emulators.nki.core import Violation


@dataclass(frozen=True, eq=False, repr=False)
class Operator:
    """A function of fp32 arrays or, if `bitwise`, of unsigned ones."""

    name: str
    apply: Any
    arity: int = 2
    bitwise: bool = False

    def __repr__(self) -> str:
        return self.name


def _table(arity: int, bitwise: bool = False, /, **functions: Any) -> dict[str, Operator]:
    return {name: Operator(name, apply, arity, bitwise) for name, apply in functions.items()}


def _pick(table: Mapping[str, Operator], names: str) -> dict[str, Operator]:
    return {name: table[name] for name in names.split()}


def _within(low: float, high: float, function: Callable) -> Callable:
    """The Scalar engine's approximations give invalid results outside their ranges."""
    return lambda x: np.where((x >= low) & (x <= high), function(x), np.float32("nan"))


def _erf(x: np.ndarray) -> np.ndarray:
    return np.vectorize(math.erf, otypes=[np.float32])(x)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _softplus(x: np.ndarray) -> np.ndarray:
    return np.logaddexp(x, 0)


def _normal_cdf(x: np.ndarray) -> np.ndarray:
    return (1 + _erf(x / math.sqrt(2))) / 2


def _silu_dx(x: np.ndarray) -> np.ndarray:
    return _sigmoid(x) * (1 + x * _sigmoid(-x))


def _rsqrt(x: np.ndarray) -> np.ndarray:
    return 1 / np.sqrt(x)


COMPARISONS = _table(
    2,
    equal=np.equal,
    not_equal=np.not_equal,
    less=np.less,
    less_equal=np.less_equal,
    greater=np.greater,
    greater_equal=np.greater_equal,
)
ARITHMETIC = COMPARISONS | _table(
    2,
    add=np.add,
    subtract=np.subtract,
    multiply=np.multiply,
    maximum=np.maximum,
    minimum=np.minimum,
    logical_and=np.logical_and,
    logical_or=np.logical_or,
    logical_xor=np.logical_xor,
    power=np.power,
)
BITWISE = _table(
    2,
    True,
    bitwise_and=np.bitwise_and,
    bitwise_or=np.bitwise_or,
    bitwise_xor=np.bitwise_xor,
    left_shift=np.left_shift,
    right_shift=np.right_shift,
)
BINARY = ARITHMETIC | BITWISE
UNARY = _table(1, abs=np.abs, rsqrt=_rsqrt) | _table(1, True, invert=np.invert)
TENSOR_SCALAR = BINARY | UNARY

ACTIVATIONS = _table(
    1,
    copy=lambda x: x,
    square=np.square,
    abs=np.abs,
    sign=np.sign,
    relu=lambda x: np.maximum(x, 0),
    exp=np.exp,
    tanh=np.tanh,
    sigmoid=_sigmoid,
    softplus=_softplus,
    mish=lambda x: x * np.tanh(_softplus(x)),
    silu=lambda x: x * _sigmoid(x),
    silu_dx=_silu_dx,
    erf=_erf,
    erf_dx=lambda x: 2 / math.sqrt(math.pi) * np.exp(-x * x),
    gelu=lambda x: x * _normal_cdf(x),
    gelu_dx=lambda x: _normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
    gelu_apprx_tanh=lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
    gelu_apprx_sigmoid=lambda x: x * _sigmoid(1.702 * x),
    gelu_apprx_sigmoid_dx=lambda x: _silu_dx(1.702 * x),
    log=_within(2.0**-64, 2.0**64, np.log),
    sin=_within(-math.pi, math.pi, np.sin),
    arctan=_within(-math.pi / 2, math.pi / 2, np.arctan),
    sqrt=_within(2.0**-116, 2.0**118, np.sqrt),
    rsqrt=_within(2.0**-87, 2.0**97, _rsqrt),
    reciprocal=lambda x: np.copysign(_within(2.0**-42, 2.0**42, np.reciprocal)(np.abs(x)), x),
)

SUM = _pick(BINARY, "add")
MAXIMUM = _pick(BINARY, "maximum")
FUSED_REDUCTIONS = _pick(BINARY, "add subtract multiply maximum minimum")
REDUCTIONS = FUSED_REDUCTIONS | _pick(
    BINARY, "logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor"
)
PARTITION_REDUCTIONS = _pick(BINARY, "add maximum bitwise_and bitwise_or")
RANGE_COMPARISONS = _pick(BINARY, "equal less less_equal greater greater_equal")
IDENTITIES = {"add": 0, "subtract": 0, "multiply": 1, "maximum": -math.inf, "minimum": math.inf}

# `nki.language` names these, but no instruction takes them.
UNSUPPORTED = _table(2, divide=None, mod=None, fmod=None) | _table(
    1, floor=None, ceil=None, trunc=None, cos=None, tan=None
)
ALL = UNSUPPORTED | TENSOR_SCALAR | ACTIVATIONS


def resolve(role: str, op: object, allowed: Mapping[str, Operator]) -> Operator:
    """The meaning, in one instruction, of an `nki.language` function passed as an operator."""
    operator = getattr(op, "operator", op)
    if not isinstance(operator, Operator):
        raise Violation(f"{role} must be an operator of nki.language, as nl.add is; got {op!r}")
    if operator.name not in allowed:
        raise Violation(f"{role} cannot be nl.{operator}; it takes {', '.join(allowed)}")
    return allowed[operator.name]
