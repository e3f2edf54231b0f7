"""Refuses results that depend on a tile size which the kernel's author did not fix.

A reduction over a divided axis gives a *partial* value, which differs with the tiles. A walk over
the graph proves most kernels free of that: their partial sums, maxima and minima only meet others
of their kind, in a loop's carried value or in `atomic_add`. It knows the online softmax too, and
finds the plain mistake, a partial value that is written along its own axis.

What remains may be right through other algebra, as a running variance is. `trials` looks for an
input on which two tile sizes disagree.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.errors import AxisError, DefinitionError, Location
from lorawave.dsl.trials import differing
from lorawave.dsl.types import i1


class _Fold(NamedTuple):
    """`carried`, if there is one, combined with a term for each element of the tile."""

    combine: ops.Op | None
    carried: fx.Node | None = None


_PARTIAL = "partial"  # Any other function of the tile as a whole.
_UNPROVEN = "unproven"  # It comes from a loop, whose steps may or may not add up to the same.

_Kind = _Fold | str | None  # None is for a value that no tile size changes.

_verdicts: weakref.WeakKeyDictionary[fx.Graph, dict[str, Any]] = weakref.WeakKeyDictionary()


def _lost(*kinds: _Kind) -> _Kind:
    """For an arbitrary function of values of these kinds."""
    if any(x is _PARTIAL or (isinstance(x, _Fold) and x.combine) for x in kinds):
        return _PARTIAL
    return _UNPROVEN if any(kinds) else None


def _combined(combine: ops.Op, *kinds: _Kind) -> _Kind:
    folds = [x for x in kinds if isinstance(x, _Fold) and x.combine in (None, combine)]
    carried = [x.carried for x in folds if x.carried]
    if len(folds) < len(kinds) or len(carried) > 1:
        return _lost(*kinds)
    return _Fold(combine, *carried)


def _is_zero(node: fx.Node) -> bool:
    return all(g.literal(x) == 0 for x in g.leaves(node, ops.cast, ops.broadcast))


def _uncast(node: fx.Node) -> fx.Node:
    """Without the casts that only round it, or change an integer's width."""
    if node.target is not ops.cast or ops.dtype(node) == i1:
        return node
    source = g.args(node)[0]
    alike = ops.dtype(source).is_floating_point == ops.dtype(node).is_floating_point
    return _uncast(source) if alike else node


