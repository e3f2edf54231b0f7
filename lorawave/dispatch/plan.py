"""A plan: what an operator's Python does for one signature, as allocations and launches.

A small model waits for the host, not the GPU. So the Python runs once, with its launches held back,
and every call follows the list that this gives. The list also names the kernels before the first
is needed, which lets them compile together.
"""

from __future__ import annotations

import contextlib
import math
import operator
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lorawave import jit
from lorawave.compiled import CompiledKernel, emulation
from lorawave.dsl.errors import TraceError
from lorawave.runtime import private
from lorawave.runtime.binding import span
from lorawave.runtime.launch import run
from lorawave.runtime.signatures import picker

Results = Sequence[Tensor | None]
Body = Callable[[Sequence[Any]], Results]
Getter = Callable[[list[Any]], Any]
"""Takes a run's slots: its arguments, then its tensors in the order of their making."""

_EMPTY = {torch.empty, torch.empty_like, torch.empty_permuted, Tensor.new_empty}
_ZEROS = {torch.zeros, torch.zeros_like, Tensor.new_zeros}
_READS = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"}
_MARK = "_lorawave_base"
_POOLED_BYTES = 512 << 10  # A GPU writes so many in less time than their allocation takes.
_POOL_UNIT = 512  # Torch aligns its own tensors so.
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
    return (
        emulation.target,
        torch.are_deterministic_algorithms_enabled(),
        _poison,
        private.matmul_precision(),
    )


def rehearse(call: Callable[[], Any], backward: bool, checks: bool = False) -> bool:
    """Starts the compiles that the operators in `call` need, and says whether any is under way.

    It waits for none and launches nothing, so results hold nothing, and autograd sees no operator.
    `backward` adds the kernels for the gradients of those tensors that require one. With `checks`
    it raises, as the real call would, unless every kernel fits its target.
    """
    with torch.set_grad_enabled(backward), jit.intercepted(rehearsal := Rehearsal()):
        call()
    for compiled in rehearsal.kernels if checks else ():
        compiled.check()
    return any(compiled._pending for compiled in rehearsal.kernels)


class Rehearsal:
    def __init__(self) -> None:
        self.kernels: list[CompiledKernel] = []

    def __call__(self, kernel: jit.Kernel, values: Sequence[Any]) -> None:
        if (selection := kernel._select(values, None)) is not None:
            selection.compiled.preload(_without_memory(selection).call)
            self.kernels.append(selection.compiled)


class Plan:
    """`then` sees the body's results, which hold nothing, and what it gives is kept as `sequel`.

    A run allocates each tensor just before its first use, and drops it after its last. Small ones
    that only native code sees are parts of one. If the body ends with a launch, `latest` has the
    places of the results that this writes.
    """

    def __init__(
        self, body: Body, arguments: Sequence[Any], then: Callable[[Results], Any] | None = None
    ) -> None:
        recorder = _Recorder(arguments)
        with torch.no_grad(), jit.intercepted(recorder.hold), recorder:
            results = body(recorder.arguments)
        self._last, self.latest = recorder.last_launch(results)
        self._results = recorder.gather(results)
        self._steps: list[Any] = recorder.scheduled()
        self._blank = [None] * (recorder.count - len(arguments))
        self._launches = [x for _, x, _ in self._steps if isinstance(x, _Launch)]
        self.run: Callable[..., Results] = private.on_device(recorder.device, self._run)
        self.sequel: Any = then and then(results)

    def check(self) -> None:
        """Raises unless every kernel fits its target."""
        for launch in self._launches:
            launch.selection.compiled.check()

    def _run(self, arguments: Sequence[Any], later: list[Any] | None = None) -> Results:
        """With `later`, the launch that ends the body is left to the caller, in that list."""
        if self._launches:
            self._steps = [
                (fresh, step.ready() if isinstance(step, _Launch) else step, dead)
                for fresh, step, dead in self._steps
            ]
            self._launches = []
        slots, steps = [*arguments, *self._blank], self._steps
        if later is not None:
            steps = list(steps)
            fresh, last, dead = steps[self._last]
            steps[self._last] = fresh, lambda now: later.append(partial(last, list(now))), dead
        for fresh, step, dead in steps:
            for slot, allocate in fresh:
                slots[slot] = allocate()
            step(slots)
            for slot in dead:
                slots[slot] = None
        return self._results(slots)


