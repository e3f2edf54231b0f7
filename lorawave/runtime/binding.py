"""Checks a call's arguments against a kernel's interface, and finds what the code may assume."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorawave.codegen.abi import ALIGNMENT, NEAR_BYTES, Specialization, Storage
from lorawave.codegen.gpu.float32 import can_round
from lorawave.codegen.targets import GPUS
from lorawave.dsl.errors import ArgumentError
from lorawave.dsl.graph import MOST_NUMBERED, SMALL, Blocks, Program
from lorawave.dsl.sized import LARGEST, Rule, size_of, sources, spelled
from lorawave.dsl.types import DTYPE_NAMES, DTYPES, MemoryType, i64, show_axes, wrap
from lorawave.runtime import neuron
from lorawave.runtime.private import holds_its_values, matmul_precision


class Call(NamedTuple):
    """A call's run-time arguments by name, with the size of every axis."""

    tensors: dict[str, Tensor]
    scalars: dict[str, float]
    sizes: dict[str, int]
    device: torch.device
    written: list[str]

    @property
    def writes_nothing(self) -> bool:
        return not any(self.tensors[name].numel() for name in self.written)


@dataclass(frozen=True)
class Interface:
    """A traced kernel's run-time arguments. Dtypes go by name, so that this can be stored."""

    name: str
    memories: dict[str, tuple[list[str], str]]
    scalars: dict[str, str]
    written: list[str]
    blocks: Sequence[Blocks] = ()
    rules: dict[str, Rule] = field(default_factory=dict)

    @classmethod
    def of(cls, program: Program) -> Interface:
        memories = {
            k: (list(m.axes), DTYPE_NAMES[m.dtype]) for k, m in program.memories.items() if m.dtype
        }
        scalars = {name: DTYPE_NAMES[dtype] for name, dtype in program.scalars.items()}
        written, rules = sorted(program.written), program.division.rules
        return cls(program.name, memories, scalars, written, program.blocks, rules)

    @functools.cached_property
    def _types(self) -> dict[str, MemoryType]:
        return {k: MemoryType(tuple(axes), DTYPES[x]) for k, (axes, x) in self.memories.items()}

    def bind(self, values: Mapping[str, Any], held: Mapping[str, int]) -> Call:
        """Checks everything about a call. `held` are sizes that are already compiled in."""
        sizes, tensors = dict(held), {name: values[name] for name in self.memories}
        for name, kind in self._types.items():
            check_tensor(self.name, name, tensor := tensors[name], kind)
            for axis, size in zip(kind.axes, tensor.shape):
                if sizes.setdefault(axis, size) != size:
                    first = next(f"'{k}'" for k, x in self._types.items() if axis in x.axes)
                    origin = "the compiled kernel" if axis in held else first
                    raise _error(
                        self.name,
                        name,
                        f"has shape {list(tensor.shape)} for axes {show_axes(kind.axes)}, "
                        f"but {axis} is {sizes[axis]} in {origin}",
                    )
        for axis, rule in self.rules.items():
            if sizes.setdefault(axis, size := size_of(rule, sizes)) != size:
                raise self._broken_rule(axis, sizes, tensors)
            if size > LARGEST:
                raise ArgumentError(
                    f"In '{self.name}', {axis} would be {size}, which is over 2**60."
                )
        for name in self.written:
            layout = zip(tensors[name].shape, tensors[name].stride())
            if any(n > 1 and step == 0 for n, step in layout) and tensors[name].numel():
                raise _error(self.name, name, "is written, but it is a broadcast view. Clone it")
        for axis, outer, block, numbered in self.blocks:
            name = next((k for k, (axes, _) in self.memories.items() if axis in axes), "")
            if name and block not in (None, sizes[axis]):
                raise _error(
                    self.name, name, f"has blocks of {sizes[axis]} along {axis}, not {block}"
                )
            if name and numbered and sizes[outer] * sizes[axis] > MOST_NUMBERED:
                limit = "but lw.self_index counts only up to 2**30 along a split axis"
                raise _error(
                    self.name, name, f"has {sizes[outer]} blocks of {sizes[axis]}, {limit}"
                )
        first, device = next(((k, t.device) for k, t in tensors.items()), ("", torch.device("cpu")))
        for name, tensor in tensors.items():
            if tensor.device != device:
                raise _error(
                    self.name, name, f"is on {tensor.device}, but '{first}' is on {device}"
                )
        scalars = {name: self._scalar(name, values[name]) for name in self.scalars}
        return Call(tensors, scalars, sizes, device, self.written)

    def _broken_rule(
        self, axis: str, sizes: Mapping[str, int], tensors: Mapping[str, Tensor]
    ) -> ArgumentError:
        rule = self.rules[axis]
        given = "".join(f", as {x} is {sizes[x]}" for x in sorted(sources(rule)))
        wanted = f"{axis if axis == spelled(rule) else f'{axis} = {spelled(rule)}'}"
        wanted = f"the axis {wanted} has the size {size_of(rule, sizes)}{given}"
        for name in (k for k, kind in self._types.items() if axis in kind.axes):
            shape, axes = list(tensors[name].shape), show_axes(self._types[name].axes)
            return _error(self.name, name, f"has shape {shape} for axes {axes}, but {wanted}")
        return ArgumentError(
            f"'{self.name}' was compiled for a size of {sizes[axis]}, but {wanted}."
        )

    def _scalar(self, name: str, value: Any) -> float:
        floats = self.scalars[name] == "f32"
        if not isinstance(value, numbers.Real if floats else numbers.Integral):
            raise _error(
                self.name,
                name,
                f"must be {'a float' if floats else 'an int'}, not {type(value).__name__}",
            )
        if not floats and not -(1 << 63) <= value < 1 << 64:  # type: ignore[operator]
            raise _error(self.name, name, f"is {value}, which does not fit 64 bits")
        return float(value) if floats else wrap(int(value), i64)  # type: ignore[call-overload]


