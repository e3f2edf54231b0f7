"""Cross entropy over a head's logits, for one chunk of tokens at a time, in two products.

    loss_pack           moves the tokens that count to the front, and takes their targets' logits
    loss_exponentials   E = exp(x Wᵀ - shift) in x's dtype, and each block's sum
    loss_totals         each token's loss, from those sums
    loss_product        E W, by slabs of the vocabulary
    loss_direction      the gradient of a token's own loss: E W / total, and the target's term

The shift is the target's logit, which is known before the product. So E needs no second pass. A
block of the vocabulary with a far higher logit takes a shift of its own, and `loss_product` then
rescales E as it reads it. The target is left out of E, since `p - 1` would cancel once rounded.

How many tokens count is known only on the device. The products therefore number their workgroups
in one line, and find their tiles from that count. Those with work come first, however few.
An argument called `grid` is there only for the sizes of its axes.
"""

import math
from typing import Any, NamedTuple

import torch

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.tuning import shipped

T, V, K, R = lw.symbols("T V K R")  # tokens, the vocabulary, features, an adapter's rank
G, M = lw.symbols("G M")  # a chunk's groups of tokens, and the tokens of a group
J, N = lw.symbols("J N")  # blocks of the vocabulary, and the words of a block
C, U = lw.symbols("C U")  # a chunk's tokens as one axis, and workgroups' numbers
S, D = lw.symbols("S D")  # a loop's steps, and their depth. Whole steps need no mask at their ends.

BLOCK = 256
MOST_WORDS = 1 << 28
_LOWEST = torch.finfo(torch.float32).min


class Head(NamedTuple):
    """logits = softcap tanh(scale (x weightᵀ + down bᵀ + bias) / softcap)."""

    weight: lw.Memory[V, K]
    b: lw.Memory[V, R] | None
    bias: lw.Memory[V] | None
    scale: float | None
    softcap: float | None


class Packed(NamedTuple):
    """The tokens that count, in their order, and then zeros."""

    x: lw.Memory[T, K]
    down: lw.Memory[T, R]  # It has no columns without an adapter.


class Tokens(NamedTuple):
    """What is known of each packed token. Its sums of exponentials are in units of exp(shift)."""

    target: lw.Memory[T, lw.i32]
    logit: lw.Memory[T, lw.f32]  # The target's.
    loss: lw.Memory[T, lw.f32]
    shift: lw.Memory[T, lw.f32]  # The highest of any block.
    own: lw.Memory[T, lw.f32]  # Stands in for the target's exponential: minus all the others.
    share: lw.Memory[T, lw.f32]  # Exponentials times this are the product's gradient.


class Counts(NamedTuple):
    tokens: lw.Memory[lw.i32]  # That are not ignored.
    shifted: lw.Memory[lw.i32]  # Not zero once some block has taken a shift of its own.


def _scalar(axis: Any) -> Value:
    return lw.sum(lw.self_index(axis), axis)  # Of a tile of one.


