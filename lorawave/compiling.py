"""Kernels under `torch.compile`. Only a trace imports this, since it loads all of torch's tracer.

A graph holds tensors and numbers, so the kernel and its compile-time arguments go by a name.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from lorawave.dsl.types import Const, MemoryType
from lorawave.runtime.binding import check_tensor
from lorawave.runtime.handles import objects

_calls: dict[str, tuple[Any, str, dict[str, Any]]] = {}


def variant(handle: str, dtypes: tuple[Any, ...], fixed: tuple[Any, ...]) -> str:
    """The name of an `lw.function`'s variant, as a constant of the graph."""
    return _variant(handle, dtypes, _known(fixed))


def _known(x: Any) -> Any:
    """Torch makes a symbol of a number that has changed between calls."""
    if type(x) is tuple:
        return tuple([_known(part) for part in x])
    if callable(x):
        id(x)  # Torch then guards on the function itself, and not only on its code.
    return guard_scalar(x) if type(x) in (int, float) else x


@torch.compiler.assume_constant_result
def _variant(handle: str, dtypes: tuple[Any, ...], fixed: tuple[Any, ...]) -> str:
    return objects[handle]._describe(dtypes, fixed)


@torch.compiler.assume_constant_result
def _call(handle: str, dtypes: tuple[Any, ...], fixed: tuple[Any, ...]) -> tuple[str, str]:
    """The call's name, and a letter for each argument: read, written, int, float or constant."""
    kernel = objects[handle]
    kinds = kernel._definition.kinds
    typed = {name: x for name, x in zip(kinds, dtypes) if isinstance(x, torch.dtype)}
    constants = dict(zip((name for name, x in zip(kinds, dtypes) if x is False), fixed))
    written = kernel._traced(typed, constants)[0].written
    letters = dict.fromkeys(typed, "r") | dict.fromkeys(written, "w")
    letters |= dict.fromkeys(constants, "c")
    roles = "".join(letters.get(name) or kind.__name__[0] for name, kind in kinds.items())
    _calls[name := f"{kernel._definition.name} {len(_calls)}"] = kernel, roles, constants
    return name, roles


def launch(kernel: Any, values: Sequence[Any]) -> None:
    """Adds a kernel's plain call to the graph."""
    dtypes: list[Any] = []
    fixed = []
    for (name, kind), x in zip(kernel._definition.kinds.items(), values):
        if constant := x is None or kind is bool or kind is Const:
            fixed.append(x)
        elif isinstance(kind, MemoryType) and not isinstance(x, Tensor):
            check_tensor(kernel._definition.name, name, x, kind)
        dtypes.append(x.dtype if isinstance(x, Tensor) and not constant else not constant)
    name, roles = _call(kernel._handle, tuple(dtypes), _known(tuple(fixed)))
    reads, writes, integers, floats = (
        [x for x, own in zip(values, roles) if own == role] for role in "rwif"
    )
    _launch(name, [x.detach() for x in reads], [x.detach() for x in writes], integers, floats)


@torch.library.custom_op("lorawave::launch", mutates_args=["writes"])
def _launch(
    name: str, reads: list[Tensor], writes: list[Tensor], integers: list[int], floats: list[float]
) -> None:
    kernel, roles, constants = _calls[name]
    groups: Any = reads, writes, integers, floats, constants.values()
    given = {role: iter(group) for role, group in zip("rwifc", groups)}
    kernel._run([next(given[role]) for role in roles], {}, None)
