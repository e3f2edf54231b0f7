"""DoRA's gain for each feature out, magnitude / |W + s B A|, and the gradient that passes it.

The norm comes from the factors: |W|² + 2 s B·(W Aᵀ) + s² B·(B A Aᵀ). As in PEFT it is a constant
for the gradients.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.activation import Hidden
from lorawave.kernels.dropout import Mask, masked
from lorawave.kernels.linear import K, N, P, R, T, present, ranks, sums
from lorawave.kernels.slabs import S, slab_sum
from lorawave.kernels.tuning import shipped

G = lw.symbols("G")  # groups of tokens
TOKENS = 128  # In each of those.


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


class Behind(NamedTuple):
    """gained = gain grad, added = (gain - 1) grad, and the magnitude's gradient in slabs."""

    inverse: lw.Memory[K]
    gained: lw.Memory[T, K]
    added: lw.Memory[T, K] | None
    partial: lw.Memory[S, K, lw.f32]


@shipped
@lw.kernel(
    [lw.WorkgroupConstraint(K), lw.WorkgroupConstraint(G, 1), lw.TilingConstraint(T)],
    sizes={G: (T + TOKENS - 1) // TOKENS},
)
def dora_backward(
    hidden: Hidden,
    dh: lw.Memory[T, K],
    h: lw.Memory[T, K] | None,
    up: Behind,
    gate: Behind | None = None,
) -> None:
    """`activate_backward`, and on through the gains. A layer alone has the identity after it."""
    layers, group = present(up, gate), lw.tile_index(G)
    inputs: Any = (hidden.up, hidden.up_gain), (hidden.gate, hidden.gate_gain)

    def step(accs: Sequence[Value]) -> list[Value]:
        again, *grads = hidden.backward(dh)
        accs = [acc + grad * lw.read(x) for acc, grad, (x, _) in zip(accs, grads, inputs)]
        for each, grad, (_, gain) in zip(layers, grads, inputs):
            lw.write(grad * lw.read(gain), each.gained)
            if each.added is not None:
                lw.write(grad * (lw.read(gain) - 1), each.added)
        if h is not None:
            lw.write(again, h)
        return accs

    starts = [lw.Register[T, K](0.0)] * len(layers)  # A sum in each step would be far slower.
    terms = sums(T, starts, step, start=group * TOKENS, stop=(group + 1) * TOKENS)
    for each, tile in zip(layers, terms):
        lw.atomic_add(lw.sum(tile * lw.read(each.inverse), T), each.partial, {S: group % S})
