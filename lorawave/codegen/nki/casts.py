"""Drops the casts that an instruction does anyway: it reads any float, and rounds as it writes.

    cast(mul(cast(x, f32), y), bf16)    ->    mul(x, y), whose tile is bf16

The result is no longer a well-typed graph, so this pass is the last.
"""

from __future__ import annotations

from lorawave.codegen.nki import primitives as p
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import f32
from lorawave.passes.rewrite import Rewriter

_CONVERTING = (p.reciprocal, *(x for x in ops.ELEMENTWISE.values() if x.nki and f32 in x.takes))


def absorb_casts(program: g.Program) -> g.Program:
    program = Rewriter(program).copy()
    for node in [node for node in g.walk(program.graph) if node.target is ops.cast]:
        source, to = g.args(node)
        if not ops.dtype(source).is_floating_point:
            continue
        if to == f32:
            for user in [user for user in node.users if user.target in _CONVERTING]:
                if len(ops.axes(node)) > 1:  # A vector may be a column, and those must be f32.
                    user.replace_input_with(node, source)
        elif source.target in _CONVERTING and len(source.users) == 1:
            source.meta["type"] = node.meta["type"]
            node.replace_all_uses_with(source)
        if not node.users:
            node.graph.erase_node(node)
    return program
