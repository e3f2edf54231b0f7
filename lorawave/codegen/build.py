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
from lorawave.passes import Show


class Source(NamedTuple):
    """What the back end hands to IREE."""

    entries: tuple[abi.Entry, ...]
    text: str
    location: Location


class Binary(NamedTuple):
    """`code` holds each GPU variant's code object, and `stages` those that IREE makes."""

    vmfb: bytes
    entries: tuple[abi.Entry, ...]
    code: dict[str, bytes]
    stages: dict[str, str]


def emit(
    program: Program,
    variants: Sequence[abi.Specialization],
    target: Target,
    show: Show = lambda _: None,
) -> Source:
    """Runs the back end on each variant."""
    functions: list[abi.Function] = []
    for number, spec in enumerate(variants):
        symbol = f"lw_{re.sub('[^A-Za-z0-9]+', '_', program.name)[:64]}_v{number}"
        if isinstance(target, CpuTarget):
            functions.append(cpu.generate(specialized(program, spec), spec, target, symbol, show))
        else:
            functions.append(gpu.generate(specialized(program, spec), spec, target, symbol, show))
    entries = tuple(function.entry for function in functions)
    return Source(entries, module(program, functions, target), program.location)


def stages(program: Program, spec: abi.Specialization, target: Target) -> dict[str, str]:
    """Those before IREE's. Printing them would slow every compile, so this runs them again."""
    texts = {"graph": str(program)}
    source = emit(program, [spec], target, lambda new: texts.update({k: str(new[k]) for k in new}))
    return texts | {"emitted": source.text}


def listing(source: str, symbol: str, target: Target, where: Location) -> str:
    """The assembly that `finish` leaves out for a CPU."""
    output = toolchain.compile_module(source, [symbol], target, where, whole=False, listing=True)
    return output.assembly[symbol]


def finish(source: Source, target: Target) -> Binary:
    symbols = [entry.symbol for entry in source.entries]
    saved = source.entries[0].specialization.contiguous
    output = toolchain.compile_module(source.text, symbols, target, source.location, whole=saved)
    texts = {"mlir": output.mlir, "asm": "\n".join(output.assembly.values())}
    entries = tuple(
        dataclasses.replace(
            entry, resources=entry.resources | reported(output.assembly.get(entry.symbol, ""))
        )
        for entry in source.entries
        if entry.symbol in output.mlir  # If the first variant fits every call, the second is dead.
    )
    return Binary(output.vmfb, entries, output.code, texts)
