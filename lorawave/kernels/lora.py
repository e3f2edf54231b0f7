"""LoRA, y = x Wᵀ + bias + (s drop(x) Aᵀ) Bᵀ, cut at the thin activation in brackets.

The backward pass has the same two products with the matrices transposed, which costs only a view:

    forward      U = lora_down(x, A)       y = lora_up(x, W, U, B)
    backward     dU = lora_down(G, Bᵀ)     dx = lora_up(G, Wᵀ, dU, Aᵀ)
                 dAᵀ = lora_gradient(x, dU)     dB = lora_gradient(G, U)

Dropout only zeroes here. Its factor 1 / (1 - p) is part of `scaling`.
"""

from typing import Any

import torch

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.dropout import keeps
from lorawave.kernels.tuning import shipped

T, K, N = lw.symbols("T K N")  # tokens, features in, features out
R, P = lw.symbols("R P")  # the rank, and the rank padded so that the activation's rows are aligned
S = lw.symbols("S")  # slabs of tokens


def dropped(
    tile: Value, token: Value, feature: Value, seed: lw.Memory | None, threshold: Any
) -> Value:
    if seed is None:
        return tile
    return lw.select(keeps(lw.read(seed), threshold, token, feature), tile, 0)


def thin_product(a: Value, b: Value, acc: Value, dtype: torch.dtype) -> Value:
    """acc + a b, with operands rounded to `dtype`, the dtype of the layer's input.

    A thin activation can outgrow float16 while the layer's result does not. It is float32 then, and
    each operand is the sum of two bfloat16s, which have its range.
    """
    if dtype != lw.f16 or a.dtype == b.dtype == dtype:
        return lw.mma(lw.cast(a, dtype), lw.cast(b, dtype), acc)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return lw.mma(a_high, b_high, lw.mma(a_high, b_low, lw.mma(a_low, b_high, acc)))


def _halves(value: Value) -> tuple[Value, Value]:
    high = lw.cast(value, lw.bf16)
    return high, lw.cast(lw.cast(value, lw.f32) - high, lw.bf16)


def _slab(tokens: Any) -> dict[str, Value]:
    if tokens is None:
        return {}
    first = lw.sum(lw.self_index(S), S) * tokens  # The sum makes a scalar of a tile of one.
    return {"start": first, "stop": first + tokens}


def up_product(
    down: lw.Memory,
    b: lw.Memory | None,
    start: Value,
    dtype: torch.dtype,
    place: dict[Any, int] | None = None,
) -> Value:
    """start + down bᵀ. `place` indexes any further axis that both have."""
    if b is None:
        return start

    @lw.iterate(P, init_args=[start])
    def total(acc: Value) -> Value:
        columns = lw.read(b, {R: lw.self_index(P), **(place or {})})
        return thin_product(lw.read(down, place), columns, acc, dtype)

    return total


def adapted_product(
    x: lw.Memory,
    weight: lw.Memory,
    down: lw.Memory,
    b: lw.Memory | None,
    bias: lw.Memory | None,
    seed: lw.Memory | None,
    threshold: Any,
) -> Value:
    """drop(down bᵀ) + x weightᵀ + bias. The adapter seeds the frozen product's accumulator.

    In float32 it comes last instead, since its size would add to the rounding of every step.
    """
    zeros, last = lw.Register[T, N, lw.f32](0.0), x.dtype == lw.f32

    def adapter() -> Value:
        product = up_product(down, b, zeros, x.dtype)
        return dropped(product, lw.self_index(T), lw.self_index(N), seed, threshold)

    @lw.iterate(K, init_args=[zeros if last else adapter()])
    def frozen(acc: Value) -> Value:
        return lw.mma(lw.read(x), lw.read(weight), acc)

    total = frozen + adapter() if last and b is not None else frozen
    return total if bias is None else total + lw.read(bias)


@shipped
@lw.kernel([lw.WorkgroupConstraint(P), lw.WorkgroupConstraint(T), lw.TilingConstraint(K)])
def lora_down(
    x: lw.Memory[T, K],
    a: lw.Memory[R, K],
    down: lw.Memory[T, P],
    scaling: float,
    seed: lw.Memory[lw.i64] | None = None,
    threshold: int | None = None,
) -> None:
    """down = scaling drop(x) aᵀ, with zeros in the padding."""

    @lw.iterate(K, init_args=[lw.Register[T, P, lw.f32](0.0)])
    def total(acc: Value) -> Value:
        kept = dropped(lw.read(x), lw.self_index(T), lw.self_index(K), seed, threshold)
        return lw.mma(kept, lw.cast(lw.read(a, {R: lw.self_index(P)}), x.dtype), acc)

    lw.write(total * scaling, down)


