"""lorawave: write a kernel once over named axes, and run it on CPUs and GPUs."""

import importlib
from typing import Any

from lorawave.compiled import CompiledKernel, emulate
from lorawave.dsl.constraints import (
    HardwareConstraint,
    TilingConstraint,
    WaveConstraint,
    WorkgroupConstraint,
)
from lorawave.dsl.errors import KernelError
from lorawave.dsl.language import (
    abs,
    apply_expr,
    atomic_add,
    broadcast,
    cast,
    clamp,
    conditional,
    exp,
    exp2,
    floor,
    iterate,
    log,
    log2,
    max,
    maximum,
    min,
    minimum,
    mma,
    read,
    roundeven,
    rsqrt,
    select,
    self_index,
    sqrt,
    sum,
    tanh,
    write,
)
from lorawave.dsl.random import random_bits
from lorawave.dsl.types import Const, bf16, f16, f32, i1, i8, i16, i32, i64, symbols, u8
from lorawave.dsl.values import Memory, Register
from lorawave.jit import Kernel, compile, kernel
from lorawave.saved import load
from lorawave.tuner import autotune

__version__ = "0.1.0"

__all__ = [
    "CompiledKernel",
    "Const",
    "HardwareConstraint",
    "Kernel",
    "KernelError",
    "Memory",
    "Register",
    "TilingConstraint",
    "WaveConstraint",
    "WorkgroupConstraint",
    "abs",
    "apply_expr",
    "atomic_add",
    "autotune",
    "bf16",
    "broadcast",
    "cast",
    "clamp",
    "compile",
    "conditional",
    "emulate",
    "exp",
    "exp2",
    "f16",
    "f32",
    "floor",
    "i1",
    "i8",
    "i16",
    "i32",
    "i64",
    "iterate",
    "kernel",
    "load",
    "log",
    "log2",
    "max",
    "maximum",
    "min",
    "minimum",
    "mma",
    "random_bits",
    "read",
    "roundeven",
    "rsqrt",
    "select",
    "self_index",
    "sqrt",
    "sum",
    "symbols",
    "tanh",
    "u8",
    "write",
]


def __getattr__(name: str) -> Any:
    """The library is imported on first use: the language alone does not need it."""
    if name in ("distributed", "ops", "reference"):
        return importlib.import_module(f"{__name__}.{name}")
    if name == "export":
        return importlib.import_module(f"{__name__}.integrations.turbine").export
    if name in ("patch", "unpatch"):
        return getattr(importlib.import_module(f"{__name__}.integrations.patching"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
