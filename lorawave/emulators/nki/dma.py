"""The DMA engines, which alone reach HBM."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from lorawave.emulators.nki import dtypes, lnc
from lorawave.emulators.nki.core import P, Violation, current, instruction
from lorawave.emulators.nki.enums import HBM, SBUF, DgeMode, Engine, OobMode, choose
from lorawave.emulators.nki.operands import check_distinct, check_same_dtype, constant, located
from lorawave.emulators.nki.operators import SUM, resolve
from lorawave.emulators.nki.tensor import Tensor

_AXES = {2: (1, 0), 3: (2, 1, 0), 4: (3, 1, 2, 0)}
_SOURCES = 16


class _End:
    """One end of a transfer, with its run-time offsets applied.

    It has one part for each offset. `kept` says which of them are not skipped.
    """

    def __init__(self, role: str, value: object, oob_mode: OobMode) -> None:
        choose("oob_mode", oob_mode, *OobMode)
        self.tensor = self.part = tensor = located(role, value, SBUF + HBM)
        self.kept, self.indices, self.step = np.ones(1, bool), np.zeros(1, int), 0
        if (indirection := tensor.indirection) is None:
            return
        if indirection.per_partition:
            self.part = replace(tensor, shape=(1, *tensor.shape[1:]))
        indices, self.step = indirection.indices(), indirection.step
        self.kept = (indices >= 0) & (indices < indirection.size)
        self.indices = indices[self.kept]
        wrong = indices[~self.kept].tolist() if oob_mode is OobMode.error else []
        if self.indices.size:  # Only an index is checked, so a part that it starts must fit.
            ends = int(self.indices.min()), int(self.indices.max())
            wrong += [n for n in ends if not self.part.displaced(n * self.step).fits()]
        if wrong:
            raise Violation(f"the run-time offset of {role}, {wrong[0]}, is out of bounds")

    def _parts(self, memory: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """A view with a part for every index up to the largest, to be indexed by `_chosen`."""
        part, low = self.part, int(self.indices.min())
        shape, steps = (int(self.indices.max()) - low + 1, *part.shape), (self.step, *part.steps)
        start = part.offset + low * self.step
        return replace(part, shape=shape, steps=steps, offset=start).over(memory, dtype)

    @property
    def _chosen(self) -> np.ndarray | slice:
        return self.indices - self.indices.min() if len(self.indices) > 1 else slice(None)

    def get(self, memory: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """The parts that are kept, out of bytes that are laid out as the allocation's."""
        return self._parts(memory, dtype)[self._chosen]

    def set(self, memory: np.ndarray, values: np.ndarray) -> None:
        self._parts(memory, values.dtype)[self._chosen] = values

    def restrict(self, kept: np.ndarray) -> None:
        """Also skips what the other end does."""
        if len(kept) > len(self.kept):
            first, *rest = self.tensor.shape
            if first != len(kept):
                raise Violation("both ends of a gather or a scatter need a row for each index")
            whole = self.part.displaced(int(self.indices[0]) * self.step)
            self.part, self.step = replace(whole, shape=(1, *rest)), whole.steps[0]
            self.indices = np.flatnonzero(kept)
        elif len(kept) == len(self.kept):
            self.indices = self.indices[kept[self.kept]]

    def read(self) -> np.ndarray:
        lnc.note_read(self)
        values = self.get(self.tensor.allocation.memory, self.tensor.dtype.storage)
        current().counts.hbm_read_bytes += 0 if self.tensor.on_chip else values.nbytes
        return values.reshape(-1, *self.tensor.shape[1:])

    def write(self, values: np.ndarray) -> None:
        if len(self.indices) > 1 and len(np.unique(self.indices)) < len(self.indices):
            raise Violation("the indices of a scatter must be distinct")
        check_distinct(self.part)
        values = values.reshape(-1, *self.part.shape)
        lnc.note_write(self, values)
        self.set(self.tensor.allocation.memory, values)
        current().counts.hbm_written_bytes += 0 if self.tensor.on_chip else values.nbytes


def _moves(*ends: _End) -> bool:
    """Makes every end skip what any does. False if nothing is left."""
    kept = functools.reduce(np.logical_and, (end.kept for end in ends))
    if kept.any() and not kept.all():
        for end in ends:
            end.restrict(kept)
    return bool(kept.any())