class _Walk:
    """For one axis. `wrong` are the stores that depend on its tiles, and `suspects` may."""

    def __init__(self, program: g.Program, axis: str) -> None:
        self.axis, self.written, self.tiled = axis, program.written, axis in program.division.tiled
        self.kinds: dict[fx.Node, _Kind] = {}
        self.wrong: dict[fx.Node, None] = {}
        self.suspects: dict[fx.Node, None] = {}
        self.slabs: dict[str, int] = {}
        self.updates: dict[fx.Node, fx.Node] = {}  # Of what the loops over the axis carry.
        self.numbered = False  # Trials have too few tiles to see what their numbers decide.
        self.region(program.graph, looped=False, guarded=False)

    def of(self, *nodes: fx.Node) -> list[_Kind]:
        return list(map(self.kinds.get, nodes))

    def region(self, region: fx.Graph, looped: bool, guarded: bool) -> None:
        """It is `looped` over the axis, and `guarded` if the tile decides whether it runs."""
        for node in g.statements(region):
            if node.target is ops.iterate:
                self.loop(node, looped, guarded)
            elif node.target is ops.conditional:
                self.region(g.args(node)[1], looped, guarded or any(self.of(g.args(node)[0])))
            elif node.target in ops.STORES:
                self.store(node, looped, guarded)
            elif g.is_tile(node):
                kind = self.value(node, looped)
                self.kinds[node] = _lost(kind) if self.axis in ops.axes(node) else kind

    def loop(self, node: fx.Node, looped: bool, guarded: bool) -> None:
        (axis, *bounds, _, body), carried, kinds = g.args(node), g.carried(node), self.kinds
        own, bounded = axis == self.axis, any(self.of(*bounds))
        kinds |= {x: _Fold(None, x) if own else kinds.get(init) for init, x, _ in carried}
        self.updates |= {x: _uncast(new) for init, x, new in carried if own and not kinds.get(init)}
        while True:
            self.region(body, looped or own, guarded or bounded)
            grown = {x: self.either(init, x, new) for init, x, new in carried if not own}
            if grown.items() <= kinds.items():
                break
            kinds |= grown
        fresh = {x: new for init, x, new in carried if own and not kinds.get(init)}
        folds = {x: new for x, new in fresh.items() if getattr(kinds.get(new), "carried", 0) is x}
        right = [x for x, new in fresh.items() if x in folds or self.is_rescaled(x, new, folds)]
        for _, x, _ in carried:
            if own or bounded:
                kinds[x] = None if x in right and not bounded else _UNPROVEN

    def is_rescaled(self, x: fx.Node, new: fx.Node, folds: Mapping[fx.Node, fx.Node]) -> bool:
        """Whether `new` is `x * exp(top - new_top) + sum(exp(score - new_top) * anything)`.

        With `top` the running maximum of `score`, that is one sum at the final maximum.
        """
        if new.target is ops.mma:
            (*factors, kept), over = g.args(new), ops.contracted(*g.args(new))
        elif new.target is ops.add:
            kept, total = sorted(g.args(new), key=lambda side: side.target is ops.reduce)
            if total.target is not ops.reduce or total.args[1] is not ops.add:
                return False
            factors, over = [g.args(total)[0]], g.args(total)[2]
        else:
            return False
        if kept.target is not ops.mul or x not in kept.args or self.axis not in over:
            return False
        weight = self.varying(*factors)
        while weight and (inner := self.linear_operand(weight)):
            weight = inner
        decay = self.exponential(g.args(kept)[kept.args[0] is x])
        if not (decay and weight and (term := self.exponential(weight))) or decay[1:] != term[1:]:
            return False
        (top, shift, *_), score = decay, term[0]
        if (new_top := folds.get(top)) is None or new_top.target is not ops.maximum:
            return False
        best = g.args(new_top)[new_top.args[0] is top]
        if shift.target is ops.select and (test := g.args(shift)[0]).target is ops.eq:
            guards = test.args[0] is new_top and g.literal(g.args(test)[1]) == -math.inf
            shift = g.args(shift)[2] if guards and _is_zero(g.args(shift)[1]) else shift
        tracks = best.target is ops.reduce and best.args[0] is score and top in new_top.args
        return tracks and shift is new_top and set(over).isdisjoint(ops.axes(top))

    def varying(self, *nodes: fx.Node) -> fx.Node | None:
        """The one of them that depends on the tile, if just one does."""
        found = [node for node in nodes if self.kinds.get(node)]
        return found[0] if len(found) == 1 else None

    def linear_operand(self, node: fx.Node) -> fx.Node | None:
        operands = [x for x in g.args(node) if isinstance(x, fx.Node)]
        zeroes = node.target is ops.select and any(map(_is_zero, operands[1:]))
        linear = zeroes or node.target in (ops.mul, ops.cast)
        found = self.varying(*operands) if linear else None
        return found if found and ops.dtype(found).is_floating_point else None

    def exponential(self, node: fx.Node) -> tuple[Any, ...] | None:
        """`a`, `b`, and all else that makes `node` a fixed number to the power of `a - b`."""
        if node.target not in (ops.exp, ops.exp2):
            return None
        power, factors = g.args(node)[0], []
        while power.target is ops.mul and (inner := self.varying(*g.args(power))):
            factors.append(g.args(power)[power.args[0] is inner])
            power = inner
        return (*power.args, node.target, factors) if power.target is ops.sub else None

    def either(self, init: fx.Node, x: fx.Node, new: fx.Node) -> _Kind:
        """For a value that a loop over another axis carries."""
        before, after = self.of(x, new)
        if before is None and after == _Fold(ops.add) and _is_zero(init):
            return after
        if isinstance(after, _Fold) and before in (after, after._replace(combine=None)):
            return after
        return _lost(before, after)

    def value(self, node: fx.Node, looped: bool) -> _Kind:
        operands, kinds = g.args(node), self.of(*node.all_input_nodes)
        outside = self.tiled and not looped  # There only carried tiles have the axis.
        match node.target:
            case ops.tile_size if operands[0] == self.axis:
                return _UNPROVEN
            case ops.tile_index if operands[0] == self.axis:
                self.numbered = True
                return _PARTIAL
            case ops.shortcut:  # Like `where`, it is taken on trust that it changes nothing.
                return None
            case ops.result:
                return self.kinds[g.carried(operands[0])[operands[1]][1]]
            case ops.read if g.name(operands[0]) in self.written and self.crosses(node, looped):
                return _lost(_UNPROVEN, *kinds)
            case ops.reduce if self.axis in operands[2] and outside:
                return None if self.is_gathered(*operands[:2]) else _UNPROVEN
            case ops.mma | ops.cumsum if outside and self.axis in ops.axes(operands[0]):
                return _UNPROVEN
            case ops.reduce if self.axis in operands[2]:
                return _PARTIAL if kinds[0] else _Fold(operands[1])
            case ops.reduce if kinds == [_Fold(operands[1])]:
                return kinds[0]
            case ops.cumsum if operands[1] == self.axis:
                return _PARTIAL
            case ops.add if any(self.continues(*pair) for pair in (operands, operands[::-1])):
                return None
            case ops.mma if self.axis in ops.contracted(*operands):
                if any(self.of(*operands[:2])):
                    return _PARTIAL
                start = [] if _is_zero(operands[2]) else self.of(operands[2])
                return _combined(ops.add, _Fold(ops.add), *start)
            case ops.add | ops.maximum | ops.minimum:
                return _combined(g.op(node), *self.of(*operands))
            case ops.sub if self.of(operands[1]) == [_Fold(ops.add)]:
                return _combined(ops.add, *self.of(*operands))
            case ops.mul if set(self.of(*operands)) == {None, _Fold(ops.add)}:
                return _Fold(ops.add)
            case ops.broadcast:
                return kinds[0]
            case ops.cast if operands[1] != i1 and (
                operands[1].is_floating_point or not ops.dtype(operands[0]).is_floating_point
            ):
                return kinds[0]
        return _lost(*kinds)

    def is_gathered(self, tile: fx.Node, combine: ops.Op) -> bool:
        """Whether a loop over the axis has only combined its elements' terms into the tile."""
        if (tile := _uncast(tile)).target is not ops.result:
            return False
        loop, position = g.args(tile)
        init, x, _ = g.carried(loop)[position]
        if (update := self.updates.get(x)) is None or update.target is not combine:
            return False
        term, kept = sorted(g.args(update), key=lambda side: _uncast(side) is x)
        plain = _uncast(kept) is x and not any(self.of(term, *g.args(loop)[1:3]))
        return plain and (combine is not ops.add or _is_zero(init))

    def continues(self, before: fx.Node, scan: fx.Node) -> bool:
        """Whether they are the sum of the earlier steps' terms, and a `cumsum` of this step's."""
        before, scan = _uncast(before), _uncast(scan)
        if scan.target is not ops.cumsum or scan.args[1:] != (self.axis, False):
            return False
        if (update := self.updates.get(before)) is None or update.target is not ops.add:
            return False
        total, kept = sorted(map(_uncast, g.args(update)), key=lambda side: side is before)
        summed = total.target is ops.reduce and total.args == (scan.args[0], ops.add, (self.axis,))
        plain = self.axis not in ops.axes(before) and not self.kinds.get(g.args(scan)[0])
        return summed and kept is before and plain

    def crosses(self, read: fx.Node, looped: bool) -> bool:
        """Whether a read may meet what another tile stored."""
        moved = (x.at for x in g.args(read)[1] if x.at.target is not ops.self_index)
        return (looped and self.axis not in ops.axes(read)) or any(
            self.axis in ops.axes(at) and all(x.target is not ops.read for x in g.ancestors(at))
            for at in moved
        )

    def store(self, node: fx.Node, looped: bool, guarded: bool) -> None:
        memory, indices, value, mask = g.args(node)
        adds, kind = node.target is ops.atomic_add, self.kinds.get(value)
        along = any(self.axis in ops.axes(index.at) for index in indices)
        moved = [n for n, index in enumerate(indices) if self.kinds.get(index.at)]
        if adds and len(moved) == 1 and _picks_slab(indices[moved[0]].at, memory, moved[0]):
            self.slabs[g.name(memory)], looped = moved.pop(), True  # Every tile adds.
        if along:
            right = kind is None
        else:
            right = kind == _Fold(ops.add) if adds and (kind or looped) else kind is None
        if (along and _lost(kind, *self.of(mask)) is _PARTIAL) or (moved and not along):
            self.wrong[node] = None
        elif guarded or moved or not right or self.kinds.get(mask):
            self.suspects[node] = None


