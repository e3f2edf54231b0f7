"""The whole pipeline, from a traced program to a `.vmfb`."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

from lorawave.codegen import abi, cpu, gpu
from lorawave.codegen.mlir import toolchain
from lorawave.codegen.mlir.module import module
from lorawave.codegen.resources import reported
from lorawave.codegen.targets import CpuTarget, Target
from lorawave.codegen.tiling import specialized
from lorawave.dsl.errors import Location
from lorawave.dsl.graph import Program


class Source(NamedTuple):
    """What the back end hands to IREE: the last of the `stages`."""

    entries: tuple[abi.Entry, ...]
    stages: dict[str, str]
    location: Location


class Binary(NamedTuple):
    """`code` holds each GPU variant's code object. `stages` shows the first variant's graphs."""

    vmfb: bytes
    entries: tuple[abi.Entry, ...]
    code: dict[str, bytes]
    stages: dict[str, str]


def generate(
    program: Program, variants: Sequence[abi.Specialization], target: Target, stages: dict[str, str]
) -> list[abi.Function]:
    """Runs the back end on each variant, and adds the first one's graphs to `stages`."""
    functions: list[abi.Function] = []
    for number, spec in enumerate(variants):
        symbol = f"lw_{re.sub('[^A-Za-z0-9]+', '_', program.name)[:64]}_v{number}"
        graphs = {} if functions else stages
        if isinstance(target, CpuTarget):
            functions.append(cpu.generate(specialized(program, spec), spec, target, symbol, graphs))
        else:
            functions.append(gpu.generate(specialized(program, spec), spec, target, symbol, graphs))
    return functions


def emit(program: Program, variants: Sequence[abi.Specialization], target: Target) -> Source:
    stages = {"graph": str(program)}
    functions = generate(program, variants, target, stages)
    stages["emitted"] = module(program, functions, target)
    return Source(tuple(function.entry for function in functions), stages, program.location)


def listing(source: str, symbol: str, target: Target, where: Location) -> str:
    """The assembly that `finish` leaves out for a CPU."""
    output = toolchain.compile_module(source, [symbol], target, where, whole=False, listing=True)
    return output.assembly[symbol]


def finish(source: Source, target: Target) -> Binary:
    symbols = [entry.symbol for entry in source.entries]
    saved = source.entries[0].specialization.contiguous
    output = toolchain.compile_module(
        source.stages["emitted"], symbols, target, source.location, whole=saved
    )
    stages = source.stages | {"mlir": output.mlir, "asm": "\n".join(output.assembly.values())}
    entries = tuple(
        dataclasses.replace(
            entry, resources=entry.resources | reported(output.assembly.get(entry.symbol, ""))
        )
        for entry in source.entries
        if entry.symbol in output.mlir  # If the first variant fits every call, the second is dead.
    )
    return Binary(output.vmfb, entries, output.code, stages)
