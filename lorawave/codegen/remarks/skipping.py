"""Remarks on loops that visit tiles which a mask hides."""

from __future__ import annotations

from collections.abc import Iterator

from torch import fx

from lorawave.codegen.remarks.accesses import Remark
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.passes import hoist, lower_tiles, mask_edges, simplify
from lorawave.passes.loops import is_foreseen, may_overflow
from lorawave.passes.ranges import Ranges


def remarks(tiled: g.Program) -> Iterator[Remark]:
    """For a traced program with its tiles."""
    unbounded = {
        g.location(x)
        for x in g.walk(tiled.graph)
        if x.target is ops.iterate and _takes_every_tile(x)
    }
    masks = {g.location(x) for x in g.walk(tiled.graph) if x.target is ops.select}
    ranges = Ranges(hoist(simplify(lower_tiles(mask_edges(tiled)))))  # As `skip_tiles` sees it.
    for loop in g.walk(ranges.program.graph):
        if loop.target is not ops.loop:
            continue
        for node in g.statements(body := g.args(loop)[-1]):
            if node.target is ops.matters:
                yield from _unsolved(ranges, node)
            elif (
                node.target is ops.select
                and g.location(loop) in unbounded
                and g.location(node) in masks
                and _hides_tiles(ranges, node, body)
            ):
                yield (
                    g.location(node),
                    "No tile skipping: this masks whole tiles, which the loop still visits. If "
                    "they add nothing, give lw.iterate the condition for what counts as where=.",
                )


def _takes_every_tile(loop: fx.Node) -> bool:
    _, start, stop, _, body = g.args(loop)
    hinted = any(x.target is ops.matters for x in body.nodes)
    return g.literal(start) == 0 and stop.target is ops.size and not hinted


def _unsolved(ranges: Ranges, hint: fx.Node) -> Iterator[Remark]:
    parts = [x for x in g.leaves(g.args(hint)[0], ops.and_, ops.broadcast) if g.literal(x) is None]
    lost = [x for x in parts if not any(is_foreseen(f, hint.graph) for f in ranges.requirements(x))]
    for part in parts:
        if part not in lost and all(may_overflow(ranges, f) for f in ranges.requirements(part)):
            yield g.location(part), "No tile skipping: these bounds might overflow. Clamp them."
    for part in lost:
        what = "by this part of where=" if len(lost) < len(parts) else "by where="
        yield (
            g.location(part),
            f"No tile skipping {what}: it must compare sums of indices and scalars, joined by &. "
            "Reduce bounds from a tensor before the loop, as in lw.min(lw.read(starts), M).",
        )


def _hides_tiles(ranges: Ranges, select: fx.Node, body: fx.Graph) -> bool:
    """By a condition that `where=` could solve, and that is not the mask of an axis's edge."""
    condition, *sides = g.args(select)
    fills = ops.dtype(select).is_floating_point and any(g.literal(x) is not None for x in sides)
    return fills and any(
        g.parameters(body)[0] in form.terms
        and is_foreseen(form, body)
        and not (len(form.terms) <= 3 and any(x.target is ops.size for x in form.terms))
        for form in ranges.requirements(condition)
    )
