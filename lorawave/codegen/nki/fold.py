"""Takes integer scalars off the compute engines, and turns them into Python source.

    size(M) - 1                        ->    python("{0} - 1"), which Python computes as it traces
    min(step + 1, n)                   ->    scalar("least({0} + 1, {1})"), in a device's register
    select(iota(N) <= iota(M), x, 0)   ->    keep_where(x, [M: 1, N: -1], 0, 0)

A template's numbered fields stand for scalars, which are filled in as the kernel is printed.
Registers have 32 bits. What might not fit them is computed in a tile, and clamped on its way in.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from lorawave.codegen.nki import primitives as p
from lorawave.codegen.nki.host import GIVEN, VARIABLES, Host, steps
from lorawave.codegen.nki.primitives import FAR
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import f32, i1, i32, i64, is_integer
from lorawave.passes.ranges import Interval, Linear
from lorawave.passes.rewrite import Rewriter

_LARGEST_STEP = 255  # In an access pattern a step has 16 bits, and may span 128 positions.
_LARGEST_TILE = 1024  # A greater factor is no unit of positions, and its product may well be large.
_LARGEST_UNIT = 1 << 20  # A mask's edge is compared in f32.


class Line(NamedTuple):
    """`fixed + unit * moving`. Python knows the first, and the last is a scalar of the device."""

    fixed: Linear
    unit: int
    moving: Linear


_TEMPLATES = {
    ops.add: "{0} + {1}",
    ops.sub: "{0} - {1}",
    ops.mul: "{0} * {1}",
    ops.floordiv: "{0} // {1}",
    ops.mod: "{0} % {1}",
    ops.neg: "-{0}",
    ops.abs_: "abs({0})",
    ops.minimum: "min({0}, {1})",
    ops.maximum: "max({0}, {1})",
    ops.and_: "{0} & {1}",
    ops.or_: "{0} | {1}",
    ops.xor: "{0} ^ {1}",
    ops.shl: "{0} << {1}",
    ops.shr: "{0} >> {1}",
    ops.lt: "{0} < {1}",
    ops.le: "{0} <= {1}",
    ops.eq: "{0} == {1}",
    ops.ne: "{0} != {1}",
    ops.select: "{1} if {0} else {2}",
    ops.cast: "{0}",
    ops.broadcast: "{0}",
}
_LOGICAL = {ops.and_: "{0} and {1}", ops.or_: "{0} or {1}", ops.xor: "{0} != {1}"}
_MIRRORED = {ops.lt: "{1} > {0}", ops.le: "{1} >= {0}"}
_REDUCTIONS = {ops.add: "sum", ops.maximum: "max", ops.minimum: "min"}
_MAY_WRAP = (ops.add, ops.sub, ops.mul, ops.floordiv, ops.neg, ops.abs_, ops.shl, ops.cast)
_IN_REGISTERS: dict[ops.Op, str] = {
    **{op: _TEMPLATES[op] for op in (ops.add, ops.sub, ops.mul, ops.neg)},
    **{op: _TEMPLATES[op] for op in (ops.lt, ops.le, ops.eq, ops.ne)},
    ops.abs_: "most({0}, -{0})",
    ops.select: "either({0}, {1}, {2})",
}
_BOOLS_IN_REGISTERS: dict[ops.Op, str] = {
    ops.and_: "{0} * {1}",
    ops.or_: "most({0}, {1})",
    ops.xor: "{0} != {1}",
}
_CLAMPS = {ops.minimum: "least({0}, {1})", ops.maximum: "most({0}, {1})"}


def _within(interval: Interval, limit: int = FAR) -> bool:
    return max(map(abs, interval)) <= limit


class Fold(Rewriter):
    """`held` has nodes as registers hold them. Those that are `exact` need no tile for that.

    If their range is also known to fit, they are `counted`, and their tiles come from registers.
    """

    def __init__(self, program: g.Program) -> None:
        super().__init__(program)
        self.host = Host(program)
        self.ranges = self.host.ranges
        self.held: dict[fx.Node, fx.Node] = {}
        self.exact: set[fx.Node] = set()
        self.counted: set[fx.Node] = set()

    def visit(self, node: fx.Node) -> Any:
        b = self.b
        if node.target is ops.loop:
            return self.loop(node)
        if node.target in GIVEN:
            return b.emit(p.python, "{0}", (self.clone(node),), ops.dtype(node))
        if node in self.host and node.all_input_nodes and not ops.axes(node):
            scalars: list[fx.Node] = []
            text = self.expression(node, {}, scalars)
            return b.emit(p.python, text, tuple(scalars), ops.dtype(node))
        if node in self.host and ops.dtype(node) == i32 and ops.axes(node):
            if self.is_affine(form := self.ranges.form(node)) and steps(form):
                return b.spread(b.emit(p.affine, steps(form), self.offset(form)), ops.axes(node))
        elif node.target is ops.select and ops.dtype(node).is_floating_point:
            return self.selection(node)
        elif g.is_elementwise(node) and not ops.axes(node) and (template := self.in_register(node)):
            operands = [x for x in g.args(node) if isinstance(x, fx.Node)]
            self.held[node] = b.emit(p.scalar, template, tuple(map(self.register, operands)))
            if all(x in self.exact or x in self.host for x in operands):
                self.exact.add(node)
            if self.fits(node) and all(x in self.counted or x in self.host for x in operands):
                return self.as_tile(node)
        return self.clone(node)

    def inline(self, region: fx.Graph, arguments: Sequence[fx.Node]) -> list[fx.Node]:
        named = [
            self.b.emit(p.python, "{0}", (new,), ops.dtype(new)) if old in self.host else new
            for old, new in zip(g.parameters(region), arguments)
        ]
        return super().inline(region, named)

    def loop(self, node: fx.Node) -> list[fx.Node]:
        first, last, inits, body = g.args(node)

        def step(counter: fx.Node, carried: list[fx.Node]) -> list[fx.Node]:
            self.held[old := g.parameters(body)[0]] = counter
            return self.inline(body, [self.as_tile(old), *carried])

        bounds = self.register(first), self.register(last)
        return self.b.loop(*bounds, [self.new[x] for x in inits], step)

    def fits(self, node: fx.Node) -> bool:
        return ops.dtype(node) in (i1, i32, i64) and _within(self.ranges.interval(node))

    def in_register(self, node: fx.Node) -> str | None:
        """The template, if there is one. A clamp may take what was itself clamped to fit."""
        op, dtype, operands = g.op(node), ops.dtype(node), node.all_input_nodes
        if any(ops.dtype(x) not in (i1, i32, i64) for x in (node, *operands)):
            return None
        if op is ops.cast:
            keeps = dtype != i1 and self.ranges.fits(operands[0], dtype)
            return "{0} != 0" if dtype == i1 else "{0}" if keeps else None
        if op in _CLAMPS:
            return _CLAMPS[op]
        if not all(map(self.fits, (node, *operands))):
            return f"checked({_TEMPLATES[op]})" if self.is_scaled(node) else None
        if op in _MIRRORED and g.literal(g.args(node)[0]) is not None:
            return _MIRRORED[op]
        sign = "//" if op in (ops.floordiv, ops.shr) else "%"
        if 0 < p.divisor(node) <= FAR:
            return f"{{0}} {sign} {p.divisor(node)}"
        if op in (ops.floordiv, ops.mod) and self.ranges.interval(g.args(node)[1])[0] >= 0:
            return f"{{0}} {sign} most({{1}}, 1)" + " * ({1} != 0)" * (sign == "//")
        return (_BOOLS_IN_REGISTERS.get(op) if dtype == i1 else None) or _IN_REGISTERS.get(op)

    def is_scaled(self, node: fx.Node) -> bool:
        """Whether it is a count times a size or an argument, or a sum or small multiple of that."""
        operands = node.all_input_nodes
        known = [x for x in operands if x in self.host and self.fits(x)]
        factor = g.literal(known[0]) if len(known) == 1 else math.inf
        further = factor and abs(factor) <= _LARGEST_TILE and not all(map(self.fits, operands))
        scales = node.target is ops.mul and (factor is None or bool(further))
        wraps = self.ranges.interval(node)[0] == torch.iinfo(i64).min or ops.dtype(node) != i64
        plain = scales or node.target in (ops.add, ops.sub)
        return plain and not wraps and all(x in self.exact or x in known for x in operands)

    def as_tile(self, node: fx.Node) -> fx.Node:
        self.exact.add(node)
        self.counted.add(node)
        tile = self.b.emit(p.to_tile, self.held[node], i1 if ops.dtype(node) == i1 else i32)
        return p.Term(self.b, tile).to(ops.dtype(node)).node

    def register(self, node: fx.Node) -> fx.Node:
        """An integer scalar as a bound or an index. Beyond `FAR` its value may be wrong."""
        if node in self.host:
            return self.new[node]
        return self.held.get(node) or self.loaded(self.new[node], self.ranges.interval(node))

    def loaded(self, tile: fx.Node, interval: Interval) -> fx.Node:
        value, (low, high) = p.Term(self.b, tile), (max(-FAR, min(x, FAR)) for x in interval)
        if not _within(interval):
            value = value.apply(ops.minimum, value.apply(ops.maximum, value, -FAR), FAR)
        return self.b.emit(p.to_scalar, value.to(i32).node, low, high)

    def line(self, form: Linear) -> Line | None:
        """If the moving part may be clamped, it takes in a fixed one that could cancel it."""
        moving = Linear({x: n for x, n in form.terms.items() if x not in self.host})
        if any(map(ops.axes, moving.terms)):
            return None
        unit, fixed = math.gcd(*moving.terms.values()) or 1, form - moving
        moving = Linear({x: n // unit for x, n in moving.terms.items()})
        if not _within(self.ranges.bounds(moving)) and not self.is_checked(moving):
            if not _within(self.ranges.bounds(fixed), FAR // 2):
                fixed = Linear({x: n for x, n in form.terms.items() if ops.axes(x)})
                unit, moving = 1, form - fixed
            alone = not moving.constant and [abs(n) for n in moving.terms.values()] == [1]
            exact = alone or _within(self.ranges.bounds(moving), torch.iinfo(i64).max)
            if not exact or not _within(self.ranges.bounds(fixed), FAR // 2):
                return None
        return Line(fixed, unit, moving)

    def is_checked(self, form: Linear) -> bool:
        """Whether registers can hold it, if the sizes and arguments that scale it are small."""
        rest = Linear({x: n for x, n in form.terms.items() if self.fits(x) or abs(n) > 1})
        exact = all(x in self.exact for x in form.terms) and not form.constant
        return exact and _within(self.ranges.bounds(rest))

    def moving(self, line: Line) -> fx.Node:
        form, interval = line.moving, self.ranges.bounds(line.moving)
        small = all(_within(self.ranges.bounds(Linear({x: n}))) for x, n in form.terms.items())
        alone = [abs(n) for n in form.terms.values()] == [1]
        text = self.sum(form, [f"{{{n}}}" for n in range(len(form.terms))])
        if form.constant or not (alone or (small and _within(interval))):
            if not self.is_checked(form):
                return self.loaded(p.total(self.b, form, self.new, i64).node, interval)
            text = f"checked({text})"
        return self.b.emit(p.scalar, text, tuple(map(self.register, form.terms)))

    def is_affine(self, form: Linear) -> bool:
        """Whether it has only iotas with small steps, and scalars that Python knows."""
        known = all(
            x.target is ops.iota or (x in self.host and not ops.axes(x)) for x in form.terms
        )
        return known and all(abs(n) <= _LARGEST_STEP for _, n in steps(form))

    def sum(self, form: Linear, atoms: Sequence[str]) -> str:
        terms = sorted(zip(form.terms.values(), atoms), key=lambda term: term[0] < 0)
        text = "".join(
            ("-" if factor < 0 else "+") + (name if abs(factor) == 1 else f"{abs(factor)} * {name}")
            for factor, name in terms
        )
        return (text + f"{form.constant:+}" * bool(form.constant or not text)).removeprefix("+")

    def offset(self, form: Linear) -> fx.Node:
        """The form's value where every iota is 0."""
        form -= form.within_tile()
        if not form.terms and _within((form.constant, 0)):
            return self.b.constant(form.constant, i64)
        text = self.sum(form, [f"{{{n}}}" for n in range(len(form.terms))])
        return self.b.emit(p.python, text, tuple(self.new[x] for x in form.terms), i64)

    def selection(self, node: fx.Node) -> fx.Node:
        """A mask that compares linear indices needs no tile of conditions."""
        b, (condition, value, fill) = self.b, g.args(node)
        parts = {part: self.inequalities(part) for part in p.conjuncts(condition)}
        if not any(parts.values()) or not p.is_immediate(self.new[fill]):
            return self.clone(node)
        result = self.new[value]
        if others := [self.new[part] for part, forms in parts.items() if not forms]:
            result = b.emit(ops.select, p.every(b, others), result, self.new[fill])
        result = b.spread(result, ops.axes(node))
        for along, offset in itertools.chain(*parts.values()):
            result = b.emit(p.keep_where, result, along, offset, g.bare(self.new[fill]))
        return result

    def compared(self, condition: fx.Node) -> list[Linear]:
        """Forms that are all >= 0 exactly where the condition holds, if any are."""
        compares = condition.target in (ops.lt, ops.le, ops.eq)
        return list(self.ranges.requirements(condition)) if compares else []

    def inequalities(self, condition: fx.Node) -> list[tuple[p.Steps, fx.Node]]:
        if not ops.axes(condition):
            if condition not in self.host:
                return []
            return [((), self.b.emit(p.python, "0 if {0} else -1", (self.new[condition],), i64))]
        found = []
        for line in map(self.line, self.compared(condition)):
            if not line or not self.is_affine(line.fixed) or line.unit > _LARGEST_UNIT:
                return []
            offset = self.offset(line.fixed)
            if line.moving.terms:
                text = f"Moved({{0}}, {line.unit}, {{1}})"
                offset = self.b.emit(p.scalar, text, (offset, self.moving(line)))
            found.append((steps(line.fixed), offset))
        return found

    def operand(self, node: fx.Node, names: dict[str, str], scalars: list[fx.Node]) -> str:
        """Python for one element. A scalar becomes a numbered field, and joins `scalars`."""
        if node.target is ops.iota:
            return names[g.args(node)[0]]
        if ops.axes(node):
            return f"({self.expression(node, names, scalars)})"
        if self.new[node] not in scalars:
            scalars.append(self.new[node])
        return f"{{{scalars.index(self.new[node])}}}"

    def expression(self, node: fx.Node, names: dict[str, str], scalars: list[fx.Node]) -> str:
        operands, dtype = [x for x in g.args(node) if isinstance(x, fx.Node)], ops.dtype(node)
        if node.target is ops.reduce:
            names = dict(zip(g.args(node)[2], VARIABLES))
            loops = (f"for {name} in range({self.program.extents[a]})" for a, name in names.items())
            template = f"{_REDUCTIONS[g.args(node)[1]]}([{{0}} {' '.join(loops)}])"
            wraps = g.args(node)[1] is ops.add
        else:
            template = self.template(node)
            wraps = node.target in _MAY_WRAP and is_integer(dtype)
            wraps = wraps and self.ranges.interval(node)[0] == torch.iinfo(dtype).min
            wraps = wraps and not (node.target is ops.cast and self.ranges.fits(*g.args(node)))
        if wraps:
            bits = torch.iinfo(dtype).bits
            template = f"wrap({template}, {bits})" if dtype.is_signed else f"({template}) % 256"
        return template.format(*(self.operand(x, names, scalars) for x in operands))

    def template(self, node: fx.Node) -> str:
        op, operands, dtype = g.op(node), g.args(node), ops.dtype(node)
        if op is ops.cast:
            boolean = "int({0})" if ops.dtype(operands[0]) == i1 else "{0}"
            return {i1: "{0} != 0", f32: "float({0})"}.get(dtype, boolean)
        if dtype == i1 and op in _LOGICAL:
            return "not {0}" if op is ops.xor and g.literal(operands[1]) else _LOGICAL[op]
        if op in _MIRRORED and g.literal(operands[0]) is not None:
            return _MIRRORED[op]
        if op in (ops.floordiv, ops.mod, ops.shl, ops.shr):
            (low, high), bits = self.ranges.interval(operands[1]), torch.iinfo(dtype).bits
            if op in (ops.floordiv, ops.mod) and low <= 0 <= high:
                return f"{_TEMPLATES[op]} if {{1}} else 0"
            if op in (ops.shl, ops.shr) and not 0 <= low <= high < bits:
                return _TEMPLATES[op].format("{0}", f"({{1}} if 0 <= {{1}} < {bits} else {bits})")
            if op is ops.shr and low == high <= 12:
                return f"{{0}} // {1 << low}"
        return _TEMPLATES[op]