def _groups(count: lw.Memory, first: Any) -> Value:
    """How many groups of the chunk that starts at `first` have a token that counts."""
    return lw.clamp((lw.read(count) - first + M - 1) // M, 0, G)


def _logits(product: Value, head: Head, word: Value) -> Value:
    if head.bias is not None:
        product = product + lw.cast(lw.read(head.bias, {V: word}), lw.f32)
    if head.softcap is None:
        return product if head.scale is None else product * head.scale
    scale = 1.0 if head.scale is None else head.scale
    return lw.tanh(product * (scale / head.softcap)) * head.softcap


def _times_slope(value: Value, logits: Value, softcap: Any) -> Value:
    """The soft cap's. Taking it from the logits keeps one tile in registers, and not two."""
    if softcap is None:
        return value
    capped = logits * (1 / softcap)
    return value * lw.maximum(1 - capped * capped, 0.0)


def _least_shift(logit: Value, dtype: Any) -> Value:
    """float16 has little range below 1, so its exponentials are kept near the top of it."""
    return lw.maximum(logit - _headroom(dtype) if dtype == lw.f16 else logit, _LOWEST)


def _headroom(dtype: torch.dtype) -> float:
    """How far a logit may lie above its shift. Sums of exponentials times weights must fit f32."""
    return 10.0 if dtype == lw.f16 else 32.0


@lw.kernel([lw.WorkgroupConstraint(T, 8), lw.TilingConstraint(K, 512), lw.TilingConstraint(R, 64)])
def loss_pack(
    given: Packed,
    target: lw.Memory[T],
    seen: lw.Memory[T],
    head: Head,
    packed: Packed,
    tokens: Tokens,
    counts: Counts,
    ignore_index: int,
) -> None:
    """`seen` counts the tokens that are not ignored, up to each. A bad target's logit is NaN."""
    word, before = lw.cast(lw.read(target), lw.i64), lw.read(seen)
    kept = word != ignore_index
    place = {T: lw.select(kept, before - 1, T - 1 - lw.self_index(T) + before)}
    known = (word >= 0) & (word < V)
    word = lw.select(kept & known, word, -1)

    def moved(source: lw.Memory, weight: lw.Memory, to: lw.Memory) -> Value:
        axis = source.axes[1]

        @lw.iterate(axis, init_args=[lw.Register[T, lw.f32](0.0)])
        def product(acc: Value) -> Value:
            tile = lw.select(kept, lw.read(source), 0)
            lw.write(tile, to, place)
            row = lw.cast(lw.read(weight, {V: word}), lw.f32)
            return acc + lw.sum(lw.cast(tile, lw.f32) * row, axis)

        return product

    product = moved(given.x, head.weight, packed.x)
    if head.b is not None:
        product = product + moved(given.down, head.b, packed.down)
    logit = _logits(product, head, word)
    lw.write(word, tokens.target, place)
    lw.write(lw.select(kept & ~known, math.nan, logit), tokens.logit, place)
    lw.write(lw.read(seen, {T: T - 1}), counts.tokens)
    lw.write(0, counts.shifted)


@shipped
@lw.kernel(
    [
        lw.WorkgroupConstraint(M),
        lw.WorkgroupConstraint(U, 1),
        lw.TilingConstraint(K),
        lw.TilingConstraint(R),
    ]
)
def loss_exponentials(
    packed: Packed,
    head: Head,
    target: lw.Memory[T, lw.i32],
    logit: lw.Memory[T, lw.f32],
    count: lw.Memory[lw.i32],
    exponentials: lw.Memory[J, G, M, N] | None,
    shifts: lw.Memory[J, G, M, lw.f32],
    sums: lw.Memory[J, G, M, lw.f32],
    grid: lw.Memory[U, N],
    first: int,
) -> None:
    """The exponentials are stored times the soft cap's slope."""
    number, groups = _scalar(U), _groups(count, first)

    @lw.conditional(number < groups * J)
    def _() -> None:
        place = {J: number // groups, G: number % groups}
        token = {T: first + place[G] * M + lw.self_index(M)}
        word = place[J] * BLOCK + lw.self_index(N)
        own = lw.cast(lw.read(target, token) - place[J] * BLOCK, lw.i32)
        least = _least_shift(lw.read(logit, token), packed.x.dtype)

        def added(acc: Value, x: lw.Memory, weight: lw.Memory) -> Value:
            step = lambda acc: lw.mma(lw.read(x, token), lw.read(weight, {V: word}), acc)  # noqa: E731
            return lw.iterate(x.axes[1], init_args=[acc])(step)

        product = added(lw.Register[M, N, lw.f32](0.0), packed.x, head.weight)
        if head.b is not None:
            product = added(product, packed.down, head.b)
        logits = lw.select(word < V, _logits(product, head, word), -math.inf)
        shift = lw.maximum(least, lw.max(logits, N) - _headroom(packed.x.dtype))
        tile = lw.select(lw.cast(lw.self_index(N), lw.i32) == own, 0.0, lw.exp(logits - shift))
        total = lw.sum(tile, N)  # Before the store, or two tiles would stay in registers.
        if exponentials is not None:
            lw.write(_times_slope(tile, logits, head.softcap), exponentials, place)
        lw.write(shift, shifts, place)
        lw.write(total, sums, place)


@lw.kernel([lw.WorkgroupConstraint(C, 16), lw.TilingConstraint(J)])
def loss_totals(
    shifts: lw.Memory[J, C, lw.f32],
    sums: lw.Memory[J, C, lw.f32],
    tokens: Tokens,
    counts: Counts,
    first: int,
    scale: float,
    softcap: float | None,
    dtype: lw.Const,
) -> None:
    token = {T: first + lw.self_index(C)}
    logit = lw.read(tokens.logit, token)
    least = _least_shift(logit, dtype)

    @lw.iterate(J, init_args=[least])
    def shift(acc: Value) -> Value:
        return lw.maximum(acc, lw.max(lw.read(shifts), J))

    @lw.iterate(J, init_args=[lw.Register[C, lw.f32](0.0)])
    def others(acc: Value) -> Value:
        return acc + lw.sum(lw.read(sums) * lw.exp(lw.read(shifts) - shift), J)

    rise = shift - logit
    total = others + lw.exp(-rise)
    near = lw.log1p(others * lw.exp(rise))  # Keeps its digits when the target is all but certain.
    lw.write(lw.select(rise < 16, near, rise + lw.log(total)), tokens.loss, token)
    lw.write(shift, tokens.shift, token)
    lw.write(_times_slope(-others, logit, softcap), tokens.own, token)
    lw.write(scale / total, tokens.share, token)
    shifted = (shift > least) & (token[T] < lw.read(counts.tokens))
    lw.atomic_add(lw.cast(lw.sum(shifted, C), lw.i32), counts.shifted)


@shipped
@lw.kernel(
    [
        lw.WorkgroupConstraint(K),
        lw.WorkgroupConstraint(M),
        lw.WorkgroupConstraint(U, 1),
        lw.TilingConstraint(S, 1),
    ]
)
def loss_product(
    exponentials: lw.Memory[J, G, M, N],
    weight: lw.Memory[V, K],
    shifts: lw.Memory[J, G, M, lw.f32],
    shift: lw.Memory[T, lw.f32],
    counts: Counts,
    partial: lw.Memory[U, M, K, lw.f32],
    grid: lw.Memory[S, D],
    first: int,
) -> None:
    """The groups with work share out U's slabs, so fewer tokens get more and shorter ones."""
    number, groups = _scalar(U), _groups(counts.tokens, first)
    slabs, alike = U // groups, lw.read(counts.shifted) == 0

    @lw.conditional(number < slabs * groups)
    def _() -> None:
        slab, group = number // groups, number % groups
        length = (S + slabs - 1) // slabs
        start, stop = slab * length, (slab + 1) * length
        highest = lw.read(shift, {T: first + group * M + lw.self_index(M)})

        @lw.iterate(S, init_args=[lw.Register[M, K, lw.f32](0.0)], start=start, stop=stop)
        def total(acc: Value) -> Value:
            step = _scalar(S) % (MOST_WORDS // D)  # The bound keeps indices to 32 bits.
            block = {J: step // (BLOCK // D), G: group}
            word = step % (BLOCK // D) * D + lw.self_index(D)
            tile = lw.read(exponentials, {**block, N: word})
            rescaled = lw.cast(tile * lw.exp(lw.read(shifts, block) - highest), tile.dtype)
            columns = lw.read(weight, {V: step * D + lw.self_index(D)})
            return lw.mma(lw.select(lw.shortcut(alike), tile, rescaled), columns, acc)

        lw.write(total, partial, {U: number})


@lw.kernel(
    [
        lw.WorkgroupConstraint(K),
        lw.WorkgroupConstraint(M),
        lw.WorkgroupConstraint(G, 1),
        lw.TilingConstraint(U, 1),
    ]
)
def loss_direction(
    partial: lw.Memory[U, M, K, lw.f32],
    weight: lw.Memory[V, K],
    tokens: Tokens,
    count: lw.Memory[lw.i32],
    direction: lw.Memory[T, K, lw.f32],
    grid: lw.Memory[G, M],
    first: int,
) -> None:
    group, groups = _scalar(G), _groups(count, first)

    @lw.conditional(group < groups)
    def _() -> None:
        token = {T: first + group * M + lw.self_index(M)}

        @lw.iterate(U, init_args=[lw.Register[M, K, lw.f32](0.0)], stop=U // groups)
        def total(acc: Value) -> Value:
            return acc + lw.read(partial, {U: _scalar(U) * groups + group})

        row = lw.cast(lw.read(weight, {V: lw.read(tokens.target, token)}), lw.f32)
        own, share = lw.read(tokens.own, token), lw.read(tokens.share, token)
        lw.write((total + own * row) * share, direction, token)


@lw.kernel([lw.WorkgroupConstraint(N), lw.WorkgroupConstraint(J, 1), lw.TilingConstraint(C)])
def loss_slopes(
    exponentials: lw.Memory[J, C, N],
    shifts: lw.Memory[J, C, lw.f32],
    tokens: Tokens,
    count: lw.Memory[lw.i32],
    grad: lw.Memory[T, lw.f32] | None,
    dbias: lw.Memory[V, lw.f32] | None,
    grid: lw.Memory[G, M],
    first: int,
) -> None:
    """For a head that trains: turns the exponentials into the product's gradient, in place."""
    word = lw.self_index(J) * BLOCK + lw.self_index(N)

    @lw.iterate(C, init_args=[lw.Register[J, N, lw.f32](0.0)], stop=_groups(count, first) * M)
    def columns(acc: Value) -> Value:
        token = {T: first + lw.self_index(C)}
        share = (1.0 if grad is None else lw.read(grad, token)) * lw.read(tokens.share, token)
        factor = lw.exp(lw.read(shifts) - lw.read(tokens.shift, token)) * share
        own = lw.read(tokens.own, token) * share
        tile = lw.select(word == lw.read(tokens.target, token), own, lw.read(exponentials) * factor)
        tile = lw.select(token[T] < lw.read(count), tile, 0.0)
        lw.write(tile, exponentials)
        return acc if dbias is None else acc + lw.sum(tile, C)

    if dbias is not None:
        lw.write(lw.read(dbias, {V: word}) + columns, dbias, {V: word})


@shipped
@lw.kernel([lw.WorkgroupConstraint(K), lw.WorkgroupConstraint(V), lw.TilingConstraint(S, 1)])
def loss_weight_gradient(
    slopes: lw.Memory[J, C, N],
    x: lw.Memory[T, K],
    count: lw.Memory[lw.i32],
    before: lw.Memory[V, K, lw.f32] | None,
    after: lw.Memory[V, K, lw.f32],
    grid: lw.Memory[S, D],
    first: int,
) -> None:
    """after = before + slopesᵀ x. They may be one tensor."""
    place = {J: lw.self_index(V) // BLOCK, N: lw.self_index(V) % BLOCK}
    steps = (lw.read(count) - first + D - 1) // D

    @lw.iterate(S, init_args=[lw.Register[V, K, lw.f32](0.0)], stop=steps)
    def total(acc: Value) -> Value:
        token = _scalar(S) * D + lw.self_index(D)
        return lw.mma(lw.read(slopes, {**place, C: token}), lw.read(x, {T: first + token}), acc)

    lw.write(total if before is None else total + lw.read(before), after)


class Divisor(NamedTuple):
    """Of the sum of the losses. Choosing it at run time lets a mean and a sum share their code."""

    count: lw.Memory[lw.i32]
    is_mean: int


def _share(divisor: Divisor) -> Value:
    """Of one token. Without any, the gradients are still zeros."""
    return 1 / lw.maximum(lw.read(divisor.count) * divisor.is_mean, 1)


@lw.kernel([lw.TilingConstraint(T)])
def loss_sum(loss: lw.Memory[T, lw.f32], divisor: Divisor, total: lw.Memory[lw.f32]) -> None:
    count = lw.read(divisor.count)

    @lw.iterate(T, init_args=[lw.Register[lw.f32](0.0)], stop=count)
    def found(acc: Value) -> Value:
        return acc + lw.sum(lw.read(loss), T)

    lw.write(lw.select(divisor.is_mean != 0, found / count, found), total)


@lw.kernel([lw.WorkgroupConstraint(K), lw.WorkgroupConstraint(T)])
def loss_unpack(
    packed: lw.Memory[T, K, lw.f32],
    seen: lw.Memory[T],
    grad: lw.Memory[T, lw.f32] | None,
    divisor: Divisor,
    rows: lw.Memory[T, K],
) -> None:
    """Puts each token's row back, times its share of grad. Ignored tokens get zeros."""
    before = lw.read(seen, {T: lw.self_index(T) - 1})
    kept = lw.read(seen) > before
    row = lw.read(packed, {T: lw.select(kept, before, -1)})
    lw.write(
        row if grad is None else row * lw.select(kept, lw.read(grad) * _share(divisor), 0), rows
    )


@lw.kernel([lw.WorkgroupConstraint(T)])
def loss_pack_gradient(
    grad: lw.Memory[T, lw.f32],
    seen: lw.Memory[T],
    divisor: Divisor,
    packed: lw.Memory[T, lw.f32],
) -> None:
    before = lw.read(seen, {T: lw.self_index(T) - 1})
    place = lw.select(lw.read(seen) > before, before, -1)
    lw.write(lw.read(grad) * _share(divisor), packed, {T: place})


@lw.kernel([lw.WorkgroupConstraint(K)])
def loss_scale(
    total: lw.Memory[K, lw.f32],
    grad: lw.Memory[lw.f32],
    divisor: Divisor,
    scaled: lw.Memory[K],
) -> None:
    lw.write(lw.read(total) * (lw.read(grad) * _share(divisor)), scaled)
