"""The store of a token's key and value in a cache, with the rotary embedding on the way."""

from typing import NamedTuple

import lorawave as lw
from lorawave.dsl.values import Value

B, G, N, D = lw.symbols("B G N D")  # sequences, heads of keys, the cache's tokens, a head's size
J, R = lw.symbols("J R")  # the queries' heads that share keys, and the features that are turned


class Turn(NamedTuple):
    cos: lw.Memory[B, R]
    sin: lw.Memory[B, R]
    q: lw.Memory[B, G, J, D]
    turned_q: lw.Memory[B, G, J, D]

    def __call__(self, x: lw.Memory) -> Value:
        at, own = lw.self_index(D), lw.cast(lw.read(x), lw.f32)
        other = lw.cast(lw.read(x, {D: lw.select(at < R // 2, at + R // 2, at - R // 2)}), lw.f32)
        cos, sin = (lw.read(table, {R: at}) for table in (self.cos, self.sin))
        return lw.select(at < R, own * cos + lw.select(at < R // 2, -other, other) * sin, own)


@lw.kernel([lw.WorkgroupConstraint(G, 1), lw.WorkgroupConstraint(B, 1)])
def append(
    k: lw.Memory[B, G, D],
    v: lw.Memory[B, G, D],
    position: lw.Memory[lw.i64],
    keys: lw.Memory[B, G, N, D],
    values: lw.Memory[B, G, N, D],
    turn: Turn | None = None,
) -> None:
    at = {N: lw.read(position)}
    lw.write(lw.read(k) if turn is None else turn(k), keys, at)
    lw.write(lw.read(v), values, at)
    if turn is not None:
        lw.write(turn(turn.q), turn.turned_q)
