"""Has IREE's tools clean and compile emitted MLIR, each in a process of its own."""

from __future__ import annotations

import os
import re
import shlex
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

from lorawave.codegen import jobs
from lorawave.codegen.targets import CpuTarget, Target
from lorawave.dsl.errors import CompilerError, Location

CLEAN_UP = "builtin.module(canonicalize,cse,symbol-dce)"

# Those of IREE's passes that find something to do in our MLIR, by the name of IREE's device.
# The machine code is that of the whole pipeline, which takes three times as long.
_CONTROL_FLOW = "convert-scf-to-cf,canonicalize,cse"
_GPU = (
    "gpu-eliminate-barriers,iree-llvmgpu-vector-lowering,"
    "iree-codegen-propagate-dispatch-size-bounds,"
    "iree-util-optimize-int-arithmetic{index-is-i64=true narrow-to-i32=true},cse,"
    f"iree-loop-invariant-code-motion,iree-codegen-math-transform,{_CONTROL_FLOW}"
)
_TO_LLVM = {
    "cuda": f"func.func({_GPU}),strip-debuginfo,iree-convert-to-nvvm",
    "hip": (
        f"func.func({_GPU},iree-llvmgpu-group-global-loads),strip-debuginfo,"
        "iree-convert-to-rocdl,llvm.func(iree-rocdl-annotate-kernel-for-translation)"
    ),
    "local": (
        "func.func(iree-codegen-math-transform,iree-llvmcpu-assign-workgroup-local-memory,"
        f"{_CONTROL_FLOW},iree-codegen-emulate-narrow-type,canonicalize,cse),"
        "iree-convert-to-llvm,reconcile-unrealized-casts,canonicalize,cse,"
        "llvm.func(iree-codegen-add-fast-math-flags)"
    ),
}
VMFB, _ASSEMBLY, _CODE = "kernel.vmfb", (".ptx", ".rocmasm", ".s"), (".ptx", ".hsaco")


class Output(NamedTuple):
    """The cleaned `mlir`, and by symbol `assembly` and the `code` that a GPU's driver loads."""

    mlir: str
    vmfb: bytes
    assembly: dict[str, str]
    code: dict[str, bytes]


class _Step(NamedTuple):
    """A tool with its options, which makes the file `result` from the previous step's."""

    command: list[str]
    result: str


_CLEAN = _Step(["iree-opt", f"--pass-pipeline={CLEAN_UP}", "--mlir-print-debuginfo"], "clean.mlir")


def flags(target: Target) -> list[str]:
    if isinstance(target, CpuTarget):
        return [
            "--iree-hal-target-device=local",
            "--iree-hal-local-target-device-backends=llvm-cpu",
            "--iree-llvmcpu-target-cpu=host",
        ]
    if target.driver == "cuda":
        return [
            f"--iree-cuda-target={target.arch}",
            f"--iree-cuda-target-features={target.features}",
        ]
    if target.described:
        return []
    return ["--iree-hal-target-device=hip", f"--iree-rocm-target={target.name}"]


def clean(source: str, where: Location) -> str:
    return _run([_CLEAN], source.encode(), where)[_CLEAN.result].decode()


def compile_module(
    source: str,
    symbols: Sequence[str],
    target: Target,
    where: Location,
    *,
    whole: bool,
    listing: bool = False,
) -> Output:
    """A host function over tensors needs IREE's `whole` pipeline. Without it a GPU has no vmfb.

    A CPU has assembly only with `listing`, as LLVM generates the code a second time for it.
    """
    files = _run([_CLEAN, *_steps(target, whole, listing)], source.encode(), where)

    def dumped(*suffixes: str) -> dict[str, bytes]:
        names = [name for name in files if name.endswith(suffixes)]
        return {symbol: files[name] for symbol in symbols for name in names if symbol in name}

    assembly = {symbol: text.decode() for symbol, text in dumped(*_ASSEMBLY).items()}
    return Output(files[_CLEAN.result].decode(), files.get(VMFB, b""), assembly, dumped(*_CODE))


