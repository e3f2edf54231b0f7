"""Loops and branches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from iree.compiler import ir

from lorawave.emulators.lanes.machine.team import Team
from lorawave.emulators.lanes.ops.translator import Translator, attribute, rule
from lorawave.emulators.lanes.source import Variable
from lorawave.emulators.lanes.values import Fault, Lanes


def _trips(team: Team, *bounds: Lanes) -> Iterator[Lanes]:
    start, stop, step = (team.uniform(bound, "a loop bound") for bound in bounds)
    if step <= 0:
        raise Fault(f"a loop's step must be positive, not {step}")
    return map(bounds[0].dtype.type, range(start, stop, step))


@rule("scf.for")
def _for(out: Translator, op: ir.Operation, *operands: Variable) -> Sequence[str]:
    if attribute(op, "unsignedCmp") is not None:
        raise Fault("the emulator does not know unsigned loops")
    body = op.regions[0].blocks[0]
    index, *carried = names = [out.fresh() for _ in body.arguments]
    for argument, name in zip(body.arguments, names):
        out.define(argument, name)
    out.assign(carried, operands[3:])
    out.blame(op)
    with out.block(f"for {index} in {out.call(_trips, 'team', *operands[:3])}"):
        out.assign(carried, out.block_of(body))
    return carried


@rule("scf.if")
def _if(out: Translator, op: ir.Operation, condition: Variable) -> Sequence[str]:
    def side(index: int) -> list[Variable]:
        blocks = op.regions[index].blocks
        return out.block_of(blocks[0]) if len(blocks) else []

    return out.branch(condition.code, lambda: side(0), lambda: side(1))
