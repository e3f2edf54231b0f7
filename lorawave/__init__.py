"""lorawave: write a kernel once over named axes, and run it on CPUs and GPUs."""

import importlib
from typing import TYPE_CHECKING, Any

from lorawave.compiled import CompiledKernel, emulate
from lorawave.dsl import habits as _habits
from lorawave.dsl.constraints import (
    HardwareConstraint,
    TilingConstraint,
    WaveConstraint,
    WorkgroupConstraint,
)
from lorawave.dsl.errors import KernelError
from lorawave.dsl.functions import FUNCTIONS
from lorawave.dsl.language import (
    apply_expr,
    argmax,
    atomic_add,
    bitcast,
    broadcast,
    cast,
    clamp,
    conditional,
    cumsum,
    iterate,
    max,
    min,
    mma,
    read,
    select,
    self_index,
    shortcut,
    sum,
    tile_index,
    write,
)
from lorawave.dsl.random import random_bits
from lorawave.dsl.types import bf16, f8e4m3, f8e5m2, f16, f32, i1, i8, i16, i32, i64, symbols, u8
from lorawave.dsl.values import Register
from lorawave.jit import Kernel, compile, kernel
from lorawave.saved import load
from lorawave.tuner import autotune

if TYPE_CHECKING:  # A record's field holds a tensor in the call, and a stand-in in the kernel.
    Const = Any
    Memory = Any
else:
    from lorawave.dsl.types import Const
    from lorawave.dsl.values import Memory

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
    "apply_expr",
    "argmax",
    "atomic_add",
    "autotune",
    "bf16",
    "bitcast",
    "broadcast",
    "cast",
    "clamp",
    "compile",
    "conditional",
    "cumsum",
    "emulate",
    "f8e4m3",
    "f8e5m2",
    "f16",
    "f32",
    "i1",
    "i8",
    "i16",
    "i32",
    "i64",
    "iterate",
    "kernel",
    "load",
    "max",
    "min",
    "mma",
    "random_bits",
    "read",
    "select",
    "self_index",
    "shortcut",
    "sum",
    "symbols",
    "tile_index",
    "u8",
    "write",
]
__all__ += FUNCTIONS
globals().update(FUNCTIONS)  # The elementwise ops: `exp`, `maximum`, `sin` and so on.


def __getattr__(name: str) -> Any:
    """The library is imported on first use: the language alone does not need it."""
    if name in ("distributed", "ops", "reference"):
        return importlib.import_module(f"{__name__}.{name}")
    if name == "function":
        return importlib.import_module(f"{__name__}.dispatch.function").function
    if name == "export":
        return importlib.import_module(f"{__name__}.integrations.turbine").export
    if name in ("patch", "unpatch"):
        return getattr(importlib.import_module(f"{__name__}.integrations.patching"), name)
    raise _habits.missing(name)
