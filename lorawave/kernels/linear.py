"""Up to three linear layers on one input, each y = x Wᵀ + bias + (s drop(x) Aᵀ) Bᵀ.

They are cut at the thin activation in brackets. The backward pass has the same two products with
the matrices transposed, which costs only a view:

    forward      U = lora_down(x, A)       y = lora_up(x, W, U, B)
    backward     dU = lora_down(G, Bᵀ)     dx = lora_up(G, Wᵀ, dU, Aᵀ), summed over the layers
                 dAᵀ = lora_gradient(x, dU)     dB = lora_gradient(G, U)

Adapters that share a launch have one rank. Dropout only zeroes here: its factor 1 / (1 - p) is part
of a scaling.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.dropout import Mask, masked
from lorawave.kernels.tuning import shipped

T, K, N = lw.symbols("T K N")  # tokens, features in, features out
R, P = lw.symbols("R P")  # the rank, and the rank padded so that the activation's rows are aligned
L = lw.symbols("L")  # the features in of the layers after the first
SEQUENCES = lw.symbols("SEQUENCES")


class Down(NamedTuple):
    a: lw.Memory[R, K]
    down: lw.Memory[T, P]
    scaling: float
    mask: Mask | None = None


class Spans(NamedTuple):
    """Each sequence's first rank and the one past its last. Outside them, `down` holds zeros."""

    first: lw.Memory[SEQUENCES, lw.i32]
    last: lw.Memory[SEQUENCES, lw.i32]
    tokens: int  # In a sequence.

    def of_tokens(self) -> list[Value]:
        sequence = lw.self_index(T) // self.tokens
        return [lw.read(end, {SEQUENCES: sequence}) for end in (self.first, self.last)]

    def in_tile(self) -> Value:
        (first, last), rank = self.of_tokens(), lw.self_index(P)
        return (rank >= lw.min(first, T)) & (rank < lw.max(last, T))


class Up(NamedTuple):
    down: lw.Memory[T, P]
    b: lw.Memory[N, R]
    mask: Mask | None = None
    spans: Spans | None = None


class Term(NamedTuple):
    x: lw.Memory[T, L]
    weight: lw.Memory[N, L]


class Gain(NamedTuple):
    """DoRA's gain of `total`. That is the product, which is kept, or if `apart` is added to it."""

    gain: lw.Memory[N]
    total: lw.Memory[T, N]
    apart: bool

    def __call__(self, product: Value) -> Value:
        if self.apart:
            return product + lw.read(self.gain) * lw.read(self.total)
        lw.write(product, self.total)
        return product * lw.read(self.gain)


class Epilogue(NamedTuple):
    """From a product to residual + scale drop(gain(product) + bias)."""

    bias: lw.Memory[N] | None = None
    mask: Mask | None = None
    scale: float | None = None
    residual: lw.Memory[T, N] | None = None
    gain: Gain | None = None

    def __call__(self, total: Value) -> Value:
        if self.gain is not None:
            total = self.gain(total)
        if self.bias is not None:
            total = total + lw.read(self.bias)
        total = masked(total, T, N, self.mask)
        if self.scale is not None:
            total = total * self.scale
        return total if self.residual is None else total + lw.read(self.residual)


def present(*records: Any) -> list[Any]:
    return [x for x in records if x is not None]


def sums(axis: Any, starts: Sequence[Value], step: Any, **bounds: Value) -> Sequence[Value]:
    """`iterate`, which takes and gives a list however many values it carries."""
    totals = lw.iterate(axis, starts, **bounds)(lambda *accs: step(accs))
    return totals if len(starts) > 1 else [totals]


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


def spared(summed: Callable[[Any, Value], Value], start: Value, zeros: Value) -> Value:
    """`summed(thin_product, start)`, in which a thin zero times a NaN or an infinity is zero.

    Where such a value meets any other, the result is NaN. `summed` gives the thin operand first.
    """

    def faults(thin: Value, wide: Value, acc: Value, dtype: torch.dtype) -> Value:
        return lw.mma(lw.cast(thin != 0, dtype), lw.cast(~_is_finite(wide), dtype), acc)

    def rest(thin: Value, wide: Value, acc: Value, dtype: torch.dtype) -> Value:
        return thin_product(thin, lw.select(_is_finite(wide), wide, 0), acc, dtype)

    return summed(rest, lw.select(summed(faults, zeros) > 0, math.nan, start))


def _is_finite(value: Value) -> Value:
    """Also once it is rounded to bfloat16."""
    return abs(lw.cast(value, lw.f32)) <= torch.finfo(lw.bf16).max


