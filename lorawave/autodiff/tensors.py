"""Graphs of whole tensors, in which a kernel is differentiated. They have no loops.

They share the leaves, the elementwise ops and `read` with traced graphs. An axis has its whole
size, unless results depend on its tiles. Such an axis `M` is *stepped*: it is then one tile, and a
value that differs from tile to tile also has the axis `M#`, which numbers them.

A `hint` is a condition outside which a sum's terms do not matter, like a loop's `where`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.errors import DerivativeError
from lorawave.dsl.types import Axes, MemoryType, TileType, f32, i1, i64, union

Nodes = tuple[fx.Node, ...]

STEP = "#"


def real(axes: Iterable[str]) -> Axes:
    """The kernel's own axes behind these."""
    return union(axis.removesuffix(STEP) for axis in axes)


def without(axes: Iterable[str], others: Iterable[str]) -> Axes:
    return union(set(axes).difference(others))


def _op(name: str, infer: Any) -> ops.Op:
    return ops.Op(name, infer, NotImplemented)


def _fold_type(value: fx.Node, combine: ops.Op, over: Axes, hints: Nodes) -> TileType:
    return TileType(without(ops.axes(value), over), ops.dtype(value))


def _product_type(a: fx.Node, b: fx.Node, over: Axes, hints: Nodes) -> TileType:
    return TileType(without((*ops.axes(a), *ops.axes(b)), over), f32)


position = _op("position", lambda axis, axes: TileType(axes, i64))
fold = _op("fold", _fold_type)
product = _op("product", _product_type)
in_tile = _op("in_tile", lambda value, combine, over: value.meta["type"])  # Only in hints.
pinned = _op("pinned", lambda value: value.meta["type"])  # Its users must get it from memory.
# It has no closed form. If it is `opaque`, it may depend on more than its sources.
unknown = _op("unknown", lambda kind, why, opaque, *sources: kind)

SUMS = fold, product


def operands(node: fx.Node) -> list[fx.Node]:
    """Without hints and memories."""
    given = node.args[:-1] if node.target in SUMS else node.args
    found: list[fx.Node] = []
    g.map_nodes(given, found.append)
    return [x for x in found if not g.is_memory(x)]


def cone(*roots: fx.Node, ends: Any = ()) -> list[fx.Node]:
    """The roots and all that they are computed from, operands first. It stops at `ends`."""

    def follow(node: Any) -> Iterable[Any]:
        return roots if node is cone else () if node in ends else operands(node)

    found: list[Any] = list(g.postorder(cone, follow))
    return found[:-1]


def over(node: fx.Node) -> Axes:
    return g.args(node)[-2] if node.target in SUMS else ()


def is_float(node: fx.Node) -> bool:
    return ops.dtype(node).is_floating_point


def is_cheap(condition: fx.Node) -> bool:
    """Whether it only compares integers, so that a loop's bounds might follow it."""
    return not any(is_float(x) or x.target in (*SUMS, unknown) for x in cone(condition))


def refusal(node: fx.Node) -> DerivativeError:
    return DerivativeError(
        f"Cannot derive the backward pass: {g.args(node)[1]} "
        "Or give lw.function your own rule, as backward=.",
        g.location(node),
    )


class Tensors(g.Builder):
    """It drops what a loop's starting values leave behind, such as `0 * decay`."""

    def __init__(self) -> None:
        super().__init__()
        self.arguments: dict[str, fx.Node] = {}

    def parameter(self, label: str, kind: TileType | MemoryType) -> fx.Node:
        """Each is made once. No read sees a store, so equal reads are one node."""
        if label not in self.arguments:
            self.arguments[label], self._stable = (
                super().parameter(label, kind),
                self._stable | {label},
            )
        return self.arguments[label]

    def emit(self, op: Any, *given: Any) -> fx.Node:
        if op in (ops.add, ops.maximum, ops.minimum, ops.mul):
            axes = union(*map(ops.axes, given))
            for known, other in (given, given[::-1]):
                if op is ops.mul and g.literal(known) == 0:
                    return self.spread(known, axes)
                if g.literal(known) == (1 if op is ops.mul else ops.identity(op, ops.dtype(known))):
                    return self.spread(other, axes)
        elif op is ops.select and (known := g.literal(given[0])) is not None:
            return self.spread(given[1 if known else 2], union(*map(ops.axes, given)))
        elif op is ops.cast and given[1].is_floating_point:
            value, to = given
            if (known := g.literal(value)) is not None:
                return self.spread(self.constant(known, to), ops.axes(value))
            widened = value.target is ops.cast and ops.dtype(value) == f32
            if widened and ops.dtype(value.args[0]) == to:
                return value.args[0]
        return super().emit(op, *given)

    expanded = emit  # Ops stay whole, so that each keeps its own slope.

    def masked(self, value: fx.Node, conditions: Sequence[fx.Node], fill: float = 0) -> fx.Node:
        if not conditions:
            return value
        every = functools.reduce(functools.partial(self.emit, ops.and_), conditions)
        return self.emit(ops.select, every, value, self.constant(fill, ops.dtype(value)))

    def folded(self, value: fx.Node, combine: ops.Op, axes: Axes, hints: Nodes = ()) -> fx.Node:
        return self.emit(fold, self.spread(value, axes), combine, axes, hints) if axes else value

    def converted(self, value: fx.Node, dtype: Any) -> fx.Node:
        """Between floats."""
        for step in (f32, dtype) if ops.dtype(value) != dtype else ():
            value = value if ops.dtype(value) == step else self.emit(ops.cast, value, step)
        return value


def conjuncts(condition: fx.Node) -> Nodes:
    found = map(g.bare, g.leaves(condition, ops.and_, ops.broadcast))
    return tuple(x for x in found if not (ops.dtype(x) == i1 and g.literal(x)))
