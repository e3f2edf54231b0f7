"""Ops that reach beyond a thread's registers: arguments, memory, other lanes, inline PTX."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np
from iree.compiler import ir

from lorawave.emulators.lanes import ptx
from lorawave.emulators.lanes.machine.matrix import AMD
from lorawave.emulators.lanes.machine.team import Team
from lorawave.emulators.lanes.ops.translator import (
    Translator,
    attribute,
    location_of,
    parse_type,
    rule,
)
from lorawave.emulators.lanes.ops.vectors import as_result, as_vector
from lorawave.emulators.lanes.source import Variable
from lorawave.emulators.lanes.values import BF16, F16, F32, I32, I64, DType, Fault, Lanes, from_bits

_ATOMIC_ADD, _ATOMIC_FADD = 1, 11  # of LLVM's AtomicBinOp


def _argument(given: Sequence[int], index: int, dtype: DType, kind: str) -> Lanes:
    if index >= len(given):
        raise Fault(f"the kernel reads {kind} {index}, but was launched with {len(given)}")
    return from_bits(int(given[index]), dtype)


@rule("hal.interface.binding.subspan")
def _binding(out: Translator, op: ir.Operation, *offset: Variable) -> str:
    out.blame(op)
    index, bindings = op.attributes["binding"].value, "team.workgroup.launch.bindings"
    address = out.call(_argument, bindings, index, out.refer(I64), "'binding'")
    return f"{address} + {offset[0]}" if offset else address


@rule("hal.interface.constant.load")
def _push_constant(out: Translator, op: ir.Operation) -> str:
    out.blame(op)
    index, constants = op.attributes["ordinal"].value, "team.workgroup.launch.constants"
    return out.call(_argument, constants, index, out.refer(out.result_dtype(op)), "'constant'")


@rule("hal.interface.workgroup.id")
def _workgroup_id(out: Translator, op: ir.Operation) -> str:
    return out.call(np.int64, 0 if op.attributes["dimension"].value else "team.workgroup.number")


@rule("hal.interface.workgroup.count")
def _workgroup_count(out: Translator, op: ir.Operation) -> str:
    dimension = op.attributes["dimension"].value
    return out.call(np.int64, 1 if dimension else "team.workgroup.launch.workgroups")


@rule("gpu.thread_id")
def _thread_id(out: Translator, op: ir.Operation) -> str:
    along_x = re.search(r"\bx>", str(op.attributes["dimension"]))
    return "team.threads" if along_x else out.refer(np.int64(0))


@rule("memref.alloc")
def _allocate(out: Translator, op: ir.Operation, *sizes: Variable) -> str:
    kind = re.fullmatch(r"memref<(\d+)xi8, #gpu.address_space<workgroup>>", str(op.result.type))
    if kind is None or out.shared_bytes:
        raise Fault("the emulator knows only one allocation, of bytes in workgroup memory")
    out.shared_bytes = int(kind[1])
    return f"{out.refer(np.int64(out.shared_base))} + team.workgroup.shared.window"


@rule("memref.extract_aligned_pointer_as_index", "memref.assume_alignment")
def _address_of(out: Translator, op: ir.Operation, memref: Variable) -> str:
    return memref.code


@rule("llvm.getelementptr")
def _offset(out: Translator, op: ir.Operation, pointer: Variable, *dynamic: Variable) -> str:
    indices = list(op.attributes["rawConstantIndices"])
    if len(indices) != 1:
        raise Fault("the emulator knows llvm.getelementptr only with one index")
    size = Variable("", *out.type_of(op.attributes["elem_type"].value)).nbytes
    if not dynamic:
        return f"{pointer} + {out.refer(from_bits(indices[0] * size, pointer.dtype))}"
    return f"{pointer} + {out.astype(dynamic[0], pointer.dtype)}" + f" * {size}" * (size > 1)


def _is_shared(pointer: Variable) -> bool:
    return pointer.dtype == I32


def _alignment(op: ir.Operation, value: Variable) -> int:
    stated = attribute(op, "alignment")
    return 1 << (value.nbytes - 1).bit_length() if stated is None else stated.value


@rule("llvm.load")
def _load(out: Translator, op: ir.Operation, pointer: Variable) -> str:
    out.blame(op)
    value = Variable("", *out.type_of(op.result.type))
    shape = out.refer(value.dtype), value.length or 1, _alignment(op, value)
    return as_result(out, op, out.call(Team.load, "team", _is_shared(pointer), pointer, *shape))


@rule("llvm.store")
def _store(out: Translator, op: ir.Operation, value: Variable, pointer: Variable) -> None:
    out.blame(op)
    data = as_vector(out, value), _alignment(op, value)
    out.line(out.call(Team.store, "team", _is_shared(pointer), pointer, *data))


@rule("llvm.atomicrmw")
def _atomic(out: Translator, op: ir.Operation, pointer: Variable, value: Variable) -> str:
    if op.attributes["bin_op"].value not in (_ATOMIC_ADD, _ATOMIC_FADD):
        raise Fault("the emulator knows llvm.atomicrmw only with add and fadd")
    out.blame(op)
    data = as_vector(out, value), any(True for _ in op.result.uses)
    return as_result(out, op, out.call(Team.add, "team", _is_shared(pointer), pointer, *data))


@rule("gpu.barrier", "amdgpu.lds_barrier")
def _barrier(out: Translator, op: ir.Operation) -> None:
    if "workgroup" not in str(attribute(op, "scope", "workgroup")):
        raise Fault("the emulator knows gpu.barrier only for the whole workgroup")
    out.blame(op)
    out.line("yield from team.workgroup.barriers.sync(team)")


@rule("amdgpu.sched_barrier", "rocdl.sched.barrier", "rocdl.sched.group.barrier", "rocdl.s.setprio")
def _scheduling_hint(out: Translator, op: ir.Operation) -> None:
    pass


def _shuffle_lanes(team: Team, value: Lanes, source: Lanes, width: Lanes) -> tuple[Lanes, Lanes]:
    valid = (source >= 0) & (source < np.minimum(width, team.wave_size))
    return team.shuffle(value, np.where(valid, source, team.lane)), valid


@rule("gpu.shuffle")
def _shuffle(
    out: Translator, op: ir.Operation, value: Variable, offset: Variable, width: Variable
) -> Sequence[str]:
    mode = re.findall(r"\w+", str(op.attributes["mode"]))[-1]
    source = {"xor": "team.lane ^ ", "up": "team.lane - ", "down": "team.lane + ", "idx": ""}[mode]
    out.blame(op)
    both = out.let(out.call(_shuffle_lanes, "team", value, f"{source}{offset}", width))
    return f"{both}[0]", f"{both}[1]"


@rule("amdgpu.mfma", "amdgpu.wmma")
def _amd_matrix(out: Translator, op: ir.Operation, a: Variable, b: Variable, c: Variable) -> str:
    shape = "x".join(str(op.attributes[axis].value) for axis in "mnk")
    name = f"{op.name.removeprefix('amdgpu.')} {shape}"
    instruction = AMD.get(out.arch, {}).get(name)
    if instruction is None:
        raise Fault(f"{out.arch} has no {name} that the emulator knows")
    operands, results = instruction.a.elements, instruction.d.elements
    lengths_fit = (a.length, b.length, c.length) == (operands, operands, results)
    if not lengths_fit or a.dtype not in (F16, BF16) or b.dtype != a.dtype or c.dtype != F32:
        raise Fault(
            f"{name} on {out.arch} takes {operands} 16-bit floats of each operand "
            f"and {results} of f32"
        )
    out.blame(op)
    return out.call(instruction, "team", a, b, c)


@rule("llvm.inline_asm")
def _inline_asm(out: Translator, op: ir.Operation, *inputs: Variable) -> str | None:
    kind = str(op.results[0].type) if len(op.results) else ""
    struct = re.fullmatch(r"!llvm\.struct<\((.*)\)>", kind)
    types = struct[1].split(", ") if struct else [kind] * bool(kind)
    outputs = [parse_type(text) for text in types]
    asm = ptx.InlineAsm(out, out.arch, op.attributes["constraints"].value, outputs, inputs)
    results = asm.translate(op.attributes["asm_string"].value, lambda: location_of(op))
    out.warp_groups_diverge |= asm.per_warp_group
    if struct:
        out.fields[op.result] = results
        return "None"
    return results[0] if results else None


@rule("llvm.extractvalue")
def _field(out: Translator, op: ir.Operation, struct: Variable) -> str:
    if op.operands[0] not in out.fields:
        raise Fault("the emulator knows structs only as the results of inline assembly")
    return out.fields[op.operands[0]][op.attributes["position"][0]]
