"""Shuffles, barriers, mbarriers, fences, and the groups in which asynchronous work completes."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from lorawave.emulators.lanes.machine.team import Team
from lorawave.emulators.lanes.machine.threads import Wait
from lorawave.emulators.lanes.ptx.syntax import Address, Statement
from lorawave.emulators.lanes.ptx.table import (
    ADDRESS,
    ANY,
    ORDERING,
    SHARED,
    WORD,
    Form,
    Slot,
    instruction,
)
from lorawave.emulators.lanes.values import I1, I32, U32, Fault, Lanes

_MBARRIER = rf"{ORDERING}\.{SHARED}\.b64"
_ZERO, _ONE = np.int32(0), np.int32(1)


def _converge(team: Team, members: Lanes) -> None:
    """Checks that the lanes named by a member mask are the ones that have come."""
    if team.uniform(members, "the member mask") == -1:
        team.require_whole_waves("warp-wide instruction")


@instruction(r"shfl\.sync\.(bfly|idx|up|down)\.b32")
def _shuffle(statement: Statement, mode: str) -> Form:
    def run(team: Team, value: Lanes, offset: Lanes, limits: Lanes, members: Lanes) -> Lanes:
        _converge(team, members)
        lane, offset, segment = team.lane, offset & 31, limits >> 8 & 31
        first = lane & segment
        bound = first | limits & 31 & ~segment
        if mode == "up":
            source = lane - offset
            return team.shuffle(value, np.where(source >= bound, source, lane))
        if mode == "idx":
            source = first | offset & ~segment
        else:
            source = lane ^ offset if mode == "bfly" else lane + offset
        return team.shuffle(value, np.where(source <= bound, source, lane))

    return Form(run, [WORD] * 4, WORD)


@instruction(r"vote\.sync\.ballot\.b32")
def _ballot(statement: Statement) -> Form:
    def run(team: Team, test: Lanes, members: Lanes) -> Lanes:
        _converge(team, members)
        bits = np.broadcast_to(test, team.size).astype(U32) << team.lane.astype(U32)
        return np.bitwise_or.reduce(bits.reshape(-1, 32), axis=1).repeat(32).astype(I32)

    return Form(run, [Slot(I1), WORD], WORD)


@instruction(r"elect\.sync", since=90)
def _elect(statement: Statement) -> Form:
    def run(team: Team, members: Lanes) -> Lanes:
        _converge(team, members)
        return team.lane == 0

    return Form(run, [WORD], Slot(I1))


@instruction(r"bar\.warp\.sync")
def _warp_barrier(statement: Statement) -> Form:
    return Form(_converge, [WORD])


@instruction(r"bar(?:rier)?(?:\.cta)?\.sync(?:\.aligned)?")
def _barrier(statement: Statement) -> Form:
    def run(team: Team, name: Lanes, count: Lanes = None) -> Iterator[Wait]:
        expected = None if count is None else team.uniform(count, "a barrier's thread count")
        return team.workgroup.barriers.sync(team, team.uniform(name, "a barrier's id"), expected)

    counted = len(statement.operands) > 1
    return Form(run, [WORD] * (1 + counted), waits=True, per_warp_group=counted)


@instruction(r"bar(?:rier)?(?:\.cta)?\.arrive(?:\.aligned)?")
def _barrier_arrive(statement: Statement) -> Form:
    def run(team: Team, name: Lanes, count: Lanes) -> None:
        expected = team.uniform(count, "a barrier's thread count")
        team.workgroup.barriers.arrive(team, team.uniform(name, "a barrier's id"), expected)

    return Form(run, [WORD, WORD], per_warp_group=True)


@instruction(rf"mbarrier\.init{_MBARRIER}", since=80)
def _mbarrier_init(statement: Statement) -> Form:
    def run(team: Team, address: Lanes, count: Lanes) -> None:
        team.workgroup.barriers.initialize(team, address, count)

    return Form(run, [ADDRESS, WORD], per_warp_group=True)


def _signal(team: Team, address: Lanes, arrivals: Lanes = _ONE, nbytes: Lanes = _ZERO) -> None:
    team.workgroup.barriers.signal(team, address, arrivals, nbytes, None)


def _arrive_anywhere(team: Team, address: Lanes) -> None:
    team.workgroup.barriers.signal(team, address, _ONE, _ZERO, team.workgroup.cluster.owner)


@instruction(rf"mbarrier\.arrive(){_MBARRIER}", since=80)
@instruction(rf"mbarrier\.arrive(\.expect_tx){_MBARRIER}", since=90)
def _mbarrier_arrive(statement: Statement, expects: str) -> Form:
    if statement.operands[:1] != (("_",),):
        raise Fault("the emulator knows mbarrier.arrive only with `_` for its result")
    if "shared::cluster" in statement.opcode:
        return Form(_arrive_anywhere, [ADDRESS], ANY)
    if expects:
        return Form(lambda team, at, nbytes: _signal(team, at, _ONE, nbytes), [ADDRESS, WORD], ANY)
    return Form(_signal, [ADDRESS, WORD][: max(1, len(statement.operands) - 1)], ANY)


@instruction(rf"mbarrier\.expect_tx{_MBARRIER}", since=90)
def _mbarrier_expect(statement: Statement) -> Form:
    return Form(lambda team, at, nbytes: _signal(team, at, _ZERO, nbytes), [ADDRESS, WORD])


@instruction(rf"mbarrier\.wait\.parity{_MBARRIER}", since=90)
def _mbarrier_wait(statement: Statement) -> Form:
    """The parser's name for a loop around `mbarrier.try_wait.parity`."""

    def run(team: Team, address: Lanes, parity: Lanes) -> Iterator[Wait]:
        return team.workgroup.barriers.wait(team, address, parity)

    return Form(run, [ADDRESS, WORD], waits=True)


