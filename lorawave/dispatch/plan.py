"""A plan: what an operator's Python does for one signature, as allocations and launches.

A small model waits for the host, not the GPU. So the Python runs once, with its launches held back,
and every call follows the list that this gives. The list also names the kernels before the first
is needed, which lets them compile together.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lorawave import jit
from lorawave.compiled import emulation
from lorawave.dsl.errors import TraceError
from lorawave.runtime import private
from lorawave.runtime.signatures import picker

Results = Sequence[Tensor | None]
Body = Callable[[Sequence[Any]], Results]
Getter = Callable[[list[Any]], Any]
"""Takes a run's slots: its arguments, then its tensors in the order of their making."""

_EMPTY = {torch.empty, torch.empty_like, torch.empty_permuted, Tensor.new_empty}
_READS = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"}
_poison = False


@contextlib.contextmanager
def poisoned() -> Iterator[None]:
    """For checks. Operators' fresh floats hold NaN, which shows those that no kernel writes."""
    global _poison
    before, _poison = _poison, True
    try:
        yield
    finally:
        _poison = before


def settings() -> tuple[Any, ...]:
    """What a plan depends on besides its arguments."""
    return emulation.target, torch.are_deterministic_algorithms_enabled(), _poison


def rehearse(call: Callable[[], Any], backward: bool) -> bool:
    """Starts the compiles that the operators in `call` need, and says whether any is under way.

    It waits for none and launches nothing, so results hold nothing, and autograd sees no operator.
    `backward` adds the kernels for the gradients of those tensors that require one.
    """
    with torch.set_grad_enabled(backward), jit.intercepted(rehearsal := Rehearsal()):
        call()
    return rehearsal.compiles


class Rehearsal:
    compiles = False

    def __call__(self, kernel: jit.Kernel, values: Sequence[Any]) -> None:
        if (selection := kernel._select(values, None)) is not None:
            self.compiles |= _Launch(selection, tuple).selection.compiled._pending


class Plan:
    """`then` sees the body's results, which hold nothing, once its kernels are compiling."""

    def __init__(
        self, body: Body, arguments: Sequence[Any], then: Callable[[Results], None] | None = None
    ) -> None:
        with torch.no_grad():
            # Each gets a view of its own, in case two are the same tensor.
            arguments = [x.detach() if isinstance(x, Tensor) else x for x in arguments]
            recorder = _Recorder(arguments)
            with jit.intercepted(recorder.hold), recorder:
                results = body(arguments)
        self._allocations = recorder.allocations
        steps, recorder.steps = recorder.steps, []  # A cycle would keep the tensors alive.
        self._pending = [make() for make in steps]
        self._results = list(map(recorder.getter, results))
        device = next(x.device for x in arguments if isinstance(x, Tensor))
        self.run: Body = private.on_device(device, self._run)
        self._steps: list[Getter] | None = None
        if then is not None:
            then(results)

    def check(self) -> None:
        """Raises unless every kernel fits its target."""
        for step in self._pending:
            if isinstance(step, _Launch):
                step.selection.compiled.check()

    def _run(self, arguments: Sequence[Any]) -> Results:
        if (steps := self._steps) is None:
            ready = [x.step() if isinstance(x, _Launch) else x for x in self._pending if x]
            steps = self._steps = ready
        slots = [*arguments, *[allocate() for allocate in self._allocations]]
        for step in steps:
            step(slots)
        return [result(slots) for result in self._results]


class _Launch:
    """It keeps none of the tensors that it was recorded with."""

    def __init__(self, selection: jit.Selection, tensors: Getter) -> None:
        shapes = {
            name: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
            for name, x in selection.call.tensors.items()
        }
        self.selection = selection._replace(call=selection.call._replace(tensors=shapes))
        self._tensors = tensors
        selection.compiled.preload(self.selection.call)

    def step(self) -> Getter:
        launch, tensors = self.selection.launch(may_overlap=False), self._tensors
        scalars = list(self.selection.call.scalars.values())
        return lambda slots: launch(tensors(slots), scalars)


class _Recorder(TorchFunctionMode):
    """Gives each new tensor a slot, and follows each view back to one."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        super().__init__()
        self.allocations: list[Callable[[], Tensor | None]] = []
        self.steps: list[Callable[[], Getter | _Launch | None]] = []  # To call outside the mode.
        self._slots = list(arguments)
        self._origins = {id(x): (n, x) for n, x in enumerate(arguments)}  # x keeps its id taken.

    def hold(self, kernel: jit.Kernel, values: Sequence[Any]) -> None:
        self.steps.append(functools.partial(self._launch, kernel, values))

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name in _READS:
            raise TraceError(
                "An operator's Python runs once for many calls: it cannot read values."
            )
        result = func(*args, **kwargs)
        parts = result if isinstance(result, tuple | list) and result else [result]
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            self.steps.append(functools.partial(self._torch_step, func, args, kwargs, None))
        elif not isinstance(parts[0], Tensor):
            pass
        elif args and isinstance(args[0], Tensor) and _shares_memory(parts[0], args[0]):
            self._origins |= {id(x): (self._origin(args[0]), x) for x in parts}
        else:
            self._origins[id(result)] = (slot := len(self._slots)), result
            self._slots.append(result)
            self.allocations.append(_allocator(result) if func in _EMPTY else type(None))
            if func not in _EMPTY:
                self.steps.append(functools.partial(self._torch_step, func, args, kwargs, slot))
        return result

    def _origin(self, tensor: Tensor) -> int:
        if id(tensor) not in self._origins:
            raise TraceError("An operator's Python uses a tensor that is not among its inputs.")
        return self._origins[id(tensor)][0]

    def getter(self, value: Any) -> Getter:
        if type(value) in (tuple, list):
            kind, parts = type(value), list(map(self.getter, value))
            return lambda slots: kind([part(slots) for part in parts])
        if not isinstance(value, Tensor):
            return lambda _: value
        base = self._slots[slot := self._origin(value)]
        layout, shift = (
            (value.shape, value.stride()),
            value.storage_offset() - base.storage_offset(),
        )
        if (layout, shift) == ((base.shape, base.stride()), 0):
            return operator.itemgetter(slot)
        return lambda slots: slots[slot].as_strided(*layout, slots[slot].storage_offset() + shift)

    def _torch_step(self, func: Any, args: Any, kwargs: dict[str, Any], slot: int | None) -> Getter:
        positional, named = self.getter(args), {k: self.getter(x) for k, x in kwargs.items()}

        def step(slots: list[Any]) -> None:
            result = func(*positional(slots), **{k: get(slots) for k, get in named.items()})
            if slot is not None:
                slots[slot] = result

        return step

    def _launch(self, kernel: jit.Kernel, values: Sequence[Any]) -> _Launch | None:
        if (selection := kernel._select(values, None)) is None:
            return None
        tensors = list(selection.call.tensors.values())
        slots = list(map(self._origin, tensors))
        # Native code takes only a tensor's address, so a view that starts there need not be made.
        native = not selection.emulated and selection.call.device.type in ("cpu", "cuda")
        if native and all(
            x.data_ptr() == self._slots[n].data_ptr() for x, n in zip(tensors, slots)
        ):
            return _Launch(selection, picker(slots))
        return _Launch(selection, self.getter(tensors))


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    allocate = private.allocator(like)
    if like.is_floating_point() and (_poison or torch.are_deterministic_algorithms_enabled()):
        return lambda: allocate().fill_(math.nan)
    return allocate
