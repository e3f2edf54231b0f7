"""Lets Hopper's tensor cores subtract each query's `shift` and `delta` from a tile's products.

Where a workgroup loops over queries, every thread needs a quarter of a step's. Shuffling them takes
as many instructions as the exponentials, and waits for the products' use of shared memory. So each
is stored as three bfloat16 pieces that add up to it exactly, and one short product sums those.
"""

from typing import Any

import lorawave as lw
from lorawave.dsl.types import LARGE_EXPONENT
from lorawave.dsl.values import Value

Z = lw.symbols("Z")  # the pieces of a row's shift, and in the second half those of its delta
WIDTH = 16  # The least depth of a product.

_HALF, _PIECES = WIDTH // 2, 3
_TINY, _LARGEST = 2.0**-80, 3e38


def divisor(scale: Value | float) -> Value:
    """The scale, as something that a shift can be divided by."""
    return lw.maximum(scale, _TINY)


def in_pieces(shift: Value, delta: Value, scale: Value | float) -> Value:
    """All are finite, as each half is also multiplied by 0. If delta is not, their sum is not."""
    place, shift = lw.self_index(Z), lw.select(abs(shift) < LARGE_EXPONENT, shift, 0)
    left = lw.select(place < _HALF, shift * (-1 / divisor(scale)), -delta)
    for n in range(_PIECES):
        left = lw.select(place % _HALF > n, left - lw.cast(lw.cast(left, lw.bf16), lw.f32), left)
    return lw.select((place < _HALF) | (abs(delta) < _LARGEST), left, _LARGEST)


def picks(keys: Any, shifts: Value | bool) -> tuple[Value, Value]:
    """The factors that sum the pieces of the shift, or of nothing, and those of delta."""
    first = lw.self_index(Z) < _HALF
    shift, delta = (lw.broadcast(lw.cast(x, lw.bf16), Z, keys) for x in (first & shifts, ~first))
    return shift, delta