def run(
    commands: list[list[str]], given: dict[str, bytes], wanted: tuple[str, ...]
) -> jobs.Outcome:
    """As `jobs.run`, but the PTX that they dump is mended, and so is that in a `.vmfb`."""
    outcome = jobs.run(commands, given, (*wanted, ".ptx"))
    files, own = outcome.files, dict[str, bytes]()
    for name in (x for x in files if x.endswith(".ptx")):
        faulty, files[name] = files[name], _spell_out_negations(files[name])
        if faulty != files[name] and (symbol := re.search(rb"\.entry (lw_\w+)", faulty)):
            own[f"{symbol[1].decode()}.ptx"] = files[name]
    if outcome.failed is not None or not own or VMFB not in files:
        return outcome
    last = [*commands[-1], "--iree-hal-substitute-executable-objects-from=."]
    again = jobs.run([*commands[:-1], last], given | own, (VMFB,))
    return again._replace(files=files | again.files)


def _spell_out_negations(ptx: bytes) -> bytes:
    """ptxas 13.0 loses the sign when it fuses `max(max(a, -b), c)` into one instruction.

    LLVM itself makes such chains of a mask's comparisons, so only its output can be mended.
    """
    compared = b" ".join(re.findall(rb"\b(?:min|max)\.[su]32\s[^;]*", ptx))
    operands = set(re.findall(rb"%r\d+", compared))

    def spelled(neg: re.Match[bytes]) -> bytes:
        return neg.expand(rb"not.b32 \1, \2; add.s32 \1, \1, 1;") if neg[1] in operands else neg[0]

    return re.sub(rb"\bneg\.s32\s+(%r\d+), (%r\d+);", spelled, ptx)


def _steps(target: Target, whole: bool, listing: bool) -> list[_Step]:
    device = "local" if isinstance(target, CpuTarget) else target.driver
    dumps = ["binaries", *["intermediates"] * (device == "hip" or listing)]
    compiler = ["iree-compile", "--iree-hal-link-executables=false", *flags(target)]
    compiler += [f"--iree-hal-dump-executable-{what}-to=." for what in dumps]
    if whole:
        return [_Step(compiler, VMFB)]
    passes = (
        "hal.executable.variant(iree-codegen-create-dispatch-config,"
        f"builtin.module(iree-codegen-reconcile-translation-info,{_TO_LLVM[device]}),"
        "iree-codegen-propagate-dispatch-config)"
    )
    if device != "local":
        paths = " ".join(f"dump-{what}-path=." for what in dumps)
        passes += f",iree-hal-serialize-all-executables{{{paths}}}"
    described = not isinstance(target, CpuTarget) and target.described
    devices = "" if described else f"{{target-devices={device}}}"
    pipeline = (
        f"--pass-pipeline=builtin.module(iree-hal-device-assignment-pipeline{devices},"
        f"iree-hal-materialize-interfaces,hal.executable({passes}))"
    )
    lower = ["iree-opt", pipeline, "--verify-each=false", "--emit-bytecode", *flags(target)]
    finish = _Step([*compiler, "--compile-from=executable-targets", "--verify=false"], VMFB)
    return [_Step(lower, "lowered.mlir"), *([finish] if device == "local" else [])]


def command(tool: str, *options: str) -> list[str]:
    """One of IREE's tools, for `run`."""
    from iree.compiler.tools.binaries import find_tool  # A warm cache needs no compiler.

    path, linker = (os.path.abspath(find_tool(name)) for name in (tool, "iree-lld"))
    # IREE hands the linker's path to a shell, unquoted.
    return [path, f"--iree-llvmcpu-embedded-linker-path={shlex.quote(linker)}", *options]


def _run(steps: list[_Step], source: bytes, where: Location) -> dict[str, bytes]:
    inputs = ["emitted.mlir", *(step.result for step in steps)]
    commands = [
        command(*step.command, "--mlir-disable-threading", given, "-o", step.result)
        for step, given in zip(steps, inputs)
    ]
    wanted = ".mlir", VMFB, *_ASSEMBLY, *_CODE
    failed, log, files = run(commands, {inputs[0]: source}, wanted)
    if failed is None:
        return files
    with tempfile.NamedTemporaryFile(prefix="lorawave-", suffix=".mlir", delete=False) as file:
        file.write(files.get(inputs[failed], source))
    excerpt = "\n".join(line[:200] for line in log.strip().splitlines()[:4])
    repeat = shlex.join([*steps[failed].command, file.name, "-o", os.devnull])
    raise CompilerError(
        f"IREE failed. This is a bug in lorawave.\n{excerpt}\nTo repeat it: {repeat}", where
    )
