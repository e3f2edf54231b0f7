"""Fake quantisation of W + B A, with NNCF's order of operations and its surrogate gradients.

A row of the weight is seen as [S, G, C]: S shares of G groups of C columns. A workgroup walks one
share of a tile of rows, so it loads its rows of B once, and a group's grid is one value per row.
Ranks beyond what a tile can hold come as `more_a` and `more_b`, and are streamed. Without
such ranks, `more_a` is None and `more_b` is empty.
"""

from typing import Any, NamedTuple

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.tuning import shipped

N, S, G, C = lw.symbols("N S G C")
R, P = lw.symbols("R P")  # the held ranks, and the others

_CONSTRAINTS = [
    lw.WorkgroupConstraint(S, 1),
    lw.WorkgroupConstraint(N),
    lw.TilingConstraint(G, 1),
    lw.TilingConstraint(C),
    lw.TilingConstraint(P),
]


class _Grid(NamedTuple):
    """`steps + 1` levels over [low, low + span]. `slope` is NNCF's d span / d parameter."""

    low: Value
    span: Value
    slope: Value


def _symmetric(scale: Value, steps: Any, eps: Any) -> _Grid:
    half, tiny = (steps + 1) * 0.5, lw.abs(scale) < eps
    scale = lw.select(tiny, eps, scale)
    low = lw.select(scale > 0, -scale, scale * ((half - 1) / half))
    return _Grid(low, lw.abs((2 - 1 / half) * scale), lw.cast(~tiny, lw.f32))


def _asymmetric(start: Value, length: Value, steps: Any, eps: Any) -> _Grid:
    """NNCF's TuneRange: one end moves out until zero is a level."""
    low, high = lw.minimum(start, 0), lw.maximum(lw.abs(length) + eps + start, 0)
    zero = lw.roundeven(-low * (1 / (high - low) * steps))
    inner = (zero > 0) & (zero < steps)
    below, above = lw.select(inner, zero, 1), lw.select(inner, zero - steps, 1)
    lower = lw.select(inner, below / above * high, low)
    higher = lw.select(inner, above / below * low, high)
    downwards = high - lower > higher - low
    return _Grid(
        lw.select(downwards, lower, low),
        lw.select(downwards, high - lower, higher - low),
        lw.cast(length > 0, lw.f32) - lw.cast(length < 0, lw.f32),
    )


def _grid(start: lw.Memory | None, size: lw.Memory, steps: Any, eps: Any) -> _Grid:
    length = lw.cast(lw.read(size), lw.f32)
    if start is None:
        return _symmetric(length, steps, eps)
    return _asymmetric(lw.cast(lw.read(start), lw.f32), length, steps, eps)


def _leading(value: Value, bits: int) -> Value:
    """Veltkamp's split: the value rounded to `bits` significant bits."""
    spread = value * float((1 << 24 - bits) + 1)
    return spread - (spread - value)


def _quotient(level: Value, density: Value) -> Value:
    """level / density for a level of 8 bits, with no division per element.

    The reciprocal is held as 16 bits, whose product with a level is exact, plus the remainder.
    Their sum is within 2^-38 of the quotient before it is rounded. A plain reciprocal would not
    do: a scale taken from 16-bit weights puts many levels on a tie of the final rounding.
    """
    step = 1 / density
    head, top, upper = _leading(step, 16), _leading(density, 8), _leading(density, 16)
    missing = 1 - head * top - head * (upper - top) - head * (density - upper)
    return level * head + level * (missing * step)


def _nearest(x: Value, grid: _Grid, steps: Any) -> tuple[Value, Value, Value]:
    """x clamped to the grid, the number of its nearest level, and the levels per unit."""
    density = 1 / grid.span * steps
    zero = lw.roundeven(-grid.low * density)
    clamped = lw.clamp(x, grid.low, grid.low + grid.span)
    return clamped, lw.roundeven((clamped - grid.low) * density - zero), density


def _adapted(
    weight: lw.Memory, a: lw.Memory, b: Value, more_a: lw.Memory | None, more_b: lw.Memory
) -> Value:
    """W + B A in f32, after rounding the product to the adapters' dtype and the sum to W's."""
    update = lw.mma(b, lw.read(a), lw.Register[N, S, G, C, lw.f32](0.0))
    if more_a is not None:
        update = lw.iterate(P, [update])(lambda acc: lw.mma(lw.read(more_b), lw.read(more_a), acc))
    return lw.cast(lw.cast(lw.read(weight) + lw.cast(update, a.dtype), weight.dtype), lw.f32)


@shipped
@lw.kernel(_CONSTRAINTS, exact=True)
def quantize(
    weight: lw.Memory[N, S, G, C],
    a: lw.Memory[R, S, G, C],
    b: lw.Memory[N, R],
    more_a: lw.Memory[P, S, G, C] | None,
    more_b: lw.Memory[N, P],
    start: lw.Memory[N, S, G] | None,
    size: lw.Memory[N, S, G],
    steps: float,
    eps: float,
    out: lw.Memory[N, S, G, C],
) -> None:
    """`start` and `size` are `input_low` and `input_range`, or None and the symmetric `scale`."""
    rows = lw.read(b)

    @lw.iterate(G)
    def groups() -> None:
        grid = _grid(start, size, steps, eps)

        @lw.iterate(C)
        def columns() -> None:
            _, level, density = _nearest(_adapted(weight, a, rows, more_a, more_b), grid, steps)
            lw.write(level / density if out.dtype == lw.f32 else _quotient(level, density), out)


@shipped
@lw.kernel(_CONSTRAINTS, exact=True)
def quantize_backward(
    weight: lw.Memory[N, S, G, C],
    a: lw.Memory[R, S, G, C],
    b: lw.Memory[N, R],
    more_a: lw.Memory[P, S, G, C] | None,
    more_b: lw.Memory[N, P],
    start: lw.Memory[N, S, G] | None,
    size: lw.Memory[N, S, G],
    steps: float,
    eps: float,
    grad: lw.Memory[N, S, G, C],
    dweight: lw.Memory[N, S, G, C] | None,
    dupdate: lw.Memory[N, S, G, C] | None,
    dstart: lw.Memory[N, S, G] | None,
    dsize: lw.Memory[N, S, G],
) -> None:
    """`dweight` and `dupdate` take the same values, each in its own dtype."""
    rows = lw.read(b)
    per_step = 1 / steps
    below = (steps + 1) / (1 - steps) if start is None else 0.0  # level_low / level_high

    @lw.iterate(G)
    def groups() -> None:
        grid, zeros = _grid(start, size, steps, eps), lw.Register[N, S, G, lw.f32](0.0)

        @lw.iterate(C, init_args=[zeros] * 3)
        def totals(under: Value, over: Value, rounding: Value) -> tuple[Value, Value, Value]:
            x, g = _adapted(weight, a, rows, more_a, more_b), lw.cast(lw.read(grad), lw.f32)
            clamped, level, density = _nearest(x, grid, steps)
            at_low, at_high = lw.select(x < clamped, g, 0), lw.select(x > clamped, g, 0)
            passed = g - at_low - at_high
            for memory in (dweight, dupdate):
                if memory is not None:
                    lw.write(passed, memory)
            errors = lw.sum(passed * (level - clamped * density), C)  # In steps of the grid.
            return under + lw.sum(at_low, C), over + lw.sum(at_high, C), rounding + errors

        under, over, rounding = totals
        if dstart is not None:
            lw.write(under + over, dstart)
        lw.write((over + below * under + rounding * per_step) * grid.slope, dsize)
