"""The walk over a function's ops, and the table of rules that it consults."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from iree.compiler import ir

from lorawave.dsl.errors import EmulationError, Location
from lorawave.emulators.lanes import values
from lorawave.emulators.lanes.machine.team import Kernel
from lorawave.emulators.lanes.source import Source, Variable
from lorawave.emulators.lanes.values import DType, Fault

Rule = Callable[..., "str | Sequence[str] | None"]
RULES: dict[str, Rule] = {}

WARP_GROUP = 128
_DTYPES: dict[str, DType] = {
    "i1": values.I1,
    "i8": values.I8,
    "i16": values.I16,
    "i32": values.I32,
    "i64": values.I64,
    "index": values.I64,
    "f16": values.F16,
    "bf16": values.BF16,
    "f32": values.F32,
    "f64": values.F64,
    "!llvm.ptr<1>": values.I64,
    "!llvm.ptr<3>": values.I32,
    "!llvm.ptr<8>": values.I64,  # A buffer's descriptor, which only its own rules look into.
}


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Registers `function(translator, op, *operands)`, which returns code for each result."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def attribute(op: ir.Operation, name: str, default: Any = None) -> Any:
    try:
        return op.attributes[name]
    except KeyError:
        return default


def location_of(op: ir.Operation) -> Location | None:
    """The first line that an op's location names. Without one, its line in the module's text."""
    found = re.search(r'"((?:[^"\\]|\\.)*)":(\d+)', str(op.location))
    if found is None:
        return None
    escape = re.compile(rb"\\([0-9A-F]{2})")
    file = escape.sub(lambda byte: bytes([int(byte[1], 16)]), found[1].encode()).decode()
    return Location("<mlir>" if file in ("-", "emitted.mlir") else file, int(found[2]))


class Translator(Source):
    def __init__(self, arch: str, wave_size: int) -> None:
        super().__init__()
        self.arch, self.wave_size = arch, wave_size
        # NVIDIA promises dynamic shared memory an alignment of 16 and no more.
        self.shared_base = 1024 + 16 if arch.startswith("sm_") else 0
        self.shared_bytes = 0
        self.warp_groups_diverge = False
        self.fields: dict[ir.Value, Sequence[str]] = {}  # of the structs that inline asm returns
        self._variables: dict[ir.Value, Variable] = {}
        self._types: dict[ir.Type, tuple[DType, int | None]] = {}

    def type_of(self, kind: ir.Type) -> tuple[DType, int | None]:
        """The dtype, and the length if it is a vector. A memref stands for its address."""
        if (known := self._types.get(kind)) is None:
            known = self._types[kind] = parse_type(str(kind))
        return known

    def result_dtype(self, op: ir.Operation) -> DType:
        return self.type_of(op.results[0].type)[0]

    def define(self, value: ir.Value, name: str) -> None:
        self._variables[value] = Variable(name, *self.type_of(value.type))

    def blame(self, op: ir.Operation) -> None:
        """Precedes code that can fault."""
        self.mark(location_of(op))

    def block_of(self, block: ir.Block) -> list[Variable]:
        """Translates a block, and returns what it yields."""
        for view in block:
            op = view.operation
            name = op.name
            try:
                operands = [self._variables[value] for value in op.operands]
                if name in ("scf.yield", "scf.condition", "func.return"):
                    return operands
                if name not in RULES:
                    raise Fault(f"the emulator does not know the op {name}")
                codes = RULES[name](self, op, *operands) or ()
                for result, code in zip(op.results, [codes] if isinstance(codes, str) else codes):
                    self.define(result, self.let(code))
            except Fault as fault:
                raise EmulationError(str(fault), location_of(op)) from None
        return []

    def finish(self, threads: int) -> Kernel:
        team_size = WARP_GROUP if self.warp_groups_diverge else threads
        sizes = threads, team_size, self.wave_size, self.shared_base, self.shared_bytes
        return Kernel(self.compile(), list(self.sites), *sizes)


def parse_type(text: str) -> tuple[DType, int | None]:
    if text.startswith(("memref<", "!llvm.struct<")):
        return values.I64, None
    vector = re.fullmatch(r"vector<(\d+)x(\w+)>", text)
    element = vector[2] if vector else text
    if element not in _DTYPES:
        raise Fault(f"the emulator does not know the type {text}")
    return _DTYPES[element], int(vector[1]) if vector else None
