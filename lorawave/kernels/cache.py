"""The store of a token's key and value in a cache."""

import lorawave as lw

B, G, N, D = lw.symbols("B G N D")  # sequences, heads, the cache's tokens, and a head's size


@lw.kernel([lw.WorkgroupConstraint(G), lw.WorkgroupConstraint(B, 1)])
def append(
    k: lw.Memory[B, G, D],
    v: lw.Memory[B, G, D],
    position: lw.Memory[lw.i64],
    keys: lw.Memory[B, G, N, D],
    values: lw.Memory[B, G, N, D],
) -> None:
    at = {N: lw.read(position)}
    for new, cache in ((k, keys), (v, values)):
        lw.write(lw.read(new), cache, at)
