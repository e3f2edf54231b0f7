"""Matrix instructions, as the vendors' tables give them.

Nothing here comes from the compiler's layout records, so that one mistake cannot pass both.
Each table maps a lane and an element of its fragment to a row and a column of D = A B + C.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from lorawave.emulators.lanes.machine.team import Team
from lorawave.emulators.lanes.values import F32, F64, I64, Fault, Lanes

Table = Callable[[Lanes, Lanes], tuple[Lanes, Lanes]]


class Fragment:
    """How the lanes share one matrix."""

    def __init__(self, lanes: int, elements: int, table: Table) -> None:
        self.elements = elements
        self.rows, self.columns = np.broadcast_arrays(*table(*np.ogrid[:lanes, :elements]))
        self.shape = int(self.rows.max()) + 1, int(self.columns.max()) + 1
        self._places = (self.rows * self.shape[1] + self.columns).ravel()
        _, self._holders = np.unique(self._places, return_index=True)

    def transposed(self) -> Fragment:
        return Fragment(len(self.rows), self.elements, lambda *_: (self.columns, self.rows))

    def assemble(self, vector: Lanes) -> Lanes:
        """[threads, elements] to one float64 matrix for each set of lanes."""
        held = vector.astype(F32).reshape(-1, len(self._places))
        matrices = held.take(self._holders, 1)
        if len(self._holders) < len(self._places) and not np.array_equal(
            matrices.take(self._places, 1), held, equal_nan=True
        ):
            raise Fault("the two halves of a wave give a matrix instruction different operands")
        return matrices.astype(F64).reshape(-1, *self.shape)

    def distribute(self, matrices: Lanes) -> Lanes:
        flat = matrices.reshape(-1, len(self._places))
        return flat.take(self._places, 1).reshape(-1, self.elements)


def truncated(total: Lanes) -> Lanes:
    """As NVIDIA's tensor cores end a float64 sum: towards zero, after 24 bits."""
    return (total.view(I64) & -1 << 29).view(F64).astype(F32, order="C")


class MatrixInstruction:
    """A product within each wave. Unless given, B's table is that of A transposed."""

    def __init__(
        self, a: Fragment, d: Fragment, b: Fragment | None = None, truncates: bool = False
    ) -> None:
        self.a, self.b, self.d, self.truncates = a, b or a.transposed(), d, truncates

    def __call__(self, team: Team, a: Lanes, b: Lanes, c: Lanes) -> Lanes:
        team.require_whole_waves("matrix instruction")
        product = self.a.assemble(team.gather(a)) @ self.b.assemble(team.gather(b))
        total = self.d.distribute(product) + team.gather(c)
        return team.scatter(truncated(total) if self.truncates else total.astype(F32))


def _mfma(size: int, elements: int) -> MatrixInstruction:
    """AMD's CDNA guides: a lane holds consecutive k, and results come in runs of four rows."""
    run = 4 * 64 // size
    return MatrixInstruction(
        Fragment(64, elements, lambda lane, e: (lane % size, lane // size * elements + e)),
        Fragment(
            64,
            size * size // 64,
            lambda lane, e: (e // 4 * run + lane // size * 4 + e % 4, lane % size),
        ),
    )


_CDNA3 = {"mfma 16x16x16": _mfma(16, 4), "mfma 32x32x8": _mfma(32, 4)}
AMD = {
    "gfx942": _CDNA3,
    "gfx950": {**_CDNA3, "mfma 16x16x32": _mfma(16, 8), "mfma 32x32x16": _mfma(32, 8)},
    "gfx1100": {
        "wmma 16x16x16": MatrixInstruction(
            Fragment(32, 16, lambda lane, e: (lane % 16, e)),
            Fragment(32, 8, lambda lane, e: (2 * e + lane // 16, lane % 16)),
        )
    },
    "gfx1201": {
        "wmma 16x16x16": MatrixInstruction(
            Fragment(32, 8, lambda lane, e: (lane % 16, e // 4 * 8 + lane // 16 * 4 + e % 4)),
            Fragment(32, 8, lambda lane, e: (lane // 16 * 8 + e, lane % 16)),
        )
    },
}
AMD |= {"gfx90a": _CDNA3, "gfx1200": AMD["gfx1201"]}  # CDNA 2 has these two shapes as well.
AMD |= dict.fromkeys(("gfx1101", "gfx1102", "gfx1150", "gfx1151"), AMD["gfx1100"])


@functools.cache
def nvidia_rows(warps: int, columns: int) -> Fragment:
    """The PTX ISA's fragment for A and for D of `mma` and `wgmma`: 16 rows to a warp."""
    return Fragment(
        32 * warps,
        columns // 2,
        lambda thread, e: (
            thread // 32 * 16 + e // 2 % 2 * 8 + thread % 32 // 4,
            e // 4 * 8 + thread % 4 * 2 + e % 2,
        ),
    )


MMA_M16N8 = {
    k: MatrixInstruction(
        a=nvidia_rows(1, k),
        b=Fragment(32, k // 4, lambda lane, e: (e // 2 * 8 + lane % 4 * 2 + e % 2, lane // 4)),
        d=nvidia_rows(1, 8),
        truncates=True,
    )
    for k in (8, 16)
}
MMA_TF32 = MatrixInstruction(
    a=Fragment(32, 4, lambda lane, e: (e % 2 * 8 + lane // 4, e // 2 * 4 + lane % 4)),
    d=nvidia_rows(1, 8),
    b=Fragment(32, 2, lambda lane, e: (e * 4 + lane % 4, lane // 4)),
    truncates=True,
)
