"""Takes from a kernel's inputs the dimensions along which they are broadcast.

    bias: [H, M, N]; read(bias, [h, m, n])
    ->  bias: [H, N]; select(0 <= m < M, read(bias, [h, n]), 0)

It serves callers that can pass only contiguous tensors, and would otherwise expand them.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import MemoryType, i64
from lorawave.dsl.verify import verify
from lorawave.passes.rewrite import Rewriter


def drop_broadcasts(program: g.Program, dropped: frozenset[tuple[str, str]]) -> g.Program:
    """For a traced program. `dropped` has pairs of a memory that is only read, and an axis."""
    program = _Drop(program, dropped).copy()
    verify(program, "drop_broadcasts")
    return program


class _Drop(Rewriter):
    def __init__(self, program: g.Program, dropped: frozenset[tuple[str, str]]) -> None:
        super().__init__(program)
        self.dropped = dropped

    def inline(self, region: fx.Graph, arguments: Sequence[fx.Node]) -> list[fx.Node]:
        for node in filter(g.is_memory, arguments):
            kept = tuple(x for x in ops.axes(node) if (g.name(node), x) not in self.dropped)
            node.meta["type"] = MemoryType(kept, ops.dtype(node))
        return super().inline(region, arguments)

    def visit(self, node: fx.Node) -> Any:
        if node.target is not ops.read:
            return self.clone(node)
        b, (memory, indices) = self.b, self.operands(node)
        places, tests = dict(zip(ops.axes(g.args(node)[0]), indices)), []
        for axis in [x for x in places if x not in ops.axes(memory)]:
            at = b.emit(ops.cast, places.pop(axis).at, i64)
            tests += [b.apply(ops.le, 0, at), b.emit(ops.lt, at, self.size(axis))]
        value = b.emit(ops.read, memory, tuple(places.values()))
        if not tests:
            return value
        inside = functools.reduce(functools.partial(b.emit, ops.and_), tests)
        return b.emit(ops.select, inside, value, b.constant(0, ops.dtype(node)))
