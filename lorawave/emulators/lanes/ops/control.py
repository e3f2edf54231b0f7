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


def _named(out: Translator, block: ir.Block) -> list[str]:
    names = [out.fresh() for _ in block.arguments]
    for argument, name in zip(block.arguments, names):
        out.define(argument, name)
    return names


@rule("scf.for")
def _for(out: Translator, op: ir.Operation, *operands: Variable) -> Sequence[str]:
    if attribute(op, "unsignedCmp") is not None:
        raise Fault("the emulator does not know unsigned loops")
    body = op.regions[0].blocks[0]
    index, *carried = _named(out, body)
    out.assign(carried, operands[3:])
    out.blame(op)
    with out.block(f"for {index} in {out.call(_trips, 'team', *operands[:3])}"):
        out.assign(carried, out.block_of(body))
    return carried


@rule("scf.while")
def _while(out: Translator, op: ir.Operation, *inits: Variable) -> Sequence[str]:
    before, after = (region.blocks[0] for region in op.regions)
    carried, passed = _named(out, before), _named(out, after)
    out.assign(carried, inits)
    with out.block("while True"):
        again, *values = out.block_of(before)
        out.assign(passed, values)
        out.blame(op)
        with out.block(f"if not team.uniform({again}, 'the condition of a loop')"):
            out.line("break")
        out.assign(carried, out.block_of(after))
    return passed


@rule("scf.if")
def _if(out: Translator, op: ir.Operation, condition: Variable) -> Sequence[str]:
    def side(index: int) -> list[Variable]:
        blocks = op.regions[index].blocks
        return out.block_of(blocks[0]) if len(blocks) else []

    return out.branch(condition.code, lambda: side(0), lambda: side(1))
