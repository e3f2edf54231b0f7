"""Traces a module down to torch's own ops and kernel launches. It knows no operator by name.

Every operator runs its Python body. Where that body, or the module itself, launches a kernel, the
graph gets a node that returns new tensors, and copies into the ones that it writes.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from iree.turbine import aot
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode

from lorawave import jit
from lorawave.codegen import abi
from lorawave.codegen.targets import GpuTarget, Target
from lorawave.dsl.graph import Program
from lorawave.dsl.sized import sources
from lorawave.kernels.identity import set_apart
from lorawave.passes.broadcasts import drop_broadcasts
from lorawave.runtime import private
from lorawave.runtime.binding import specialize

NAMESPACE = "lorawave_export"

_LIBRARY = torch.library.Library(NAMESPACE, "DEF")
_ALLOCATORS = torch.empty, torch.empty_like, torch.empty_permuted, Tensor.new_empty
_SIXTEEN_BITS = torch.float16, torch.bfloat16
# Torch computes these in float32 from 16-bit inputs. IREE would round after every addition.
_SUMMING = (
    *("sum", "mean", "var", "std", "cumsum", "logsumexp", "linalg_vector_norm"),
    *("softmax", "log_softmax", "layer_norm", "rms_norm", "group_norm"),
)
_TYPES = {"r": "Tensor", "w": "Tensor", "i": "SymInt", "f": "float"}  # "w" is written.


class Callee(NamedTuple):
    """A kernel as the graph calls it. `program` has a name of its own within the module."""

    kernel: str | None  # Its author's name for it, unless the exporter added it.
    program: Program
    variants: list[abi.Specialization]


def trace(
    module: torch.nn.Module, examples: tuple[Any, ...], dynamic_shapes: Any, target: Target
) -> tuple[torch.export.ExportedProgram, list[Callee]]:
    recorder = _Recorder(target)
    with jit.intercepted(recorder.launch), torch.no_grad(), recorder:
        program = torch.export.export(module, examples, dynamic_shapes=dynamic_shapes, strict=False)
    # IREE knows neither of these two ops.
    with aot.extend_aot_decompositions(add_ops=[torch.ops.aten.logspace]) as table:
        table[torch.ops.aten.empty_permuted.default] = _empty_permuted
        for node in program.graph.nodes:
            if getattr(node.target, "_opname", None) in _SUMMING and node.target not in table:
                table[node.target] = functools.partial(_in_float32, node.target)
        return program.run_decompositions(table), list(recorder.callees.values())


def _in_float32(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    dtype_given = any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values()))
    if x.dtype not in _SIXTEEN_BITS or dtype_given:
        return NotImplemented
    wide = [arg.float() if isinstance(arg, Tensor) else arg for arg in (x, *args, *kwargs.values())]
    return op(*wide[: 1 + len(args)], **dict(zip(kwargs, wide[1 + len(args) :]))).to(x.dtype)


def _empty_permuted(shape: Sequence[int], order: Sequence[int], **options: Any) -> Tensor:
    stored = torch.empty([shape[dim] for dim in order], **options)
    return stored.permute([order.index(dim) for dim in range(len(shape))])


@functools.cache
def _launch_op(kinds: str) -> Callable[..., Any]:
    """The operator for kernels with these kinds of arguments. It is never run, only traced."""
    name = f"launch_{kinds}"
    arguments = ", ".join(f"{_TYPES[kind]} x{n}" for n, kind in enumerate(kinds))
    results = ", ".join(["Tensor"] * kinds.count("w"))
    _LIBRARY.define(f"{name}(str callee, {arguments}) -> ({results})")

    @torch.library.register_fake(f"{NAMESPACE}::{name}", lib=_LIBRARY)
    def _(callee: str, *values: Any) -> Any:
        found = tuple(x.new_empty(x.shape) for x, kind in zip(values, kinds) if kind == "w")
        return found if len(found) > 1 else found[0]

    return getattr(getattr(torch.ops, NAMESPACE), name).default


def _example(value: Any) -> Any:
    """A traced value as one that a kernel can be bound to. Asking fixes no symbolic size."""
    if isinstance(value, Tensor):
        return torch.empty([_example(n) for n in value.shape], dtype=value.dtype, device="meta")
    return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat) else value


def _may_equal(a: Tensor, b: Tensor) -> bool:
    """IREE merges equal tensors, such as two of zeros, and then binds one buffer for both."""
    sizes_differ = statically_known_true(a.numel() != b.numel())
    return a.dtype == b.dtype and not sizes_differ and _example(a.numel()) > 0


def _broadcasts(program: Program, given: dict[str, Any]) -> frozenset[tuple[str, str]]:
    """The inputs' axes that have a stride of 0, if another tensor gives their size."""
    steps = {
        (name, axis): step
        for name, memory in program.memories.items()
        for axis, step in zip(memory.axes, given[name].stride())
    }
    found = {
        x for x, n in steps.items() if x[0] not in program.written and statically_known_true(n == 0)
    }
    sized = {axis for _, axis in steps.keys() - found}
    return frozenset(x for x in found if x[1] in sized and _example(given[x[0]].numel()) > 0)


