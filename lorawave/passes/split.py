"""Splits an axis into blocks, for tensors that hold it as two dimensions with any strides.

    x: [T, K]; iterate(K): f(x, self_index(K))
    ->  x: [T, H, K]; iterate(H): iterate(K): f(x, self_index(H) * K + self_index(K))

The axis keeps its name and its tiles, but now runs through one block. The new outer axis has tiles
of one. No tile spans two blocks, so each access stays the rectangle that it was.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.definition import Definition
from lorawave.dsl.errors import DefinitionError
from lorawave.dsl.invariance import dependent_store
from lorawave.dsl.sized import evaluate
from lorawave.dsl.types import Axes, MemoryType, TileType, i64, union
from lorawave.dsl.verify import verify
from lorawave.passes.rewrite import Rewriter


class SplitDefinition(Definition):
    """`whole`, with `axis` in blocks that `outer` numbers. `size`, if given, is a block's."""

    def __init__(self, whole: Definition, axis: str, outer: str, size: int | None) -> None:
        memories = {name: x for name, x in whole.kinds.items() if isinstance(x, MemoryType)}
        known = union(*(x.axes for x in memories.values()))
        taken = whole.taken if isinstance(whole, SplitDefinition) else ()
        free = union(set(known) - {*taken, *whole.division.rules})
        if axis not in free or outer in (*known, *whole.division.rules):
            raise DefinitionError(
                f"Cannot split {axis} by {outer}. Name one of the axes of '{whole.name}' that can "
                f"be split ({', '.join(free)}), and then a new one."
            )
        vars(self).update(vars(whole))
        self.whole, self.split, self.name = whole, (axis, outer, size), f"{whole.name}_by_{outer}"
        self.taken: Axes = (*taken, axis, outer)
        self.kinds = whole.kinds | {name: _memory(x, axis, outer) for name, x in memories.items()}
        old = whole.division
        self.division = dataclasses.replace(
            old,
            workgroup=_replaced(old.workgroup, axis, (axis, outer)),
            tiled=_replaced(old.tiled, axis, (outer, axis)),
            tile_sizes=old.tile_sizes | ({outer: 1} if axis in old.tile_sizes else {}),
        )

    def trace(self, dtypes: Mapping[str, torch.dtype], constants: Mapping[str, Any]) -> g.Program:
        program, (axis, outer, size) = self.whole.trace(dtypes, constants), self.split
        if axis in program.division.tile_sizes and (store := dependent_store(program, axis)):
            raise DefinitionError(
                f"Cannot split {axis}: what this stores to '{store[0]}' depends on where its tiles "
                "begin, and each block starts a new one.",
                store[1],
            )
        rewriter = _Split(program, axis, outer, size)
        program, whole = rewriter.copy(), {axis: ("mul", outer, axis)}
        rules = {
            name: evaluate(rule, lambda x: whole.get(x, x), lambda *parts: parts)
            for name, rule in program.division.rules.items()
        }
        program = dataclasses.replace(
            program,
            name=self.name,
            division=dataclasses.replace(self.division, rules=rules),
            held=union(_replaced(program.held, axis, (outer, axis))),
            blocks=(*program.blocks, g.Blocks(axis, outer, size, rewriter.numbered)),
        )
        verify(program, "split")
        return program


def _replaced(axes: Axes, axis: str, by: Axes) -> Axes:
    return tuple(new for old in axes for new in (by if old == axis else [old]))


def _memory(kind: MemoryType, axis: str, outer: str) -> MemoryType:
    return MemoryType(_replaced(kind.axes, axis, (outer, axis)), kind.dtype)


