"""What a kernel whose products feed each other has room for on `mma.sync`.

Its waves load every operand from shared memory, which takes longer than multiplying. They load less
with twice the rows each, and with unchanging operands in registers. Both need light work between.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from torch import fx

from lorawave.codegen.abi import Specialization
from lorawave.codegen.gpu.analysis.products import Roles, follows_product
from lorawave.codegen.targets import GpuTarget
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import f32

LIGHT = {ops.add, ops.sub, ops.mul, ops.exp, ops.exp2, ops.cast, ops.broadcast, ops.select}
LIGHT |= {ops.lt, ops.le, ops.and_, ops.minimum, ops.maximum}
_RESERVED_BYTES = 1024  # By the driver, for each workgroup.
_FEWEST_COLUMNS = 32


def half_of_shared(target: GpuTarget) -> int:
    """The most bytes that each of two workgroups on a processor can have."""
    return (target.shared_bytes - _RESERVED_BYTES) // 2


def is_light(products: Mapping[fx.Node, Roles], spec: Specialization, target: GpuTarget) -> bool:
    """Whether its steps copy their operands, store nothing, and read only rows of float32."""
    if target.tma or not (target.matrix_loads and target.async_copy) or target.matrix.in_pieces:
        return False
    found = products.values()
    operands, planes = {x for r in found for x in (r.a, r.b)}, [{r.row, r.column} for r in found]

    def weighs_little(node: fx.Node) -> bool:
        if node.op != "call_function" or not g.is_tile(node):
            return node.target not in ops.STORES
        spanned = max(len(plane.intersection(ops.axes(node))) for plane in planes)
        if node.target is not ops.read:
            return spanned < 2 or node.target is ops.mma or node.target in LIGHT
        if node in operands:
            return spec.storage[g.name(node.args[0])].aligned
        return not spanned or (spanned == 1 and ops.dtype(node) == f32)

    chained = all(r.suits_instruction for r in found) and any(follows_product(r.a) for r in found)
    return chained and all(weighs_little(x) for y in products for x in y.graph.nodes)


def fits_twice(program: g.Program, products: Collection[Roles], target: GpuTarget) -> bool:
    """Whether two workgroups with these tiles fit a processor, with steps that are worth it."""
    operands = {x for r in products for x in (r.a, r.b) if not follows_product(x)}
    elements = sum(math.prod(program.extents[axis] for axis in ops.axes(x)) for x in operands)
    wide = all(program.tiles[r.column or ""] >= _FEWEST_COLUMNS for r in products)
    return wide and 2 * elements <= half_of_shared(target)
