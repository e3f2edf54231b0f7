"""Finds the maxima that cancel out of every result, as a softmax's does. They get no gradient.

If such a value rises by `d`, each later value either rises by `rate * d` or grows by a factor of
`exp(rate * d)`. It cancels if the rate is 0 in all that is stored. A rate is a number times other
values, so a scale that is known only at run time can stand inside the exponent.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import fx

from lorawave.autodiff import tensors as t
from lorawave.autodiff.lift import Lifted
from lorawave.dsl import graph as g
from lorawave.dsl import ops

_EXTREMES = ops.maximum, ops.minimum
_POWERS = {ops.neg: 1.0, ops.abs_: 1.0, ops.sqrt: 0.5, ops.rsqrt: -0.5}
_LOGARITHMS = {ops.exp: 1.0, ops.exp2: math.log(2), ops.log: 1.0, ops.log2: 1 / math.log(2)}


class _Change(NamedTuple):
    grows: bool
    rate: float
    factors: frozenset[tuple[fx.Node, int]] = frozenset()  # With their powers.

    def times(self, number: float) -> _Change:
        return self._replace(rate=self.rate * number)


class _LostError(Exception):
    """A value changes in some other way."""


def cancelling(lifted: Lifted) -> set[fx.Node]:
    stored = [y for x in lifted.stores for y in (x.value, *x.indices, *x.guards)]
    nodes, found = t.cone(*stored), set[fx.Node]()
    for n, node in reversed(list(enumerate(nodes))):
        combine = g.args(node)[1] if node.target is t.fold else node.target
        if (
            combine in _EXTREMES
            and t.is_float(node)
            and _cancels(node, nodes[n + 1 :], stored, found)
        ):
            found.add(node)
    return found


def _cancels(
    shift: fx.Node, later: list[fx.Node], stored: list[fx.Node], fixed: Collection[fx.Node]
) -> bool:
    changes: dict[fx.Node, Any] = {shift: _Change(False, 1.0)}
    try:
        for node in later:
            if node not in fixed and any(changes.get(x) for x in t.operands(node)):
                changes[node] = _change(node, changes, shift)
    except _LostError:
        return False
    return not any(map(changes.get, stored))


def _sum(a: _Change | None, b: _Change | None) -> _Change | None:
    if a is None or b is None:
        return a or b
    if (a.grows, a.factors) != (b.grows, b.factors):
        raise _LostError
    return None if math.isclose(a.rate, -b.rate, rel_tol=1e-6) else a._replace(rate=a.rate + b.rate)


def _same(*changes: _Change | None) -> _Change | None:
    first, *others = changes
    if any(_sum(first, x and x.times(-1)) for x in others):
        raise _LostError
    return first


def _scaled(change: _Change, by: fx.Node, power: int) -> _Change:
    if (number := g.literal(by)) and math.isfinite(number):
        return change.times(number**power)
    if by.target is ops.mul:
        return _scaled(_scaled(change, g.args(by)[0], power), g.args(by)[1], power)
    powers = dict(change.factors)
    powers[by] = powers.get(by, 0) + power
    return change._replace(factors=frozenset(x for x in powers.items() if x[1]))


def _change(node: fx.Node, changes: Mapping[fx.Node, Any], shift: fx.Node) -> _Change | None:
    given, op = t.operands(node), node.target
    own: list[Any] = [changes.get(x) for x in given]
    moved = [x for x in own if x]
    grows, rises = all(x.grows for x in moved), not any(x.grows for x in moved)
    # Zero stays zero under any factor, and an infinity under any sum.
    neutral = (0,) if grows else (-math.inf, math.inf)
    free = [x for x, y in zip(own, given) if g.literal(y) not in neutral]

    if op in t.SUMS and not set(t.over(node)).isdisjoint(ops.axes(shift)):
        raise _LostError
    if op is ops.broadcast or (op is ops.cast and t.is_float(node)):
        return own[0]
    if op in (ops.eq, ops.ne, ops.lt, ops.le) and len(free) == 1:
        return None
    if op is ops.select and not own[0]:
        # A guard such as `select(top == -inf, 0, top)` acts only where no gradient flows.
        test = given[0]
        ends = {g.literal(x) for x in t.operands(test)} & {-math.inf, math.inf}
        if (
            ends
            and test.target in (ops.eq, ops.ne, ops.lt)
            and any(map(changes.get, t.operands(test)))
        ):
            false = test.target is ops.eq or g.literal(g.args(test)[0]) == math.inf
            false = false or (test.target is ops.lt and g.literal(g.args(test)[1]) == -math.inf)
            return own[2 if false else 1]
        return _same(*free[1:])
    if op in _EXTREMES or (op is t.fold and (grows or g.args(node)[1] is not ops.add)):
        return _same(*free)
    if grows and op in (ops.add, ops.sub):
        return _same(*free)
    if grows and op in (ops.mul, t.product, ops.div):
        return _sum(own[0], own[1] and own[1].times(-1 if op is ops.div else 1))
    if grows and op in _POWERS:
        return own[0].times(_POWERS[op])
    if op in _LOGARITHMS and grows == (op in (ops.log, ops.log2)):
        return own[0].times(_LOGARITHMS[op])._replace(grows=not grows)
    if rises and op in (ops.add, ops.sub):
        return _sum(own[0], own[1] and own[1].times(-1 if op is ops.sub else 1))
    if rises and op is ops.neg:
        return own[0].times(-1)
    scales = rises and len(moved) == 1 and (op is ops.mul or (op is ops.div and own[0]))
    if scales and set(ops.axes(by := given[bool(own[0])])) <= set(ops.axes(shift)):
        return _scaled(moved[0], by, -1 if op is ops.div else 1)
    raise _LostError
