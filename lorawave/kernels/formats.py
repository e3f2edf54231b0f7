"""Weights that are stored in fewer bits. A format is a function from a place to its element.

A kernel calls it for the tile that it needs: `unpack` to write the weight out for a large product,
and the kernels of `few.py` inside their products.
"""

from typing import Any, NamedTuple

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.linear import K, N
from lorawave.kernels.tuning import shipped

ROWS, CODES, SCALE_ROWS, SCALES = lw.symbols("ROWS CODES SCALE_ROWS SCALES")
LEVELS, GROUPS, SCALE_LEVELS = lw.symbols("LEVELS GROUPS SCALE_LEVELS")

GROUP = 256  # So many quantised scales share a scale of their own.


class Nested(NamedTuple):
    """Double quantisation: a scale is `table[byte] * scales[group] + offset`."""

    table: lw.Memory[SCALE_LEVELS]
    scales: lw.Memory[GROUPS]
    offset: lw.Memory[()]


class Packed(NamedTuple):
    """The weight's rows from `first` on. What `block` says is up to the format."""

    format: lw.Const
    block: lw.Const
    first: int
    codes: lw.Memory[ROWS, CODES]
    scales: lw.Memory[SCALE_ROWS, SCALES]
    table: lw.Memory[LEVELS] | None = None
    nested: Nested | None = None

    def tile(self, row: Any, column: Any) -> Value:
        """In float32, along these two axes."""
        return self.format(self, lw.self_index(row) + self.first, lw.self_index(column))


def _at(memory: lw.Memory, *indices: Any) -> Value:
    return lw.read(memory, dict(zip(memory.axes, indices)))


def four_bit(weight: Packed, row: Value, column: Value) -> Value:
    """bitsandbytes' NF4 and FP4. A byte has two places in a table, the first in its high half.

    Blocks run on from row to row. `run` divides both, so a run of columns has one scale.
    """
    size, run = weight.block
    byte = lw.cast(_at(weight.codes, row, column // 2), lw.i32)
    level = _at(weight.table, lw.select(column % 2 == 0, byte >> 4, byte) & 15)
    block = (row * (2 * CODES // run) + column // run) // (size // run)
    scale = _at(weight.scales, 0, block)
    if (nested := weight.nested) is not None:
        scale = _at(nested.table, lw.cast(scale, lw.i32)) * _at(nested.scales, block // GROUP)
        scale += lw.read(nested.offset)
    return lw.cast(level, lw.f32) * scale


def float8(weight: Packed, row: Value, column: Value) -> Value:
    """A scale for each rectangle. One that is a byte is a float32's exponent."""
    scale = _at(weight.scales, row // weight.block[0], column // weight.block[1])
    if scale.dtype == lw.u8:
        scale = lw.bitcast(lw.cast(scale, lw.i32) << 23, lw.f32)
    return lw.cast(_at(weight.codes, row, column), lw.f32) * scale


@shipped
@lw.kernel([lw.WorkgroupConstraint(K), lw.WorkgroupConstraint(N)])
def unpack(packed: Packed, weight: lw.Memory[N, K]) -> None:
    lw.write(packed.tile(N, K), weight)