def _picks_slab(index: fx.Node, memory: fx.Node, dim: int) -> bool:
    """`{S: anything % S}` drops nothing, so the sum over S is the same whatever it picks."""
    size = g.args(index)[1] if index.target is ops.mod else index
    return size.target is ops.size and size.args == (ops.axes(memory)[dim],)


def unproven(program: g.Program, axis: str) -> set[fx.Node]:
    """The values and the stores that may depend on the axis's tile size."""
    walk = _Walk(program, axis)
    return {*filter(walk.kinds.get, walk.kinds), *walk.wrong, *walk.suspects}


def dependent_store(program: g.Program, axis: str) -> tuple[str, Location | None] | None:
    """The memory and the line of a store that depends on the axis's tile size."""
    known = _verdicts.setdefault(program.graph, {})
    if axis not in known:
        walk = _Walk(program, axis)
        lines = {g.name(x.args[0]): g.location(x) for x in reversed(walk.wrong or walk.suspects)}
        name = next(iter(lines), None)
        if name and not (walk.wrong or walk.numbered):
            name = differing(program, axis, list(lines), walk.slabs)
        known[axis] = (name, lines[name]) if name else None
    return known[axis]


def check_tiles(program: g.Program, tuned: Mapping[str, Any], by_hand: Mapping[str, int]) -> None:
    """`tuned` are the tile sizes after tuning, and `by_hand` those that were set for every call.

    A tile symbol that the body uses is a parameter of the kernel, which `by_hand` may fix.
    """
    asked = program.division.tile_sizes
    for axis, size in asked.items():
        kept = isinstance(size, int) and tuned[axis] == size
        if kept or not (store := dependent_store(program, axis)):
            continue
        used = (x for x in g.walk(program.graph) if x.target in (ops.tile_size, ops.tile_index))
        named = not isinstance(size, int | None) and any(asked[g.args(x)[0]] == size for x in used)
        fixed, (memory, line) = by_hand.get(axis) if named else size, store
        if not isinstance(fixed, int):
            otherwise = f", or with kernel.tuned({{{size}: size}})" if named else ""
            raise AxisError(
                f"What this stores to '{memory}' depends on the tile size of {axis}, which is left "
                f"to the target: a reduction or a loop's step covers only one tile. Hold {axis} "
                "whole by removing its constraint, or finish the reduction with lw.iterate or "
                "lw.atomic_add. A cumsum goes on as `total + lw.cumsum(x)`, in a loop that carries "
                "`total + lw.sum(x)`. If tiles are meant, fix their size in the "
                f"constraint{otherwise}.",
                line,
            )
        if tuned[axis] != fixed:
            raise DefinitionError(
                f"A tuning changes the tile size of {axis} from {fixed} to {tuned[axis]}, but what "
                f"this stores to '{memory}' depends on it. Leave {axis} out of the tuning.",
                line,
            )
