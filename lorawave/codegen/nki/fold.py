"""Turns what Python can compute into Python source, so that an access can be a plain DMA.

    read(x, [step * 128 + iota(K)])    ->    read(x, [positions("range({0}, {0} + 128)")])
    select(iota(N) <= iota(M), x, 0)   ->    keep_where(x, [M: 1, N: -1], 0, 0)

A template's numbered fields stand for scalars, which are filled in as the kernel is printed.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import fx

from lorawave.codegen.nki import primitives as p
from lorawave.codegen.nki.host import VARIABLES, Host, steps
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import f32, i1, i32, i64, is_integer
from lorawave.passes.ranges import Linear
from lorawave.passes.rewrite import Rewriter

_LARGEST_STEP = 255  # In an access pattern a step has 16 bits, and may span 128 positions.


def fold_host(program: g.Program) -> g.Program:
    return _Fold(program).run()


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


class _Fold(Rewriter):
    def __init__(self, program: g.Program) -> None:
        super().__init__(program)
        self.host = Host(program)
        self.ranges = self.host.ranges

    def visit(self, node: fx.Node) -> Any:
        b = self.b
        if node.target in (ops.read, *ops.STORES):
            memory, indices, *rest = self.operands(node)
            indices = tuple(map(self.index, g.args(node)[1], indices))
            return b.emit(g.op(node), memory, indices, *rest)
        if node in self.host and node.all_input_nodes and not ops.axes(node):
            scalars: list[fx.Node] = []
            text = self.expression(node, {}, scalars)
            return b.emit(p.python, text, tuple(scalars), ops.dtype(node))
        if node.target is ops.size:
            return b.emit(p.python, "{0}", (self.clone(node),), i64)
        if node in self.host and ops.dtype(node) == i32 and ops.axes(node):
            if self.is_affine(form := self.ranges.form(node)) and steps(form):
                return b.spread(b.emit(p.affine, steps(form), self.offset(form)), ops.axes(node))
        elif node.target is ops.select and ops.dtype(node).is_floating_point:
            return self.selection(node)
        return self.clone(node)

    def inline(self, region: fx.Graph, arguments: Any) -> list[fx.Node]:
        named = [
            self.b.emit(p.python, "{0}", (new,), ops.dtype(new)) if old in self.host else new
            for old, new in zip(g.parameters(region), arguments)
        ]
        return super().inline(region, named)

    def is_affine(self, form: Linear) -> bool:
        return self.host.is_linear(form) and all(abs(n) <= _LARGEST_STEP for _, n in steps(form))

    def offset(self, form: Linear) -> fx.Node:
        """The form's value where every iota is 0."""
        scalars = [x for x in form.terms if x.target is not ops.iota]
        if not scalars:
            return self.b.constant(form.constant, i64)
        terms = [(form.terms[x], f"{{{n}}}") for n, x in enumerate(scalars)]
        terms.sort(key=lambda term: term[0] < 0)
        text = "".join(
            ("-" if factor < 0 else "+") + (name if abs(factor) == 1 else f"{abs(factor)} * {name}")
            for factor, name in terms
        ).removeprefix("+")
        text += f"{form.constant:+}" if form.constant else ""
        return self.b.emit(p.python, text, tuple(self.new[x] for x in scalars), i64)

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

    def inequalities(self, condition: fx.Node) -> list[tuple[p.Steps, fx.Node]]:
        """Linear functions that are all >= 0 exactly where the condition holds, if any are."""
        if condition not in self.host:
            return []
        if not ops.axes(condition):
            return [((), self.b.emit(p.python, "0 if {0} else -1", (self.new[condition],), i64))]
        forms = []
        if condition.target in (ops.lt, ops.le, ops.eq):
            forms = list(self.ranges.requirements(condition))
        if not all(map(self.is_affine, forms)):
            return []
        return [(steps(form), self.offset(form)) for form in forms]

    def index(self, old: ops.Index, new: ops.Index) -> ops.Index:
        if not self.host.is_listed(old.at) or not ops.axes(old.at):
            return new
        (axis,), form = ops.axes(old.at), self.ranges.form(old.at)
        count, scalars = self.program.extents[axis], []
        if self.host.is_linear(form) and steps(form):
            scalars, step = [self.offset(form)], steps(form)[0][1]
            stride = "" if step == 1 else f", {step}"
            text = f"range({{0}}, {{0}} {count * step:+}{stride})"
            if g.literal(scalars[0]) == 0 and step == 1:
                text, scalars = f"range({count})", []
        else:
            element = self.operand(old.at, {axis: VARIABLES[0]}, scalars)
            text = f"[{element} for {VARIABLES[0]} in range({count})]"
        return ops.Index(self.b.emit(p.positions, text, tuple(scalars), axis))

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
            return _LOGICAL[op]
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
