"""Gives each access the form that the routines `load` and `store` take.

An index that is a `Line` along one axis of the tile is a strided DMA, or a few. So is a mask that
compares such lines: its tests follow the memory's indices, and must be positive. The axes along
which that fails get a flat index, which is computed on chip, and an indirect DMA.

    read(x[128 * step + iota(K)])    ->    read(x[positions("Moved(range(128), 128, step)")])
    read(x[ids, iota(K)])            ->    read(x[0, positions("range(128)"), flat(ids * columns)])
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import fx

from lorawave.codegen.nki import primitives as p
from lorawave.codegen.nki.accesses import is_distinct
from lorawave.codegen.nki.fold import Fold, Line
from lorawave.codegen.nki.host import VARIABLES, steps
from lorawave.codegen.nki.sharing import Sharing
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import i1, i32, i64, union
from lorawave.passes.ranges import Linear

_NOWHERE = (1 << 31) - 1  # A DMA skips this flat index: `transfers` takes no larger memory.
_FEW = 8  # A line is cut wherever a memory's edge could fall. It needs few cuts, or wide pieces.


def fold_scalars(program: g.Program, sharing: Sharing) -> g.Program:
    return _Places(program, sharing).run()


class _Places(Fold):
    def __init__(self, program: g.Program, sharing: Sharing) -> None:
        super().__init__(program)
        self.common = sharing.common
        self.guards: list[fx.Node] = []

    def inline(self, region: fx.Graph, arguments: Sequence[fx.Node]) -> list[fx.Node]:
        outer = self.guards
        results = super().inline(region, arguments)
        self.guards = outer
        return results

    def visit(self, node: fx.Node) -> Any:
        if node.target is p.guard:
            self.guards = [*self.guards, *p.conjuncts(g.args(node)[0])]
            return None
        if node.target not in (ops.read, p.masked_read, ops.write):
            return super().visit(node)
        b, (old, indices, *rest) = self.b, g.args(node)
        masks = p.conjuncts(rest[-1]) if rest else []
        masks += self.guards if g.name(old) in self.program.written else []
        if node.target is not ops.write:
            found = b.emit(ops.read, self.new[old], self.places(old, indices, masks, ()))
            return b.spread(found, ops.axes(node))
        value, late = self.new[rest[0]], self.late_masks(node, masks)
        places = self.places(old, indices, [x for x in masks if x not in late], ops.axes(rest[0]))
        if late:
            kept = p.every(b, [self.new[x] for x in late])
            value = b.emit(ops.select, kept, value, b.emit(ops.read, self.new[old], places))
        return b.emit(ops.write, self.new[old], places, value, b.constant(True, i1))

    def late_masks(self, write: fx.Node, masks: list[fx.Node]) -> list[fx.Node]:
        """Those that are cheaper to apply by writing back what was there, where that is safe."""
        memory, indices, value, mask = g.args(write)
        distinct = union(*(ops.axes(x.at) for x in indices if is_distinct(self.ranges, x.at)))
        spanned = union(*map(ops.axes, (value, mask, *(x.at for x in indices))))
        if g.name(memory) in self.common or distinct != spanned:
            return []
        return [x for x in masks if ops.axes(x) and not self.tests(x)]

    def regular(self, form: Linear, node: fx.Node) -> Line | None:
        """A mask's edge that a size or an argument scales is taken to move by whole tiles."""
        if len(ops.axes(node)) != 1 or not (line := self.line(form)):
            return None
        tile = Linear({x: n for x, n in line.fixed.terms.items() if ops.axes(x)})
        low, high = self.ranges.bounds(tile)
        hopeful = ops.dtype(node) == i1
        factors = (n for x, n in line.moving.terms.items() if not (hopeful and self.is_scaled(x)))
        unit = line.unit * math.gcd(*factors)
        few = not 0 < unit < _FEW or high - low <= _FEW * unit
        return line if few else None

    def tests(self, mask: fx.Node) -> list[Line]:
        """Lines that are all positive exactly where the mask is true, if there are any."""
        forms = [Linear({mask: 1})] if mask in self.host else [f + 1 for f in self.compared(mask)]
        lines = [line for form in forms if (line := self.regular(form, mask))]
        return lines if len(lines) == len(forms) else []

    def places(
        self,
        memory: fx.Node,
        indices: Sequence[ops.Index],
        masks: list[fx.Node],
        stored: Sequence[str],
    ) -> tuple[ops.Index, ...]:
        """`stored` are the axes of a value that is written."""
        b, ats = self.b, [index.at for index in indices]
        lines = {x: self.regular(self.ranges.form(x), x) for x in ats}
        irregular = [x for x in ats if not lines[x]] + [x for x in masks if not self.tests(x)]
        unplaced = set(union(stored, *map(ops.axes, masks))) - set(union(*map(ops.axes, ats)))
        computed = union(unplaced, *map(ops.axes, irregular))

        def is_flat(x: fx.Node) -> bool:
            return bool(computed) and set(ops.axes(x)) <= set(computed)

        def place(x: fx.Node, line: Line | None) -> fx.Node:
            return self.positions(line, *ops.axes(x)) if line else self.register(x)

        found = [b.constant(0, i32) if is_flat(x) else place(x, lines[x]) for x in ats]
        for mask in (x for x in masks if not is_flat(x)):
            for test in [place(mask, line) for line in self.tests(mask)] or [self.register(mask)]:
                found.append(b.emit(p.scalar, "{0}", (test,)) if ops.dtype(test) == i1 else test)
        if computed:
            kept = [index if is_flat(index.at) else None for index in indices]
            flat = self.flat(memory, kept, [self.new[x] for x in masks if is_flat(x)])
            found.append(b.emit(p.flat, b.spread(flat, computed)))
        return tuple(map(ops.Index, found))

    def flat(
        self, memory: fx.Node, indices: Sequence[ops.Index | None], valid: list[fx.Node]
    ) -> fx.Node:
        """In elements, of which an i64 has two."""
        b, sizes = self.b, [self.size(axis) for axis in ops.axes(memory)]
        total, words = p.Term(b, b.constant(0, i32)), ["2"] * (ops.dtype(memory) == i64)
        for dim, index in enumerate(indices):
            if index is None:
                continue
            at, later = p.Term(b, self.new[index.at]), tuple(sizes[dim + 1 :])
            if index.checked:
                size = b.emit(p.python, "{0}", (sizes[dim],), at.dtype)
                valid += [(at >= 0).node, (at < size).node]
            stride = " * ".join([*(f"{{{n}}}" for n in range(len(later))), *words])
            total += at.to(i32) * b.emit(p.python, stride, later, i32) if stride else at.to(i32)
        return p.Term(b, p.every(b, valid)).select(total, _NOWHERE).node if valid else total.node

    def positions(self, line: Line, axis: str) -> fx.Node:
        fixed, count, scalars = line.fixed, self.program.extents[axis], list[fx.Node]()
        tile = {x: n for x, n in fixed.terms.items() if ops.axes(x)}
        if steps(fixed) and all(x.target is ops.iota for x in tile):
            scalars, ((_, step),) = [self.offset(fixed)], steps(fixed)
            text = f"range({{0}}, {{0}} {count * step:+}{'' if step == 1 else f', {step}'})"
            if g.literal(scalars[0]) == 0 and step == 1:
                text, scalars = f"range({count})", []
        else:
            terms = [self.operand(x, {axis: VARIABLES[0]}, scalars) for x in fixed.terms]
            text = f"[{self.sum(fixed, terms)} for {VARIABLES[0]} in range({count})]"
        if line.moving.terms:
            text = f"Moved({text}, {line.unit}, {{{len(scalars)}}})"
            scalars.append(self.moving(line))
        return self.b.emit(p.positions, text, tuple(scalars), axis)
