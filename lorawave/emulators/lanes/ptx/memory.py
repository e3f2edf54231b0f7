"""Loads, stores, reductions, and Ampere's asynchronous copies."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lorawave.emulators.lanes.machine.team import Team
from lorawave.emulators.lanes.ptx.syntax import Statement
from lorawave.emulators.lanes.ptx.table import (
    ADDRESS,
    ANY,
    ORDERING,
    SHARED,
    TYPE,
    TYPES,
    WORD,
    Form,
    Slot,
    instruction,
)
from lorawave.emulators.lanes.values import I1, I32, U8, U32, Fault, Lanes, stack

_SPACE = rf"{ORDERING}\.(global|{SHARED}){ORDERING}"
_CACHING = r"(?:\.(?:nc|ca|cg|cs|cv|lu|wb|wt|L1::\w+|L2::\w+))*"
_LENGTH = r"(?:\.v([24]))?"


@instruction(rf"ld{_SPACE}{_CACHING}{_LENGTH}\.{TYPE}")
def _load(statement: Statement, space: str, vector: str | None, kind: str) -> Form:
    dtype, length = TYPES[kind], int(vector or 1)

    def run(team: Team, address: Lanes) -> Lanes:
        return team.load(space != "global", address, dtype, length, dtype.itemsize * length).T

    return Form(run, [ADDRESS], Slot(dtype, length))


@instruction(rf"st{_SPACE}{_CACHING}{_LENGTH}\.{TYPE}")
def _store(statement: Statement, space: str, vector: str | None, kind: str) -> Form:
    dtype, length = TYPES[kind], int(vector or 1)

    def run(team: Team, address: Lanes, elements: Sequence[Lanes]) -> None:
        team.store(space != "global", address, stack(team.size, elements), dtype.itemsize * length)

    return Form(run, [ADDRESS, Slot(dtype, length)])


@instruction(rf"red{_SPACE}\.add()\.(f32|f64|s32|u32|u64)()")
@instruction(rf"red{_SPACE}\.add\.noftz()\.(f16)(x2)?")
@instruction(rf"red{_SPACE}\.add\.noftz()\.(bf16)(x2)?", since=90)
@instruction(rf"red{_SPACE}\.add(?:\.noftz)?\.v([248])\.(f32|f16|bf16)(x2)?", since=90)
def _reduce(statement: Statement, space: str, vector: str, kind: str, paired: str | None) -> Form:
    dtype = TYPES[kind]

    def run(team: Team, address: Lanes, elements: Sequence[Lanes]) -> None:
        team.add(space != "global", address, stack(team.size, elements).view(dtype), False)

    return Form(run, [ADDRESS, Slot(I32 if paired else dtype, int(vector or 1))])


@instruction(rf"atom{_SPACE}\.add\.(f32|f64|s32|u32|u64)")
def _fetch_and_add(statement: Statement, space: str, kind: str) -> Form:
    def run(team: Team, address: Lanes, value: Lanes) -> Lanes:
        return team.add(space != "global", address, stack(team.size, [value]), True)[:, 0]

    return Form(run, [ADDRESS, Slot(TYPES[kind])], Slot(TYPES[kind]))


@instruction(rf"atom{_SPACE}\.inc\.u32")
def _fetch_and_increment(statement: Statement, space: str) -> Form:
    """The number that has reached `limit` is followed by 0."""

    def run(team: Team, address: Lanes, limit: Lanes) -> Lanes:
        if team.active.count > 1:
            raise Fault("the emulator knows atom.inc only for one thread at a time")
        found = team.load(space != "global", address, U32, 1, 4)[:, 0]
        following = np.where(found >= limit, 0, found + 1).astype(U32)
        team.store(space != "global", address, following[:, None], 4)
        return found

    return Form(run, [ADDRESS, Slot(U32)], Slot(U32))


@instruction(rf"cp\.async\.(ca|cg)\.{SHARED}\.global(?:\.L2::\d+B)?", since=80)
def _copy(statement: Statement, caching: str) -> Form:
    """The last operand is the number of bytes to read, or a predicate that says to read none."""

    def run(team: Team, to: Lanes, source: Lanes, nbytes: Lanes, valid: Lanes = None) -> None:
        workgroup, size = team.workgroup, team.uniform(nbytes, "the size of cp.async")
        if size not in ((16,) if caching == "cg" else (4, 8, 16)):
            raise Fault(f"cp.async.{caching} cannot copy {size} bytes")
        sources, counts = team.gather(source), team.gather(nbytes if valid is None else valid)
        counts = np.where(counts, 0, size) if counts.dtype == I1 else counts
        data = np.zeros((len(sources), size), U8)
        for count in set(counts.tolist()) - {0}:
            if not 0 < count <= size:
                raise Fault(f"cp.async of {size} bytes cannot read {count}")
            chosen = counts == count
            data[chosen, :count] = workgroup.memory.load(sources[chosen], count, size)
        team.copy_async(to, data)

    return Form(run, [ADDRESS, ADDRESS, WORD, ANY][: max(3, len(statement.operands))])
