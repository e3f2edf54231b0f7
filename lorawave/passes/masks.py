"""Edge masks: keeps padding out of reductions, products and memory.

    total = reduce(x, add, [N])     ->     total = reduce(select(self_index(N) < N, x, 0), add, [N])

A plain read already gives 0 past the end, and a plain store drops what lies there, so those need
no mask. Nor does work that keeps those zeros, such as `x * exp(x)`, or a softmax's weights once its
maximum has masked the scores. Nor does an `atomic_add` of a product's factor, which has its zeros.
This pass also confines a store that ignores a workgroup axis to one workgroup, and keeps padding
from changing a tile that is carried along its loop's own axis.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.dependence import dependence
from lorawave.dsl.types import Axes, f32, i1, i64, union
from lorawave.passes.rewrite import Rewriter

_SHARED_DEPTH = 16  # Selections of one tile share its mask, through so many of them in a row.


def mask_edges(program: g.Program) -> g.Program:
    return Masks(program).copy()


class _Padding(NamedTuple):
    """What all of a value's padding holds. Rounding cannot disturb an `exact` zero."""

    value: Any
    exact: bool


def _padding_of(node: fx.Node, known: Mapping[fx.Node, _Padding | None]) -> _Padding | None:
    """For an elementwise op, from its operands'."""
    choices = g.args(node)[1:] if node.target is ops.select else node.all_input_nodes
    operands = [found for x in choices if (found := known[x])]
    if len(operands) < len(choices):
        return None
    if node.target is ops.select:
        return operands[0] if operands[0] == operands[1] else None
    filled = dict(zip(choices, operands))
    values = g.map_nodes(node.args, lambda x: torch.tensor(filled[x].value, dtype=ops.dtype(x)))
    value, exact = g.op(node)(None, *values).item(), [x.exact for x in operands]
    return _Padding(value, value == 0 and (any if node.target is ops.mul else all)(exact))


def _summed_along(factor: fx.Node, region: fx.Graph) -> Axes:
    """By any of the region's products. They then share one masked copy of it."""
    products = (x for x in factor.users if x.target is ops.mma and x.graph is region)
    return union(*(ops.contracted(*g.args(x)) for x in products if factor in g.args(x)[:2]))


def _zeroes_some(node: fx.Node) -> bool:
    return node.target is ops.select and g.literal(g.args(node)[2]) == 0


def _zeroed_as_factor(node: fx.Node, region: fx.Graph) -> Axes:
    """If it is made of a product's factor, the axes along which that has zeros for padding."""
    while not _summed_along(node, region) and (node.target is ops.cast or _zeroes_some(node)):
        node = g.args(node)[node.target is ops.select]
    return _summed_along(node, region)


def _avoids_lowest(node: fx.Node) -> bool:
    """Whether it is `select(x == -inf, 0, x)`."""
    if node.target is not ops.select or (test := g.args(node)[0]).target is not ops.eq:
        return False
    (x, lowest), (_, number, kept) = g.args(test), g.args(node)
    number = g.args(number)[0] if number.target is ops.cast else number
    return x is kept and g.literal(lowest) == -math.inf and g.literal(number) == 0