class _Split(Rewriter):
    """`numbered` says whether a position along the whole axis is used as a value."""

    def __init__(self, program: g.Program, axis: str, outer: str, size: int | None) -> None:
        super().__init__(program)
        self.axis, self.outer, self.known, self.numbered = axis, outer, size, False

    def both(self, axes: Axes) -> Axes:
        return union(_replaced(axes, self.axis, (self.outer, self.axis)))

    def block_size(self) -> fx.Node:
        return self.b.constant(self.known, i64) if self.known else self.size(self.axis)

    def inline(self, region: fx.Graph, arguments: Sequence[fx.Node]) -> list[fx.Node]:
        for node in arguments:
            kind = node.meta["type"]
            if g.is_memory(node):
                node.meta["type"] = _memory(kind, self.axis, self.outer)
            else:
                node.meta["type"] = TileType(self.both(kind.axes), kind.dtype)
        return super().inline(region, arguments)

    def visit(self, node: fx.Node) -> Any:
        b, old, new = self.b, g.args(node), self.operands(node)
        match node.target:
            case ops.size if old[0] == self.axis:
                return b.emit(ops.mul, self.size(self.outer), self.block_size())
            case ops.self_index if old[0] == self.axis:
                return self.position() if any(map(self.takes_value, node.users)) else None
            case ops.cumsum if old[1] == self.axis and self.axis in self.program.held:
                raise DefinitionError(
                    f"Cannot split {self.axis}: a cumsum runs along it. Iterate over it instead.",
                    g.location(node),
                )
            case ops.broadcast | ops.reduce:
                return b.emit(g.op(node), *new[:-1], self.both(old[-1]))
            case ops.read | ops.write | ops.atomic_add:
                places = zip(ops.axes(old[0]), old[1])
                indices = (ops.Index(at) for axis, x in places for at in self.places(axis, x.at))
                return b.emit(g.op(node), new[0], tuple(indices), *new[2:])
            case ops.iterate if old[0] == self.axis:
                return self.loops(node)
        return self.clone(node)

    def is_position(self, node: fx.Node) -> bool:
        return node.target is ops.self_index and node.args == (self.axis,)

    def takes_value(self, user: fx.Node) -> bool:
        if user.target not in (ops.read, *ops.STORES):
            return True
        memory, indices, *others = g.args(user)
        others += [x.at for axis, x in zip(ops.axes(memory), indices) if axis != self.axis]
        return any(map(self.is_position, others))

    def position(self) -> fx.Node:
        """The clamp changes no real position. It shows that they fit 32 bits."""
        b, block, self.numbered = self.b, self.b.emit(ops.self_index, self.outer), True
        if self.known:  # Clamping first keeps the product a known multiple.
            block = b.apply(ops.minimum, block, g.MOST_NUMBERED // self.known)
        first = b.emit(ops.mul, block, self.block_size())
        first = first if self.known else b.apply(ops.minimum, first, g.MOST_NUMBERED)
        return b.emit(ops.add, first, b.emit(ops.self_index, self.axis))

    def places(self, axis: str, index: fx.Node) -> list[fx.Node]:
        if axis != self.axis:
            return [self.new[index]]
        if self.is_position(index):
            return [self.b.emit(ops.self_index, x) for x in (self.outer, axis)]
        return [
            self.b.emit(op, self.new[index], self.block_size()) for op in (ops.floordiv, ops.mod)
        ]

    def loops(self, node: fx.Node) -> list[fx.Node]:
        b, (_, start, stop, inits, body) = self.b, self.operands(node)
        first, last = g.args(node)[1:3]
        whole = g.literal(first) == 0 and last.target is ops.size and last.args == (self.axis,)

        def iterate(axis: str, bounds: Any, values: Sequence[fx.Node], step: Any) -> list[fx.Node]:
            bounds = bounds or (b.constant(0, i64), self.size(axis))
            with b.region() as inner:
                b.finish(step([b.parameter("carried", x.meta["type"]) for x in values]))
            b.location = g.location(node)
            loop = b.emit(ops.iterate, axis, *bounds, tuple(values), inner)
            return [b.emit(ops.result, loop, n) for n in range(len(values))]

        def block(carried: list[fx.Node]) -> list[fx.Node]:
            bounds = None
            if not whole:
                number = b.emit(
                    ops.reduce, b.emit(ops.self_index, self.outer), ops.add, (self.outer,)
                )
                before = b.emit(ops.mul, number, self.block_size())
                bounds = [b.emit(ops.sub, x, before) for x in (start, stop)]
            return iterate(self.axis, bounds, carried, lambda xs: self.inline(body, xs))

        if whole:
            return iterate(self.outer, None, inits, block)
        start, stop = (b.apply(ops.maximum, x, 0) for x in (start, stop))
        size = b.apply(ops.maximum, self.block_size(), 1)
        end = b.apply(ops.add, b.emit(ops.floordiv, b.apply(ops.sub, stop, 1), size), 1)
        return iterate(self.outer, (b.emit(ops.floordiv, start, size), end), inits, block)
