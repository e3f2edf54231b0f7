"""AMD's buffer instructions, after its ISA guides and LLVM's guide to the intrinsics.

A raw buffer is an address and a size. An offset beyond that size reads zeros.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from iree.compiler import ir

from lorawave.emulators.lanes.machine.team import Team
from lorawave.emulators.lanes.ops.translator import Translator, rule
from lorawave.emulators.lanes.ops.vectors import as_result
from lorawave.emulators.lanes.source import Variable
from lorawave.emulators.lanes.values import U8, U32, DType, Fault, Lanes

_FORMAT = 7 << 12 | 4 << 15  # Any but 0 would do.
_RDNA_RAW = 1 << 24 | 3 << 28  # A reserved bit, and the range check that goes by the offset alone.
_VMCNT = 0xC00F  # The bits of CDNA's `s_waitcnt` that count global accesses.


class _Buffer(NamedTuple):
    address: int
    nbytes: int

    def read(self, team: Team, size: int, offset: Lanes, unchecked: Lanes) -> Lanes:
        offsets = team.gather(offset).view(U32).astype(np.int64)
        inside, data = offsets + size <= self.nbytes, np.zeros((len(offsets), size), U8)
        start = self.address + team.uniform(unchecked, "a buffer's scalar offset")
        data[inside] = team.workgroup.memory.load(start + offsets[inside], size, size)
        return data


def _describe(team: Team, wanted: int, *fields: Lanes) -> _Buffer:
    address, stride, nbytes, flags = (team.uniform(x, "a buffer's descriptor") for x in fields)
    if stride or flags != wanted:
        raise Fault(f"a raw buffer has no stride and the flags {wanted:#x}, not {flags:#x}")
    return _Buffer(address, nbytes)


@rule("llvm.amdgcn.make.buffer.rsrc")
def _make(out: Translator, op: ir.Operation, *fields: Variable) -> str:
    out.blame(op)
    return out.call(_describe, "team", _FORMAT | _RDNA_RAW * (out.wave_size == 32), *fields)


def _read(team: Team, buffer: _Buffer, dtype: DType, size: int, *offsets: Lanes) -> Lanes:
    return team.scatter(buffer.read(team, size, *offsets).view(dtype))


@rule("llvm.amdgcn.raw.ptr.buffer.load")
def _load(out: Translator, op: ir.Operation, buffer: Variable, *rest: Variable) -> str:
    out.blame(op)
    value = Variable("", *out.type_of(op.result.type))
    found = out.call(_read, "team", buffer, out.refer(value.dtype), value.nbytes, *rest[:2])
    return as_result(out, op, found)


def _copy(team: Team, buffer: _Buffer, to: Lanes, size: Lanes, *offsets: Lanes) -> None:
    team.require_whole_waves("a load to shared memory")
    starts = team.gather(to).reshape(-1, team.wave_size)
    if size != 16 or offsets[2] or (starts != starts[:, :1]).any():
        raise Fault("a wave's lanes load 16 bytes each to one address, with no immediate offset")
    team.copy_async(to + 16 * team.lane, buffer.read(team, 16, *offsets[:2]))


@rule("llvm.amdgcn.raw.ptr.buffer.load.async.lds")
def _load_to_shared(out: Translator, op: ir.Operation, *operands: Variable) -> None:
    if out.arch != "gfx950":
        raise Fault(f"{out.arch} cannot load 16 bytes straight to shared memory")
    out.blame(op)
    out.line(out.call(_copy, "team", *operands))


def _wait(team: Team, counters: Lanes) -> None:
    if not counters & _VMCNT:  # Any other count promises nothing here.
        team.queues["copy"].commit(team.active)
        team.queues["copy"].wait(team.active, 0)


@rule("llvm.amdgcn.s.waitcnt")
def _wait_for_counters(out: Translator, op: ir.Operation, counters: Variable) -> None:
    out.line(out.call(_wait, "team", counters))