def _error(kernel: str, argument: str, problem: str) -> ArgumentError:
    return ArgumentError(f"The argument '{argument}' of '{kernel}' {problem}.")


def check_tensor(kernel: str, name: str, tensor: Any, kind: MemoryType) -> None:
    if not isinstance(tensor, Tensor):
        raise _error(kernel, name, f"must be a torch.Tensor, not {type(tensor).__name__}")
    if problem := unreadable(tensor):
        raise _error(kernel, name, problem)
    if tensor.dim() != len(kind.axes):
        expected = f"{len(kind.axes)} dimensions {show_axes(kind.axes)}"
        raise _error(kernel, name, f"must have {expected}, but its shape is {list(tensor.shape)}")
    if tensor.dtype not in (allowed := kind.dtypes):
        raise _error(
            kernel, name, f"has dtype {tensor.dtype}, but must be {' or '.join(map(str, allowed))}"
        )


def unreadable(tensor: Tensor) -> str | None:
    """Why a kernel could not find the tensor's elements in its memory."""
    if not holds_its_values(tensor):
        kind = "" if type(tensor) is Tensor else f", not a {type(tensor).__name__}"
        hint = ". Pass its to_local()" if hasattr(tensor, "to_local") else ""
        return f"must be a plain dense tensor{kind}{hint}"
    try:
        room = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize
    except RuntimeError:
        return "has no memory of its own, as inside torch.func's transforms"
    if max(room, 0) < span(tensor) and tensor.device.type != neuron.LAZY:
        return "has no memory: its storage was freed, as FSDP does between a module's calls"
    return None


def span(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():  # As every empty one is.
        return tensor.nbytes
    last = sum(map(operator.mul, tensor.shape, steps := tensor.stride())) - sum(steps)
    return (last + 1) * tensor.itemsize


def strides(tensor: Tensor) -> list[int]:
    """A dimension of size 1 is never stepped along, so its stride counts as 0."""
    return [0 if size == 1 else step for size, step in zip(tensor.shape, tensor.stride())]


def storage(tensor: Tensor, alignment_matters: bool) -> Storage:
    shape, steps = tensor.shape, tensor.stride()
    dims = range(len(shape) - 1, -1, -1)
    unit = [d for d in dims if steps[d] == 1] or [d for d in dims if shape[d] <= 1]
    far = alignment_matters and span(tensor) > NEAR_BYTES
    if not unit or not alignment_matters:
        return Storage(unit[0] if unit else None, False, far)
    amounts = strides(tensor)
    amounts[unit[0]] = shape[unit[0]]
    common = math.gcd(tensor.data_ptr(), math.gcd(*amounts) * tensor.itemsize)
    return Storage(unit[0], 0 not in shape and common % ALIGNMENT == 0, far)


def takes_tf32(program: Program, target: str) -> bool:
    """Whether torch now allows TF32, and that changes this kernel's code."""
    return matmul_precision() == "tf32" and target in GPUS and can_round(program, GPUS[target])


def specialize(
    call: Call, held: tuple[str, ...], alignment_matters: bool, tf32: bool = False
) -> Specialization:
    """The most that code for this call may assume."""
    integers = [
        *call.sizes.items(),
        *((k, n) for k, n in call.scalars.items() if isinstance(n, int)),
    ]
    return Specialization(
        sizes={axis: call.sizes[axis] for axis in held},
        storage={name: storage(tensor, alignment_matters) for name, tensor in call.tensors.items()},
        wide=tuple(sorted({name for name, value in integers if abs(value) >= SMALL})),
        tf32=tf32,
    )


def satisfies(found: Specialization, assumed: Specialization) -> bool:
    """Whether contiguous arguments that are as `found` may run code for `assumed`."""
    aligned = (
        found.storage[name]._replace(far=False) == known
        for name, known in assumed.storage.items()
        if known.aligned
    )
    return set(found.wide) <= set(assumed.wide) and all(aligned)