class Masks(Rewriter):
    def __init__(self, program: g.Program) -> None:
        super().__init__(program)
        self.depends = dependence(program)
        self.bounds: dict[str, list[fx.Node]] = {}  # A loop's start and stop, if they cut tiles.
        self.looped: dict[fx.Graph, str] = {}
        self.maxima: dict[fx.Node, fx.Node | None] = {}  # Of values that now have -inf for padding.
        self.padding = defaultdict[tuple[str, bool], dict[fx.Node, _Padding | None]](dict)

    def visit(self, node: fx.Node) -> Any:
        b = self.b
        if node.target is ops.iterate:
            axis, start, stop, _, body = g.args(node)
            to_end = stop.target is ops.size and stop.args == (axis,)
            whole = self.starts_tile(start, axis) and (to_end or self.starts_tile(stop, axis))
            self.bounds[axis] = [] if whole else [self.new[start], self.new[stop]]
            self.looped[body] = axis
        elif node.target is ops.reduce:
            value, combine, over = g.args(node)
            if (
                value.target is ops.self_index
                and combine is not ops.add
                and over[0] in self.program.division.workgroup
            ):
                return self.tile_end(over[0], combine)
            fill = ops.identity(combine, ops.dtype(value))
            masked = self.filled(value, over, fill)
            if (
                value.graph is node.graph
                and ops.dtype(value) == f32
                and not any(self.is_zero_padded(value, axis) for axis in ops.axes(value))
            ):
                # Later users do not mind, and only one of the two is kept.
                self.new[value] = masked
                self.maxima[value] = node if fill == -math.inf else None
            return b.emit(ops.reduce, masked, combine, over)
        elif node.target is ops.cumsum:
            value, axis, reverse = g.args(node)
            if reverse or self.bounds.get(axis):  # Or else padding only follows.
                return b.emit(ops.cumsum, self.filled(value, [axis], 0), axis, reverse)
        elif node.target is ops.mma:
            left, right, acc = g.args(node)
            factors = (self.filled(x, _summed_along(x, node.graph), 0) for x in (left, right))
            return b.emit(ops.mma, *factors, self.new[acc])
        elif node.target in ops.STORES:
            adds, value = node.target is ops.atomic_add, g.args(node)[2]
            zeroed = _zeroed_as_factor(value, node.graph) if adds else ()
            value, mask = self.filled(value, zeroed, 0), self.store_mask(node, zeroed)
            return b.emit(g.op(node), *self.operands(node)[:2], value, mask)
        return self.clone(node)

    def inline(self, region: fx.Graph, arguments: Any) -> list[fx.Node]:
        if (axis := self.looped.get(region)) is None:
            return super().inline(region, arguments)
        real = self.valid([axis], own_tile=False)
        if not self.program.is_one_tile(axis):
            self.b.emit(ops.matters, real)  # Tells later passes that most steps have no padding.
        updates = super().inline(region, arguments)
        del self.bounds[axis]
        return [
            self.b.emit(ops.select, real, new, old) if axis in ops.axes(old) else new
            for old, new in zip(arguments, updates)
        ]

    def valid(self, axes: Iterable[str], own_tile: bool = True) -> fx.Node:
        """True for the elements that are not padding along `axes`."""
        b, tests = self.b, []
        for axis in axes:
            if axis in self.program.division.tiled and self.program.extents[axis] == 1:
                continue  # A loop that takes one element at a time never reaches padding.
            if axis in self.bounds or axis not in self.program.division.tiled:
                position = b.emit(ops.self_index, axis)
                tests.append(b.emit(ops.lt, position, b.emit(ops.size, axis)))
            if self.bounds.get(axis):
                start, stop = self.bounds[axis]
                tests += [b.emit(ops.le, start, position), b.emit(ops.lt, position, stop)]
            if own_tile and self.overlaps_next_tile(axis):
                tests.append(b.apply(ops.lt, b.emit(ops.iota, axis, i64), self.program.tiles[axis]))
        return self.every(tests)

    def starts_tile(self, bound: fx.Node, axis: str) -> bool:
        """Whether it is visibly a multiple of the tile, which must survive wrapping."""
        factors, tile = g.args(bound) if bound.target is ops.mul else (), self.program.tiles[axis]
        known = [n for n in map(g.literal, factors) if n is not None and tile.bit_count() == 1]
        return g.literal(bound) == 0 or any(n % tile == 0 for n in known)

    def tile_end(self, axis: str, combine: ops.Op) -> fx.Node:
        """The first or last position of the workgroup's tile, as a scalar that bounds can use."""
        b, tile = self.b, self.program.tiles[axis]
        first, size = b.apply(ops.mul, b.emit(ops.workgroup, axis), tile), b.emit(ops.size, axis)
        if combine is ops.minimum:
            return first
        return b.apply(ops.sub, b.emit(ops.minimum, b.apply(ops.add, first, tile), size), 1)

    def every(self, tests: list[fx.Node]) -> fx.Node:
        return functools.reduce(
            functools.partial(self.b.emit, ops.and_), tests, self.b.constant(True, i1)
        )

    def overlaps_next_tile(self, axis: str) -> bool:
        return (
            axis not in self.program.held and self.program.extents[axis] > self.program.tiles[axis]
        )

    def is_clipped(self, access: fx.Node, axis: str) -> bool:
        """Whether the access's own range check covers all the padding of `axis`."""
        memory, indices = g.args(access)[:2]
        at = dict(zip(ops.axes(memory), indices)).get(axis)
        plain = at is not None and at.at.target is ops.self_index and at.at.args == (axis,)
        return plain and not self.bounds.get(axis) and not self.overlaps_next_tile(axis)

    def is_zero_padded(self, node: fx.Node, axis: str) -> bool:
        known = self.padding[axis, bool(self.bounds.get(axis))]

        def operands(x: fx.Node) -> list[fx.Node]:
            return x.all_input_nodes if g.is_elementwise(x) and x not in known else []

        for x in (x for x in g.postorder(node, operands) if x not in known):
            if (value := g.literal(x)) is not None:
                known[x] = _Padding(value, value == 0)
            elif x.target is ops.read:
                known[x] = _Padding(0, True) if self.is_clipped(x, axis) else None
            elif x.target in (ops.exp, ops.exp2) and self.is_far_below(g.args(x)[0], axis):
                known[x] = _Padding(0, True)
            else:
                known[x] = _padding_of(x, known) if g.is_elementwise(x) else None
        return known[node] == _Padding(0, True)

    def is_far_below(self, node: fx.Node, axis: str) -> bool:
        """Whether its padding is -inf, except in rows whose real elements are all NaN too."""
        if node.target is not ops.sub or (top := self.maxima.get(g.args(node)[0])) is None:
            return False
        shift = g.bare(g.args(node)[1])
        by_row = g.args(top)[2] == (axis,) and axis not in ops.axes(shift)
        return by_row and _avoids_lowest(shift) and top in g.ancestors(shift)

    def filled(self, node: fx.Node, axes: Iterable[str], fill: float, depth: int = 0) -> fx.Node:
        """The new `node`, holding `fill` in its padding along `axes`."""
        axes = [axis for axis in axes if fill != 0 or not self.is_zero_padded(node, axis)]
        if not axes:
            return self.new[node]
        if _zeroes_some(node) and fill == 0:
            condition, kept, zero = g.args(node)
            if ops.axes(kept) == ops.axes(node) and depth < _SHARED_DEPTH:
                kept = self.filled(kept, axes, 0, depth + 1)
                return self.b.emit(ops.select, self.new[condition], kept, self.new[zero])
        source = g.args(node)[0] if node.target is ops.cast else node
        narrows = ops.dtype(source).itemsize > ops.dtype(node).itemsize
        if fill == 0 and (narrows or (source is not node and _summed_along(source, node.graph))):
            # Masking before a narrowing cast lets a sum and a product share the mask, and a factor
            # has one already.
            return self.b.emit(ops.cast, self.filled(source, axes, fill, depth), ops.dtype(node))
        return self.b.emit(
            ops.select, self.valid(axes), self.new[node], self.b.constant(fill, ops.dtype(node))
        )

    def store_mask(self, node: fx.Node, zeroed: Axes) -> fx.Node:
        b, (_, indices, value, mask) = self.b, g.args(node)
        own = union(ops.axes(value), *(ops.axes(index.at) for index in indices))
        tests = [self.valid(x for x in own if x not in zeroed and not self.is_clipped(node, x))]
        for axis in self.program.division.workgroup:
            if axis not in self.depends[node]:
                tests.append(b.apply(ops.eq, b.emit(ops.workgroup, axis), 0))
            elif axis not in own:  # An empty axis still has one workgroup, for the case above.
                tests.append(b.apply(ops.lt, 0, b.emit(ops.size, axis)))
        return self.every(tests if g.literal(mask) else [*tests, self.new[mask]])
