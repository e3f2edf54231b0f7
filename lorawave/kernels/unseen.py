"""Keys that no query sees must not matter, whatever they hold.

A product takes a tile of keys whole, and 0 times NaN is NaN. Masking that operand would take it
through registers in every step. One pass over the keys beforehand costs far less.
"""

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.scores import B, D, E, G, H, M, N, Options, Scores, scalar_index

_TAME = 2.0**32  # Times a weight of 0, anything smaller is 0 in all of attention's products.


@lw.kernel(
    [
        lw.WorkgroupConstraint(N, 32),
        lw.WorkgroupConstraint(G, 1),
        lw.WorkgroupConstraint(B, 1),
        lw.TilingConstraint(H, 1),
        lw.TilingConstraint(M, 32),
    ]
)
def tame_unseen(
    q: lw.Memory[B, H, M, D],
    k: lw.Memory[B, G, N, D],
    v: lw.Memory[B, G, N, E],
    tame_k: lw.Memory[B, G, N, D],
    tame_v: lw.Memory[B, G, N, E],
    options: Options,
) -> None:
    """Copies k and v, with zeros for what is huge or not finite in a key that nobody sees.

    Only a tile that has such a number looks at the masks. `q` gives sizes alone.
    """
    scores, group = Scores(options), {G: scalar_index(G)}
    tiles = lw.read(k, group), lw.read(v, group)
    sizes = [abs(lw.cast(x, lw.f32)) for x in tiles]
    largest = lw.maximum(lw.max(sizes[0], B, N, D), lw.max(sizes[1], B, N, E))
    first = group[G] * (H // G)

    def look(seen: Value) -> Value:
        visible = lw.broadcast(lw.cast(scores.visible(), lw.i32), B, H, M, N)
        return lw.maximum(seen, lw.max(visible, H, M))

    @lw.iterate(
        H, [lw.Register[B, N, lw.i32](0)], start=first, stop=first + ~(largest < _TAME) * (H // G)
    )
    def seen(so_far: Value) -> Value:
        return lw.iterate(M, [so_far])(look)

    for tile, size, copy in zip(tiles, sizes, (tame_k, tame_v)):
        lw.write(lw.select((size < _TAME) | (seen != 0), tile, 0), copy, group)


@lw.kernel([lw.WorkgroupConstraint(N), lw.WorkgroupConstraint(G, 1), lw.WorkgroupConstraint(B, 1)])
def zero_padding(
    k: lw.Memory[B, G, N, D],
    v: lw.Memory[B, G, N, E],
    tame_k: lw.Memory[B, G, N, D],
    tame_v: lw.Memory[B, G, N, E],
    key_mask: lw.Memory[B, N, lw.i1],
) -> None:
    """The same where the key mask alone hides keys."""
    for source, copy in ((k, tame_k), (v, tame_v)):
        lw.write(lw.select(lw.read(key_mask), lw.read(source), 0), copy)
