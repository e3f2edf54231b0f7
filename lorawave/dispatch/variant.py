"""What `lw.function` allocates and launches, for one choice of dtypes and constants."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lorawave import jit
from lorawave.autodiff.derived import Backward, Derivation, Derived, gradient
from lorawave.autodiff.emit import SIZE
from lorawave.autodiff.lift import lift
from lorawave.dsl.errors import ArgumentError, DefinitionError
from lorawave.dsl.graph import Program
from lorawave.dsl.sized import size_of, sources
from lorawave.dsl.types import MemoryType, f32, u8
from lorawave.runtime.private import unobserved
from lorawave.runtime.signatures import remember
from lorawave.runtime.tuning import Tuning, applied

Sizes = Mapping[str, int]
Wanted = frozenset[str]

_ALIGNED = 64  # Each saved value starts at a multiple of so many floats.


class Variant:
    """`name` follows from the traced program, so torch's caches cannot outlive a kernel's edit."""

    def __init__(
        self,
        kernel: jit.Kernel,
        outputs: Mapping[str, torch.dtype | str],
        dtypes: Mapping[str, torch.dtype],
        constants: Mapping[str, Any],
        tunings: Sequence[Tuning],
    ) -> None:
        self._kernel, self._outputs, self._tunings = kernel, outputs, tunings
        title, every, self.constants = kernel._definition.name, dict(dtypes), constants
        for name, dtype in outputs.items():
            if isinstance(dtype, str) and dtype not in dtypes:
                raise ArgumentError(
                    f"The output '{name}' of '{title}' has the dtype of '{dtype}', which is None."
                )
            every[name] = dtypes[dtype] if isinstance(dtype, str) else dtype
        traced, _ = kernel._traced(every, constants)
        self._captures = kernel._captures
        for name in sorted(traced.written - outputs.keys()):
            raise DefinitionError(
                f"'{title}' writes '{name}', so that must be among lw.function's outputs.",
                traced.location,
            )
        self._program = applied(traced, [x for x in kernel._tunings if not any(x.key[1:])])
        lifted = lift(self._program)
        self._covered = {name for name in traced.written if lifted.covers(name)}
        text = f"{traced}{constants}{self._program.division}"
        self.name = hashlib.sha256(text.encode()).hexdigest()[:16]
        self._derivations: dict[Wanted, tuple[Derivation, jit.Kernel | None]] = {}
        self._backwards: dict[Any, tuple[Backward, list[jit.Kernel]]] = {}

    def is_stale(self) -> bool:
        return self._captures is not None and self._captures.changed()

    def renewed(self, same: Variant) -> Variant:
        """The kernel was traced again, to the same program."""
        self._captures = same._captures
        return self

    def derivation(self, wanted: Wanted) -> Derivation:
        return self._derived(wanted)[0]

    def _derived(self, wanted: Wanted) -> tuple[Derivation, jit.Kernel | None]:
        def make() -> tuple[Derivation, jit.Kernel | None]:
            found = unobserved(lambda: Derivation(self._program, wanted))
            saving = found.forward
            return found, self._made(saving, self._kernel._tunings) if saving else None

        return remember(self._derivations, wanted, make)

    def _made(self, program: Program, tunings: Sequence[Tuning] = ()) -> jit.Kernel:
        own = (x for x in self._tunings if x.kernel == program.name)
        return jit.Kernel(Derived(program, self._kernel._definition))._with([*tunings, *own])

    def forward(self, inputs: Mapping[str, Any], sizes: Sizes, wanted: Wanted) -> list[Any]:
        """The outputs, and then one tensor with all that the backward pass needs besides."""
        like, sizes = next(x for x in inputs.values() if isinstance(x, Tensor)), self._all(sizes)
        kinds, saved = self._program.memories, None
        outputs = {x: _fresh(like, kinds[x], sizes, x not in self._covered) for x in self._outputs}
        arguments = {**inputs, **outputs, **self.constants}
        derivation, saving = self._derived(wanted) if wanted else (None, None)
        if derivation and saving:
            room = sum(_room(x, sizes) for x in derivation.saved.values())
            saved = like.new_empty(room, dtype=f32)
            _launch(saving, arguments | _views(saved, derivation.saved, sizes))
        else:
            self._kernel(*(arguments[name] for name in self._kernel._definition.kinds))
        return [*outputs.values(), saved]

    def backward(
        self,
        arguments: Mapping[str, Any],
        saved: Tensor | None,
        grads: Mapping[str, Tensor | None],
        sizes: Sizes,
        wanted: Wanted,
    ) -> dict[str, Tensor]:
        like, sizes = next(x for x in grads.values() if x is not None), self._all(sizes)
        derivation, kinds = self.derivation(wanted), self._program.memories
        given = {name: x for name, x in grads.items() if x is not None and x.is_floating_point()}
        key = wanted, tuple(given), torch.are_deterministic_algorithms_enabled()

        def make() -> tuple[Backward, list[jit.Kernel]]:
            found = unobserved(lambda: derivation.backward(*key[1:]))
            return found, [self._made(program) for program in found.programs]

        plan, kernels = remember(self._backwards, key, make)
        known = dict(arguments) | ({} if saved is None else _views(saved, derivation.saved, sizes))
        # The gradient of a sum is one number with strides of 0, which no fast load can take.
        known |= {gradient(k): x.contiguous() if 0 in x.stride() else x for k, x in given.items()}
        known |= {k: _fresh(like, x, sizes, k in plan.sums) for k, x in plan.fresh.items()}
        known |= {SIZE + x: like.new_empty((), dtype=u8).expand(n) for x, n in sizes.items()}
        for kernel in kernels:
            _launch(kernel, known)
        found = {name: known.get(gradient(name)) for name in wanted}
        return {
            name: _fresh(like, kinds[name], sizes, True) if x is None else x.to(kinds[name].dtype)
            for name, x in found.items()
        }

    def _all(self, given: Sizes) -> Sizes:
        sizes, program = dict(given), self._program
        for axis, rule in program.division.rules.items():
            if axis not in sizes and sources(rule) <= sizes.keys():
                sizes[axis] = size_of(rule, sizes)
        for name, kind in program.memories.items():
            missing = set(kind.axes) - sizes.keys()
            for axis in sorted(missing, key=program.division.rules.__contains__):
                raise ArgumentError(
                    f"No input of '{program.name}' has the axis {axis} of its output '{name}'. "
                    f"Give its size in the call, as in sizes={{{axis}: 8}}."
                )
        return sizes


def _launch(kernel: Any, arguments: Mapping[str, Any]) -> None:
    kernel(*(arguments[name] for name in kernel._definition.sources))


def _fresh(like: Tensor, kind: MemoryType, sizes: Sizes, zeros: bool) -> Tensor:
    make = like.new_zeros if zeros else like.new_empty
    return make([sizes[axis] for axis in kind.axes], dtype=kind.dtype)


def _room(kind: MemoryType, sizes: Sizes) -> int:
    return (math.prod(sizes[axis] for axis in kind.axes) + _ALIGNED - 1) // _ALIGNED * _ALIGNED


def _views(saved: Tensor, kinds: Mapping[str, MemoryType], sizes: Sizes) -> dict[str, Tensor]:
    found, first = {}, 0
    for name, kind in kinds.items():
        shape = [sizes[axis] for axis in kind.axes]
        found[name] = saved.narrow(0, first, math.prod(shape)).view(shape)
        first += _room(kind, sizes)
    return found
