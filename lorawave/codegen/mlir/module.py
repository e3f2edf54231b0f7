"""Wraps a kernel's variants in an IREE module, with the host function that dispatches them."""

from __future__ import annotations

from collections.abc import Sequence

from lorawave.codegen import abi
from lorawave.codegen.mlir.arguments import pipeline_layout
from lorawave.codegen.mlir.arithmetic import Arithmetic
from lorawave.codegen.mlir.ir import Ir, Value, quoted, register_type
from lorawave.codegen.targets import CpuTarget, GpuTarget, Target
from lorawave.dsl import ops, sized
from lorawave.dsl.errors import TargetError
from lorawave.dsl.graph import SMALL, Program, name, parameters
from lorawave.dsl.types import DTYPE_NAMES, FLOAT8, MemoryType, f32, i64

_FORMATS = {"cuda": '"cuda", "cuda-nvptx-fb", {', "hip": '"rocm", "rocm-hsaco-fb", {abi = "hip", '}
_DEVICE = """util.global private @lorawave.device = #hal.device.target<"{target.driver}", [
  #hal.executable.target<{format}iree_codegen.target_info = #iree_gpu.target<
    arch = "{target.arch}", features = "{target.features}", wgp = <compute = fp32|fp16|int64|int32,
    storage = b64|b32|b16|b8, subgroup = shuffle, subgroup_size_choices = [{target.wave}],
    max_workgroup_sizes = [1024, 1024, 64], max_thread_count_per_workgroup = 1024,
    max_workgroup_memory_bytes = {target.shared_bytes},
    max_workgroup_counts = [2147483647, 65535, 65535]>>}}>
]> : !hal.device"""

_EXECUTABLE = """hal.executable.source {visibility} @{symbol} {{
  hal.executable.export public @{symbol} ordinal(0) layout({layout})
      count(%device: !hal.device, %count: index) -> (index, index, index) {{
    %one = arith.constant 1 : index
    hal.return %count, %one, %one : index, index, index
  }}
  builtin.module {{
    func.func @{symbol}() attributes {{translation_info =
        #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline{launch}>{extra}}} {{
{body}
      return
    }}
  }}
}}"""

# Runs a CPU kernel on a block of slots. In the stream dialect, it needs none of IREE's front end.
_LAUNCH = """util.func public @main(%view: !hal.buffer_view, %count: index) {{
  %zero = arith.constant 0 : index
  %size = hal.buffer_view.dim<%view : !hal.buffer_view>[0] : index
  %block = stream.tensor.import %view : !hal.buffer_view
    -> tensor<?xi8>{{%size}} in !stream.resource<external>{{%size}}
  %done = stream.cmd.execute with(%block as %slots: !stream.resource<external>{{%size}}) {{
    stream.cmd.dispatch @{symbol}::@{symbol}[%count] {{
      rw %slots[%zero for %size] : !stream.resource<external>{{%size}}
    }}
  }} => !stream.timepoint
  %ready = stream.timepoint.await %done => %block : !stream.resource<external>{{%size}}
  util.optimization_barrier %ready : !stream.resource<external>
  util.return
}}"""

BYTES = "tensor<?xi8>"


def module(program: Program, functions: Sequence[abi.Function], target: Target) -> str:
    """Contiguous variants get the host function of a saved kernel. A GPU needs none otherwise."""
    entries = [function.entry for function in functions]
    parts = [_executable(function, target) for function in functions]
    if entries[0].specialization.contiguous:
        parts.append(_Stock(program, entries, target).text())
    elif isinstance(target, CpuTarget):
        parts.append(_LAUNCH.format(symbol=entries[0].symbol))
    if isinstance(target, GpuTarget) and target.described:
        head = (
            "module attributes {stream.affinity.default = #hal.device.affinity<@lorawave.device>} {"
        )
        return "\n".join(
            [
                head,
                _DEVICE.format(target=target, format=_FORMATS[target.driver]),
                *parts,
                "}",
            ]
        )
    return "\n".join(["module {", *parts, "}"])


def _executable(function: abi.Function, target: Target) -> str:
    entry, contiguous = function.entry, function.entry.specialization.contiguous
    on_cuda = isinstance(target, GpuTarget) and target.driver == "cuda"
    launch = (
        f" workgroup_size = [{entry.threads}, 1, 1] subgroup_size = {target.wave}"
        if isinstance(target, GpuTarget)
        else ""
    )
    return _EXECUTABLE.format(
        symbol=entry.symbol,
        visibility="private" if contiguous else "public",  # No host function may refer to it.
        layout=pipeline_layout(
            entry.slots, contiguous, isinstance(target, CpuTarget) and not contiguous
        ),
        launch=launch,
        # `setmaxnreg` needs this. Without it, ptxas also spills to fit in one more workgroup.
        extra=f", nvvm.minctasm = {entry.resident} : i32" if on_cuda else "",
        body=function.body,
    )