def ranks(a: lw.Memory, dtype: Any) -> Value:
    """An adapter's matrix along the padded rank."""
    return lw.cast(lw.read(a, {R: lw.self_index(P)}), dtype)


def downs(x: lw.Memory, adapters: Sequence[Down], multiply: Any) -> None:
    """The body of `lora_down`. `multiply` is like `lw.mma`."""

    def step(accs: Sequence[Value]) -> list[Value]:
        tile = lw.read(x)
        factors = [(masked(tile, T, K, each.mask), ranks(each.a, x.dtype)) for each in adapters]
        return [multiply(*pair, acc) for pair, acc in zip(factors, accs)]

    for each, total in zip(adapters, sums(K, [lw.Register[T, P](0.0)] * len(adapters), step)):
        lw.write(total * each.scaling, each.down)


@shipped
@lw.kernel([lw.WorkgroupConstraint(P), lw.WorkgroupConstraint(T), lw.TilingConstraint(K)])
def lora_down(
    x: lw.Memory[T, K], first: Down, second: Down | None = None, third: Down | None = None
) -> None:
    """down = scaling drop(x) aᵀ for each adapter, with zeros in the padding."""
    downs(x, present(first, second, third), lw.mma)


def adapted(adapters: Sequence[Up], dtype: Any) -> Value:
    """The sum of drop(down bᵀ). Each mask after the first needs a second accumulator."""
    zeros = lw.Register[T, N](0.0)

    def add(multiply: Any, up: Up, start: Value) -> Value:
        @lw.iterate(P, init_args=[start], where=up.spans and up.spans.in_tile())
        def total(acc: Value) -> Value:
            columns = lw.read(up.b, {R: lw.self_index(P)})
            return multiply(lw.read(up.down), columns, acc, dtype)

        return masked(total, T, N, up.mask)

    def summed(multiply: Any, total: Value) -> Value:
        for up in adapters:
            if up.mask is None or total is zeros:
                total = add(multiply, up, total)
            else:
                total += add(multiply, up, zeros)
        return total

    if any(up.spans is not None for up in adapters):
        return spared(summed, zeros, zeros)
    return summed(thin_product, zeros)


def product(
    x: lw.Memory, weight: lw.Memory, adapters: Sequence[Up], terms: Sequence[Term]
) -> Value:
    """The adapters seed the accumulator.

    In float32 they come last instead, since their size would add to the rounding of every step.
    """
    late = bool(adapters) and x.dtype == lw.f32

    def add(total: Value, axis: Any, x: lw.Memory, weight: lw.Memory) -> Value:
        return lw.iterate(axis, [total])(lambda acc: lw.mma(lw.read(x), lw.read(weight), acc))

    total = add(adapted([] if late else adapters, x.dtype), K, x, weight)
    for term in terms:
        total = add(total, L, *term)
    return total + adapted(adapters, x.dtype) if late else total


_RESULTS = [lw.WorkgroupConstraint(N), lw.WorkgroupConstraint(T), lw.TilingConstraint(P)]


@shipped
@lw.kernel([*_RESULTS, lw.TilingConstraint(K), lw.TilingConstraint(L)])
def lora_up(
    x: lw.Memory[T, K],
    weight: lw.Memory[N, K],
    y: lw.Memory[T, N],
    epilogue: Epilogue,
    first: Up | None = None,
    second: Up | None = None,
    third: Up | None = None,
    other: Term | None = None,
    last: Term | None = None,
) -> None:
    """y = epilogue(the sum of drop(down bᵀ) and of x weightᵀ)."""
    total = product(x, weight, present(first, second, third), present(other, last))
    lw.write(epilogue(total), y)


@shipped
@lw.kernel([lw.WorkgroupConstraint(N, 64), *_RESULTS[1:]])
def lora_spread(
    y: lw.Memory[T, N],
    epilogue: Epilogue,
    dtype: lw.Const,
    first: Up,
    second: Up | None = None,
    third: Up | None = None,
) -> None:
    """The adapters of `lora_up` alone. Its tile has no room for a second accumulator."""
    lw.write(epilogue(adapted(present(first, second, third), dtype)), y)


@shipped
@lw.kernel([lw.WorkgroupConstraint(P), lw.WorkgroupConstraint(N)])
def lora_round(matrix: lw.Memory[N, R], rounded: lw.Memory[N, P]) -> None:
    lw.write(ranks(matrix, rounded.dtype), rounded)
