"""Range analysis: each integer as a linear form over atoms, and each atom as an interval.

With tiles of 128, `self_index(M) - self_index(N)` is
`128 * workgroup(M) + iota(M) - 128 * step - iota(N)`. The iotas lie in [0, 127], so comparing it
with 0 gives one answer for the whole tile unless the step is near the workgroup's number.
Arithmetic that might wrap is an atom with its dtype's whole range, so every conclusion is exact.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import field

import torch
from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import i1, is_integer, record

Interval = tuple[int, int]

INTERLEAVED = (2, 4)  # A read with such a step loads whole vectors, and picks from them.
_LARGEST_SIZE = 1 << 60


@record
class Linear:
    """`constant + sum(factor * atom)`."""

    terms: dict[fx.Node, int] = field(default_factory=dict)
    constant: int = 0

    def __add__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.terms, self.constant + other)
        sums = {x: self.terms.get(x, 0) + other.terms.get(x, 0) for x in self.terms | other.terms}
        return Linear({x: n for x, n in sums.items() if n}, self.constant + other.constant)

    def __mul__(self, factor: int) -> Linear:
        return Linear(
            {x: n * factor for x, n in self.terms.items() if factor}, self.constant * factor
        )

    def __sub__(self, other: Linear | int) -> Linear:
        return self + other * -1

    def is_multiple(self, of: int) -> bool:
        return all(n % of == 0 for n in (self.constant, *self.terms.values()))

    def within_tile(self) -> Linear:
        """The terms of the iotas."""
        return Linear({x: n for x, n in self.terms.items() if x.target is ops.iota})

    def negation(self) -> Linear:
        """The form that is >= 0 exactly where this one is not."""
        return self * -1 - 1


class Ranges:
    """`facts` are forms known to be >= 0 throughout the tile in the loop that `counter` counts."""

    def __init__(self, program: g.Program, counter: fx.Node | None = None) -> None:
        self.program, self.counter = program, counter
        self.facts: list[Linear] = []
        self._forms: dict[fx.Node, Linear] = {}
        self._atoms: dict[fx.Node, Interval] = {}
        loops = (node for node in g.walk(program.graph) if node.target is ops.loop)
        self._loops = {g.parameters(g.args(node)[-1])[0]: node for node in loops}

    def form(self, node: fx.Node) -> Linear:
        if (known := self._forms.get(node)) is not None:
            return known
        deep = self._unknown_operands(node)
        for x in g.postorder(node, self._unknown_operands) if deep else [node]:
            form = self._linear(x)
            if form is None or not _fits(self.bounds(form), ops.dtype(x)):
                interval = None if form else self._atom(x)
                fits = interval is not None and _fits(interval, ops.dtype(x))
                self._atoms[x] = interval if interval and fits else _whole(ops.dtype(x))
                form = Linear({x: 1})
            self._forms[x] = form
        return self._forms[node]

    def _unknown_operands(self, node: fx.Node) -> list[fx.Node]:
        if node in self._loops:
            operands = g.args(self._loops[node])[:2]
        else:
            operands = g.args(node) if node.target in _FOLLOWED and ops.dtype(node) != i1 else ()
        nodes = [x for x in operands if isinstance(x, fx.Node) and x not in self._forms]
        return [x for x in nodes if is_integer(ops.dtype(x))]

    def bounds(self, form: Linear) -> Interval:
        low = high = form.constant
        for atom, factor in form.terms.items():
            a, b = self._range(atom)
            a, b = a * factor, b * factor
            low, high = (low + a, high + b) if a < b else (low + b, high + a)
        return low, high

    def interval(self, node: fx.Node) -> Interval:
        return self.bounds(self.form(node))

    def step(self, index: fx.Node, axis: str) -> int | None:
        """`n`, if `index` is `n * iota(axis)` plus something that lacks the axis."""
        terms = [(x, n) for x, n in self.form(index).terms.items() if axis in ops.axes(x)]
        return terms[0][1] if [x.target for x, _ in terms] == [ops.iota] else None

    def is_monotone(self, index: fx.Node, axis: str) -> bool:
        """Whether it is sure never to both rise and fall along `axis`."""
        moving = [x for x in self.form(index).terms if axis in ops.axes(x)]
        if len(moving) != 1:
            return not moving
        if (atom := moving[0]).target not in (ops.mul, ops.shr, ops.floordiv):
            return atom.target is ops.iota
        value, by = g.args(atom)
        if atom.target is ops.mul and axis in ops.axes(by):
            value, by = by, value
        steady = axis not in ops.axes(by) and self.interval(by)[0] >= 0
        wraps = atom.target is ops.mul and self.interval(atom) == _whole(ops.dtype(atom))
        return steady and not wraps and self.is_monotone(value, axis)

    def fits(self, node: fx.Node, dtype: torch.dtype) -> bool:
        return _fits(self.interval(node), dtype)

    def holds(self, form: Linear) -> bool:
        """Whether `form >= 0` is certain. A fact never decides what could move out of its loop."""
        facts = self.facts if self.counter in form.terms else []
        return any(self.bounds(rest)[0] >= 0 for rest in (form, *(form - fact for fact in facts)))

    def question(self, node: fx.Node) -> Linear | None:
        """The form whose sign an integer comparison, `minimum`, `maximum` or `abs` depends on.

        Where it is >= 0, a comparison is true and the others give their first operand.
        """
        operands = g.args(node)
        if node.target not in _QUESTIONS or not is_integer(ops.dtype(operands[0])):
            return None
        if node.target is ops.abs_:
            return self.form(operands[0])
        gap = self.form(operands[1]) - self.form(operands[0])
        return gap * -1 if node.target is ops.maximum else gap - int(node.target is ops.lt)

    def answer(self, node: fx.Node) -> bool | None:
        if (question := self.question(node)) is None:
            return None
        if self.holds(question):
            return True
        return False if self.holds(contrary(node, question)) else None

    def requirements(self, condition: fx.Node) -> Iterator[Linear]:
        """Forms that are >= 0 wherever `condition` is true."""
        operands = g.args(condition)
        if condition.target in (ops.and_, ops.broadcast):
            for operand in g.leaves(condition, ops.and_, ops.broadcast):
                yield from self.requirements(operand)
        elif condition.target is ops.eq and is_integer(ops.dtype(operands[0])):
            gap = self.form(operands[0]) - self.form(operands[1])
            yield from (gap, gap * -1)
        elif (question := self.question(condition)) is not None:
            yield question
            if (inner := operands[0]).target is ops.abs_ and self.interval(inner)[0] >= 0:
                room, signed = question + self.form(inner), self.form(g.args(inner)[0])
                yield from (room - signed, room + signed)

    def throughout(self, condition: fx.Node) -> list[Linear]:
        """Forms over scalars that, if all are >= 0, make `condition` true in the whole tile."""
        if condition.target is ops.and_:
            sides = [self.throughout(side) for side in g.leaves(condition, ops.and_)]
            return [form for side in sides for form in side] if all(sides) else []
        if (question := self.question(condition)) is None:
            return []
        within = question.within_tile()
        worst = question - within + self.bounds(within)[0]
        scalar = not any(map(ops.axes, worst.terms))
        return [worst] if scalar and _fits(self.bounds(worst), torch.int64) else []

    def size(self, axis: str) -> Interval:
        if axis in self.program.sizes:
            return self.program.sizes[axis], self.program.sizes[axis]
        largest = _LARGEST_SIZE if axis in self.program.wide else g.SMALL - 1
        return self.program.bounds.get(axis, (0, largest))

    def _range(self, atom: fx.Node) -> Interval:
        if atom not in self._atoms:  # An atom of another analysis of the same graph.
            return self.interval(atom)
        return self._atoms[atom]

    def _linear(self, node: fx.Node) -> Linear | None:
        operands = g.args(node)
        if ops.dtype(node) == i1:
            return None
        if (answer := self.answer(node)) is not None:
            if node.target is ops.abs_:
                return self.form(operands[0]) * (1 if answer else -1)
            return self.form(operands[0 if answer else 1])
        match node.target:
            case ops.constant:
                return Linear({}, operands[0])
            case ops.add:
                return self.form(operands[0]) + self.form(operands[1])
            case ops.sub:
                return self.form(operands[0]) - self.form(operands[1])
            case ops.neg:
                return self.form(operands[0]) * -1
            case ops.mul:
                a, b = sorted(map(self.form, operands), key=lambda form: len(form.terms))
                return None if a.terms else b * a.constant
            case ops.cast | ops.broadcast if is_integer(ops.dtype(operands[0])):
                # A form must stay true a little outside the tile, where `sum_diagonals` uses it.
                return self.form(operands[0]) if ops.dtype(node) in ops.INTEGERS else None
        return None

    def _atom(self, node: fx.Node) -> Interval | None:
        operands = g.args(node)
        if node in self._loops:
            first, last = map(self.interval, g.args(self._loops[node])[:2])
            return first[0], max(first[0], last[1] - 1)
        if node.op == "placeholder":
            small = node.graph is self.program.graph and g.name(node) not in self.program.wide
            return (1 - g.SMALL, g.SMALL - 1) if small else None
        match node.target:
            case ops.size:
                return self.size(operands[0])
            case ops.workgroup:
                return 0, self.size(operands[0])[1] // self.program.tiles[operands[0]]
            case ops.iota:
                return 0, self.program.extents[operands[0]] - 1
            case ops.cast if ops.dtype(operands[0]) == i1:
                return 0, 1
            case ops.reduce if operands[1] is not ops.add:
                return self.interval(operands[0])
            case ops.cumsum:
                counts = 1, self.program.extents[operands[1]]
                return _binary(ops.mul, self.interval(operands[0]), counts)
            case ops.abs_:
                return 0, max(map(abs, self.interval(operands[0])))
            case ops.select:
                ends = [end for side in operands[1:] for end in self.interval(side)]
                return min(ends), max(ends)
        if node.target in _BINARY and ops.dtype(node) != i1:
            return _binary(g.op(node), *map(self.interval, operands))
        return None


_QUESTIONS = (ops.lt, ops.le, ops.minimum, ops.maximum, ops.abs_)
_BINARY = (ops.mul, ops.minimum, ops.maximum, ops.floordiv, ops.mod, ops.and_, ops.shr)
_LINEAR = (ops.add, ops.sub, ops.neg, ops.cast, ops.broadcast)
_FOLLOWED = {*_BINARY, *_LINEAR, ops.abs_, ops.select, ops.reduce, ops.cumsum}


def contrary(node: fx.Node, question: Linear) -> Linear:
    """Where this is >= 0, `node` has its other answer. On a tie either operand will do."""
    return question.negation() + int(node.target not in (ops.lt, ops.le))


def _binary(op: ops.Op, a: Interval, b: Interval) -> Interval | None:
    match op:
        case ops.mul:
            corners = [x * y for x in a for y in b]
        case ops.minimum:
            corners = list(map(min, a, b))
        case ops.maximum:
            corners = list(map(max, a, b))
        case ops.floordiv if b[0] > 0:
            corners = [x // y for x in a for y in b]
        case ops.floordiv:
            corners = [0, *a, *(-x for x in a if b[0] < 0)]
        case ops.mod:
            corners = [min(0, b[0] + 1), max(0, b[1] - 1)]
        case ops.and_ if max(a[0], b[0]) >= 0:
            corners = [0, min(side[1] for side in (a, b) if side[0] >= 0)]
        case ops.shr if b[0] >= 0:
            corners = [x >> min(y, 64) for x in a for y in b]
        case _:
            return None
    return min(corners), max(corners)


@functools.cache
def _whole(dtype: torch.dtype) -> Interval:
    return (0, 1) if dtype == i1 else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _fits(interval: Interval, dtype: torch.dtype) -> bool:
    low, high = _whole(dtype)
    return low <= interval[0] and interval[1] <= high