def _queue(opcode: str) -> str:
    return "wgmma" if opcode.startswith("wgmma") else "bulk" if ".bulk." in opcode else "copy"


@instruction(r"cp\.async\.commit_group", since=80)
@instruction(r"cp\.async\.bulk\.commit_group|wgmma\.commit_group\.sync\.aligned", since=90)
def _commit(statement: Statement) -> Form:
    queue = _queue(statement.opcode)
    return Form(lambda team: team.queues[queue].commit(team.active))


@instruction(r"cp\.async\.wait_group", since=80)
@instruction(r"cp\.async\.bulk\.wait_group(?:\.read)?", since=90)
@instruction(r"wgmma\.wait_group\.sync\.aligned", since=90)
def _wait_group(statement: Statement) -> Form:
    queue = _queue(statement.opcode)

    def run(team: Team, allowed: Lanes) -> None:
        team.queues[queue].wait(team.active, team.uniform(allowed, "the number of groups"))

    return Form(run, [WORD])


@instruction(r"cp\.async\.wait_all", since=80)
def _wait_all(statement: Statement) -> Form:
    def run(team: Team) -> None:
        team.queues["copy"].commit(team.active)
        team.queues["copy"].wait(team.active, 0)

    return Form(run)


@instruction(r"fence(?:\.sc|\.acq_rel)?\.(?:cta|gpu|sys)|membar\.\w+|prefetch\.global\S*")
@instruction(r"griddepcontrol\.(?:wait|launch_dependents)", since=90)
@instruction(r"fence\.(?:proxy|mbarrier_init)\S*|prefetch\.tensormap", since=90)
@instruction(r"wgmma\.fence\.sync\.aligned|setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32", since=90)
def _no_effect(statement: Statement) -> Form:
    inputs = [ADDRESS if isinstance(operand, Address) else ANY for operand in statement.operands]
    return Form(lambda *_: None, inputs, pure=True)
