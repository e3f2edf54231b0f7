"""Finds what Python can compute while NKI traces the kernel, which spares the chip the work.

Sizes, integer arguments and the core's number are plain integers then. So is every index that
follows from them alone. Loop counters are not: the device counts.
"""

from __future__ import annotations

import torch
from torch import fx

from lorawave.codegen.nki import primitives as p
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.passes.ranges import Linear, Ranges

_LONGEST_EXPRESSION = 400  # Ops in the expression for one element, with shared ones repeated.
_DEEPEST_EXPRESSION = 50  # Python parses at most 200 nested brackets, and an op may take three.
_LARGEST_REDUCTION = 1 << 16
GIVEN = (ops.size, p.is_second_core, p.is_divided)  # The prologue has a variable for each.
VARIABLES = ("i", "j", "u", "w")  # For the positions in a tile, inside a comprehension.


class Host:
    """`node in host`: whether Python can compute each of the node's elements."""

    def __init__(self, program: g.Program) -> None:
        self.program, self.ranges = program, Ranges(program)
        self._lengths = {x: 1 for x in g.parameters(program.graph) if not g.is_memory(x)}
        depths: dict[fx.Node, int] = {}
        for node in g.walk(program.graph):
            if node.op == "call_function" and self._computes(node):
                operands = [x for x in g.args(node) if isinstance(x, fx.Node)]
                length = 1 + sum(self._lengths[x] for x in operands) * bool(ops.axes(node))
                depths[node] = 1 + max((depths[x] for x in operands if ops.axes(x)), default=0)
                if length <= _LONGEST_EXPRESSION and depths[node] <= _DEEPEST_EXPRESSION:
                    self._lengths[node] = length

    def __contains__(self, node: fx.Node) -> bool:
        return node in self._lengths

    def _computes(self, node: fx.Node) -> bool:
        operands = node.all_input_nodes
        if node.target in (ops.constant, ops.iota, *GIVEN):
            return True
        if not g.is_tile(node) or not all(x in self for x in operands):
            return False
        integers = not any(ops.dtype(x).is_floating_point for x in operands)
        if ops.dtype(node).is_floating_point:  # Python's floats are wider, so it must not round.
            exact = node.target in (ops.abs_, ops.neg) or (node.target is ops.cast and integers)
            return exact and not ops.axes(node)
        if node.target is ops.reduce:
            over = [self.program.extents[axis] for axis in g.args(node)[2]]
            small = len(over) <= len(VARIABLES) and torch.Size(over).numel() <= _LARGEST_REDUCTION
            return small and not ops.axes(node)
        return integers and (g.is_elementwise(node) or node.target is ops.broadcast)


def steps(form: Linear) -> p.Steps:
    found: dict[str, int] = {}
    for atom, factor in form.terms.items():
        if atom.target is ops.iota:
            found[g.args(atom)[0]] = found.get(g.args(atom)[0], 0) + factor
    return tuple(sorted((axis, factor) for axis, factor in found.items() if factor))
