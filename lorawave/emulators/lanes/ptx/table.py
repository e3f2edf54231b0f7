"""The table of PTX instructions."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lorawave.emulators.lanes import values
from lorawave.emulators.lanes.ptx.syntax import Statement
from lorawave.emulators.lanes.values import DType, Fault

TYPES: dict[str, DType] = {
    "pred": values.I1,
    "b8": values.U8,
    "b16": values.I16,
    "b32": values.I32,
    "b64": values.I64,
    "s8": values.I8,
    "s16": values.I16,
    "s32": values.I32,
    "s64": values.I64,
    "u8": values.U8,
    "u16": values.U16,
    "u32": values.U32,
    "u64": values.U64,
    "f16": values.F16,
    "bf16": values.BF16,
    "f32": values.F32,
    "f64": values.F64,
}
TYPE = f"({'|'.join(TYPES)})"
SHARED = r"shared(?:::cta|::cluster)?"
ORDERING = r"(?:\.(?:volatile|relaxed|acquire|release|acq_rel|cta|cluster|gpu|sys))*"


class Slot(NamedTuple):
    """How an instruction sees an operand: as `dtype`, and as a tuple if `length` is given."""

    dtype: DType | None
    length: int | None = None
    address: bool = False


ANY = Slot(None)
WORD = Slot(values.I32)
FLOAT = Slot(values.F32)
ADDRESS = Slot(None, address=True)


class Form(NamedTuple):
    """What a statement does: `result = run(team, *inputs)`. The result is its first operand."""

    run: Callable[..., Any]
    inputs: Sequence[Slot] = ()
    result: Slot | None = None
    pure: bool = False  # takes no team, and cannot fault
    waits: bool = False  # is a generator of waits
    accumulates: bool = False  # also takes the result's old value, first
    per_warp_group: bool = False  # needs each warp group to run on its own


Builder = Callable[..., Form]
_TABLE: list[tuple[re.Pattern[str], Builder, range]] = []


def instruction(pattern: str, since: int = 75, until: int = 120) -> Callable[[Builder], Builder]:
    """Registers `builder(statement, *groups)` for the opcodes that match `pattern`.

    They exist in the architectures from sm_`since` to sm_`until`.
    """

    def register(builder: Builder) -> Builder:
        _TABLE.append((re.compile(pattern), builder, range(since, until + 1)))
        return builder

    return register


@functools.lru_cache(maxsize=4096)
def form_of(statement: Statement, arch: str) -> Form:
    for pattern, builder, generations in _TABLE:
        if found := pattern.fullmatch(statement.opcode):
            if not arch.startswith("sm_") or int(arch.strip("sm_a")) not in generations:
                raise Fault(f"{arch} has no instruction {statement.opcode}")
            return builder(statement, *found.groups())
    raise Fault(f"the emulator does not know the instruction {statement.opcode}")
