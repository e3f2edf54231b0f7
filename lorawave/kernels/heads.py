"""LoRA's products for an activation that lies head by head, as [B, H, L, D].

Element [b, h, l, d] is feature h D + d of token b L + l. `split_heads` is `lora_up` with a mapped
store. The others read heads, so their tiles stay within one head of one sequence, and each read
is a rectangle. A kernel that drops takes D as the constant `head_dim`, which lets the compiler
share random words between columns.
"""

from collections.abc import Callable
from typing import Any

import sympy

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.dropout import MOST_DROPPED
from lorawave.kernels.lora import (
    K,
    N,
    P,
    R,
    S,
    T,
    adapted_product,
    dropped,
    slab,
    thin_product,
    up_product,
)
from lorawave.kernels.tuning import LONG_SEQUENCE, shipped

B, L, D = lw.symbols("B L D")  # sequences, their length, and the size of a head
H, Q, G = lw.symbols("H Q G")  # all heads, query heads, and key or value heads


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


def _over_features(total: Value, step: Callable[[Value], Value], **heads: Any) -> Value:
    return lw.iterate(H, [total], **heads)(lambda acc: lw.iterate(D, [acc])(step))


def _kept(heads: lw.Memory, seed: lw.Memory | None, threshold: Any, head_dim: Any) -> Value:
    feature = lw.minimum(
        lw.self_index(H), MOST_DROPPED // max(head_dim, 1)
    ) * head_dim + lw.self_index(D)
    token = lw.minimum(lw.self_index(B) * L, MOST_DROPPED) + lw.self_index(L)
    return dropped(lw.read(heads), token, feature, seed, threshold)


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

        return _over_features(total, step, start=first, stop=first + axis)

    total = add(up_product(down, b, lw.Register[B, L, N, lw.f32](0.0), q.dtype), q, Q, 0)
    if k is not None and v is not None:
        total = add(add(total, k, G, Q), v, G, Q + G)
    for term in (bias, residual):
        total = total if term is None else total + lw.read(term)
    lw.write(total, y)


@shipped
@lw.kernel(
    [
        lw.WorkgroupConstraint(P),
        lw.WorkgroupConstraint(L),
        lw.WorkgroupConstraint(B, 1),
        lw.TilingConstraint(H, 1),
        lw.TilingConstraint(D),
    ]
)
def heads_down(
    heads: lw.Memory[B, H, L, D],
    a: lw.Memory[R, H, D],
    down: lw.Memory[B, L, P],
    scaling: float,
    seed: lw.Memory[lw.i64] | None,
    threshold: int | None,
    head_dim: lw.Const,
) -> None:
    """down = scaling drop(heads) aᵀ, with zeros in the padding."""

    def step(acc: Value) -> Value:
        rows = lw.cast(lw.read(a, {R: lw.self_index(P)}), heads.dtype)
        return lw.mma(_kept(heads, seed, threshold, head_dim), rows, acc)

    lw.write(_over_features(lw.Register[B, L, P, lw.f32](0.0), step) * scaling, down)


@shipped
@lw.kernel(
    [
        lw.WorkgroupConstraint(P),
        lw.WorkgroupConstraint(D),
        lw.WorkgroupConstraint(H, 1),
        lw.WorkgroupConstraint(S, 1),
        lw.TilingConstraint(B, 1),
        lw.TilingConstraint(L),
    ]
)
def heads_gradient(
    heads: lw.Memory[B, H, L, D],
    other: lw.Memory[B, L, P],
    partial: lw.Memory[S, H, D, R],
    slab_tokens: int | None,
    seed: lw.Memory[lw.i64] | None,
    threshold: int | None,
    head_dim: lw.Const,
) -> None:
    """drop(heads)ᵀ other for each slab of tokens, or without `slab_tokens` for all of them."""
    tokens = {} if slab_tokens is None else slab(slab_tokens)
    length = lw.maximum(L, 1)
    touched = tokens and {
        "start": tokens["start"] // length,
        "stop": (tokens["stop"] - 1) // length + 1,
    }

    @lw.iterate(B, init_args=[lw.Register[S, H, D, P, lw.f32](0.0)], **touched)
    def total(so_far: Value) -> Value:
        before = lw.sum(lw.self_index(B), B) * L

        @lw.iterate(L, init_args=[so_far], **{end: at - before for end, at in tokens.items()})
        def sequence(acc: Value) -> Value:
            return thin_product(
                _kept(heads, seed, threshold, head_dim), lw.read(other), acc, heads.dtype
            )

        return sequence

    lw.write(total, partial, {R: lw.self_index(P)})
