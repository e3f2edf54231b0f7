"""Translates one `llvm.inline_asm`: binds its registers, and calls each statement's form."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import numpy as np

from lorawave.dsl.errors import Location
from lorawave.emulators.lanes import values
from lorawave.emulators.lanes.ptx.syntax import Address, Statement, parse
from lorawave.emulators.lanes.ptx.table import TYPES, Form, Slot, form_of
from lorawave.emulators.lanes.source import Source, Variable, listed
from lorawave.emulators.lanes.values import F32, I1, I32, DType, Fault, unsigned

_REGISTER_BYTES = {"b": 1, "h": 2, "r": 4, "f": 4, "l": 8, "d": 8}


class InlineAsm:
    """A register holds the variable last written to it, so tied operands cost nothing."""

    def __init__(
        self,
        out: Source,
        arch: str,
        constraints: str,
        outputs: Sequence[tuple[DType, int | None]],
        inputs: Sequence[Variable],
    ) -> None:
        self.per_warp_group = False
        self._out, self._arch, self._outputs = out, arch, outputs
        self._registers: dict[str, Variable] = {}
        self._tied: dict[str, str] = {}
        rules = [rule for rule in constraints.split(",") if rule and not rule.startswith("~")]
        written = [rule.startswith("=") for rule in rules]
        if written != [True] * len(outputs) + [False] * len(inputs):
            raise Fault(f'the constraints "{constraints}" do not match the results and operands')
        undefined = [Variable("", *kind) for kind in outputs]
        for number, (rule, variable) in enumerate(zip(rules, [*undefined, *inputs])):
            name = f"${number}"
            if rule.isdigit():
                self._tied[name] = name = f"${rule}"
            elif _REGISTER_BYTES.get(rule.lstrip("=&"), variable.nbytes) != variable.nbytes:
                raise Fault(f'{name} has {variable.nbytes} bytes, unlike its constraint "{rule}"')
            self._registers[name] = self._packed(variable)

    def translate(self, text: str, locate: Callable[[], Location | None]) -> list[str]:
        """Writes the code, and returns a name for each output."""
        for statement in parse(text):
            if statement.opcode == ".reg":
                self._declare(statement)
                continue
            form = form_of(statement, self._arch)
            self.per_warp_group |= form.per_warp_group
            if not form.pure:
                self._out.mark(locate())
            self._statement(statement, form)
        return [self._output(f"${number}", *kind) for number, kind in enumerate(self._outputs)]

    def _packed(self, variable: Variable) -> Variable:
        """A short vector fills one register."""
        if variable.length is None:
            return variable
        dtype = np.dtype(f"i{variable.nbytes}")
        packed = self._out.call(values.reinterpret, variable, self._out.refer(dtype)) + "[:, 0]"
        return Variable(variable.code and self._out.let(packed), dtype)

    def _output(self, name: str, dtype: DType, length: int | None) -> str:
        if length is None:
            return self._out.let(self._read(name, dtype))
        vector = f"team.spread({self._read(name, None)})[:, None]"
        return self._out.let(self._out.call(values.reinterpret, vector, self._out.refer(dtype)))

    def _declare(self, statement: Statement) -> None:
        kind, *names = " ".join(str(operand[0]) for operand in statement.operands).split()
        if kind[1:] not in TYPES:
            raise Fault(f"the emulator does not know registers of type {kind}")
        self._registers.update(dict.fromkeys(names, Variable("", TYPES[kind[1:]])))

    def _statement(self, statement: Statement, form: Form) -> None:
        out, result = self._out, form.result
        slots = [result] * (result is not None) + list(form.inputs)
        if len(slots) != len(statement.operands):
            raise Fault(f"{statement.opcode} takes {len(slots)} operands")
        for operand, slot in zip(statement.operands, slots):
            if slot is not None and not _fits(operand, slot):
                raise Fault(f"{statement.opcode} cannot take the operand {tuple(operand)}")
        first_input = result is not None and not form.accumulates
        pairs = list(zip(statement.operands, slots))[first_input:]
        arguments = [self._argument(operand, slot) for operand, slot in pairs if slot]
        call = out.call(form.run, *["team"] * (not form.pure), *arguments)
        targets = [str(name) for name in statement.operands[0] if name != "_"] if result else []
        dtypes = [self._register(name).dtype for name in targets]

        def run() -> list[str]:
            if result is None or not targets:
                out.line(f"yield from {call}" if form.waits else call)
                return []
            names = [out.fresh() for _ in targets]
            out.line(f"{listed(names) if result.length else names[0]} = {call}")
            assert result.dtype is not None
            return [self._convert(x, result.dtype, dtype) for x, dtype in zip(names, dtypes)]

        if statement.guard is None:
            codes = run()
        else:
            guard = "~" * statement.negated + self._read(statement.guard, I1)
            codes = out.branch(guard, run, lambda: [self._read(name, None) for name in targets])
        for name, code, dtype in zip(targets, codes, dtypes):
            self._registers[self._tied.get(name, name)] = Variable(out.let(code), dtype)

    def _argument(self, operand: tuple[str, ...] | Address, slot: Slot) -> str:
        if not isinstance(operand, Address):
            items = [self._read(item, slot.dtype) for item in operand]
            return listed(items) if slot.length else items[0]
        address = self._read(operand.base, None)
        if operand.offset:
            address = f"{address} + {operand.offset}"
        if slot.length:
            return listed([address, *(self._read(item, I32) for item in operand.coordinates)])
        return address

    def _register(self, name: str) -> Variable:
        try:
            return self._registers[self._tied.get(name, name)]
        except KeyError:
            raise Fault(f"inline PTX uses {name}, which is no operand or register") from None

    def _read(self, item: str, dtype: DType | None) -> str:
        """Code for a register or an immediate, as `dtype` if one is given."""
        if re.match(r"-?\d", item):
            return self._out.refer(_immediate(item, I32 if dtype is None else dtype))
        register = self._register(item)
        code = register.code or self._out.refer(values.poison(register.dtype))
        return code if dtype is None else self._convert(code, register.dtype, dtype)

    def _convert(self, code: str, have: DType, want: DType) -> str:
        """The same bits. Narrow loads and stores may use wider registers."""
        if have == want:
            return code
        if I1 in (have, want):
            raise Fault("inline PTX mixes up a predicate and a number")
        if have.itemsize != want.itemsize:
            integer = code if have.kind in "iu" else self._out.view(code, unsigned(have))
            code = self._out.astype(integer, unsigned(want))
        return self._out.view(code, want)


def _fits(operand: tuple[str, ...] | Address, slot: Slot) -> bool:
    if isinstance(operand, Address):
        return slot.address and len(operand.coordinates) == (slot.length or 0)
    return not slot.address and len(operand) == (slot.length or 1)


def _immediate(text: str, dtype: DType) -> values.Lanes:
    if text[:2] in ("0f", "0F"):
        return values.from_bits(int(text[2:], 16), dtype)
    if dtype == F32:
        return np.float32(text)
    return values.from_bits(int(text.rstrip("U"), 0), dtype)
