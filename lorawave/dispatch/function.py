"""`lw.function`: a kernel as a differentiable torch function, on the operator mechanism."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorawave import jit
from lorawave.dispatch.operator import Operator
from lorawave.dispatch.plan import Rehearsal
from lorawave.dispatch.variant import Variant
from lorawave.dsl.errors import ArgumentError, DefinitionError, TraceError
from lorawave.dsl.sized import axis_name, is_axis
from lorawave.dsl.types import Const, MemoryType
from lorawave.runtime import tuning
from lorawave.runtime.handles import handle_for
from lorawave.runtime.private import unobserved
from lorawave.runtime.signatures import remember

Rule = Callable[[Any, Any, frozenset[str]], Mapping[str, Tensor | None]]
Outputs = Mapping[str, torch.dtype | str]

_functions: dict[Hashable, Function] = {}  # Torch never forgets an operator, so each is made once.


def function(kernel: jit.Kernel, outputs: Outputs, backward: Rule | None = None) -> Function:
    """A torch function that allocates the kernel's `outputs` and takes its other arguments.

    An output has a dtype, or names the argument whose dtype it follows. Gradients are derived
    from the kernel, unless `backward(args, grads, wanted)` gives them in a dict by name.
    """
    if not isinstance(kernel, jit.Kernel):
        raise ArgumentError(
            f"lw.function takes a function decorated with @lw.kernel, not {kernel!r}."
        )
    _check_outputs(kernel, outputs)
    if not (backward is None or callable(backward)):
        raise DefinitionError(
            f"backward is a function of args, grads and wanted, not {backward!r}."
        )
    key = kernel, tuple(outputs.items()), backward
    return remember(_functions, key, lambda: Function(kernel, outputs, backward))


def _check_outputs(kernel: jit.Kernel, outputs: Outputs) -> None:
    title, kinds = kernel._definition.name, kernel._definition.kinds
    memories = {name: x for name, x in kinds.items() if isinstance(x, MemoryType)}
    if not (isinstance(outputs, Mapping) and outputs):
        raise DefinitionError(
            f"outputs is a dict from the names that '{title}' writes to their dtypes, as in "
            f'{{"c": lw.f32}} or {{"c": "a"}}, not {outputs!r}.'
        )
    if not (inputs := [x for x in memories if x not in outputs]):
        raise DefinitionError(f"'{title}' takes no tensor but its outputs, so it has no device.")
    for name, dtype in outputs.items():
        if name not in memories:
            raise DefinitionError(
                f"The output {name!r} is no Memory argument of '{title}': those are "
                f"{', '.join(memories)}."
            )
        if dtype not in (*inputs, *memories[name].dtypes):
            raise DefinitionError(
                f"The output '{name}' cannot have the dtype {dtype!r}. Give "
                f"{memories[name].dtype or 'one such as lw.f32'}, or name one of the inputs "
                f"({', '.join(inputs)})."
            )


class Function:
    """Its operator takes a variant's name, the axes' sizes, and the run-time arguments."""

    def __init__(
        self,
        kernel: jit.Kernel,
        outputs: Outputs,
        backward: Rule | None,
        tunings: Sequence[tuning.Tuning] = (),
    ) -> None:
        self.kernel, self._outputs, self._rule = kernel, dict(outputs), backward
        definition, self._tunings = kernel._definition, tuple(tunings)
        self.__name__, self.__doc__ = definition.name, kernel.__doc__
        self._handle = handle_for(self)
        self._variants: dict[Hashable, Variant] = {}
        self._named: dict[str, Variant] = {}

        kinds, records = definition.kinds, definition._structure.fields
        self._parameters = list(definition.signature.parameters)
        leaves = {name: x.leaves if x else [name] for name, x in records.items()}
        given = [x for x in self._parameters if not set(leaves[x]) <= set(outputs)]
        self.__signature__ = inspect.Signature([definition.signature.parameters[x] for x in given])
        self._given = given
        self._positional = all(
            x.kind != x.KEYWORD_ONLY for x in self.__signature__.parameters.values()
        )

        self._fixed = [name for name, kind in kinds.items() if kind in (bool, Const)]
        self._inputs = [name for name in kinds if name not in (*self._fixed, *outputs)]
        self._axes = {name: x.axes for name, x in kinds.items() if isinstance(x, MemoryType)}
        self._sized = sorted({axis for axes in self._axes.values() for axis in axes})
        self._operator = self._define()

    def __repr__(self) -> str:
        return f"<Function {self.__name__}>"

    def __reduce__(self) -> Any:
        if self._tunings:
            return Function, (self.kernel, self._outputs, self._rule, self._tunings)
        return function, (self.kernel, self._outputs, self._rule)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        found = self._operator(self._arguments(args, kwargs))
        return found[0] if len(found) == 2 else tuple(found[:-1])

    def tuned(self, file: str | os.PathLike[str]) -> Function:
        """A copy in which the file's entries also apply to the derived kernels that they name."""
        tunings = [*self._tunings, *tuning.read(Path(file))]
        return Function(self.kernel.tuned(file), self._outputs, self._rule, tunings)

    def launches(self, *args: Any, **kwargs: Any) -> list[tuple[jit.Kernel, Sequence[Any]]]:
        """Runs a call and its backward pass. Gives each kernel that ran, with its arguments.

        The outputs stand in for their own gradients, and no tensor's `grad` changes.
        """
        with torch.enable_grad(), jit.intercepted(listing := _Listing()):
            self(*args, **kwargs)
        return listing.launches

    # A call

    def _arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        asked = {} if "sizes" in self._given else kwargs.pop("sizes", None) or {}
        if kwargs or len(args) != len(self._given) or not self._positional:
            try:
                bound = self.__signature__.bind(*args, **kwargs)
            except TypeError as error:
                names = ", ".join(self._given)
                raise ArgumentError(
                    f"'{self.__name__}' takes the arguments {names}: {error}."
                ) from None
            bound.apply_defaults()
            args = list(bound.arguments.values())
        named = dict(zip(self._given, args))
        values = self.kernel._definition._structure.flatten(
            [named.get(x) for x in self._parameters]
        )
        named = dict(zip(self.kernel._definition.kinds, values))
        inputs, fixed = [named[x] for x in self._inputs], tuple([named[x] for x in self._fixed])
        sizes = self._asked(asked) if asked else {}
        for name, x in zip(self._inputs, inputs):
            axes = self._axes.get(name)
            if x is not None and isinstance(x, Tensor) == (axes is None):
                wanted = "a torch.Tensor" if axes is not None else "a Python number"
                raise ArgumentError(
                    f"The argument '{name}' of '{self.__name__}' must be {wanted}, "
                    f"not {type(x).__name__}."
                )
            if x is not None and axes:
                sizes = dict(zip(axes, x.shape)) | sizes
        dtypes = [x.dtype if isinstance(x, Tensor) else x is not None for x in inputs]
        if torch.compiler.is_dynamo_compiling():
            from lorawave import compiling

            variant = compiling.variant(self._handle, tuple(dtypes), fixed)
        else:
            variant = self._describe(tuple(dtypes), fixed)
        return self._takes(variant, tuple([sizes.get(x, -1) for x in self._sized]), *inputs)

    def _asked(self, sizes: Any) -> dict[str, int]:
        if not isinstance(sizes, Mapping):
            raise ArgumentError(f"sizes is a dict from axes to their sizes, not {sizes!r}.")
        found = {axis_name(axis) if is_axis(axis) else axis: n for axis, n in sizes.items()}
        for axis, size in found.items():
            if axis not in self._sized or not isinstance(size, int | torch.SymInt) or size < 0:
                raise ArgumentError(
                    f"Cannot give {axis} the size {size!r}. Give an integer from 0 for one of the "
                    f"axes of '{self.__name__}' ({', '.join(self._sized)})."
                )
        return found

    def _describe(self, dtypes: tuple[Any, ...], fixed: tuple[Any, ...]) -> str:
        """The name of the variant. `dtypes` has False for None, and True for a number."""

        def make() -> Variant:
            constants = dict(zip(self._fixed, fixed))
            constants |= {name: None for name, x in zip(self._inputs, dtypes) if x is False}
            known = {name: x for name, x in zip(self._inputs, dtypes) if isinstance(x, torch.dtype)}
            given = self.kernel, self._outputs, known, constants, self._tunings
            variant = unobserved(lambda: Variant(*given))
            return self._named.setdefault(variant.name, variant).renewed(variant)

        key = dtypes, fixed, repr(fixed)
        try:
            variant = remember(self._variants, key, make)
        except TypeError:
            return make().name  # It says which argument cannot be hashed.
        if variant.is_stale():
            variant = self._variants[key] = make()
        return variant.name

    # The operator

    def _define(self) -> Operator[Any, Any]:
        fields = [f"x{n}" for n in range(len(self._inputs))]
        results = [f"y{n}" for n in range(len(self._outputs))]
        to_field = dict(zip([*self._inputs, *self._outputs], fields + results))
        kinds: Any = self.kernel._definition.kinds
        types = [Any if name in self._axes else kinds[name] | None for name in self._inputs]
        heading = [("variant", str), ("sizes", tuple[int, ...])]
        make: Any = NamedTuple
        self._takes = make("Inputs", [*heading, *zip(fields, types)])
        gives = make("Results", [(x, Any) for x in (*results, "saved")])

        def own(wanted: frozenset[str]) -> frozenset[str]:
            return frozenset(x for x in self._inputs if to_field[x] in wanted)

        def derived(wanted: frozenset[str]) -> frozenset[str]:
            return frozenset() if self._rule else own(wanted)

        def unpacked(given: Any) -> tuple[Variant, dict[str, Any], dict[str, int]]:
            sizes = {
                x: n for x, n in zip(self._sized, given.sizes) if not isinstance(n, int) or n >= 0
            }
            return self._named[given.variant], dict(zip(self._inputs, given[2:])), sizes

        def forward(given: Any, wanted: frozenset[str]) -> Any:
            variant, inputs, sizes = unpacked(given)
            return gives(*variant.forward(inputs, sizes, derived(wanted)))

        def backward(given: Any, found: Any, grads: Any, wanted: frozenset[str]) -> Any:
            variant, inputs, sizes = unpacked(given)
            arguments = inputs | dict(zip(self._outputs, found))
            named = dict(zip(self._outputs, grads))
            if self._rule:
                gradients = self._by_rule(variant, arguments, named, own(wanted))
            else:
                gradients = variant.backward(arguments, found.saved, named, sizes, own(wanted))
            return {to_field[name]: gradients.get(name) for name in own(wanted)}

        def unsaved(given: Any, wanted: frozenset[str]) -> list[str]:
            if self._rule or not wanted:
                return []
            needs = self._named[given.variant].derivation(own(wanted)).needs
            return [field for name, field in to_field.items() if name not in needs]

        def check_captures(given: Any) -> None:
            if self._named[given.variant].is_stale():
                raise TraceError(
                    f"A Python value that '{self.__name__}' takes from outside has changed since "
                    "torch traced this call. Make it an argument of the kernel."
                )

        forward.__annotations__ = {"given": self._takes, "wanted": frozenset[str], "return": gives}
        name = re.sub(r"\W", "_", self.__name__, flags=re.ASCII)
        operator: Operator[Any, Any] = Operator(
            f"{name}_function", forward, outputs=results, unsaved=unsaved, replayed=check_captures
        )
        operator.backward(backward)
        return operator

    def _by_rule(
        self,
        variant: Variant,
        arguments: Mapping[str, Any],
        grads: Mapping[str, Tensor | None],
        wanted: frozenset[str],
    ) -> Mapping[str, Tensor | None]:
        definition, leaves = self.kernel._definition, {**variant.constants, **arguments}
        built = definition._structure.build([leaves[name] for name in definition.kinds])
        filled = {k: torch.zeros_like(leaves[k]) if x is None else x for k, x in grads.items()}
        assert self._rule is not None
        found = self._rule(SimpleNamespace(**dict(zip(self._parameters, built))), filled, wanted)
        if not (isinstance(found, Mapping) and wanted <= found.keys() <= set(self._inputs)):
            shown: Any = (
                f"those of {', '.join(found)}"
                if isinstance(found, Mapping)
                else type(found).__name__
            )
            raise DefinitionError(
                f"The backward rule of '{self.__name__}' must give a dict with the gradients of "
                f"{', '.join(sorted(wanted))}, but it gave {shown}."
            )
        for name in wanted:
            if (x := found[name]) is not None and getattr(x, "shape", None) != leaves[name].shape:
                shown = list(x.shape) if isinstance(x, Tensor) else x
                raise DefinitionError(
                    f"The backward rule of '{self.__name__}' must give '{name}' a tensor of shape "
                    f"{list(leaves[name].shape)}, not {shown}."
                )
        # Torch's operators may not return what they were given, nor one tensor twice.
        given = [x for x in (*leaves.values(), *grads.values()) if isinstance(x, Tensor)]
        fresh: dict[str, Tensor] = {}
        for name, x in ((k, x) for k, x in found.items() if k in wanted and x is not None):
            shared = any(x.untyped_storage() is y.untyped_storage() for y in given)
            given.append(fresh.setdefault(name, x.clone() if shared else x))
        return fresh


class _Listing(Rehearsal):
    def __init__(self) -> None:
        self.launches: list[tuple[jit.Kernel, Sequence[Any]]] = []

    def __call__(self, kernel: jit.Kernel, values: Sequence[Any]) -> None:
        self.launches.append((kernel, [x.detach() if isinstance(x, Tensor) else x for x in values]))
        with jit.intercepted(None):
            kernel(*values)
