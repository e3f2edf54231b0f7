"""Forward-mode differentiation of a traced elementwise function.

Each op's slope is written in the language itself, so the derivative joins the kernel's graph and
shares its intermediate values. Kinks follow torch: `abs` has slope 0 at 0, a tie in `maximum`
splits the slope, and integers, comparisons, rounding and `bitcast` have none.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.errors import TraceError
from lorawave.dsl.functions import FUNCTIONS
from lorawave.dsl.language import select
from lorawave.dsl.tracing import current
from lorawave.dsl.types import f32
from lorawave.dsl.values import Value, convert

LANGUAGE = SimpleNamespace(select=select, **FUNCTIONS)


def _is_float(node: fx.Node) -> bool:
    return g.is_tile(node) and ops.dtype(node).is_floating_point


def derivative(result: Value, variable: Value) -> Value:
    """The slope, in f32, of each element of `result` in the same element of `variable`."""
    end, start = (current().place(value._traced) for value in (result, variable))

    slopes: dict[fx.Node, Any] = {start: 1.0}
    depends = {start}

    def slope(node: fx.Node) -> Any:
        operands = g.args(node)
        if node.target in (ops.cast, ops.broadcast):
            return slopes.get(operands[0])
        if node.target is ops.read:  # Only its place depends on the variable.
            return None
        if node.target is ops.select:
            sides = [slopes.get(side) for side in operands[1:]]
            return select(Value(operands[0]), *(0.0 if x is None else x for x in sides))
        if not g.is_elementwise(node):
            raise TraceError(
                f"Cannot differentiate {node.target}: it mixes elements. "
                "Only elementwise functions have a derivative.",
                g.location(node),
            )
        if not isinstance(op := node.target, ops.Elementwise) or op.slopes is None:
            return None
        partials = op.slopes(LANGUAGE, Value(node), *map(Value, operands))
        pairs = zip(partials, map(slopes.get, operands))
        terms = [outer * inner for outer, inner in pairs if inner is not None]
        return sum(terms[1:], terms[0]) if terms else None

    def floats(node: fx.Node) -> list[fx.Node]:
        varies = node in depends and node is not start
        return [x for x in g.inputs(node) if varies and _is_float(x)]

    for node in g.postorder(end, g.inputs):
        if not depends.isdisjoint(g.inputs(node)):
            depends.add(node)
    for node in g.postorder(end, floats):
        if node in depends and node is not start and _is_float(node):
            slopes[node] = slope(node)
    found = slopes.get(end)
    return convert(0.0 if found is None else found, f32)
