"""The rotary embedding, which turns each feature of a head's first half with one of its second."""

from typing import NamedTuple

import lorawave as lw
from lorawave.kernels.tuning import shipped

B, L, H, D = lw.symbols("B L H D")  # sequences, their length, heads, and half the turned features


class Half(NamedTuple):
    x: lw.Memory[B, L, H, D]
    cos: lw.Memory[B, L, D]
    sin: lw.Memory[B, L, D]
    y: lw.Memory[B, L, H, D]


@shipped
@lw.kernel([lw.WorkgroupConstraint(L), lw.WorkgroupConstraint(B, 1)])
def rotate(first: Half, second: Half, sign: float) -> None:
    """y = x cos ± the other half's x sin. With the sines swapped, -1 gives the gradient."""
    x, y = (lw.cast(lw.read(half.x), lw.f32) for half in (first, second))
    for half, own, other in ((first, x, y * -sign), (second, y, x * sign)):
        lw.write(own * lw.read(half.cos) + other * lw.read(half.sin), half.y)