class _Stock:
    """Takes tensors and scalars in the kernel's order, and runs the first variant that fits."""

    def __init__(self, program: Program, entries: Sequence[abi.Entry], target: Target) -> None:
        if program.name.startswith("__"):
            raise TargetError(
                f"Cannot save '{program.name}': IREE keeps names that start with two underscores "
                "for itself. Rename the kernel.",
                program.location,
            )
        self.program, self.entries, self.target, self.ir = program, entries, target, Ir()
        self.held = entries[0].specialization.sizes
        self.values = {
            name(x): self.ir.fresh(self.type_of(x.meta["type"])) for x in parameters(program.graph)
        }
        self.written = [memory for memory in program.memories if memory in program.written]
        self.sizes = {axis: self.ir.constant(size, "i64") for axis, size in self.held.items()}
        self.shapes = {
            memory: self.measure(memory, kind) for memory, kind in program.memories.items()
        }
        for axis, rule in program.division.rules.items():
            self.follow(axis, rule)

    def text(self) -> str:
        results = self.dispatch_first(self.entries)
        kinds = ", ".join(x.type for x in results)
        signature = ", ".join(f"{x}: {x.type}" for x in self.values.values())
        self.ir.statement(
            f"util.return {', '.join(x.name for x in results)} : {kinds}"
            if results
            else "util.return"
        )
        head = f"util.func public @{quoted(self.program.name)}({signature}) -> ({kinds})"
        return f"{head} {{\n{self.ir.text()}\n}}"

    def type_of(self, kind: MemoryType) -> str:
        assert kind.dtype is not None
        named = kind.dtype.is_floating_point and kind.dtype not in FLOAT8  # Those go as bytes.
        element = DTYPE_NAMES[kind.dtype] if named else register_type(kind.dtype)
        if not isinstance(kind, MemoryType):
            return element
        return (
            f"tensor<{''.join(str(self.held.get(axis, '?')) + 'x' for axis in kind.axes)}{element}>"
        )

    def measure(self, memory: str, kind: MemoryType) -> str:
        """Notes or checks the tensor's run-time sizes, and gives them as a dispatch lists them."""
        ir, tensor, dims = self.ir, self.values[memory], []
        for dim, axis in enumerate(kind.axes):
            if axis not in self.held:
                dims.append(
                    ir.pure(
                        f"tensor.dim {tensor}, {ir.constant(dim, 'index')} : {tensor.type}", "index"
                    )
                )
                problem = f"'{memory}' has another size along {axis} than earlier arguments"
                self.note(axis, ir.resize(dims[-1], "i64"), problem)
        return f"{{{', '.join(x.name for x in dims)}}}" if dims else ""

    def follow(self, axis: str, rule: sized.Rule) -> None:
        size = sized.evaluate(
            sized.floored(rule),
            lambda x: self.sizes[x] if isinstance(x, str) else self.ir.constant(x, "i64"),
            lambda op, a, b: Arithmetic(self.ir, True).apply(ops.ELEMENTWISE[op], a, b),
        )
        self.note(axis, size, f"the size along {axis} must be {sized.spelled(rule)}")

    def note(self, axis: str, size: Value, problem: str) -> None:
        if self.sizes.setdefault(axis, size) != size:
            same = self.ir.compare("eq", size, self.sizes[axis])
            self.ir.statement(f"cf.assert {same}, {quoted(problem)}")

    def dispatch_first(self, entries: Sequence[abi.Entry]) -> list[Value]:
        fits = self.fits(entries[0].specialization) if entries[1:] else None
        if fits is None:
            return self.dispatch(entries[0])
        return self.ir.branch(
            fits, lambda: self.dispatch(entries[0]), lambda: self.dispatch_first(entries[1:])
        )

    def fits(self, spec: abi.Specialization) -> Value | None:
        ir, program = self.ir, self.program
        integers = self.sizes | {
            x: self.values[x] for x, dtype in program.scalars.items() if dtype == i64
        }
        tests = [
            ir.compare("ult", ir.add(x, SMALL - 1), 2 * SMALL - 1)
            for key, x in integers.items()
            if key not in spec.wide
        ]
        for memory, kind in program.memories.items():
            if spec.storage[memory].aligned and kind.dtype:
                row = ir.mul(self.sizes[kind.axes[-1]], kind.dtype.itemsize)
                tests.append(ir.compare("eq", ir.rem(row, abi.ALIGNMENT), 0))
                tests += [ir.compare("ne", self.sizes[axis], 0) for axis in kind.axes]
        return ir.every(tests)

    def dispatch(self, entry: abi.Entry) -> list[Value]:
        ir, count = self.ir, self.ir.constant(1, "i64")
        for axis, tile in entry.grid.items():
            count = ir.mul(
                count, ir.op("arith.maxui", ir.div(ir.add(self.sizes[axis], tile - 1), tile), 1)
            )
        if entry.persistent and isinstance(self.target, GpuTarget):
            count = ir.op("arith.minui", count, self.target.processors * entry.resident)
        room = ir.resize(ir.add(ir.mul(count, entry.scratch_bytes), abi.ALIGNMENT), "index")
        scratch = ir.effect(f"flow.tensor.empty : {BYTES}{{{room}}}", BYTES)
        words = [
            word for slot in entry.slots if slot.kind != "address" for word in self.words(slot)
        ]
        operands = [(x, x.type) for x in words] + [(scratch, f"{BYTES}{{{room}}}")]
        operands += [
            (self.values[m], self.values[m].type + shape) for m, shape in self.shapes.items()
        ]
        tied = [
            f"{scratch}{{{room}}}",
            *(f"{self.values[m]}{self.shapes[m]}" for m in self.written),
        ]
        result, workload = ir.fresh("").name, ir.resize(count, "index")
        ir.statement(
            f"{result}:{len(tied)} = flow.dispatch @{entry.symbol}::@{entry.symbol}[{workload}]"
            f"({', '.join(x.name for x, _ in operands)})"
            f" : ({', '.join(kind for _, kind in operands)}) -> ({', '.join(tied)})"
        )
        return [Value(f"{result}#{1 + n}", self.values[m].type) for n, m in enumerate(self.written)]

    def words(self, slot: abi.Slot) -> tuple[Value, Value]:
        ir = self.ir
        value = self.sizes[slot.name] if slot.kind == "size" else self.values[slot.name]
        if slot.kind == "scalar" and self.program.scalars[slot.name] == f32:
            return ir.convert("arith.bitcast", value, "i32"), ir.constant(0, "i32")
        return ir.resize(value, "i32"), ir.resize(ir.op("arith.shrui", value, 32), "i32")
