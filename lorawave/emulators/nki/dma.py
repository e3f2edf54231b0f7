"""The DMA engines, which alone reach HBM."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lorawave.emulators.nki import dtypes
from lorawave.emulators.nki.core import Violation, current, instruction
from lorawave.emulators.nki.enums import HBM, SBUF, DgeMode, Engine, OobMode, choose
from lorawave.emulators.nki.operands import check_same_dtype, constant, located, put
from lorawave.emulators.nki.operators import SUM, resolve
from lorawave.emulators.nki.tensor import Tensor

_AXES = {2: (1, 0), 3: (2, 1, 0), 4: (3, 1, 2, 0)}
_SOURCES = 16


class _End:
    """One end of a transfer, with its run-time offsets applied."""

    def __init__(self, role: str, value: object, oob_mode: OobMode) -> None:
        choose("oob_mode", oob_mode, *OobMode)
        self.tensor = tensor = located(role, value, SBUF + HBM)
        self.parts: list[Tensor | None] = [tensor]  # equal runs of elements; None if skipped
        if (indirection := tensor.indirection) is None:
            return
        if indirection.per_partition:
            tensor = replace(tensor, shape=(1, *tensor.shape[1:]))
        self.parts = []
        for index in indirection.indices().tolist():
            part = tensor.displaced(index * indirection.step)
            inside = 0 <= index < indirection.size and part.fits()
            if not inside and oob_mode is OobMode.error:
                raise Violation(f"the run-time offset of {role}, {index}, is out of bounds")
            self.parts.append(part if inside else None)

    def present(self) -> np.ndarray:
        """Which elements are not skipped."""
        kept = np.array([part is not None for part in self.parts])
        return kept.repeat(self.tensor.size // len(kept)).reshape(self.tensor.shape)

    def read(self) -> np.ndarray:
        if self.tensor.indirection is None:
            return self.tensor.data
        values = np.zeros(self.tensor.shape, self.tensor.dtype.storage)
        for run, part in zip(values.reshape(len(self.parts), -1), self.parts):
            if part is not None:
                run[...] = part.data.ravel()
        return values

    def write(self, values: np.ndarray) -> None:
        offsets = [part.offset for part in self.parts if part is not None]
        if len(set(offsets)) < len(offsets):
            raise Violation("the indices of a scatter must be distinct")
        for run, part in zip(np.split(values, len(self.parts)), self.parts):
            if part is not None:
                put(part, run)

    def hbm_bytes(self, elements: int) -> int:
        return 0 if self.tensor.on_chip else elements * self.tensor.dtype.itemsize


def _deliver(
    dst: _End, sources: Sequence[_End], values: np.ndarray, axes: Sequence[int] | None = None
) -> None:
    """Writes `values` wherever no end of the transfer is skipped, and counts the traffic."""
    values, moved = values.reshape(dst.tensor.shape), values.size
    if any(None in end.parts for end in (dst, *sources)):
        present = dst.present()
        for source in sources:
            mask = source.present()
            present &= (mask.transpose(axes) if axes else mask).reshape(present.shape)
        values, moved = np.where(present, values, dst.read()), int(present.sum())
    dst.write(values)
    counts = current().counts
    counts.hbm_read_bytes += sum(source.hbm_bytes(moved) for source in sources)
    counts.hbm_written_bytes += dst.hbm_bytes(moved)


def _check_sizes(dst: Tensor, src: Tensor) -> None:
    if dst.size != src.size:
        raise Violation(f"dst {dst.shape} and src {src.shape} differ in their number of elements")


def _check_priority(priority: int | None) -> None:
    if priority is not None:
        raise Violation("priority needs trn3")


@instruction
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
    _deliver(target, [source], dtypes.convert(source.read(), src.dtype, dst.dtype))


@instruction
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
    _deliver(target, [source], source.read().transpose(order), order)


@instruction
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
    total = np.zeros(dst.size, np.float32)
    for source, scale in zip(sources, scales or [1.0] * len(srcs)):
        _check_sizes(dst, source.tensor)
        total += dtypes.widen(source.read()).ravel() * constant("a scale", scale)
    _deliver(target, sources, dtypes.narrow(total, dst.dtype))