def _transfer(function: Callable[P, None]) -> Callable[P, None]:
    """An instruction whose `dst` is known to be written from the time that it is traced."""
    issue = instruction(function)

    @functools.wraps(function)
    def noting(*args: P.args, **kwargs: P.kwargs) -> None:
        if isinstance(dst := args[0] if args else kwargs.get("dst"), Tensor):
            dst.allocation.written = True
        issue(*args, **kwargs)

    return noting


def _check_sizes(dst: Tensor, src: Tensor) -> None:
    if dst.size != src.size:
        raise Violation(f"dst {dst.shape} and src {src.shape} differ in their number of elements")


def _check_priority(priority: int | None) -> None:
    if priority is not None:
        raise Violation("priority needs trn3")


@_transfer
def dma_copy(
    dst: Tensor,
    src: Tensor,
    priority: int | None = None,
    oob_mode: OobMode = OobMode.error,
    dge_mode: DgeMode = DgeMode.unknown,
    engine: Engine = Engine.unknown,
    name: str | None = None,
    *,
    dma_engines: object = None,
) -> None:
    target, source = _End("dst", dst, oob_mode), _End("src", src, oob_mode)
    _check_sizes(dst, src)
    _check_priority(priority)
    choose("dge_mode", dge_mode, *DgeMode)
    choose("engine", engine, Engine.sync, Engine.scalar, Engine.unknown)
    if dge_mode is DgeMode.hwdge:
        check_same_dtype(dst, src)
    elif engine is not Engine.unknown:
        raise Violation("engine can be chosen only with dge_mode.hwdge")
    if _moves(target, source):
        target.write(dtypes.convert(source.read(), src.dtype, dst.dtype))


@_transfer
def dma_transpose(
    dst: Tensor,
    src: Tensor,
    axes: Sequence[int] | None = None,
    priority: int | None = None,
    dge_mode: DgeMode = DgeMode.unknown,
    oob_mode: OobMode = OobMode.error,
    name: str | None = None,
) -> None:
    target, source = _End("dst", located("dst", dst, SBUF), oob_mode), _End("src", src, oob_mode)
    check_same_dtype(dst, src)
    _check_priority(priority)
    order = _AXES.get(src.ndim)
    if order is None or tuple(axes or order) != order:
        raise Violation(f"axes must be one of {list(_AXES.values())}, to match src {src.shape}")
    if dst.shape != (shape := tuple(src.shape[axis] for axis in order)):
        raise Violation(f"dst must have shape {shape}, not {dst.shape}")
    gathers = src.indirection is not None and src.indirection.per_partition
    choose("dge_mode", dge_mode, DgeMode.unknown, DgeMode.swdge if gathers else DgeMode.hwdge)
    if gathers or dge_mode is DgeMode.hwdge:
        if src.dtype.itemsize != 2 or src.shape[-1] > 128:
            raise Violation("this mode needs a 2-byte dtype and a last size of at most 128")
        if src.shape[0] % 16 if gathers else src.ndim == 2 and src.shape[0] != 16:
            raise Violation(f"this mode moves 16 rows at a time, but src has {src.shape[0]}")
    if gathers and not source.kept.all():
        raise Violation("a transpose that skips rows is not simulated")
    if _moves(target, source):
        target.write(source.read().transpose(order))


@_transfer
def dma_compute(
    dst: Tensor,
    srcs: Sequence[Tensor],
    reduce_op: object,
    scales: Sequence[float] | None = None,
    unique_indices: bool = True,
    oob_mode: OobMode = OobMode.error,
    name: str | None = None,
) -> None:
    resolve("reduce_op", reduce_op, SUM)
    if not 1 <= len(srcs) <= _SOURCES:
        raise Violation(f"srcs holds 1 to {_SOURCES} tensors, not {len(srcs)}")
    if scales is not None and len(scales) != len(srcs):
        raise Violation("scales must hold one number for each source")
    target, sources = _End("dst", dst, oob_mode), [_End("a source", s, oob_mode) for s in srcs]
    for source in sources:
        _check_sizes(dst, source.tensor)
    if _moves(target, *sources):
        factors = [constant("a scale", scale) for scale in scales or [1.0] * len(srcs)]
        terms = [dtypes.widen(x.read()).ravel() * factor for x, factor in zip(sources, factors)]
        target.write(dtypes.narrow(functools.reduce(np.add, terms), dst.dtype))
