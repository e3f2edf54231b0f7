"""DoRA's gain for each feature out, magnitude / |W + s B A|, and the gradient that passes it.

The norm comes from the factors: |W|² + 2 s B·(W Aᵀ) + s² B·(B A Aᵀ). As in PEFT it is a constant
for the gradients.
"""

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.dropout import Mask, masked
from lorawave.kernels.linear import K, N, P, R, T, ranks
from lorawave.kernels.slabs import S, slab, slab_sum
from lorawave.kernels.tuning import shipped


@lw.kernel(
    [
        lw.WorkgroupConstraint(N, 64),
        lw.TilingConstraint(P, 16),
        lw.TilingConstraint(R, 16),
        lw.TilingConstraint(S, 4),
    ]
)
def dora_gain(
    magnitude: lw.Memory[N],
    b: lw.Memory[N, R],
    squares: lw.Memory[S, N],
    cross: lw.Memory[S, N, P],
    gram: lw.Memory[S, R, P],
    gain: lw.Memory[N],
    inverse: lw.Memory[N],
) -> None:
    """From the slabs of |W|², 2 s W Aᵀ and s² A Aᵀ. `inverse` is the norm's."""

    @lw.iterate(P, [slab_sum(squares)])
    def square(acc: Value) -> Value:
        @lw.iterate(R, [slab_sum(cross)])
        def along_b(inner: Value) -> Value:
            return lw.mma(lw.cast(lw.read(b), lw.f32), slab_sum(gram), inner)

        return acc + lw.sum(along_b * ranks(b, lw.f32), P)

    norm = lw.sqrt(lw.maximum(square, 0))
    lw.write(lw.read(magnitude) / norm, gain)
    lw.write(1 / norm, inverse)


@lw.kernel([lw.WorkgroupConstraint(K), lw.WorkgroupConstraint(T)])
def dora_dropout(
    x: lw.Memory[T, K],
    mask: Mask,
    scale: float,
    dropped: lw.Memory[T, K],
    rest: lw.Memory[T, K] | None,
) -> None:
    """dropped = scale drop(x), and what is left of x after that as rounded."""
    tile = lw.read(x)
    kept = lw.cast(masked(lw.cast(tile, lw.f32) * scale, T, K, mask), x.dtype)
    lw.write(kept, dropped)
    if rest is not None:
        lw.write(tile - kept, rest)


@shipped
@lw.kernel([lw.WorkgroupConstraint(N), lw.WorkgroupConstraint(S, 1), lw.TilingConstraint(T)])
def dora_backward(
    grad: lw.Memory[T, N],
    total: lw.Memory[T, N],
    gain: lw.Memory[N],
    inverse: lw.Memory[N],
    gained: lw.Memory[T, N],
    added: lw.Memory[T, N] | None,
    partial: lw.Memory[S, N],
    slab_tokens: int,
) -> None:
    """gained = gain grad, added = (gain - 1) grad, and each slab's gradient of the magnitude."""
    factor = lw.read(gain)

    @lw.iterate(T, [lw.Register[S, T, N](0.0)], **slab(slab_tokens))
    def terms(acc: Value) -> Value:
        tile = lw.cast(lw.read(grad), lw.f32)
        acc += tile * lw.read(total)
        lw.write(tile * factor, gained)
        if added is not None:
            lw.write(tile * (factor - 1), added)
        return acc

    lw.write(lw.sum(terms, T) * lw.read(inverse), partial)