class _Launch(NamedTuple):
    """Without a getter of its `tensors`, each is so many bytes into a slot, as `places` say."""

    selection: jit.Selection
    tensors: Getter | None
    places: Sequence[tuple[int, int]] = ()

    def ready(self) -> Getter:
        launch, views = self.selection.launch(False), self.tensors
        scalars, address = list(self.selection.call.scalars.values()), Tensor.data_ptr
        if views is not None:
            return lambda slots: run(launch, views(slots), scalars)
        tensors, shifts = picker([x for x, _ in self.places]), [x for _, x in self.places]
        if not any(shifts):
            return lambda slots: launch((), [*map(address, tensors(slots))], scalars)
        return lambda slots: launch(
            (), [*map(operator.add, map(address, tensors(slots)), shifts)], scalars
        )


class _Base(NamedTuple):
    """The tensor in a slot, as it was when the body ran."""

    slot: int
    layout: tuple[torch.Size, tuple[int, ...]]
    offset: int
    dtype: torch.dtype


class _Recorder(TorchFunctionMode):
    """Gives each new tensor a slot, and marks it and its views with that. It keeps none alive."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        super().__init__()
        self.count, self._recording = len(arguments), True
        # Each gets a view of its own, in case two are the same tensor.
        self.arguments = [
            self._marked(x.detach(), n) if isinstance(x, Tensor) else x
            for n, x in enumerate(arguments)
        ]
        self.device = next(x.device for x in arguments if isinstance(x, Tensor))
        self._allocators: dict[int, Callable[[], Tensor]] = {}
        self._zeros: set[int] = set()
        self._small: dict[int, int] = {}  # The bytes of those whose address alone is wanted.
        self._needed: set[int] = set()  # In the layout that they were made with.
        self._steps: list[tuple[Getter | _Launch, Collection[int]]] = []
        self._used: set[int] = set()  # By the step that is being made.
        self._written: set[int] = set()  # By the last launch.

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if not self._recording:
            return func(*args, **kwargs)
        if name in _READS:
            raise TraceError(
                "An operator's Python runs once for many calls: it cannot read values."
            )
        result = func(*args, **kwargs)
        parts = result if isinstance(result, tuple | list) and result else [result]
        if name == "__setitem__" or "out" in kwargs or (name.endswith("_") and name[-2] != "_"):
            self._torch_step(func, args, kwargs, None)
        elif not isinstance(parts[0], Tensor):
            pass
        elif args and isinstance(args[0], Tensor) and _shares_memory(parts[0], args[0]):
            for view in parts:
                setattr(view, _MARK, _base(args[0]))
        elif not isinstance(result, Tensor):
            self._torch_step(func, args, kwargs, whole := self._new_slot())
            for n, part in enumerate(parts):
                self._marked(part, slot := self._new_slot())
                self._used.add(whole)
                self._assign(slot, lambda slots, n=n: slots[whole][n])  # type: ignore[misc]
        else:
            self._marked(result, slot := self._new_slot())
            if func in _EMPTY or func in _ZEROS:
                self._allocators[slot] = _allocator(result, func in _ZEROS)
                size = result.untyped_storage().nbytes()
                if func in _ZEROS:
                    self._zeros.add(slot)
                elif 0 < size <= _POOLED_BYTES and result.device == self.device:
                    self._small[slot] = size
            else:
                self._torch_step(func, args, kwargs, slot)
        return result

    def hold(self, kernel: jit.Kernel, values: Sequence[Any]) -> None:
        self._recording = False
        try:
            with private.without_function_modes():
                if (selection := kernel._select(values, None)) is not None:
                    self._add(self._launch(selection))
        finally:
            self._recording = True

    def last_launch(self, results: Results) -> tuple[int, set[int]]:
        """The last step's number, and if it is a launch, the places of the results it writes."""
        ends = self._steps and isinstance(self._steps[-1][0], _Launch)
        slots = (x is not None and ends and _base(x).slot in self._written for x in results)
        return len(self._steps) - 1, {n for n, written in enumerate(slots) if written}

    def gather(self, results: Results) -> Getter:
        """Ends the recording."""
        absent = self._new_slot()
        slots = [absent if x is None else _base(x).slot for x in results]
        free = {x for x in slots if slots.count(x) == 1 and x in self._allocators} - self._needed
        for n, (x, slot) in enumerate(zip(results, slots)):
            if x is None or _is_whole(x):
                continue
            if slot in free and span(x) == x.untyped_storage().nbytes():
                self._allocators[slot] = _allocator(x, slot in self._zeros)  # It saves the view.
            else:
                slots[n] = self._new_slot()
                self._assign(slots[n], self._getter(x))
        self._steps.append((len, slots))  # It does nothing, but counts as a use.
        self._pool({slot: size for slot, size in self._small.items() if slot not in slots})
        return picker(slots)

    def _pool(self, sizes: dict[int, int]) -> None:
        """Moves these slots into a new one, unless a sanitizer may want each one's bounds."""
        if len(sizes) < 2 or os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING"):
            return
        pool, moved, end = self._new_slot(), {}, 0
        for slot, size in sizes.items():
            moved[slot] = pool, end
            end += -(-size // _POOL_UNIT) * _POOL_UNIT
        allocate = private.allocator(torch.empty(end, dtype=torch.uint8, device=self.device))
        # With all its bits set, any float is NaN.
        self._allocators[pool] = (lambda: allocate().fill_(255)) if _poisons() else allocate
        for n, (step, used) in enumerate(self._steps):
            if isinstance(step, _Launch) and step.places:
                places = [(*moved.get(slot, (slot, 0)), shift) for slot, shift in step.places]
                step = step._replace(places=[(slot, at + shift) for slot, at, shift in places])
                self._steps[n] = step, {pool if slot in moved else slot for slot in used}

    def scheduled(self) -> list[tuple[Any, Getter | _Launch, list[int]]]:
        """Each step, between the tensors that it is the first and the last to use."""
        last = {slot: n for n, (_, used) in enumerate(self._steps) for slot in used}
        waiting, final = dict(self._allocators), len(self._steps) - 1
        return [
            (
                [(slot, waiting.pop(slot)) for slot in used if slot in waiting],
                step,
                [slot for slot in used if slot >= len(self.arguments) and last[slot] == n < final],
            )
            for n, (step, used) in enumerate(self._steps)
        ]

    def _new_slot(self) -> int:
        self.count += 1
        return self.count - 1

    def _marked(self, x: Tensor, slot: int) -> Tensor:
        setattr(x, _MARK, _Base(slot, (x.shape, x.stride()), int(x.storage_offset()), x.dtype))
        return x

    def _slot(self, x: Tensor) -> int:
        self._used.add(slot := _base(x).slot)
        return slot

    def _add(self, step: Getter | _Launch) -> None:
        self._steps.append((step, self._used))
        self._used = set()

    def _getter(self, value: Any) -> Getter:
        if type(value) in (tuple, list):
            kind, parts = type(value), list(map(self._getter, value))
            return lambda slots: kind([part(slots) for part in parts])
        if not isinstance(value, Tensor):
            return lambda _: value
        slot, layout, shift = self._slot(value), (value.shape, value.stride()), _shift(value)
        self._small.pop(slot, None)
        if _is_whole(value):
            self._needed.add(slot)
            return operator.itemgetter(slot)
        return lambda slots: slots[slot].as_strided(*layout, slots[slot].storage_offset() + shift)

    def _torch_step(self, func: Any, args: Any, kwargs: dict[str, Any], slot: int | None) -> None:
        positional, named = self._getter(args), {k: self._getter(x) for k, x in kwargs.items()}

        def step(slots: list[Any]) -> Any:
            return func(*positional(slots), **{k: get(slots) for k, get in named.items()})

        if slot is None:
            self._add(step)
        else:
            self._assign(slot, step)

    def _assign(self, slot: int, value: Getter) -> None:
        self._used.add(slot)
        self._add(lambda slots: slots.__setitem__(slot, value(slots)))

    def _launch(self, selection: jit.Selection) -> _Launch:
        tensors, held = list(selection.call.tensors.values()), _without_memory(selection)
        selection.compiled.preload(held.call)
        self._written = {_base(selection.call.tensors[x]).slot for x in selection.call.written}
        if selection.emulated or selection.call.device.type not in ("cpu", "cuda"):
            return _Launch(held, self._getter(tensors))
        # Native code takes only addresses, so no view need be made.
        return _Launch(held, None, [(self._slot(x), _shift(x) * x.itemsize) for x in tensors])


def _base(x: Tensor) -> _Base:
    if (base := getattr(x, _MARK, None)) is None:
        raise TraceError("An operator's Python uses a tensor that is not among its inputs.")
    return base


def _shift(view: Tensor) -> int:
    if view.dtype != (base := _base(view)).dtype:
        raise TraceError("An operator's Python cannot view a tensor as another dtype.")
    return int(view.storage_offset()) - base.offset


def _is_whole(x: Tensor) -> bool:
    return not _shift(x) and (x.shape, x.stride()) == _base(x).layout


def _without_memory(selection: jit.Selection) -> jit.Selection:
    shapes = {
        name: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        for name, x in selection.call.tensors.items()
    }
    return selection._replace(call=selection.call._replace(tensors=shapes))


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()


def _poisons() -> bool:
    return _poison or torch.are_deterministic_algorithms_enabled()


def _allocator(like: Tensor, zeros: bool) -> Callable[[], Tensor]:
    allocate = private.allocator(like)
    if zeros:
        return lambda: allocate().zero_()
    if like.is_floating_point() and _poisons():
        return lambda: allocate().fill_(math.nan)
    return allocate
