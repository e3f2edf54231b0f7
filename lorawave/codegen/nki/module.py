"""Puts a kernel's body into a self-contained Python module for the `nki` package."""

from __future__ import annotations

import ast
import functools
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from torch import fx

from lorawave.codegen.nki import primitives as p
from lorawave.codegen.nki.emit import Emitter
from lorawave.codegen.nki.function import Function
from lorawave.codegen.nki.layout import DTYPES
from lorawave.codegen.nki.plan import Plan
from lorawave.codegen.nki.sharing import Sharing, is_plain
from lorawave.codegen.nki.source import WIDTH, broken, prose, sequence, used_functions
from lorawave.codegen.nki.words import WORD
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.names import names
from lorawave.dsl.sized import floored, spelled
from lorawave.dsl.types import f32, i1

_IMPORTS = "import nki\nimport nki.isa as nisa\nimport nki.language as nl\nimport nki.lnc as lnc"


class Printed(NamedTuple):
    source: str
    function: str
    sbuf_bytes: int  # of each partition, without the caches


@functools.cache
def _routines() -> dict[str, str]:
    text = Path(__file__).with_name("routines.py").read_text()
    functions = (x for x in ast.parse(text).body if isinstance(x, ast.FunctionDef | ast.ClassDef))
    return {node.name: ast.get_source_segment(text, node) or "" for node in functions}


def overwritten(program: g.Program) -> set[str]:
    """For a traced graph: the memories that are never read, and whose every element is written."""
    nodes = list(g.walk(program.graph))
    read = {node.args[0] for node in nodes if node.target in (ops.read, ops.atomic_add)}
    writes = [g.args(node) for node in g.statements(program.graph) if node.target is ops.write]
    return {
        g.name(memory)
        for memory, indices, _, mask in writes
        if memory not in read and g.literal(mask)
        if all(is_plain(program, *each) for each in zip(indices, ops.axes(memory)))
    }


def print_module(plan: Plan, traced: g.Program, sharing: Sharing, sbuf_bytes: int) -> Printed:
    """The first printing has no caches, and shows how much room is left for them."""
    printer = _Printer(plan, traced, sharing, 0)
    if (used := printer.f.sbuf_bytes) < sbuf_bytes:
        printer = _Printer(plan, traced, sharing, sbuf_bytes - used)
    return Printed(printer.module(), printer.name, used)


