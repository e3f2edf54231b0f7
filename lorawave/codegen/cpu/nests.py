"""Loop nests over a tile, one vector at a time.

Along a workgroup's own axes the loops stop at the end of the data, so a short edge tile costs
little. What lies beyond in a buffer is arbitrary, and `Point.alive` keeps it from every result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from torch import fx

from lorawave.codegen.cpu.plan import Plan
from lorawave.codegen.mlir.ir import Integer, Ir, Value, element_type


@dataclass(frozen=True)
class Point:
    """An element of a tile, or `width` of them along an axis.

    If `left` is given, only so many lanes are in the tile. `values` remembers what has been
    computed here. With `recompute`, tiles are computed afresh even if they are stored. If it
    `looks_ahead`, a read prefetches a later row. `inside`, it is known to be in range.
    """

    at: dict[str, Value] = field(default_factory=dict)
    along: str | None = None
    width: int | None = None
    left: Value | None = None
    recompute: bool = False
    looks_ahead: bool = True
    inside: bool = False
    values: dict[fx.Node, Value] = field(default_factory=dict, init=False)

    def moved(self, axis: str, position: Value) -> Point:
        return replace(self, at=self.at | {axis: position})

    def first_lane(self) -> Point:
        return Point(self.at, recompute=self.recompute, inside=self.inside)


Evaluate = Callable[[fx.Node, Point], Value]
"""Gives a node's value at a point: a vector if the point is one."""

Step = Callable[[Point, list[Value]], Sequence[Value] | None]


class Nests:
    """`lengths` is the number of positions to visit along each axis."""

    def __init__(self, ir: Ir, plan: Plan, lengths: dict[str, Integer]) -> None:
        self.ir, self.plan, self.lengths = ir, plan, lengths

    def each(
        self, point: Point, axes: Sequence[str], along: str | None, body: Callable[[Point], None]
    ) -> None:
        """Visits every point that extends `point` by `axes`, with `along` innermost."""
        ordered = sorted(axes, key=lambda axis: axis == along)
        self.fold(point, ordered, along, [], lambda inner, _: body(inner))

    def fold(
        self,
        point: Point,
        axes: Sequence[str],
        along: str | None,
        inits: list[Value],
        step: Step,
        backwards: bool = False,
        stride: int = 1,
    ) -> list[Value]:
        """Loops over `axes`, the first outermost, and carries values through all the steps.

        A step covers `stride` vectors, which must then divide the length.
        """
        if not axes:
            return list(step(point, inits) or ())
        ir, axis, length = self.ir, axes[0], self.lengths[axes[0]]
        width = self.plan.width(axis) if axis == along else 1

        def body(position: Value, carried: list[Value]) -> list[Value]:
            if backwards:
                last = ir.mul(ir.div(ir.add(ir.value(length, "i64"), -1), width), width)
                position = ir.sub(last, position)
            inner = (self.vector if axis == along else Point.moved)(point, axis, position)
            return self.fold(inner, axes[1:], along, carried, step, stride=stride)

        apart = width * stride if axis == along else 1
        return ir.loop(0, ir.value(length, "i64"), apart, inits, body)

    def vector(self, point: Point, along: str, position: Value) -> Point:
        length, width = self.lengths[along], self.plan.width(along)
        whole = isinstance(length, int) and length % width == 0
        left = None if whole else self.ir.sub(length, position)
        return Point(point.at | {along: position}, along, width, left, point.recompute)

    def alive(self, point: Point) -> Value | None:
        """The mask of the lanes that are in the tile, or None if all are."""
        if point.left is None:
            return None
        left = splat(self.ir, self.ir.resize(point.left, "i32"), point.width)
        return self.ir.compare("slt", lane_numbers(self.ir, point.width, "i32"), left)


def splat(ir: Ir, value: Value, width: int | None) -> Value:
    """`value` in every lane, unless it is a vector already or there are no lanes."""
    if width is None or value.type.startswith("vector"):
        return value
    kind = f"vector<{width}x{value.type}>"
    return ir.pure(f"vector.broadcast {value} : {value.type} to {kind}", kind)


def lane_numbers(ir: Ir, width: int | None, element: str) -> Value:
    if width is None:
        return ir.constant(0, element)
    kind = f"vector<{width}x{element}>"
    return ir.pure(f"arith.constant dense<{list(range(width))}> : {kind}", kind)


def shuffle(ir: Ir, a: Value, b: Value, picks: Sequence[int]) -> Value:
    """The picks number the lanes of `a`, and then those of `b`."""
    kind = f"vector<{len(picks)}x{element_type(a.type)}>"
    return ir.pure(f"vector.shuffle {a}, {b} {list(picks)} : {a.type}, {b.type}", kind)


def count(vector: Value) -> int:
    return int(vector.type.removeprefix("vector<").partition("x")[0])


def parts(ir: Ir, vector: Value, lanes: int) -> list[Value]:
    """Its pieces of at most so many lanes."""
    every = range(count(vector))
    return [shuffle(ir, vector, vector, every[n : n + lanes]) for n in every[::lanes]]


def joined(ir: Ir, pieces: Sequence[Value]) -> Value:
    """Their number is a power of two."""
    if not (half := len(pieces) // 2):
        return pieces[0]
    a, b = joined(ir, pieces[:half]), joined(ir, pieces[half:])
    return shuffle(ir, a, b, range(2 * count(a)))


def transposed(ir: Ir, rows: Sequence[Value]) -> list[Value]:
    """Transposes a square of vectors, by swapping ever smaller blocks across the diagonal."""
    rows, side = list(rows), len(rows)
    for span in (side >> n for n in range(1, side.bit_length())):
        low = [side + lane - span if lane & span else lane for lane in range(side)]
        for row in (row for row in range(side) if not row & span):
            a, b = rows[row], rows[row + span]
            rows[row] = shuffle(ir, a, b, low)
            rows[row + span] = shuffle(ir, a, b, [pick + span for pick in low])
    return rows
