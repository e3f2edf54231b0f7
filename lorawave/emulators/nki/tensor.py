"""Allocations, and the strided views that NKI source takes of them.

A view is an offset and one step per dimension, in elements. On chip the allocation is a matrix
with a row per partition, so `tile[32:64, 8:]` of a 128 x 512 tile has offset 32 * 512 + 8 and
steps (512, 1). No view may change the first step, or reach from one row into the next.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lorawave.emulators.nki import dtypes
from lorawave.emulators.nki.core import BANK_BYTES, PARTITIONS, Lease, Violation, current
from lorawave.emulators.nki.dtypes import DType
from lorawave.emulators.nki.enums import CHIP, SBUF, MemoryRegion, choose

Shape = tuple[int, ...]

_NAN_BYTE = 0xFF  # repeated, it is a NaN of every float dtype
_POISON_BYTE = 0xA5
_FREE_DIMENSIONS = 4


class Allocation:
    """Bytes in one memory. `touched` is what `lnc` remembers of them."""

    def __init__(self, memory: np.ndarray, region: MemoryRegion, row_bytes: int = 0) -> None:
        self.memory = memory
        self.region = region
        self.row_bytes = row_bytes
        self.block = current().block
        self.written = False
        self.touched: np.ndarray | None = None
        # PSUM remembers what wrote each element: see `Tensor.writers`.
        self.writers = np.zeros(memory.size if region is MemoryRegion.psum else 0, np.uint8)

    def poison(self, dtype: DType) -> None:
        self.memory.fill(_POISON_BYTE if dtype.is_integer else _NAN_BYTE)
        self.writers.fill(0)


class Register:
    """An integer that is known only on the device, so Python cannot compute with it."""

    def __init__(self, value: int = 0) -> None:
        self.value, self.block = value, current().block

    def __bool__(self) -> bool:
        raise Violation("a scalar's value is not known while the kernel is traced")

    def recorded(self) -> Register:
        if not self.block.is_open:
            raise Violation("a scalar from a loop's body or a branch is used outside it")
        return self


class Span(NamedTuple):
    """The result of `nl.ds`."""

    start: int
    size: int


class Indirection(NamedTuple):
    """A run-time index along one dimension of the tensor that a pattern was taken of."""

    source: Tensor | Register
    per_partition: bool
    step: int
    size: int

    def recorded(self) -> Indirection:
        return self._replace(source=self.source.recorded())

    def indices(self) -> np.ndarray:
        if isinstance(self.source, Register):
            return np.array([self.source.value])
        return self.source.data.astype(np.int64).ravel()


def integer(role: str, value: object) -> int:
    if not isinstance(value, int | np.integer):
        raise Violation(f"{role} must be a compile-time integer, not {value!r}")
    return int(value)


def pairs(pattern: Sequence[Sequence[int]]) -> tuple[Shape, Shape]:
    """The steps and the counts of a list of `[step, count]` pairs."""
    if not pattern or any(len(pair) != 2 or pair[1] < 1 for pair in pattern):
        raise Violation(f"a pattern is a list of [step, count] with positive counts, not {pattern}")
    return (
        tuple(integer("a step", step) for step, _ in pattern),
        tuple(integer("a count", count) for _, count in pattern),
    )


def dense_steps(shape: Shape) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def reach(shape: Shape, steps: Shape) -> tuple[int, int]:
    """The lowest and the highest element of a view, relative to its first."""
    spans = [(size - 1) * step for size, step in zip(shape, steps)]
    return sum(s for s in spans if s < 0), sum(s for s in spans if s > 0)


def allocate(shape: Sequence[int], dtype: DType, region: MemoryRegion) -> Tensor:
    dtype = dtypes.checked(dtype)
    choose("buffer", region, *MemoryRegion)
    shape = tuple(integer("a size", size) for size in shape)
    if not shape or min(shape) < 1:
        raise Violation(f"a tensor's sizes must be positive, not {shape}")
    if region in CHIP and len(shape) < 2:
        raise Violation(f"a tile needs a partition axis and a free axis, but its shape is {shape}")
    if region in CHIP and shape[0] > PARTITIONS:
        raise Violation(f"a tile spans at most {PARTITIONS} partitions, but its shape is {shape}")
    core, row_bytes, lease = current(), math.prod(shape[1:]) * dtype.itemsize, None
    if region in SBUF:
        lease = Lease(core.sbuf, row_bytes)
    elif region in CHIP:
        lease = Lease(core.psum, -(-row_bytes // BANK_BYTES))
    allocation = Allocation(np.empty(shape[0] * row_bytes, np.uint8), region, row_bytes)
    tensor = Tensor(allocation, dtype, shape, dense_steps(shape), lease=lease)
    if region is MemoryRegion.shared_hbm:
        core.allocated += 1
        if core.number:
            first = core.shared[core.allocated - 1 : core.allocated]
            if [(x.shape, x.dtype) for x in first] != [(shape, dtype)]:
                raise Violation("both cores must allocate the same tensors in shared_hbm")
            return first[0]
        core.shared.append(tensor)
    else:
        core.record(lambda: allocation.poison(dtype))
    return tensor


@dataclass(slots=True, eq=False, repr=False)
class Tensor:
    """A view of an allocation: NKI's `NkiTensor`."""

    allocation: Allocation
    dtype: DType
    shape: Shape
    steps: Shape
    offset: int = 0
    indirection: Indirection | None = None
    lease: Lease | None = None

    def recorded(self) -> Tensor:
        block = self.allocation.block
        if not block.is_open:
            raise Violation("a tensor from a loop's body or a branch is used outside it")
        if self.buffer is MemoryRegion.psum and block is not current().block:
            raise Violation("a tile in psum cannot carry values into a loop's body or a branch")
        indirection = self.indirection and self.indirection.recorded()
        return replace(self, indirection=indirection, lease=None)

    def __repr__(self) -> str:
        return f"a {self.dtype} tensor of shape {self.shape} in {self.buffer.name}"

    def __bool__(self) -> bool:
        raise Violation("a tensor's value is not known while the kernel is traced")

    @property
    def buffer(self) -> MemoryRegion:
        return self.allocation.region

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def on_chip(self) -> bool:
        return self.allocation.region in CHIP

    @property
    def extent(self) -> tuple[int, int]:
        """The number of partitions, and of elements in each."""
        return self.shape[0], math.prod(self.shape[1:])

    @property
    def origin(self) -> tuple[int, int]:
        """The partition of the first element, and its byte within that partition."""
        return divmod(self.offset * self.dtype.itemsize, self.allocation.row_bytes)

    @property
    def data(self) -> np.ndarray:
        return self.over(self.allocation.memory, self.dtype.storage)

    @property
    def writers(self) -> np.ndarray:
        """For each PSUM element: 0 if unwritten, -1 if a matmul wrote it last, otherwise 1."""
        return self.over(self.allocation.writers, np.dtype(f"i{self.dtype.itemsize}"))

    def over(self, memory: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """The same view of other bytes."""
        width = dtype.itemsize
        strides = [step * width for step in self.steps]
        return np.ndarray(self.shape, dtype, memory.data, self.offset * width, strides)

    def fits(self) -> bool:
        """Whether the view lies inside its allocation."""
        width, allocation = self.dtype.itemsize, self.allocation
        if self.on_chip:
            partition, byte = self.origin
            low, high = reach(self.shape[1:], self.steps[1:])
            rows = allocation.memory.size // allocation.row_bytes
            in_row = byte + low * width >= 0 and byte + high * width < allocation.row_bytes
            return in_row and 0 <= partition <= rows - self.shape[0]
        low, high = reach(self.shape, self.steps)
        return self.offset + low >= 0 and (self.offset + high) * width < allocation.memory.size

    def displaced(self, elements: int) -> Tensor:
        return Tensor(self.allocation, self.dtype, self.shape, self.steps, self.offset + elements)

    def _derive(
        self, shape: Sequence[int], steps: Sequence[int], offset: int, dtype: DType | None = None
    ) -> Tensor:
        dtype = dtype or self.dtype
        if self.indirection is not None:
            raise Violation("a view with a run-time offset cannot be viewed again")
        if len(shape) < (2 if self.on_chip else 1):
            shape, steps = [*shape, 1], [*steps, 1]
        if self.on_chip and shape[0] > 1 and steps[0] * dtype.itemsize != self.allocation.row_bytes:
            raise Violation(
                "a view on chip must keep the partition axis first, one partition at a time: its "
                f"first step is {steps[0]}, not {self.allocation.row_bytes // dtype.itemsize}"
            )
        return Tensor(self.allocation, dtype, tuple(shape), tuple(steps), offset, None, self.lease)

    def __getitem__(self, key: Any) -> Tensor:
        keys = list(key) if type(key) is tuple else [key]
        if Ellipsis in keys:
            at = keys.index(Ellipsis)
            keys[at : at + 1] = [slice(None)] * (self.ndim - len(keys) + 1)
        if len(keys) > self.ndim:
            raise Violation(f"{len(keys)} indices are too many for {self}")
        shape, steps, offset = [], [], self.offset
        for dim, (index, size, step) in enumerate(zip(keys, self.shape, self.steps)):
            start, count, stride = _selection(index, size, dim)
            offset += start * step
            if isinstance(index, slice | Span) or (dim == 0 and self.on_chip):
                shape.append(count)
                steps.append(step * stride)
        rest = len(keys)
        return self._derive([*shape, *self.shape[rest:]], [*steps, *self.steps[rest:]], offset)

    def ap(
        self,
        pattern: Sequence[Sequence[int]],
        offset: int | None = None,
        scalar_offset: Tensor | Register | None = None,
        vector_offset: Tensor | None = None,
        indirect_dim: int = 0,
        dtype: DType | None = None,
    ) -> Tensor:
        if self.offset and offset is not None:
            raise Violation(
                "AWS's documents disagree on whether .ap(offset=) adds to the offset of a slice; "
                "call .ap on the whole tensor"
            )
        dtype = dtypes.checked(dtype or self.dtype)
        steps, shape = pairs(pattern)
        start = self.offset * self.dtype.itemsize // dtype.itemsize
        view = self._derive(shape, steps, start + integer("offset", offset or 0), dtype)
        if self.on_chip:
            check_free_axes(steps[1:], shape[1:])
        if scalar_offset is not None and vector_offset is not None:
            raise Violation("a pattern takes scalar_offset or vector_offset, not both")
        step = self.steps[indirect_dim] * self.dtype.itemsize // dtype.itemsize
        if vector_offset is not None:
            if self.on_chip or indirect_dim != 0:
                raise Violation("vector_offset selects along dimension 0 of a tensor in HBM")
            _check_index("vector_offset", vector_offset, shape[0])
            view.indirection = Indirection(vector_offset, True, step, self.shape[0])
        elif scalar_offset is not None:
            if not isinstance(scalar_offset, Register):
                _check_index("scalar_offset", scalar_offset, 1)
            view.indirection = Indirection(scalar_offset, False, step, self.shape[indirect_dim])
        elif not view.fits():
            raise Violation(f"pattern {pattern} at offset {offset or 0} reaches outside {self}")
        return view

    def broadcast(self, dim: int, size: int) -> Tensor:
        dim = self._dim(dim)
        if self.shape[dim] != 1:
            raise Violation(f"only a dimension of size 1 broadcasts, not dimension {dim} of {self}")
        return self._splice(dim, dim + 1, (size,), (0,))

    def expand_dim(self, dim: int) -> Tensor:
        return self.reshape((*self.shape[:dim], 1, *self.shape[dim:]))

    def squeeze_dim(self, dim: int) -> Tensor:
        return self.reshape_dim(dim, ())

    def flatten_dims(self, start_dim: int, end_dim: int) -> Tensor:
        start, stop = self._dim(start_dim), self._dim(end_dim) + 1
        merged = math.prod(self.shape[start:stop])
        return self.reshape((*self.shape[:start], merged, *self.shape[stop:]))

    def reshape_dim(self, dim: int, shape: Sequence[int]) -> Tensor:
        dim = self._dim(dim)
        return self.reshape((*self.shape[:dim], *shape, *self.shape[dim + 1 :]))

    def reshape(self, shape: Sequence[int]) -> Tensor:
        try:
            view = self.data.reshape(shape, copy=False)
        except ValueError:
            raise Violation(f"no view of {self} has shape {tuple(shape)}") from None
        if self.on_chip and view.shape[0] != self.shape[0]:
            raise Violation(f"a reshape must keep the partition axis of {self}")
        return self._derive(view.shape, [s // view.itemsize for s in view.strides], self.offset)

    def permute(self, dims: Sequence[int]) -> Tensor:
        if sorted(dims) != list(range(self.ndim)):
            raise Violation(f"{dims} does not permute the dimensions of {self}")
        if self.on_chip and dims[0] != 0:
            raise Violation("a view on chip must keep the partition axis first")
        shape, steps = [self.shape[d] for d in dims], [self.steps[d] for d in dims]
        return self._derive(shape, steps, self.offset)

    def select(self, dim: int, index: int) -> Tensor:
        return self[(slice(None),) * self._dim(dim) + (index,)]

    def slice(self, dim: int, start: int, end: int, step: int = 1) -> Tensor:
        return self[(slice(None),) * self._dim(dim) + (slice(start, end, step),)]

    def view(self, dtype: DType) -> Tensor:
        """The same bytes as another dtype. A change of width rescales the last dimension."""
        width = dtypes.checked(dtype).itemsize
        byte = self.offset * self.dtype.itemsize
        try:
            view = self.data.view(dtype.storage)
        except ValueError:
            view = None
        if view is None or any(n % width for n in (byte, *view.strides)):
            raise Violation(f"the bytes of {self} do not line up as {dtype}")
        return self._derive(view.shape, [s // width for s in view.strides], byte // width, dtype)

    def is_contiguous(self) -> bool:
        return self.data.flags.c_contiguous

    def is_indirect(self) -> bool:
        return self.indirection is not None

    def get_pattern(self) -> list[list[int]]:
        return [[step, size] for step, size in zip(self.steps, self.shape)]

    def _dim(self, dim: int) -> int:
        if not -self.ndim <= dim < self.ndim:
            raise Violation(f"{self} has no dimension {dim}")
        return dim % self.ndim

    def _splice(self, start: int, stop: int, shape: Shape, steps: Shape) -> Tensor:
        return self._derive(
            self.shape[:start] + shape + self.shape[stop:],
            self.steps[:start] + steps + self.steps[stop:],
            self.offset,
        )


def check_free_axes(steps: Shape, counts: Shape) -> None:
    if len(steps) > _FREE_DIMENSIONS:
        raise Violation(f"a pattern on chip has at most {_FREE_DIMENSIONS} free dimensions")
    if any(n >= 2**16 or (n > 1 and not -(2**15) <= s < 2**15) for s, n in zip(steps, counts)):
        raise Violation("a pattern on chip has int16 steps and uint16 counts")


def _check_index(role: str, index: object, rows: int) -> None:
    if not (
        isinstance(index, Tensor)
        and index.buffer in SBUF
        and index.extent == (rows, 1)
        and index.dtype in (dtypes.int32, dtypes.uint32)
    ):
        raise Violation(f"{role} must be a ({rows}, 1) int32 or uint32 tile in sbuf, not {index}")


def _selection(index: object, size: int, dim: int) -> tuple[int, int, int]:
    """The start, count and stride that an index selects. Unlike Python's, slices do not clip."""
    if isinstance(index, Span):
        index = slice(index.start, index.start + index.size)
    if not isinstance(index, slice):
        position = integer("an index", index)
        if not -size <= position < size:
            raise Violation(f"index {position} is outside dimension {dim}, of size {size}")
        return position % size, 1, 1
    start = 0 if index.start is None else integer("a slice's start", index.start)
    stop = size if index.stop is None else integer("a slice's end", index.stop)
    stride = 1 if index.step is None else integer("a slice's step", index.step)
    count = len(range(start, stop, stride)) if stride > 0 else 0
    if count == 0:
        raise Violation(f"slice {start}:{stop}:{stride} of dimension {dim} selects nothing")
    if start < 0 or start + (count - 1) * stride >= size:
        raise Violation(f"slice {start}:{stop} is outside dimension {dim}, of size {size}")
    return start, count, stride
