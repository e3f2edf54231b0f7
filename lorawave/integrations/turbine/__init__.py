"""Exports a module to one `.vmfb` through iree-turbine, with lorawave's kernels inside.

tracing   turns the module into a torch graph in which each kernel launch is a node
linking   adds the kernels to turbine's MLIR, and replaces those nodes by calls
"""

from __future__ import annotations

import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from iree.turbine import aot

from lorawave.codegen import targets
from lorawave.codegen.mlir import toolchain
from lorawave.dsl.errors import CompilerError
from lorawave.integrations.turbine.linking import link
from lorawave.integrations.turbine.tracing import trace
from lorawave.ops.arguments import invalid
from lorawave.runtime.files import write_atomically

_FLAGS = [
    "--iree-input-type=torch",
    "--mlir-print-op-on-diagnostic=false",
    "--iree-hal-link-executables=false",
    "--iree-hal-dump-executable-binaries-to=.",
    # IREE would evaluate constant expressions on this CPU, which cannot run another target's
    # kernels. They are evaluated once, as the module loads.
    "--iree-opt-const-eval=false",
    # A small bfloat16 parameter inside a dispatch fails the pass that widens bfloat16 arithmetic.
    "--iree-flow-inline-constants-max-byte-length=0",
]


@dataclass(frozen=True)
class Exported:
    """A compiled module. `kernels` names the variants of its operators' and its own kernels."""

    target: str
    kernels: tuple[str, ...]
    vmfb: bytes = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.vmfb` whose function `main` needs IREE's runtime and nothing else."""
        write_atomically(Path(path), self.vmfb)


def export(
    module: torch.nn.Module, /, *example_args: Any, target: str = "cpu", dynamic_shapes: Any = None
) -> Exported:
    """Compiles `module`'s forward pass, with its parameters as constants.

    Shapes are those of the examples, except where `dynamic_shapes`, as in `torch.export`, frees
    them. The target's hardware need not be present.
    """
    if not isinstance(module, torch.nn.Module):
        raise invalid("module", f"must be a torch.nn.Module, not {type(module).__name__}")
    record = targets.named(target)
    program, callees = trace(module, example_args, dynamic_shapes, record)
    imported, source = _imported(program), io.BytesIO()
    link(imported.mlir_module, callees, record)
    imported.mlir_module.write_bytecode(source)
    options = *toolchain.flags(record), *_FLAGS, "in", "-o", toolchain.VMFB
    command = toolchain.command("iree-compile", *options)
    failed, log, files = toolchain.run([command], {"in": source.getvalue()}, (toolchain.VMFB,))
    if failed is not None:
        log = "\n".join(line[:300] for line in log.strip().splitlines()[:8])
        raise CompilerError(f"IREE could not compile {type(module).__name__} for {target}.\n{log}")
    kernels = tuple(x.kernel for x in callees if x.kernel)
    return Exported(target, kernels, files[toolchain.VMFB])


class _Bits(torch.Tensor):
    """Turbine reads a constant's bytes through NumPy, which has no bfloat16."""

    def __array__(self, *_: Any, **__: Any) -> Any:
        return self.view(torch.int16).numpy()


def _imported(program: torch.export.ExportedProgram) -> Any:
    wrapped: dict[int, torch.Tensor] = {}  # By identity, so that tied weights are stored once.
    for constants in (program.state_dict, program.constants):
        for name, x in constants.items():
            if isinstance(x, torch.Tensor) and x.dtype == torch.bfloat16:
                constants[name] = wrapped.setdefault(id(x), x.detach().as_subclass(_Bits))
    return aot.export(program)
