"""Has IREE's tools clean and compile emitted MLIR, each in a process of its own."""

from __future__ import annotations

import contextlib
import errno
import os
import shlex
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import NamedTuple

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
_RESULT = "result"
_DUMPS = [f"--iree-hal-dump-executable-{what}-to=." for what in ("binaries", "intermediates")]


class Output(NamedTuple):
    """By symbol: `assembly` as text, and for a GPU the `code` that its driver loads."""

    vmfb: bytes
    assembly: dict[str, str]
    code: dict[str, bytes]


def clean(source: str, where: Location) -> str:
    command = ["iree-opt", f"--pass-pipeline={CLEAN_UP}", "--mlir-print-debuginfo"]
    return _tool(command, source.encode(), where)[_RESULT].decode()


def flags(target: Target) -> list[str]:
    if isinstance(target, CpuTarget):
        return [
            "--iree-hal-target-device=local",
            "--iree-hal-local-target-device-backends=llvm-cpu",
            "--iree-llvmcpu-target-cpu=host",
        ]
    if target.driver == "cuda":
        return [f"--iree-cuda-target={target.name}", "--iree-cuda-target-features=+ptx86"]
    return ["--iree-hal-target-device=hip", f"--iree-rocm-target={target.name}"]


def compile_module(source: str, symbols: Sequence[str], target: Target, where: Location) -> Output:
    """Through IREE's whole pipeline, which a host function over tensors needs."""
    dumps = _DUMPS[:1] if _device(target) == "cuda" else _DUMPS
    command = ["iree-compile", "--iree-hal-link-executables=false", *flags(target), *dumps]
    files = _tool(command, source.encode(), where)
    return _output(files[_RESULT], files, symbols)


def compile_kernel(source: str, symbols: Sequence[str], target: Target, where: Location) -> Output:
    """For lorawave's own launchers. A GPU's driver takes the code object, so there is no `vmfb`."""
    device = _device(target)
    devices = "" if device == "cuda" else f"{{target-devices={device}}}"  # The module has its own.
    steps = (
        "hal.executable.variant(iree-codegen-create-dispatch-config,"
        f"builtin.module(iree-codegen-reconcile-translation-info,{_TO_LLVM[device]}),"
        "iree-codegen-propagate-dispatch-config)"
    )
    if device != "local":
        assembly = " dump-intermediates-path=." if device == "hip" else ""
        steps += f",iree-hal-serialize-all-executables{{dump-binaries-path=.{assembly}}}"
    pipeline = (
        f"--pass-pipeline=builtin.module(iree-hal-device-assignment-pipeline{devices},"
        f"iree-hal-materialize-interfaces,hal.executable({steps}))"
    )
    command = ["iree-opt", pipeline, "--verify-each=false", "--emit-bytecode", *flags(target)]
    files = _tool(command, source.encode(), where)
    if device != "local":
        return _output(b"", files, symbols)
    rest = ["--compile-from=executable-targets", "--iree-hal-link-executables=false"]
    command = ["iree-compile", *rest, "--verify=false", *flags(target), _DUMPS[1]]
    files = _tool(command, files[_RESULT], where)
    return _output(files[_RESULT], files, symbols)


def _device(target: Target) -> str:
    return "local" if isinstance(target, CpuTarget) else target.driver


def _output(vmfb: bytes, files: dict[str, bytes], symbols: Sequence[str]) -> Output:
    def dumped(*suffixes: str) -> dict[str, bytes]:
        names = [name for name in files if name.endswith(suffixes)]
        return {symbol: files[name] for symbol in symbols for name in names if symbol in name}

    assembly = {symbol: text.decode() for symbol, text in dumped(".ptx", ".rocmasm", ".s").items()}
    return Output(vmfb, assembly, dumped(".ptx", ".hsaco"))


def _tool(command: list[str], source: bytes, where: Location) -> dict[str, bytes]:
    """Runs one of IREE's tools in a folder of its own, and gives the files that it wrote."""
    from iree.compiler.tools.binaries import find_tool  # A warm cache needs no compiler.

    # IREE hands the linker's path and its temporary files to a shell, unquoted.
    linker = f"--iree-llvmcpu-embedded-linker-path={shlex.quote(find_tool('iree-lld'))}"
    tool = Path(find_tool("iree-compile")).with_stem(command[0])
    with tempfile.TemporaryDirectory(prefix="lorawave-") as name:
        whole = [str(tool), *command[1:], linker, "--mlir-disable-threading", "-", "-o", _RESULT]
        if (log := _run(whole, source, Path(name))) is not None:
            raise _failure("IREE failed", log, source, command, where)
        return {file.name: file.read_bytes() for file in Path(name).iterdir()}


def _run(command: list[str], source: bytes, folder: Path) -> str | None:
    """Gives the log of a failure. However it ends, the tool is gone and wrote only in `folder`.

    The source goes by file: a pipe would stay open in a child that another thread forks meanwhile.
    """
    (folder / "source").write_bytes(source)
    with (folder / "source").open("rb") as stdin, contextlib.ExitStack() as stack:
        with _ctrl_c_deferred():  # Or it could arrive before there is a process to end.
            process = subprocess.Popen(
                command,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=folder,
                env=os.environ | {"TMPDIR": "."},
            )
            stack.callback(_end, process)
        log = process.communicate()[0].decode(errors="replace")
    if process.returncode == -signal.SIGINT:  # Python raises it in the main thread alone.
        raise KeyboardInterrupt
    if process.returncode and (full := os.strerror(errno.ENOSPC)) in log:
        raise OSError(errno.ENOSPC, full, str(folder.parent))
    return (log or f"Its exit status was {process.returncode}.") if process.returncode else None


def _end(process: subprocess.Popen[bytes]) -> None:
    assert process.stdout is not None
    process.kill()
    if not process.stdout.closed:
        with process.stdout:
            process.stdout.read()  # Until the linker, which shares the pipe, has ended too.
    process.wait()


@contextlib.contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    handler, held = signal.getsignal(signal.SIGINT), list[tuple[int, FrameType | None]]()
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda number, frame: held.append((number, frame)))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


def _failure(
    what: str, log: str, source: bytes, command: list[str], where: Location
) -> CompilerError:
    with tempfile.NamedTemporaryFile(prefix="lorawave-", suffix=".mlir", delete=False) as file:
        file.write(source)
    excerpt = "\n".join(line[:200] for line in log.strip().splitlines()[:4])
    repeat = shlex.join([*command, file.name, "-o", "/dev/null"])
    return CompilerError(
        f"{what}. This is a bug in lorawave.\n{excerpt}\nTo repeat it: {repeat}", where
    )
