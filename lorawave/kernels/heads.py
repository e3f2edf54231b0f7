"""`lora_up` with a store that lays its result out head by head, as [B, H, L, D].

Element [b, h, l, d] is feature h D + d of token b L + l.
"""

from typing import Any

import sympy

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.linear import Epilogue, K, N, P, T, Up, present, product
from lorawave.kernels.tuning import LONG_SEQUENCE, shipped

B, L, D = lw.symbols("B L D")  # sequences, their length, and the size of a head
Q, G = lw.symbols("Q G")  # query heads, and key or value heads


def _write_heads(
    value: Value, heads: lw.Memory, axis: sympy.Symbol, first: Any, size: Any, long: bool
) -> None:
    """Stores the tile once for each head that it touches. The other heads' columns are dropped.

    If sequences are `long`, it is stored once for each of those too. Every store is then a
    rectangle, and the compiler sees that it starts on a multiple of `LONG_SEQUENCE` rows.
    """
    token = lw.self_index(T)
    column = lw.self_index(N) - (lw.self_index(axis) + first) * size

    @lw.iterate(axis, where=(column >= 0) & (column < size))
    def each() -> None:
        if not long:
            return lw.write(value, heads, {B: token // L, L: token % L, D: column})
        row = (
            token
            - lw.minimum(lw.self_index(B) * (L // LONG_SEQUENCE), T // LONG_SEQUENCE)
            * LONG_SEQUENCE
        )
        length = L // LONG_SEQUENCE * LONG_SEQUENCE
        touched = lw.iterate(
            B, start=lw.min(token, T) // length, stop=lw.max(token, T) // length + 1
        )
        touched(lambda: lw.write(value, heads, {L: row, D: column}))


@shipped
@lw.kernel(
    [
        lw.WorkgroupConstraint(N),
        lw.WorkgroupConstraint(T),
        lw.TilingConstraint(K),
        lw.TilingConstraint(P),
        lw.TilingConstraint(Q, 1),
        lw.TilingConstraint(G, 1),
        lw.TilingConstraint(B, 1),
    ]
)
def split_heads(
    x: lw.Memory[T, K],
    weight: lw.Memory[N, K],
    adapter: Up | None,
    bias: lw.Memory[N] | None,
    q: lw.Memory[B, Q, L, D],
    k: lw.Memory[B, G, L, D],
    v: lw.Memory[B, G, L, D],
    head_dim: lw.Const,
    long: bool,
) -> None:
    """q, k and v side by side = down bᵀ + x weightᵀ + bias."""
    y = lw.cast(Epilogue(bias)(product(x, weight, present(adapter), [])), q.dtype)
    for heads, axis, first in ((q, Q, 0), (k, G, Q), (v, G, Q + G)):
        _write_heads(y, heads, axis, first, head_dim, long)