class _Printer:
    def __init__(self, plan: Plan, traced: g.Program, sharing: Sharing, room: int) -> None:
        self.program, self.traced, self.fresh = plan.program, traced, overwritten(traced)
        self.f = f = Function(plan, _routines())
        self.name, self.sharing = f.source.name(self.program.name), sharing
        self.parameters = {x: f.source.name(g.name(x)) for x in g.parameters(self.program.graph)}
        f.texts.update(self.parameters)
        self.outputs = [x for x in self.parameters if g.name(x) in traced.written]
        self.prologue()
        self.divide()
        results, joins = zip(*map(self.output, self.outputs)) if self.outputs else ((), ())
        Emitter(f, room).region(self.program.graph)
        for line in filter(None, joins):
            f.source.line(line)
        f.source.line(f"return {', '.join(results)}".rstrip())

    def prologue(self) -> None:
        """Takes the sizes from the arguments, and checks what the body assumes."""
        f, program, checks = self.f, self.program, []
        fixed = {**self.traced.sizes, WORD: 2}
        for node, name in self.parameters.items():
            axes = ops.axes(node)
            fresh = [axis for axis in axes if axis not in f.sizes and axis not in fixed]
            for axis in fresh:
                f.sizes[axis] = f.source.name(axis)
            if fresh:
                targets = [f.sizes[axis] if axis in fresh else "_" for axis in axes]
                left = ", ".join(targets) if len(axes) > 1 else sequence(targets)
                f.source.line(f"{left} = {name}.shape")
            if len(fresh) < len(axes):
                shape = sequence(fixed.get(axis, f.sizes.get(axis)) for axis in axes)
                checks.append(f"{name}.shape == {shape}")
        for axis, rule in self.traced.division.rules.items():
            size = spelled(floored(rule), fixed | f.sizes)
            if axis not in fixed | f.sizes:
                f.sizes[axis] = f.source.name(axis)
                f.source.line(f"{f.sizes[axis]} = {size}")
            elif size != str(found := (fixed | f.sizes)[axis]):
                checks.append(f"{found} == ({size})" if " and " in size else f"{found} == {size}")
        integers = {g.name(x): name for x, name in self.parameters.items() if _is_integer(x)}
        numbers = f.sizes | {key: f"abs({name})" for key, name in integers.items()}
        if small := [text for key, text in numbers.items() if key not in program.wide]:
            largest = f"max({', '.join(small)})" if len(small) > 1 else small[0]
            checks.append(f"{largest} < 2**{g.SMALL.bit_length() - 1}")
        if long := [text for axis, text in f.sizes.items() if axis in program.wide]:
            checks.append(f"max({', '.join(long)}, 0) <= {p.LONGEST}")
        for check in checks:
            f.source.line(f"assert {check}")

    def divide(self) -> None:
        """Of axes that leave a core equally idle, it prefers those on which fewer bounds depend."""
        f, loops = self.f, [x for x in g.walk(self.program.graph) if x.target is ops.loop]
        bounds = [g.ancestors(*g.args(x)[:2]) for x in loops]
        counters = {names(x)[0]: g.parameters(g.args(x)[-1])[0] for x in loops if names(x)}
        axes = [axis for axis in counters if axis in self.sharing.axes]
        axes.sort(key=lambda axis: sum(counters[axis] in used for used in bounds))
        if axes:
            f.given[p.is_second_core,] = f.source.name("is_second_core")
            f.source.line(f"{f.given[p.is_second_core,]} = nl.program_id() == 1")
            for axis in axes:
                f.given[p.is_divided, axis] = f.source.name(f"divides_{axis.lower()}")
            targets = sequence(f.given[p.is_divided, axis] for axis in axes)
            f.source.line(f"{targets} = divide_among_cores({', '.join(map(f.steps, axes))})")

    def output(self, node: fx.Node) -> tuple[str, str]:
        """Gives the result's variable, and any line that completes it."""
        source, name, keep = self.f.source, self.f.text(node), g.name(node) not in self.fresh
        summed = g.name(node) in self.sharing.summed
        result = source.name(f"{name}_result") if summed or not self.sharing.axes else name
        label = f"output{self.outputs.index(node)}"
        source.line(f'{result} = new_output({name}, "{label}", keep_values={keep})')
        if summed:
            source.line(
                f'{(second := source.name(f"{name}_second"))} = second_sum({result}, "{label}b")'
            )
            source.line(f"{name} = ({result}, {second})[nl.program_id()]")
            return result, f"join_sums({result}, {second})"
        if not self.sharing.axes:
            source.line(f"{name} = own_copy({result}, {name})")
        return result, ""

    def describe(self, node: fx.Node) -> str:
        if not g.is_memory(node):
            return "a Python float" if ops.dtype(node) == f32 else "a Python int"
        axes, sizes = ops.axes(node), {**self.traced.sizes, WORD: 2}
        shape = ", ".join(f"{a}={sizes[a]}" if a in sizes else a for a in axes) or "1"
        notes = [f"{DTYPES[ops.dtype(node)]} [{shape}]"]
        if WORD in axes:
            notes.append("64-bit integers, the low word first")
        if ops.dtype(node) == i1:
            notes.append("bools as 0 or 1")
        if tuple(a for a in axes if a != WORD) != self.traced.memories[g.name(node)].axes:
            notes.append(f"a permutation of the author's {self.traced.memories[g.name(node)]}")
        if node in self.outputs:
            fresh = g.name(node) in self.fresh
            notes.append("gives a result's shape" if fresh else "a result's starting values")
        return "; ".join(notes)

    def docstring(self) -> list[str]:
        program, division = self.traced, self.traced.division

        def tiles(axes: Iterable[str]) -> str:
            return ", ".join(f"{prose(axis)} by {program.tiles[axis]}" for axis in axes) or "none"

        paragraphs = [
            f"Returns new tensors for {', '.join(map(self.f.text, self.outputs)) or 'nothing'}.",
            f"Workgroups, which one core or two take in turn: {tiles(division.workgroup)}. "
            f"Loops: {tiles(division.tiled)}. "
            "The comment on a tile names its dimensions, the partitions' first; "
            '"all" means that each partition holds the whole value.',
        ]
        wrapped = functools.partial(textwrap.wrap, width=WIDTH - 4)
        lines = ['"""Tensors are contiguous, in HBM, and have their axes in these orders.', ""]
        for node, name in self.parameters.items():
            lines += wrapped(prose(f"{name}: {self.describe(node)}"), subsequent_indent="    ")
        for paragraph in paragraphs:
            lines += ["", *wrapped(paragraph)]
        return [f"    {line}".rstrip() for line in (*lines, '"""')]

    def module(self) -> str:
        origin = f"{Path(self.program.location.file).name}:{self.program.location.line}"
        signature = broken(f"def {self.name}({', '.join(self.parameters.values())}):", "")
        body = "\n".join(self.f.source.lines)
        kernel = "\n".join(["@nki.jit", *signature, *self.docstring(), body])
        parts = [kernel.rstrip(), *used_functions(_routines(), body)]
        imports = [
            line
            for line in _IMPORTS.splitlines()
            if any(f"{line.split()[-1]}." in part for part in parts)
        ]
        imports = ["import math", ""] * any("math." in part for part in parts[1:]) + imports
        title = f'"""The kernel {self.name} of {prose(origin)}, compiled to NKI by lorawave."""'
        return "\n\n\n".join([f"{title}\n\n" + "\n".join(imports), *parts]) + "\n"


def _is_integer(parameter: fx.Node) -> bool:
    return not g.is_memory(parameter) and ops.dtype(parameter) != f32
