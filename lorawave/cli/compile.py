"""`lorawave compile`."""

from __future__ import annotations

import ast
import builtins
import contextlib
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import torch
import typer

from lorawave import jit
from lorawave.cli.machine import native_target
from lorawave.cli.output import guarded
from lorawave.codegen import targets
from lorawave.dsl.errors import ArgumentError, KernelError, TraceError, raised_at
from lorawave.dsl.source import read_source
from lorawave.dsl.types import DTYPES

_DTYPES = DTYPES | {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES.values()}
_WORDS = {"true": True, "false": False, "none": None}


def compile(
    kernel: Annotated[
        str, typer.Argument(metavar="FILE.py:KERNEL", help="A file, and a kernel's name in it.")
    ],
    target: Annotated[
        str | None,
        typer.Option(help=f"One of {', '.join(targets.NAMES)}.", show_default="this machine"),
    ] = None,
    arg: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE",
            help="An example argument: a=bf16[128,64], alpha=2.0, causal=true, bias=none, "
            "or the name of a function in the file.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="The file to write.", show_default="KERNEL.vmfb or KERNEL_nki.py"
        ),
    ] = None,
    stage: Annotated[
        str | None,
        typer.Option(help="Print this stage, such as graph, mlir or nki. Only -o then saves."),
    ] = None,
) -> None:
    """Compile a kernel to a file, or print a stage of its compilation."""
    target = targets.checked(target or native_target())
    if output is None and stage is None:
        name = split_name(kernel)[1]
        output = Path(name + ("_nki.py" if target in targets.NEURON else ".vmfb"))
    with guarded(output) as path:
        found, ordered = example_call(kernel, arg or [])
        compiled = jit.compile(found, *ordered, target=target)
    if stage is not None and stage not in compiled.stages:
        stages = ", ".join(compiled.stages)
        raise ArgumentError(f"There is no stage {stage!r}. The stages are {stages}.")
    if path is not None:
        compiled.save(path)
    if stage is not None:
        print(compiled.stages[stage].rstrip("\n"))
    report = sys.stdout if stage is None else sys.stderr  # A printed stage can then be piped.
    if output is not None:
        print(f"Wrote {output} for {target}", file=report)
    for resource, amount in compiled.resources.items():
        print(f"  {resource.replace('_', ' ')}: {amount}", file=report)
    for remark in compiled.remarks:
        print(remark, file=report)


def split_name(kernel: str) -> tuple[Path, str]:
    file, _, name = kernel.rpartition(":")
    if not file or not name.isidentifier():
        raise ArgumentError(f"Expected FILE.py:KERNEL, such as gemm.py:gemm, but got {kernel!r}.")
    return Path(file), unicodedata.normalize("NFKC", name)  # As Python does with names.


def example_call(kernel: str, pairs: list[str]) -> tuple[jit.Kernel, Sequence[Any]]:
    """The kernel that FILE.py:KERNEL names, and its arguments in order, with meta tensors."""
    file, name = split_name(kernel)
    scope = _execute(file)
    kernels = {key: value for key, value in scope.items() if isinstance(value, jit.Kernel)}
    if name not in kernels:
        known = f"Its kernels are {', '.join(kernels)}." if kernels else "It has none at top level."
        raise ArgumentError(f"{file} has no kernel '{name}'. {known}")
    arguments = parse_arguments(pairs, scope)
    try:
        return kernels[name], kernels[name]._definition.flatten((), arguments)
    except ArgumentError as error:
        raise ArgumentError(f"{error.message} Give each as in --arg a=bf16[128,64].") from None


def _execute(file: Path) -> dict[str, Any]:
    """Imports the file, so that its `if __name__ == "__main__"` part does not run."""
    source, module = read_source(file), ModuleType("__kernels__")
    sys.modules[module.__name__], module.__file__ = module, str(file.absolute())
    sys.path.insert(0, str(file.resolve().parent))
    try:
        exec(builtins.compile(source, str(file), "exec", dont_inherit=True), vars(module))
    except KernelError:
        raise
    except Exception as error:
        message = f"Importing {file} raised {type(error).__name__}: {error}"
        raise TraceError(message, raised_at(error)) from error
    return vars(module)


def parse_arguments(pairs: Iterable[str], scope: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for pair in pairs:
        name, _, text = (part.strip() for part in pair.partition("="))
        if not text or not all(part.isidentifier() for part in name.split(".")):
            raise ArgumentError(f"--arg takes NAME=VALUE, such as a=bf16[128,64], not {pair!r}.")
        if name in found:
            raise ArgumentError(f"The argument '{name}' is given twice.")
        found[name] = _value(name, text, scope)
    return found


def _value(name: str, text: str, scope: dict[str, Any]) -> Any:
    if tensor := re.fullmatch(r"(\w+)\s*\[(.*)\]", text):
        dtype, sizes = tensor[1], tensor[2].split(",") if tensor[2].strip() else []
        if dtype not in _DTYPES:
            raise ArgumentError(
                f"The argument '{name}' has the dtype {dtype!r}. Use one of {', '.join(DTYPES)}."
            )
        try:
            return torch.empty([int(size) for size in sizes], dtype=_DTYPES[dtype], device="meta")
        except (ValueError, TypeError, RuntimeError):
            raise ArgumentError(
                f"The argument '{name}' has the shape [{tensor[2]}]. Write sizes as in [128,64]."
            ) from None
    for words, key in ((_WORDS, text.lower()), (scope, text), (_DTYPES, text)):
        if key in words:
            return words[key]
    for parse in (ast.literal_eval, float):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return parse(text)
    raise ArgumentError(
        f"The argument '{name}' is {text!r}. Give a tensor such as bf16[128,64], a Python literal, "
        "or a name that the file defines."
    )
