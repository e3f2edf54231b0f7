"""The products that take several activations head by head, as [B, H, L, D], side by side.

Element [b, h, l, d] is feature h D + d of token b L + l. `split_heads` is `lora_up` with a mapped
store. `merge_heads` reads heads, so its tiles stay within one head of one sequence. For a single
such activation, `over_heads` adapts LoRA's own kernels.
"""

import functools
from typing import Any

import sympy

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.lora import K, N, P, R, T, adapted_product, up_product
from lorawave.kernels.tuning import LONG_SEQUENCE, shipped

B, L, D = lw.symbols("B L D")  # sequences, their length, and the size of a head
H, Q, G = lw.symbols("H Q G")  # all heads, query heads, and key or value heads


@functools.cache
def over_heads(kernel: lw.Kernel, head_dim: int | None) -> lw.Kernel:
    """For tensors whose tokens are two dimensions, and whose features are.

    Knowing `head_dim` lets the compiler share dropout's random words between columns.
    """
    return kernel.split(T, B).split(K, H, head_dim)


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
    down: lw.Memory[T, P],
    b: lw.Memory[N, R] | None,
    bias: lw.Memory[N] | None,
    q: lw.Memory[B, Q, L, D],
    k: lw.Memory[B, G, L, D],
    v: lw.Memory[B, G, L, D],
    head_dim: lw.Const,
    long: bool,
) -> None:
    """q, k and v side by side = down bᵀ + x weightᵀ + bias."""
    y = lw.cast(adapted_product(x, weight, down, b, bias, None, None), q.dtype)
    for heads, axis, first in ((q, Q, 0), (k, G, Q), (v, G, Q + G)):
        _write_heads(y, heads, axis, first, head_dim, long)


@shipped
@lw.kernel(
    [
        lw.WorkgroupConstraint(N),
        lw.WorkgroupConstraint(L),
        lw.WorkgroupConstraint(B, 1),
        lw.TilingConstraint(H, 1),
        lw.TilingConstraint(D),
        lw.TilingConstraint(P),
    ]
)
def merge_heads(
    q: lw.Memory[B, Q, L, D],
    k: lw.Memory[B, G, L, D] | None,
    v: lw.Memory[B, G, L, D] | None,
    weight: lw.Memory[N, H, D],
    down: lw.Memory[B, L, P],
    b: lw.Memory[N, R] | None,
    bias: lw.Memory[N] | None,
    residual: lw.Memory[B, L, N] | None,
    y: lw.Memory[B, L, N],
) -> None:
    """y = down bᵀ + (q, k and v side by side) weightᵀ + bias + residual, which may be y itself."""

    def add(total: Value, heads: lw.Memory, axis: sympy.Symbol, first: Any) -> Value:
        def step(acc: Value) -> Value:
            return lw.mma(lw.read(heads, {axis: lw.self_index(H) - first}), lw.read(weight), acc)

        each_head = lw.iterate(H, [total], start=first, stop=first + axis)
        return each_head(lambda acc: lw.iterate(D, [acc])(step))

    total = add(up_product(down, b, lw.Register[B, L, N, lw.f32](0.0), q.dtype), q, Q, 0)
    if k is not None and v is not None:
        total = add(add(total, k, G, Q), v, G, Q + G)
    for term in (bias, residual):
        total = total if term is None else total + lw.read(term)
    lw.write(total, y)
