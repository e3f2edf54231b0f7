"""The gradient of a short table, where a workgroup has a tile of keys and no room for diagonals.

Every block of keys meets the table in the same band of queries, counted from the block's start. So
all add their scores' gradients to one such band for each head, which stays in the cache, and only
its diagonals are summed.
"""

from typing import Any, NamedTuple

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.scores import B, H, M, N, R

S, K, J = lw.symbols("S K J")  # slabs of sums, the keys of a block, and the queries of its band
BLOCK = 128


class Band(NamedTuple):
    """`sums` and `table` start as zeros."""

    sums: lw.Memory[S, H, K, J, lw.f32]
    table: lw.Memory[S, H, R, lw.f32]
    lead: int  # A band begins so many blocks before its keys.
    first: int  # The table's entry for a block's first key and its band's first query.


def add_to_band(dscore: Value, entry: Value, clamp: bool, band: Any) -> None:
    """Leaves out a clamped table's last entry. Steps that are far from the rest add nothing."""
    inside = entry < R - 1 if clamp else (entry >= 0) & (entry < R)
    dscore = lw.select(inside, lw.cast(dscore, lw.f32), 0.0)
    key = lw.self_index(N)
    place = {K: key % BLOCK, J: lw.self_index(M) + (band.lead - key // BLOCK) * BLOCK}
    lw.atomic_add(dscore, band.sums, place | {S: lw.self_index(B) % S})


@lw.kernel(
    [
        lw.WorkgroupConstraint(J, 64),
        lw.WorkgroupConstraint(K, 64),
        lw.WorkgroupConstraint(H, 1),
        lw.WorkgroupConstraint(S, 1),
    ]
)
def fold_band(band: Band) -> None:
    entry = lw.self_index(J) - lw.self_index(K) + band.first
    lw.atomic_add(lw.read(band.sums), band.table, {R: entry})
