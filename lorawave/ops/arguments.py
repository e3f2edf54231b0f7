"""The checks and conversions that every operator applies to its arguments."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lorawave.codegen import targets
from lorawave.compiled import emulation
from lorawave.dsl.errors import ArgumentError

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def invalid(name: str, problem: str) -> ArgumentError:
    return ArgumentError(f"The argument '{name}' {problem}.")


def check_tensor(
    name: str, value: Any, dtypes: Sequence[torch.dtype], device: torch.device | None = None
) -> None:
    if not isinstance(value, Tensor):
        raise invalid(name, f"must be a torch.Tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise invalid(name, "must be a plain dense tensor")
    if value.dtype not in dtypes:
        raise invalid(name, f"has dtype {value.dtype}, but must be {' or '.join(map(str, dtypes))}")
    if device is not None and value.device != device:
        raise invalid(name, f"is on {value.device}, but the operator's first tensor is on {device}")


def check_shape(name: str, value: Any, **axes: int | None) -> None:
    """`axes` names each dimension in order, with its size, or None if any will do."""
    fits = len(value.shape) == len(axes)
    for found, size in zip(value.shape, axes.values()):
        fits = fits and (size is None or found == size)
    if not fits:
        wanted = ", ".join(axis if n is None else f"{axis}={n}" for axis, n in axes.items())
        raise invalid(name, f"has shape {list(value.shape)}, but must be [{wanted}]")


def check_broadcasts(name: str, value: Tensor, shape: Sequence[int]) -> None:
    fits = value.dim() <= len(shape)
    for found, size in zip(value.shape[::-1], shape[::-1]):
        fits = fits and (found == size or found == 1)
    if not fits:
        problem = f"has shape {list(value.shape)}, which does not broadcast to {list(shape)}"
        raise invalid(name, problem)


def integer(name: str, value: Any) -> int:
    """A size that `torch.compile` keeps symbolic stays so."""
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise invalid(name, f"must be an integer, not {type(value).__name__}")
    return value if isinstance(value, (int, torch.SymInt)) else int(value)  # type: ignore[return-value]


def number(name: str, value: Any) -> float:
    if not isinstance(value, (float, int, torch.SymFloat, numbers.Real)):
        raise invalid(name, f"must be a number, not {type(value).__name__}")
    return float(value)


def rows(tensor: Tensor) -> Tensor:
    """A matrix with one row for each token."""
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def empty_thin(x: Tensor, *leading: int, rank: int) -> Tensor:
    """Room for a thin activation of a layer with the input `x`. Its rows are 16-byte aligned."""
    dtype = torch.float32 if x.dtype == torch.float16 else x.dtype
    return x.new_empty((*leading, (rank + 7) // 8 * 8), dtype=dtype)


def with_unit_stride(grad: Tensor) -> Tensor:
    """The gradient of a sum arrives as a broadcast scalar. One copy beats gathering it per tile."""
    return grad if grad.stride(-1) == 1 else grad.contiguous()


def machine(device: torch.device) -> tuple[bool, int]:
    """Whether it is a GPU, and how many processors share the workgroups."""
    if gpu := targets.GPUS.get(emulation.target or ""):
        return True, gpu.processors
    if device.type == "cuda":
        return True, torch.cuda.get_device_properties(device).multi_processor_count
    native = device.type == "cpu" and emulation.target not in targets.NEURON
    return False, targets.host().processors if native else 1
