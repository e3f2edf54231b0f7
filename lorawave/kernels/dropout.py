"""The rule that decides which elements dropout keeps, shared by every kernel that drops."""

from typing import Any, NamedTuple

import lorawave as lw
from lorawave.dsl.values import Value

ROWS, COLUMNS = lw.symbols("ROWS COLUMNS")

LEVELS = 1 << 16  # An element draws one of these, and is dropped if it is below the threshold.
# The most rows or columns of a mask whose index is a product of sizes. A kernel clamps such an
# index to it, so that the compiler can hash 32 bits.
MOST_DROPPED = 1 << 30


def keeps(seed: Value, threshold: Any, row: Value, column: Value) -> Value:
    """Columns 8 apart take the halves of one random word, which halves the hashing.

    One thread of an NVIDIA GPU holds both, whether or not the tile is transposed.
    """
    word = lw.random_bits(seed, row, column & ~8)
    draw = lw.select(column & 8 == 0, word << 16, word)  # Its signed top half decides.
    return draw >= lw.cast(lw.minimum((threshold - LEVELS // 2) * LEVELS, (1 << 31) - 1), lw.i32)


class Mask(NamedTuple):
    """That of the seed `seed + stream`."""

    seed: lw.Memory[lw.i64]
    stream: int
    threshold: int


def masked(tile: Value, row: Any, column: Any, mask: Mask | None) -> Value:
    if mask is None:
        return tile
    place = lw.self_index(row), lw.self_index(column)
    return lw.select(keeps(lw.read(mask.seed) + mask.stream, mask.threshold, *place), tile, 0)


@lw.kernel([lw.WorkgroupConstraint(COLUMNS), lw.WorkgroupConstraint(ROWS)])
def dropout_mask(
    seed: lw.Memory[lw.i64], mask: lw.Memory[ROWS, COLUMNS, lw.i1], threshold: int
) -> None:
    lw.write(keeps(lw.read(seed), threshold, lw.self_index(ROWS), lw.self_index(COLUMNS)), mask)
