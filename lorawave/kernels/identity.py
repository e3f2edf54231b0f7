"""A kernel that changes nothing, for exported modules."""

import lorawave as lw

N = lw.symbols("N")


@lw.kernel([])
def set_apart(x: lw.Memory[N], place: int) -> None:
    """`place` is negative, so the store is dropped. IREE cannot know that, and gives the result a
    buffer of its own for each `place`."""
    lw.write(lw.read(x, {N: place}), x, {N: place})
