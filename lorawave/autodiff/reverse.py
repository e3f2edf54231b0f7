"""Reverse-mode differentiation of a graph of whole tensors. Gradients are f32 until stored.

A gradient is kept as a product of factors, under guards, for as long as possible. A factor that is
the same along a product's sum then stays outside it, so that the tensor cores get the output's
gradient as it lies in memory. Guards come last, so what a mask hid cannot turn a 0 into NaN.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import fx

from lorawave.autodiff import tensors as t
from lorawave.autodiff.lift import Lifted, Store
from lorawave.autodiff.shifts import cancelling
from lorawave.autodiff.spans import for_loops
from lorawave.autodiff.tensors import Nodes
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.derivative import LANGUAGE
from lorawave.dsl.errors import DerivativeError
from lorawave.dsl.tracing import building
from lorawave.dsl.types import Axes, MemoryType, bf16, f32, union
from lorawave.dsl.values import Value, convert

_VIEWS = ops.cast, ops.broadcast
_EXACT = *_VIEWS, ops.read, ops.select, ops.abs_, ops.neg, ops.mul, ops.maximum, ops.minimum
_MOST_SUMS = 4  # Into which one is taken apart.


class Term(NamedTuple):
    """The product of the factors where all guards hold, and 0 elsewhere. It may lack axes."""

    factors: Nodes
    guards: Nodes = ()
    hints: Nodes = ()


def _meets(node: fx.Node, axes: Axes) -> bool:
    return not set(axes).isdisjoint(ops.axes(node))


def _common(groups: Sequence[Nodes]) -> Nodes:
    return tuple(x for x in groups[0] if all(x in group for group in groups))


def _is_read(node: fx.Node) -> bool:
    while node.target in (*_VIEWS, ops.select):
        node = g.args(node)[node.target is ops.select]
    return node.target is ops.read


class Reverse:
    """`given` and `wanted` name the gradients of outputs and of inputs.

    `stores` are what the backward pass must do. It adds to the memories that start at zero.
    """

    def __init__(
        self,
        lifted: Lifted,
        given: Mapping[str, str],
        wanted: Mapping[str, str],
        deterministic: bool,
    ) -> None:
        self.lifted, self.b, self.deterministic = lifted, lifted.b, deterministic
        self.stores: list[Store] = []
        self._pending = defaultdict[fx.Node, list[Term]](list)
        self._hidden = defaultdict[fx.Node, Nodes](tuple)  # The guards that a sum has applied.
        seeds = [x for x in lifted.stores if x.memory in given]
        nodes, fixed = t.cone(*(x.value for x in seeds)), cancelling(lifted)
        self._active = set[fx.Node]()
        for node in nodes:
            source = node.target is ops.read and g.name(node.args[0]) in wanted
            opaque = node.target is t.unknown and node.args[2]
            varies = source or opaque or self._any_active(t.operands(node))
            if varies and t.is_float(node) and node not in fixed:
                self._active.add(node)
        for store in seeds:
            self.b.location = store.location
            self._seed(store, given[store.memory])
        reads = defaultdict[str, dict[fx.Node, Term]](dict)
        for node in (x for x in reversed(nodes) if x in self._pending):
            self.b.location = g.location(node)
            term = self._total(self._pending[node])
            if node.target is ops.read:
                reads[g.name(node.args[0])][node] = term
            else:
                self._pass_back(node, term)
        for name, terms in reads.items():
            self._gather(name, wanted[name], terms)

    def _any_active(self, nodes: Collection[fx.Node]) -> bool:
        return not self._active.isdisjoint(nodes)

    # Terms

    def _product(self, factors: Sequence[fx.Node]) -> fx.Node:
        ordered = sorted(factors, key=lambda x: len(ops.axes(x))) or [self.b.constant(1, f32)]
        return functools.reduce(functools.partial(self.b.emit, ops.mul), ordered)

    def _value(self, term: Term) -> fx.Node:
        value = self._product(term.factors)
        return self.b.masked(value, [x for x in term.guards if x not in self._hidden[value]])

    def _times(self, term: Term, factor: fx.Node) -> Term:
        factor = g.bare(factor)
        alike = [x for x in term.factors if ops.axes(x) == ops.axes(factor)]
        rest = tuple(x for x in term.factors if x not in alike)
        factor = self._product([*alike, factor])
        return term._replace(factors=rest if g.literal(factor) == 1 else (*rest, factor))

    def _guarded(self, term: Term, *guards: fx.Node) -> Term:
        """Bounds on integers also let loops skip tiles."""
        guards = tuple(x for x in guards if x not in term.guards)
        cheap = (x for x in guards if x.target in (ops.lt, ops.le) and t.is_cheap(x))
        return Term(term.factors, term.guards + guards, tuple(dict.fromkeys((*term.hints, *cheap))))

    def _total(self, terms: list[Term]) -> Term:
        if len(terms) == 1:
            return terms[0]
        factors, guards, hints = map(_common, zip(*terms))
        rests = (
            Term(
                *(
                    tuple(x for x in own if x not in shared)
                    for own, shared in zip(term, (factors, guards))
                )
            )
            for term in terms
        )
        total = functools.reduce(functools.partial(self.b.emit, ops.add), map(self._value, rests))
        return self._times(Term(factors, guards, hints), total)

    def _within(self, hints: Nodes, axes: Axes) -> Nodes:
        return tuple(x for x in hints if self.lifted.outer(x).issubset(axes))

    def _give(self, node: fx.Node, term: Term, axes: Axes) -> None:
        """Adds to a node's gradient, from a user with these axes."""
        if node not in self._active:
            return
        if over := t.without(axes, ops.axes(node)):
            hints = for_loops(self.lifted, term.hints, over)
            value = self._value(term)
            total = self.b.folded(value, ops.add, over, hints) if hints else self._sum(value, over)
            self._hidden[total], term = term.guards, self._after(term, total, over, (), node)
        self._pending[node].append(term)

    def _sum(self, value: fx.Node, over: Axes) -> fx.Node:
        """Takes a sum apart that would wait for another along its axes, so they can share a loop.

        With `c` such a sum, `sum(a + c * b)` is `sum(a) + c * sum(b)`.
        """
        b, saved = self.b, self.lifted.savable

        def waits(node: fx.Node) -> bool:
            sums = (x for x in t.cone(node, ends=saved) if x not in saved)
            return _meets(node, over) and any(not set(t.over(x)).isdisjoint(over) for x in sums)

        def products(node: fx.Node) -> list[Nodes]:
            if node.target not in (ops.add, ops.mul) or not waits(node):
                return [(node,)]
            left, right = (products(x) for x in g.args(node))
            found = left + right if node.target is ops.add else [x + y for x in left for y in right]
            return found if len(found) <= _MOST_SUMS else [(node,)]

        if not waits(value) or any(waits(x) for part in products(value) for x in part):
            return b.folded(value, ops.add, over)
        totals = []
        for factors in products(value):
            inside = [x for x in factors if _meets(x, over)]
            total = b.folded(self._product(inside), ops.add, over)
            totals.append(self._product([total, *(x for x in factors if x not in inside)]))
        return functools.reduce(functools.partial(b.emit, ops.add), totals)

    def _after(self, term: Term, total: fx.Node, over: Axes, factors: Nodes, node: fx.Node) -> Term:
        """What is left of a term for `node`, once a sum along `over` has given `total`."""
        guards = tuple(x for x in term.guards if not _meets(x, over))
        return self._times(Term(factors, guards, self._within(term.hints, ops.axes(node))), total)

    # Rules

    def _seed(self, store: Store, name: str) -> None:
        b, kind = self.b, self.lifted.program.memories[store.memory]
        indices = tuple(map(ops.Index, store.indices))
        term = Term((b.converted(b.emit(ops.read, b.parameter(name, kind), indices), f32),))
        if not self.lifted.is_plain(store.memory, store.indices):
            term = self._guarded(term, *self._in_range(store, kind))
        term = self._guarded(term._replace(hints=term.hints + store.hints), *store.guards)
        term = self._guarded(term, *self._survives(store))
        axes = union(*map(ops.axes, (store.value, *store.indices, *store.guards)))
        self._give(store.value, term._replace(hints=self._within(term.hints, axes)), axes)

    def _in_range(self, store: Store, kind: MemoryType) -> list[fx.Node]:
        """A read gives 0 elsewhere, but a dropped value's slope may be anything."""
        b, places = self.b, zip(kind.axes, store.indices)
        moved = [
            (x, b.emit(ops.size, axis)) for axis, x in places if x is not self.lifted.place(axis)
        ]
        return [y for x, size in moved for y in (b.apply(ops.le, 0, x), b.emit(ops.lt, x, size))]

    def _survives(self, store: Store) -> list[fx.Node]:
        """Where no later write replaces what this stored."""
        b, every, tests = self.b, self.lifted.stores, []
        position = next(n for n, x in enumerate(every) if x is store)
        for n, later in enumerate(every):
            if n <= position or later.memory != store.memory or later.adds:
                continue
            if any(_apart(x, y) for x, y in zip(store.indices, later.indices)):
                continue
            count = b.masked(b.constant(1, f32), later.guards)
            axes = union(*map(ops.axes, later.indices))
            if later.indices == store.indices and self.lifted.is_plain(store.memory, store.indices):
                count = b.folded(count, ops.maximum, t.without(ops.axes(count), axes))
            else:
                kind = MemoryType(self.lifted.program.memories[store.memory].axes, f32)
                memory = b.parameter(name := f"written {n}", kind)
                if all(x.memory != name for x in self.stores):
                    self.stores.append(
                        later._replace(memory=name, value=count, guards=(), adds=True)
                    )
                count = b.emit(ops.read, memory, tuple(map(ops.Index, store.indices)))
            tests.append(b.apply(ops.eq, count, 0))
        return tests

    def _pass_back(self, node: fx.Node, term: Term) -> None:
        b, op, given, axes = self.b, node.target, t.operands(node), ops.axes(node)
        if op is t.unknown:
            raise t.refusal(node)
        if op in t.SUMS:
            hints = self._within(g.args(node)[-1], union(*map(ops.axes, given)))
            term = term._replace(hints=tuple(dict.fromkeys(term.hints + hints)))
        if op is t.product:
            for own, other in (given, given[::-1]):
                if own in self._active:
                    self._pending[own].append(self._through_product(term, own, other))
        elif op is t.fold and g.args(node)[1] is not ops.add:
            self._give(given[0], self._at_extremes(node, term), ops.axes(given[0]))
        elif op is t.fold or op in _VIEWS:
            self._give(given[0], term, union(axes, ops.axes(given[0])))
        elif op is ops.cumsum:
            _, axis, backwards = g.args(node)
            total = b.emit(op, b.spread(self._value(term), axes), axis, not backwards)
            self._give(given[0], Term((total,)), axes)
        elif op is ops.select:
            self._give(given[1], self._guarded(term, *t.conjuncts(given[0])), axes)
            if given[2] in self._active:
                self._give(given[2], self._guarded(term, b.apply(ops.xor, given[0], True)), axes)
        elif isinstance(op, ops.Elementwise) and op.slopes:
            with building(b):
                slopes = op.slopes(LANGUAGE, Value(node), *map(Value, given))
                factors: list[Any] = [convert(x, f32)._traced for x in slopes]
            for operand, slope in zip(given, factors):
                lost = [b.apply(ops.ne, slope, 0)] * (op in (ops.maximum, ops.minimum))
                self._give(operand, self._guarded(self._times(term, slope), *lost), axes)

    def _through_product(self, term: Term, own: fx.Node, other: fx.Node) -> Term:
        b, over = self.b, t.without(ops.axes(other), ops.axes(own))
        dtype = ops.dtype(other) if ops.dtype(other).itemsize > 1 else bf16
        outside = tuple(x for x in term.factors if not _meets(x, over))
        inside = [x for x in term.factors if x not in outside]
        scales = [x for x in inside if set(ops.axes(x)) < set(ops.axes(other))]
        if scales and not _is_read(other) and all(x in scales or _is_read(x) for x in inside):
            rounded = other.target is ops.cast and ops.dtype(other).itemsize == 2
            wide = (
                g.args(other)[0]
                if rounded and other not in self.lifted.savable
                else b.converted(other, f32)
            )
            other, inside = self._product([*scales, wide]), [x for x in inside if x not in scales]
        value, guards = self._product(inside), [x for x in term.guards if _meets(x, over)]
        value = b.converted(value, dtype) if _is_read(value) else value
        value = b.spread(b.converted(b.masked(value, guards), dtype), over)
        hints = for_loops(self.lifted, term.hints, over)
        total = b.emit(t.product, value, b.converted(other, dtype), over, hints)
        return self._after(term, total, over, outside, own)

    def _at_extremes(self, node: fx.Node, term: Term) -> Term:
        """As in torch's `amax`, ties share the gradient. Two kernels may round a value apart."""
        b, (value, combine, over, hints) = self.b, g.args(node)
        floats = (x for x in t.cone(value) if t.is_float(x) and t.operands(x))
        if not all(x.target in _EXACT for x in floats):
            value = b.emit(t.pinned, value)
        ties = b.emit(ops.eq, value, b.folded(value, combine, over, hints))
        count = b.folded(b.emit(ops.cast, ties, f32), ops.add, over, hints)
        return self._guarded(self._times(term, b.apply(ops.div, 1.0, count)), ties)

    # The inputs' gradients

    def _gather(self, source: str, name: str, terms: Mapping[fx.Node, Term]) -> None:
        """A mapped read's gradient is scattered, unless comparing indices is better or needed."""
        lifted, b, kind = self.lifted, self.b, self.lifted.program.memories[source]
        places = tuple(map(lifted.place, kind.axes))
        axes = union(*map(ops.axes, places))
        has_plain = any(self._indices(x) == places for x in terms)
        dense, stores = list[fx.Node](), list[Store]()
        for read, term in terms.items():
            b.location, indices = g.location(read), self._indices(read)
            moved = [(x, own) for x, own in zip(indices, places) if x is not own]
            over = t.without(ops.axes(read), axes)
            clash = any(_meets(read, ops.axes(own)) for _, own in moved)
            if clash and self.deterministic:
                raise DerivativeError(
                    f"The gradient of this read of '{source}' is added in no fixed order, but "
                    "torch.use_deterministic_algorithms is on. Give the memory an axis of its own.",
                    g.location(read),
                )
            if not clash and (self.deterministic or (has_plain and not over)):
                term = self._guarded(term, *(b.emit(ops.eq, x, own) for x, own in moved))
                dense.append(b.folded(self._value(term), ops.add, over, term.hints))
            else:
                value = b.spread(self._value(term), ops.axes(read))
                stores.append(Store(name, indices, value, (), term.hints, True, b.location))
        if dense:
            total = functools.reduce(functools.partial(b.emit, ops.add), dense)
            stores.append(Store(name, places, total, (), (), bool(stores), b.location))
        self.stores += stores

    def _indices(self, read: fx.Node) -> Nodes:
        """Among tiles of one element, a tile's number is that element's place."""
        (memory, indices), lifted = g.args(read), self.lifted
        return tuple(
            lifted.place(axis) if lifted.is_unit(axis) and x.at is lifted.number(axis) else x.at
            for axis, x in zip(ops.axes(memory), indices)
        )


def _apart(a: fx.Node, b: fx.Node) -> bool:
    """Whether two indices never meet, as 0 and 1 do not, or `2 * i` and `2 * j + 1`."""

    def parts(x: fx.Node) -> tuple[int, int]:
        """A stride, which is 0 for a constant, and an offset."""
        if (known := g.literal(x)) is not None:
            return 0, known
        if x.target in (ops.add, ops.mul):
            (stride, offset), (other, number) = sorted(map(parts, g.args(x)), reverse=True)
            if not other:
                return (
                    (stride, offset + number)
                    if x.target is ops.add
                    else (abs(stride * number), offset * number)
                )
        return 1, 0

    (stride, first), (other, second) = parts(a), parts(b)
    return stride == other and bool((first - second) % stride if stride else first - second)