class _Recorder(TorchFunctionMode):
    def __init__(self, target: Target) -> None:
        self.target = target
        self.callees: dict[Any, Callee] = {}
        self._allocated: dict[int, Tensor] = {}  # By identity.
        self._narrowed: dict[Any, Program] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (body := private.custom_op_body(func)) is not None:
            with self:
                return body(*args, **kwargs or {})
        result = func(*args, **kwargs or {})
        if func in _ALLOCATORS:
            self._allocated[id(result)] = result
        return result

    def _uninitialized(self, tensor: Tensor) -> bool:
        base = tensor if tensor._base is None else tensor._base
        return id(base) in self._allocated and not base.is_inference() and base._version == 0

    def launch(self, kernel: jit.Kernel, values: Sequence[Any]) -> None:
        named = dict(zip(kernel._definition.kinds, values))
        for name, result in self._results(kernel, named).items():
            named[name].copy_(result)

    def _results(self, kernel: jit.Kernel, given: dict[str, Any]) -> dict[str, Tensor]:
        """Adds a launch to the graph, and gives the new value of each tensor that it writes."""
        program, _, call = private.unobserved(
            lambda: kernel._bind([*map(_example, given.values())])
        )
        written = [name for name in call.tensors if name in program.written]
        if not any(call.tensors[name].numel() for name in written):
            return {}
        if dropped := _broadcasts(program, given):
            for name in {name for name, _ in dropped}:
                axes = program.memories[name].axes
                first = tuple(0 if (name, axis) in dropped else slice(None) for axis in axes)
                given = given | {name: given[name][first]}
                call.tensors[name] = private.unobserved(functools.partial(_example, given[name]))
            if (key := (program.graph, dropped)) not in self._narrowed:
                self._narrowed[key] = private.unobserved(lambda: drop_broadcasts(program, dropped))
            program = self._narrowed[key]
        values = {name: x for name, x in given.items() if name in call.tensors | call.scalars}
        values |= {k: x for k, x in call.scalars.items() if not isinstance(given[k], torch.SymInt)}
        dynamic = any(isinstance(x, torch.SymInt) for x in values.values())
        static = dict(call.sizes)
        for name, memory in program.memories.items():
            for axis, size in zip(memory.axes, given[name].shape):
                if axis in program.held:
                    torch._check(size == call.sizes[axis])
                elif isinstance(size, torch.SymInt):
                    dynamic = True
                    static.pop(axis, None)
        for axis, rule in program.division.rules.items():
            if axis not in program.held and not sources(rule) <= static.keys():
                static.pop(axis, None)
        for number, name in enumerate(written):
            rivals = written if self._uninitialized(given[name]) else call.tensors
            if any(_may_equal(given[name], given[x]) for x in rivals if x != name):
                flat = {"x": given[name].reshape(-1), "place": -1 - number}
                values[name] = self._results(set_apart, flat)["x"].view(given[name].shape)

        spec = specialize(call, program.held, isinstance(self.target, GpuTarget))
        tuned = kernel._with_tunings(program, self.target.name, call.sizes)
        variants = abi.saved_variants(program, spec)[: 1 + dynamic]
        choosers = [kernel._tuned(program, x, self.target.name, call.sizes)[1] for x in variants]
        callee = self._callee(kernel, tuned, [chooser.choose(static) for chooser in choosers])
        kinds = {name: "w" if name in written else "r" for name in call.tensors}
        kinds |= {name: "f" if isinstance(x, float) else "i" for name, x in call.scalars.items()}
        op = _launch_op("".join(kinds[name] for name in values))
        results = op(callee.program.name, *values.values())
        return dict(zip(written, results if len(written) > 1 else [results]))

    def _callee(
        self, kernel: jit.Kernel, program: Program, variants: list[abi.Specialization]
    ) -> Callee:
        key = program.graph, repr((variants, program.division))
        if key not in self.callees:
            renamed = dataclasses.replace(program, name=f"k{len(self.callees)}_{program.name}")
            self.callees[key] = Callee(
                None if kernel is set_apart else program.name, renamed, variants
            )
        return self.callees[key]
