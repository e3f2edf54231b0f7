"""Sorts rows by expert, and moves them there and back.

A *slot* is one of a token's choices, and becomes one row. Rows lie in *blocks* of equal size, each
of one expert, so that no tile of a product spans two. With blocks of 2 and one choice a token:

    experts of the slots    2 0 2 2          owners   0 2 2 2
    slots of the rows       1 - 0 2 3 - - -  filled   1 2 1 0

The sort is stable and has no atomics. What lies past a block's `filled` rows is arbitrary.
"""

from typing import Any, NamedTuple

import lorawave as lw
from lorawave.dsl.values import Value

E, F = lw.symbols("E F")  # experts, and all of them as one expert's workgroup sees them
G, T, W = lw.symbols("G T W")  # blocks, the rows of one, and the rows of all
S, M, C, K = lw.symbols("S M C K")  # slots, tokens, a token's choices, features


def own(table: lw.Memory) -> Value:
    """The workgroup's entry, where the table's axis has tiles of 1."""
    return lw.read(table, {axis: lw.tile_index(axis) for axis in table.axes})


class Blocks(NamedTuple):
    owners: lw.Memory[G, lw.i32]
    filled: lw.Memory[G, lw.i32]

    def of_expert(self) -> dict[Any, Value]:
        return {E: own(self.owners)}

    def live(self) -> Value:
        return lw.self_index(T) < own(self.filled)

    def read(self, memory: lw.Memory, mapping: dict[Any, Value] | None = None) -> Value:
        """Without fetching the rows that are not filled."""
        row = lw.select(self.live(), lw.self_index(T), -1)
        return lw.read(memory, {T: row, **(mapping or {})})


_EACH_EXPERT = [lw.WorkgroupConstraint(E, 1), lw.TilingConstraint(S, 2048)]


def _chosen(ids: lw.Memory) -> Value:
    return lw.read(ids) == lw.tile_index(E)


@lw.kernel(_EACH_EXPERT)
def count_slots(ids: lw.Memory[S], counts: lw.Memory[E, lw.i32]) -> None:
    @lw.iterate(S, [lw.Register[E, lw.i64](0)])
    def total(acc: Value) -> Value:
        return acc + lw.sum(_chosen(ids), S)

    lw.write(total, counts)


class Sorted(NamedTuple):
    """An expert's first row, a slot's row, and each row's slot and routing weight."""

    firsts: lw.Memory[E, lw.i32]
    places: lw.Memory[S, lw.i32]
    slots: lw.Memory[W, lw.i32]
    shares: lw.Memory[W, lw.f32]


@lw.kernel([*_EACH_EXPERT, lw.TilingConstraint(G, 512)])
def sort_slots(
    ids: lw.Memory[S],
    weights: lw.Memory[S],
    counts: lw.Memory[F, lw.i32],
    blocks: Blocks,
    found: Sorted,
    block_rows: int,
) -> None:
    """A slot whose id names no expert gets the row -1. The last expert has the spare blocks."""
    expert, others = lw.tile_index(E), lw.self_index(F)
    taken = (lw.read(counts) + block_rows - 1) // block_rows
    first, last = (lw.sum(lw.select(others < expert + n, taken, 0), F) for n in (0, 1))
    lw.write(first * block_rows, found.firsts)

    @lw.iterate(G, start=first, stop=lw.select(expert == E - 1, G, last))
    def _() -> None:
        left = lw.read(counts, {F: expert}) - (lw.self_index(G) - first) * block_rows
        lw.write(expert, blocks.owners)
        lw.write(lw.clamp(left, 0, block_rows), blocks.filled)

    @lw.iterate(S, [first * block_rows])
    def _(free: Value) -> Value:
        chosen, stray = _chosen(ids), (lw.read(ids) < 0) | (lw.read(ids) >= E)
        row = lw.select(chosen, free + lw.cumsum(chosen, S) - 1, -1)
        lw.write(row, found.places, mask=chosen | (stray & (expert == 0)))
        lw.write(lw.self_index(S), found.slots, {W: row})
        lw.write(lw.read(weights), found.shares, {W: row})
        return free + lw.sum(chosen, S)


@lw.kernel([lw.WorkgroupConstraint(K), lw.WorkgroupConstraint(T), lw.WorkgroupConstraint(G, 1)])
def gather_rows(
    blocks: Blocks,
    slots: lw.Memory[G, T, lw.i32],
    x: lw.Memory[M, K],
    rows: lw.Memory[G, T, K],
    choices: lw.Const,
) -> None:
    token = lw.select(blocks.live(), lw.read(slots) // choices, -1)
    lw.write(lw.read(x, {M: token}), rows, mask=blocks.live())


@lw.kernel([lw.WorkgroupConstraint(K), lw.WorkgroupConstraint(M)])
def add_rows(
    places: lw.Memory[M, C, lw.i32], rows: lw.Memory[W, K], y: lw.Memory[M, K], choices: lw.Const
) -> None:
    """The sum of each token's rows, in the order of its choices."""
    chosen = (lw.read(rows, {W: lw.read(places, {C: n})}) for n in range(choices))
    lw.write(sum(lw.cast(row, lw.f32) for row in chosen), y)