@shipped
@lw.kernel(
    [
        lw.WorkgroupConstraint(N),
        lw.WorkgroupConstraint(T),
        lw.TilingConstraint(K),
        lw.TilingConstraint(P),
    ]
)
def lora_up(
    x: lw.Memory[T, K],
    weight: lw.Memory[N, K],
    down: lw.Memory[T, P],
    b: lw.Memory[N, R] | None,
    bias: lw.Memory[N] | None,
    y: lw.Memory[T, N],
    seed: lw.Memory[lw.i64] | None = None,
    threshold: int | None = None,
) -> None:
    """y = drop(down bᵀ) + x weightᵀ + bias."""
    lw.write(adapted_product(x, weight, down, b, bias, seed, threshold), y)


@shipped
@lw.kernel(
    [
        lw.WorkgroupConstraint(P),
        lw.WorkgroupConstraint(K),
        lw.WorkgroupConstraint(S, 1),
        lw.TilingConstraint(T),
    ]
)
def lora_gradient(
    x: lw.Memory[T, K],
    down: lw.Memory[T, P],
    partial: lw.Memory[S, K, R],
    slab_tokens: int | None,
    seed: lw.Memory[lw.i64] | None = None,
    threshold: int | None = None,
) -> None:
    """drop(x)ᵀ down for each slab. Without slabs, a thin result would leave a GPU idle."""

    @lw.iterate(T, init_args=[lw.Register[S, K, P, lw.f32](0.0)], **_slab(slab_tokens))
    def total(acc: Value) -> Value:
        kept = dropped(lw.read(x), lw.self_index(T), lw.self_index(K), seed, threshold)
        return thin_product(kept, lw.read(down), acc, x.dtype)

    lw.write(total, partial, {R: lw.self_index(P)})


@shipped
@lw.kernel([lw.WorkgroupConstraint(P), lw.WorkgroupConstraint(T), lw.TilingConstraint(N)])
def lora_thin_backward(
    grad: lw.Memory[T, N],
    b: lw.Memory[N, R],
    down: lw.Memory[T, P],
    ddown: lw.Memory[T, P],
    db: lw.Memory[N, R, lw.f32],
    scaling: float,
) -> None:
    """ddown = scaling grad b, and db += gradᵀ down, in one pass over grad."""
    saved, rank = lw.read(down), {R: lw.self_index(P)}

    @lw.iterate(N, init_args=[lw.Register[T, P, lw.f32](0.0)])
    def total(acc: Value) -> Value:
        columns, tile = lw.cast(lw.read(b, rank), grad.dtype), lw.read(grad)
        part = thin_product(tile, saved, lw.Register[N, P, lw.f32](0.0), grad.dtype)
        acc = lw.mma(tile, columns, acc)
        lw.atomic_add(part, db, rank)
        return acc

    lw.write(total * scaling, ddown)


@lw.kernel([lw.WorkgroupConstraint(K, 2048), lw.TilingConstraint(S, 4)])
def add_slabs(partial: lw.Memory[S, K, lw.f32], total: lw.Memory[K]) -> None:
    start = lw.Register[K, lw.f32](0.0)
    lw.write(lw.iterate(S, [start])(lambda acc: acc + lw.sum(lw.read(partial), S)), total)


@shipped
@lw.kernel([lw.WorkgroupConstraint(N), lw.WorkgroupConstraint(S, 1), lw.TilingConstraint(T)])
def column_sums(grad: lw.Memory[T, N], partial: lw.Memory[S, N], slab_tokens: int) -> None:
    """The sum over each slab's tokens: a bias's gradient."""

    @lw.iterate(T, init_args=[lw.Register[S, N, lw.f32](0.0)], **_slab(slab_tokens))
    def total(acc: Value) -> Value:
        return acc + lw.sum(lw.cast(lw.read(grad), lw.f32), T)

    lw.write(total, partial)
