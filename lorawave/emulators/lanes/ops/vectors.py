"""Ops that pack scalars into 1-D vectors and take them out again."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from iree.compiler import ir

from lorawave.emulators.lanes import values
from lorawave.emulators.lanes.ops.translator import Translator, rule
from lorawave.emulators.lanes.source import Variable, listed
from lorawave.emulators.lanes.values import I1, Fault, Lanes


def as_vector(out: Translator, x: Variable) -> str:
    """Code for `x`, with a scalar as a vector of one."""
    return x.code if x.length else f"team.spread({x})[:, None]"


def as_result(out: Translator, op: ir.Operation, vector: str) -> str:
    """The reverse of `as_vector`, if the op's result is a scalar."""
    return vector if out.type_of(op.results[0].type)[1] else f"{vector}[:, 0]"


def _position(op: ir.Operation, dynamic: Sequence[Variable]) -> int:
    position = list(op.attributes["static_position"])
    if dynamic or len(position) != 1:
        raise Fault(f"the emulator knows {op.name} only at one constant position")
    return position[0]


def _replace(vector: Lanes, start: int, part: Lanes) -> Lanes:
    result = vector.copy()
    result[:, start : start + part.shape[1]] = part
    return result


def _pick(a: Lanes, b: Lanes, columns: Sequence[int]) -> Lanes:
    return np.concatenate((a, b), 1).take(columns, 1)


@rule("vector.from_elements")
def _from_elements(out: Translator, op: ir.Operation, *elements: Variable) -> str:
    return out.call(values.stack, "team.size", listed(elements))


@rule("vector.to_elements")
def _to_elements(out: Translator, op: ir.Operation, vector: Variable) -> Sequence[str]:
    return [f"{vector}[:, {index}]" for index in range(len(op.results))]


@rule("vector.extract")
def _extract(out: Translator, op: ir.Operation, vector: Variable, *dynamic: Variable) -> str:
    return as_result(out, op, f"{vector}[:, {_position(op, dynamic)}, None]")


@rule("vector.insert")
def _insert(
    out: Translator, op: ir.Operation, x: Variable, vector: Variable, *dynamic: Variable
) -> str:
    return out.call(_replace, vector, _position(op, dynamic), as_vector(out, x))


@rule("vector.extract_strided_slice")
def _extract_slice(out: Translator, op: ir.Operation, vector: Variable) -> str:
    start = int(next(iter(op.attributes["offsets"])))
    return f"{vector}[:, {start}:{start + op.results[0].type.shape[0]}]"


@rule("vector.insert_strided_slice")
def _insert_slice(out: Translator, op: ir.Operation, part: Variable, vector: Variable) -> str:
    return out.call(_replace, vector, int(next(iter(op.attributes["offsets"]))), part)


@rule("vector.broadcast")
def _broadcast(out: Translator, op: ir.Operation, x: Variable) -> str:
    _, length = out.type_of(op.results[0].type)
    return out.call(np.full, f"(team.size, {length})", as_vector(out, x))


@rule("vector.shuffle")
def _shuffle(out: Translator, op: ir.Operation, a: Variable, b: Variable) -> str:
    return out.call(_pick, a, b, list(op.attributes["mask"]))


@rule("vector.interleave")
def _interleave(out: Translator, op: ir.Operation, a: Variable, b: Variable) -> str:
    length = a.length or 1
    return out.call(_pick, a, b, [i // 2 + i % 2 * length for i in range(2 * length)])


@rule("arith.bitcast", "vector.bitcast", "llvm.bitcast")
def _bitcast(out: Translator, op: ir.Operation, x: Variable) -> str:
    dtype, length = out.type_of(op.results[0].type)
    if length == x.length:
        return out.view(x, dtype)
    if I1 in (dtype, x.dtype):
        raise Fault("the emulator does not know bitcasts that pack or unpack i1")
    return as_result(out, op, out.call(values.reinterpret, as_vector(out, x), out.refer(dtype)))
